"""State that one run hands to the next: recurrent states and KV caches.

Any state can be a tensor that is left on the device and copied in again. One that the model only continues along an
axis lies in a larger storage instead, where new positions are written in place.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from claret.errors import ClaretError, InputError, suggest
from claret.geometry import INT32, Array, Shape
from claret.runtime import ir
from claret.runtime.ir.evaluate import Probe
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec, working_dtype
from claret.runtime.passes import growth
from claret.runtime.passes.growth import LIVE_LENGTH, SLACK, IrregularError
from claret.runtime.plan.engine import Engine
from claret.runtime.plan.replay import Feeds
from claret.session.caches import Cache, Carried, Replay, blank

_SHORTEST_BUCKET = 128
_MOST_RECIPES = 64

Trace = Callable[[Feeds, Probe], ir.Graph]


@dataclass(frozen=True)
class _Recipe:
    """A graph for the lengths from `shortest` to `longest`."""

    graph: ir.Graph
    shortest: int
    longest: int
    added: int  # positions, by each run
    growing_outputs: dict[str, list[int]] = field(default_factory=dict)


class CarriedState:
    def __init__(
        self,
        model: Model,
        pairs: Mapping[str, str],
        engine: Engine,
        values: Carried,
        limits: tuple[int | None, int | None],
    ) -> None:
        self.pairs, self._engine, self._values = dict(pairs), engine, values
        self._max_batch, self._max_length = limits
        self._specs = {spec.name: spec for spec in model.inputs}
        self._inputs = {name: output for name, output in pairs.items() if name in self._specs}
        self._axes: dict[str, int] | None = None  # of the caches; unknown until they hold something
        self._initial: dict[Hashable, dict[str, Shape]] = {}
        self._recipes: dict[Hashable, list[_Recipe]] = {}
        self._irregular: dict[Hashable, range] = {}  # lengths for which no recipe will be found

    def reset(self) -> None:
        for name in self.pairs:
            self._values.clear(name)

    def forget_plans(self) -> None:
        self._recipes.clear()
        self._irregular.clear()
        self._initial.clear()

    def read(self, replay: Replay) -> dict[str, Array]:
        values = (self._values.loose(name, self._engine, replay) for name in self.pairs)
        return {name: np.array(x) for name, x in zip(self.pairs, values, strict=True) if x is not None}

    def run(self, given: Feeds, trace: Trace, replay: Replay, purpose: Hashable) -> dict[str, Any]:
        """The state changes only if the run succeeds."""
        shapes = {name: given[name].shape if name in given else self._values.shape(name) for name in self._inputs}
        results, cached = None, dict[str, int]()
        if None not in shapes.values() and given.keys().isdisjoint(self._inputs):
            with contextlib.suppress(IrregularError):
                results, cached = self._run_in_place(given, trace, replay, purpose), self._axes or {}
        if results is None:
            feeds = {name: self._values.loose(name, self._engine, replay) for name in self._inputs} | dict(given)
            feeds |= self._zeros({name: x for name, x in feeds.items() if x is not None}, trace)
            results = replay(purpose, functools.partial(trace, feeds), feeds)
            for name, output in self._inputs.items():
                changed = (
                    new for old, new in zip(feeds[name].shape, results[output].shape, strict=False) if old != new
                )
                self._check_limits(name, results[output].shape, max(changed, default=0))
        for name, output in self.pairs.items():
            if name not in cached:
                self._values.keep(name, results[output])
        return results

    def _run_in_place(self, given: Feeds, trace: Trace, replay: Replay, purpose: Hashable) -> dict[str, Any]:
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
        recipe = self._recipe({**given, **blanks}, along | set(self._axes.items()), length, trace, purpose)
        caches: dict[str, Cache] = {}
        for name, axis in self._axes.items():
            self._check_limits(name, blanks[name].shape, length + recipe.added)
            room = self._max_length or max(2 * _SHORTEST_BUCKET, 1 << (recipe.longest + recipe.added - 1).bit_length())
            caches[name] = self._values.cached(name, axis, room, self._max_batch, self._engine, replay)

        slack = recipe.longest - length
        feeds = {name: self._values.loose(name, self._engine, replay) for name in self._inputs if name not in caches}
        for name, x in given.items():
            pads = [(0, slack * ((name, axis) in along)) for axis in range(x.ndim)]
            feeds[name] = np.pad(x, pads) if any(map(any, pads)) else x
        feeds |= {LIVE_LENGTH: np.array(length, INT32), SLACK: np.array(slack, INT32)}
        leaves = {self._inputs[name]: cache.leaf for name, cache in caches.items()}
        key = (purpose, recipe.shortest, recipe.longest, *(cache.name for cache in caches.values()))
        with self._values.appending(list(caches.values()), recipe.added, self._engine):
            results = replay(key, lambda _: growth.appending(recipe.graph, leaves), feeds)
        for name, axes in recipe.growing_outputs.items():
            if axes and name in results:
                kept = (slice(extent - slack * (axis in axes)) for axis, extent in enumerate(results[name].shape))
                results[name] = np.array(np.asarray(results[name])[tuple(kept)])
        return results

    def _recipe(
        self, feeds: Feeds, along: set[tuple[str, int]], length: int, trace: Trace, purpose: Hashable
    ) -> _Recipe:
        def shapes(more: int) -> dict[str, Shape]:
            return {
                name: tuple(n + more * ((name, at) in along) for at, n in enumerate(x.shape))
                for name, x in feeds.items()
            }

        def at(more: int) -> ir.Graph:
            return _traced(trace, {name: blank(shape, feeds[name].dtype) for name, shape in shapes(more).items()})

        key = (purpose, frozenset(along), *shapes(-length).items())
        for known in self._recipes.get(key, ()):
            if known.shortest <= length <= known.longest:
                return known
        assert self._axes
        first, joins = at(0), {self._inputs[name]: axis for name, axis in self._axes.items()}
        added = {first.outputs[name].shape[axis] - length for name, axis in joins.items()}
        if len(added) != 1 or growth.appended_axes(first, self._inputs) != self._axes:
            raise IrregularError
        exact = _Recipe(first, length, length, added.pop())
        total = max(_SHORTEST_BUCKET, 1 << (length + exact.added + 1).bit_length())
        span = min(total, self._max_length or total) - exact.added - length
        if length in self._irregular.get(key, ()):
            return exact
        if sum(map(len, self._recipes.values())) + len(self._irregular) > _MOST_RECIPES:
            self.forget_plans()
        following = functools.cache(lambda: at(1))
        # The model may end short of the bucket, as a table of positions does, or be a special case at its very end.
        for tried in (span for span in dict.fromkeys([span, span - 1, span // 2, span // 4, span // 8]) if span > 1):
            with contextlib.suppress(IrregularError, ClaretError):
                graph, growing = growth.generalize([first, following(), at(tried)], tried, joins)
                recipe = replace(exact, graph=graph, longest=length + tried, growing_outputs=growing)
                self._recipes.setdefault(key, []).insert(0, recipe)
                return recipe
        self._irregular[key] = range(length, length + span + 1)
        return exact

    def _zeros(self, feeds: Feeds, trace: Trace) -> dict[str, Array]:
        """For the state that has no value yet. Only a trace can tell an axis that grows from a batch axis."""
        missing = [self._specs[name] for name in self._inputs if name not in feeds]
        key = tuple((name, x.shape) for name, x in feeds.items())
        if missing and key not in self._initial:
            if len(self._initial) > _MOST_RECIPES:
                self._initial.clear()
            self._initial[key] = self._initial_shapes(missing, feeds, trace)
        return {spec.name: np.zeros(self._initial[key][spec.name], working_dtype(spec.dtype)) for spec in missing}

    def _initial_shapes(self, missing: list[TensorSpec], feeds: Feeds, trace: Trace) -> dict[str, Shape]:
        tensors = [(self._specs[name].shape or (), x.shape) for name, x in feeds.items() if name in self._specs]
        named = {
            axis: n for axes, shape in tensors for axis, n in zip(axes, shape, strict=True) if isinstance(axis, str)
        }
        batch = next((shape[0] for _, shape in tensors if shape), 1)
        if unknown := [spec.name for spec in missing if spec.shape is None]:
            raise InputError(f"the model gives no shape for the state {unknown[0]!r}; pass its first value")

        def guess(spec: TensorSpec, attempt: int) -> Shape:
            axes = list(enumerate(spec.shape or ()))
            free = sorted(
                (at for at, axis in axes if not isinstance(axis, int)), key=lambda at: (axes[at][1] in named, -at)
            )
            choices = [[at] for at in free]
            choices.insert(
                sum(axes[at][1] not in named for at in free), []
            )  # an axis that no other input has comes first
            empty = choices[min(attempt, len(choices) - 1)]
            return tuple(0 if at in empty else n if isinstance(n, int) else named.get(n or "", batch) for at, n in axes)

        def fits(old: Shape, new: Shape) -> bool:
            return len(old) == len(new) and all(b == a if a else b > 0 for a, b in zip(old, new, strict=True))

        failure: Exception | None = None
        for attempt in range(1 + max(len(spec.shape or ()) for spec in missing)):
            shapes = {spec.name: guess(spec, attempt) for spec in missing}
            zeros = {spec.name: blank(shapes[spec.name], working_dtype(spec.dtype)) for spec in missing}
            traced: dict[str, ir.Node] = {}

            def noting(probe: Probe, zeros: Feeds = zeros, traced: dict[str, ir.Node] = traced) -> ir.Graph:
                traced |= (graph := trace({**feeds, **zeros}, probe)).outputs
                return graph

            try:
                self._engine.preview(noting, {**feeds, **zeros})
            except ClaretError as error:
                failure = failure or error
                continue
            if all(fits(shape, traced[self._inputs[name]].shape) for name, shape in shapes.items()):
                return shapes
        raise failure or InputError(
            f"cannot tell the first shape of the state {missing[0].name!r}; pass a value for it"
        )

    def _check_limits(self, name: str, shape: Shape, length: int) -> None:
        if self._max_length and length > self._max_length:
            raise InputError(
                f"the state {name!r} would grow to {length} positions, past max_length={self._max_length}; call "
                "reset_state(), or open the session with a larger max_length"
            )
        if self._max_batch and length and shape[0] > self._max_batch:
            raise InputError(f"the state {name!r} has a batch of {shape[0]}, past max_batch={self._max_batch}")


def check_pairs(pairs: Mapping[str, str], model: Model, in_group: bool) -> None:
    """In a group a session may fill state that only another one reads, as prefill does for decode."""
    if not isinstance(pairs, Mapping):
        raise InputError(f"state must be a dict from input names to output names, but is {type(pairs).__name__}")
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (model.inputs, model.outputs))
    for name, output in pairs.items():
        if name not in inputs and not in_group:
            raise InputError(f"state names the input {name!r}, which the model lacks; {suggest(str(name), inputs)}")
        if output not in outputs:
            raise InputError(
                f"state names the output {output!r}, which the model lacks; {suggest(str(output), outputs)}"
            )
        taken, made = inputs.get(name, outputs[output]), outputs[output]
        if {taken.kind, made.kind} != {"tensor"} or (taken.dtype != made.dtype and not made.dtype.hasobject):
            raise InputError(
                f"state needs tensors of one type, but {name!r} is {taken.type_text} and {output!r} {made.type_text}"
            )


def _traced(trace: Trace, feeds: Feeds) -> ir.Graph:
    """From shapes alone."""

    def refuse(_: ir.Node) -> Array:
        raise IrregularError

    return trace(feeds, Probe(refuse, refuse))
