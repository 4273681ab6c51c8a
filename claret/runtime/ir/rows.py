"""Softmax and normalization.

They stay whole until after differentiation, because their closed-form derivatives are shorter and steadier than the
chain rule through their parts. Fusion then puts the parts back into one kernel wherever a row is contiguous.
"""

from collections.abc import Iterable

from claret.geometry import Axes
from claret.runtime.ir.elementwise import cast, equal, exp, log1p, sqrt, where
from claret.runtime.ir.node import Kind, Node, Primitive
from claret.runtime.ir.reductions import reduce_max, reduce_mean, reduce_sum


def softmax(x: Node, axes: Iterable[int]) -> Node:
    return Node(SOFTMAX, (x,), x.shape, x.dtype, {"axes": tuple(axes)})


def log_softmax(x: Node, axes: Iterable[int]) -> Node:
    return Node(LOG_SOFTMAX, (x,), x.shape, x.dtype, {"axes": tuple(axes)})


def normalize(x: Node, axes: Iterable[int], epsilon: float) -> Node:
    """Zero mean and unit variance over the axes."""
    return Node(NORMALIZE, (x,), x.shape, x.dtype, {"axes": tuple(axes), "epsilon": epsilon})


def moments(x: Node, axes: Axes) -> tuple[Node, Node]:
    """The mean and the biased variance, in two passes: one pass would cancel badly under a large mean."""
    mean = reduce_mean(x, axes)
    centred = x - mean
    return mean, reduce_mean(centred * centred, axes)


def _softmax(x: Node, axes: Axes) -> Node:
    weights = exp(x - reduce_max(x, axes))
    return weights * (1 / reduce_sum(weights, axes))


def _softmax_derivative(g: Node, y: Node, _: Node, axes: Axes) -> list[Node]:
    # A fully masked row is NaN, and attention then replaces it by zeros. Its gradient must not be 0 * NaN.
    probabilities = where(equal(y, y), y, 0)
    return [probabilities * (g - reduce_sum(g * probabilities, axes))]


def _log_softmax(x: Node, axes: Axes) -> Node:
    """The largest term, 1, stays out of the sum, where it would swallow the small loss of a confident answer."""
    shifted = x - reduce_max(x, axes)
    is_max = equal(shifted, 0)
    other_maxima = reduce_sum(cast(is_max, x.dtype), axes) - 1
    return shifted - log1p(reduce_sum(where(is_max, 0, exp(shifted)), axes) + other_maxima)


def _log_softmax_derivative(g: Node, y: Node, _: Node, axes: Axes) -> list[Node]:
    return [g - exp(y) * reduce_sum(g, axes)]


def _normalize(x: Node, axes: Axes, epsilon: float) -> Node:
    mean, variance = moments(x, axes)
    return (x - mean) * (1 / sqrt(variance + epsilon))


def _normalize_derivative(g: Node, y: Node, x: Node, axes: Axes, epsilon: float) -> list[Node]:
    _, variance = moments(x, axes)  # simplification merges this with the forward pass
    return [(g - reduce_mean(g, axes) - y * reduce_mean(g * y, axes)) * (1 / sqrt(variance + epsilon))]


SOFTMAX = Primitive("softmax", Kind.COMPOSITE, derivative=_softmax_derivative, expand=_softmax)
LOG_SOFTMAX = Primitive("log_softmax", Kind.COMPOSITE, derivative=_log_softmax_derivative, expand=_log_softmax)
NORMALIZE = Primitive("normalize", Kind.COMPOSITE, derivative=_normalize_derivative, expand=_normalize)
