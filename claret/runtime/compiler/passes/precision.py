"""Chooses the tensors that are stored in 16 bits, and the GEMMs that round their operands. Sums stay float32.

A value that float16 cannot hold fails a check. The session then repeats the run, with that node's result in float32,
and so all up to the next matmul or convolution. Gradients have no such check, since the loss scale sees to them.
"""

import math
from dataclasses import replace

from claret.cl_kernels.backend import Backend
from claret.cl_kernels.codegen.types import HALF_OVERFLOW
from claret.geometry import BFLOAT16, FLOAT16, FLOAT32, OperandType
from claret.runtime import ir
from claret.runtime.compiler.passes.fusion import Fusion
from claret.runtime.compiler.passes.recomputation import forward_pass, in_model
from claret.runtime.compiler.rewrite import rewrite
from claret.runtime.ir.attention import ATTENTION, ATTENTION_GRADIENT
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.ir.elementwise import COPY
from claret.runtime.ir.graph import Check, Graph, HalfOverflowError, readers
from claret.runtime.ir.indexing import SCATTER
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.reductions import MAX
from claret.runtime.ir.views import before_views, uniform_value
from claret.runtime.ir.windows import CONV_WEIGHT_GRADIENT
from claret.runtime.ir.work import GEMMS

_STORAGE = {"float16": FLOAT16, "bfloat16": BFLOAT16}
_ATTENTION = (ATTENTION, ATTENTION_GRADIENT)
_ATTENTION_FACTORS = (0, 1, 2, 8)  # among its inputs: the queries, keys and values, and the gradient
_MOST_SINGLE_OVERFLOWS = 4  # each costs a new plan, so after these all that follows an overflow stays float32


def narrow(graph: Graph, backend: Backend | None) -> Graph:
    if graph.precision == "float32":
        return graph
    nodes = graph.nodes()
    storage = _STORAGE.get(graph.precision)
    varying, large = _varying_and_large(graph, nodes)
    angles = _angles(nodes)
    widened = (
        _nodes_to_keep_wide(graph, nodes, backend) if backend and not backend.multiplies_in(graph.precision) else set()
    )
    operand_types = _operand_types(graph, varying - angles, large, backend) if backend else {}
    attending = {node for node in operand_types if node.op in _ATTENTION}
    chosen = _activations(graph, nodes, varying, large | angles | widened, attending) if storage else set()

    def change(node: Node, old: Node) -> Node:
        node = replace(node, stored_as=storage) if old in chosen and not node.stored_as else node
        return replace(node, attrs=node.attrs | {"operands": operand_types[old]}) if old in operand_types else node

    return rewrite(graph, change)


def with_overflow_checks(graph: Graph, fusion: Fusion) -> Graph:
    """Each joins the kernel that makes the value. They are added after fusion, so that they do not change it."""

    def needs_check(node: Node) -> bool:
        stores = node.stored_as == FLOAT16 and node in fusion.stored and node.on_device and node.op is not COPY
        rounds = node.attrs.get("operands") == "float16" and any(
            before_views(x).stored_as is None and x.dtype == FLOAT32 for x in node.inputs
        )
        return bool(stores or rounds)

    checked = filter(needs_check, forward_pass(graph)) if graph.precision == "float16" else ()
    return replace(graph, checks=(*(_check(node, node) for node in checked), *graph.checks))


def round_activations(graph: Graph) -> Graph:
    """numpy stores nothing in 16 bits, but rounds each fusion root, so values overflow where they would on a device."""
    if graph.precision not in _STORAGE:
        return graph
    forward = set(forward_pass(graph))
    checks = []

    def round_root(node: Node, old: Node) -> Node:
        if not node.stored_as or node.op.kind is not Kind.FUSION_ROOT:
            return node
        if old in forward and node.stored_as == FLOAT16:
            size = ir.absolute(node)
            checks.append(_check((size >= HALF_OVERFLOW) & (size < math.inf), node))
        return ir.cast(ir.cast(node, node.stored_as), node.dtype)

    graph = rewrite(graph, round_root)
    return replace(graph, checks=(*checks, *graph.checks))


def _operand_types(graph: Graph, nodes: set[Node], large: set[Node], backend: Backend) -> dict[Node, OperandType]:
    """The GEMMs and attentions among these nodes that round their operands, and to what."""
    types: dict[Node, OperandType] = {}
    for node in nodes:
        if node.op in (*GEMMS, *_ATTENTION) and node.on_device and node.dtype == FLOAT32 and in_model(node):
            operands = graph.precision if large.isdisjoint((node, *node.inputs)) else "tf32"
            if backend.multiplies_in(operands) if node.op in GEMMS else backend.attends_in(node.inputs, operands):
                types[node] = operands
    return types


def _check(failed: Node, node: Node) -> Check:
    origin = node.origin
    return Check(failed, lambda _: HalfOverflowError(origin))


def _varying_and_large(graph: Graph, nodes: list[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that depend on an input, and those of them that float16 may not hold."""
    varying = set[Node]()
    large = set[Node]()
    for node in nodes:
        if (node.op is INPUT and node.ndim) or not varying.isdisjoint(node.inputs):
            varying.add(node)
            spreads = node.op.kind is not Kind.FUSION_ROOT or len(graph.overflowed) > _MOST_SINGLE_OVERFLOWS
            if node.origin in graph.overflowed or (spreads and not large.isdisjoint(node.inputs)):
                large.add(node)
    return varying, large


def _angles(nodes: list[Node]) -> set[Node]:
    """What a sine or cosine reads, back to a fusion root. Rounding a rotary embedding's angle can cost a whole turn."""
    angles = set[Node]()
    for node in reversed(nodes):
        if node.op.name in ("sin", "cos") or (node in angles and node.op.kind is not Kind.FUSION_ROOT):
            angles.update(node.inputs)
    return angles


def _nodes_to_keep_wide(graph: Graph, nodes: list[Node], backend: Backend) -> set[Node]:
    """Where a kernel needs a float32 copy, 16 bits only cost time, unless the value waits for the backward pass."""
    forward = set(forward_pass(graph))
    copied = set[Node]()
    waiting = set[Node]()
    for node in nodes:
        copied.update(before_views(node.inputs[at]) for at in backend.widens_first(node.op.name, node.inputs))
        if node not in forward:
            waiting.update(forward.intersection(map(before_views, node.inputs)))
    return copied - waiting


def _activations(
    graph: Graph, nodes: list[Node], varying: set[Node], wide: set[Node], attending: set[Node]
) -> set[Node]:
    """The activations, and their gradients, that a later fusion root or sum of the model reads.

    That leaves out inputs and masks, statistics, logits, the weights' gradients, and what a softmax reads.
    `attending` has the results of attention on matrix units.
    """
    users = readers(nodes)
    active = set[Node]()
    for node in (node for node in nodes if node in varying):
        follows = node.op.kind is not Kind.REDUCTION and not active.isdisjoint(node.inputs)
        starts = node.op.kind is Kind.FUSION_ROOT and node.dtype == FLOAT32
        if in_model(node) and node.op is not CONV_WEIGHT_GRADIENT and (starts or follows):
            active.add(node)

    feeding: set[Node] = set()
    exact = set(graph.results())
    for node in attending:
        exact.update(x for at, x in enumerate(node.inputs) if at not in _ATTENTION_FACTORS)
        exact.update([node] if node.op is ATTENTION and node.attrs["result"] else [])
    for node in reversed(nodes):
        for user in users[node]:
            if in_model(user) and (user in feeding or user.op.kind in (Kind.FUSION_ROOT, Kind.REDUCTION)):
                feeding.add(node)
            seen_through = user.op.kind is Kind.VIEW and user in exact
            if seen_through or user.op.kind is Kind.TRANSFER or user.op in (MAX, CUSTOM) or not in_model(user):
                exact.add(node)
    stored = (node for node in (active & feeding) - exact - wide if node.op.kind not in (Kind.VIEW, Kind.TRANSFER))
    floats = (node for node in stored if node.dtype == FLOAT32 and node.op not in (SCATTER, CUSTOM))
    chosen = {node for node in floats if node in attending or not node.op.expand}
    for node in forward_pass(graph):  # a pad or a concat checks nothing, so its parts must be float16 already
        if node.op.kind is Kind.OPAQUE and node not in attending and not all(_is_half(x, chosen) for x in node.inputs):
            chosen.discard(node)
    return chosen


def _is_half(node: Node, chosen: set[Node]) -> bool:
    source = before_views(node)
    return source in chosen or uniform_value(source) == 0
