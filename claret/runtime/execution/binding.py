"""Gives a schedule's storages their buffers, and its launches their kernels and arguments."""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from claret.cl_kernels.backend import Batcher
from claret.cl_kernels.codegen.launch import Launch
from claret.cl_kernels.codegen.view import Storage, View
from claret.geometry import Array
from claret.runtime.compiler.passes.layout import Layout
from claret.runtime.compiler.schedule import Schedule
from claret.runtime.execution.shared import SharedBuffers
from claret.runtime.execution.sized_buffers import SizeTables, Temporaries
from claret.runtime.execution.state import StateStore
from claret.runtime.ir.host import DOWNLOAD
from claret.runtime.ir.leaves import StateName
from claret.runtime.ir.node import Kind, Node
from claret.runtime.model.payloads import content_key
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.runtime import Launches, Runtime
from claret.symbolic import ShapeEnv, hint

_LARGE_OUTPUT = 2**20  # bytes; a smaller one is copied in less time than it takes to make a buffer


@dataclass(frozen=True)
class Transfer:
    node: Node
    view: View


Step = Launches | Transfer | Node


class Binding:
    def __init__(
        self,
        schedule: Schedule,
        layout: Layout,
        runtime: Runtime,
        store: StateStore,
        shared: SharedBuffers,
        batcher: Batcher,
        env: ShapeEnv | None,
    ) -> None:
        self._panels = layout.panels
        self._env = env
        self._sized_for = tuple[int, ...]()
        self._states = layout.states
        self._runtime = runtime
        self._store = store
        self._shared = shared
        states = {view.storage for view in layout.states.values()}
        kept = {*states, schedule.status.storage}
        uses = (_storages_of(step, layout) for step in (*schedule.steps, *schedule.commit))
        self._temporaries = Temporaries(
            [[x for x in use if not (x in kept or x.invariant or x.deferred)] for use in uses], shared
        )
        slots = self._temporaries.slots
        self._results = {x: node for x, node in _last_downloads(schedule, layout).items() if x in slots}
        steps = list(
            _join_launches(schedule.steps, batcher, {x: at for x, at in slots.items() if x not in self._results})
        )
        commit = list(batcher.join_independent(schedule.commit))
        self.launches = [*schedule.prepare, *(x for x in steps if isinstance(x, Launch)), *commit]
        runtime.programs.build(runtime.backend, self.launches)
        self.buffers: dict[Storage, Buffer] = {}
        self._held: dict[Storage | None, list[Buffer]] = defaultdict(list)
        self._keys: dict[Storage, str] = {}
        self._readers: dict[Storage, list[tuple[Any, int]]] = defaultdict(list)  # kernels, and positions in them
        self._prepacking = schedule.prepare
        self._prepared_at = -1
        self._watched: list[Storage] = []  # the prepacked tensors that may be out of date

        transferred = (_storages_of(step, layout) for step in steps if isinstance(step, Node))
        used = dict.fromkeys(itertools.chain(*transferred, *(launch.storages for launch in self.launches)))
        self._written = {storage for launch in self.launches for storage in launch.writes} & states
        self._invariant = {x: _initial_key(x) for x in used if x.invariant and x not in states}
        self._sources = self._find_sources()
        self._tables = SizeTables([x for x in used if x.deferred], runtime)
        self._lent: dict[Storage, Buffer] = {}  # they outlast a run that is interrupted, whose kernels go on
        self._flops = sum(launch.flops for launch in schedule.each_run)
        try:
            self._place_kept()
            own = f"status of {id(shared)}"
            with shared.filling():
                self.status = self.buffers[schedule.status.storage] = shared.keyed_buffer(own, 4, self._held[None])
                if (counters := batcher.counters) and counters in used:
                    own = f"counters of {id(shared)}"
                    clear = functools.partial(self._fill, counters)
                    self.buffers[counters] = shared.keyed_buffer(own, counters.nbytes, self._held[None], clear)
            self._pointed_at = self._temporaries.current_buffers()
            self.buffers |= self._pointed_at | self._tables.current_buffers()
            self._prepare = [self._bind(launch) for launch in schedule.prepare]
            self.steps = list(self._bound_steps(steps, layout))
            self.commit = self._bind(*commit)
        except BaseException:
            self.release()
            raise

    def bring_up_to_date(self, after_failure: bool = False) -> None:
        """Follow new sizes and state that has moved, and redo the prepacking whose state has changed."""
        if self._env and (after_failure or self._env.sizes != self._sized_for):  # an upload may be what failed
            self._resize(self._env.sizes)
        clock = self._store.clock
        if self._placed_at != clock.moves:
            self._place_kept()
        elif self._prepared_at == clock.changes:
            return
        versions = {self.buffers[x]: self._store.version(self._sources[x]) for x in self._watched}
        if any(buffer.stamp != version for buffer, version in versions.items()):
            with self._shared.filling():
                stale = {buffer for buffer, version in versions.items() if buffer.stamp != version}
                for launch, bound in zip(self._prepacking, self._prepare, strict=True):
                    if any(self.buffers[storage] in stale for storage in launch.writes):
                        self._runtime.enqueue(bound)
                self._runtime.finish()
                for buffer in stale:
                    buffer.stamp = versions[buffer]
        self._prepared_at = clock.changes
        self._watched = [x for x in self._watched if self._store.may_change(self._sources[x])]

    @contextlib.contextmanager
    def writing_to_arrays(self, staying: Collection[Node]) -> Iterator[dict[Node, Array]]:
        """On a CPU, the arrays that this run's kernels write its large downloads into, which spares a copy."""
        allocator = self._runtime.allocator
        arrays = dict[Node, Array]()
        own = dict[Storage, Buffer]()
        try:
            for storage, node in self._results.items() if self._runtime.timeline is None else ():
                nbytes = hint(storage.nbytes)
                if nbytes >= _LARGE_OUTPUT and node not in staying and allocator.shares_memory(nbytes):
                    arrays[node], self._lent[storage] = allocator.host_buffer(node.dtype, hint(storage.size))
                    own[storage] = self.buffers[storage]
                    self._point(storage, self._lent[storage])
            yield arrays
            self._lent.clear()
        finally:
            for storage, buffer in own.items():
                self._point(storage, buffer)

    def release(self) -> None:
        for held in self._held.values():
            self._shared.release(held)
        self._temporaries.release()
        self._tables.release()

    @property
    def flops(self) -> int:
        return hint(self._flops)

    def _resize(self, sizes: tuple[int, ...]) -> None:
        self._sized_for = ()
        temporaries = self._temporaries.current_buffers()
        moved = self._tables.current_buffers() | ({} if temporaries is self._pointed_at else temporaries)
        for storage, buffer in moved.items():
            if self.buffers[storage] is not buffer:
                self._point(storage, buffer)
        self._pointed_at = temporaries
        self._tables.upload()
        for launches in (*self.steps, self.commit):
            if isinstance(launches, Launches):
                launches.resize()
        self._sized_for = sizes

    def _point(self, storage: Storage, buffer: Buffer) -> None:
        for kernel, position in self._readers[storage]:
            kernel.set_arg(position, buffer.handle)
        self.buffers[storage] = buffer

    def _place_kept(self) -> None:
        """Buffers for the state, and for constants and prepacked tensors, whose keys say how they are made."""
        with self._shared.filling():
            keys = dict(self._invariant)
            for name, view in self._states.items():
                buffer = self._store.on_device(name, view, self._panels.get(name), view.storage in self._written)
                keys[view.storage] = self._store.key(name)
                if self.buffers.get(view.storage) is not buffer:
                    self._switch(view.storage, self._shared.hold(buffer, held := list[Buffer]()), held)
            for launch in self._prepacking:
                arguments = [
                    keys[x] if isinstance(x, Storage) else np.array(x).tobytes().hex() for x in launch.arguments
                ]
                method = "/".join([launch.source if launch.standalone else launch.name, *arguments]).encode()
                keys |= {x: f"{xxhash.xxh3_128_hexdigest(method)} {at}" for at, x in enumerate(launch.writes)}
            for storage in self._invariant:
                if self._keys.get(storage) != keys[storage]:
                    fill = None if storage.value is None else functools.partial(self._fill, storage)
                    held = list[Buffer]()
                    buffer = self._shared.keyed_buffer(keys[storage], storage.nbytes, held, fill, same_as=storage.value)
                    self._switch(storage, buffer, held)
                    self._keys[storage] = keys[storage]
        self._placed_at = self._store.clock.moves
        self._watched = [x for x in self._sources if x in self._invariant]

    def _switch(self, storage: Storage, buffer: Buffer, held: list[Buffer]) -> None:
        self._point(storage, buffer)
        self._shared.release(self._held[storage])
        self._held[storage] = held

    def _fill(self, storage: Storage, buffer: Buffer) -> None:
        with self._shared.allocator.map_buffer(buffer, storage.dtype, storage.size, write=True) as mapping:
            mapping[:] = 0 if storage.value is None else storage.value

    def _find_sources(self) -> dict[Storage, frozenset[StateName]]:
        """The names of the state that each state or prepacked tensor comes from."""
        sources = {view.storage: frozenset([name]) for name, view in self._states.items()}
        for launch in self._prepacking:
            names = frozenset[StateName]().union(*(sources.get(storage, ()) for storage in launch.storages))
            sources |= dict.fromkeys(launch.writes, names)
        return sources

    def _bind(self, *launches: Launch) -> Launches:
        arguments = [
            [self.buffers[x] if isinstance(x, Storage) else x for x in launch.arguments] for launch in launches
        ]
        bound = self._runtime.bind(launches, arguments)
        for launch, (kernel, _, _) in zip(launches, bound.calls, strict=True):
            for position, argument in enumerate(launch.arguments):
                if isinstance(argument, Storage) and (
                    self._env or argument in self._sources or argument in self._results
                ):
                    self._readers[argument].append((kernel, position))
        return bound

    def _bound_steps(self, steps: list[Launch | Node], layout: Layout) -> Iterator[Step]:
        for is_launch, run in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
            if is_launch:
                yield self._bind(*(step for step in run if isinstance(step, Launch)))
            for node in (step for step in run if isinstance(step, Node)):
                yield Transfer(node, _device_side(node, layout)) if node.op.kind is Kind.TRANSFER else node


def _join_launches(steps: list[Launch | Node], batcher: Batcher, slots: dict[Storage, int]) -> Iterator[Launch | Node]:
    for _, (*run,) in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
        yield from batcher.join([step for step in run if isinstance(step, Launch)], slots)
        yield from (step for step in run if isinstance(step, Node))


def _last_downloads(schedule: Schedule, layout: Layout) -> dict[Storage, Node]:
    """The downloads after the last launch with a storage to themselves. Earlier ones are dropped once read."""
    downloads = {x: _device_side(x, layout).storage for x in schedule.steps if isinstance(x, Node) and x.op is DOWNLOAD}
    copies = Counter(downloads.values())
    last = set(itertools.takewhile(lambda step: isinstance(step, Node), reversed(schedule.steps)))
    return {storage: node for node, storage in downloads.items() if node in last and copies[storage] == 1}


def _storages_of(step: Launch | Node, layout: Layout) -> tuple[Storage, ...]:
    if isinstance(step, Launch):
        return step.storages
    return (_device_side(step, layout).storage,) if step.op.kind is Kind.TRANSFER else ()


def _device_side(transfer: Node, layout: Layout) -> View:
    return layout.views[transfer if transfer.on_device else transfer.inputs[0]]


def _initial_key(storage: Storage) -> str:
    return f"{storage.nbytes} {'' if storage.value is None else content_key(storage.value)}"
