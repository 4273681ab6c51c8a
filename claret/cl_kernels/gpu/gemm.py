"""GEMM on a GPU: tiles in local memory, multiplied in registers or by matrix units."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from claret.cl_kernels.backend import Backend, Recorder
from claret.cl_kernels.codegen.body import Apply, Body, Expr, Flag, Load, Reduce, Root
from claret.cl_kernels.codegen.builder import Address, KernelBuilder
from claret.cl_kernels.codegen.gemm import AxisMask, Gemm
from claret.cl_kernels.codegen.types import HALF_OVERFLOW
from claret.cl_kernels.codegen.view import Storage, View, merge_axes
from claret.cl_kernels.common import gemm, reductions
from claret.cl_kernels.gpu import gemm_bytes, tiles
from claret.cl_kernels.gpu.intrinsics import MatrixUnit
from claret.geometry import FLOAT32, INT32, Array, OperandType, Shape, ceil_div
from claret.symbolic import all_divisible, is_symbolic, same

_MOST_SUMS_BESIDE_SCALAR_LOADS = 32  # for each work-item; those loads need registers for their offsets
_LONGEST_UNSPLIT_GEMV = 2048


@dataclass(frozen=True)
class _Operand:
    name: str
    view: View
    side: Sequence[int]
    k_axes: Sequence[int]
    masks: Sequence[AxisMask | None]

    @property
    def along_k(self) -> bool:
        return self.view.innermost not in self.side

    def is_of(self, unit: MatrixUnit | None) -> bool:
        return bool(unit and self.view.storage.stored_dtype.name == unit.operands)

    def lies_in_vectors(self, piece: int) -> int:
        """1 if each piece along the contiguous axes is one aligned vector, which is all padding or none."""
        view = self.view
        axes = self.k_axes if self.along_k else self.side
        runs = merge_axes(axes, [view])
        if not runs or view.strides[(inner := runs.pop()).axis] != 1 or (self.masks and self.masks[inner.axis]):
            return 0
        whole = view.shape[inner.axis] if self.masks else inner.extent
        others = [run.axis for run in runs] + [
            at for at in range(view.ndim) if at not in axes and not same(view.shape[at], 1)
        ]
        return all_divisible(piece, whole, view.offset, *(view.strides[at] for at in others))


def matrix_unit(backend: Backend, operands: OperandType) -> MatrixUnit | None:
    return backend.usable_intrinsic(
        MatrixUnit, lambda unit: unit.operands == operands and unit.lanes <= backend.group_size
    )


def launch(recorder: Recorder, body: Body, work: Gemm) -> None:
    if work.rows == 1 and work.k > 1 and not (work.integer or work.a_masks):
        _launch_gemv(recorder, body, work)
        return
    backend = recorder.backend
    b = work.b
    unit = matrix_unit(backend, work.operands)
    if not unit and b.storage.blocks and (work.may_round or work.has_ggml_columns):
        # The rows may be rounded to bytes. bfloat16 loses less than that, and has the range of float32.
        unit = matrix_unit(backend, "bfloat16")
        if not unit and (dot := gemm_bytes.dot_for(backend, work)):
            gemm_bytes.launch(recorder, body, work, dot)
            return
    overflow = next((x for x in body.sinks if isinstance(x, Flag) and isinstance(x.value, Root)), None)
    piece = 16 // unit.element_bytes if unit else 4
    operands = (
        _Operand("A", work.a, work.row_axes, work.a_k_axes, work.a_masks),
        _Operand("B", b, [b.ndim - 1], work.b_k_axes, ()),
    )
    in_vectors = work.fixed_cols and all(same(x.lies_in_vectors(piece), 1) for x in operands)
    choices = tiles.choices(backend, unit, lean=in_vectors and all(x.is_of(unit) for x in operands))
    if (work.integer and not work.dot) or (unit and not in_vectors):
        most = _MOST_SUMS_BESIDE_SCALAR_LOADS * (unit.lanes if unit else 1)
        choices = [tile for tile in choices if tile.item_rows * tile.item_cols <= most]
    tile, split_k = tiles.choose(backend, work, choices, unit)

    def launch_tiles(body: Body) -> None:
        kernel = recorder.kernel("gpu/mma.cl" if unit else "gpu/gemm.cl")
        kernel.has_fixed_alignment = work.fixed_cols
        gemm.define_loops(kernel, body, work)
        gemm.define_sums(kernel, body, work, split_k, multiple=tile.k)
        kernel.define(DOWN=tile.down, ACROSS=tile.across, TILE_K=tile.k, PIECE=piece)
        if unit:
            kernel.define(WARP_ROWS=tile.item_rows, WARP_COLS=tile.item_cols, **unit.macros)
            kernel.define(CHECK_OPERANDS=operand_check(kernel, overflow.status, overflow.code) if overflow else "")
        else:
            kernel.define(ITEM_ROWS=tile.item_rows, ITEM_COLS=tile.item_cols)
        for operand in operands:
            _define_offsets(kernel, operand, work)
            _define_loads(kernel, operand, unit, piece, work.fixed_cols)
        groups = work.batches * split_k * ceil_div(work.rows, tile.rows) * ceil_div(work.cols, tile.cols)
        kernel.launch(groups, tile.group_size(unit), shape_key=recorder.shape_key(work))

    if split_k == 1:
        launch_tiles(body)
    else:
        gemm.launch_split_k(recorder, body, work, split_k, launch_tiles)


def operand_check(kernel: KernelBuilder, status: View, code: int) -> str:
    """An operand that is too large to round to float16 is reported as a result that is too large would be."""
    return kernel.flag(status, code, f"(INTS)-(largest >= {HALF_OVERFLOW}f)")


def _launch_gemv(recorder: Recorder, body: Body, work: Gemm) -> None:
    """One row reads each element of `b` once, so it is a reduction over `b`, in whichever layout that has."""
    b = work.b
    k_axes = tuple(work.b_k_axes)

    def over_b(view: View, strides: Sequence[int]) -> View:
        return View(view.storage, b.shape, (*view.strides[: work.batch_rank], *strides), view.offset)

    a = over_b(work.a, [*(work.a.strides[axis] for axis in work.a_k_axes), 0])
    product = Apply(FLOAT32, "{0} * {1}", operands=(Load(FLOAT32, a), Load(FLOAT32, b)))
    totals: dict[Expr, Expr] = dict.fromkeys(body.roots(), Reduce(FLOAT32, "sum", operands=(product,)))
    body = body.rearrange(lambda view: over_b(view, [*[0] * len(k_axes), view.strides[-1]]), totals)
    unsplit = work.fixed_cols and not is_symbolic(work.k) and work.k <= _LONGEST_UNSPLIT_GEMV
    reductions.reduce(recorder, body.per_result(), b, k_axes, unsplit)


def _define_offsets(kernel: KernelBuilder, operand: _Operand, work: Gemm) -> None:
    name = operand.name
    view = operand.view
    gemm.define_offset(kernel, f"{name}_BATCH", view, work.batch_axes, view.offset)
    for macro, axes in (f"{name}_ROW", operand.side), (f"{name}_K", operand.k_axes):
        gemm.define_offset(kernel, macro, view, axes)
        code = kernel.lookup(_masks_over(operand, axes), "at") if operand.masks else "0"
        kernel.define_macro(f"{macro}_MASK(at)", code)
    in_table = bool(view.size and (operand.masks or len(merge_axes(operand.k_axes, [view])) > 1))
    kernel.define(**{f"{name}_ALONG_K": operand.along_k, f"{name}_K_IN_TABLE": in_table})


def _masks_over(operand: _Operand, axes: Sequence[int]) -> Storage:
    masks, extents = tuple(operand.masks[at] for at in axes), tuple(operand.view.shape[at] for at in axes)
    return Storage.from_function(INT32, math.prod(extents), _combined_bits, masks, extents)


def _combined_bits(masks: Sequence[AxisMask | None], extents: Shape) -> Array:
    each = (mask.bits() if mask else np.zeros(extent, INT32) for mask, extent in zip(masks, extents, strict=True))
    return functools.reduce(lambda table, x: np.bitwise_or.outer(table, x).ravel(), each, np.zeros(1, INT32))


def _define_loads(kernel: KernelBuilder, operand: _Operand, unit: MatrixUnit | None, piece: int, fixed: bool) -> None:
    """Where lengths decide the alignment, the kernel asks at run time, so that a new length compiles nothing."""
    view = operand.view
    in_vectors = operand.lies_in_vectors(piece)
    # Told of the alignment, the compiler shares a block's scale among the piece, and drops the loads' general case.
    start = f"((at) & {-piece})" if view.storage.blocks else "at"
    four, more = (kernel.load_as_float(view, Address(at, "1", "ALIGNED_VECTOR")) for at in (start, f"{start} + 4"))
    if operand.is_of(unit):
        vector = f"(*(__global const uint4 *)({kernel.pointer(view.storage)} + (at)))"
        held = "uint4"
        from_floats = "AS_WORDS(EIGHT_OF(float, x))"
        as_words = "(x)"
    else:
        vector, held = (four, "float4") if piece == 4 else (f"(float8)({four}, {more})", "float8")
        from_floats = f"{'FOUR' if piece == 4 else 'EIGHT'}_OF(float, x)"
        as_words = "MEASURED_WORDS(x)"
    macros: dict[str, str | int] = {
        "VECTORS": in_vectors if fixed and not is_symbolic(in_vectors) else kernel.size(in_vectors),
        "HELD": held,
        "ONE(at)": kernel.load_one(view, "at"),
        "VECTOR(at)": vector,
        "FROM_FLOATS(x)": from_floats,
        "AS_WORDS(x)": as_words,
    }
    for signature, value in macros.items():
        kernel.define_macro(f"{operand.name}_{signature}", value)
