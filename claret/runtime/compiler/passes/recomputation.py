"""Trades time for memory: the backward pass computes most activations again, one stretch of the model at a time."""

import itertools
import math
from dataclasses import replace

from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import Kind, Node, in_order
from claret.runtime.ir.work import flops
from claret.symbolic import hint

_OUTSIDE_THE_MODEL = ("loss", "optimizer")


def recompute(graph: Graph) -> Graph:
    """What one stretch hands to a later one is kept. About the square root of the layers' number makes the least."""
    if not graph.recompute:
        return graph
    nodes = graph.nodes()
    forward = _before_the_loss(graph)
    stretches = _stretches(_activations(forward))
    users = readers(forward)
    in_forward = set(forward)
    last = max(stretches.values(), default=0)
    dropped = {
        node
        for node, stretch in stretches.items()
        if stretch < last and node.op.kind is not Kind.HOST and all(stretches.get(x) == stretch for x in users[node])
    }
    new: dict[Node, Node] = {}
    again: dict[Node, Node] = {}

    class AtHand:
        def __contains__(self, node: object) -> bool:
            return node not in dropped or node in again

    for node in nodes:
        for missing in () if node in in_forward else in_order(node.inputs, skip=AtHand()):
            again[missing] = replace(
                missing.with_inputs(again.get(x) or new[x] for x in missing.inputs), recomputed=True
            )
        new[node] = node.with_inputs(new[x] if node in in_forward else again.get(x) or new[x] for x in node.inputs)
    return graph.with_results(new.__getitem__)


def forward_pass(graph: Graph) -> list[Node]:
    """The nodes that do not depend on the loss."""
    nodes = graph.nodes()
    later = set[Node]()
    for node in nodes:
        if (node.inputs and node.origin and not in_model(node)) or not later.isdisjoint(node.inputs):
            later.add(node)
    return [node for node in nodes if node not in later]


def _before_the_loss(graph: Graph) -> list[Node]:
    """The forward pass, without those factors of the backward pass that need no gradient, such as 1 - tanh ** 2."""
    forward = forward_pass(graph)
    in_loss = (x for x in graph.nodes() if x.origin and x.origin.node == "loss")
    needed = set(in_order([*in_loss, *set(graph.results()).intersection(forward)]))
    return [node for node in forward if node in needed]


def in_model(node: Node) -> bool:
    return node.origin is not None and node.origin.node not in _OUTSIDE_THE_MODEL


def _activations(forward: list[Node]) -> list[Node]:
    varying: dict[Node, None] = {}
    for node in forward:
        if node.op is INPUT or any(source in varying for source in node.inputs):
            varying[node] = None
    return [node for node in varying if node.inputs]


def _stretches(nodes: list[Node]) -> dict[Node, int]:
    """Each has about as many layers as the others, and ends where few values are in use."""
    places = {node: at for at, node in enumerate(nodes)}
    changes = [0] * (len(nodes) + 1)
    for node, users in readers(nodes).items():
        if node in places:
            changes[places[node]] += hint(node.size)
            changes[max(map(places.__getitem__, users))] -= hint(node.size)
    live = list(itertools.accumulate(changes))
    layers = [at for at, node in enumerate(nodes) if hint(flops(node))] or list(range(len(nodes)))
    step = math.isqrt(len(layers)) + 1
    bounds = layers[step // 2 :: step]
    ends = {min(range(low, high), key=live.__getitem__) for low, high in itertools.pairwise(bounds)}
    return dict(zip(nodes, itertools.accumulate(at - 1 in ends for at in range(len(nodes))), strict=True))
