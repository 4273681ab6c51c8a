"""Lets a model that was exported for one batch size take any other.

The model is traced at the size that it was made for. Where a later trace meets a Reshape, Resize, Concat or initial
state that has that size baked in, the first trace shows which axis to stretch. That is a guess, so it is used only
once a batch has given, on numpy, what its rows give one by one. Otherwise it is cut into parts of the size that
the model was made for.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from claret.errors import ClaretError, InputError, warn
from claret.geometry import INT32, Array
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import LeafReader, Probe, evaluate
from claret.runtime.ir.leaves import STATE
from claret.runtime.ir.node import Values, in_order
from claret.runtime.lowering import tracer
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.stretching import Batch, Calls, Recorder, Stretch, Stretcher
from claret.runtime.lowering.values import Value
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.symbolic import specialize

_MOST_CHECKS = 32


class BatchTracer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.stretches: dict[Op, list[Stretch]] = {}  # of the last trace that needed any
        self._checked_calls: dict[Hashable, Calls | None] = {}

    def trace(
        self, new_context: Callable[[], Context], inputs: Mapping[str, Value], weights: Mapping[str, Node]
    ) -> tuple[Context, dict[str, Value]]:
        """The trace's context, and the model's outputs by name."""
        context = new_context()
        probe = context.probe
        if (batch := self._undeclared_batch(inputs)) is None:
            try:
                return context, tracer.trace(self._model, context, inputs, weights)
            except InputError:  # exporters also call an axis dynamic while a 1 is baked in behind it
                if (batch := self._dynamic_batch(inputs)) is None or not self._calls_to_stretch(
                    batch, probe, inputs, weights
                ):
                    raise
            context = new_context()
        if (calls := self._calls_to_stretch(batch, probe, inputs, weights)) is None:
            return context, self._trace_in_parts(batch, context, inputs, weights)
        self.stretches = {}
        return context, tracer.trace(self._model, context, inputs, weights, Stretcher(calls, batch, self.stretches))

    def _first_axes(self, inputs: Mapping[str, Value]) -> dict[str, tuple[int | str | None, int]]:
        """The declared and the given extent of each input's first axis."""
        tensors = ((spec, x) for spec in self._model.inputs if isinstance(x := inputs[spec.name], Node))
        return {spec.name: (spec.shape[0], x.shape[0]) for spec, x in tensors if spec.shape}

    def _undeclared_batch(self, inputs: Mapping[str, Value]) -> Batch | None:
        axes = self._first_axes(inputs)
        changes = {(native, size) for native, size in axes.values() if isinstance(native, int) and native != size}
        if not changes:
            return None
        native, size = changes.pop()
        if changes or not native:
            raise tracer.blame("they do not make a batch of one size", self._model, inputs)
        return Batch(frozenset(name for name, (declared, n) in axes.items() if n == size != declared), native, size)

    def _dynamic_batch(self, inputs: Mapping[str, Value]) -> Batch | None:
        sizes = {name: n for name, (declared, n) in self._first_axes(inputs).items() if not isinstance(declared, int)}
        size = next(iter(sizes.values()), 1)
        return None if size == 1 else Batch(frozenset(name for name in sizes if sizes[name] == size), 1, size)

    def _calls_to_stretch(
        self, batch: Batch, probe: Probe, inputs: Mapping[str, Value], weights: Mapping[str, Node]
    ) -> Calls | None:
        key = tuple(
            specialize(x.shape[name in batch.names :]) if isinstance(x, Node) else None for name, x in inputs.items()
        )
        if (batch.names, key) in self._checked_calls:
            return self._checked_calls[batch.names, key]
        test = _SelfTest(self._model, batch, probe.read, inputs, weights)
        calls = test.confirm_calls()
        if not test.guards and len(self._checked_calls) < _MOST_CHECKS:
            self._checked_calls[batch.names, key] = calls
        return calls

    def _trace_in_parts(
        self, batch: Batch, context: Context, inputs: Mapping[str, Value], weights: Mapping[str, Node]
    ) -> dict[str, Value]:
        def refusal(reason: str) -> Exception:
            problem = f"it was exported for a batch of {batch.native}, and {reason}"
            return tracer.blame(f"{problem}; export it with a dynamic batch axis", self._model, inputs)

        def part(start: int) -> dict[str, Value]:
            rows = np.arange(start, start + batch.native) % batch.size  # the last part is filled up with repeats
            return _with_batch(inputs, batch, lambda _, x: ir.gather(x, ir.constant(rows, INT32), 0))

        test = _SelfTest(self._model, batch, context.probe.read, inputs, weights)
        if not batch.size or not (batch.native == 1 or test.keeps_samples_apart()):
            raise refusal("its samples affect each other")
        traces = [tracer.trace(self._model, context, part(at), weights) for at in range(0, batch.size, batch.native)]
        if context.updates:
            raise refusal("BatchNorm cannot learn from a batch that passes it in parts")
        outputs: dict[str, Value] = {}
        for name in traces[0]:
            parts = [x for trace in traces if isinstance(x := trace[name], Node) and x.shape[:1] == (batch.native,)]
            if len(parts) != len(traces) or len({part.shape for part in parts}) != 1:
                raise refusal(f"its output {name!r} has no batch axis")
            outputs[name] = ir.take_range(ir.concat(parts, 0), 0, range(batch.size))
        warn(
            f"the model takes only batches of {batch.native}, so this one runs in parts of that size; export it with a "
            "dynamic batch axis for more speed"
        )
        return outputs


def _with_batch(inputs: Mapping[str, Value], batch: Batch, change: Callable[[str, Node], Node]) -> dict[str, Value]:
    return {name: change(name, x) if name in batch.names and isinstance(x, Node) else x for name, x in inputs.items()}


@dataclass
class _SelfTest:
    """Runs two native batches on numpy, apart and together."""

    model: Model
    batch: Batch
    read: LeafReader
    inputs: Mapping[str, Value]
    weights: Mapping[str, Node]
    guards: list[bool] = field(default_factory=list)  # for each value that a trace needed: did the samples make it?
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _known: Values = field(default_factory=dict)

    def confirm_calls(self) -> Calls | None:
        native = self.batch.native
        recorder = Recorder()
        samples = {name: self._samples(self.inputs[name]) for name in sorted(self.batch.names)}
        first = self._run(samples, slice(native), recorder)  # an error here is not about the batch
        try:
            second = self._run(samples, slice(native, None), None)
            together = self._run(
                samples, slice(None), Stretcher(recorder.calls, Batch(self.batch.names, native, 2 * native))
            )
        except ClaretError:
            return None
        agrees = len(together) == len(first) == len(second) and all(map(_is_both, together, first, second))
        return recorder.calls if agrees and not any(self.guards) else None

    def keeps_samples_apart(self) -> bool:
        """Whether a sample's results stay the same at another position and among other samples."""
        native = self.batch.native
        samples = {name: self._samples(self.inputs[name]) for name in sorted(self.batch.names)}
        first, shifted = (self._run(samples, slice(at, at + native), None) for at in (0, 1))
        return all(x.ndim and y.ndim and _close(x[1:], y[:-1]) for x, y in zip(first, shifted, strict=True))

    def _samples(self, x: Value) -> Array:
        """The caller's samples, which are sure to be valid, with noise, since zeros would confirm anything."""
        assert isinstance(x, Node)
        rows = np.resize(self.read(x), (2 * self.batch.native, *x.shape[1:]))
        if x.dtype.kind != "f":
            return rows
        rows = np.nan_to_num(rows, posinf=0, neginf=0)
        return np.asarray(rows + self._random.random(rows.shape) * (np.abs(rows).max(initial=0) or 1) / 4, x.dtype)

    def _leaf(self, leaf: Node) -> Array:
        """A head that starts as zeros would hide a mistake too. A zero state must stay the same for every sample."""
        value = self.read(leaf)
        is_zero = leaf.op is STATE and leaf.ndim > 1 and not value.any()
        if not is_zero:
            return value
        noise = self._random.random([1 if extent == self.batch.native else extent for extent in leaf.shape])
        return np.broadcast_to(noise, leaf.shape).astype(leaf.dtype)

    def _run(self, samples: Mapping[str, Array], rows: slice, adapt: tracer.Adapter | None) -> list[Array]:
        leaves = {name: ir.placeholder(name, x[rows].shape, x.dtype) for name, x in samples.items()}
        self._known = {node: x for node, x in self._known.items() if node.op is STATE}
        self._known |= {leaves[name]: x[rows] for name, x in samples.items()}

        def measure(node: Node) -> Array:
            self.guards.append(not set(leaves.values()).isdisjoint(in_order([node])))
            return evaluate(node, self._leaf, self._known)

        inputs = _with_batch(self.inputs, self.batch, lambda name, _: leaves[name])
        outputs = tracer.trace(self.model, Context(Probe(self._leaf, measure)), inputs, self.weights, adapt).values()
        tensors = (x for value in outputs for x in (value if isinstance(value, tuple) else [value]) if x)
        return [evaluate(x, self._leaf, self._known) for x in tensors]


def _is_both(together: Array, first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if together.shape == first.shape:  # it does not depend on the samples
        return _close(together, first) and _close(together, second)
    if together.ndim != first.ndim:
        return _close(together, np.stack([first, second]))
    axis = next(axis for axis in range(first.ndim) if together.shape[axis] != first.shape[axis])
    return _close(together, np.concatenate([first, second], axis))


def _close(got: Array, want: Array) -> bool:
    if got.shape != want.shape or want.dtype.kind != "f":
        return got.shape == want.shape and (want.dtype.hasobject or np.array_equal(got, want))
    return np.allclose(got, want, 1e-3, 1e-5 * np.abs(want[np.isfinite(want)]).max(initial=0), equal_nan=True)
