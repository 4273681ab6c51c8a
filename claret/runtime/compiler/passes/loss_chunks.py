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
from claret.runtime.ir.views import BROADCAST, equal_parts, take_before_broadcast, uniform_value
from claret.symbolic import is_symbolic, length, same

_LARGE_VOCABULARY = 8192
_SMALLEST_CHUNK = 256  # rows; each chunk reads the last layer's weight again
_CHUNKS = (16, 4)
_LINEAR = (BROADCAST.name, SUM.name, "negative", "divide", "cast")  # in their first operand


def chunk_loss(graph: Graph) -> Graph:
    """The graph with its loss in chunks, unless the last layer trains: each would make its weight's whole gradient."""
    if not (logits := _find_logits(graph)):
        return graph
    rows = logits.size // logits.shape[-1]
    positions = logits.shape[-2]
    count = next((count for count in _CHUNKS if rows >= count * _SMALLEST_CHUNK and positions >= 2 * count), 0)
    if not count:
        return graph
    return _in_chunks(_scale_gradient_last(graph, logits), count) or graph


def _find_logits(graph: Graph) -> Node | None:
    nodes = graph.nodes()
    if not any(map(_is_wide_matmul, nodes)) or len(forward := forward_pass(graph)) == len(nodes):
        return None
    return next(filter(_is_wide_matmul, reversed(forward)), None)


def _scale_gradient_last(graph: Graph, logits: Node) -> Graph:
    """Under a loss such as DPO's, each row's gradient has a factor that is known only once all rows are done.

    The factor moves behind the gradient's matmul, so that a chunk need not wait for it, nor make its logits again.
    """
    by_row = {logits}
    waiting = set[Node]()  # for the results of all rows
    for node in graph.nodes():
        if not waiting.isdisjoint(node.inputs):
            waiting.add(node)
        elif not by_row.isdisjoint(node.inputs):
            (by_row if _works_by_row(node, logits) else waiting).add(node)
    products = [
        x for x in waiting if x.op is MATMUL and x.inputs[0] in waiting and same(x.inputs[0].shape, logits.shape)
    ]
    if len(products) != 1 or products[0].inputs[1] in waiting:
        return graph
    factors = set[Node]()

    @functools.cache
    def is_linear(node: Node) -> bool:
        """Whether it is in proportion to the factors, row by row."""
        if same(node.shape, (*logits.shape[:-1], 1)) and node.op is not SUM:
            factors.add(node)
            return True
        varying = [x for x in node.inputs if x in waiting]
        if node.op.name in ("add", "subtract", "where"):
            terms = node.inputs[-2:]
            is_fitting = varying == [x for x in terms if uniform_value(x) != 0]
        elif node.op.name == "multiply":
            is_fitting = len(varying) == 1
        else:
            is_fitting = node.op.name in _LINEAR and varying == [node.inputs[0]]
        return is_fitting and _works_by_row(node, logits) and all(map(is_linear, varying))

    (product,) = products
    if not is_linear(product.inputs[0]) or len(factors) != 1:
        return graph
    (factor,) = factors
    new = dict[Node, Node]()
    unscaled = dict[Node, Node]()  # for a factor of 1
    for node in graph.nodes():
        with ir.originating(node.origin):
            new[node] = node.with_inputs(new[source] for source in node.inputs)
            if node is factor:
                unscaled[node] = ir.full(node.shape, 1, node.dtype)
            elif node.serial <= product.serial and not unscaled.keys().isdisjoint(node.inputs):
                unscaled[node] = node.with_inputs(unscaled.get(source) or new[source] for source in node.inputs)
            if node is product:
                new[node] = unscaled[node] * ir.cast(new[factor], node.dtype)
    return graph.with_results(new.__getitem__)


def _in_chunks(graph: Graph, count: int) -> Graph | None:
    nodes = graph.nodes()
    if not (logits := _find_logits(graph)) or not (region := _region(logits, nodes, set(graph.results()))):
        return None
    later = set(region)
    new = dict[Node, Node]()
    for node in nodes:
        if not later.isdisjoint(node.inputs):
            later.add(node)
        elif node not in later and node.serial < region[-1].serial:
            new[node] = node.with_inputs(new[source] for source in node.inputs)
    if any(source in later and source not in region for node in region for source in node.inputs):
        return None
    chunks = [_chunk(region, new, logits.ndim - 2, kept) for kept in equal_parts(logits.shape[-2], count)]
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


def _works_by_row(node: Node, logits: Node) -> bool:
    along_rows = node.op.kind is Kind.REDUCTION and node.attrs["axes"] == (node.ndim - 1,)
    spreads = node.op is BROADCAST and same(node.shape, logits.shape)
    return node.op.kind is Kind.ELEMENTWISE or along_rows or spreads


def _region(logits: Node, nodes: list[Node], results: set[Node]) -> list[Node]:
    """The work on the logits, row by row, up to the loss's sum and the gradient's matmul. Empty if more needs them."""
    region = [logits]
    by_row = {logits}
    for node in (node for node in nodes if not by_row.isdisjoint(node.inputs)):
        if _works_by_row(node, logits):
            region.append(node)
            by_row.add(node)
        elif _sums_rows(node) or (node.op is MATMUL and node.inputs[1].ndim == 2 and node.inputs[1] not in by_row):
            region.append(node)
        elif not all(same(source.shape[-1], 1) for source in by_row.intersection(node.inputs)):
            return []  # one number for each row may go elsewhere, since the chunks' are cheap to join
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
