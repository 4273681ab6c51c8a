"""Finds composites that an exporter has spelled out, and gives them forms that are quicker to run and differentiate."""

import math

import numpy as np

from claret.runtime import ir
from claret.runtime.compiler.rewrite import Pattern, Rules, op, uniform, value
from claret.runtime.ir.node import Node
from claret.runtime.ir.views import before_views, uniform_value
from claret.symbolic import is_symbolic


def _mean(operand: Pattern, name: str) -> Pattern:
    return op("multiply", op("sum", operand), Pattern(), name=name)


def _normalize(x: Node, mean: Node, variance: Node, epsilon: Node, **_: Node) -> Node | None:
    axes = mean.inputs[0].attrs["axes"]
    guard = uniform_value(before_views(epsilon))
    if is_symbolic([x.shape[axis] for axis in axes]):
        return None
    factor = x.dtype.type(1 / max(1, math.prod(x.shape[axis] for axis in axes)))
    means = (m.inputs[0].attrs["axes"] == axes and uniform_value(m.inputs[1]) == factor for m in (mean, variance))
    return ir.normalize(x, axes, guard.item()) if x.dtype.kind == "f" and guard and all(means) else None


def _erf_of_product(x: Node, divisor: Node) -> Node | None:
    """A division takes as long as the erf. A reciprocal rounds once more, which erf does not magnify."""
    number = float(uniform_value(before_views(divisor)) or 0)
    smallest = float(np.finfo(x.dtype).smallest_normal)
    return ir.erf(x * (1 / number)) if smallest <= abs(number) <= 1 / smallest else None


def _layer_norm(square: Pattern) -> Pattern:
    deviation = op("sqrt", op("add", _mean(square, "variance"), value("epsilon")))
    return op("divide", _CENTERED, op("broadcast", deviation))


_CENTERED = op("subtract", value("x"), op("broadcast", _mean(value("x"), "mean")))

recognize = Rules(
    (_layer_norm(op("power", _CENTERED, uniform(2))), _normalize),
    (_layer_norm(op("multiply", _CENTERED, _CENTERED)), _normalize),
    (op("erf", op("divide", value("x"), value("divisor"))), _erf_of_product),
)
