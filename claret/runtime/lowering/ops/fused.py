"""The other fused ops that onnxruntime's optimizer writes, taken apart again; fusion rejoins the parts."""

from collections.abc import Callable, Sequence
from typing import Any

from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.activations import ACTIVATIONS, gelu, swish
from claret.runtime.lowering.ops.convolution import conv
from claret.runtime.lowering.ops.indexing import gather
from claret.runtime.lowering.ops.matmul import gemm
from claret.runtime.lowering.ops.normalization import layer_norm, rms_norm
from claret.runtime.lowering.registry import UnsupportedError, lower_directly, lowers
from claret.runtime.lowering.values import Value
from claret.symbolic import arange


def _plus(x: Node, *terms: Node | None) -> Node:
    return sum(filter(None, terms), x)


def _fast_gelu(x: Node, bias: Node | None = None) -> Node:
    return gelu(_plus(x, bias), "tanh")


def _quick_gelu(x: Node, alpha: float = 1.702) -> Node:
    return swish(x, alpha)


def _split_gelu(x: Node, bias: Node) -> Node:
    values, gates = ir.split(x + bias, x.ndim - 1, [x.shape[-1] // 2] * 2)
    return values * gelu(gates)


_DIRECT: dict[str, Callable[..., Node]] = {
    "Gelu": gelu,
    "BiasGelu": lambda x, bias: gelu(x + bias),
    "FastGelu": _fast_gelu,
    "QuickGelu": _quick_gelu,
    "BiasSplitGelu": _split_gelu,
    "BiasAdd": _plus,
}
lower_directly(**{f"com.microsoft.{name}": function for name, function in _DIRECT.items()})


@lowers("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    context: Context, x: Node, skip: Node, scale: Node, shift: Node | None = None, bias: Node | None = None, *,
    epsilon: float = 1e-12,
) -> list[Node]:  # fmt: skip
    total = _plus(x, bias, skip)
    return [*layer_norm(context, total, scale, shift, epsilon=epsilon), total]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    context: Context, x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias, skip)
    y, inverse = rms_norm(context, total, scale, epsilon=epsilon)
    return [y, ir.full(inverse.shape, 0, y.dtype), inverse, total]


@lowers("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    context: Context, tokens: Node, segments: Node | None, token_table: Node, position_table: Node,
    segment_table: Node | None, scale: Node, shift: Node, mask: Node | None = None, positions: Node | None = None, *,
    epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[Node]:  # fmt: skip
    batch, length = tokens.shape
    if positions is None and length > position_table.shape[0]:
        raise ir.ShapeError(f"it knows {position_table.shape[0]} positions, but the input has {length}")
    total = _plus(
        gather(context, token_table, tokens),
        gather(context, position_table, positions) if positions else ir.take_range(position_table, 0, arange(length)),
        gather(context, segment_table, segments) if segments and segment_table else None,
    )
    lengths = ir.reduce_sum(ir.cast(ir.equal(mask, 1), INT32), [1]) if mask else ir.full((batch,), 0, INT32)
    return [layer_norm(context, total, scale, shift, epsilon=epsilon)[0], ir.reshape(lengths, (batch,)), total]


@lowers("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    _: Context, a: Node, b: Node, *, alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:  # fmt: skip
    def arrange(x: Node, transpose: int, batch_second: int) -> Node:
        x = ir.move_axis(x, 0, -2) if batch_second else x
        return ir.transpose(x) if transpose and x.ndim > 1 else x

    return ir.matmul(arrange(a, transA, transBatchA), arrange(b, transB, transBatchB)) * alpha


@lowers("com.microsoft.FusedGemm")
def fused_gemm(context: Context, *inputs: Node, activation: str = "", **attributes: Any) -> Node:
    keys = [key for key in attributes if key.startswith("activation_")]
    parameters = {key.removeprefix("activation_"): attributes.pop(key) for key in keys}
    return _activate(gemm(context, *inputs, **attributes), activation, **parameters)


@lowers("com.microsoft.FusedConv")
def fused_conv(
    context: Context, x: Node, weight: Node, bias: Node | None = None, skip: Node | None = None, *,
    activation: str = "", activation_params: Sequence[float] = (), **attributes: Any,
) -> Node:  # fmt: skip
    return _activate(_plus(conv(context, x, weight, bias, **attributes), skip), activation, *activation_params)


def _activate(x: Node, activation: str, *parameters: float, **named: float) -> Node:
    clip = ir.hard_tanh if parameters == (0, 6) else ir.clip
    functions: dict[str, Callable[..., Node]] = {**ACTIVATIONS, "Clip": clip, "": _plus}
    if activation not in functions:
        raise UnsupportedError(f"the activation {activation}")
    return functions[activation](x, *parameters, **named)
