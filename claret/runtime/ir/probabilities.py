"""Looks behind a softmax or a sigmoid, whose results have lost what was too close to 0 or 1 for a float."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

from claret.runtime.ir.elementwise import CAST, TAP, log, maximum, softplus
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.leaves import CONSTANT, STATE
from claret.runtime.ir.node import Kind, Node, in_order
from claret.runtime.ir.reductions import SUM
from claret.runtime.ir.rows import LOG_SOFTMAX, SOFTMAX, log_softmax
from claret.runtime.ir.views import BROADCAST, CONCAT, PERMUTE, RESHAPE, before_views, uniform_value
from claret.runtime.ir.windows import CONV

_SMALLEST_PROBABILITY = 1e-30
_MOST_REARRANGEMENTS = 16


def softmax_axes(x: Node) -> set[int]:
    """The axes along which `x` holds a softmax's probabilities, perhaps rearranged, averaged or clipped."""
    probabilities, logarithms = defaultdict[Node, set[int]](set), defaultdict[Node, set[int]](set)
    for node in in_order([x]):
        if node.op is LOG_SOFTMAX:
            logarithms[node] = set(node.attrs["axes"])
        elif as_log := _as_log_softmax(node):
            probabilities[node] = set(as_log.attrs["axes"]) if as_log.op is LOG_SOFTMAX else logarithms[as_log]
        elif parts := _rearranged_sources(node):
            logarithms[node] = _common_axes(node, parts, logarithms)
            probabilities[node] = _common_axes(node, parts, probabilities)
        elif parts := _averaged_sources(node):
            probabilities[node] = _common_axes(node, parts, probabilities)
    return probabilities[x]


def log_probabilities(x: Node, axis: int) -> Node:
    """The logarithm of an `x` that has `softmax_axes`. An average has no logits, so its own values serve."""
    return log_of_softmax(x) or log_softmax(_finite_log(x), [axis])


def log_of_softmax(x: Node) -> Node | None:
    """The logarithm of a softmax's or an exponential's result, from its logits. None if `x` is anything else."""
    return _behind(x, _as_log_softmax, _finite_log)


def log_of_sigmoid(x: Node) -> Node | None:
    return _behind(x, _as_log_sigmoid, _finite_log)


def logits_of_sigmoid(x: Node) -> Node | None:
    return _behind(x, lambda y: y.inputs[0] if y.op.name == "sigmoid" else None, _finite_logit)


def _behind(
    x: Node, exact: Callable[[Node], Node | None], plain: Callable[[Node], Node], depth: int = _MOST_REARRANGEMENTS
) -> Node | None:
    """An elementwise function of `x`, moved ahead of the nodes that only rearrange or convert values.

    `exact` gives the function for a node that it knows. `plain` computes it from the values themselves.
    """
    if found := exact(x):
        return found
    if not depth or not (parts := _rearranged_sources(x)):
        return None
    sources = []
    for source in parts:
        if not (found := _behind(source, exact, plain, depth - 1)):
            return None
        sources.append(found)
    if x.op is TAP:  # the gradient has to pass the hook
        return plain(x)
    if x.op.name == "straight_through":
        return sources[0]
    return Node(x.op, (*sources, *x.inputs[len(sources) :]), x.shape, x.dtype, x.attrs)


def _rearranged_sources(x: Node) -> tuple[Node, ...]:
    """The nodes whose values `x` only moves or converts."""
    converts = x.op.name == "straight_through" or (x.op is CAST and x.inputs[0].dtype.kind == x.dtype.kind)
    if converts or x.op.kind is Kind.VIEW or x.op in (GATHER, TAP):
        return x.inputs[:1]
    return x.inputs if x.op is CONCAT else ()


def _averaged_sources(x: Node) -> tuple[Node, ...]:
    """The nodes that `x` adds up, scales or clips, as a mean, a pool or an interpolation does."""
    if x.op.name in ("add", "multiply", "maximum"):
        return tuple(operand for operand in x.inputs if not _is_coefficient(operand))
    pools = x.op is CONV and uniform_value(x.inputs[1]) == 1
    divides = x.op.name == "divide" and _is_coefficient(x.inputs[1])
    return x.inputs[:1] if x.op is SUM or x.op.name in ("at_least", "at_most") or pools or divides else ()


def _is_coefficient(x: Node) -> bool:
    """A constant that is not negative, or a stored scalar, which is how some exporters write a literal."""
    source = before_views(x)
    if source.op is CONSTANT:
        return bool((source.attrs["value"] >= 0).all())
    return source.op is STATE and source.size == 1


def _common_axes(x: Node, parts: tuple[Node, ...], axes: Mapping[Node, set[int]]) -> set[int]:
    return {moved for axis in set.intersection(*(axes[part] for part in parts)) for moved in moved_axes(x, axis)}


def moved_axes(x: Node, axis: int) -> list[int]:
    """The axes of `x` that run along this axis of its first operand."""
    if x.op is PERMUTE:
        return [x.attrs["axes"].index(axis)]
    if x.op is RESHAPE:
        start, stop = (math.prod(x.inputs[0].shape[:end]) for end in (axis, axis + 1))
        before = [math.prod(x.shape[:at]) for at in range(x.ndim + 1)]
        return [at for at in range(x.ndim) if max(start, before[at]) < min(stop, before[at + 1])]
    if x.op is GATHER and axis >= x.attrs["axis"]:
        after = axis + x.inputs[1].ndim
        return list(range(axis, after)) if axis == x.attrs["axis"] else [after - 1]
    return [axis]


def _as_log_sigmoid(x: Node) -> Node | None:
    if x.op.name == "subtract" and x.inputs[1].op.name == "sigmoid" and uniform_value(before_views(x.inputs[0])) == 1:
        return -softplus(x.inputs[1].inputs[0])
    return -softplus(-x.inputs[0]) if x.op.name == "sigmoid" else None


def _as_log_softmax(x: Node) -> Node | None:
    if x.op is SOFTMAX:
        return log_softmax(x.inputs[0], x.attrs["axes"])
    if x.op.name == "exp":
        return x.inputs[0]
    if x.op.name == "divide" and x.inputs[0].op.name == "exp" and x.inputs[1].op is BROADCAST:  # spelled out
        weights = x.inputs[0]
        total = x.inputs[1].inputs[0]
        if total.op is SUM and total.inputs[0] is weights:
            return log_softmax(weights.inputs[0], total.attrs["axes"])
    return None


def _finite_log(x: Node) -> Node:
    return log(maximum(x, _SMALLEST_PROBABILITY))


def _finite_logit(x: Node) -> Node:
    return _finite_log(x) - _finite_log(1 - x)
