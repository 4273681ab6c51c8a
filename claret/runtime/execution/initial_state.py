"""The zeros that recurrent state starts from. Only a trace can tell an axis that grows from a batch axis."""

import functools
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from claret.errors import ClaretError, InputError
from claret.geometry import Array, Shape
from claret.runtime import ir
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.kv_cache import placeholder
from claret.runtime.execution.replay import Feeds
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.views import JoinError
from claret.runtime.model.tensors import TensorSpec, working_dtype

_MOST_REMEMBERED = 64

Trace = Callable[[Feeds, Probe], ir.Graph]


class InitialState:
    def __init__(self, specs: Mapping[str, TensorSpec], pairs: Mapping[str, str], engine: Engine) -> None:
        self._specs = specs
        self._pairs = pairs
        self._engine = engine
        self._chosen: dict[Hashable, dict[str, Shape]] = {}  # by the guesses, which a prompt's length does not change

    def forget(self) -> None:
        self._chosen.clear()

    def zeros(self, feeds: Feeds, trace: Trace) -> dict[str, Array]:
        """Zeros for the state that has no value yet."""
        if not (missing := [self._specs[name] for name in self._pairs if name not in feeds]):
            return {}
        guesses = self._guesses(missing, feeds)
        if (key := tuple(tuple(guess.items()) for guess in guesses)) not in self._chosen:
            if len(self._chosen) > _MOST_REMEMBERED:
                self.forget()
            self._chosen[key] = self._first_that_fits(guesses, feeds, trace)
        return {spec.name: np.zeros(self._chosen[key][spec.name], working_dtype(spec.dtype)) for spec in missing}

    def _guesses(self, missing: list[TensorSpec], feeds: Feeds) -> list[dict[str, Shape]]:
        """The likeliest comes first."""
        if unknown := [spec.name for spec in missing if spec.shape is None]:
            raise InputError(f"the model gives no shape for the state {unknown[0]!r}; pass its first value")
        tensors = [(self._specs[name].shape or (), x.shape) for name, x in feeds.items() if name in self._specs]
        named = {
            axis: n for axes, shape in tensors for axis, n in zip(axes, shape, strict=True) if isinstance(axis, str)
        }
        batch = next((shape[0] for _, shape in tensors if shape), 1)
        attempts = range(1 + max(len(spec.shape or ()) for spec in missing))
        return [{spec.name: _guess(spec, attempt, named, batch) for spec in missing} for attempt in attempts]

    def _first_that_fits(self, guesses: list[dict[str, Shape]], feeds: Feeds, trace: Trace) -> dict[str, Shape]:
        failure: Exception | None = None
        for shapes in (guesses := list(guesses)):
            zeros = {name: placeholder(shape, working_dtype(self._specs[name].dtype)) for name, shape in shapes.items()}
            try:
                outputs = self._engine.output_shapes(functools.partial(trace, {**feeds, **zeros}), {**feeds, **zeros})
            except ClaretError as error:
                failure = failure or error
                if (
                    isinstance(cause := error.__cause__, JoinError)
                    and (better := self._joinable_shapes(shapes, cause)) not in guesses
                ):
                    guesses.insert(guesses.index(shapes) + 1, better)
                continue
            if all(_fits(shape, outputs[self._pairs[name]]) for name, shape in shapes.items()):
                return shapes
        name = next(iter(guesses[0]))
        raise failure or InputError(f"cannot tell the first shape of the state {name!r}; pass a value for it")

    def _joinable_shapes(self, shapes: dict[str, Shape], error: JoinError) -> dict[str, Shape]:
        """The shapes with their open axes, such as a head's size, as the model has them in what it appends."""
        past, new = error.shapes

        def correct_shape(name: str, shape: Shape) -> Shape:
            if shape != past or len(new) != len(past) or past[error.axis]:
                return shape
            axes = enumerate(self._specs[name].shape or ())
            return tuple(past[at] if at == error.axis or isinstance(axis, int) else new[at] for at, axis in axes)

        return {name: correct_shape(name, shape) for name, shape in shapes.items()}


def _guess(spec: TensorSpec, attempt: int, named: Mapping[str, int], batch: int) -> Shape:
    """A shape with one free axis empty, or none. An axis that no other input has is tried first."""
    axes = list(enumerate(spec.shape or ()))
    free = sorted((at for at, axis in axes if not isinstance(axis, int)), key=lambda at: (axes[at][1] in named, -at))
    choices = [[at] for at in free]
    choices.insert(sum(axes[at][1] not in named for at in free), [])
    empty = choices[min(attempt, len(choices) - 1)]
    return tuple(0 if at in empty else n if isinstance(n, int) else named.get(n or "", batch) for at, n in axes)


def _fits(old: Shape, new: Shape) -> bool:
    return len(old) == len(new) and all(b == a if a else b > 0 for a, b in zip(old, new, strict=True))
