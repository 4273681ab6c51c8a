"""Holds recurrent state and KV caches between runs."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.geometry import INT32, Array, DType, Shape
from claret.runtime import ir
from claret.runtime.execution.engine import Engine, Workspace
from claret.runtime.execution.state import StateStore
from claret.runtime.ir.caches import append
from claret.runtime.ir.leaves import StateKey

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
        """The states in storages for at least `room` positions.

        One plan moves them all: a plan for each layer's cache would crowd out the session's others.
        """
        if outside := [name for name, axis in axes.items() if not self._is_ready(name, axis, room)]:
            values = self.as_tensors(outside, engine, replay)
            corners = dict[str, ir.Node]()
            for name, value in values.items():
                self.keep(name, value)
                leaf = self._empty_cache(name, axes[name], room, batch, engine).leaf
                filled = append(leaf, ir.placeholder(name, value.shape, value.dtype), ir.constant(0, INT32), axes[name])
                corners[name] = ir.take_ranges(filled, [range(min(extent, 1)) for extent in leaf.shape])
            keys = frozenset(self._caches[name].key for name in outside)
            replay(("fill", keys), lambda _: ir.Graph(corners, volatile=keys), values)
            for name in outside:
                self._caches[name].shape = self._uncached.pop(name).shape
        for name in axes:
            self._link(self._caches[name], engine)
        return {name: self._caches[name] for name in axes}

    @contextmanager
    def appending(self, caches: list[Cache], engine: Engine) -> Iterator[list[int]]:
        """The block fills the list with the caches' new lengths, or with one for all."""
        for cache in caches:
            cache.dirty = True
        yield (lengths := list[int]())
        engine.store.note_device_writes(cache.key for cache in caches)
        for cache, length in zip(caches, itertools.cycle(lengths)):
            assert cache.shape is not None
            cache.shape = ir.with_extent(cache.shape, cache.axis, length)
            cache.dirty = False

    def _is_ready(self, name: str, axis: int, room: int) -> bool:
        cache = self._caches.get(name)
        return bool(cache and cache.shape is not None and cache.leaf.shape[axis] >= room and not cache.dirty)

    def _empty_cache(self, name: str, axis: int, room: int, batch: int | None, engine: Engine) -> Cache:
        """A storage of zeros that fits the uncached state."""
        cache = self._caches.get(name)
        value = self._uncached[name]
        size = ir.with_extent(value.shape, 0, batch) if batch and axis else value.shape
        size = ir.with_extent(size, axis, max(room, cache.leaf.shape[axis] if cache else 0))
        key = StateKey("cache", detail=(name, size))
        if cache and cache.key != key:
            self._store.remove([cache.key])
            engine.store.remove([cache.key] if cache.key in engine.store else [])
            engine.forget_plans()
        self._store.assign({key: np.zeros(size, value.dtype)})
        self._caches[name] = cache = Cache(key, ir.state(key, size, value.dtype), axis)
        self._link(cache, engine)
        return cache

    def _link(self, cache: Cache, engine: Engine) -> None:
        slot = self._store.slots[cache.key]
        if engine.store.slots.get(cache.key) is not slot:
            engine.store.remove([cache.key] if cache.key in engine.store else [])
            engine.store.link(cache.key, slot)
