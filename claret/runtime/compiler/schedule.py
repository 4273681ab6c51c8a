"""Turns fused groups into an ordered list of launches, transfers and numpy ops."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from claret.cl_kernels.backend import Backend, FusedOp, Recorder
from claret.cl_kernels.codegen import body as expr
from claret.cl_kernels.codegen.body import Body, Expr, Flag, Sink, Store
from claret.cl_kernels.codegen.launch import Launch
from claret.cl_kernels.codegen.types import LOADED_AS_FLOAT
from claret.cl_kernels.codegen.view import Storage, View
from claret.geometry import FLOAT32, INT32, Combine, Shape
from claret.runtime.compiler.matvecs import find_matvecs
from claret.runtime.compiler.passes.fusion import Fusion, Group, producer_consumer_pairs
from claret.runtime.compiler.passes.layout import Layout
from claret.runtime.ir.elementwise import CAST
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.indexing import GATHER
from claret.runtime.ir.leaves import INPUT, StateName
from claret.runtime.ir.node import Kind, Node, in_order, originating
from claret.runtime.ir.views import BROADCAST, uniform_value
from claret.runtime.ir.work import flops, has_inner_loop
from claret.symbolic import hint, is_symbolic, same

_COMBINES: dict[str, Combine] = {"sum": "sum", "max": "max", "min": "min"}
_SMALL_INPUT = 2**14  # elements; a larger one shares its memory with others until it is needed
_MOST_LATE_OUTPUTS = 2**26  # elements in all; beyond that, each gives up its memory as soon as it can


@dataclass
class Schedule:
    prepare: list[Launch] = field(default_factory=list)  # prepacking: it runs only when its state has changed
    steps: list[Launch | Node] = field(default_factory=list)  # a node is a numpy op or a transfer
    commit: list[Launch] = field(default_factory=list)  # writes state, unless a check has failed
    status: View = field(default_factory=lambda: View.fresh((), INT32))  # the number of the first failed check

    @property
    def each_run(self) -> list[Launch]:
        return [*(step for step in self.steps if isinstance(step, Launch)), *self.commit]


def build_schedule(graph: Graph, layout: Layout, fusion: Fusion, backend: Backend) -> Schedule:
    schedule = Schedule()
    recorder = Recorder(backend)
    writer = _KernelWriter(graph, layout, fusion, recorder, schedule.status)

    def drain(nodes: Sequence[Node] = (), invariant: bool = False) -> None:
        for launch in _with_overwrites(_with_origins(recorder.launches, nodes)):
            for storage in launch.writes if invariant else ():
                storage.invariant = True
            if all(storage.invariant for storage in launch.writes):
                assert not is_symbolic(launch.groups, launch.sizes), f"{launch.name} is prepacked for one size"
                schedule.prepare.append(launch)
            else:
                schedule.steps.append(launch)
        recorder.launches.clear()

    pairs = producer_consumer_pairs(graph, fusion, backend.fusible_pairs)
    feeders = {second: first for first, second in pairs if backend.can_fuse(*map(writer.fused_op, (first, second)))}
    groups = _launch_order(fusion.groups, graph)
    matvecs = find_matvecs(groups, layout, backend, writer.fused_op, writer.body, may_fuse=not graph.updates)
    joined = {*feeders.values(), *(group for matvec in matvecs.values() for group in matvec.groups)}
    for group in groups:
        first = group.members[0]
        if not first.on_device or first.op.kind is Kind.TRANSFER:
            schedule.steps.append(first)
        elif matvec := matvecs.get(group):
            backend.launch_matvec(recorder, matvec.work)
            drain([node for part in matvec.groups for node in part.members + writer.inlined_ops(part)])
        elif feeder := feeders.get(group):
            backend.launch_fused(recorder, writer.fused_op(feeder), writer.fused_op(group))
            drain([node for part in (feeder, group) for node in part.members + writer.inlined_ops(part)])
        elif group not in joined:
            with originating(first.origin):
                writer.write(group)
            drain(group.members + writer.inlined_ops(group), group.invariant)
    updates = [writer.update_body(update) for update in graph.updates]
    drain()
    for update, body in zip(graph.updates, updates, strict=True):
        if body.sinks:
            backend.launch_elementwise(recorder, body, body.views()[0].shape, schedule.status)
            schedule.commit += _with_origins(recorder.launches, list(update.values()))
            recorder.launches.clear()
    return schedule


def _launch_order(groups: Sequence[Group], graph: Graph) -> list[Group]:
    """Inputs go first and outputs last, since a transfer between two launches stalls them and keeps them apart."""
    nodes = graph.nodes()
    late = set(nodes).difference(in_order([node for node in nodes if node.on_device]))
    if sum(hint(node.size) for node in late if node.op.kind is Kind.TRANSFER) > _MOST_LATE_OUTPUTS:
        late.clear()
    return sorted(groups, key=lambda x: (not x.invariant, not _is_small_input(x.members[0]), x.members[0] in late))


def _is_small_input(node: Node) -> bool:
    source = node.inputs[0] if node.op.kind is Kind.TRANSFER else node
    return source.op is INPUT and hint(source.size) <= _SMALL_INPUT


def _sums_channels(total: Node) -> bool:
    source = total.inputs[0]
    return total.op.name == "sum" and source.ndim > 2 and total.attrs["axes"] == (0, *range(2, source.ndim))


def _with_origins(launches: list[Launch], nodes: Sequence[Node]) -> list[Launch]:
    """The launches with origins, for profiles. The flops go to the first GEMM, or else to the one that reads most."""
    origins = tuple(dict.fromkeys((node.origin.node, node.origin.op) for node in nodes if node.origin))
    work = sum(map(flops, nodes))
    main = max(launches, key=lambda x: math.inf if x.shape_key is not str else len(x.arguments), default=None)
    return [replace(launch, origins=origins, flops=work if launch is main else 0) for launch in launches]


def _with_overwrites(launches: list[Launch]) -> Iterator[Launch]:
    """Only launches for the same node write the same elements, as a pad's do. Those must keep their order."""
    written = set[Storage]()
    for launch in launches:
        if launch.mergeable and (again := written.intersection(launch.writes)):
            yield replace(launch, mergeable=launch.mergeable._replace(reads=(*launch.mergeable.reads, *again)))
        else:
            yield launch
        written.update(launch.writes)


class _KernelWriter:
    def __init__(self, graph: Graph, layout: Layout, fusion: Fusion, recorder: Recorder, status: View) -> None:
        self._views = layout.views
        self._states = layout.states
        self._fusion = fusion
        self._recorder = recorder
        self._status = status
        self._codes = {check.failed: code for code, check in reversed(list(enumerate(graph.checks)))}
        self._summed = {x.reduction.inputs[0] for x in fusion.groups if x.reduction and _sums_channels(x.reduction)}
        self._updated = {
            self._states[name].storage for update in graph.updates for name in update if name in self._states
        }

    def write(self, group: Group) -> None:
        first = group.members[0]
        recorder = self._recorder
        backend = self._recorder.backend
        if first.op.kind is Kind.OPAQUE:
            results = {node.attrs.get("result", 0): self._views[node] for node in group.members}
            # A pad or a concat only copies parts that have been checked.
            codes = [self._codes[node] for node in group.members if node in self._codes and "result" in node.attrs]
            attrs = {**first.attrs, "overflow": (self._status, codes[0])} if codes else first.attrs
            backend.launch_opaque(recorder, first.op.name, results, self._operands(first), attrs)
        elif has_inner_loop(first):
            backend.launch_fused(recorder, self.fused_op(group))
        elif total := group.reduction:
            backend.launch_reduction(recorder, self.body(group), self._views[total.inputs[0]], total.attrs["axes"])
        else:
            backend.launch_elementwise(recorder, self.body(group), group.shape)

    def fused_op(self, group: Group) -> FusedOp:
        root = group.members[0]
        return FusedOp(root.op.name, self._operands(root), root.attrs, self.body(group))

    def inlined_ops(self, group: Group) -> list[Node]:
        inlined = self._fusion.inlined
        ops = {op for node in group.members for x in node.inputs if x in inlined for op in inlined[x].ops}
        return sorted(ops, key=lambda node: node.serial)

    def update_body(self, update: dict[StateName, Node]) -> Body:
        """State is written in place. That is safe only for a kernel's own position, so other reads get a copy."""
        values = {name: value for name, value in update.items() if value.on_device}
        own = {self._states[name] for name in values}
        known: dict[Node, Expr] = {}
        for value in values.values():
            inlined = self._fusion.inlined.get(value)
            for read in sorted(inlined.reads, key=lambda node: node.serial) if inlined else [value]:
                view = self._views[read]
                if view.storage in self._updated and view not in own:
                    source = view.without_repeats()
                    snapshot = View.fresh(source.shape, view.dtype, source.order)
                    copy = Body((Store(expr.load(source), snapshot),))
                    self._recorder.backend.launch_elementwise(self._recorder, copy, source.shape)
                    known[read] = expr.load(snapshot.broadcast(view.shape))
        stores = (Store(self._value(node, node.shape, known), self._states[name]) for name, node in values.items())
        return Body(tuple(stores))

    def _operands(self, node: Node) -> list[View]:
        return [self._views[source] for source in node.inputs]

    def body(self, group: Group) -> Body:
        known: dict[Node, Expr] = {}
        sinks: list[Sink] = []
        for node in group.members:
            known[node] = value = self._expression_of(node, group.shape, known)
            per_result = not same(node.shape, group.shape)
            if node in self._fusion.stored:
                view = self._views[node].broadcast(group.shape)
                sinks.append(Store(value, view, is_summed=node in self._summed, per_result=per_result))
            if node in self._codes:
                sinks.append(Flag(value, self._status, self._codes[node], per_result=per_result))
        return Body(tuple(sinks))

    def _expression_of(self, node: Node, shape: Shape, known: dict[Node, Expr]) -> Expr:
        if node.op is GATHER:
            x, indices = self._operands(node)
            return expr.take_expression(x, indices, node.attrs["axis"])
        if node.op.kind is Kind.FUSION_ROOT:
            return expr.Root(node.dtype)
        if node.op is CAST and node.dtype == FLOAT32 and node.inputs[0].dtype in LOADED_AS_FLOAT:
            source = node.inputs[0]
            if source not in known and source not in self._fusion.inlined and uniform_value(source) is None:
                return expr.Load(FLOAT32, self._views[source].broadcast(shape))  # which vectors can do
        operands = tuple(self._value(source, shape, known) for source in node.inputs)
        if node.op.kind is Kind.REDUCTION:
            return expr.Reduce(node.dtype, _COMBINES[node.op.name], operands=operands)
        return expr.Apply(node.dtype, node.op.c, operands=operands)

    def _value(self, node: Node, shape: Shape, known: dict[Node, Expr]) -> Expr:
        """The recursion is as deep as an inlined expression, which fusion keeps small."""
        if (value := uniform_value(node)) is not None:
            return expr.Scalar(node.dtype, value)  # one for each use, so that equal values do not change the source
        if node not in known:
            if node in self._fusion.inlined:
                known[node] = self._expression_of(node, shape, known)
            elif node.op is BROADCAST and node.inputs[0] in known:
                known[node] = known[node.inputs[0]]
            else:
                known[node] = expr.load(self._views[node].broadcast(shape))
        return known[node]
