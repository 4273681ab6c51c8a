"""A matmul by block-quantized weights, in integers: the rows are rounded to bytes, with a scale for each block."""

from claret.cl_kernels.backend import Backend, Recorder
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import Address
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.view import Blocks, View
from claret.cl_kernels.common import gemm
from claret.cl_kernels.cpu.tiles import MAX_ROWS, row_block_for
from claret.geometry import INT32, ceil_div
from claret.symbolic import derive

_LONGEST_K = 1024  # that is unpacked at once
_ROWS_FOR_AN_ITEM = 8


def dot_for(backend: Backend, work: Gemm) -> str:
    """The instruction to use, if this kernel suits the work."""
    blocks = work.b.storage.blocks
    b = work.b
    if not (blocks and work.may_round) or blocks.has_codes or blocks.bits < 4 or _LONGEST_K % blocks.block_size:
        return ""
    is_whole = (b.strides, b.offset, work.k % blocks.block_size, blocks.block_size % 16) == ((1, work.k), 0, 0, 0)
    if not is_whole or not (dot := backend.integer_dot()):
        return ""
    if blocks.bits == 4:
        return dot.small_code or dot.code
    return dot.code if dot.left.kind == "u" else ""


def launch(recorder: Recorder, body: Body, work: Gemm, dot: str) -> None:
    blocks = work.b.storage.blocks
    assert blocks
    one_row = bool(work.rows == 1)
    rounded = _round_rows(recorder, work, blocks, one_row)
    kernel = recorder.kernel("cpu/blocks_row.cl" if one_row else "cpu/blocks.cl")
    gemm.define_loops(kernel, body, work)
    quantized, scales, zeros = (kernel.pointer(blocks.parts[at]) for at in (0, 1, -1))
    kernel.define(A=kernel.pointer(rounded.storage), QUANTIZED=quantized, SCALES=scales, ZEROS=zeros)
    kernel.define(BITS=blocks.bits, BLOCK=blocks.block_size, HAS_ZEROS=blocks.zero is None)
    kernel.define_macro("DOT(sum, a, b)", dot)
    kernel.sizes(k_count=work.k)
    if one_row:
        kernel.launch(ceil_div(work.cols, kernel.width))
        return
    tile_rows, vectors = (6, 4) if kernel.width == 16 else (4, 2)
    kernel.define(TILE_ROWS=tile_rows, TILE_VECTORS=vectors, MAX_ROWS=MAX_ROWS, MAX_K=_LONGEST_K)
    panels = ceil_div(work.cols, vectors * kernel.width)
    step = max(blocks.block_size, 8 * kernel.width)
    row_block = derive(row_block_for, work.rows, tile_rows, panels, recorder.target.compute_units)
    k_block = ceil_div(work.k, ceil_div(work.k, _LONGEST_K) * step) * step
    kernel.sizes(k_block=k_block, row_block=row_block)
    kernel.launch(panels * ceil_div(work.rows, row_block))


def _round_rows(recorder: Recorder, work: Gemm, blocks: Blocks, in_planes: bool) -> View:
    """Round the rows to bytes, with a scale and a sum for each block. Layers with one input share the result."""
    if (key := ("rounded", work.a, blocks.bits, blocks.block_size, blocks.zero)) not in recorder.copies:
        count = work.k // blocks.block_size
        kernel = recorder.kernel("cpu/round_rows.cl")
        recorder.copies[key] = rounded = View.fresh((work.rows, count, blocks.block_size // 4 + 2), INT32)
        gemm.define_a(recorder, kernel, work)
        stride = "1" if work.a.strides[-1] == 1 else kernel.size(work.a.strides[-1])
        kernel.define_macro("LOAD_A(at)", kernel.load(work.a, Address("(at)", stride, "W")))
        kernel.define(ROUNDED=kernel.pointer(rounded.storage, write=True), BITS=blocks.bits, BLOCK=blocks.block_size)
        kernel.define(SUM_FACTOR=-1 if blocks.zero is None else -int(blocks.zero), ROWS=_ROWS_FOR_AN_ITEM)
        if in_planes:
            vectors = ceil_div(work.k * blocks.bits // 32, kernel.width)
            recorder.copies[key] = View.fresh((vectors, 8 // blocks.bits + 2, kernel.width), INT32)
            kernel.define(PLANES=kernel.pointer(recorder.copies[key].storage, write=True))
        kernel.sizes(row_count=work.rows, block_count=count)
        kernel.launch(ceil_div(work.rows, _ROWS_FOR_AN_ITEM))
    return recorder.copies[key]
