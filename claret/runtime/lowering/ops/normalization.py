"""The normalization layers."""

import functools
import math
import operator
from collections.abc import Sequence

from claret.errors import InputError
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.reductions import norm, root
from claret.runtime.lowering.registry import lowers


def _affine(x: Node, scale: Node, bias: Node) -> Node:
    if x.ndim < 2 or {scale.shape, bias.shape} != {(x.shape[1],)}:
        raise ir.ShapeError(f"the scale {list(scale.shape)} and bias {list(bias.shape)} do not fit {list(x.shape)}")
    return ir.multiply_add(x, ir.along(scale, 1, x.ndim), ir.along(bias, 1, x.ndim))


@lowers("BatchNormalization")
def batch_norm(
    context: Context,
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Node]:
    if not spatial and scale.ndim > 1:  # statistics for each position
        flat = (ir.merge_axes(tensor, 0) for tensor in (scale, bias, mean, variance))
        return [
            ir.reshape(batch_norm(context, ir.merge_axes(x, 1), *flat, epsilon=epsilon, momentum=momentum)[0], x.shape)
        ]
    learns = context.trains(scale, bias)
    if not learns and not training_mode and not any(context.node.outputs[1:]):
        factor = scale / ir.sqrt(variance + epsilon)
        # A sum of products has already been rounded at the size of its mean, so folding the mean in loses nothing.
        if any(node.op.name in ("conv", "matmul") for node in (x, *x.inputs)):
            return [_affine(x, factor, bias - mean * factor)]
        return [_affine(x - ir.along(mean, 1, x.ndim), factor, bias)]

    axes = (0, *range(2, x.ndim))
    batch_mean, batch_variance = (ir.reshape(moment, mean.shape) for moment in ir.moments(x, axes))

    def blend(running: Node, batch: Node) -> Node:
        return running * momentum + batch * (1 - momentum)

    if learns:
        count = math.prod(x.shape[axis] for axis in axes)
        if count < 2:
            raise InputError(
                f"{context.origin} needs at least 2 values for each channel to train, but its input has the shape "
                f"{list(x.shape)}; use a larger batch, or freeze its scale and bias"
            )
        unbiased = batch_variance * ir.from_sizes((1,), batch_variance.dtype, operator.truediv, count, count - 1)
        context.update({mean: lambda old: blend(old, batch_mean), variance: lambda old: blend(old, unbiased)})
    y = _affine(ir.normalize(x, axes, epsilon), scale, bias)
    return [y, blend(mean, batch_mean), blend(variance, batch_variance), batch_mean, batch_variance]


@lowers("InstanceNormalization")
def instance_norm(_: Context, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return _affine(ir.normalize(x, range(2, x.ndim), epsilon), scale, bias)


@lowers("GroupNormalization")
def group_norm(
    _: Context, x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    grouped = ir.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    normalized = ir.normalize(grouped, range(2, grouped.ndim), epsilon)
    if scale.size == x.shape[1]:
        return _affine(ir.reshape(normalized, x.shape), scale, bias)
    return ir.reshape(_affine(normalized, scale, bias), x.shape)  # before opset 21, one scale for each group


@lowers("LayerNormalization")
def layer_norm(
    _: Context,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    axes = tuple(range(ir.axis_of(axis, x.ndim), x.ndim))
    y = ir.normalize(x, axes, epsilon) * scale
    mean, variance = ir.moments(x, axes)
    return [y if bias is None else y + bias, mean, 1 / ir.sqrt(variance + epsilon)]


@lowers("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    _: Context, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    inverse = 1 / ir.sqrt(ir.reduce_mean(x * x, range(ir.axis_of(axis, x.ndim), x.ndim)) + epsilon)
    return [x * inverse * scale, inverse]


@lowers("MeanVarianceNormalization")
def mean_variance_norm(context: Context, x: Node, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Node:
    mean, variance = ir.moments(x, tuple(context.axes(axes, x.ndim) or range(x.ndim)))
    return (x - mean) / (root(variance, 2) + epsilon)


@lowers("LpNormalization")
def lp_norm(_: Context, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    length = norm(x, [ir.axis_of(axis, x.ndim)], p)
    return x / ir.where(ir.equal(length, 0), 1, length)


@lowers("LRN")
def local_response_norm(
    _: Context, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    squares = ir.pad_axis(x * x, 1, (size - 1) // 2, size // 2)
    neighbours = (ir.take_range(squares, 1, range(first, first + x.shape[1])) for first in range(size))
    return x * ir.exp(ir.log(functools.reduce(operator.add, neighbours) * (alpha / size) + bias) * -beta)
