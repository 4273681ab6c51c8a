"""The CPU back end's answers to the compiler."""

import os
from typing import ClassVar

from claret.cl_kernels.backend import Batcher, FusedOp, Recorder, ReductionStyle, Tile, WinogradCosts
from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common.backend import CommonBackend, Launchers
from claret.cl_kernels.cpu import depthwise, gemm, scatter, separable, tiles
from claret.cl_kernels.cpu.persistent import PersistentKernels
from claret.geometry import Window

# Elements for one work-item: enough to hide the cost of starting it, few enough to keep every core busy.
_GRAIN = 8192


class CpuBackend(CommonBackend):
    name = "cpu"
    fusible_pairs = frozenset({("conv", "conv")})
    opaque_ops: ClassVar[Launchers] = {**CommonBackend.opaque_ops, "scatter": scatter.launch}

    @property
    def vector_width(self) -> int:
        return next((width for width in (16, 8) if self.target.vector_width >= width), 4)

    @property
    def group_size(self) -> int:
        return 1

    @property
    def preamble(self) -> str:
        return source.preamble("#define CALLS_BODY\ntypedef long idx;\n", self.vector_width)

    def can_fuse(self, producer: FusedOp, consumer: FusedOp) -> bool:
        return separable.can_fuse(self.vector_width, producer, consumer)

    def batcher(self) -> Batcher:
        if self.batches_launches and self.target.coherent_groups and os.environ.get("CLARET_CHAINS") != "0":
            return PersistentKernels(self.target.compute_units)
        return Batcher()

    def tile_choices(self) -> list[Tile]:
        return list(tiles.costs(self))

    def launch_fused(self, recorder: Recorder, *ops: FusedOp) -> None:
        if len(ops) == 2:
            separable.launch(recorder, *ops)
        else:
            super().launch_fused(recorder, *ops)

    def blocks(self, cols: int) -> tuple[int, int]:
        return max(1, _GRAIN // max(cols, 1)), _GRAIN

    def launch_gemm(self, recorder: Recorder, body: Body, work: Gemm) -> None:
        gemm.launch(recorder, body, work)

    def launch_depthwise(self, recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None:
        depthwise.launch(recorder, body, x, weight, window)

    def reduction_style(self) -> ReductionStyle:
        return ReductionStyle("cpu/rows.cl", "cpu/columns.cl", _GRAIN, column_vectors=32, keeps_exponentials=True)

    def winograd_costs(self) -> WinogradCosts:
        return WinogradCosts(tile=20, invariant_weight=14, changing_weight=48)
