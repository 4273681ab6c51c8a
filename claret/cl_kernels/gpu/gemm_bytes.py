"""Rows times a weight that is quantized in blocks, by dot products of bytes. The rows are rounded as on a CPU."""

from claret.cl_kernels.backend import Backend, IntegerDot, Recorder
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import Address, KernelBuilder
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.types import c_ggml_type
from claret.cl_kernels.codegen.view import Blocks, Storage, View
from claret.cl_kernels.common import gemm
from claret.cl_kernels.gpu import tiles
from claret.cl_kernels.gpu.tiles import GpuTile
from claret.geometry import FLOAT32, INT32, ceil_div

_TILES = [GpuTile(16, 16, 4, 8, 64), GpuTile(8, 16, 4, 4, 64)]
_LOCAL_BYTES = 20 * 1024
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 32  # of the rows


def dot_for(backend: Backend, work: Gemm) -> IntegerDot | None:
    """None unless these kernels suit the work, whose rows may be rounded."""
    blocks = work.b.storage.blocks
    if not blocks or not work.k or not (work.has_ggml_columns or _has_onnx_columns(work, blocks)):
        return None
    fits = backend.group_size >= _TILES[0].group_size(None) and backend.target.local_memory >= _LOCAL_BYTES
    return backend.integer_dot() if fits else None


def launch(recorder: Recorder, body: Body, work: Gemm, dot: IntegerDot) -> None:
    blocks = work.b.storage.blocks
    assert blocks
    block = _LONGEST_BLOCK if blocks.block_size % _LONGEST_BLOCK == 0 else _SHORTEST_BLOCK
    rounded, scales = _round_rows(recorder, work, block)
    tile, split_k = tiles.choose(recorder.backend, work, _TILES, None)

    def launch_tiles(body: Body) -> None:
        kernel = recorder.kernel("gpu/gemm_bytes.cl")
        kernel.has_fixed_alignment = work.fixed_cols
        gemm.define_loops(kernel, body, work)
        gemm.define_sums(kernel, body, work, split_k, multiple=tile.k)
        kernel.define(DOWN=tile.down, ACROSS=tile.across, ITEM_COLS=tile.item_cols, TILE_K=tile.k, BLOCK=block)
        kernel.define(BYTES=kernel.pointer(rounded), SCALES=kernel.pointer(scales), IS_SIGNED=dot.left.kind == "i")
        kernel.define_macro("DOT(sum, a, b)", dot.code)
        _define_weights(kernel, blocks)
        groups = split_k * ceil_div(work.rows, tile.rows) * ceil_div(work.cols, tile.cols)
        kernel.launch(groups, tile.group_size(None), shape_key=recorder.shape_key(work))

    if split_k == 1:
        launch_tiles(body)
    else:
        gemm.launch_split_k(recorder, body, work, split_k, launch_tiles)


def _has_onnx_columns(work: Gemm, blocks: Blocks) -> bool:
    if blocks.ggml or blocks.has_codes or blocks.bits not in (4, 8) or blocks.block_size % _SHORTEST_BLOCK:
        return False
    return (work.b.strides, work.b.offset, work.k % blocks.block_size) == ((1, work.k), 0, 0)


def _round_rows(recorder: Recorder, work: Gemm, block: int) -> tuple[Storage, Storage]:
    """The bytes, and two floats for each block. Layers with one input share them."""
    keys = ("rounded", work.a, block), ("scales", work.a, block)
    if keys[0] not in recorder.copies:
        count = work.rows * (work.k // block)
        recorder.copies[keys[0]] = rounded = View.fresh((count * block // 4,), INT32)
        recorder.copies[keys[1]] = scales = View.fresh((count * 2,), FLOAT32)
        kernel = recorder.kernel("gpu/round_rows.cl")
        gemm.define_a(kernel, work)
        stride = "1" if work.a.strides[-1] == 1 else kernel.size(work.a.strides[-1])
        kernel.define_macro("LOAD_A(at)", kernel.load(work.a, Address("(at)", stride, "4")))
        kernel.define(BYTES=kernel.pointer(rounded.storage, True), SCALES=kernel.pointer(scales.storage, True))
        kernel.define(BLOCK=block)
        kernel.sizes(block_count=work.k // block)
        kernel.launch_items(count)
    return recorder.copies[keys[0]].storage, recorder.copies[keys[1]].storage


def _define_weights(kernel: KernelBuilder, blocks: Blocks) -> None:
    def of_block(part: Storage) -> str:
        return kernel.load_one(View.over(part, (part.size,)), f"(at) / {blocks.block_size}")

    kernel.define(QUANTIZED=kernel.pointer(blocks.parts[0]), BITS=blocks.bits)
    if blocks.ggml:
        kernel.define(TYPE=c_ggml_type(blocks.ggml))
    else:
        kernel.define_macro("SCALE(at)", of_block(blocks.parts[1]))
        kernel.define_macro("ZERO(at)", of_block(blocks.parts[2]) if blocks.zero is None else str(blocks.zero))
