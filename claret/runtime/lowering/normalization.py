"""The normalization layers."""

import math

from claret.errors import InputError
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import UnsupportedError, lowers


def _affine(x: Node, scale: Node, bias: Node) -> Node:
    if x.ndim < 2 or {scale.shape, bias.shape} != {(x.shape[1],)}:
        raise ir.ShapeError(f"the scale {list(scale.shape)} and bias {list(bias.shape)} do not fit {list(x.shape)}")
    return x * ir.along(scale, 1, x.ndim) + ir.along(bias, 1, x.ndim)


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
    if not spatial and scale.ndim > 1:
        raise UnsupportedError("statistics for each position (spatial=0)")
    learns = context.trains(scale, bias)
    if not learns and not training_mode:
        return [_affine(x - ir.along(mean, 1, x.ndim), scale / ir.sqrt(variance + epsilon), bias)]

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
        unbiased = batch_variance * (count / (count - 1))
        context.update({mean: lambda old: blend(old, batch_mean), variance: lambda old: blend(old, unbiased)})
    y = _affine(ir.normalize(x, axes, epsilon), scale, bias)
    return [y, blend(mean, batch_mean), blend(variance, batch_variance)]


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


@lowers("RMSNormalization")
def rms_norm(_: Context, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Node:
    return x * (1 / ir.sqrt(ir.reduce_mean(x * x, range(ir.axis_of(axis, x.ndim), x.ndim)) + epsilon)) * scale
