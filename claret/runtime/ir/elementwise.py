"""The elementwise table. A row holds an op's numpy function, its OpenCL C expression and its derivative.

A C expression must hold for scalars and for vectors, where true is -1. It uses operators, `?:` and the helpers of
math.cl, because built-in functions are slow calls on some CPU drivers and `fmax` drops NaN.
In a derivative, `g` is the gradient of the result `y`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from claret.cpu_kernels import elementwise as kernels
from claret.geometry import BOOL, FLOAT32, DType
from claret.runtime.ir.node import BUILDERS, Kind, Node, Operand, Primitive, ShapeError
from claret.runtime.ir.views import broadcast, common_shape, full

Builder = Callable[..., Node]
_PREDICATES: set[str] = set()


def apply(op: Primitive, *operands: Operand) -> Node:
    """Broadcast the operands and apply an op to them. Python numbers take the type of the nodes beside them."""
    values = operands[1:] if op.name == "where" else operands
    dtypes = {value.dtype for value in values if isinstance(value, Node)}
    if len(dtypes) != 1:
        raise ShapeError(f"operands must have one type, but have {' and '.join(sorted(map(str, dtypes)))}")
    dtype = dtypes.pop()
    shape = common_shape(*(operand.shape for operand in operands if isinstance(operand, Node)))
    inputs = tuple(broadcast(x, shape) if isinstance(x, Node) else full(shape, x, dtype) for x in operands)
    return Node(op, inputs, shape, BOOL if op.name in _PREDICATES else dtype)


def _row(
    name: str,
    numpy: Callable[..., Any],
    c: str,
    derivative: Callable[..., Sequence[Node | None]] | None = None,
    cost: int = 1,
) -> Builder:
    BUILDERS[name] = functools.partial(apply, Primitive(name, Kind.ELEMENTWISE, numpy, derivative, c, cost))
    return BUILDERS[name]


def _predicate(name: str, numpy: Callable[..., Any], c: str) -> Builder:
    _PREDICATES.add(name)
    return _row(name, numpy, c)


def _winner_takes(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    """The derivative of maximum and minimum. A tie shares the gradient, as in PyTorch."""
    share = where(equal(a, b), g * 0.5, g)
    return [where(equal(a, y), share, 0), where(equal(b, y), share, 0)]


def _power_derivative(g: Node, y: Node, base: Node, exponent: Node) -> list[Node]:
    by_base = where(equal(exponent, 0), 0, g * exponent * power(base, exponent - 1))
    by_base = where((exponent > 0) & (exponent < 1), where(_flat_at_zero(g, base), 0, by_base), by_base)
    return [by_base, where(equal(base, 0), 0, g * y * log(base))]


def _flat_at_zero(g: Node, radicand: Node) -> Node:
    """Where a root passes on no gradient, although its own derivative is infinite.

    Exporters spell a norm or a standard deviation as a root, and PyTorch gives those a gradient of 0 at 0. Any other
    root stays infinite there, unless a guard such as Max has cut off its gradient.
    """
    return equal(radicand, 0) if _is_sum_of_powers(radicand) else equal(radicand, 0) & equal(g, 0)


def _is_sum_of_powers(x: Node, depth: int = 10) -> bool:
    """Whether `x` adds up squares, powers or absolute values, perhaps scaled."""
    name = x.op.name
    if name in ("power", "absolute") or (name == "multiply" and x.inputs[0] is x.inputs[1]):
        return True
    operands = (_is_sum_of_powers(operand, depth - 1) for operand in x.inputs if depth)
    if name == "multiply":
        return any(operands)
    if name == "add":
        return depth > 0 and all(operands)
    keeps_zero = x.op.kind is Kind.VIEW or name in ("sum", "conv", "divide", "cast", "straight_through", "tap")
    return keeps_zero and next(operands, False)


_ERF_SLOPE = 2 / math.sqrt(math.pi)

add = _row("add", np.add, "{0} + {1}", lambda g, y, a, b: [g, g])
subtract = _row("subtract", np.subtract, "{0} - {1}", lambda g, y, a, b: [g, -g])
multiply = _row("multiply", np.multiply, "{0} * {1}", lambda g, y, a, b: [g * b, g * a])
divide = _row("divide", kernels.divide, "DIVIDE_{KIND}({T}, {0}, {1})", lambda g, y, a, b: [g / b, -(g / b) * y], 4)
remainder = _row(  # with the sign of the dividend, as in C
    "remainder", np.fmod, "REMAINDER_{KIND}({T}, {0}, {1})", lambda g, y, a, b: [g, -g * rint((a - y) / b)], 100
)
power = _row("power", np.power, "WIDE(pow_)({0}, {1})", _power_derivative, 100)
maximum = _row("maximum", np.maximum, "LARGER({0}, {1})", _winner_takes)
minimum = _row("minimum", np.minimum, "SMALLER({0}, {1})", _winner_takes)
negative = _row("negative", np.negative, "-{0}", lambda g, y, x: [-g])
absolute = _row("absolute", np.abs, "ABSOLUTE_{KIND}({T}, {0})", lambda g, y, x: [g * sign(x)])
sign: Builder = _row("sign", np.sign, "SIGN_{KIND}({T}, {0})")
floor = _row("floor", np.floor, "WIDE(floor_)({0})")
ceil = _row("ceil", np.ceil, "WIDE(ceil_)({0})")
rint: Builder = _row("rint", np.rint, "WIDE(rint_)({0})")
relu = _row("relu", kernels.relu, "{0} < 0 ? ({T})0 : {0}", lambda g, y, x: [where(y > 0, g, 0)])
sqrt = _row("sqrt", np.sqrt, "WIDE(sqrt_)({0})", lambda g, y, x: [where(_flat_at_zero(g, x), 0, g * 0.5 / y)], 6)
exp = _row("exp", np.exp, "WIDE(exp_)({0})", lambda g, y, x: [g * y], 16)
expm1 = _row("expm1", np.expm1, "WIDE(expm1_)({0})", lambda g, y, x: [g * (y + 1)], 24)
log = _row("log", np.log, "WIDE(log_)({0})", lambda g, y, x: [g / x], 100)
log1p = _row("log1p", np.log1p, "WIDE(log1p_)({0})", lambda g, y, x: [g / (x + 1)], 100)
sin = _row("sin", np.sin, "WIDE(sin_)({0})", lambda g, y, x: [g * cos(x)], 100)
cos: Builder = _row("cos", np.cos, "WIDE(cos_)({0})", lambda g, y, x: [-g * sin(x)], 100)
tan = _row("tan", np.tan, "WIDE(tan_)({0})", lambda g, y, x: [g * (1 + y * y)], 100)
asin = _row("asin", np.arcsin, "WIDE(asin_)({0})", lambda g, y, x: [g / sqrt(1 - x * x)], 100)
acos = _row("acos", np.arccos, "WIDE(acos_)({0})", lambda g, y, x: [-g / sqrt(1 - x * x)], 100)
atan = _row("atan", np.arctan, "WIDE(atan_)({0})", lambda g, y, x: [g / (1 + x * x)], 100)
sinh = _row("sinh", np.sinh, "WIDE(sinh_)({0})", lambda g, y, x: [g * cosh(x)], 100)
cosh: Builder = _row("cosh", np.cosh, "WIDE(cosh_)({0})", lambda g, y, x: [g * sinh(x)], 100)
asinh = _row("asinh", np.arcsinh, "WIDE(asinh_)({0})", lambda g, y, x: [g / sqrt(x * x + 1)], 100)
acosh = _row("acosh", np.arccosh, "WIDE(acosh_)({0})", lambda g, y, x: [g / sqrt(x * x - 1)], 100)
atanh = _row("atanh", np.arctanh, "WIDE(atanh_)({0})", lambda g, y, x: [g / (1 - x * x)], 100)
tanh = _row("tanh", np.tanh, "WIDE(tanh_)({0})", lambda g, y, x: [g * (1 - y * y)], 30)
sigmoid = _row("sigmoid", kernels.sigmoid, "WIDE(sigmoid_)({0})", lambda g, y, x: [g * y * (1 - y)], 20)
erf = _row("erf", kernels.erf, "WIDE(erf_)({0})", lambda g, y, x: [g * _ERF_SLOPE * exp(-(x * x))], 30)
where: Builder = _row(
    "where", np.where, "{0} ? {1} : {2}", lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)]
)
# Each of these three is one instruction on most processors, which its parts would not compile to.
multiply_add = _row(
    "multiply_add", lambda a, b, c: a * b + c, "{0} * {1} + {2}", lambda g, y, a, b, c: [g * b, g * a, g]
)
_at_least = _row(
    "at_least",
    lambda x, low: np.where(x < low, low, x),
    "{0} < {1} ? {1} : {0}",
    lambda g, y, x, low: [where(x < low, 0, g), where(x < low, g, 0)],
)
_at_most = _row(
    "at_most",
    lambda x, high: np.where(x > high, high, x),
    "{0} > {1} ? {1} : {0}",
    lambda g, y, x, high: [where(x > high, 0, g), where(x > high, g, 0)],
)
# Maximum and minimum for activations: a value that lies on the bound gets no gradient.
_above = _row(
    "above",
    lambda x, low: np.where(x < low, low, x),
    "{0} < {1} ? {1} : {0}",
    lambda g, y, x, low: [where(x <= low, 0, g), where(x <= low, g, 0)],
)
_below = _row(
    "below",
    lambda x, high: np.where(x > high, high, x),
    "{0} > {1} ? {1} : {0}",
    lambda g, y, x, high: [where(x >= high, 0, g), where(x >= high, g, 0)],
)
# The value of its second operand, such as a rounded copy, with the gradient of its first.
straight_through = _row("straight_through", lambda x, shown: shown, "{1}", lambda g, y, x, shown: [g, None], 0)
# A `straight_through` that is never simplified away, so its result lies in memory as its first operand does.
in_place_of = _row("in_place_of", lambda x, shown: shown, "{1}", lambda g, y, x, shown: [g, None], 0)
bit_and = _row("bit_and", np.bitwise_and, "{0} & {1}")
bit_or = _row("bit_or", np.bitwise_or, "{0} | {1}")
bit_xor = _row("bit_xor", np.bitwise_xor, "{0} ^ {1}")
shift_left = _row("shift_left", np.left_shift, "{0} << {1}")  # by less than the type's width
shift_right = _row("shift_right", np.right_shift, "{0} >> {1}")
mix = _row("mix", kernels.mix, "WIDE(mix_bits_)({0}, {1})", cost=20)

less = _predicate("less", np.less, "{0} < {1}")
less_equal = _predicate("less_equal", np.less_equal, "{0} <= {1}")
equal = _predicate("equal", np.equal, "{0} == {1}")
logical_and = _predicate("and", np.logical_and, "{0} & {1}")
logical_or = _predicate("or", np.logical_or, "{0} | {1}")
logical_not = _predicate("not", np.logical_not, "{0} == 0")
non_finite = _predicate("non_finite", kernels.non_finite, "(AS_INT({0}) & 0x7f800000) == 0x7f800000")

# Its operand, with a gradient that passes through `hook`, a function of nodes. Simplification removes it.
TAP = Primitive("tap", Kind.ELEMENTWISE, lambda x, hook: x, lambda g, y, x, hook: [hook(g)], cost=0)
COPY = Primitive("copy", Kind.ELEMENTWISE, np.asarray, c="{0}", cost=0)  # the layout pass inserts it
CAST = Primitive(
    "cast",
    Kind.ELEMENTWISE,
    lambda x, dtype, **_: kernels.cast(x, dtype),
    lambda g, y, x, **_: [cast(g, x.dtype)],
    "CAST({T}, {0})",
)
BITCAST = Primitive("bitcast", Kind.ELEMENTWISE, kernels.bitcast, c="as_{T}({0})", cost=0)


def tap(x: Node, hook: Callable[[Node], Node | None]) -> Node:
    return Node(TAP, (x,), x.shape, x.dtype, {"hook": hook})


def cast(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if dtype == FLOAT32 and (floats := _before_integer_cast(x)):
        return floats
    if dtype == BOOL:
        return ~equal(x, 0)
    if x.dtype == BOOL:
        return where(x, full((), 1, dtype), 0)
    return Node(CAST, (x,), x.shape, dtype, {"dtype": dtype})


def cast_exact(x: Node, dtype: DType) -> Node:
    """Cast float32 values that the integer type holds exactly. Casting back gives them again, with their gradient."""
    return Node(CAST, (x,), x.shape, dtype, {"dtype": dtype, "integer": True})


def _before_integer_cast(x: Node) -> Node | None:
    if x.op.kind is Kind.VIEW and x.dtype.kind in "iu":
        return (source := _before_integer_cast(x.inputs[0])) and Node(x.op, (source,), x.shape, FLOAT32, x.attrs)
    if "integer" not in x.attrs or x.dtype == FLOAT32:
        return None
    return x.inputs[0] if x.op is CAST else Node(x.op, x.inputs, x.shape, FLOAT32, x.attrs)


def bitcast(x: Node, dtype: DType) -> Node:
    if x.dtype.itemsize != dtype.itemsize:
        raise ShapeError(f"the bits of {x.dtype} do not make a {dtype}")
    return x if x.dtype == dtype else Node(BITCAST, (x,), x.shape, dtype, {"dtype": dtype})


def modulo(dividend: Node, divisor: Operand) -> Node:
    """The remainder with the sign of the divisor, as in Python."""
    rest = remainder(dividend, divisor)
    divisors = rest.inputs[1]
    return where(((rest < 0) & (divisors > 0)) | ((rest > 0) & (divisors < 0)), rest + divisors, rest)


def clip(x: Node, low: Operand | None, high: Operand | None) -> Node:
    """NaN passes through, and so does the gradient of a value that lies on a bound."""
    if low is not None:
        x = _at_least(x, low)
    return x if high is None else _at_most(x, high)


def hard_tanh(x: Node, low: Operand, high: Operand) -> Node:
    """`clip`, with no gradient on a bound, as in PyTorch's ReLU6 and hard sigmoid."""
    return _below(_above(x, low), high)


def softplus(x: Node) -> Node:
    positive = x > 0
    return where(positive, x, 0) + log1p(exp(where(positive, -x, x)))
