"""Gives a schedule's storages their buffers, and its launches their kernels and arguments."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from claret.cl_kernels.codegen.launch import Launch
from claret.cl_kernels.codegen.view import Storage, View
from claret.runtime.ir.node import Kind, Node
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.runtime import Launches, Runtime
from claret.runtime.passes.layout import Layout
from claret.runtime.plan.memory import assign_slots
from claret.runtime.plan.schedule import Schedule
from claret.runtime.plan.shared import SharedBuffers
from claret.runtime.plan.state import StateStore


@dataclass(frozen=True)
class Transfer:
    node: Node
    buffer: Buffer
    view: View


Step = Launches | Transfer | Node


@dataclass(frozen=True)
class Binding:
    prepare: list[tuple[Launches, frozenset[str]]]  # each with the state that its result depends on
    steps: list[Step]
    commit: Launches
    status: Buffer


def bind(
    schedule: Schedule, layout: Layout, runtime: Runtime, store: StateStore, shared: SharedBuffers, held: list[Buffer]
) -> Binding:
    """Every shared buffer that the plan takes is added to `held`, also when this fails midway."""
    launches = [*schedule.prepare, *(step for step in schedule.steps if isinstance(step, Launch)), *schedule.commit]
    runtime.programs.build(runtime.target, launches)

    def touched(step: Launch | Node) -> tuple[Storage, ...]:
        if isinstance(step, Launch):
            return step.storages
        return (_device_side(step, layout).storage,) if step.op.kind is Kind.TRANSFER else ()

    buffers = {view.storage: store.on_device(name, view) for name, view in layout.states.items()}
    buffers[schedule.status.storage] = status = shared.keyed("status", schedule.status.storage.nbytes, held)
    uses = [touched(step) for step in (*schedule.steps, *schedule.commit)]
    used = dict.fromkeys(itertools.chain(*uses, *map(touched, schedule.prepare)))
    keys, sources = _content_keys(schedule.prepare, layout, used)
    for storage in used:
        if storage.steady and storage not in buffers:
            buffers[storage] = shared.keyed(keys[storage], storage.nbytes, held, storage.value)
    slots, sizes = assign_slots([[storage for storage in use if storage not in buffers] for use in uses])
    workspace = shared.workspace(sizes, held)
    buffers.update({storage: workspace[slot] for storage, slot in slots.items()})

    def bound(*launches: Launch) -> Launches:
        arguments = [[buffers[x] if isinstance(x, Storage) else x for x in launch.arguments] for launch in launches]
        return runtime.bind(launches, arguments)

    def steps() -> Iterator[Step]:
        for is_launch, run in itertools.groupby(schedule.steps, lambda step: isinstance(step, Launch)):
            if is_launch:
                yield bound(*(step for step in run if isinstance(step, Launch)))
            for node in (step for step in run if isinstance(step, Node)):
                view = _device_side(node, layout) if node.op.kind is Kind.TRANSFER else None
                yield node if view is None else Transfer(node, buffers[view.storage], view)

    prepare = [(bound(launch), sources[launch.writes[0]]) for launch in schedule.prepare]
    return Binding(prepare, list(steps()), bound(*schedule.commit), status)


def _device_side(transfer: Node, layout: Layout) -> View:
    return layout.views[transfer if transfer.on_device else transfer.inputs[0]]


def _content_keys(
    prepare: list[Launch], layout: Layout, used: dict[Storage, None]
) -> tuple[dict[Storage, bytes], dict[Storage, frozenset[str]]]:
    """For each steady storage: a digest of how its contents are made, and the names of the state they come from."""
    keys = {view.storage: _digest(b"state", name.encode()) for name, view in layout.states.items()}
    sources = {view.storage: frozenset([name]) for name, view in layout.states.items()}
    for storage in used:
        if storage not in keys:
            keys[storage] = _digest(b"%d" % storage.nbytes, b"" if storage.value is None else storage.value.tobytes())
    for launch in prepare:
        arguments = (keys[x] if isinstance(x, Storage) else x.tobytes() for x in launch.arguments)
        recipe = _digest(launch.source.encode(), *arguments)
        names = frozenset[str]().union(*(sources.get(storage, ()) for storage in launch.storages))
        for number, storage in enumerate(launch.writes):
            keys[storage], sources[storage] = _digest(recipe, b"%d" % number), names
    return keys, sources


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"/".join(parts), digest_size=16).digest()
