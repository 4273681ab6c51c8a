"""Arithmetic, comparisons and bit operations."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from claret.geometry import FLOAT32, FLOAT64
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import evaluate
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import in_order
from claret.runtime.ir.probabilities import log_of_sigmoid, log_of_softmax
from claret.runtime.ir.views import before_views
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.reductions import log_sum_exp
from claret.runtime.lowering.registry import lower_directly, lower_without_gradient, lowers


def _variadic(combine: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    return lambda *operands: functools.reduce(combine, operands)


def _in_floats(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: function(x) if x.dtype.kind == "f" else ir.cast(function(ir.cast(x, FLOAT32)), x.dtype)


def _log(x: Node) -> Node:
    """Exporters spell logsigmoid and logaddexp in steps that underflow or overflow."""
    if x.op.name == "add" and all(term.op.name == "exp" for term in x.inputs):
        return ir.squeeze(log_sum_exp(ir.stack([term.inputs[0] for term in x.inputs], 0), [0]), [0])
    return log_of_sigmoid(x) or log_of_softmax(x) or ir.log(x)


def _atan(x: Node) -> Node:
    """Exporters spell atan2 with a quotient. Where that is large or infinite, the gradient comes from its inverse."""
    if x.op.name != "divide":
        return ir.atan(x)
    a, b = x.inputs
    steep = ir.absolute(a) > ir.absolute(b)
    smaller, larger = ir.where(steep, -b, a), ir.where(steep, a, b)
    return ir.straight_through(ir.atan(smaller / ir.where(ir.equal(larger, 0), math.inf, larger)), ir.atan(x))


lower_directly(
    Add=operator.add,
    Sub=operator.sub,
    Mul=operator.mul,
    Div=operator.truediv,
    Neg=operator.neg,
    Reciprocal=lambda x: 1 / x,
    Abs=ir.absolute,
    Mod=lambda a, b, fmod=0: ir.remainder(a, b) if fmod else ir.modulo(a, b),
    Sqrt=_in_floats(ir.sqrt),
    Exp=_in_floats(ir.exp),
    Log=_in_floats(_log),
    Sin=_in_floats(ir.sin),
    Cos=_in_floats(ir.cos),
    Tan=_in_floats(ir.tan),
    Asin=_in_floats(ir.asin),
    Acos=_in_floats(ir.acos),
    Atan=_in_floats(_atan),
    Sinh=_in_floats(ir.sinh),
    Cosh=_in_floats(ir.cosh),
    Asinh=_in_floats(ir.asinh),
    Acosh=_in_floats(ir.acosh),
    Atanh=_in_floats(ir.atanh),
    Log1p=_in_floats(ir.log1p),
    Expm1=_in_floats(ir.expm1),
    Erf=_in_floats(ir.erf),
    Sum=_variadic(operator.add),
    Mean=lambda *operands: functools.reduce(operator.add, operands) / len(operands),
    Max=_variadic(ir.maximum),
    Min=_variadic(ir.minimum),
)
lower_without_gradient(
    Sign=ir.sign,
    Floor=_in_floats(ir.floor),
    Ceil=_in_floats(ir.ceil),
    Round=_in_floats(ir.rint),
    Less=operator.lt,
    LessOrEqual=operator.le,
    Greater=operator.gt,
    GreaterOrEqual=operator.ge,
    Equal=ir.equal,
    And=operator.and_,
    Or=operator.or_,
    Xor=lambda a, b: ~ir.equal(a, b),
    Not=operator.invert,
    IsNaN=lambda x: ~ir.equal(x, x),
    BitwiseAnd=ir.bit_and,
    BitwiseOr=ir.bit_or,
    BitwiseXor=ir.bit_xor,
    BitwiseNot=lambda x: ir.bit_xor(x, ir.constant(~np.zeros((), x.dtype))),
)


@lowers("Pow")
def power(_: Context, base: Node, exponent: Node) -> Node:
    dtype = base.dtype if base.dtype.kind == "f" else FLOAT64  # float32 would round large integers
    return ir.cast(ir.power(ir.cast(base, dtype), ir.cast(exponent, dtype)), base.dtype)


@lowers("IsInf", gradient=False)
def is_inf(_: Context, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    above, below = (math.inf if wanted else math.nan for wanted in (detect_positive, detect_negative))
    return ir.equal(x, above) | ir.equal(x, -below)


@lowers("BitShift", gradient=False)
def bit_shift(_: Context, x: Node, amount: Node, *, direction: str) -> Node:
    last = 8 * x.dtype.itemsize - 1
    beyond = (amount < 0) | (amount > last)
    shifted = {"LEFT": ir.shift_left, "RIGHT": ir.shift_right}[direction](x, ir.where(beyond, last, amount))
    return shifted if direction == "RIGHT" and x.dtype.kind == "i" else ir.where(beyond, 0, shifted)


@lowers("Where")
def where(context: Context, condition: Node, x: Node, y: Node) -> Node:
    if context.training:
        x, y = _guard_branch(x, condition), _guard_branch(y, ~condition)
    return ir.where(condition, x, y)


def _guard_branch(branch: Node, taken: Node) -> Node:
    """Exporters spell sinc and divide_no_nan with a quotient that is not taken at 0. Its gradient would be 0 / 0."""
    if branch.op.name != "divide" or before_views(branch.inputs[1]).size == 1:
        return branch
    return branch.inputs[0] / ir.where(taken, branch.inputs[1], 1)


@lowers("Clip")
def clip(context: Context, x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    if context.training and min is not None and max is not None and _are_relu6_bounds(context, min, max):
        return ir.hard_tanh(x, min, max)
    return ir.clip(x, min, max)


def _are_relu6_bounds(context: Context, *bounds: Node | float) -> bool:
    """This chooses only the gradient on a bound, so it may rest on the values that stored bounds have now."""
    if any(source.op is INPUT for source in in_order(x for x in bounds if isinstance(x, Node))):
        return False
    low, high = (evaluate(x, context.probe.read) if isinstance(x, Node) else x for x in bounds)
    return bool(np.all(low == 0) and np.all(high == 6))
