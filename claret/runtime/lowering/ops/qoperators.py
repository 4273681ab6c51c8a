"""The ops on bytes that onnxruntime's quantizers write. Each is its float op, between dequantizing and quantizing."""

from collections.abc import Callable
from typing import Any

from claret.geometry import FLOAT32, INT32
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.activations import ACTIVATIONS
from claret.runtime.lowering.ops.attention import attention_of_projection
from claret.runtime.lowering.ops.fused import embed_layer_norm
from claret.runtime.lowering.ops.pooling import average_pool
from claret.runtime.lowering.ops.quantization import (
    conv_quantized,
    dequantize,
    integer_matmul,
    matmul_to_float,
    quantize,
    spread,
)
from claret.runtime.lowering.ops.recurrent import lstm
from claret.runtime.lowering.registry import lowers
from claret.runtime.lowering.values import tensor


def _like(x: Node, context: Context, y: Node, scale: Node, zero: Node | None = None) -> Node:
    return quantize(context, y, scale, zero or ir.constant(0, x.dtype))


def _in_any_layout(x: Node, channels_last: int, op: Callable[[Node], Node]) -> Node:
    return ir.move_axis(op(ir.move_axis(x, -1, 1)), 1, -1) if channels_last else op(x)


def _unary(name: str, op: Callable[..., Node]) -> None:
    @lowers(f"com.microsoft.QLinear{name}")
    def lower(
        context: Context, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None, *,
        channels_last: int = 0, **attributes: Any,
    ) -> Node:  # fmt: skip
        floats = dequantize(context, x, x_scale, x_zero)
        return _like(
            x, context, _in_any_layout(floats, channels_last, lambda y: op(context, y, **attributes)), scale, zero
        )


def _binary(name: str, op: Callable[[Node, Node], Node]) -> None:
    @lowers(f"com.microsoft.QLinear{name}")
    def lower(
        context: Context, a: Node, a_scale: Node, a_zero: Node | None, b: Node, b_scale: Node, b_zero: Node | None,
        scale: Node, zero: Node | None = None,
    ) -> Node:  # fmt: skip
        y = op(dequantize(context, a, a_scale, a_zero), dequantize(context, b, b_scale, b_zero))
        return _like(a, context, y, scale, zero)


def _softmax(_: Context, x: Node, opset: int, axis: int = -1) -> Node:
    first = ir.axis_of(axis, x.ndim)
    return ir.softmax(x, [first] if opset >= 13 else range(first, x.ndim))


def _mean(context: Context, x: Node, axes: list[int], keepdims: int) -> Node:
    mean = ir.reduce_mean(x, reduced := context.axes(axes, x.ndim))
    return mean if keepdims else ir.squeeze(mean, reduced)


_unary("Sigmoid", lambda _, x: ir.sigmoid(x))
_unary("LeakyRelu", lambda _, x, **attributes: ACTIVATIONS["LeakyRelu"](x, **attributes))
_unary("Softmax", _softmax)
_unary("AveragePool", average_pool)
_unary("GlobalAveragePool", lambda _, x: ir.reduce_mean(x, range(2, x.ndim)))
_unary("ReduceMean", _mean)
_binary("Add", Node.__add__)
_binary("Mul", Node.__mul__)


@lowers("com.microsoft.QLinearWhere")
def where(context: Context, condition: Node, *operands: Node) -> Node:
    chosen = ir.where(condition, dequantize(context, *operands[:3]), dequantize(context, *operands[3:6]))
    return _like(operands[0], context, chosen, *operands[6:])


@lowers("com.microsoft.QLinearConcat")
def concat(context: Context, scale: Node, zero: Node, *operands: Node, axis: int) -> Node:
    parts = [dequantize(context, *operands[at : at + 3]) for at in range(0, len(operands), 3)]
    return quantize(context, ir.concat(parts, ir.axis_of(axis, parts[0].ndim)), scale, zero)


@lowers("com.microsoft.QLinearConv")
def conv(context: Context, x: Node, *operands: Node, channels_last: int = 0, **attributes: Any) -> Node:
    return _in_any_layout(x, channels_last, lambda y: conv_quantized(context, y, *operands, **attributes))


@lowers("com.microsoft.QGemm")
def gemm(
    context: Context, a: Node, a_scale: Node, a_zero: Node | None, b: Node, b_scale: Node, b_zero: Node | None = None,
    bias: Node | None = None, scale: Node | None = None, zero: Node | None = None, *, alpha: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Node:  # fmt: skip
    a, b = ir.transpose(a) if transA else a, ir.transpose(b) if transB else b
    sums = ir.cast(integer_matmul(a, b, a_zero, b_zero), FLOAT32)
    y = (sums + ir.cast(bias, FLOAT32) if bias else sums) * (a_scale * spread(b_scale, b, 1) * alpha)
    return _like(a, context, y, scale, zero) if scale else y


@lowers("com.microsoft.QAttention")
def attention(
    context: Context, x: Node, weight: Node, bias: Node, x_scale: Node, weight_scale: Node, mask: Node | None = None,
    x_zero: Node | None = None, weight_zero: Node | None = None, past: Node | None = None, **attributes: Any,
) -> list[Node]:  # fmt: skip
    projected = matmul_to_float(context, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attention_of_projection(projected, mask, past, None, **attributes)


@lowers("com.microsoft.QEmbedLayerNormalization")
def embedding(
    context: Context, tokens: Node, segments: Node | None, *operands: Node | None, **attributes: Any
) -> list[Node]:
    tables = operands[:5]
    mask = operands[5]
    scales = operands[6:11]
    zeros = (*operands[11:], *[None] * 5)
    words, places, kinds, gain, shift = (
        x and dequantize(context, x, tensor(scale), zero) for x, scale, zero in zip(tables, scales, zeros, strict=False)
    )
    learnt = tensor(words), tensor(places), kinds, tensor(gain), tensor(shift)
    return embed_layer_norm(context, tokens, segments, *learnt, mask and ir.cast(mask, INT32), **attributes)[:2]


@lowers("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(context: Context, x: Node, *operands: Node | None, **attributes: Any) -> list[Node]:
    """Its inputs and states stay floats, where onnxruntime rounds them too."""

    def floats(weight: Node | None, scale: Node | None, zero: Node | None) -> Node:
        scale, zero = (ir.reshape(y, (y.shape[0], 1, y.size // y.shape[0])) for y in map(tensor, (scale, zero)))
        return ir.transpose(dequantize(context, tensor(weight), scale, zero))

    weights = floats(operands[0], *operands[7:9]), floats(operands[1], *operands[9:11])
    return lstm(context, x, *weights, *operands[2:7], **attributes)
