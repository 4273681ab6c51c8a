"""Groups nodes into kernels.

First it picks the nodes to materialize: those whose values may have to reach memory. Every other elementwise node is
inlined into each kernel that needs it. Then each materialized node joins the last kernel that it depends on, if that
kernel's loops suit it. No later kernel is among its inputs, so no cycle can form, and the pass takes linear time.
"""

from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass, field

from claret.cl_kernels.backend import Backend
from claret.cl_kernels.codegen.types import VECTOR_TYPES
from claret.geometry import Axes, Shape
from claret.runtime.compiler.passes.embedding_gradients import reads_used_rows
from claret.runtime.compiler.passes.layout import Layout
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.node import Kind, Node, call_of
from claret.runtime.ir.views import BROADCAST, uniform_value
from claret.symbolic import same

# A value with several readers is computed again by each, up to this cost and number of full-size operands.
_RECOMPUTE_COST, _RECOMPUTE_READS = 64, 2
_MOST_READS, _MOST_OPS = 12, 64  # in one materialized node's expression
_MOST_OPERANDS = 40  # in one kernel; OpenCL promises room for 128 pointers


@dataclass(frozen=True)
class Expression:
    """What it takes to compute a node from memory."""

    ops: frozenset[Node]
    reads: frozenset[Node]

    @property
    def vectorizes(self) -> bool:
        return all(node.dtype in VECTOR_TYPES for node in self.ops | self.reads)


@dataclass(eq=False)
class Group:
    """One kernel's worth of materialized nodes, or a single node that is no kernel: a numpy op or a transfer."""

    position: int
    members: list[Node]
    shape: Shape  # of the loops
    invariant: bool
    open: bool  # whether other nodes may join
    reads: set[Node] = field(default_factory=set)
    reduction: Node | None = None  # the first, which fixes the axes and the loop order


@dataclass(frozen=True)
class Fusion:
    groups: list[Group] = field(default_factory=list)
    stored: set[Node] = field(default_factory=set)  # the materialized nodes that something outside their kernel reads
    inlined: dict[Node, Expression] = field(default_factory=dict)


def base(node: Node) -> Node:
    """The node whose memory a chain of views looks at."""
    while node.op.kind is Kind.VIEW and node.on_device:
        node = node.inputs[0]
    return node


def fuse(graph: Graph, backend: Backend, layout: Layout, fusion: Fusion) -> Graph:
    """Fills in `fusion`."""
    nodes = graph.nodes()
    inlined, materialized = _choose_materialized(graph, nodes, layout)
    grouper = _Grouper(backend, layout, fusion.groups)
    for node in nodes:
        if node in materialized:
            grouper.add_fusible(node, materialized[node])
        elif not node.on_device or (node not in inlined and node.op.kind not in (Kind.LEAF, Kind.VIEW)):
            grouper.add_alone(node)

    stored = {base(read) for group in grouper.groups for read in group.reads if grouper.owner(read) is not group}
    for value in (value for update in graph.updates for value in update.values()):
        stored.update(map(base, inlined[value].reads if value in inlined else [value]))
    fusion.stored.update(stored)
    fusion.inlined.update(inlined)
    return graph


def producer_consumer_pairs(graph: Graph, fusion: Fusion, ops: Set[tuple[str, str]]) -> Iterator[tuple[Group, Group]]:
    """Kernels for such ops, where the first one's only result is the second's first operand and has no other use."""
    users = readers(graph.nodes())
    flags = {check.failed for check in graph.checks}
    updated = {base(value) for update in graph.updates for value in update.values()}
    names = {name for pair in ops for name in pair}
    makers = dict[Node, Group]()
    for group in fusion.groups:
        root = group.members[0]
        if root.op.name not in names or not root.on_device or group.invariant:
            continue
        first = makers.get(x := root.inputs[0])
        if (
            first
            and (first.members[0].op.name, root.op.name) in ops
            and users[x] == [root]
            and x not in root.inputs[1:]
        ):
            yield first, group
        results = [node for node in group.members if node in fusion.stored or node in flags]
        if len(results) == 1 and results[0] not in updated:
            makers[results[0]] = group


def _choose_materialized(
    graph: Graph, nodes: list[Node], layout: Layout
) -> tuple[dict[Node, Expression], dict[Node, Expression]]:
    """The inlined nodes, and the materialized elementwise nodes and reductions."""
    users = readers(nodes)
    flags = {check.failed for check in graph.checks}
    updates = {value: number for number, update in enumerate(graph.updates) for value in update.values()}
    private = _private_to_updates(nodes, users, updates, flags)
    inlined: dict[Node, Expression] = {}
    materialized: dict[Node, Expression] = {}
    sole_consumers: set[Node] = set()  # of a fusion root: storing one instead of the root is free
    for node in nodes:
        if node.on_device and reads_used_rows(node) and node not in updates and all(x in private for x in users[node]):
            inlined[node] = Expression(frozenset([node]), frozenset(node.inputs))
        elif node.op.kind is Kind.FUSION_ROOT:
            sole_consumers.add(node)
        if not node.on_device or node.op.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION):
            continue
        expression = _expression(node, inlined)
        is_sole = any(source in sole_consumers and len(users[source]) == 1 for source in node.inputs)
        # SiLU and GELU read that result twice, but leave it with no other use.
        is_sole = is_sole or any(
            read in sole_consumers and _ends_in(node, read, expression, users) for read in expression.reads
        )
        shared = len(users[node]) + (node in updates) > 1 and node not in private
        if (
            node.op.kind is Kind.REDUCTION
            or node in flags
            or any(user.op.kind not in (Kind.ELEMENTWISE, Kind.REDUCTION) for user in users[node])
            or len(expression.reads) > _MOST_READS
            or len(expression.ops) > _MOST_OPS
            or (shared and (is_sole or not _is_cheap(expression, layout)))
        ):
            materialized[node] = expression
        else:
            inlined[node] = expression
        if is_sole:
            sole_consumers.add(node)
    return inlined, materialized


def _ends_in(node: Node, read: Node, expression: Expression, users: dict[Node, list[Node]]) -> bool:
    """Whether the node's expression holds every use of `read`, and of what it computes on the way."""
    inside = (x for x in (read, *expression.ops) if x is not node and x.op.kind is not Kind.VIEW and x.inputs)
    return all(expression.ops.issuperset(users[x]) for x in inside)


def _private_to_updates(
    nodes: list[Node], users: dict[Node, list[Node]], updates: dict[Node, int], flags: set[Node]
) -> dict[Node, int]:
    """The elementwise nodes that serve only one update, whose kernel computes each of them once."""
    private: dict[Node, int] = {}
    for node in reversed(nodes):
        served = {private.get(user) for user in users[node]} | ({updates[node]} if node in updates else set())
        if node.op.kind is Kind.ELEMENTWISE and node not in flags and len(served) == 1:
            number = served.pop()
            if number is not None:
                private[node] = number
    return private


def _expression(node: Node, inlined: dict[Node, Expression]) -> Expression:
    ops = {node}
    reads = set[Node]()
    for source in node.inputs:
        if source in inlined:
            ops |= inlined[source].ops
            reads |= inlined[source].reads
        elif uniform_value(source) is None:
            reads.add(source)
        else:
            ops.add(source)
    return Expression(frozenset(ops), frozenset(reads))


def _is_cheap(expression: Expression, layout: Layout) -> bool:
    views = [layout.views[read] for read in expression.reads]
    streams = sum(not view.repeats and not view.storage.iota for view in views)
    cost = sum(node.op.cost for node in expression.ops if node.op.kind is Kind.ELEMENTWISE)
    return streams <= _RECOMPUTE_READS and cost <= _RECOMPUTE_COST


class _Grouper:
    def __init__(self, backend: Backend, layout: Layout, groups: list[Group]) -> None:
        self.groups = groups
        self._backend = backend
        self._layout = layout
        self._first_open = 0
        self._owners: dict[Node, Group] = {}
        self._calls: dict[Hashable, Group] = {}  # of the ops that have several results
        self._reducers: dict[tuple[Node, Axes], Group] = {}  # the last kernel to reduce over these axes of a read

    def owner(self, read: Node) -> Group | None:
        return self._owners.get(base(read))

    def add_alone(self, node: Node) -> None:
        if "requested" in node.attrs:
            self._first_open = len(self.groups)
        if node.on_device and "result" in node.attrs:
            call = call_of(node)
            if call not in self._calls:
                self._calls[call] = self._new_group(node, node.shape, joinable=False)
            self._enter(self._calls[call], node, frozenset(node.inputs))
            return
        joinable = node.on_device and node.op.kind is Kind.FUSION_ROOT and node.dtype in VECTOR_TYPES
        self._enter(self._new_group(node, node.shape, joinable), node, frozenset(node.inputs))

    def add_fusible(self, node: Node, expression: Expression) -> None:
        reduces = node.op.kind is Kind.REDUCTION
        group = self._host_for(node, expression) if expression.vectorizes else None
        group = group or self._new_group(node, node.inputs[0].shape if reduces else node.shape, expression.vectorizes)
        self._enter(group, node, expression.reads)
        if reduces:
            group.reduction = group.reduction or node
            self._reducers.update({(read, node.attrs["axes"]): group for read in expression.reads})

    def _new_group(self, node: Node, shape: Shape, joinable: bool) -> Group:
        self.groups.append(Group(len(self.groups), [], shape, self._is_invariant(node), joinable))
        return self.groups[-1]

    def _enter(self, group: Group, node: Node, reads: frozenset[Node]) -> None:
        group.members.append(node)
        group.reads |= reads
        self._owners[node] = group

    def _is_invariant(self, node: Node) -> bool:
        return node.on_device and self._layout.views[node].storage.invariant

    def _host_for(self, node: Node, expression: Expression) -> Group | None:
        """The last kernel that the node depends on, or a later one that makes the same pass over the same data."""
        invariant = self._is_invariant(node)  # invariant kernels all run before the others
        producers = [group for read in expression.reads if (group := self.owner(read)) and group.invariant == invariant]
        last = max(producers, key=lambda group: group.position, default=None)
        candidates = [last] if last else []
        if node.op.kind is Kind.REDUCTION:
            siblings = {self._reducers.get((read, node.attrs["axes"])) for read in expression.reads}
            later = (group for group in siblings if group and (not last or group.position > last.position))
            candidates = sorted(later, key=lambda group: -group.position) + candidates
        return next(
            (group for group in candidates if group.invariant == invariant and self._fits(group, node, expression)),
            None,
        )

    def _fits(self, group: Group, node: Node, expression: Expression) -> bool:
        if not group.open or group.position < self._first_open:
            return False
        if node.recomputed and not group.members[0].recomputed:  # it must not be made early, and kept
            return False
        if len(group.reads | expression.reads) + len(group.members) >= _MOST_OPERANDS:
            return False
        first = group.reduction
        if node.op.kind is Kind.REDUCTION:
            same_pass = first.attrs == node.attrs if first else group.members[0].op.kind is Kind.ELEMENTWISE
            if not same_pass or not same(node.inputs[0].shape, group.shape):
                return False
        elif not same(node.shape, group.shape) and not (first and same(node.shape, first.shape)):
            return False
        # A kernel can use its own results only at the position in hand, or a row's totals along that row.
        for read in expression.reads:
            if self.owner(read) is group and read.op.kind is Kind.VIEW:
                spreads_total = read.op is BROADCAST and read.inputs[0] is base(read) and same(read.shape, group.shape)
                if not (first and spreads_total and same(read.inputs[0].shape, first.shape)):
                    return False
                if not self._backend.allows_another_pass(self._layout.views[first.inputs[0]], first.attrs["axes"]):
                    return False
        return True
