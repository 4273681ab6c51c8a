"""Expands composite primitives, folds constants, drops needless work and merges duplicates."""

import math
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from claret import limits
from claret.errors import InputError
from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.compiler.passes.narrow_weights import widens_weight
from claret.runtime.compiler.passes.placement import Policy, has_fused_kernel
from claret.runtime.compiler.rewrite import Pattern, Rules, op, rewrite, uniform, value
from claret.runtime.ir.evaluate import compute
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.leaves import CONSTANT
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.quantized import CENTERED, DEQUANTIZE
from claret.runtime.ir.views import BROADCAST, PERMUTE, RESHAPE, before_views, uniform_value
from claret.runtime.ir.work import too_large
from claret.symbolic import hint, is_symbolic, same, structure

_LARGEST_COMPARED_CONSTANT = 4096

_X = value("x")
_VARYING = Pattern(name="x", where=lambda node: uniform_value(node) is None)
_IDENTITIES = Rules(
    (op("straight_through tap", name="node"), lambda node: node.inputs[-1]),  # the gradient has been taken by now
    (op("where", uniform(True), _X, Pattern()), lambda x: x),
    (op("where", uniform(False), Pattern(), _X), lambda x: x),
    (op("add subtract", _X, uniform(0)), lambda x: x),
    (op("add", uniform(0), _X), lambda x: x),
    (op("multiply divide power", _X, uniform(1)), lambda x: x),
    (op("multiply", uniform(1), _X), lambda x: x),
    (op("power", _VARYING, uniform(2)), lambda x: _fold_constants(x * x)),
    (op("power", _VARYING, uniform(3)), lambda x: _fold_constants(_fold_constants(x * x) * x)),
)


def expand(graph: Graph, policy: Policy) -> Graph:
    """Composites, and the opaque ops for which there is no kernel."""

    def expand_node(node: Node, _: Node) -> Node:
        if not node.op.expand or (node.op.kind is Kind.OPAQUE and has_fused_kernel(node, policy, graph.precision)):
            return node
        return node.op.expand(*node.inputs, **node.attrs)

    return rewrite(graph, expand_node)


def fold(graph: Graph) -> Graph:
    """Folds constants, merges views of views, and applies algebraic identities."""
    users = readers(graph.nodes())
    with np.errstate(all="ignore"):
        return rewrite(graph, lambda node, old: _simplify_node(node, all(len(users[x]) == 1 for x in old.inputs[:1])))


def check_sizes(graph: Graph) -> Graph:
    """Refuse a stored result that is too large. A hint serves, since the tracer has guarded the limit."""
    outputs = set(graph.outputs.values())
    for node in graph.nodes():
        is_stored = node in outputs or node.op.kind not in (Kind.LEAF, Kind.VIEW) or node.op is RESHAPE
        if (
            is_stored
            and (node in outputs or before_views(node).op is not DEQUANTIZE)
            and math.prod(map(hint, node.shape)) * node.dtype.itemsize > limits.max_tensor_bytes
        ):
            raise InputError(f"{node.origin}: {too_large(node)}")
    return graph


def merge_duplicates(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}
    return rewrite(graph, lambda node, _: node if node.recomputed else seen.setdefault(_identity(node), node))


def drop_impossible_checks(graph: Graph) -> Graph:
    possible = (check for check in graph.checks if not _is_never(check.failed))
    return replace(graph, checks=tuple(possible))


def _is_never(failed: Node) -> bool:
    source = failed.inputs[0] if failed.op is BROADCAST else failed
    return source.op is CONSTANT and not (source.attrs["value"].any() and failed.size)


def _simplify_node(node: Node, sole_reader: bool) -> Node:
    if node.op.kind is Kind.VIEW:
        node = _rebuilt_view(node, node.inputs[0])
    elif node.op.kind is Kind.ELEMENTWISE:
        simpler = _IDENTITIES.replacement(node) or _before_broadcast(node)
        return simpler or _fold_constants(_scale_early(node) if sole_reader else node)
    return _fold_constants(node)


def _rebuilt_view(view: Node, source: Node) -> Node:
    """The constructors merge a view of a view."""
    if view.op is RESHAPE:
        return ir.reshape(source, view.shape)
    if view.op is PERMUTE:
        return ir.permute(source, view.attrs["axes"])
    return ir.broadcast(source, view.shape) if view.op is BROADCAST else view


def _constant_value(node: Node) -> Array | None:
    """A constant's value. A broadcast constant stays one, since writing it out would cost memory."""
    source = node.inputs[0] if node.op is BROADCAST else node
    return np.broadcast_to(source.attrs["value"], node.shape) if source.op is CONSTANT else None


def _fold_constants(node: Node) -> Node:
    """Quantized weights stay recognizable, for the kernels that read their bytes."""
    if widens_weight(node) or node.op.expand or node.op is DEQUANTIZE or (node.op is CENTERED and node.ndim > 2):
        return node
    if node.op is BROADCAST:
        return node.with_inputs([_fold_constants(node.inputs[0])]) if node.inputs[0].op is RESHAPE else node
    if node.op.kind is Kind.VIEW and (fill := uniform_value(node.inputs[0])) is not None:
        return ir.broadcast(ir.constant(np.full((1,) * node.ndim, fill, node.dtype)), node.shape)
    if is_symbolic(node.shape, node.attrs, *(source.shape for source in node.inputs)):
        return node
    values = [stored for source in node.inputs if (stored := _constant_value(source)) is not None]
    return ir.constant(compute(node, values)) if node.inputs and len(values) == len(node.inputs) else node


def _before_broadcast(node: Node) -> Node | None:
    """Work on operands that all repeat is done once, and then repeated."""
    if any(source.op is not BROADCAST for source in node.inputs):
        return None
    shape = ir.common_shape(*(source.inputs[0].shape for source in node.inputs))
    if same(shape, node.shape):
        return None
    inputs = tuple(ir.broadcast(source.inputs[0], shape) for source in node.inputs)
    return ir.broadcast(_fold_constants(Node(node.op, inputs, shape, node.dtype, node.attrs)), node.shape)


def _scale_early(node: Node) -> Node:
    """A constant factor moves ahead of reshapes and permutes, to join the kernel that makes the values."""
    if node.op.name not in ("multiply", "divide") or (factor := uniform_value(node.inputs[1])) is None:
        return node
    source = node.inputs[0]
    views = []
    while source.op in (RESHAPE, PERMUTE):
        views.append(source)
        source = source.inputs[0]
    if not views or source.op.kind not in (Kind.FUSION_ROOT, Kind.ELEMENTWISE):
        return node
    result = Node(node.op, (source, ir.full(source.shape, factor.item(), node.dtype)), source.shape, node.dtype)
    for view in reversed(views):
        result = _rebuilt_view(view, result)
    return result


def _identity(node: Node) -> Hashable:
    if node.op is not CONSTANT:
        return node.op, node.inputs, structure(tuple(node.attrs.items()))
    array = node.attrs["value"]
    return node.dtype, node.shape, array.tobytes() if array.size <= _LARGEST_COMPARED_CONSTANT else id(array)
