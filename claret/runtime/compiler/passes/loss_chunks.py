"""Makes the logits over a large vocabulary, their loss and their gradient for one chunk of the positions at a time."""

import functools
import operator
from dataclasses import replace

from claret.runtime import ir
from claret.runtime.compiler.passes.recomputation import forward_pass
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.reductions import SUM
from claret.runtime.ir.views import BROADCAST, equal_parts, take_before_broadcast
from claret.symbolic import is_symbolic, length, same

_LARGE_VOCABULARY = 8192
_SMALLEST_CHUNK = 256  # rows; each chunk reads the last layer's weight again
_CHUNKS = (16, 4)


def chunk_loss(graph: Graph) -> Graph:
    """The graph with its loss in chunks, unless the last layer trains: each would make its weight's whole gradient."""
    nodes = graph.nodes()
    if not any(map(_is_wide_matmul, nodes)) or len(forward := forward_pass(graph)) == len(nodes):
        return graph
    logits = next(filter(_is_wide_matmul, reversed(forward)), None)
    if not logits or not (region := _region(logits, nodes, set(graph.results()))):
        return graph
    rows = logits.size // logits.shape[-1]
    positions = logits.shape[-2]
    count = next((count for count in _CHUNKS if rows >= count * _SMALLEST_CHUNK and positions >= 2 * count), 0)
    if not count:
        return graph

    later = set(region)
    new = dict[Node, Node]()
    for node in nodes:
        if not later.isdisjoint(node.inputs):
            later.add(node)
        elif node not in later and node.serial < region[-1].serial:
            new[node] = node.with_inputs(new[source] for source in node.inputs)
    if any(source in later and source not in region for node in region for source in node.inputs):
        return graph
    chunks = [_chunk(region, new, logits.ndim - 2, kept) for kept in equal_parts(positions, count)]
    for node in region:
        with ir.originating(node.origin):
            parts = [chunk[node] for chunk in chunks]
            new[node] = functools.reduce(operator.add, parts) if _sums_rows(node) else ir.concat(parts, node.ndim - 2)
    for node in nodes:
        if node not in new:
            new[node] = node.with_inputs(new[source] for source in node.inputs)
    return graph.with_results(new.__getitem__)


def _is_wide_matmul(node: Node) -> bool:
    has_weight = node.op is MATMUL and node.inputs[1].ndim == 2 and not is_symbolic(node.shape[-1])
    return has_weight and node.shape[-1] >= _LARGE_VOCABULARY


def _sums_rows(node: Node) -> bool:
    return node.op is SUM and node.ndim - 2 in node.attrs["axes"]


def _region(logits: Node, nodes: list[Node], results: set[Node]) -> list[Node]:
    """The work on the logits, row by row, up to the loss's sum and the gradient's matmul. Empty if more needs them."""
    region = [logits]
    by_row = {logits}
    for node in (node for node in nodes if not by_row.isdisjoint(node.inputs)):
        along_rows = node.op.kind is Kind.REDUCTION and node.attrs["axes"] == (node.ndim - 1,)
        spreads = node.op is BROADCAST and same(node.shape, logits.shape)
        if node.op.kind is Kind.ELEMENTWISE or along_rows or spreads:
            region.append(node)
            by_row.add(node)
        elif _sums_rows(node) or (node.op is MATMUL and node.inputs[1].ndim == 2 and node.inputs[1] not in by_row):
            region.append(node)
        else:
            return []
    ends = set(region) - by_row
    return region if results.isdisjoint(by_row) and all(ends.isdisjoint(x.inputs) for x in region) else []


def _chunk(region: list[Node], whole: dict[Node, Node], axis: int, kept: range) -> dict[Node, Node]:
    chunk: dict[Node, Node] = {}

    def rebuild(node: Node) -> Node:
        inputs = [whole[x] if at and node.op is MATMUL else part(x) for at, x in enumerate(node.inputs)]
        shape = node.shape if _sums_rows(node) else ir.with_extent(node.shape, axis, length(kept))
        attrs = node.attrs | {"shape": shape} if node.op is BROADCAST else node.attrs
        return replace(node.with_inputs(inputs), shape=shape, attrs=attrs)

    def part(node: Node) -> Node:
        """One-hot labels are made for the chunk alone, too."""
        if node not in chunk:
            is_wide = node.op.kind is Kind.ELEMENTWISE and same(node.shape, region[0].shape)
            chunk[node] = rebuild(node) if is_wide else take_before_broadcast(whole[node], axis, kept)
        return chunk[node]

    for node in region:
        with ir.originating(node.origin):
            chunk[node] = rebuild(node)
    return chunk
