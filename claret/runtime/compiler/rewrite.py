"""Rewrites a graph node by node. A rule is a pattern, and a function from what it has matched to the replacement."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from claret.runtime import ir
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.node import Node, in_order
from claret.runtime.ir.views import before_views, uniform_value


@dataclass(frozen=True)
class Pattern:
    """A shape of graph to find. Empty `ops` or `inputs` match any. Patterns with one `name` must match one node."""

    ops: tuple[str, ...] = ()
    inputs: tuple["Pattern", ...] = ()
    name: str = ""
    where: Callable[[Node], bool] = lambda _: True

    def matches(self, node: Node, found: dict[str, Node]) -> bool:
        if (self.ops and node.op.name not in self.ops) or len(self.inputs) not in (0, len(node.inputs)):
            return False
        if not self.where(node) or (self.name and found.setdefault(self.name, node) is not node):
            return False
        return all(pattern.matches(x, found) for pattern, x in zip(self.inputs, node.inputs, strict=False))


def op(names: str, *inputs: Pattern, name: str = "") -> Pattern:
    """`names` lists primitives, with spaces between them."""
    return Pattern(tuple(names.split()), inputs, name)


def value(name: str) -> Pattern:
    return Pattern(name=name)


def uniform(number: float) -> Pattern:
    """A constant whose elements all have this value."""
    return Pattern(where=lambda node: uniform_value(before_views(node)) == number)


class Rules:
    """Each function gets the named nodes as keywords. The first that matches and returns a node applies."""

    def __init__(self, *rules: tuple[Pattern, Callable[..., Node | None]]) -> None:
        self._by_op = defaultdict(list)
        for pattern, replace in rules:
            for name in pattern.ops:
                self._by_op[name].append((pattern, replace))

    def replacement(self, node: Node) -> Node | None:
        for pattern, replace in self._by_op.get(node.op.name, ()):
            if pattern.matches(node, found := dict[str, Node]()) and (new := replace(**found)):
                return new
        return None

    def __call__(self, graph: Graph) -> Graph:
        if not any(map(self.replacement, graph.nodes())):
            return graph
        return rewrite(graph, lambda node, _: self.replacement(node) or node)


def rewrite(graph: Graph, change: Callable[[Node, Node], Node]) -> Graph:
    """`change` gets each node with its new inputs, and the old node. All are made anew, which keeps their order."""
    new: dict[Node, Node] = {}
    for node in graph.nodes():
        with ir.originating(node.origin):
            new[node] = change(node.with_inputs(map(new.__getitem__, node.inputs)), node)
    return graph.with_results(new.__getitem__)


def on_device(result: Node) -> Node:
    """Put on the device what a pass after placement has built on placed nodes."""

    class Placed:
        def __contains__(self, node: object) -> bool:
            return isinstance(node, Node) and node.on_device

    new: dict[Node, Node] = {}
    for node in in_order([result], skip=Placed()):
        new[node] = node.with_inputs((new.get(source, source) for source in node.inputs), on_device=True)
    return new.get(result, result)
