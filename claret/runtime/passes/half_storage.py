"""Chooses the tensors that lie in memory as float16. Kernels still compute, and sum, in float32."""

from claret.geometry import FLOAT16, FLOAT32
from claret.runtime import ir
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.indexing import SCATTER
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.reductions import MAX
from claret.runtime.ir.windows import CONV_WEIGHT_GRADIENT
from claret.runtime.passes.layout import Layout

_OUTSIDE_THE_MODEL = ("loss", "optimizer")


def halve(graph: Graph, layout: Layout) -> None:
    for node in _activations(graph):
        if node.on_device:
            layout.views[node].storage.halved = True


def rounded(graph: Graph) -> Graph:
    """numpy stores nothing as float16, but rounds each product, so values overflow where they would on a device."""
    chosen, new = _activations(graph), dict[Node, Node]()
    for node in graph.nodes():
        new[node] = node.with_inputs(new[source] for source in node.inputs)
        if node in chosen and node.op.kind is Kind.ANCHOR:
            with ir.originating(node.origin):
                new[node] = ir.cast(ir.cast(new[node], FLOAT16), FLOAT32)
    return graph.with_results(new.__getitem__)


def _activations(graph: Graph) -> set[Node]:
    """The activations, and their gradients, that a later product or sum of the model reads.

    That leaves out inputs and masks, statistics, logits, the weights' gradients, and what a softmax reads.
    """
    nodes = graph.nodes()
    users, varying, active = readers(nodes), set[Node](), set[Node]()
    for node in nodes:
        if (node.op is INPUT and node.ndim) or not varying.isdisjoint(node.inputs):
            varying.add(node)
            follows = node.op.kind is not Kind.REDUCTION and not active.isdisjoint(node.inputs)
            if _in_model(node) and node.op is not CONV_WEIGHT_GRADIENT and (node.op.kind is Kind.ANCHOR or follows):
                active.add(node)

    feeding: set[Node] = set()
    exact = set(graph.results())
    for node in reversed(nodes):
        for user in users[node]:
            if _in_model(user) and (user in feeding or user.op.kind in (Kind.ANCHOR, Kind.REDUCTION)):
                feeding.add(node)
            seen_through = user.op.kind is Kind.VIEW and user in exact
            if seen_through or user.op.kind is Kind.TRANSFER or user.op in (MAX, CUSTOM) or not _in_model(user):
                exact.add(node)
    stored = (node for node in (active & feeding) - exact if node.op.kind not in (Kind.VIEW, Kind.TRANSFER))
    return {node for node in stored if node.dtype == FLOAT32 and node.op not in (SCATTER, CUSTOM)}


def _in_model(node: Node) -> bool:
    return node.origin is not None and node.origin.node not in _OUTSIDE_THE_MODEL
