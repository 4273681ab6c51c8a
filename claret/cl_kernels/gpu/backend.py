"""The GPU back end's answers to the compiler."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from claret.cl_kernels.backend import Batcher, Intrinsic, Matvec, Recorder, Reducer, Tensor, Tile, WinogradCosts
from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.view import Run, View
from claret.cl_kernels.common.backend import CommonBackend, Launchers
from claret.cl_kernels.gpu import (
    attention,
    attention_row,
    decoding,
    gemm,
    intrinsics,
    maps,
    matvec,
    recurrence,
    scatter,
    tiles,
)
from claret.cl_kernels.gpu.builder import WIDTH, GpuKernelBuilder
from claret.cl_kernels.gpu.joining import GpuBatcher
from claret.cl_kernels.gpu.reductions import LARGEST_TOTAL, GpuReducer
from claret.geometry import FLOAT32, OperandType, Window

_LARGEST_GROUP = 256
_LEAST_LOCAL_MEMORY = 512  # bytes, for the smallest tile
_MOST_VECTORS_HELD = 9
_ITEM_ROWS = 4  # share one work-item's index arithmetic; its neighbours take the neighbouring columns


def _attend(
    recorder: Recorder, results: Mapping[int, View], operands: Sequence[View], attrs: Mapping[str, Any]
) -> None:
    launch = attention_row.forward if attention_row.suits(recorder.backend, operands) else attention.forward
    launch(recorder, results, operands, attrs)


class GpuBackend(CommonBackend):
    name = "gpu"
    builder = GpuKernelBuilder
    map_template = "gpu/map.cl"
    pads_in_loads = True
    reads_narrow_scales = True
    opaque_ops: ClassVar[Launchers] = {**CommonBackend.opaque_ops, "scatter": scatter.launch}
    multi_result_ops: ClassVar[Launchers] = {
        "attention": _attend,
        "attention_gradient": attention.gradient,
        "recurrence": recurrence.launch,
    }

    @property
    def vector_width(self) -> int:
        return WIDTH

    @property
    def group_size(self) -> int:
        largest = min(_LARGEST_GROUP, self.target.largest_group, self.target.local_memory // LARGEST_TOTAL)
        return 1 << max(1, largest).bit_length() - 1

    @property
    def preamble(self) -> str:
        return source.preamble(source.read("gpu/prelude.cl"), "gpu/vectors.cl", WIDTH) + source.read("gpu/unpacking.cl")

    @property
    def build_options(self) -> str:
        return self.user_options + ("" if self.target.exact_division else " -DINEXACT_DIVISION")

    def width_holding(self, vectors: int) -> int:
        return WIDTH if vectors <= _MOST_VECTORS_HELD else 1

    def intrinsics(self) -> Sequence[Intrinsic]:
        return [*intrinsics.candidates(self.target), *decoding.candidates(self.target)]

    def multiplies_in(self, operands: OperandType) -> bool:
        return gemm.matrix_unit(self, operands) is not None

    def unsupported_reason(self, op: str, result: Tensor, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> str:
        has = self.target.local_memory
        if has < _LEAST_LOCAL_MEMORY and op in (*self.fusion_roots, "sum", "max", "min"):
            return f"its kernel needs {_LEAST_LOCAL_MEMORY} bytes of local memory, but the device has {has}"
        return super().unsupported_reason(op, result, operands, attrs)

    def has_fused_kernel(self, op: str, operands: Sequence[Tensor], precision: OperandType = "float32") -> bool:
        if op not in self.multi_result_ops:
            return super().has_fused_kernel(op, operands, precision)
        if op == "recurrence":
            return operands[0].dtype == FLOAT32 and self.target.local_memory >= _LEAST_LOCAL_MEMORY
        if op == "attention" and attention_row.suits(self, operands):
            return True
        if op == "attention_gradient" and attention.partials_size(operands) > self.target.most_floats:
            return False
        return attention.suits(self, operands, precision)

    def attends_in(self, operands: Sequence[Tensor], precision: OperandType) -> bool:
        return attention.is_on_units(self, operands, precision)

    def caps_scores(self, operands: Sequence[Tensor]) -> bool:
        return attention_row.suits(self, operands)

    def is_matvec(self, operands: Sequence[View], attrs: Mapping[str, Any]) -> bool:
        return matvec.suits(self, operands, attrs)

    def can_fuse_matvec(self, work: Matvec) -> bool:
        return matvec.can_fuse(work)

    def launch_matvec(self, recorder: Recorder, work: Matvec) -> None:
        matvec.launch(recorder, work)

    def batcher(self) -> Batcher:
        if not self.batches_launches:
            return Batcher()
        return GpuBatcher(lambda: bool(self.usable_intrinsic(intrinsics.JoinedUpdates)))

    def tile_choices(self, operands: OperandType = "float32") -> list[Tile]:
        return list(tiles.choices(self, gemm.matrix_unit(self, operands), lean=True))

    def blocks(self, cols: int) -> tuple[int, int]:
        return _ITEM_ROWS, WIDTH

    def launch_map(self, recorder: Recorder, kernel: KernelBuilder, body: Body, runs: Sequence[Run]) -> None:
        maps.launch_map(recorder, kernel, body, runs)

    def launch_gemm(self, recorder: Recorder, body: Body, work: Gemm) -> None:
        gemm.launch(recorder, body, work)

    def launch_depthwise(self, recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None:
        maps.launch_depthwise(recorder, body, x, weight, window)

    def reducer(self) -> Reducer:
        return GpuReducer(self)

    def winograd_costs(self) -> WinogradCosts:
        """Estimated: a GPU does some 40 multiply-adds while one float moves, and a transformed one moves twice."""
        return WinogradCosts(
            tile=80, invariant_weight=40, changing_weight=120, launches=3e6 * self.target.compute_units
        )
