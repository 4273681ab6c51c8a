"""GEMM on a CPU: register tiles over packed panels, and two kernels for a single row."""

import math
from dataclasses import replace

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Apply, Body
from claret.cl_kernels.codegen.builder import Address, KernelBuilder
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.types import STORED_AS
from claret.cl_kernels.codegen.view import View, merge_axes
from claret.cl_kernels.common import gemm, maps, moments
from claret.cl_kernels.cpu import tiles
from claret.cl_kernels.cpu.tiles import MAX_ROWS
from claret.geometry import FLOAT16, FLOAT32, ceil_div
from claret.symbolic import derive, is_symbolic, same

_MAX_COLS, _MAX_K = 64, 640  # a block of `b` and the next one fit the second cache
_STEPS_AT_ONCE = 4
_LINE = 16  # floats in a cache line
_COLS_TO_REPAY_A_COPY = 384
_PAGE = 1024  # floats, after which the sets of the first cache repeat
_CROWDED_COLS = 48  # to repay a copy of rows that all lie in one set
_GEMV_SUMS = 12  # vectors
_GEMV_COLUMNS = 96  # for a work-item; with more, a narrow layer does not divide evenly among the cores
_HEAD_SIZE = 64  # the usual width of a cache of values
_LONGEST_CACHED_K = 4096  # MAX_ROWS rows of it fit the last cache
# An adapter's gradient has few rows or columns, and only waits for memory. Short blocks of K read that more in order.
_FEW, _STREAMED_K = 16, 32
_EXACT_K = 256  # float32 adds this many products of bytes without rounding


def launch(recorder: Recorder, body: Body, work: Gemm) -> None:
    """Split-K gives every core as many work-items, or keeps their rows in cache."""
    tile = MAX_ROWS, tiles.choose(recorder.backend, work).vectors * recorder.backend.vector_width
    if _rereads_from_memory(work, tile[1]):
        split_k = ceil_div(work.k, _LONGEST_CACHED_K)
        gemm.launch_split_k(recorder, body, work, split_k, lambda storing: _launch(recorder, storing, work, split_k))
        return
    gemm.choose_split_k(recorder, body, work, tile, lambda wanted, count: wanted // math.gcd(wanted, count), _launch)


def _rereads_from_memory(work: Gemm, panel: int) -> bool:
    """Whether K is too long for the rows to stay in cache, as in the gradient by a large vocabulary's input.

    The parts' sums must be small beside the rows themselves.
    """
    is_plain = work.fixed_cols and not (work.long_k or work.integer or is_symbolic(work.k))
    return (
        is_plain and work.k >= 4 * _LONGEST_CACHED_K and panel < work.cols <= _LONGEST_CACHED_K // 2 and work.rows > 1
    )


def _start(
    recorder: Recorder, template: str, body: Body, work: Gemm, split_k: int = 1, epilogue_lanes: int = 0
) -> KernelBuilder:
    kernel = recorder.kernel(template)
    with kernel.at_width(epilogue_lanes or kernel.width):
        indices = gemm.define_loops(kernel, body, work)
        kernel.define(FETCH_FOR_EPILOGUE=kernel.prefetch(body.views(), indices))
        gemm.define_sums(kernel, body, work, split_k)
    return kernel


def epilogue_width(width: int, panel: int, body: Body, work: Gemm) -> int:
    """An exponential is a long chain of steps that wait for each other, so two vectors go through it side by side."""
    codes = "".join(x.code for x in body.expressions() if isinstance(x, Apply))
    is_long = any(f"WIDE({name}_)" in codes for name in ("exp", "erf", "sigmoid", "tanh"))
    is_whole = work.fixed_cols and not is_symbolic(work.cols) and work.cols % 16 == 0 and panel % 16 == 0
    return 16 if width == 8 and is_long and is_whole else width


def _launch(recorder: Recorder, body: Body, work: Gemm, split_k: int) -> None:
    width = recorder.backend.vector_width
    recorder.uses[work.b] += 1
    # An unrolled loop multiplies by the same matrix in every trip, so it pays to pack even one that is trained.
    packed = work.k > 0 and (work.b.invariant or (work.b.ndim == 2 and recorder.uses[work.b] > 2))
    panel = tiles.choose(recorder.backend, work).vectors * width
    packed = packed and work.batches * work.k * ceil_div(work.cols, panel) * panel <= recorder.target.most_floats
    packed = bool(work.panels) or (packed and work.may_pack)
    one_row = work.rows == 1 and split_k == 1 and not (work.integer or work.dot or work.thin)
    if one_row and packed:
        _launch_gemv(recorder, body, work)
    elif one_row and _can_read_in_place(work):
        _launch_gemv_unpacked(recorder, body, work)
    else:
        _launch_tiles(recorder, body, work, split_k, packed)


def _define_operands(kernel: KernelBuilder, work: Gemm, panels: View | None) -> None:
    kernel.define(A=kernel.pointer(work.a.storage), B_PACKED=panels is not None)
    kernel.define(A_TYPE=STORED_AS[work.a.storage.stored_dtype])
    load = kernel.load_as_float(panels or work.b, Address("(at)", "(stride)", "(lanes)"))
    kernel.define_macro("LOAD_B(at, stride, lanes)", load)
    gemm.define_a(kernel, work)
    if panels is None:
        _define_strided_b(kernel, work)
    else:
        kernel.define(B=kernel.pointer(panels.storage), B_TYPE=STORED_AS[panels.storage.stored_dtype])


def _launch_gemv(recorder: Recorder, body: Body, work: Gemm) -> None:
    width = recorder.backend.vector_width
    vectors = tiles.choose(recorder.backend, work).vectors
    panels = packed_panels(recorder, work, vectors * width)
    streams = min(_GEMV_SUMS, _GEMV_COLUMNS // width) // vectors
    kernel = _start(recorder, "cpu/gemv.cl", body, work)
    _define_operands(kernel, work, panels)
    kernel.define(TILE_VECTORS=vectors, STREAMS=streams)
    kernel.launch(work.batches * ceil_div(panels.shape[-2], streams), shape_key=recorder.shape_key(work))


def _can_read_in_place(work: Gemm) -> bool:
    return work.b.strides[-1] == 1 or (_is_contiguous(work.a, work.a_k_axes) and _is_contiguous(work.b, work.b_k_axes))


def _is_contiguous(view: View, axes: range) -> bool:
    return [view.strides[run.axis] for run in merge_axes(axes, [view])] == [1]


def _launch_gemv_unpacked(recorder: Recorder, body: Body, work: Gemm) -> None:
    kernel = _start(recorder, "cpu/gemv_unpacked.cl", body, work)
    _define_operands(kernel, work, None)
    kernel.define(TILE_VECTORS=(vectors := min(8, _HEAD_SIZE // kernel.width)))
    kernel.launch(work.batches * ceil_div(work.cols, vectors * kernel.width))


def _launch_tiles(recorder: Recorder, body: Body, work: Gemm, split_k: int, packed: bool) -> None:
    width = recorder.backend.vector_width
    tile_rows, vectors = tiles.choose(recorder.backend, work)
    panel = vectors * width
    max_k = _EXACT_K if work.integer and not work.dot else _MAX_K
    if streams := work.long_k and work.fixed_cols and not is_symbolic(work.rows) and min(work.rows, work.cols) <= _FEW:
        max_k = _STREAMED_K
    panels = packed_panels(recorder, work, panel) if packed else None
    left = replace(work, a=_in_strips(recorder, work))
    left = replace(left, a=_widen(recorder, left))

    lanes = epilogue_width(width, panel, body, work)
    kernel = _start(recorder, "cpu/gemm.cl", body, work, split_k, lanes)
    kernel.define(TILE_W=width, EPILOGUE_W=lanes)
    _define_operands(kernel, left, panels)
    # AMD's cores widen float16 on pipes that do not multiply, so there it costs less than a pass of its own.
    in_place = (FLOAT32, FLOAT16) if "AMD" in recorder.target.vendor else (FLOAT32,)
    kernel.define(B_IN_PLACE=panels is not None and panels.storage.stored_dtype in in_place)
    _define_copying(kernel, left, split_k, panel)
    if work.thin:
        _define_thin_product(kernel, *work.thin)
    kernel.define(TILE_ROWS=tile_rows, TILE_VECTORS=vectors, MAX_ROWS=MAX_ROWS, MAX_K=f"({max_k} + W)")
    kernel.define(WHOLE_VECTORS=work.fixed_cols and work.cols % width == 0, LINE_FLOATS=_LINE)
    spare = -ceil_div(work.cols, width) % vectors if work.fixed_cols else 0
    kernel.define(LAST_VECTORS=vectors - spare)
    most = ceil_div(_MAX_COLS, panel)
    cores = recorder.target.compute_units
    panel_count = ceil_div(work.cols, panel)
    panel_block = derive(tiles.panel_block_for, work.rows, tile_rows, panel_count, most, work.batches * split_k, cores)
    others = work.batches * split_k * ceil_div(panel_count, panel_block)
    row_block = derive(tiles.row_block_for, work.rows, tile_rows, others, cores)
    is_whole = work.fixed_cols and not (work.long_k or is_symbolic(work.k) or work.k % _STEPS_AT_ONCE)
    kernel.define(MAX_PANELS=most, AT_ONCE=_STEPS_AT_ONCE, WHOLE_STEPS=is_whole)
    kernel.define(A_IS_PLAIN=_is_contiguous(left.a, left.a_k_axes), A_STREAMS=streams and work.cols <= _FEW)
    part_k = ceil_div(work.k, split_k) or 1
    k_block = ceil_div(part_k, ceil_div(part_k, max_k) * width) * width
    kernel.sizes(row_block=row_block, panel_block=panel_block, k_block=k_block)
    if same(work.batches, 1) and (summed := moments.result_to_sum(body)):
        moments.define(recorder, kernel, summed, ceil_div(work.rows, row_block))
    kernel.launch(others * ceil_div(work.rows, row_block), shape_key=recorder.shape_key(work))


def _define_thin_product(kernel: KernelBuilder, a: View, b: View) -> None:
    gemm.define_offset(kernel, "THIN_ROW", a, range(a.ndim - 1), a.offset)
    gemm.define_offset(kernel, "THIN_STEP", a, [a.ndim - 1])
    kernel.define(THIN_K=a.shape[-1], THIN_A=kernel.load_one(a, "at + THIN_STEP(k)"))
    kernel.define(THIN_B=kernel.load_as_float(b, kernel.address(b, {0: "k", 1: "col"})))


def repays_a_copy(cols: int) -> bool:
    return not is_symbolic(cols) and cols >= _COLS_TO_REPAY_A_COPY


def _widen(recorder: Recorder, work: Gemm) -> View:
    """A narrow `a` as floats, unless the kernel can afford to widen its tiles again for each panel."""
    a = work.a
    if a.storage.stored_dtype == FLOAT32:
        return a
    whole = View.over(a.storage, (a.storage.size,))
    if not _is_contiguous(a, work.a_k_axes):
        is_few = not is_symbolic(work.cols) and work.cols <= gemm.FEW_COLUMNS
        return a if is_few else replace(a, storage=maps.in_float32(recorder, whole).storage)
    if not work.fixed_cols or not repays_a_copy(work.cols):
        return a
    # The copy is not shared, or it would last until the backward pass.
    maps.copy(recorder, whole, wide := View.fresh(whole.shape, FLOAT32))
    return replace(a, storage=wide.storage)


def _define_copying(kernel: KernelBuilder, work: Gemm, split_k: int, panel: int) -> None:
    """Vectors are loaded along K, or else along runs of `a_run` rows."""

    def contiguous_run(axes: range) -> int:
        return next((run.extent for run in merge_axes(axes, [work.a])[-1:] if same(work.a.strides[run.axis], 1)), 0)

    run, row_run = contiguous_run(work.a_k_axes), contiguous_run(work.row_axes)
    are_windows = len(merge_axes(work.a_k_axes, [work.a])) > 1  # too large to copy whole, as `_in_strips` does
    is_reused = work.fixed_cols and not is_symbolic(work.cols, row_run) and work.cols > 2 * panel
    is_copied = work.a.storage.stored_dtype != FLOAT32 or (are_windows and is_reused and row_run >= 2 * _LINE)
    kernel.define(A_IS_COPIED=is_copied)
    if is_copied:
        kernel.define(A_ALONG_K=same(run, work.k) or bool(run > 0 and run % kernel.width == 0 and split_k == 1))
        kernel.sizes(a_run=row_run or 1)


def _in_strips(recorder: Recorder, work: Gemm) -> View:
    """A weight gradient's `a`, with each cache line of rows running on along K, where that pays for a copy.

    In place, each step of K is a jump, and the lines that a tile visits crowd into a few sets of the cache.
    """
    a = work.a
    axis = work.row_axes.stop - 1
    crowded = work.long_k and a.innermost == axis and a.shape[axis] % _LINE == 0
    if not crowded or a.size > a.storage.size:  # windows are never unfolded
        return a
    jump = a.strides[-1]
    crowding = 1 if is_symbolic(jump) else math.gcd(jump, _PAGE)
    if work.cols < min(_COLS_TO_REPAY_A_COPY, _CROWDED_COLS * _PAGE // crowding):
        return a
    source = a.split_axis(axis, a.shape[axis] // _LINE)
    if (key := ("strips", source, axis)) not in recorder.copies:
        order = (*range(axis + 1), *range(axis + 2, source.ndim), axis + 1)
        recorder.copies[key] = View.fresh(source.shape, FLOAT32, order)
        maps.copy(recorder, source, recorder.copies[key], leader=source)  # which comes from memory
    return recorder.copies[key]


def packed_panels(recorder: Recorder, work: Gemm, panel: int) -> View:
    """`b` as (*batch, panels, *k, panel), with zeros past the last column. Its readers share the copy."""
    if work.panels:
        return work.panels.permute((1, 0, 2))
    b = work.b
    key = ("panels", work.b, work.batch_rank, panel)
    if key not in recorder.copies:
        whole, rest = divmod(work.cols, panel)
        shape = (*b.shape[:-1], ceil_div(work.cols, panel), panel)
        last = b.ndim - 1
        k_axes = work.b_k_axes
        packed = View.fresh(shape, FLOAT32, (*work.batch_axes, last, *k_axes, last + 1), b.invariant)
        if whole:
            source = b.take_along(last, range(whole * panel)).split_axis(last, whole)
            maps.copy(recorder, source, packed.take_along(last, range(whole)))
        if rest:
            tail = packed.take_along(last, range(whole, whole + 1))
            maps.clear(recorder, tail)
            source = b.take_along(last, range(whole * panel, work.cols)).split_axis(last, 1)
            maps.copy(recorder, source, tail.take_along(last + 1, range(rest)))
        recorder.copies[key] = packed
    return recorder.copies[key]


def _define_strided_b(kernel: KernelBuilder, work: Gemm) -> None:
    b = work.b
    inner = merge_axes(work.b_k_axes, [b])[-1:]
    contiguous = b.strides[-1] == 1 or work.cols == 1
    transposed = not contiguous and any(b.strides[run.axis] == 1 for run in inner)
    kernel.define(B_TRANSPOSED=transposed)
    kernel.define(B_COL_STRIDE="1" if contiguous else kernel.size(b.strides[-1]))
    if not (b.storage.blocks or b.storage.iota) and (contiguous or transposed):
        kernel.define(B_AHEAD=kernel.pointer(b.storage))
    kernel.sizes(b_run=inner[0].extent if inner else 1)
    gemm.define_offset(kernel, "B_BATCH", b, work.batch_axes, b.offset)
    gemm.define_offset(kernel, "B_K", b, work.b_k_axes)
