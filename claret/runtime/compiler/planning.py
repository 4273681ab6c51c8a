"""The compiler's last step: numbers a schedule's storages and the host's nodes, which makes a Plan."""

import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from claret.cl_kernels.backend import Batcher
from claret.cl_kernels.codegen.launch import Launch, ShapeKey
from claret.cl_kernels.codegen.view import Storage, View
from claret.runtime.compiler.memory import assign_slots
from claret.runtime.compiler.passes.layout import Layout
from claret.runtime.compiler.schedule import Schedule
from claret.runtime.ir.caches import APPEND
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.ir.graph import Graph
from claret.runtime.ir.host import DOWNLOAD, UPLOAD
from claret.runtime.ir.leaves import CONSTANT, INPUT, STATE, StateName
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.views import BROADCAST, RESHAPE
from claret.runtime.ir.work import flops
from claret.runtime.model.payloads import content_key
from claret.runtime.plan import (
    BufferUse,
    Call,
    Compute,
    Constant,
    Download,
    Launches,
    Packed,
    Plan,
    Prepacked,
    State,
    Step,
    Table,
    Temporary,
    Upload,
    Words,
)
from claret.symbolic import Deferred, hint, is_symbolic, structure

_LARGEST_INVARIANT = 2**14  # elements; the host computes a larger tensor in each run, rather than holding it
_LARGEST_PACKED = 2**17  # bytes; the host would copy a larger input once more for nothing

_Stretch = list[Launch] | Node  # launches that are enqueued together, or a numpy op or a transfer


def plan_for_host(graph: Graph) -> Plan:
    host = _HostValues(graph, nodes := graph.nodes())
    return host.plan([host.compute(node) for node in nodes if node in host.numbers])


def plan_for_device(
    graph: Graph, layout: Layout, schedule: Schedule, batcher: Batcher, digest_of: Callable[[Launch], str]
) -> tuple[Plan, list[Launch]]:
    """With the launches whose kernels it needs."""
    batcher.consider(schedule.each_run, (view.storage for view in layout.states.values()))
    stretches = [batcher.merge(x) if isinstance(x, list) and not x[0].repeat else x for x in _stretches(schedule.steps)]
    packs_uploads = batcher.packs_uploads and not schedule.commit
    packed = _first_uploads(stretches, layout) if packs_uploads else set()
    slots = _assign_slots(stretches, schedule, layout, packed)
    results = {node: storage for node, storage in _last_downloads(schedule, layout).items() if storage in slots}
    shared = {storage: slot for storage, slot in slots.items() if storage not in results.values()}
    joined = [list(batcher.join(x, shared)) if isinstance(x, list) else x for x in stretches]
    commit = list(batcher.join_independent(schedule.commit))
    launches = [*schedule.prepare, *(launch for x in joined if isinstance(x, list) for launch in x), *commit]
    buffers = _Buffers(layout, schedule, slots, packed, batcher.counters, launches, digest_of)
    host = _HostValues(graph, [step for step in schedule.steps if isinstance(step, Node)])

    steps = list[Step]()
    for before, step in zip(stretches, joined, strict=True):
        if isinstance(step, list):
            repeat = before[0].repeat if isinstance(before, list) else None
            steps.append(Launches(tuple(map(buffers.call, step)), repeat.count if repeat else 1))
        elif step.op is UPLOAD:
            steps.append(Upload(host.numbers[step.inputs[0]], buffers.number(_device_side(step, layout).storage)))
        elif step.op is DOWNLOAD:
            view = _device_side(step, layout)
            stays = step in host.staying
            source = buffers.number(view.storage), view.dtype, view.shape, view.order
            steps.append(Download(host.numbers[step], *source, stays, step in results and not stays))
        elif step in host.numbers:
            steps.append(host.compute(step))
    plan = host.plan(steps)._replace(
        slots=_slot_sizes(slots),
        prepare=tuple(map(buffers.call, schedule.prepare)),
        commit=tuple(map(buffers.call, commit)),
        committed=tuple(name for update in graph.updates for name, x in update.items() if x.on_device),
        checks_on_device=any(check.failed.on_device for check in graph.checks),
        flops=sum(launch.flops * (launch.repeat.count if launch.repeat else 1) for launch in schedule.each_run),
        packs_uploads=packs_uploads,
    )
    return plan._replace(buffers=tuple(buffers.uses)), launches


class _HostValues:
    """Numbers the nodes that the host computes or downloads."""

    def __init__(self, graph: Graph, steps: Sequence[Node]) -> None:
        self._graph = graph
        self._operands = {node: _operands(node) for node in steps}
        read = {source for operands in self._operands.values() for source in operands}
        needed = read.union(graph.results())
        own = [node for node in steps if not node.on_device and (node.op is not BROADCAST or node in needed)]
        self.numbers = {node: at for at, node in enumerate(own)}
        self.staying = {graph.outputs[name] for name in graph.resident} - read
        self.staying -= {node for name, node in graph.outputs.items() if name not in graph.resident}
        self._invariant = set[Node]()

    def compute(self, node: Node) -> Compute:
        operands = self._operands[node]
        if is_invariant := self._invariant.issuperset(operands) and self._may_be_held(node):
            self._invariant.add(node)
        inputs = tuple(self.numbers[source] for source in operands)
        origins = ((node.origin.node, node.origin.op),) if node.origin else ()
        return Compute(self.numbers[node], node.op, inputs, node.attrs, node.dtype, is_invariant, origins, flops(node))

    def plan(self, steps: Sequence[Step]) -> Plan:
        graph, numbers = self._graph, self.numbers
        return Plan(
            tuple(steps),
            len(numbers),
            outputs={name: numbers[node] for name, node in graph.outputs.items()},
            checks={code: numbers[x.failed] for code, x in enumerate(graph.checks) if not x.failed.on_device},
            updates={name: numbers[x] for update in graph.updates for name, x in update.items() if not x.on_device},
        )

    def _may_be_held(self, node: Node) -> bool:
        if node.op in (INPUT, APPEND, CUSTOM) or node.op.kind is Kind.HOST:
            return False
        if node.op is STATE and node.attrs["name"] in self._graph.volatile:
            return False
        takes_no_memory = node.op is CONSTANT or (node.op.kind is Kind.VIEW and node.op is not RESHAPE)
        return takes_no_memory or (not is_symbolic(node.shape) and node.size <= _LARGEST_INVARIANT)


def _operands(node: Node) -> list[Node]:
    """What the host reads for a step. numpy broadcasts an operand by itself, in less time than it takes to ask."""
    operands = [source for source in node.inputs if not source.on_device]
    computes = node.op.kind is Kind.ELEMENTWISE and node.op.cost  # the others hand on an operand as it is
    if computes and any(source.op is not BROADCAST for source in operands):
        return [source.inputs[0] if source.op is BROADCAST else source for source in operands]
    return operands


class _Buffers:
    """Numbers storages as they are met. Equal tables, as in the layers of a transformer, get one number."""

    def __init__(
        self,
        layout: Layout,
        schedule: Schedule,
        slots: Mapping[Storage, int],
        packed: Container[Storage],
        counters: Storage | None,
        launches: Sequence[Launch],
        digest_of: Callable[[Launch], str],
    ) -> None:
        self.uses: list[BufferUse] = [Words("status", 4)]
        self._numbers: dict[Storage | Deferred, int] = {schedule.status.storage: 0}
        self._slots = slots
        self._packed = packed
        self._counters = counters
        self._digest_of = digest_of
        self._sources: dict[Storage, dict[StateName, None]] = {}
        written = {storage for launch in launches for storage in launch.writes}
        for name, view in layout.states.items():
            self._numbers[view.storage] = len(self.uses)
            layout_there = view.shape, view.order, layout.panels.get(name)
            self.uses.append(State(name, view.storage.nbytes, *layout_there, view.storage in written))
            self._sources[view.storage] = {name: None}
        for launch in schedule.prepare:
            names = dict.fromkeys(name for storage in launch.storages for name in self._sources.get(storage, ()))
            self._sources |= dict.fromkeys(launch.writes, names)

    def number(self, storage: Storage) -> int:
        if (key := storage.deferred or storage) not in self._numbers:
            self._numbers[key] = len(self.uses)
            self.uses.append(self._use_of(storage))
        return self._numbers[key]

    def call(self, launch: Launch) -> Call:
        arguments = tuple(self.number(x) if isinstance(x, Storage) else x for x in launch.arguments)
        writes = tuple(self._numbers[storage] for storage in launch.writes if storage in self._numbers)
        return _describe(launch)._replace(digest=self._digest_of(launch), arguments=arguments, writes=writes)

    def _use_of(self, storage: Storage) -> BufferUse:
        if storage is self._counters:
            return Words("counters", storage.nbytes)
        if storage in self._packed:
            return Packed(storage.nbytes)
        if storage.deferred:
            return Table(storage.nbytes, storage.deferred)
        if storage.value is not None:
            return Constant(storage.nbytes, storage.value, content_key(storage.value))
        if storage.invariant:
            return Prepacked(storage.nbytes, tuple(self._sources.get(storage, ())))
        return Temporary(self._slots[storage])


def _describe(launch: Launch) -> Call:
    """A call with no kernel and no arguments."""
    gemm = (launch.shape_key.kind, launch.shape_key.sizes) if isinstance(launch.shape_key, ShapeKey) else None
    buffer_bytes = () if launch.steps else tuple(storage.nbytes for storage in launch.storages)
    profile = launch.origins, launch.flops, buffer_bytes, gemm, tuple(map(_describe, launch.steps))
    return Call(launch.name, "", (), (), launch.groups, launch.group_size, launch.standalone, *profile)


def _stretches(steps: Sequence[Launch | Node]) -> Iterator[_Stretch]:
    for _, (*run,) in itertools.groupby(steps, lambda step: step.repeat if isinstance(step, Launch) else step):
        yield run[0] if isinstance(run[0], Node) else [step for step in run if isinstance(step, Launch)]


def _first_uploads(stretches: Sequence[_Stretch], layout: Layout) -> set[Storage]:
    """The small ones that come before the device does anything else."""
    first = itertools.takewhile(lambda step: isinstance(step, Node) and step.op is not DOWNLOAD, stretches)
    uploads = (layout.views[step].storage for step in first if isinstance(step, Node) and step.op is UPLOAD)
    return {storage for storage in uploads if hint(storage.nbytes) <= _LARGEST_PACKED}


def _assign_slots(
    stretches: Sequence[_Stretch], schedule: Schedule, layout: Layout, packed: set[Storage]
) -> dict[Storage, int]:
    """The slots of the temporaries, numbered from the largest."""
    uses = list[Sequence[Storage]]()
    for step in (*stretches, schedule.commit):
        if isinstance(step, Node):
            uses.append([_device_side(step, layout).storage] if step.op.kind is Kind.TRANSFER else [])
        elif step and step[0].repeat:  # the next trip needs them all again
            uses.append([storage for launch in step for storage in launch.storages])
        else:
            uses += (launch.storages for launch in step)
    kept = {schedule.status.storage, *packed, *(view.storage for view in layout.states.values())}
    slots, sizes = assign_slots([[x for x in use if not (x in kept or x.invariant or x.deferred)] for use in uses])
    ranks = {slot: rank for rank, slot in enumerate(sorted(range(len(sizes)), key=lambda slot: -sizes[slot]))}
    return {storage: ranks[slot] for storage, slot in slots.items()}


def _slot_sizes(slots: Mapping[Storage, int]) -> tuple[tuple[int, ...], ...]:
    """A tensor keeps its slot at every size, since its lifetime is the same."""
    sizes: list[dict[object, int]] = [{} for _ in set(slots.values())]
    for storage, slot in slots.items():
        sizes[slot][structure(storage.nbytes)] = storage.nbytes
    return tuple(tuple(distinct.values()) for distinct in sizes)


def _last_downloads(schedule: Schedule, layout: Layout) -> dict[Node, Storage]:
    """The downloads after the last launch with a storage to themselves. Earlier ones are dropped once read."""
    downloads = {x: _device_side(x, layout).storage for x in schedule.steps if isinstance(x, Node) and x.op is DOWNLOAD}
    copies = Counter(downloads.values())
    last = set(itertools.takewhile(lambda step: isinstance(step, Node), reversed(schedule.steps)))
    return {node: storage for node, storage in downloads.items() if node in last and copies[storage] == 1}


def _device_side(transfer: Node, layout: Layout) -> View:
    return layout.views[transfer if transfer.on_device else transfer.inputs[0]]
