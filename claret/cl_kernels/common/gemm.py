"""What the GEMM kernels of all back ends share: their loops, their operands' offsets, and split-K."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from claret.cl_kernels.backend import DotProduct, Recorder
from claret.cl_kernels.codegen.body import Body, storing_root
from claret.cl_kernels.codegen.builder import Indices, KernelBuilder
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.types import c_type
from claret.cl_kernels.codegen.view import View, merge_axes
from claret.cl_kernels.common.reductions import finish, first_part
from claret.cl_kernels.common.words import words
from claret.geometry import FLOAT32, OperandType, ceil_div
from claret.symbolic import is_symbolic, largest, same, smallest

FEW_COLUMNS = 32  # with no more, a narrow `a` is widened about once even if each tile does that itself

_SHORTEST_PART = 256  # of K
_GROUPS_TO_FILL_A_UNIT = 4


def matmul(
    recorder: Recorder,
    body: Body,
    a: View,
    b: View,
    *thin: View,
    integer: bool = False,
    operands: OperandType = "float32",
    panels_for: tuple[int, bool] | None = None,
    integer_dot: DotProduct | None = None,
    may_round: bool = False,
) -> None:
    """Launch a matmul. If `b` is in panels, `panels_for` gives the result's columns, and whether they or K are cut.

    With `integer_dot`, the operands' values fit that instruction's types. `thin` has the operands of a product to add.
    """
    if panels_for:
        gemm(recorder, body, replace(_with_panels(a, b, *panels_for), thin=thin))
        return
    backend = recorder.backend
    is_narrow = b.storage.blocks or b.dtype.itemsize == 1
    is_transposed = any(view.innermost == a.ndim - 2 for view in body.views()[:1])
    if a.ndim == b.ndim and b.shape[-1] > 1 and is_transposed and not (integer_dot or is_narrow or thin):
        # Compute the result's transpose: stores are fast only along the columns.
        swap = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
        a, b, body = b.permute(swap), a.permute(swap), body.rearrange(lambda view: view.permute(swap))
    dot = integer_dot or (None if is_narrow or integer else backend.float_dot(operands))
    work = _in_words(recorder, a, b, dot) if dot and a.size and a.shape[-1] % dot.count == 0 else Gemm(a, b, b.ndim - 2)
    single = b.ndim == 2
    long_k = single and a.ndim == 2 and not (b.invariant or is_narrow) and a.strides[1] > a.strides[0]
    work = replace(
        work,
        long_k=long_k,
        fixed_cols=single and not is_symbolic(b.shape[-1]),
        may_pack=bool(integer_dot) or not is_narrow,
    )
    gemm(recorder, body, replace(work, integer=integer, operands=operands, may_round=may_round, thin=thin))


def _in_words(recorder: Recorder, a: View, b: View, dot: DotProduct) -> Gemm:
    a = words(recorder, a, a.ndim - 1, dot.left)
    cols = b.shape[-1]
    if b.ndim == 2 and b.invariant and cols and (width := recorder.backend.panel_width(cols)) and cols % width == 0:
        panels = words(recorder, b.split_axis(1, cols // width).permute((1, 0, 2)), 1, dot.right, row_major=True)
        return replace(_with_panels(a, panels, cols, cuts_columns=True), dot=dot.code)
    return Gemm(a, words(recorder, b, b.ndim - 2, dot.right), b.ndim - 2, dot=dot.code)


def _with_panels(a: View, panels: View, cols: int, cuts_columns: bool) -> Gemm:
    if cuts_columns:
        return Gemm(a, replace(panels, shape=(a.shape[-1], cols), strides=panels.strides[1:]), panels=panels)
    return Gemm(a.split_axis(a.ndim - 1, panels.shape[0]), panels.permute((0, 2, 1)), may_pack=False)


def gemm(recorder: Recorder, body: Body, work: Gemm) -> None:
    if work.batches * work.rows * work.cols:
        recorder.backend.launch_gemm(recorder, body, work)


def choose_split_k(
    recorder: Recorder,
    body: Body,
    work: Gemm,
    tile: tuple[int, int],
    choose: Callable[[int, int], int],
    launch: Callable[[Recorder, Body, Gemm, int], None],
) -> None:
    """Splits a long K where the tiles would not fill the device. `choose` gets the groups wanted, and the tiles."""
    tiles = work.batches * ceil_div(work.rows, tile[0]) * ceil_div(work.cols, tile[1])
    wanted = _GROUPS_TO_FILL_A_UNIT * recorder.target.compute_units
    if not work.long_k or work.integer or is_symbolic(tiles) or tiles >= wanted:
        launch(recorder, body, work, 1)
        return
    most = recorder.target.most_floats // (work.batches * work.rows * work.cols)
    split_k = largest(1, smallest(choose(wanted, tiles), work.k // _SHORTEST_PART, most))
    launch_split_k(recorder, body, work, split_k, lambda storing: launch(recorder, storing, work, split_k))


def launch_split_k(recorder: Recorder, body: Body, work: Gemm, split_k: int, launch: Callable[[Body], None]) -> None:
    """`launch` gets a body that stores each part's sums. A second kernel adds them in order, and runs `body`."""
    partials = View.fresh((split_k, *work.result_shape), FLOAT32)
    launch(storing_root(first_part(partials), partials.strides[0]))
    finish(recorder, body, dict.fromkeys(body.roots(), partials))
    recorder.launches[-1] = replace(recorder.launches[-1], shape_key=recorder.shape_key(work))


def define_loops(kernel: KernelBuilder, body: Body, work: Gemm) -> Indices:
    """Define a GEMM's loops and its epilogue."""
    views = body.views() or [View.fresh(work.result_shape, FLOAT32)]
    indices = kernel.loops(
        batch=merge_axes(work.batch_axes, views),
        row=merge_axes(work.row_axes, views),
        col=merge_axes([work.row_axes.stop], views),
    )
    kernel.define(EPILOGUE=epilogue(kernel, body, indices), INTEGER=work.integer)
    if work.dot:
        kernel.define_macro("DOT(sum, a, b)", work.dot)
    return indices


def define_sums(kernel: KernelBuilder, body: Body, work: Gemm, split_k: int, multiple: int = 4) -> None:
    """Each part of K starts at a `multiple`."""
    kernel.define(ROOT_TYPE=c_type(next((x.dtype for x in body.roots()), FLOAT32), kernel.width))
    kernel.sizes(k_count=work.k, split_k=split_k, part_k=multiple * ceil_div(work.k, multiple * split_k))


def define_a(kernel: KernelBuilder, work: Gemm) -> None:
    define_offset(kernel, "A_BATCH", work.a, work.batch_axes, work.a.offset)
    define_offset(kernel, "A_ROW", work.a, work.row_axes)
    define_offset(kernel, "A_K", work.a, work.a_k_axes)


def define_offset(kernel: KernelBuilder, name: str, view: View, axes: Sequence[int], start: int | None = None) -> None:
    """A stride where one serves, else a table: a lookup is much cheaper than dividing a position into its axes."""
    runs = merge_axes(axes, [view])
    if len(runs) > 1 and view.size:
        code = kernel.lookup(view.offsets(axes), "at")
    else:
        stride = view.strides[runs[0].axis] if runs else 0
        code = "(at)" if same(stride, 1) else f"(at) * {kernel.size(stride)}"
    kernel.define_macro(f"{name}(at)", f"({code})" if start is None else f"({code} + {kernel.size(start)})")
