"""Reductions. They keep the reduced axes, with extent 1, so that results broadcast back."""

import math
from collections.abc import Iterable

from claret.cpu_kernels import reductions as kernels
from claret.geometry import INT64, Axes
from claret.runtime.ir.elementwise import cast, equal
from claret.runtime.ir.leaves import from_sizes
from claret.runtime.ir.node import BUILDERS, Kind, Node, Primitive
from claret.runtime.ir.views import broadcast, reshape


def reduce_sum(x: Node, axes: Iterable[int]) -> Node:
    return _reduce(SUM, x, axes)


def reduce_max(x: Node, axes: Iterable[int]) -> Node:
    return _reduce(MAX, x, axes)


def reduce_min(x: Node, axes: Iterable[int]) -> Node:
    return _reduce(MIN, x, axes)


def reduce_mean(x: Node, axes: Iterable[int]) -> Node:
    reduced = tuple(axes)
    count = math.prod(x.shape[axis] for axis in reduced)
    if x.dtype.kind == "f":
        return reduce_sum(x, reduced) * from_sizes((1,) * x.ndim, x.dtype, _reciprocal, count)
    if x.dtype.itemsize < INT64.itemsize:  # the sum may not fit where the mean does
        return cast(reduce_sum(cast(x, INT64), reduced) / count, x.dtype)
    quotients = x / count
    remainder = reduce_sum(x - quotients * count, reduced)
    mean = reduce_sum(quotients, reduced) + remainder / count
    rest = remainder - remainder / count * count
    # The quotient rounds towards zero, which it has not done yet where the rest has the other sign.
    return mean - cast((mean > 0) & (rest < 0), x.dtype) + cast((mean < 0) & (rest > 0), x.dtype)


def _reciprocal(count: int) -> float:
    return 1 / count if count else math.nan


def total(x: Node) -> Node:
    """The sum of all elements, as a scalar."""
    return reshape(reduce_sum(x, range(x.ndim)), ())


def _reduce(op: Primitive, x: Node, axes: Iterable[int]) -> Node:
    reduced = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
    shape = tuple(1 if axis in reduced else extent for axis, extent in enumerate(x.shape))
    return Node(op, (x,), shape, x.dtype, {"axes": reduced}) if reduced else x


def _extremum_derivative(gradient: Node, extremum: Node, x: Node, axes: Axes) -> list[Node]:
    """Equal extrema share the gradient."""
    wins = cast(equal(x, extremum), x.dtype)
    return [wins * (gradient / reduce_sum(wins, axes))]


SUM = Primitive("sum", Kind.REDUCTION, kernels.reduce_sum, lambda g, y, x, axes: [broadcast(g, x.shape)])
MAX = Primitive("max", Kind.REDUCTION, kernels.reduce_max, _extremum_derivative)
MIN = Primitive("min", Kind.REDUCTION, kernels.reduce_min, _extremum_derivative)
BUILDERS["sum"] = reduce_sum  # for the derivative of broadcast
