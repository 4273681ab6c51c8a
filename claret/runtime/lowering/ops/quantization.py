"""Quantized tensors, matmuls and convolutions. Gradients pass straight through rounding, but not clipping."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from claret.geometry import FLOAT32, FLOAT64, INT32, DType
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.quantized import center
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops import blocks
from claret.runtime.lowering.ops.casts import convert
from claret.runtime.lowering.ops.convolution import window_for, with_bias
from claret.runtime.lowering.registry import lowers
from claret.runtime.model.tensors import dtype_of

_UINT8 = np.dtype(np.uint8)
_LONGEST_FLOAT32_SUM = 2**24 // 255**2  # float32 adds this many products of bytes exactly


def spread(values: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or zero point, shaped to broadcast over `x`: one in all, one along an axis, or one for each block."""
    if values.size == 1:
        return ir.reshape(values, ())
    axis = ir.axis_of(axis, x.ndim)
    if block_size:
        return ir.gather(values, ir.constant(np.arange(x.shape[axis]) // block_size, INT32), axis)
    return ir.along(values, axis, x.ndim) if values.ndim == 1 else values


def _subtract_zero(x: Node, zero: Node | None, axis: int, block_size: int = 0, dtype: DType = FLOAT32) -> Node:
    x = blocks.in_bytes(x)
    shift = zero and spread(convert(zero, dtype), x, axis, block_size)
    if x.dtype.name in ("int8", "uint8") and dtype == FLOAT32:
        return center(convert(x, dtype), shift or 0, signed=x.dtype.kind == "i")
    return convert(x, dtype) - shift if shift else convert(x, dtype)


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    _: Context,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Node:
    dtype = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else _UINT8
    steps = convert(x, FLOAT32) / spread(convert(scale, FLOAT32), x, axis, block_size)
    steps = convert(steps, dtype_of(precision)) if precision else steps
    shift = 0 if zero is None else spread(convert(zero, steps.dtype), x, axis, block_size)
    if "int" not in dtype.name:
        return convert(steps + shift, dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    rounded = ir.clip(ir.straight_through(steps, ir.rint(steps)) + shift, limits.min, limits.max)
    is_narrow = dtype.isbuiltin == 1 and dtype.itemsize <= 2 and rounded.dtype == FLOAT32
    return ir.cast_exact(rounded, dtype) if is_narrow else convert(rounded, dtype)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    _: Context,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    factors = scale if scale.dtype == FLOAT64 else convert(scale, FLOAT32)
    y = blocks.kept_packed(x, factors, zero, axis, block_size)
    y = y or _subtract_zero(x, zero, axis, block_size, factors.dtype) * spread(factors, x, axis, block_size)
    return convert(y, dtype_of(output_dtype)) if output_dtype else y


@lowers("DynamicQuantizeLinear")
def quantize_dynamically(context: Context, x: Node) -> list[Node]:
    low = ir.minimum(ir.reshape(ir.reduce_min(x, range(x.ndim)), ()), 0)
    high = ir.maximum(ir.reshape(ir.reduce_max(x, range(x.ndim)), ()), 0)
    scale = ir.where(ir.equal(low, high), 1, (high - low) / 255)
    zero = ir.cast(ir.rint(ir.clip(-low / scale, 0, 255)), _UINT8)
    return [quantize(context, x, scale, zero), scale, zero]


def _exact_sums(product: Callable[[Node, Node], Node], a: Node, b: Node, k: int) -> Node:
    """A matmul or convolution of centered bytes, as int32."""
    if k <= _LONGEST_FLOAT32_SUM:
        return ir.cast_exact(product(a, b), INT32)
    return ir.with_integer_sums(product(a, b))


def integer_matmul(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    if "float" in a.dtype.name:  # QLinearMatMul also takes 8-bit floats
        return ir.matmul(_subtract_zero(a, a_zero, -2), _subtract_zero(b, b_zero, -1))
    return _exact_sums(ir.matmul, _subtract_zero(a, a_zero, -2), _subtract_zero(b, b_zero, -1), a.shape[-1])


def _conv(x: Node, weight: Node, x_zero: Node | None, weight_zero: Node | None, group: int = 1, **sliding: Any) -> Node:
    window = window_for(x, **{"kernel_shape": weight.shape[2:], **sliding})
    operands = _subtract_zero(x, x_zero, 1), _subtract_zero(weight, weight_zero, 0)
    return _exact_sums(lambda a, b: ir.conv(a, b, window, group), *operands, math.prod(weight.shape[1:]))


@lowers("MatMulInteger")
def matmul_integer(_: Context, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    return ir.cast(integer_matmul(a, b, a_zero, b_zero), INT32)


@lowers("ConvInteger")
def conv_integer(
    _: Context, x: Node, weight: Node, x_zero: Node | None = None, weight_zero: Node | None = None, **attributes: Any
) -> Node:
    return ir.cast(_conv(x, weight, x_zero, weight_zero, **attributes), INT32)


@lowers("QLinearMatMul")
def matmul_quantized(
    context: Context,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    sums = ir.cast(integer_matmul(a, b, a_zero, b_zero), FLOAT32)
    return quantize(context, sums * (spread(a_scale, a, -2) * spread(b_scale, b, -1)), scale, zero)


@lowers("QLinearConv")
def conv_quantized(
    context: Context, x: Node, x_scale: Node, x_zero: Node, weight: Node, weight_scale: Node, weight_zero: Node,
    scale: Node, zero: Node, bias: Node | None = None, **attributes: Any,
) -> Node:  # fmt: skip
    sums = with_bias(
        ir.cast(_conv(x, weight, x_zero, weight_zero, **attributes), FLOAT32), bias and ir.cast(bias, FLOAT32)
    )
    return quantize(context, sums * (x_scale * spread(weight_scale, sums, 1)), scale, zero)


@lowers("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    _: Context, a: Node, b: Node, a_scale: Node, b_scale: Node, a_zero: Node | None = None, b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:  # fmt: skip
    y = ir.cast(integer_matmul(a, b, a_zero, b_zero), FLOAT32) * (spread(a_scale, a, -2) * spread(b_scale, b, -1))
    return y if bias is None else y + bias


@lowers("com.microsoft.DynamicQuantizeMatMul")
def matmul_dynamically(
    context: Context, x: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    a, a_scale, a_zero = quantize_dynamically(context, x)
    return matmul_to_float(context, a, b, a_scale, b_scale, a_zero, b_zero, bias)
