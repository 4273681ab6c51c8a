"""Gives a plan's buffers their memory, and its calls their kernels and arguments."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from claret.geometry import Array, Axes, Shape
from claret.runtime.execution.packed_uploads import PackedUploads
from claret.runtime.execution.scratch import HEADROOM
from claret.runtime.execution.shared import SharedBuffers
from claret.runtime.execution.state import StateStore
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.runtime import BoundCalls, Runtime
from claret.runtime.plan import (
    Call,
    Constant,
    Download,
    Launches,
    Packed,
    Plan,
    Prepacked,
    State,
    Table,
    Temporary,
    Words,
)
from claret.symbolic import ShapeEnv, reader_of

_Use = TypeVar("_Use")

_LARGE_OUTPUT = 2**20  # bytes; a smaller one is copied in less time than it takes to make a buffer
_ROOM_FOR_TABLES, _TABLE_OVERHEAD = 2**21, 2**11  # bytes on the host, for a plan and for each table beside its own


class _Sizes(NamedTuple):
    """All of a plan that follows its inputs' sizes, but for the calls."""

    slots: tuple[tuple[int, ...], ...]
    table_bytes: tuple[int, ...]
    table_arguments: tuple[tuple[Any, ...], ...]
    download_shapes: tuple[Shape, ...]
    packed_bytes: tuple[int, ...]


class Binding:
    """The plan's kernels must have been built or loaded."""

    def __init__(self, plan: Plan, env: ShapeEnv | None, runtime: Runtime, store: StateStore, shared: SharedBuffers):
        self.buffers: dict[int, Buffer] = {}
        self.large_downloads = list[Download]()  # at this run's sizes
        self._plan = plan
        self._env = env
        self._runtime = runtime
        self._store = store
        self._shared = shared
        self._held: dict[int, list[Buffer]] = defaultdict(list)
        self._keys: dict[int, str] = {}
        self._readers: dict[int, list[tuple[Any, int]]] = defaultdict(list)  # kernels, and positions in them
        self._temporaries = self._uses(Temporary)
        self._tables = self._uses(Table)
        self._states = self._uses(State)
        self._packed = PackedUploads(runtime) if plan.packs_uploads else None
        self._packed_uses: dict[int, Words | Table | Packed] = (
            {**self._uses(Words), **self._tables, **self._uses(Packed)} if self._packed else {}
        )
        self._table_arguments: dict[int, object] = {}  # what each table's buffer was filled from
        self._made_tables: dict[tuple[Any, ...], Array] = {}
        self._room_for_tables = _ROOM_FOR_TABLES
        self._slots = list[Buffer]()
        self._sized_for: tuple[int, ...] | None = None
        self._scratch_moves = self._placed_at = self._prepared_at = -1
        self._watched: dict[int, Prepacked] = {}  # the prepacked tensors that may be out of date
        self._downloads = {step.result: step for step in plan.steps if isinstance(step, Download)}
        self._shapes: dict[int, Shape] = {}  # of the downloads, at this run's sizes
        self._read_sizes = reader_of(
            (
                plan.slots,
                tuple(table.nbytes for table in self._tables.values()),
                tuple(table.contents.arguments for table in self._tables.values()),
                tuple(step.shape for step in self._downloads.values()),
                tuple(use.nbytes for use in self._packed_uses.values()),
            )
        )
        self._now = _Sizes(*self._read_sizes(env.values if env else ()))
        self._arrays: dict[int, Array] = {}  # by buffer, of the downloads that kernels are writing directly
        self._lent: dict[int, Buffer] = {}  # they outlast a run that is interrupted, whose kernels go on
        try:
            self._place_kept()
            with shared.filling():
                for at, words in () if self._packed else self._uses(Words).items():
                    key = words.name, words.nbytes, id(shared)
                    clear = functools.partial(self._fill, np.zeros(words.nbytes, np.uint8))
                    self.buffers[at] = shared.keyed_buffer(key, words.nbytes, self._held[at], clear)
            self._place_temporaries()
            self._place_tables()
            # Another plan may have done the prepacking, so only the calls that a driver can refuse are bound now.
            risky = {at: call for at, call in enumerate(plan.prepare) if call.group_size > 1 or call.standalone}
            self._prepare = {at: self._bind([call]) for at, call in risky.items()}
            self.launches = [self._bind(*step) for step in plan.steps if isinstance(step, Launches)]
            self.commit = self._bind(plan.commit)
        except BaseException:
            self.release()
            raise

    def bring_up_to_date(self, after_failure: bool = False) -> None:
        """Follow new sizes and buffers that have moved, and redo the prepacking whose state has changed."""
        sizes = self._env.sizes if self._env else ()
        if after_failure:  # an upload may be what failed
            self._table_arguments.clear()
        if after_failure or sizes != self._sized_for:
            self._resize(sizes)
        elif self._scratch_moves != self._shared.scratch.moves:
            self._place_temporaries()
        clock = self._store.clock
        if self._placed_at != clock.moves:
            self._place_kept()
        elif self._prepared_at == clock.changes or not self._watched:
            return
        self._prepack()

    def upload(self, at: int, value: Any) -> None:
        """What is packed waits for `send_packed`."""
        if self._packed and at in self._packed_uses:
            self._packed.write(at, value)
        else:
            self._runtime.write(self.buffers[at], value)

    def send_packed(self) -> None:
        if self._packed:
            self._packed.send()

    def download(self, step: Download, axes: Axes | None) -> Any:
        """`axes` undo the step's order, unless that is row-major. The values arrive with the runtime's `finish`."""
        buffer = self.buffers[step.buffer]
        shape = self._shapes[step.result]
        if step.stays:
            return self._runtime.keep(buffer, step.dtype, shape)
        flat = self._runtime.read(buffer, step.dtype, math.prod(shape), self._arrays.get(step.buffer))
        return flat.reshape([shape[axis] for axis in step.order]).transpose(axes) if axes else flat.reshape(shape)

    @contextlib.contextmanager
    def writing_to_arrays(self) -> Iterator[None]:
        """On a CPU, kernels write the large downloads into their arrays, which spares a copy."""
        allocator = self._runtime.allocator
        try:
            for step in self.large_downloads:
                count = math.prod(self._shapes[step.result])
                self._arrays[step.buffer], self._lent[step.buffer] = allocator.host_buffer(step.dtype, count)
                self._point(step.buffer, self._lent[step.buffer])
            yield
            self._lent.clear()
        finally:
            for at in self._arrays:
                self._point(at, self._slots[self._temporaries[at].slot])
            self._arrays.clear()

    def release_removed_state(self) -> None:
        """The plan gets other buffers if state of those names comes back."""
        for at, state in self._states.items():
            if state.name not in self._store and at in self.buffers:
                del self.buffers[at]
                self._shared.release(self._held[at])
                self._placed_at = -1

    def release(self) -> None:
        for held in self._held.values():
            self._shared.release(held)
        self._shared.scratch.release(id(self))
        if self._packed:
            self._packed.release()
        for at in self._tables.keys() & self.buffers.keys() - self._packed_uses.keys():
            self._runtime.allocator.free(self.buffers.pop(at))

    def _uses(self, kind: type[_Use]) -> dict[int, _Use]:
        return {at: use for at, use in enumerate(self._plan.buffers) if isinstance(use, kind)}

    def _resize(self, sizes: tuple[int, ...]) -> None:
        self._sized_for = None
        self._now = _Sizes(*self._read_sizes(self._env.values if self._env else ()))
        self._place_temporaries()
        self._place_tables()
        for (at, table), arguments in zip(self._tables.items(), self._now.table_arguments, strict=True):
            if arguments != self._table_arguments.get(at):
                self.upload(at, self._table_for(table, arguments))
                self._table_arguments[at] = arguments
        for bound in (*self.launches, self.commit):
            bound.resize()
        self._shapes = dict(zip(self._downloads, self._now.download_shapes, strict=True))
        self.large_downloads = [
            step
            for result, step in self._downloads.items()
            if step.may_write_directly
            and (nbytes := math.prod(self._shapes[result]) * step.dtype.itemsize) >= _LARGE_OUTPUT
            and self._runtime.allocator.shares_memory(nbytes)
        ]
        self._sized_for = sizes

    def _table_for(self, table: Table, arguments: tuple[Any, ...]) -> Array:
        """Sizes recur, so the first tables that are made are kept."""
        if (made := self._made_tables.get(key := (table.contents.function, arguments))) is None:
            made = table.contents.function(*arguments)
            if (cost := made.nbytes + _TABLE_OVERHEAD) <= self._room_for_tables:
                self._room_for_tables -= cost
                self._made_tables[key] = made
        return made

    def _place_temporaries(self) -> None:
        scratch = self._shared.scratch
        slots = scratch.reserve(id(self), list(map(max, self._now.slots)))
        if slots != self._slots:
            for at, temporary in self._temporaries.items():
                if self.buffers.get(at) is not slots[temporary.slot]:
                    self._point(at, slots[temporary.slot])
            self._slots = slots
        self._scratch_moves = scratch.moves

    def _place_tables(self) -> None:
        if self._packed:
            if self._packed.reserve(dict(zip(self._packed_uses, self._now.packed_bytes, strict=True))):
                self._table_arguments.clear()
                for at, part in self._packed.parts.items():
                    self._point(at, part)
            return
        allocator = self._runtime.allocator
        for at, nbytes in zip(self._tables, self._now.table_bytes, strict=True):
            old = self.buffers.get(at)
            if old is None or old.nbytes < nbytes:
                self._table_arguments.pop(at, None)
                self._point(at, allocator.allocate(int(nbytes * HEADROOM) if old else nbytes))
                if old:
                    allocator.free(old)

    def _place_kept(self) -> None:
        """Buffers for the state, and for constants and prepacked tensors, whose keys say how they are made."""
        constants, prepacked = self._uses(Constant), self._uses(Prepacked)
        keys = {at: f"{use.nbytes} {use.digest}" for at, use in constants.items()}
        keys |= {at: f"{use.nbytes} " for at, use in prepacked.items()}
        with self._shared.filling():
            for at, state in self._states.items():
                buffer = self._store.on_device(state)
                keys[at] = self._store.key(state.name)
                if self.buffers.get(at) is not buffer:
                    self._switch(at, self._shared.hold(buffer, held := list[Buffer]()), held)
            for call in self._plan.prepare:
                arguments = [keys[x] if type(x) is int else np.array(x).tobytes().hex() for x in call.arguments]
                method = xxhash.xxh3_128_hexdigest("/".join([call.name, call.digest, *arguments]).encode())
                keys |= {at: f"{method} {position}" for position, at in enumerate(call.writes)}
            uses: dict[int, Constant | Prepacked] = {**constants, **prepacked}
            for at, use in uses.items():
                if self._keys.get(at) != keys[at]:
                    value = use.value if isinstance(use, Constant) else None
                    fill = None if value is None else functools.partial(self._fill, value)
                    held = list[Buffer]()
                    self._switch(at, self._shared.keyed_buffer(keys[at], use.nbytes, held, fill, same_as=value), held)
                    self._keys[at] = keys[at]
        self._placed_at = self._store.clock.moves
        self._prepared_at = -1
        self._watched = prepacked

    def _prepack(self) -> None:
        store = self._store
        versions = {self.buffers[at]: store.version(use.sources) for at, use in self._watched.items()}
        if any(buffer.stamp != version for buffer, version in versions.items()):
            with self._shared.filling():
                stale = {buffer for buffer, version in versions.items() if buffer.stamp != version}
                for position, call in enumerate(self._plan.prepare):
                    if any(self.buffers[at] in stale for at in call.writes):
                        if position not in self._prepare:
                            self._prepare[position] = self._bind([call])
                        self._runtime.enqueue(self._prepare[position])
                self._runtime.finish()
                for buffer in stale:
                    buffer.stamp = versions[buffer]
        self._prepared_at = store.clock.changes
        self._watched = {at: use for at, use in self._watched.items() if store.may_change(use.sources)}

    def _point(self, at: int, buffer: Buffer) -> None:
        for kernel, position in self._readers.get(at, ()):
            kernel.set_arg(position, buffer.handle)
        self.buffers[at] = buffer

    def _switch(self, at: int, buffer: Buffer, held: list[Buffer]) -> None:
        self._point(at, buffer)
        self._shared.release(self._held[at])
        self._held[at] = held

    def _fill(self, value: Array, buffer: Buffer) -> None:
        with self._shared.allocator.map_buffer(buffer, value.dtype, value.size, write=True) as mapping:
            mapping[:] = value

    def _bind(self, calls: Sequence[Call], repeats: int = 1) -> BoundCalls:
        bound = self._runtime.bind(calls, self.buffers, repeats)
        for call, (kernel, _, _) in zip(calls, bound.calls, strict=True):
            for position, argument in enumerate(call.arguments):
                if type(argument) is int:
                    self._readers[argument].append((kernel, position))
        return bound
