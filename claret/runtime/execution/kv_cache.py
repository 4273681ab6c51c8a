"""Holds recurrent state and KV caches between runs."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from claret.cl_kernels.target import MAX_ELEMENTS
from claret.geometry import Array, DType, Shape
from claret.runtime import ir
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.state import StateStore
from claret.runtime.execution.workspace import Workspace
from claret.runtime.ir.leaves import StateKey
from claret.runtime.opencl.runtime import Runtime
from claret.runtime.plan import State

Replay = Callable[..., dict[str, Any]]  # `SessionCore.replay`


@functools.lru_cache(16)
def placeholder(shape: Shape, dtype: DType) -> Array:
    """Zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


@dataclass
class Cache:
    """A storage with room to grow along an axis."""

    key: StateKey  # in the stores
    leaf: ir.Node
    axis: int
    shape: Shape | None = None  # of the part that is live, if the state is here
    dirty: bool = False  # whether a failed run has left values past that part


class StateValues:
    """The state of a session, or of a group, by input name. Each is an uncached tensor, in a cache, or absent."""

    def __init__(self, workspace: Workspace) -> None:
        self.version = 0  # it changes with any cache's contents or storage
        self._store = StateStore(workspace.shared, workspace.clock)
        self._uncached: dict[str, Any] = {}
        self._caches: dict[str, Cache] = {}

    def shape(self, name: str) -> Shape | None:
        if name in self._uncached:
            return tuple(self._uncached[name].shape)
        return self._caches[name].shape if name in self._caches else None

    def placeholder(self, name: str) -> Array:
        if (value := self._uncached.get(name)) is not None:
            return placeholder(tuple(value.shape), value.dtype)
        return placeholder((cache := self._caches[name]).shape or (), cache.leaf.dtype)

    def clear(self, name: str) -> None:
        self._uncached.pop(name, None)
        if name in self._caches:
            self._caches[name].shape = None
            self.version += 1

    def close(self) -> None:
        self._uncached.clear()
        self._store.remove(self._store.slots)

    def keep(self, name: str, value: Any) -> None:
        self.clear(name)
        self._uncached[name] = value

    def as_tensors(self, names: Collection[str], engine: Engine, replay: Replay) -> dict[str, Any]:
        """The named states that are here, as tensors of their own."""
        live = dict[str, ir.Node]()
        keys = set[StateKey]()
        for name in names:
            if (cache := self._caches.get(name)) and cache.shape is not None:
                self._link(cache, engine)
                live[name] = ir.take_ranges(cache.leaf, list(map(range, cache.shape)))
                keys.add(cache.key)
        values = self._uncached
        if live:
            graph = ir.Graph(live, volatile=frozenset(keys), resident=frozenset(live))
            shapes = frozenset((name, x.shape) for name, x in live.items())
            values = values | replay(("read", graph.volatile, shapes), lambda _: graph, {})
        return {name: values[name] for name in names if name in values}

    def to_caches(
        self, axes: Mapping[str, int], room: int, batch: int | None, engine: Engine, replay: Replay
    ) -> dict[str, Cache]:
        """The states in storages for at least `room` positions."""
        if outside := [name for name, axis in axes.items() if not self._is_ready(name, axis, room)]:
            values = self.as_tensors(outside, engine, replay)
            for name, value in values.items():
                self.keep(name, value)
                self._empty_cache(name, axes[name], room, batch, engine)
            engine.release_removed_state()
            self._fill(values, engine.runtime)
            for name in outside:
                self._caches[name].shape = self._uncached.pop(name).shape
        for name in axes:
            self._link(self._caches[name], engine)
        return {name: self._caches[name] for name in axes}

    def note_appends(self, caches: Collection[Cache], lengths: list[int], engine: Engine) -> None:
        """`lengths` has the caches' new ones, or one for all."""
        self.version += 1
        engine.store.note_device_writes([cache.key for cache in caches])
        for cache, length in zip(caches, itertools.cycle(lengths)):
            assert cache.shape is not None
            cache.shape = (*cache.shape[: cache.axis], length, *cache.shape[cache.axis + 1 :])

    def truncate(self, names: Collection[str], length: int) -> bool:
        """Keep the first positions of these states, if each is in a cache of one sample that has so many."""
        caches = [self._caches.get(name) for name in names]
        if not all(x and x.shape and x.shape[0] == 1 and x.shape[x.axis] >= length for x in caches):
            return False
        self.version += 1
        for cache in filter(None, caches):  # one sample has no padding, so the next run overwrites all that it reads
            cache.shape = ir.with_extent(cache.shape or (), cache.axis, length)
        return True

    def note_failure(self, caches: Iterable[Cache]) -> None:
        self.version += 1
        for cache in caches:
            cache.dirty = True

    def _is_ready(self, name: str, axis: int, room: int) -> bool:
        cache = self._caches.get(name)
        return bool(cache and cache.shape is not None and cache.leaf.shape[axis] >= room and not cache.dirty)

    def _empty_cache(self, name: str, axis: int, room: int, batch: int | None, engine: Engine) -> None:
        """Make a storage of zeros that fits the uncached state, for `_fill`."""
        self.version += 1
        cache = self._caches.get(name)
        value = self._uncached[name]
        size = ir.with_extent(value.shape, 0, batch) if batch and axis else value.shape
        size = ir.with_extent(size, axis, max(room, cache.leaf.shape[axis] if cache else 0))
        key = StateKey("cache", detail=(name, size))
        if cache and cache.key != key:
            self._store.remove([cache.key])
            engine.store.remove([cache.key] if cache.key in engine.store else [])
        self._store.assign({key: placeholder(size, value.dtype)})
        self._caches[name] = cache = Cache(key, ir.state(key, size, value.dtype), axis)
        self._link(cache, engine)

    def _fill(self, values: Mapping[str, Any], runtime: Runtime | None) -> None:
        """Copy the values to the start of their empty caches. It takes no kernel, so that a first run compiles none."""
        on_device = []
        for name, value in values.items():
            cache = self._caches[name]
            shape = cache.leaf.shape
            nbytes = cache.leaf.size * value.dtype.itemsize
            if runtime and runtime.holds(value) and nbytes <= min(runtime.device.largest_buffer, MAX_ELEMENTS):
                on_device.append((cache, value, State(cache.key, nbytes, shape, tuple(range(len(shape))), None, True)))
            else:
                filled = np.zeros(shape, value.dtype)
                filled[tuple(map(slice, value.shape))] = np.asarray(value)
                self._store.assign({cache.key: filled})
        if runtime and on_device:
            with runtime.running():
                for cache, value, layout in on_device:
                    runtime.write_rows(self._store.on_device(layout), value, cache.axis, layout.shape[cache.axis])
                runtime.finish()

    def _link(self, cache: Cache, engine: Engine) -> None:
        slot = self._store.slots[cache.key]
        if engine.store.slots.get(cache.key) is not slot:
            engine.store.remove([cache.key] if cache.key in engine.store else [])
            engine.store.link(cache.key, slot)


def key_of(caches: Iterable[Cache]) -> str:
    """Tells apart the plans for different storages. It is quick to compare, however many layers there are."""
    return xxhash.xxh3_128_hexdigest(repr([(cache.key, cache.axis, cache.leaf.dtype) for cache in caches]).encode())
