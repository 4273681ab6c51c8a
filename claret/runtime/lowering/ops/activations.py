"""Activation functions and softmax."""

import math
from collections.abc import Callable, Iterable

from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.reductions import first_extremum
from claret.runtime.lowering.registry import lower_directly, lowers


def leaky_relu(x: Node, alpha: Node | float = 0.01) -> Node:
    return ir.where(x > 0, x, x * alpha)


def elu(x: Node, alpha: float = 1.0) -> Node:
    # The unused branch is clipped too: its overflow would turn a zero gradient into NaN.
    return ir.where(x > 0, x, ir.expm1(ir.clip(x, None, 0)) * alpha)


def selu(x: Node, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Node:
    return elu(x, alpha) * gamma


def celu(x: Node, alpha: float = 1.0) -> Node:
    return ir.where(x > 0, x, ir.expm1(ir.clip(x, None, 0) / alpha) * alpha)


def thresholded_relu(x: Node, alpha: float = 1.0) -> Node:
    return ir.where(x > alpha, x, 0)


def shrink(x: Node, bias: float = 0.0, lambd: float = 0.5) -> Node:
    return ir.where(x < -lambd, x + bias, ir.where(x > lambd, x - bias, 0))


def swish(x: Node, alpha: float = 1.0) -> Node:
    return x * ir.sigmoid(x * alpha)


def hard_sigmoid(x: Node, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return ir.hard_tanh(x * alpha + beta, 0, 1)


def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * 0.5 * (1 + ir.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + ir.erf(x * math.sqrt(0.5)))


# By ONNX name. Recurrent ops choose from these too.
ACTIVATIONS: dict[str, Callable[..., Node]] = {
    "Relu": ir.relu,
    "Sigmoid": ir.sigmoid,
    "Tanh": ir.tanh,
    "LeakyRelu": leaky_relu,
    "PRelu": leaky_relu,
    "Elu": elu,
    "Selu": selu,
    "Celu": celu,
    "ThresholdedRelu": thresholded_relu,
    "HardSigmoid": hard_sigmoid,
    "HardSwish": lambda x: x * hard_sigmoid(x, 1 / 6),
    "Swish": swish,
    "Softplus": ir.softplus,
    "Softsign": lambda x: x / (1 + ir.absolute(x)),
    "Mish": lambda x: x * ir.tanh(ir.softplus(x)),
    "Gelu": gelu,
}
lower_directly(**ACTIVATIONS, Shrink=shrink)


def _softmax_axes(context: Context, x: Node, axis: int | None) -> Iterable[int]:
    if context.opset >= 13:
        return [ir.axis_of(-1 if axis is None else axis, x.ndim)]
    return range(ir.axis_of(1 if axis is None else axis, x.ndim), x.ndim)  # it used to flatten from the axis on


@lowers("Softmax")
def softmax(context: Context, x: Node, *, axis: int | None = None) -> Node:
    return ir.softmax(x, _softmax_axes(context, x, axis))


@lowers("LogSoftmax")
def log_softmax(context: Context, x: Node, *, axis: int | None = None) -> Node:
    return ir.log_softmax(x, _softmax_axes(context, x, axis))


@lowers("Hardmax", gradient=False)
def hardmax(context: Context, x: Node, *, axis: int | None = None) -> Node:
    first, *others = _softmax_axes(context, x, axis)
    rows = ir.merge_axes(x, first, first + len(others) + 1)
    winners = ir.equal(ir.positions(rows.shape[first], first, rows.ndim), first_extremum(ir.reduce_max, rows, first))
    return ir.reshape(ir.cast(winners, x.dtype), x.shape)
