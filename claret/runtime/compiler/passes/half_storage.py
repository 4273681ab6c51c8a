"""Chooses the tensors that are stored as float16. Kernels still compute, and sum, in float32.

A value that float16 cannot hold fails a check. The session then repeats the run, with that node's result in float32,
and so all up to the next matmul or convolution. Gradients have no such check, since the loss scale sees to them.
"""

import math
from dataclasses import replace

from claret.cl_kernels.codegen.types import HALF_OVERFLOW
from claret.errors import ClaretError
from claret.geometry import FLOAT16, FLOAT32
from claret.runtime import ir
from claret.runtime.compiler.passes.fusion import Fusion
from claret.runtime.compiler.rewrite import rewrite
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.ir.elementwise import COPY
from claret.runtime.ir.graph import Check, Graph, readers
from claret.runtime.ir.indexing import SCATTER
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import Kind, Node, Origin
from claret.runtime.ir.reductions import MAX
from claret.runtime.ir.views import before_views, uniform_value
from claret.runtime.ir.windows import CONV_WEIGHT_GRADIENT

_OUTSIDE_THE_MODEL = ("loss", "optimizer")
_MOST_SINGLE_OVERFLOWS = 4  # each costs a new plan, so after these all that follows an overflow stays float32


class HalfOverflowError(ClaretError):
    def __init__(self, origin: Origin | None) -> None:
        super().__init__(f"{origin} makes a value that is too large for float16")
        self.origin = origin


def narrow(graph: Graph) -> Graph:
    if not graph.half:
        return graph
    chosen = _activations(graph)
    return rewrite(graph, lambda node, old: replace(node, stored_as=FLOAT16) if old in chosen else node)


def with_overflow_checks(graph: Graph, fusion: Fusion) -> Graph:
    """Each joins the kernel that stores the value. They are added after fusion, so that they do not change it."""
    stored = (node for node in _forward(graph) if node in fusion.stored and node.on_device) if graph.half else ()
    checks = [_check(node, node) for node in stored if node.stored_as and node.op is not COPY]
    return replace(graph, checks=(*checks, *graph.checks))


def rounded(graph: Graph) -> Graph:
    """numpy stores nothing as float16, but rounds each fusion root, so values overflow where they would on a device."""
    if not graph.half:
        return graph
    forward, checks = set(_forward(graph)), []

    def round_root(node: Node, old: Node) -> Node:
        if not node.stored_as or node.op.kind is not Kind.FUSION_ROOT:
            return node
        if old in forward:
            size = ir.absolute(node)
            checks.append(_check((size >= HALF_OVERFLOW) & (size < math.inf), node))
        return ir.cast(ir.cast(node, node.stored_as), node.dtype)

    graph = rewrite(graph, round_root)
    return replace(graph, checks=(*checks, *graph.checks))


def _check(failed: Node, node: Node) -> Check:
    origin = node.origin
    return Check(failed, lambda _: HalfOverflowError(origin))


def _forward(graph: Graph) -> list[Node]:
    """The nodes that do not depend on the loss."""
    nodes, later = graph.nodes(), set[Node]()
    for node in nodes:
        if (node.inputs and node.origin and not _in_model(node)) or not later.isdisjoint(node.inputs):
            later.add(node)
    return [node for node in nodes if node not in later]


def _activations(graph: Graph) -> set[Node]:
    """The activations, and their gradients, that a later fusion root or sum of the model reads.

    That leaves out inputs and masks, statistics, logits, the weights' gradients, and what a softmax reads.
    """
    nodes = graph.nodes()
    users, varying, active, large = readers(nodes), set[Node](), set[Node](), set[Node]()
    for node in nodes:
        if (node.op is INPUT and node.ndim) or not varying.isdisjoint(node.inputs):
            varying.add(node)
            spreads = node.op.kind is not Kind.FUSION_ROOT or len(graph.overflowed) > _MOST_SINGLE_OVERFLOWS
            if node.origin in graph.overflowed or (spreads and not large.isdisjoint(node.inputs)):
                large.add(node)
            follows = node.op.kind is not Kind.REDUCTION and not active.isdisjoint(node.inputs)
            starts = node.op.kind is Kind.FUSION_ROOT and node.dtype == FLOAT32
            if _in_model(node) and node.op is not CONV_WEIGHT_GRADIENT and (starts or follows):
                active.add(node)

    feeding: set[Node] = set()
    exact = set(graph.results())
    for node in reversed(nodes):
        for user in users[node]:
            if _in_model(user) and (user in feeding or user.op.kind in (Kind.FUSION_ROOT, Kind.REDUCTION)):
                feeding.add(node)
            seen_through = user.op.kind is Kind.VIEW and user in exact
            if seen_through or user.op.kind is Kind.TRANSFER or user.op in (MAX, CUSTOM) or not _in_model(user):
                exact.add(node)
    stored = (node for node in (active & feeding) - exact - large if node.op.kind not in (Kind.VIEW, Kind.TRANSFER))
    chosen = {node for node in stored if node.dtype == FLOAT32 and node.op not in (SCATTER, CUSTOM)}
    for node in _forward(graph):  # a pad or a concat checks nothing, so its parts must be float16 already
        if node.op.kind is Kind.OPAQUE and not all(_is_half(part, chosen) for part in node.inputs):
            chosen.discard(node)
    return chosen


def _is_half(node: Node, chosen: set[Node]) -> bool:
    source = before_views(node)
    return source in chosen or uniform_value(source) == 0


def _in_model(node: Node) -> bool:
    return node.origin is not None and node.origin.node not in _OUTSIDE_THE_MODEL
