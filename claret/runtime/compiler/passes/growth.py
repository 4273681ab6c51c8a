"""Makes one graph serve every length of a growing cache, so that decoding is not traced again for each token.

The model is traced at the shortest length, the next one and the longest. Comparing the three shows which axes and
constants grow with the length. The result has the shapes of the longest, and reads the live length from an input.
Past that length tensors hold anything, so whatever combines values along a growing axis masks them first.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from claret.geometry import INT32, Array, identity_of
from claret.runtime import ir
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.indexing import GATHER, append
from claret.runtime.ir.leaves import CONSTANT, INPUT, IOTA
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.products import MATMUL
from claret.runtime.ir.rows import LOG_SOFTMAX, SOFTMAX
from claret.runtime.ir.views import BROADCAST, CONCAT, PERMUTE, RESHAPE, SLICE

LIVE_LENGTH, PADDING = "\0live", "\0padding"  # inputs: the length, and how far it is from the longest


class IrregularError(Exception):
    """The graph depends on the length in a way that one plan cannot follow."""


def appended_axes(graph: Graph, pairs: Mapping[str, str]) -> dict[str, int]:
    """The inputs that are only continued along an axis, to become their outputs."""
    users, found = readers(graph.nodes()), {}
    for name, output in pairs.items():
        if (joined := graph.outputs[output]).op is CONCAT:
            past, *rest = joined.inputs
            if past.op is INPUT and past.attrs["name"] == name and users[past] == [joined] and past not in rest:
                found[name] = joined.attrs["axis"]
    return found


def appending(graph: Graph, caches: Mapping[str, Node]) -> Graph:
    """The graph with these outputs written into caches, after the live length, instead of being returned."""
    joins, new = {graph.outputs[name]: cache for name, cache in caches.items()}, dict[Node, Node]()
    writes = []
    for node in graph.nodes():
        if node in joins:
            axis = node.attrs["axis"]
            with ir.originating(node.origin):
                writes.append(append(joins[node], ir.concat([new[x] for x in node.inputs[1:]], axis), _live(), axis))
                new[node] = ir.take_ranges(writes[-1], list(map(range, node.shape)))
        else:
            new[node] = node.with_inputs(new[source] for source in node.inputs)
    graph = graph.with_results(new.__getitem__)
    outputs = {name: node for name, node in graph.outputs.items() if name not in caches}
    read = set(replace(graph, outputs=outputs).nodes())
    for at, write in enumerate(write for write in writes if write not in read):  # so that it is not dropped
        outputs[f"\0append{at}"] = ir.take_ranges(write, [range(min(extent, 1)) for extent in write.shape])
    names = {cache.attrs["name"] for cache in caches.values()}
    return replace(graph, outputs=outputs, volatile=graph.volatile | names, resident=graph.resident - caches.keys())


def generalize(graphs: Sequence[Graph], span: int, joins: Container[str]) -> tuple[Graph, dict[str, list[int]]]:
    """The graph for all lengths, and each output's growing axes.

    The last of the three graphs is `span` positions longer than the first. `joins` names the continued caches.
    """
    traces = [graph.nodes() for graph in graphs]
    if len(set(map(len, traces))) != 1:
        raise IrregularError
    longest = graphs[-1]
    walk = _Walk(span, {node for name, node in longest.outputs.items() if name in joins})
    for short, following, node in zip(*traces, strict=True):
        with ir.originating(node.origin):
            walk.add(short, following, node)
    checks = tuple(replace(check, failed=walk.masked(check.failed, 0)) for check in longest.checks)
    growing = {name: walk.growing[node] for name, node in longest.outputs.items()}
    return replace(longest.with_results(walk.new.__getitem__), checks=checks), growing


def _live() -> Node:
    return ir.placeholder(LIVE_LENGTH, (), INT32)


class _Walk:
    def __init__(self, span: int, joins: set[Node]) -> None:
        self.new: dict[Node, Node] = {}
        self.growing: dict[Node, list[int]] = {}
        self._span, self._joins, self._twins = span, joins, dict[Node, Node]()
        self._padding = ir.placeholder(PADDING, (), INT32)

    def add(self, short: Node, following: Node, node: Node) -> None:
        self._twins[short] = self._twins[following] = node
        for other in short, following:
            if (other.op, other.ndim, tuple(self._twins[x] for x in other.inputs)) != (node.op, node.ndim, node.inputs):
                raise IrregularError
        extents = zip(short.shape, following.shape, node.shape, strict=True)
        self.growing[node] = [axis for axis, three in enumerate(extents) if self._grows(*three)]
        if node.op is CONSTANT:
            self.new[node] = self._constant(node, [x.attrs["value"] for x in (short, following, node)])
        elif node.op is SLICE:
            self.new[node] = self._slice(node, [x.attrs["ranges"] for x in (short, following, node)])
        elif node.op not in (RESHAPE, BROADCAST, IOTA) and not short.attrs == following.attrs == node.attrs:
            raise IrregularError
        else:
            self.new[node] = node.with_inputs(self._operands(node))

    def masked(self, node: Node, filler: float, axes: Container[int] | None = None) -> Node:
        result = self.new[node]
        for axis in self.growing[node]:
            if axes is None or axis in axes:
                is_live = ir.positions(node.shape[axis], axis, node.ndim) < node.shape[axis] - self._padding
                result = ir.where(is_live, result, filler)
        return result

    def _grows(self, short: int, following: int, longest: int) -> bool:
        if (following - short, longest - short) not in ((0, 0), (1, self._span)):
            raise IrregularError
        return following != short

    def _operands(self, node: Node) -> list[Node]:
        op, plain = node.op, [self.new[x] for x in node.inputs]
        growing = [self.growing[x] for x in node.inputs]
        if op is IOTA and self.growing[node] and node.size != max(node.shape):
            raise IrregularError
        if not any(growing) or op.kind is Kind.ELEMENTWISE or op in (PERMUTE, BROADCAST, GATHER):
            return plain
        if op.kind is Kind.REDUCTION or op in (SOFTMAX, LOG_SOFTMAX):
            filler = identity_of(op.name if op.kind is Kind.REDUCTION else "max", node.dtype)  # type: ignore[arg-type]
            return [self.masked(node.inputs[0], filler, node.attrs["axes"])]
        if op is MATMUL:  # a cache holds only finite values, so masking the other operand is enough
            k_axes = zip(node.inputs, (node.inputs[0].ndim - 1, node.inputs[1].ndim - 2), strict=True)
            a, b = (self.masked(x, 0, [axis]) for x, axis in k_axes)
            return [a, plain[1] if self._is_cache(node.inputs[1]) else b]
        if op is RESHAPE and _places(node.inputs[0], growing[0]) == _places(node, self.growing[node]):
            return plain
        if op is CONCAT and (node in self._joins or all(node.attrs["axis"] not in axes for axes in growing[:-1])):
            return plain
        if op.kind is Kind.COMPOSITE and set(growing[0]).isdisjoint(node.attrs["axes"]):
            return plain
        raise IrregularError

    def _is_cache(self, node: Node) -> bool:
        while node.op.kind is Kind.VIEW:
            node = node.inputs[0]
        return node in self._joins

    def _constant(self, node: Node, values: list[Array]) -> Node:
        """Elements may move with the length, as in a shape. Where the constant also grows, they all move alike."""
        short, following, longest = values
        if short is longest or not longest.size:
            return node.with_inputs(())
        corner, wider = (tuple(map(slice, x.shape)) for x in (short, following))
        if np.array_equal(following, longest[wider]) and np.array_equal(short, longest[corner]):
            return node.with_inputs(())
        if longest.dtype.kind not in "if" or not short.size:
            raise IrregularError
        step = following.flat[0] - short.flat[0] if self.growing[node] else following - short
        expected = (short + step * self._span, longest[corner]), (following + step * (self._span - 1), longest[wider])
        if not all(np.array_equal(*pair) for pair in expected):
            raise IrregularError
        return node.with_inputs(()) - ir.cast(self._padding, node.dtype) * ir.constant(step, node.dtype)

    def _slice(self, node: Node, ranges: list[tuple[range, ...]]) -> Node:
        result = self.new[node.inputs[0]]
        for axis, (short, following, kept) in enumerate(zip(*ranges, strict=True)):
            if not short.step == following.step == kept.step:
                raise IrregularError
            if self._grows(short.start, following.start, kept.start):
                result = ir.gather(result, ir.constant(kept, INT32) - self._padding, axis)
            else:
                result = ir.take_range(result, axis, kept)
        return result


def _places(node: Node, axes: list[int]) -> list[tuple[int, int]]:
    """A reshape keeps a growing axis apart if as many elements come before it, and it keeps its extent."""
    return [(math.prod(node.shape[:axis]), node.shape[axis]) for axis in axes]
