"""The GPU back end's answers to the compiler."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from claret.cl_kernels.backend import Recorder, ReductionStyle, Tensor, Tile, WinogradCosts
from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.common.backend import CommonBackend, Launchers
from claret.cl_kernels.gpu import gemm, scatter, tiles

_LARGEST_GROUP = 256
_LOCAL_BYTES_PER_ITEM = 8  # of a reduction
_LEAST_LOCAL_MEMORY = 512  # bytes, for the smallest tile
_ITEM_ROWS = 4  # share one work-item's index arithmetic; its neighbours take the neighbouring columns
_GROUP_COLUMNS = 32  # of a reduction


class GpuBackend(CommonBackend):
    name = "gpu"
    opaque_ops: ClassVar[Launchers] = {**CommonBackend.opaque_ops, "scatter": scatter.launch}

    @property
    def vector_width(self) -> int:
        return 1

    @property
    def group_size(self) -> int:
        largest = min(_LARGEST_GROUP, self.target.largest_group, self.target.local_memory // _LOCAL_BYTES_PER_ITEM)
        return 1 << max(1, largest).bit_length() - 1

    @property
    def preamble(self) -> str:
        return source.preamble("typedef int idx;\n", self.vector_width)

    @property
    def build_options(self) -> str:
        return self.user_options + " -DINEXACT_DIVISION" * (not self.target.exact_division)

    def obstacle(self, op: str, result: Tensor, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> str:
        has = self.target.local_memory
        if has < _LEAST_LOCAL_MEMORY and op in (*self.fusion_roots, "sum", "max", "min"):
            return f"its kernel needs {_LEAST_LOCAL_MEMORY} bytes of local memory, but the device has {has}"
        return super().obstacle(op, result, operands, attrs)

    def tile_choices(self) -> list[Tile]:
        return tiles.choices(self)

    def blocks(self, cols: int) -> tuple[int, int]:
        return _ITEM_ROWS, 1

    def launch_gemm(self, recorder: Recorder, body: Body, work: Gemm) -> None:
        gemm.launch(recorder, body, work)

    def reduction_style(self) -> ReductionStyle:
        columns = min(_GROUP_COLUMNS, self.group_size)
        return ReductionStyle("gpu/rows.cl", "gpu/columns.cl", 1, columns, keeps_exponentials=False)

    def winograd_costs(self) -> WinogradCosts:
        """Not measured on a GPU: these are a CPU's."""
        return WinogradCosts(tile=20, invariant_weight=14, changing_weight=48)
