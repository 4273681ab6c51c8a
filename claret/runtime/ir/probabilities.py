"""Looks behind a softmax or a sigmoid, whose results have lost what was too close to 0 or 1 for a float."""

from collections.abc import Callable

from claret.runtime.ir.elementwise import CAST, TAP, log, maximum, softplus
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.reductions import SUM
from claret.runtime.ir.rows import LOG_SOFTMAX, SOFTMAX, log_softmax
from claret.runtime.ir.views import BROADCAST, CONCAT

_SMALLEST_PROBABILITY = 1e-30
_MOST_REARRANGEMENTS = 16


def log_of_softmax(x: Node) -> Node | None:
    """The logarithm of a softmax's result, from its logits. None if `x` is anything else."""
    return _behind(x, _as_log_softmax, _finite_log)


def log_of_sigmoid(x: Node) -> Node | None:
    return _behind(x, lambda y: -softplus(-y.inputs[0]) if y.op.name == "sigmoid" else None, _finite_log)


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
    converts = x.op.name == "straight_through" or (x.op is CAST and x.inputs[0].dtype.kind == x.dtype.kind)
    if not depth or not (converts or x.op.kind is Kind.VIEW or x.op in (GATHER, CONCAT, TAP)):
        return None
    sources = []
    for source in x.inputs if x.op is CONCAT else x.inputs[:1]:
        if not (found := _behind(source, exact, plain, depth - 1)):
            return None
        sources.append(found)
    if x.op is TAP:  # the gradient has to pass the hook
        return plain(x)
    if x.op.name == "straight_through":
        return sources[0]
    return Node(x.op, (*sources, *x.inputs[len(sources) :]), x.shape, x.dtype, x.attrs)


def _as_log_softmax(x: Node) -> Node | None:
    if x.op is SOFTMAX:
        return log_softmax(x.inputs[0], x.attrs["axes"])
    if x.op.name == "exp" and x.inputs[0].op is LOG_SOFTMAX:
        return x.inputs[0]
    if x.op.name == "divide" and x.inputs[0].op.name == "exp" and x.inputs[1].op is BROADCAST:  # spelled out
        weights, total = x.inputs[0], x.inputs[1].inputs[0]
        if total.op is SUM and total.inputs[0] is weights:
            return log_softmax(weights.inputs[0], total.attrs["axes"])
    return None


def _finite_log(x: Node) -> Node:
    return log(maximum(x, _SMALLEST_PROBABILITY))


def _finite_logit(x: Node) -> Node:
    return _finite_log(x) - _finite_log(1 - x)
