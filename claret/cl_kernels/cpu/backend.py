"""The CPU back end's answers to the compiler."""

import os
from collections.abc import Sequence
from typing import ClassVar

from claret.cl_kernels.backend import (
    Batcher,
    FusedOp,
    IntegerDot,
    Intrinsic,
    Recorder,
    Reducer,
    Tensor,
    Tile,
    WinogradCosts,
)
from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import KernelBuilder, count
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.view import Run, View
from claret.cl_kernels.common.backend import CommonBackend, Launchers
from claret.cl_kernels.cpu import attention, blocks, depthwise, gemm, intrinsics, recurrence, scatter, separable, tiles
from claret.cl_kernels.cpu.persistent import PersistentKernels
from claret.cl_kernels.cpu.reductions import GRAIN, CpuReducer
from claret.geometry import FLOAT32, OperandType, Window, ceil_div
from claret.symbolic import largest


class CpuBackend(CommonBackend):
    name = "cpu"
    map_template = "cpu/map.cl"
    drops_in_attention = True
    longest_thin_k = 64
    fusible_pairs = frozenset({("conv", "conv")})
    opaque_ops: ClassVar[Launchers] = {**CommonBackend.opaque_ops, "scatter": scatter.launch}
    multi_result_ops: ClassVar[Launchers] = {
        "attention": attention.forward,
        "attention_gradient": attention.gradient,
        "recurrence": recurrence.launch,
    }

    @property
    def vector_width(self) -> int:
        return next((width for width in (16, 8) if self.target.vector_width >= width), 4)

    @property
    def group_size(self) -> int:
        return 1

    @property
    def preamble(self) -> str:
        widths = (4,) if self.vector_width == 4 else (8, 16)  # a GEMM's epilogue may take 16, and ggml_row.cl takes 8
        opening = ("#define ON_AVX512\n" if self.target.avx512 else "") + "#define CALLS_BODY\ntypedef long idx;\n"
        opening += source.read("cpu/builtins.cl") if self.target.parses_header else ""
        return source.preamble(opening, "cpu/vectors.cl", *widths) + source.read("cpu/ggml.cl")

    @property
    def build_options(self) -> str:
        """The header takes longer to parse than most kernels take to compile. Its include guard keeps it out."""
        return super().build_options + (" -D_OPENCL_H_" if self.target.parses_header else "")

    def self_test_program(self, intrinsic: Intrinsic) -> str:
        if not isinstance(intrinsic, IntegerDot):
            return ""
        macros = {"W": str(self.vector_width), "TRIALS": intrinsics.trials_of(intrinsic)}
        return self.preamble + source.instantiate("cpu/dot_test.cl", macros)

    def intrinsics(self) -> Sequence[Intrinsic]:
        return intrinsics.candidates(self.target.extensions, self.vector_width)

    def multiplies_in(self, operands: OperandType) -> bool:
        return self.float_dot(operands) is not None

    def widens_first(self, op: str, operands: Sequence[Tensor]) -> Sequence[int]:
        if op == "matmul":
            return [0] if len(operands[1].shape) == 2 and gemm.repays_a_copy(operands[1].shape[1]) else []
        return super().widens_first(op, operands)

    def panel_width(self, cols: int) -> int:
        return tiles.for_columns(self, cols).vectors * self.vector_width

    def has_fused_kernel(self, op: str, operands: Sequence[Tensor], precision: OperandType = "float32") -> bool:
        if op not in self.multi_result_ops:
            return super().has_fused_kernel(op, operands, precision)
        if op == "recurrence":
            return operands[0].dtype == FLOAT32
        return attention.suits(operands)

    def can_fuse(self, producer: FusedOp, consumer: FusedOp) -> bool:
        return separable.can_fuse(producer, consumer)

    def batcher(self) -> Batcher:
        if self.batches_launches and self.target.coherent_groups and os.environ.get("CLARET_CHAINS") != "0":
            return PersistentKernels(self.target.compute_units)
        return Batcher()

    def tile_choices(self, operands: OperandType = "float32") -> list[Tile]:
        return list(tiles.costs(self))

    def launch_fused(self, recorder: Recorder, *ops: FusedOp) -> None:
        if len(ops) == 2:
            separable.launch(recorder, *ops)
        else:
            super().launch_fused(recorder, *ops)

    def blocks(self, cols: int) -> tuple[int, int]:
        return largest(1, GRAIN // (cols or 1)), GRAIN

    def launch_map(self, recorder: Recorder, kernel: KernelBuilder, body: Body, runs: Sequence[Run]) -> None:
        outer, rows, cols = runs[:-2], runs[-2:-1], runs[-1:]
        kernel.define(BODY=epilogue(kernel, body, kernel.loops(outer=outer, row=rows, col=cols)))
        row_block, col_block = self.blocks(count(cols))
        kernel.sizes(row_block=row_block, col_block=col_block)
        kernel.launch_items(count(outer) * ceil_div(count(rows), row_block) * ceil_div(count(cols), col_block))

    def launch_gemm(self, recorder: Recorder, body: Body, work: Gemm) -> None:
        if dot := blocks.dot_for(self, work):
            blocks.launch(recorder, body, work, dot)
        else:
            gemm.launch(recorder, body, work)

    def launch_depthwise(self, recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None:
        depthwise.launch(recorder, body, x, weight, window)

    def reducer(self) -> Reducer:
        return CpuReducer()

    def winograd_costs(self) -> WinogradCosts:
        return WinogradCosts(tile=20, invariant_weight=14, changing_weight=48)
