"""Reverse-mode differentiation. The rules stand beside their primitives; this only chains them."""

import functools
import operator
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

from claret.errors import ModelError
from claret.geometry import FLOAT16, FLOAT32, FLOAT64
from claret.runtime import ir
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.loop_gradients import loop_gradients
from claret.runtime.ir.loops import LOOP
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Kind, Node, call_of, in_order
from claret.runtime.ir.views import PAD
from claret.symbolic import hint

_FLOATS = (FLOAT16, FLOAT32, FLOAT64)
_SHORT_K = 128
_MANY_MATMULS = 4


def differentiate(graph: Graph) -> Graph:
    """Replaces each output but the first by the first one's gradient by it, and drops those that have none."""
    result, *sources = graph.outputs.values()
    found = zip(list(graph.outputs)[1:], gradients(result, sources), strict=True)
    return Graph({name: gradient for name, gradient in found if gradient})


def gradients(result: Node, sources: Sequence[Node]) -> list[Node | None]:
    """The gradient of the sum of `result` by each source, or None where the result does not depend on it."""
    return _backpropagate([(result, ir.full(result.shape, 1, result.dtype))], sources)


def _backpropagate(seeds: Sequence[tuple[Node, Node]], sources: Sequence[Node]) -> list[Node | None]:
    """`seeds` pairs some nodes with their gradients."""
    nodes = in_order(node for node, _ in seeds)
    varying = set(sources)
    calls: dict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op.joint_derivative or node.op is LOOP:
            calls[call_of(node)].append(node)
        # A host function's results pass through an object, and must not drop their gradient unnoticed.
        if (node.dtype in _FLOATS or node.dtype.hasobject) and not varying.isdisjoint(node.inputs):
            varying.add(node)

    terms: dict[Node, list[Node]] = defaultdict(list)
    for node, gradient in seeds:
        terms[node].append(gradient)
    totals: dict[Node, Node] = {}
    for node in reversed(nodes):
        if node not in terms or node not in varying:
            continue
        with ir.originating(node.origin):
            if call_of(node) in calls:
                # The readers of one result are younger than all results of its op, so they are done.
                arriving = {x: _sum(terms.pop(x)) for x in calls[call_of(node)] if x in terms}
                totals |= arriving
                by_inputs = _by_inputs_of_call(node, arriving, varying)
            else:
                totals[node] = _sum(terms.pop(node))
                by_inputs = _by_inputs(node, totals[node])
            for source, term in zip(node.inputs, by_inputs, strict=True):
                if term is not None and source in varying:
                    terms[source].append(term)
    return [totals.get(source) for source in sources]


def _by_inputs_of_call(node: Node, arriving: Mapping[Node, Node], varying: set[Node]) -> Sequence[Node | None]:
    by_position: dict[int, Node] = {}
    for result, gradient in arriving.items():
        at = result.attrs["result"]
        by_position[at] = by_position[at] + gradient if at in by_position else gradient
    attrs = {name: value for name, value in node.attrs.items() if name != "result"}
    if node.op.joint_derivative:
        return node.op.joint_derivative(by_position, *node.inputs, **attrs)
    return loop_gradients(by_position, node.inputs, [x in varying for x in node.inputs], _backpropagate, **attrs)


def _by_inputs(node: Node, gradient: Node) -> Sequence[Node | None]:
    if node.op.derivative is not None:
        return node.op.derivative(gradient, node, *node.inputs, **node.attrs)
    if node.op.kind in (Kind.LEAF, Kind.ELEMENTWISE):  # steps such as floor are flat almost everywhere
        return [None] * len(node.inputs)
    raise ModelError(f"{node.origin or node.op} has no gradient; freeze the weights that come before it")


def _sum(terms: list[Node]) -> Node:
    return _concat_of_slices(terms) or functools.reduce(operator.add, _with_one_matmul(terms))


def _with_one_matmul(terms: list[Node]) -> list[Node]:
    """A weight that every trip of an unrolled loop uses gets one matmul with a long K, not one for each trip."""
    short = [
        term for term in terms if term.op is MATMUL and term.ndim == 2 and hint(term.inputs[1].shape[0]) <= _SHORT_K
    ]
    if len(short) < _MANY_MATMULS:
        return terms
    lefts = ir.concat([ir.transpose(term.inputs[0]) for term in short], 0)
    joint = ir.matmul(ir.transpose(lefts), ir.concat([term.inputs[1] for term in short], 0))
    joined = set(short)
    return [joint, *(term for term in terms if term not in joined)]


def _concat_of_slices(terms: list[Node]) -> Node | None:
    """The gradients of slices that tile an axis are one concat, not a sum of mostly zeros."""
    if len(terms) < 2 or any(term.op is not PAD for term in terms):
        return None
    axes = {axis for term in terms for axis, sides in enumerate(term.attrs["pads"]) if any(sides)}
    if len(axes) != 1:
        return None
    axis = axes.pop()
    end = 0
    terms = sorted(terms, key=lambda term: term.attrs["pads"][axis][0])
    for term in terms:
        if term.attrs["pads"][axis][0] != end:
            return None
        end += term.inputs[0].shape[axis]
    return ir.concat([term.inputs[0] for term in terms], axis) if end == terms[0].shape[axis] else None
