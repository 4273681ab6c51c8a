"""Expands composite primitives, folds constants, drops needless work and merges duplicates."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.ir.evaluate import compute
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.leaves import CONSTANT
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.views import BROADCAST, PERMUTE, RESHAPE, uniform_value
from claret.runtime.passes.narrow_weights import widen_late, widens_weight

_LARGEST_COMPARED_CONSTANT = 4096


def simplify(graph: Graph) -> Graph:
    graph = _rewrite(graph, lambda node, _: node.op.expand(*node.inputs, **node.attrs) if node.op.expand else node)
    users = readers(graph.nodes())
    with np.errstate(all="ignore"):
        graph = _rewrite(graph, lambda node, old: _reduced(node, all(len(users[x]) == 1 for x in old.inputs[:1])))
    seen: dict[Hashable, Node] = {}
    graph = _rewrite(graph, lambda node, _: seen.setdefault(_identity(node), node))
    possible = (check for check in graph.checks if (known := _stored(check.failed)) is None or known.any())
    return widen_late(replace(graph, checks=tuple(possible)))


def _rewrite(graph: Graph, rule: Callable[[Node, Node], Node]) -> Graph:
    """Every node is made anew, in order, so that the order of the work survives. `rule` also sees the old node."""
    new: dict[Node, Node] = {}
    for node in graph.nodes():
        with ir.originating(node.origin):
            new[node] = rule(node.with_inputs(new[source] for source in node.inputs), node)
    return graph.with_results(new.__getitem__)


def _reduced(node: Node, sole_reader: bool) -> Node:
    if node.op.kind is Kind.VIEW:
        node = _rebuilt_view(node, node.inputs[0])
    elif node.op.kind is Kind.ELEMENTWISE:
        return (
            _without_neutral(node) or _before_broadcast(node) or _folded(_scaled_early(node) if sole_reader else node)
        )
    return _folded(node)


def _rebuilt_view(view: Node, source: Node) -> Node:
    """The constructors merge a view of a view."""
    if view.op is RESHAPE:
        return ir.reshape(source, view.shape)
    if view.op is PERMUTE:
        return ir.permute(source, view.attrs["axes"])
    return ir.broadcast(source, view.shape) if view.op is BROADCAST else view


def _stored(node: Node) -> Array | None:
    """A constant's value. A broadcast constant stays one, since writing it out would cost memory."""
    source = node.inputs[0] if node.op is BROADCAST else node
    return np.broadcast_to(source.attrs["value"], node.shape) if source.op is CONSTANT else None


def _folded(node: Node) -> Node:
    if widens_weight(node):
        return node
    if node.op is BROADCAST:
        return node.with_inputs([_folded(node.inputs[0])]) if node.inputs[0].op is RESHAPE else node
    if node.op.kind is Kind.VIEW and (fill := uniform_value(node.inputs[0])) is not None:
        return ir.broadcast(ir.constant(np.full((1,) * node.ndim, fill, node.dtype)), node.shape)
    values = [value for source in node.inputs if (value := _stored(source)) is not None]
    return ir.constant(compute(node, values)) if node.inputs and len(values) == len(node.inputs) else node


def _without_neutral(node: Node) -> Node | None:
    """x * 1, x + 0, a constant condition, and powers that are cheaper spelled out."""
    name, values = node.op.name, [uniform_value(source) for source in node.inputs]
    if name in ("straight_through", "tap"):  # the gradient has been taken by now
        return node.inputs[-1]
    if name == "where" and values[0] is not None:
        return node.inputs[1 if values[0] else 2]
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1}.get(name)
    if neutral is None:
        return None
    first, second = node.inputs
    if values[1] == neutral:
        return first
    if values[0] == neutral and name in ("add", "multiply"):
        return second
    if name == "power" and values[0] is None and values[1] in (2, 3):
        return _folded(first * first) if values[1] == 2 else _folded(_folded(first * first) * first)
    return None


def _before_broadcast(node: Node) -> Node | None:
    """Work on operands that all repeat is done once, and then repeated."""
    if any(source.op is not BROADCAST for source in node.inputs):
        return None
    shape = ir.common_shape(*(source.inputs[0].shape for source in node.inputs))
    if shape == node.shape:
        return None
    inputs = tuple(ir.broadcast(source.inputs[0], shape) for source in node.inputs)
    return ir.broadcast(_folded(Node(node.op, inputs, shape, node.dtype, node.attrs)), node.shape)


def _scaled_early(node: Node) -> Node:
    """A constant factor moves ahead of reshapes and permutes, to join the kernel that makes the values."""
    if node.op.name not in ("multiply", "divide") or (factor := uniform_value(node.inputs[1])) is None:
        return node
    source, views = node.inputs[0], []
    while source.op in (RESHAPE, PERMUTE):
        views.append(source)
        source = source.inputs[0]
    if not views or source.op.kind not in (Kind.ANCHOR, Kind.ELEMENTWISE):
        return node
    result = Node(node.op, (source, ir.full(source.shape, factor.item(), node.dtype)), source.shape, node.dtype)
    for view in reversed(views):
        result = _rebuilt_view(view, result)
    return result


def _identity(node: Node) -> Hashable:
    if node.op is not CONSTANT:
        return node.op, node.inputs, tuple(node.attrs.items())
    value = node.attrs["value"]
    return node.dtype, node.shape, value.tobytes() if value.size <= _LARGEST_COMPARED_CONSTANT else id(value)
