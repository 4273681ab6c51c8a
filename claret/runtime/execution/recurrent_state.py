"""State that one run hands to the next: recurrent states and KV caches.

Any state can be a tensor that is left on the device and copied in again. One that the model only continues along an
axis is kept in a larger storage instead, where new positions are written in place.
"""

import contextlib
import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from claret.errors import ClaretError, InputError
from claret.geometry import INT32, Array, Shape
from claret.runtime import ir
from claret.runtime.compiler.passes import growth
from claret.runtime.compiler.passes.growth import LIVE_LENGTH, PADDING, IrregularError
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.initial_state import InitialState, Trace
from claret.runtime.execution.kv_cache import Replay, StateValues, blank
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.evaluate import Probe
from claret.runtime.model.model import Model

_SHORTEST_BUCKET = 128
_MOST_BUCKETS = 64


@dataclass(frozen=True)
class _BucketedGraph:
    """A graph for the lengths from `shortest` to `longest`."""

    graph: ir.Graph
    shortest: int
    longest: int
    added: int  # positions, by each run
    growing_outputs: dict[str, list[int]] = field(default_factory=dict)


class RecurrentState:
    def __init__(
        self,
        model: Model,
        pairs: Mapping[str, str],
        engine: Engine,
        values: StateValues,
        limits: tuple[int | None, int | None],
    ) -> None:
        self.pairs, self._engine, self._values = dict(pairs), engine, values
        self._max_batch, self._max_length = limits
        self._specs = {spec.name: spec for spec in model.inputs}
        self._inputs = {name: output for name, output in pairs.items() if name in self._specs}
        self._axes: dict[str, int] | None = None  # of the caches; unknown until they hold something
        self._first = InitialState(self._specs, self._inputs, engine)
        self._buckets: dict[Hashable, list[_BucketedGraph]] = {}
        self._irregular: dict[Hashable, range] = {}  # lengths for which no bucketed graph will be found

    def reset(self) -> None:
        for name in self.pairs:
            self._values.clear(name)

    def forget_plans(self) -> None:
        self._buckets.clear()
        self._irregular.clear()
        self._first.forget()

    def read(self, replay: Replay) -> dict[str, Array]:
        return {name: np.array(x) for name, x in self._values.loose(self.pairs, self._engine, replay).items()}

    def run(self, given: Feeds, trace: Trace, replay: Replay, cache_key: Hashable) -> dict[str, Any]:
        """The state changes only if the run succeeds."""
        shapes = {name: given[name].shape if name in given else self._values.shape(name) for name in self._inputs}
        results, cached = None, dict[str, int]()
        if None not in shapes.values() and given.keys().isdisjoint(self._inputs):
            with contextlib.suppress(IrregularError):
                results, cached = self._run_in_place(given, trace, replay, cache_key), self._axes or {}
        if results is None:
            held = self._values.loose([name for name in self._inputs if name not in given], self._engine, replay)
            feeds = held | dict(given)
            feeds = dict.fromkeys(self._inputs) | feeds | self._first.zeros(feeds, trace)  # one order, for one plan
            results = replay(cache_key, functools.partial(trace, feeds), feeds)
            for name, output in self._inputs.items():
                changed = (
                    new for old, new in zip(feeds[name].shape, results[output].shape, strict=False) if old != new
                )
                self._check_limits(name, results[output].shape, max(changed, default=0))
        for name, output in self.pairs.items():
            if name not in cached:
                self._values.keep(name, results[output])
        return results

    def _run_in_place(self, given: Feeds, trace: Trace, replay: Replay, cache_key: Hashable) -> dict[str, Any]:
        blanks = {name: self._values.blank(name) for name in self._inputs}
        if self._axes is None:
            self._axes = {}
            self._axes = growth.appended_axes(_traced(trace, {**given, **blanks}), self._inputs)
        if len(lengths := {blanks[name].shape[axis] for name, axis in self._axes.items()}) != 1:
            raise IrregularError
        length = lengths.pop()
        # Other inputs may grow along with the caches, as an attention mask does.
        along = {
            (name, axis)
            for name, x in given.items()
            for axis, declared in enumerate(self._specs[name].shape or () if name in self._specs else ())
            if axis and not isinstance(declared, int) and x.shape[axis] > length
        }
        bucket = self._bucket({**given, **blanks}, along | set(self._axes.items()), length, trace, cache_key)
        for name in self._axes:
            self._check_limits(name, blanks[name].shape, length + bucket.added)
        room = self._max_length or max(2 * _SHORTEST_BUCKET, 1 << (bucket.longest + bucket.added - 1).bit_length())
        caches = self._values.cached(self._axes, room, self._max_batch, self._engine, replay)

        padding = bucket.longest - length
        feeds = self._values.loose([name for name in self._inputs if name not in caches], self._engine, replay)
        for name, x in given.items():
            pads = [(0, padding * ((name, axis) in along)) for axis in range(x.ndim)]
            feeds[name] = np.pad(x, pads) if any(map(any, pads)) else x
        feeds |= {LIVE_LENGTH: np.array(length, INT32), PADDING: np.array(padding, INT32)}
        leaves = {self._inputs[name]: cache.leaf for name, cache in caches.items()}
        key = (cache_key, bucket.shortest, bucket.longest, *(cache.key for cache in caches.values()))
        with self._values.appending(list(caches.values()), bucket.added, self._engine):
            results = replay(key, lambda _: growth.appending(bucket.graph, leaves), feeds)
        for name, axes in bucket.growing_outputs.items():
            if axes and name in results:
                kept = (slice(extent - padding * (axis in axes)) for axis, extent in enumerate(results[name].shape))
                results[name] = np.array(np.asarray(results[name])[tuple(kept)])
        return results

    def _bucket(
        self, feeds: Feeds, along: set[tuple[str, int]], length: int, trace: Trace, cache_key: Hashable
    ) -> _BucketedGraph:
        def shapes(more: int) -> dict[str, Shape]:
            return {
                name: tuple(n + more * ((name, at) in along) for at, n in enumerate(x.shape))
                for name, x in feeds.items()
            }

        def at(more: int) -> ir.Graph:
            return _traced(trace, {name: blank(shape, feeds[name].dtype) for name, shape in shapes(more).items()})

        key = (cache_key, frozenset(along), *shapes(-length).items())
        for known in self._buckets.get(key, ()):
            if known.shortest <= length <= known.longest:
                return known
        assert self._axes
        first, joins = at(0), {self._inputs[name]: axis for name, axis in self._axes.items()}
        added = {first.outputs[name].shape[axis] - length for name, axis in joins.items()}
        if len(added) != 1 or growth.appended_axes(first, self._inputs) != self._axes:
            raise IrregularError
        exact = _BucketedGraph(first, length, length, added.pop())
        total = max(_SHORTEST_BUCKET, 1 << (length + exact.added + 1).bit_length())
        span = min(total, self._max_length or total) - exact.added - length
        if length in self._irregular.get(key, ()):
            return exact
        if sum(map(len, self._buckets.values())) + len(self._irregular) > _MOST_BUCKETS:
            self.forget_plans()
        following = functools.cache(lambda: at(1))
        # The model may end short of the bucket, as a table of positions does, or be a special case at its very end.
        for tried in (span for span in dict.fromkeys([span, span - 1, span // 2, span // 4, span // 8]) if span > 1):
            with contextlib.suppress(IrregularError, ClaretError):
                graph, growing = growth.generalize([first, following(), at(tried)], tried, joins)
                bucket = replace(exact, graph=graph, longest=length + tried, growing_outputs=growing)
                self._buckets.setdefault(key, []).insert(0, bucket)
                return bucket
        self._irregular[key] = range(length, length + span + 1)
        return exact

    def _check_limits(self, name: str, shape: Shape, length: int) -> None:
        if self._max_length and length > self._max_length:
            raise InputError(
                f"the state {name!r} would grow to {length} positions, past max_length={self._max_length}; call "
                "reset_state(), or open the session with a larger max_length"
            )
        if self._max_batch and length and shape[0] > self._max_batch:
            raise InputError(f"the state {name!r} has a batch of {shape[0]}, past max_batch={self._max_batch}")


def _traced(trace: Trace, feeds: Feeds) -> ir.Graph:
    """From shapes alone."""

    def refuse(_: ir.Node) -> Array:
        raise IrregularError

    return trace(feeds, Probe(refuse, refuse))
