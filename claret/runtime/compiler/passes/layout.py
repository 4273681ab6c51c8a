"""Gives every device node a strided view: decides the order of its axes in memory, and folds views into strides.

Convolutions and pooling write the layout that the back end prefers, and elementwise ops follow their operands, so a
network keeps one layout from end to end. A copy is inserted only where no strides can express a reshape or a download.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from claret.cl_kernels.backend import Backend
from claret.cl_kernels.codegen.view import Blocks, Storage, View
from claret.geometry import Axes
from claret.runtime.compiler.passes.narrow_weights import widens_weight
from claret.runtime.ir.attention import ATTENTION, ATTENTION_GRADIENT
from claret.runtime.ir.caches import APPEND
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.ir.elementwise import COPY
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.host import DOWNLOAD, UPLOAD
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.leaves import COMPUTED, CONSTANT, IOTA, STATE, StateKey, StateName
from claret.runtime.ir.loops import LOOP
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.quantized import DEQUANTIZE
from claret.runtime.ir.recurrence import RECURRENCE
from claret.runtime.ir.views import BROADCAST, PERMUTE, RESHAPE
from claret.runtime.ir.windows import CONV, CONV_INPUT_GRADIENT, CONV_WEIGHT_GRADIENT
from claret.runtime.plan import Panels
from claret.symbolic import is_symbolic


@dataclass
class Layout:
    views: dict[Node, View] = field(default_factory=dict)
    states: dict[StateName, View] = field(default_factory=dict)  # what the plan reads or writes on the device
    panels: dict[StateName, Panels] = field(default_factory=dict)

    def add_copy(self, source: Node, order: Axes | None, invariant: bool) -> Node:
        stored_as = self.views[source].storage.stored_as
        node = Node(COPY, (source,), source.shape, source.dtype, {}, source.origin, True, stored_as)
        self.views[node] = View.fresh(node.shape, node.dtype, order, invariant, stored_as)
        return node


def lay_out(graph: Graph, backend: Backend, resident: Mapping[StateName, Axes], layout: Layout) -> Graph:
    """Fills in `layout`. `resident` gives the order of the state that is on the device, which the plan must accept."""
    nodes = graph.nodes()
    orders = _state_orders(graph, nodes, backend, {**resident, **dict.fromkeys(layout.panels, (0, 1, 2))})
    updated = {name: value for update in graph.updates for name, value in update.items() if value.on_device}
    preferred = _preferred_orders(nodes, backend, {value: orders[name] for name, value in updated.items()})
    read = {node.attrs["name"]: node for node in nodes if node.op is STATE and node.on_device}
    for name, node in (updated | read).items():
        layout.states.setdefault(name, View.fresh(node.shape, node.dtype, orders[name], name not in graph.volatile))

    failures = {check.failed for check in graph.checks}
    kept = {graph.outputs[name] for name in graph.resident}
    new: dict[Node, Node] = {}
    flags: dict[Node, Node] = {}
    for old in nodes:
        inputs = [new[source] for source in old.inputs]
        for at, x in enumerate(inputs):
            if x.on_device and _needs_copy(old, at, layout.views[x], old in kept):
                inputs[at] = layout.add_copy(x, None, layout.views[x].invariant)
        new[old] = node = old.with_inputs(inputs)
        if node.on_device:
            layout.views[node] = _view(node, backend, layout, preferred.get(old))
            if old in failures:  # a node of its own, since a check runs every time and is never stored
                flags[old] = layout.add_copy(node, layout.views[node].order, invariant=False)
    checks = tuple(replace(check, failed=flags.get(check.failed, new[check.failed])) for check in graph.checks)
    return replace(graph.with_results(new.__getitem__), checks=checks)


def _needs_copy(node: Node, position: int, view: View, row_major: bool) -> bool:
    reads_blocks = (node.op, position) in ((MATMUL, 1), (GATHER, 0)) or node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE)
    if view.storage.blocks and not reads_blocks:
        return True
    if node.op in (DOWNLOAD, DEQUANTIZE):
        return not view.is_whole or view.storage.iota or (row_major and view.order != tuple(range(view.ndim)))
    return node.op is RESHAPE and node.on_device and view.reshape(node.shape) is None


def _view(node: Node, backend: Backend, layout: Layout, wanted: Axes | None) -> View:
    if node.op is STATE:
        return layout.states[node.attrs["name"]]
    if node.op is CONSTANT:
        return View.over(Storage.from_array(node.attrs["value"]), node.shape)
    if node.op is COMPUTED:
        return View.over(Storage(node.dtype, node.size, deferred=node.attrs["deferred"]), node.shape)
    if node.op is IOTA:
        return View.over(Storage(node.dtype, node.size, invariant=True, iota=True), node.shape)
    if node.op in (UPLOAD, LOOP):
        return View.fresh(node.shape, node.dtype)
    sources = [layout.views[source] for source in node.inputs]
    if node.op.kind is Kind.VIEW:
        return _fold_view(node, sources[0])
    if node.op is APPEND:
        return sources[0]
    if node.op is DEQUANTIZE:
        blocks = Blocks(tuple(source.storage for source in sources), **node.attrs)
        return View.over(Storage(node.dtype, node.size, blocks=blocks), node.shape)
    invariant = all(source.invariant for source in sources) and not (widens_weight(node) or is_symbolic(node.shape))
    return View.fresh(node.shape, node.dtype, _order(node, backend, sources, wanted), invariant, node.stored_as)


def _fold_view(node: Node, source: View) -> View:
    if node.op is PERMUTE:
        return source.permute(node.attrs["axes"])
    if node.op is BROADCAST:
        return source.broadcast(node.shape)
    view = source.reshape(node.shape) if node.op is RESHAPE else source.take(node.attrs["ranges"])
    assert view is not None
    return view


def _order(node: Node, backend: Backend, sources: list[View], wanted: Axes | None) -> Axes | None:
    if node.op is CONV_WEIGHT_GRADIENT:
        return backend.filter_order(node.ndim)
    if node.op in (CUSTOM, RECURRENCE):
        return None
    if node.op in (ATTENTION, ATTENTION_GRADIENT):  # heads are joined next
        return (0, 2, 1, 3)
    if "window" in node.attrs:
        return backend.image_order(node.ndim)
    if node.op is MATMUL:  # it can write any order whose innermost axis is one of the matrix's own
        last = wanted[-1] if wanted else -1
        return wanted if last == node.ndim - 1 or (last == node.ndim - 2 and _can_swap(node)) else None
    row_major = tuple(range(node.ndim))
    orders = [source.order for source in sources if source.ndim == node.ndim and not source.repeats]
    return next((order for order in orders if order != row_major), row_major) if orders else wanted


def _can_swap(matmul: Node) -> bool:
    """Whether there are two operands, of one rank, so that they can trade places."""
    a, b, *thin = matmul.inputs
    return a.ndim == b.ndim and not thin and matmul.attrs.keys().isdisjoint(("panels_for", "integer_dot"))


def _preferred_orders(nodes: list[Node], backend: Backend, start: dict[Node, Axes]) -> dict[Node, Axes]:
    """The order that each node's earliest reader would like it in."""
    preferred = dict(start)
    for node in reversed(nodes):
        wanted = preferred.get(node)
        if node.op in (CONV, CONV_INPUT_GRADIENT):
            preferred[node.inputs[1]] = backend.filter_order(node.ndim)
        elif node.op is MATMUL and node.inputs[1].ndim == 2:
            preferred[node.inputs[1]] = (0, 1)
        elif node.op in (RESHAPE, GATHER):
            preferred[node.inputs[0]] = tuple(range(node.inputs[0].ndim))
        elif wanted and node.op is PERMUTE:
            preferred[node.inputs[0]] = tuple(node.attrs["axes"][axis] for axis in wanted)
        elif wanted and node.op.kind is Kind.ELEMENTWISE:
            preferred.update(dict.fromkeys(node.inputs, wanted))
    return preferred


def _state_orders(
    graph: Graph, nodes: list[Node], backend: Backend, resident: Mapping[StateName, Axes]
) -> dict[StateName, Axes]:
    """A weight is stored in the layout that its kernel reads. State that is updated with it uses the same layout."""
    preferred = _preferred_orders(nodes, backend, {})
    leaves = {node.attrs["name"]: node for node in nodes if node.op is STATE}
    chosen = {name: preferred[node] for name, node in leaves.items() if node in preferred} | dict(resident)
    for update in graph.updates:
        known = (owner for name in update for owner in (name, name.weight if isinstance(name, StateKey) else name))
        rank = next(iter(update.values())).ndim
        shared = next((chosen[name] for name in known if len(chosen.get(name, ())) == rank > 0), None)
        for name, value in update.items():
            chosen.setdefault(name, shared or tuple(range(value.ndim)))
    return {name: tuple(range(node.ndim)) for name, node in leaves.items()} | chosen
