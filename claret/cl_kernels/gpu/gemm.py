"""GEMM on a GPU: tiles in local memory, with a register tile for each work-item."""

from collections.abc import Sequence
from dataclasses import replace

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.view import View, merge_axes
from claret.cl_kernels.common import gemm
from claret.cl_kernels.gpu import tiles
from claret.geometry import ceil_div


def launch(recorder: Recorder, body: Body, work: Gemm) -> None:
    """A single row has too few tiles to fill a GPU, so it takes split-K too."""
    tile, work = _tile(recorder, work), replace(work, long_k=work.long_k or (work.rows == 1 and work.fixed_cols))
    gemm.with_split_k(recorder, body, work, (tile.rows, tile.cols), ceil_div, _launch)


def _tile(recorder: Recorder, work: Gemm) -> tiles.GpuTile:
    backend = recorder.backend
    return tiles.choose(backend, work.shape_key(backend.name), work.rows, work.cols if work.fixed_cols else None)


def _launch(recorder: Recorder, body: Body, work: Gemm, split_k: int) -> None:
    tile, kernel, b = _tile(recorder, work), recorder.kernel("gpu/gemm.cl"), work.b
    gemm.define_loops(kernel, body, work)
    gemm.define_sums(kernel, body, work, split_k)
    kernel.define(DOWN=tile.down, ACROSS=tile.across, ITEM_ROWS=tile.item_rows, ITEM_COLS=tile.item_cols)
    kernel.define(TILE_K=tile.k)
    gemm.define_a(kernel, work)
    gemm.define_offset(kernel, "B_BATCH", b, work.batch_axes, b.offset)
    gemm.define_offset(kernel, "B_ROW", b, range(b.ndim - 1, b.ndim))
    gemm.define_offset(kernel, "B_K", b, work.b_k_axes)
    operands = {"A": (work.a, work.row_axes, work.a_k_axes), "B": (b, [b.ndim - 1], work.b_k_axes)}
    for name, (view, side, k_axes) in operands.items():
        along_k = view.innermost not in side
        kernel.define(**{f"{name}_ALONG_K": along_k})
        kernel.define_macro(f"{name}_ONE(at)", kernel.load_one(view, "at"))
        kernel.define_macro(f"{name}_FOUR(at)", kernel.load_four(view, "at"))
        kernel.sizes(**{f"{name}_in_quads": _lies_in_quads(view, k_axes if along_k else side)})
    groups = work.batches * split_k * ceil_div(work.rows, tile.rows) * ceil_div(work.cols, tile.cols)
    kernel.launch(groups, tile.down * tile.across, shape_key=work.shape_key(recorder.backend.name))


def _lies_in_quads(view: View, axes: Sequence[int]) -> bool:
    """Whether every four positions along these axes are one aligned vector in memory."""
    runs = merge_axes(axes, [view])
    if not runs or view.strides[(inner := runs.pop()).axis] != 1:
        return False
    others = [run.axis for run in runs] + [at for at in range(view.ndim) if at not in axes and view.shape[at] > 1]
    return all(number % 4 == 0 for number in (inner.extent, view.offset, *(view.strides[at] for at in others)))
