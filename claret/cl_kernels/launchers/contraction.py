"""The one tiled loop behind matmul, convolution and their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from claret.cl_kernels.codegen.body import Body, storing_anchor
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.launch import Recorder, Target
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.types import STORED_AS, c_type
from claret.cl_kernels.codegen.view import View, merge_axes
from claret.cl_kernels.launchers import maps, tiles
from claret.cl_kernels.launchers.reductions import finish, first_part
from claret.geometry import ceil_div

_CPU_MAX_ROWS = 288
_SHORTEST_PART = 256
_LINE = 16  # floats in a cache line
_COLS_TO_REPAY_A_COPY = 384
_ONE_ROW_SUMS = 12  # vectors
_HEAD_SIZE = 64  # the usual width of a cache of values
_EXACT_DEPTH = 256  # float32 adds this many products of bytes without rounding


@dataclass(frozen=True)
class Contraction:
    """`a` has the axes (*batch, *rows, *depth) and `b` (*batch, *depth, col); the result has (*batch, *rows, col)."""

    a: View
    b: View
    batch_rank: int = 0
    # A weight gradient has few results and a depth that grows with the batch, so its sums are cut into parts.
    deep: bool = False
    # Whether a weight fixes the number of columns. If not, the tile ignores it, so that a new length compiles nothing.
    fixed_cols: bool = True
    whole: bool = False  # whether the operands are bytes, whose sums must be exact

    @property
    def batch_axes(self) -> range:
        return range(self.batch_rank)

    @property
    def b_depth_axes(self) -> range:
        return range(self.batch_rank, self.b.ndim - 1)

    @property
    def row_axes(self) -> range:
        return range(self.batch_rank, self.a.ndim - len(self.b_depth_axes))

    @property
    def a_depth_axes(self) -> range:
        return range(self.row_axes.stop, self.a.ndim)

    @property
    def batches(self) -> int:
        return math.prod(self.a.shape[: self.batch_rank])

    @property
    def rows(self) -> int:
        return math.prod(self.a.shape[axis] for axis in self.row_axes)

    @property
    def depth(self) -> int:
        return math.prod(self.b.shape[self.batch_rank : -1])

    @property
    def cols(self) -> int:
        return self.b.shape[-1]

    def shape_key(self, target: Target) -> str:
        layout = ("T" if self.a.innermost in self.row_axes else "N") + ("N" if self.b.strides[-1] == 1 else "T")
        kind = f"{target.family} {layout}{' weight' * self.b.storage.steady}"
        return f"{kind} {self.batches}x{self.rows}x{self.depth}x{self.cols}"


def matmul(recorder: Recorder, body: Body, a: View, b: View, whole: bool = False) -> None:
    if a.ndim == b.ndim and b.shape[-1] > 1 and any(view.innermost == a.ndim - 2 for view in body.views()[:1]):
        # The result lies transposed, so compute its transpose: stores are fast only along the columns.
        swap = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
        a, b, body = b.permute(swap), a.permute(swap), body.rearranged(lambda view: view.permute(swap))
    single = b.ndim == 2
    deep = single and a.ndim == 2 and not b.storage.steady and a.strides[1] > a.strides[0]
    contract(recorder, body, Contraction(a, b, b.ndim - 2, deep, fixed_cols=single, whole=whole))


def contract(recorder: Recorder, body: Body, work: Contraction) -> None:
    if not work.batches * work.rows * work.cols:
        return
    target = recorder.target
    if target.family == "cpu":
        launch, deep = _launch_cpu, work.deep
        tile_rows, tile_cols = _CPU_MAX_ROWS, _cpu_tile(target, work).vectors * target.vector_width
    else:
        launch, deep, tile = _launch_gpu, work.deep or (work.rows == 1 and work.fixed_cols), _gpu_tile(target, work)
        tile_rows, tile_cols = tile.rows, tile.cols
    count = work.batches * ceil_div(work.rows, tile_rows) * ceil_div(work.cols, tile_cols)
    wanted = 4 * target.compute_units
    if not deep or work.whole or count >= wanted:
        launch(recorder, body, work, 1)
        return
    even = wanted // math.gcd(wanted, count) if target.family == "cpu" else ceil_div(wanted, count)
    most_parts = target.most_floats // (work.batches * work.rows * work.cols)
    parts = max(1, min(even, work.depth // _SHORTEST_PART, most_parts))
    partials = View.fresh((parts, *work.a.shape[: work.row_axes.stop], work.cols), work.a.dtype)
    launch(recorder, storing_anchor(first_part(partials), partials.strides[0]), work, parts)
    finish(recorder, body, dict.fromkeys(body.anchors(), partials))
    recorder.launches[-1] = replace(recorder.launches[-1], shape_key=work.shape_key(target))


def _start(
    recorder: Recorder, body: Body, work: Contraction, parts: int, template: str = "contract.cl"
) -> KernelBuilder:
    """What both families define alike."""
    kernel = KernelBuilder(recorder, f"{recorder.target.family}/{template}", recorder.target.vector_width)
    views = body.views() or [View.fresh((*work.a.shape[: work.row_axes.stop], work.cols), work.a.dtype)]
    indices = kernel.loops(
        batch=merge_axes(work.batch_axes, views),
        row=merge_axes(work.row_axes, views),
        col=merge_axes([work.row_axes.stop], views),
    )
    kernel.define(EPILOGUE=epilogue(kernel, body, indices), WHOLE=work.whole)
    if recorder.target.family == "cpu":
        streamed = (view for view in dict.fromkeys(body.views()) if not view.repeats and not view.storage.counts)
        kernel.define(FETCH_FOR_EPILOGUE=" ".join(kernel.prefetch(view, indices) for view in streamed))
    kernel.define(ANCHOR=c_type(next((x.dtype for x in body.anchors()), work.a.dtype), kernel.width))
    kernel.sizes(depth=work.depth, parts=parts, part_depth=4 * ceil_div(work.depth, 4 * parts))
    return kernel


def _define_a(kernel: KernelBuilder, work: Contraction) -> None:
    define_offset(kernel, "A_BATCH", work.a, work.batch_axes, work.a.offset)
    define_offset(kernel, "A_ROW", work.a, work.row_axes)
    define_offset(kernel, "A_DEPTH", work.a, work.a_depth_axes)


def define_offset(kernel: KernelBuilder, name: str, view: View, axes: range, start: int | None = None) -> None:
    """A stride where one serves, else a table: a lookup is much cheaper than dividing a position into its axes."""
    runs = merge_axes(axes, [view])
    if len(runs) > 1 and view.size:
        code = kernel.lookup(view.offsets(axes), "at")
    else:
        stride = view.strides[runs[0].axis] if runs else 0
        code = "(at)" if stride == 1 else f"(at) * {kernel.size(stride)}"
    kernel.define_macro(f"{name}(at)", f"({code})" if start is None else f"({code} + {kernel.size(start)})")


def _define_strided_b(kernel: KernelBuilder, work: Contraction) -> None:
    b = work.b
    inner = merge_axes(work.b_depth_axes, [b])[-1:]
    contiguous = b.strides[-1] == 1 or work.cols == 1
    transposed = not contiguous and any(b.strides[run.axis] == 1 for run in inner)
    kernel.define(B=kernel.pointer(b.storage), B_TRANSPOSED=transposed)
    kernel.define(B_COL_STRIDE="1" if contiguous else kernel.size(b.strides[-1]))
    kernel.sizes(b_run=inner[0].extent if inner else 1)
    define_offset(kernel, "B_BATCH", b, work.batch_axes, b.offset)
    define_offset(kernel, "B_DEPTH", b, work.b_depth_axes)


def _cpu_tile(target: Target, work: Contraction) -> tiles.CpuTile:
    return tiles.cpu_tile(target, work.shape_key(target), work.rows, work.cols if work.fixed_cols else None)


def _launch_cpu(recorder: Recorder, body: Body, work: Contraction, parts: int) -> None:
    recorder.uses[work.b] += 1
    # A recurrence multiplies by the same matrix at every step, so it pays to pack even one that is trained.
    packed = work.depth > 0 and (work.b.storage.steady or (work.b.ndim == 2 and recorder.uses[work.b] > 2))
    panel = _cpu_tile(recorder.target, work).vectors * recorder.target.vector_width
    packed = packed and work.batches * work.depth * ceil_div(work.cols, panel) * panel <= recorder.target.most_floats
    one_row = work.rows == parts == 1 and not work.whole
    if one_row and packed:
        _launch_one_row(recorder, body, work)
    elif one_row and _can_read_in_place(work):
        _launch_one_row_unpacked(recorder, body, work)
    else:
        _launch_tiles(recorder, body, work, parts, packed)


def _define_cpu_operands(kernel: KernelBuilder, work: Contraction, panels: View | None) -> None:
    kernel.define(A=kernel.pointer(work.a.storage), B_PACKED=panels is not None)
    kernel.define(A_TYPE=STORED_AS[work.a.storage.stored_dtype], B_TYPE=STORED_AS[work.b.storage.stored_dtype])
    _define_a(kernel, work)
    if panels is None:
        _define_strided_b(kernel, work)
    else:
        kernel.define(B=kernel.pointer(panels.storage))


def _launch_one_row(recorder: Recorder, body: Body, work: Contraction) -> None:
    target = recorder.target
    vectors = _cpu_tile(target, work).vectors
    panels = packed_panels(recorder, work, vectors * target.vector_width)
    streams = _ONE_ROW_SUMS // vectors
    kernel = _start(recorder, body, work, 1, "one_row.cl")
    _define_cpu_operands(kernel, work, panels)
    kernel.define(TILE_VECTORS=vectors, STREAMS=streams)
    kernel.launch(work.batches * ceil_div(panels.shape[-2], streams), shape_key=work.shape_key(target))


def _can_read_in_place(work: Contraction) -> bool:
    depths = (work.a, work.a_depth_axes), (work.b, work.b_depth_axes)
    strides = [[view.strides[run.axis] for run in merge_axes(axes, [view])] for view, axes in depths]
    return work.b.strides[-1] == 1 or strides == [[1], [1]]


def _launch_one_row_unpacked(recorder: Recorder, body: Body, work: Contraction) -> None:
    kernel = _start(recorder, body, work, 1, "one_row_unpacked.cl")
    _define_cpu_operands(kernel, work, None)
    kernel.define(TILE_VECTORS=(vectors := min(8, _HEAD_SIZE // kernel.width)))
    kernel.launch(work.batches * ceil_div(work.cols, vectors * kernel.width))


def _launch_tiles(recorder: Recorder, body: Body, work: Contraction, parts: int, packed: bool) -> None:
    target = recorder.target
    tile_rows, vectors = _cpu_tile(target, work)
    panel, max_depth = vectors * target.vector_width, _EXACT_DEPTH if work.whole else 32 * target.vector_width
    panels = packed_panels(recorder, work, panel) if packed else None
    left = replace(work, a=_in_strips(recorder, work))

    kernel = _start(recorder, body, work, parts)
    _define_cpu_operands(kernel, left, panels)
    kernel.define(TILE_ROWS=tile_rows, TILE_VECTORS=vectors, MAX_ROWS=_CPU_MAX_ROWS, MAX_DEPTH=f"({max_depth} + W)")
    kernel.define(WHOLE_VECTORS=work.fixed_cols and work.cols % target.vector_width == 0, LINE_FLOATS=_LINE)
    spare = -ceil_div(work.cols, target.vector_width) % vectors if work.fixed_cols else 0
    kernel.define(LAST_VECTORS=vectors - spare)
    others = work.batches * parts * ceil_div(work.cols, panel)
    row_block = _row_block(work.rows, tile_rows, others, target.compute_units)
    part_depth = max(1, ceil_div(work.depth, parts))
    depth_block = ceil_div(part_depth, ceil_div(part_depth, max_depth) * target.vector_width) * target.vector_width
    kernel.sizes(row_block=row_block, depth_block=depth_block)
    kernel.launch(others * ceil_div(work.rows, row_block), shape_key=work.shape_key(target))


def _in_strips(recorder: Recorder, work: Contraction) -> View:
    """A weight gradient's `a`, with each cache line of rows running on along the depth, where that pays for a copy.

    In place, each step of the depth is a jump, and the lines that a tile visits crowd into a few sets of the cache.
    """
    a, axis = work.a, work.row_axes.stop - 1
    crowded = work.deep and a.innermost == axis and a.shape[axis] % _LINE == 0
    if not crowded or work.cols < _COLS_TO_REPAY_A_COPY or a.size > a.storage.size:  # windows are never unfolded
        return a
    source = a.split_axis(axis, a.shape[axis] // _LINE)
    if (key := ("strips", source, axis)) not in recorder.copies:
        order = (*range(axis + 1), *range(axis + 2, source.ndim), axis + 1)
        recorder.copies[key] = View.fresh(source.shape, a.dtype, order)
        maps.copy(recorder, source, recorder.copies[key])
    return recorder.copies[key]


def _row_block(rows: int, tile_rows: int, others: int, cores: int) -> int:
    """The block of rows that lets the busiest core finish first. Each block also pays for one pass over its panel."""
    count = ceil_div(rows, tile_rows)
    fewest = ceil_div(count, _CPU_MAX_ROWS // tile_rows)
    choices = [ceil_div(count, blocks) for blocks in range(fewest, fewest + cores)]
    return tile_rows * min(choices, key=lambda size: ceil_div(others * ceil_div(count, size), cores) * (size + 1))


def packed_panels(recorder: Recorder, work: Contraction, panel: int) -> View:
    """`b` as (*batch, panels, *depth, panel), with zeros past the last column. Its readers share the copy."""
    b, key = work.b, ("panels", work.b, work.batch_rank, panel)
    if key not in recorder.copies:
        whole, rest = divmod(work.cols, panel)
        shape = (*b.shape[:-1], ceil_div(work.cols, panel), panel)
        last, depth = b.ndim - 1, work.b_depth_axes
        packed = View.fresh(shape, b.dtype, (*work.batch_axes, last, *depth, last + 1), b.storage.steady)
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


def _gpu_tile(target: Target, work: Contraction) -> tiles.GpuTile:
    return tiles.gpu_tile(target, work.shape_key(target), work.rows, work.cols if work.fixed_cols else None)


def _launch_gpu(recorder: Recorder, body: Body, work: Contraction, parts: int) -> None:
    tile, kernel, b = _gpu_tile(recorder.target, work), _start(recorder, body, work, parts), work.b
    kernel.define(DOWN=tile.down, ACROSS=tile.across, ITEM_ROWS=tile.item_rows, ITEM_COLS=tile.item_cols)
    kernel.define(TILE_DEPTH=tile.depth)
    _define_a(kernel, work)
    define_offset(kernel, "B_BATCH", b, work.batch_axes, b.offset)
    define_offset(kernel, "B_ROW", b, range(b.ndim - 1, b.ndim))
    define_offset(kernel, "B_DEPTH", b, work.b_depth_axes)
    operands = {"A": (work.a, work.row_axes, work.a_depth_axes), "B": (b, [b.ndim - 1], work.b_depth_axes)}
    for name, (view, side, depth) in operands.items():
        along_depth = view.innermost not in side
        kernel.define(**{f"{name}_ALONG_DEPTH": along_depth})
        kernel.define_macro(f"{name}_ONE(at)", kernel.load_one(view, "at"))
        kernel.define_macro(f"{name}_FOUR(at)", kernel.load_four(view, "at"))
        kernel.sizes(**{f"{name}_in_quads": _lies_in_quads(view, depth if along_depth else side)})
    groups = work.batches * parts * ceil_div(work.rows, tile.rows) * ceil_div(work.cols, tile.cols)
    kernel.launch(groups, tile.down * tile.across, shape_key=work.shape_key(recorder.target))


def _lies_in_quads(view: View, axes: Sequence[int]) -> bool:
    """Whether every four positions along these axes are one aligned vector in memory."""
    runs = merge_axes(axes, [view])
    if not runs or view.strides[(inner := runs.pop()).axis] != 1:
        return False
    others = [run.axis for run in runs] + [at for at in range(view.ndim) if at not in axes and view.shape[at] > 1]
    return all(number % 4 == 0 for number in (inner.extent, view.offset, *(view.strides[at] for at in others)))
