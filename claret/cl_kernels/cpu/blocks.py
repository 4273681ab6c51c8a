"""A matmul by block-quantized weights, in integers: the rows are rounded to bytes, with a scale for each block."""

from dataclasses import dataclass

from claret.cl_kernels.backend import Backend, Recorder
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import Address
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.types import c_ggml_type
from claret.cl_kernels.codegen.view import Blocks, View
from claret.cl_kernels.common import gemm
from claret.cl_kernels.cpu.tiles import MAX_ROWS, row_block_for
from claret.geometry import INT32, ceil_div
from claret.symbolic import derive

_LONGEST_K = 1024  # that is unpacked at once
_ROWS_FOR_AN_ITEM = 8
_LARGEST_SHORT = 32767


@dataclass(frozen=True)
class Dot:
    """How a block's products are summed.

    Attributes:
        code: A C statement on `sum`, `a` and `b`.
        is_signed: Whether it takes 8-bit weights as signed bytes, whose zero is 0.
        widening: If `code` leaves two sums of 16 bits in each word, the statement that adds those.
    """

    code: str
    is_signed: bool = False
    widening: str = ""


def dot_for(backend: Backend, work: Gemm) -> Dot | None:
    """None unless these kernels suit the work. ggml's types always let the rows be rounded, as ggml itself does."""
    blocks = work.b.storage.blocks
    if not blocks or not (work.has_ggml_columns or _has_onnx_columns(work, blocks)):
        return None
    if not (dot := backend.integer_dot()):
        return None
    if blocks.bits == 8:
        if dot.left.kind == "u":
            return Dot(dot.code)
        return Dot(dot.signed_code, is_signed=True) if blocks.ggml and dot.signed_code else None
    if dot.short_codes and _fits_shorts(blocks) and work.rows != 1:
        return Dot(dot.short_codes[0], widening=dot.short_codes[1])
    return Dot(dot.small_code or dot.code)


def _has_onnx_columns(work: Gemm, blocks: Blocks) -> bool:
    if not work.may_round or blocks.ggml or blocks.has_codes or blocks.bits < 4 or _LONGEST_K % blocks.block_size:
        return False
    return (work.b.strides, work.b.offset, work.k % blocks.block_size, blocks.block_size % 16) == ((1, work.k), 0, 0, 0)


def _fits_shorts(blocks: Blocks) -> bool:
    """Whether half of a block's products fit 16 bits. They may wrap on the way, since the sum starts at the zero's."""
    zero = blocks.zero or 0
    return max(zero, 2**blocks.bits - 1 - zero) * 127 * blocks.block_size // 2 <= _LARGEST_SHORT


def launch(recorder: Recorder, body: Body, work: Gemm, dot: Dot) -> None:
    blocks = work.b.storage.blocks
    assert blocks
    one_row = bool(work.rows == 1)
    rounded = _round_rows(recorder, work, blocks, dot, one_row)
    width = min(8, recorder.backend.vector_width) if one_row and blocks.ggml else None
    kernel = recorder.kernel("cpu/quantized_row.cl" if one_row else "cpu/blocks.cl", width)
    gemm.define_loops(kernel, body, work)
    quantized, *others = map(kernel.pointer, blocks.parts)
    weights = [f"(__global const uchar *){quantized}", *(f"(__global const float *){x}" for x in others), "0", "0"]
    kernel.define(A=kernel.pointer(rounded.storage), WEIGHTS=", ".join(weights[:3]))
    kernel.sizes(k_count=work.k)
    macros = _macros_for(blocks, dot)
    if one_row:
        kernel.define(SUMS=kernel.function("cpu/ggml_row.cl" if blocks.ggml else "cpu/blocks_row.cl", macros))
        kernel.launch(ceil_div(work.cols, kernel.width))
        return
    tile_rows, vectors = (6, 4) if kernel.width == 16 else (4, 2)
    tile = {"TILE_ROWS": tile_rows, "TILE_VECTORS": vectors, "MAX_K": _LONGEST_K}
    kernel.define(TILES=kernel.function("cpu/blocks_tiles.cl", macros | tile), MAX_ROWS=MAX_ROWS, **tile)
    panels = ceil_div(work.cols, vectors * kernel.width)
    step = max(blocks.block_size, 8 * kernel.width)
    row_block = derive(row_block_for, work.rows, tile_rows, panels, recorder.target.compute_units)
    k_block = ceil_div(work.k, ceil_div(work.k, _LONGEST_K) * step) * step
    kernel.sizes(k_block=k_block, row_block=row_block)
    kernel.launch(panels * ceil_div(work.rows, row_block))


def _macros_for(blocks: Blocks, dot: Dot) -> dict[str, str | int]:
    macros: dict[str, str | int] = {"BLOCK": blocks.block_size, "HAS_ZEROS": blocks.zero is None}
    if blocks.ggml:
        macros |= {"TYPE": c_ggml_type(blocks.ggml), "IS_K_QUANT": blocks.ggml.block_size == 256}
        macros["FLIP"] = "0x80808080" if dot.is_signed else "0"
    else:
        macros["BITS"] = blocks.bits
    return macros | {"DOT(sum, a, b)": dot.code} | ({"WIDEN(sum)": dot.widening} if dot.widening else {})


def _round_rows(recorder: Recorder, work: Gemm, blocks: Blocks, dot: Dot, in_planes: bool) -> View:
    """Round the rows to bytes, with a scale and a sum for each block. Layers with one input share the result."""
    macros = {
        "BITS": 8 if blocks.ggml else blocks.bits,
        "BLOCK": blocks.block_size,
        "SUM_FACTOR": -1 if blocks.zero is None else 0 if dot.is_signed else -int(blocks.zero),
        "SHORT_SUMS": bool(dot.widening) and blocks.zero is not None,
        "FOR_GGML": bool(blocks.ggml),
    }
    if (key := ("rounded", work.a, *macros.values())) not in recorder.copies:
        count = work.k // blocks.block_size
        kernel = recorder.kernel("cpu/round_rows.cl")
        recorder.copies[key] = rounded = View.fresh((work.rows, count, blocks.block_size // 4 + 2), INT32)
        gemm.define_a(kernel, work)
        stride = "1" if work.a.strides[-1] == 1 else kernel.size(work.a.strides[-1])
        kernel.define_macro("LOAD_A(at)", kernel.load(work.a, Address("(at)", stride, "W")))
        kernel.define(ROUNDED=kernel.pointer(rounded.storage, write=True), ROWS=_ROWS_FOR_AN_ITEM, **macros)
        if in_planes:
            vectors = ceil_div(work.k * blocks.bits // 32, kernel.width)
            shape = rounded.shape if blocks.ggml else (vectors, 8 // blocks.bits + 2, kernel.width)
            recorder.copies[key] = View.fresh(shape, INT32)
            kernel.define(PLANES=kernel.pointer(recorder.copies[key].storage, write=True))
        kernel.sizes(row_count=work.rows, block_count=count)
        kernel.launch(ceil_div(work.rows, _ROWS_FOR_AN_ITEM))
    return recorder.copies[key]
