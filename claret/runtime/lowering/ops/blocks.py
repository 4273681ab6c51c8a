"""Weights of 2, 4 or 8 bits with a scale for each block. They stay packed, and are widened as they are read."""

import weakref
from collections.abc import Callable, Hashable

import ml_dtypes
import numpy as np

from claret.cpu_kernels.blocks import pack
from claret.geometry import FLOAT32, INT32, Array, ceil_div
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.leaves import CONSTANT
from claret.runtime.ir.matmuls import with_rounded_input
from claret.runtime.ir.quantized import dequantize_blocks
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.casts import convert
from claret.runtime.lowering.registry import UnsupportedError, lowers

_UINT8 = np.dtype(np.uint8)
_INTEGERS = ("int2", "uint2", "int4", "uint4", "int8", "uint8")
_IN_BYTES = 4  # the accuracy_level that lets the input be rounded
_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_NF4 = [
    -1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
]  # fmt: skip
_BNB4_CODES = [[*_FP4, *(-code for code in _FP4)], _NF4]

_rewritten: dict[Hashable, Array] = {}


def _once(constant: Node, rewrite: Callable[[Array], Array], *how: Hashable) -> Node:
    """Every plan shares the result, for as long as the model lives."""
    if (key := (id(array := constant.attrs["value"]), *how)) not in _rewritten:
        _rewritten[key] = rewrite(array)
        weakref.finalize(array, _rewritten.pop, key)
    return ir.constant(_rewritten[key])


def in_bytes(x: Node) -> Node:
    """A constant of narrower integers, as int8."""
    is_narrow = x.op is CONSTANT and x.dtype.name in _INTEGERS[:4]
    return _once(x, lambda quantized: quantized.astype(np.int8)) if is_narrow else x


def kept_packed(x: Node, scales: Node, zeros: Node | None, axis: int, block_size: int) -> Node | None:
    """The floats of a constant with blocks along any axis. None for anything else."""
    if x.op is not CONSTANT or x.dtype.name not in _INTEGERS or not block_size or block_size % 16 or not x.size:
        return None
    axis = ir.axis_of(axis, x.ndim)
    limits = ml_dtypes.iinfo(x.dtype)  # type: ignore[no-untyped-call]
    extent = x.shape[axis]
    if scales.dtype != FLOAT32 or scales.shape != ir.with_extent(x.shape, axis, ceil_div(extent, block_size)):
        return None

    def pack_rows(quantized: Array) -> Array:
        rows = np.moveaxis(quantized.astype(np.int16) - limits.min, axis, -1)
        return np.ascontiguousarray(
            pack(np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, -extent % block_size)]), limits.bits)
        )

    shifts = ir.move_axis(_as_floats(zeros) - limits.min, axis, -1) if zeros else -limits.min
    quantized = _once(x, pack_rows, axis, block_size)
    scales = ir.move_axis(scales, axis, -1)
    return ir.move_axis(_rows(quantized, scales, shifts, limits.bits, block_size, extent), -1, axis)


def _rows(packed: Node, scales: Node, zeros: Node | float, bits: int, block_size: int, extent: int) -> Node:
    """`scales` has the result's shape, but for its last axis."""
    flat = dequantize_blocks(packed, scales, bits, block_size, zeros)
    rows = ir.reshape(flat, (*scales.shape[:-1], scales.shape[-1] * block_size))
    return ir.take_range(rows, rows.ndim - 1, range(extent))


def _as_floats(quantized: Node) -> Node:
    """Through int32, so that they are folded to a constant and not widened at each run."""
    return ir.cast(convert(quantized, INT32), FLOAT32)


def _unpack(packed: Node, bits: int, extent: int) -> Node:
    """The packed values as floats, along the last axis."""
    fields = ir.shift_right(ir.unsqueeze(packed, -1), ir.constant(range(0, 8, bits), _UINT8))
    quantized = ir.merge_axes(ir.bit_and(fields, 2**bits - 1), packed.ndim - 1)
    return _as_floats(ir.take_range(quantized, quantized.ndim - 1, range(extent)))


def _check_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"quantized values of {bits} bits")


@lowers("com.microsoft.MatMulNBits")
def matmul_packed(
    context: Context, x: Node, packed: Node, scales: Node, zeros: Node | None = None, groups: Node | None = None,
    bias: Node | None = None, *, K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Node:  # fmt: skip
    _check_bits(bits)
    if weight_prepacked:
        raise UnsupportedError(f"weight_prepacked={weight_prepacked}, which is a layout of onnxruntime's CUDA kernels")
    if not packed.size:  # a projection that is left out
        y = ir.full((*x.shape[:-1], N), 0, x.dtype)
        return y + bias if bias else y
    scales = ir.reshape(scales, (N, count := ceil_div(K, block_size)))
    if zeros:
        zeros = ir.reshape(zeros, (N, zeros.size // N))
        zeros = _unpack(zeros, bits, count) if zeros.dtype == _UINT8 else zeros
    if groups:  # each row of the weight names its block
        picks = context.checked_indices(ir.take_range(groups, 0, range(K)), count)
        quantized = _rows(packed, ir.full(scales.shape, 1, FLOAT32), 0, bits, block_size, K)
        weight = (quantized - (ir.gather(zeros, picks, 1) if zeros else 2 ** (bits - 1))) * ir.gather(scales, picks, 1)
    else:
        weight = _rows(packed, scales, zeros or 2 ** (bits - 1), bits, block_size, K)
    y = ir.matmul(x, ir.transpose(weight))
    y = with_rounded_input(y) if accuracy_level == _IN_BYTES else y
    return y + bias if bias else y


@lowers("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    _: Context, x: Node, packed: Node, scales: Node, *, K: int, N: int, block_size: int, quant_type: int,
    transB: int = 1, training_mode: int = 0,
) -> Node:  # fmt: skip
    """Its bytes are filled from the high bits, and its blocks run on from row to row."""
    if packed.op is CONSTANT:
        swapped = _once(packed, lambda quantized: quantized << 4 | quantized >> 4)
    else:
        swapped = ir.bit_or(ir.shift_left(packed, 4), ir.shift_right(packed, 4))
    quantized = ir.pad_axis(ir.reshape(swapped, (packed.size,)), 0, 0, scales.size * block_size // 2 - packed.size)
    flat = dequantize_blocks(quantized, scales, 4, block_size, codes=ir.constant(_BNB4_CODES[quant_type], FLOAT32))
    weight = ir.reshape(ir.take_range(flat, 0, range(N * K)), (N, K))
    return ir.matmul(x, ir.transpose(weight) if transB else weight)


@lowers("com.microsoft.GatherBlockQuantized")
def gather_packed(
    context: Context, table: Node, indices: Node, scales: Node, zeros: Node | None = None, *, bits: int = 4,
    block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Node:  # fmt: skip
    along, axis = (ir.axis_of(given, table.ndim) for given in (quantize_axis, gather_axis))
    if table.dtype != _UINT8:
        floats = kept_packed(table, scales, zeros, along, block_size)
    elif along == table.ndim - 1:
        _check_bits(bits)
        shifts = _unpack(zeros, bits, scales.shape[-1]) if zeros else 2 ** (bits - 1)
        quantized = ir.pad_axis(table, along, 0, scales.shape[-1] * block_size * bits // 8 - table.shape[-1])
        floats = _rows(quantized, scales, shifts, bits, block_size, table.shape[-1] * 8 // bits)
    else:
        floats = None
    if not floats:
        raise UnsupportedError(f"a table of {table.dtype} that has blocks of {block_size} along axis {along}")
    return ir.gather(floats, context.checked_indices(indices, floats.shape[axis]), axis)
