"""State that one run hands to the next: recurrent states and KV caches.

Any state can be a tensor that is left on the device and copied in again. One that the model only continues along an
axis is kept in a larger storage instead, where new positions are written in place.
"""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from claret.errors import InputError
from claret.geometry import Array, Shape
from claret.runtime import ir
from claret.runtime.execution import cache_in_place
from claret.runtime.execution.dynamic_shapes import is_setting
from claret.runtime.execution.engine import Engine, RetryError
from claret.runtime.execution.initial_state import InitialState, Trace
from claret.runtime.execution.kv_cache import Cache, Replay, StateValues, key_of, placeholder
from claret.runtime.execution.replay import Feeds, read_leaf
from claret.runtime.ir.evaluate import Probe, evaluate
from claret.runtime.model.model import Model
from claret.symbolic import hint, same

_LEAST_ROOM = 256  # positions
_LENGTHS = "\0lengths"


class _CacheFullError(RetryError):
    def __init__(self, length: int) -> None:
        self.length = length


class _NotAppendedError(RetryError):
    """The model does more with a cache than continue it."""


class _Ready(NamedTuple):
    """Caches that the next run can continue as they are, while the state has this version."""

    caches: dict[str, Cache]
    uncached: list[str]  # the other inputs
    key: str
    room: int
    version: int


class RecurrentState:
    def __init__(
        self,
        model: Model,
        pairs: Mapping[str, str],
        engine: Engine,
        values: StateValues,
        limits: tuple[int | None, int | None],
    ) -> None:
        self.pairs = dict(pairs)
        self.outputs = frozenset(pairs.values())
        self._engine = engine
        self._values = values
        self._max_batch, self._max_length = limits
        self._specs = {spec.name: spec for spec in model.inputs}
        self._inputs = {name: output for name, output in pairs.items() if name in self._specs}
        self._axes: dict[str, int] | None = None  # of the caches; unknown until they hold something
        self._uncached_pairs = self.pairs
        self._ready: _Ready | None = None
        self._first = InitialState(self._specs, self._inputs, engine)

    def reset(self) -> None:
        for name in self.pairs:
            self._values.clear(name)

    def truncate(self, length: int) -> bool:
        """Go back to the state after so many positions. False, with no change, if some state cannot."""
        return self._values.truncate(self.pairs, length)

    def forget_plans(self) -> None:
        self._first.forget()

    def read(self, replay: Replay) -> dict[str, Array]:
        return {name: np.array(x) for name, x in self._values.as_tensors(self.pairs, self._engine, replay).items()}

    def run(self, given: Feeds, trace: Trace, replay: Replay, cache_key: Hashable) -> dict[str, Any]:
        """The state changes only if the run succeeds."""
        continues = given.keys().isdisjoint(self._inputs)
        if self._ready and not (continues and self._ready.version == self._values.version):
            self._ready = None
        names = self._ready.uncached if self._ready else self._inputs
        shapes = {name: given[name].shape if name in given else self._values.shape(name) for name in names}
        results = None
        handed_on = self.pairs
        if self._axes != {} and None not in shapes.values() and continues:
            try:
                results = self._run_in_place(given, trace, replay, cache_key)
                handed_on = self._uncached_pairs
            except _NotAppendedError:
                self._ready = None
                self._axes = {}
                shapes = {name: self._values.shape(name) for name in self._inputs}
        if results is None:
            held = self._values.as_tensors([name for name in self._inputs if name not in given], self._engine, replay)
            feeds = held | dict(given)
            feeds = dict.fromkeys(self._inputs) | feeds | self._first.zeros(feeds, trace)  # one order, for one plan
            results = replay(cache_key, functools.partial(trace, feeds), feeds, dynamic=True)
            for name, output in self._inputs.items():
                changed = (
                    new for old, new in zip(feeds[name].shape, results[output].shape, strict=False) if old != new
                )
                self._check_limits(name, results[output].shape, max(changed, default=0))
        for name, output in handed_on.items():
            # A merged T5 or Whisper decoder gives an empty tensor for the encoder's cache, once it has been given that.
            if 0 not in results[output].shape or 0 in (shapes.get(name) or (0,)):
                self._values.keep(name, results[output])
            elif name in given:
                self._values.keep(name, np.array(given[name]))
        return results

    def _run_in_place(self, given: Feeds, trace: Trace, replay: Replay, cache_key: Hashable) -> dict[str, Any]:
        values = self._values
        ready = self._ready or self._make_room(0, given, trace, replay)
        self._ready = None
        while True:
            caches = ready.caches
            feeds = dict(given)
            feeds |= {name: placeholder(cache.shape, cache.leaf.dtype) for name, cache in caches.items()}
            if ready.uncached:
                feeds |= values.as_tensors(ready.uncached, self._engine, replay)
            trace_appends = functools.partial(self._trace_with_appends, trace, feeds, caches)
            try:
                results = replay((cache_key, ready.key), trace_appends, feeds, None, True)
                values.note_appends(caches.values(), lengths := results[_LENGTHS].tolist(), self._engine)
            except BaseException as error:
                values.note_failure(caches.values())
                if not isinstance(error, _CacheFullError):
                    raise
                ready = self._make_room(error.length, given, trace, replay)
            else:
                if max(lengths) < ready.room:
                    self._ready = ready._replace(version=values.version)
                return results

    def _make_room(self, length: int, given: Feeds, trace: Trace, replay: Replay) -> _Ready:
        """Have the caches in storages of this length, or with room for one more position."""
        placeholders = {name: self._values.placeholder(name) for name in self._inputs}
        if self._axes is None:
            self._axes = self._find_axes({**given, **placeholders}, trace)
            self._uncached_pairs = {name: output for name, output in self.pairs.items() if name not in self._axes}
        if not (axes := self._axes):
            raise _NotAppendedError
        for name, axis in axes.items():  # another session of the group may have made it, under other limits
            self._check_limits(name, shape := placeholders[name].shape, shape[axis])
        length = length or max(placeholders[name].shape[axis] for name, axis in axes.items()) + 1
        room = self._max_length or max(_LEAST_ROOM, 1 << (length - 1).bit_length())
        caches = self._values.to_caches(axes, room, self._max_batch, self._engine, replay)
        uncached = [name for name in self._inputs if name not in caches]
        least_room = min(cache.leaf.shape[cache.axis] for cache in caches.values())
        return _Ready(caches, uncached, key_of(caches.values()), least_room, self._values.version)

    def _find_axes(self, feeds: Feeds, trace: Trace) -> dict[str, int]:
        """A saved answer may be one for other inputs. That is safe, since each plan's own trace has to confirm it."""

        def find() -> dict[str, int]:
            if axes := cache_in_place.appended_axes(trace(feeds, _settings_probe(feeds, self._engine)), self._inputs):
                return axes
            raise _NotAppendedError

        return self._engine.remember("appended axes", find)

    def _trace_with_appends(self, trace: Trace, feeds: Feeds, caches: Mapping[str, Cache], probe: Probe) -> ir.Graph:
        graph = trace(feeds, replace(probe, holds_caches=True))
        lengths = []
        if cache_in_place.appended_axes(graph, self._inputs) != self._axes:
            raise _NotAppendedError
        for name, cache in caches.items():
            shape = graph.outputs[self._inputs[name]].shape
            self._check_limits(name, shape, length := shape[cache.axis])
            if length > cache.leaf.shape[cache.axis]:
                raise _CacheFullError(hint(length))
            lengths.append(length)
        graph = cache_in_place.with_appends(graph, {self._inputs[name]: cache.leaf for name, cache in caches.items()})
        distinct = lengths[:1] if all(same(length, lengths[0]) for length in lengths) else lengths
        return replace(graph, outputs=graph.outputs | {_LENGTHS: ir.constant(distinct)})

    def _check_limits(self, name: str, shape: Shape, length: int) -> None:
        if self._max_length and length > self._max_length:
            raise InputError(
                f"the state {name!r} would grow to {length} positions, past max_length={self._max_length}; call "
                "reset_state(), or open the session with a larger max_length"
            )
        if self._max_batch and length and shape[0] > self._max_batch:
            raise InputError(f"the state {name!r} has a batch of {shape[0]}, past max_batch={self._max_batch}")


def _settings_probe(feeds: Feeds, engine: Engine) -> Probe:
    """A probe for a trace that knows the caches only by their shapes."""
    read = functools.partial(read_leaf, inputs=feeds, store=engine.store)

    def measure(node: ir.Node) -> Array:
        if not is_setting(node):
            raise _NotAppendedError
        return evaluate(node, read)

    return Probe(read, measure, holds_caches=True)
