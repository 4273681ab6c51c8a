"""Runs a model on numpy and on a device, and finds the first node that differs.

On the device each node is given numpy's inputs, so that errors do not add up and a ReLU cannot tip the other way.
That keeps nodes from sharing kernels, so the model is then compared as it really runs, too.
"""

import bisect
import functools
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from claret.errors import ClaretError, InputError
from claret.geometry import FLOAT32, FLOAT64, INT32, Array
from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.compiler.passes.placement import Pins
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.flattening import flatten
from claret.runtime.lowering.context import Context, Training, Watcher
from claret.runtime.lowering.values import Value
from claret.runtime.model.model import ModelSource, load
from claret.runtime.model.structure import Op
from claret.runtime.model.weights import Role
from claret.session.core.arrays import Inputs, prepare_inputs
from claret.session.core.core import SessionCore
from claret.session.core.samples import sample_inputs
from claret.session.debugging.differences import difference, typical_size

_WHOLE_MODEL_MARGIN = 30  # errors add up from node to node

Stage = Literal["output", "gradient", "fused output", "fused gradient"]


@dataclass(frozen=True)
class Difference:
    node: str
    op: str
    stage: Stage
    tensor: str
    error: float
    failed: bool


@dataclass
class Comparison:
    """What `compare` found. Print it for a report.

    Attributes:
        device: The one that was compared with numpy.
        differences: One for each output and gradient of each node, in the graph's order.
        skipped: Why some gradients were not compared, if so.
    """

    device: str
    differences: list[Difference] = field(default_factory=list)
    skipped: str = ""

    @property
    def first_failure(self) -> Difference | None:
        """The first difference past the tolerance, or None."""
        return next((item for item in self.differences if item.failed), None)


@dataclass(frozen=True)
class _Mode:
    backward: bool
    training: bool = False
    apart: bool = True
    only: str | None = None  # the one tensor to return


@dataclass(frozen=True)
class _Observation:
    op: Op
    tensor: str
    node: Node
    results: tuple[str, ...] = ()  # for an input: the keys of its op's outputs


class _Recorder(Watcher):
    def __init__(self, mode: _Mode, reference: Mapping[str, Array]) -> None:
        self.seen: dict[str, _Observation] = {}
        self.handed_on: dict[str, Node] = {}
        self._mode = mode
        self._reference = reference

    def before(self, context: Context, inputs: list[Value]) -> list[Value]:
        """A node of its own for each use of a tensor, so that a gradient belongs to one op."""
        if not (self._mode.backward and self._mode.apart):
            return inputs
        return [ir.straight_through(x, x) if _varies(context, x) and _is_float(x) else x for x in inputs]

    def after(self, context: Context, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        op = context.node
        keys = []
        for at, (name, y) in enumerate(zip(op.outputs, outputs, strict=False)):
            if name and isinstance(y, Node) and _varies(context, y):
                key = f"\0output{len(self.seen)}"
                keys.append(key)
                self.seen[key] = _Observation(op, name, y)
                if self._mode.apart:
                    known = key in self._reference and self._reference[key].shape == y.shape
                    outputs[at] = ir.in_place_of(y, ir.placeholder(key, y.shape, y.dtype) if known else y)
                    self.handed_on[key] = outputs[at]  # type: ignore[assignment]
        for name, x in zip(op.inputs, inputs, strict=False):
            if isinstance(x, Node) and _varies(context, x) and _is_float(x):
                self.seen[f"\0input{len(self.seen)}"] = _Observation(op, name, x, tuple(keys))
        return outputs


def _varies(context: Context, x: Value) -> bool:
    return isinstance(x, Node) and not x.dtype.hasobject and not context.is_fixed(x)


def _is_float(x: Value) -> bool:
    return isinstance(x, Node) and x.dtype in (FLOAT32, FLOAT64)


class _ObservedCore(SessionCore):
    seen: dict[str, _Observation]

    def examine(self, mode: _Mode, arrays: Mapping[str, Array], reference: Mapping[str, Array]) -> dict[str, Array]:
        """The tensors that the mode asks for. The gradient of a tensor has its key with a prime."""
        self.runs = 0  # so that both sides draw the same random numbers
        return self.replay(
            object(), functools.partial(self._trace_mode, mode, arrays, reference), {**arrays, **reference}
        )

    def _trace_mode(
        self, mode: _Mode, arrays: Mapping[str, Array], reference: Mapping[str, Array], probe: Probe
    ) -> ir.Graph:
        parameters = frozenset(name for name, weight in self.model.weights.items() if weight.role is Role.PARAMETER)
        training = Training(parameters, ir.constant(0, INT32)) if mode.training else None
        context, weights, outputs = self.trace(probe, arrays, training, lambda: [_Recorder(mode, reference)])
        recorder = context.watchers[0]
        assert isinstance(recorder, _Recorder)
        self.seen = recorder.seen
        finals = flatten(outputs, ir.constant(False))
        results = {key: item.node for key, item in self.seen.items() if key.startswith("\0output")}
        if not mode.apart:
            results = {mode.only: results[mode.only]} if mode.only else finals
        if mode.backward and (floats := list(filter(_is_float, finals.values()))):
            random = np.random.default_rng(0)
            terms = (y * ir.constant(random.normal(size=y.shape), y.dtype) for y in floats)
            total = sum((ir.cast(ir.total(term), FLOAT32) for term in terms), ir.constant(0, FLOAT32))
            sources = {key: item.node for key, item in self.seen.items()} | recorder.handed_on
            sources = sources if mode.apart else {name: weights[name] for name in sorted(parameters)}
            found = pipeline.differentiate(total, list(sources.values()))
            results |= {f"{key}'": gradient for key, gradient in zip(sources, found, strict=True) if gradient}
        return context.graph(results, volatile=parameters if mode.training else frozenset())


def compare(
    model: ModelSource,
    inputs: Inputs | None = None,
    device: str = "opencl",
    kernels: str | None = None,
    gradients: bool = True,
    tolerance: float = 1e-3,
    pin: Pins | None = None,
) -> Comparison:
    """Compare each node's outputs and gradients on a device with numpy's.

    Args:
        model: As for `Session`.
        inputs: By default they are made up.
        device: The OpenCL device to check.
        kernels: As for `Session`.
        gradients: Whether to compare those too.
        tolerance: The largest relative error that passes.
        pin: As for `Session`.

    Raises:
        DeviceError: There is no such device.

    Example:
        >>> print(claret.compare("model.onnx").first_failure)
        None
    """
    loaded = load(model)
    arrays = prepare_inputs(loaded, sample_inputs(loaded) if inputs is None else inputs)
    with (
        closing(_ObservedCore(loaded, "cpu")) as host,
        closing(_ObservedCore(loaded, device, kernels, pin=pin)) as other,
    ):
        if (runtime := other.engine.runtime) is None:
            raise InputError(f"there is nothing to compare numpy with: device {device!r} is numpy too")
        other.engine.workspace.may_skip_device = False
        sides = _Sides(host, other, arrays, tolerance)
        report = Comparison(str(runtime.device))
        report.differences += sides.node_by_node(_Mode(backward=False))
        if not report.first_failure:
            report.differences += sides.fused_outputs()
        for mode in (_Mode(True, training=True), _Mode(True)) if gradients and not report.first_failure else ():
            try:
                host.examine(mode, arrays, {})
            except ClaretError as error:  # BatchNorm cannot train on one value, and some ops have no gradient
                report.skipped = str(error)
                continue
            report.skipped = ""
            report.differences += sides.node_by_node(mode)
            if not report.first_failure:
                report.differences += sides.fused_gradients(_Mode(True, mode.training, apart=False))
            break
    return report


@dataclass(frozen=True)
class _Sides:
    host: _ObservedCore
    other: _ObservedCore
    arrays: Mapping[str, Array]
    tolerance: float

    def node_by_node(self, mode: _Mode) -> Iterator[Difference]:
        want = self.host.examine(mode, self.arrays, {})
        outputs = {key: want[key] for key in self.host.seen if key in want}
        got = self.other.examine(mode, self.arrays, outputs)
        for key in outputs:
            yield self._record(key, "output", difference(got[key], want[key]))
        for key, item in reversed(self.host.seen.items()):
            if item.results and f"{key}'" in want:
                # A gradient that is zero on paper holds only rounding errors of the gradient that it came from.
                floor = max(typical_size(want.get(f"{result}'", np.zeros(1))) for result in item.results)
                yield self._record(key, "gradient", difference(got[f"{key}'"], want[f"{key}'"], floor + 1e-30))

    def fused_outputs(self) -> Iterator[Difference]:
        @functools.cache
        def error(only: str | None) -> float:
            got, want = self._run_both(_Mode(False, apart=False, only=only))
            return max((difference(got[key], want[key]) for key in want), default=0)

        limit = self.tolerance * _WHOLE_MODEL_MARGIN
        whole = error(None)
        keys = [key for key in self.host.seen if key.startswith("\0output")]
        at = bisect.bisect_left(keys, True, key=lambda key: error(key) > limit) if whole > limit else len(keys)
        if keys:
            yield self._record(
                keys[min(at, len(keys) - 1)], "fused output", error(keys[at]) if keys[at:] else whole, limit
            )

    def fused_gradients(self, mode: _Mode) -> Iterator[Difference]:
        got, want = self._run_both(mode)
        size = max((float(np.linalg.norm(x)) for key, x in want.items() if key.endswith("'")), default=0) or 1
        for key, item in reversed(self.host.seen.items()):
            if (name := f"{item.tensor}'") in want and np.isfinite(want[name]).all():
                error = float(np.linalg.norm(got[name] - want[name])) / size
                yield self._record(key, "fused gradient", error, self.tolerance * _WHOLE_MODEL_MARGIN)

    def _run_both(self, mode: _Mode) -> tuple[dict[str, Array], dict[str, Array]]:
        return self.other.examine(mode, self.arrays, {}), self.host.examine(mode, self.arrays, {})

    def _record(self, key: str, stage: Stage, error: float, limit: float | None = None) -> Difference:
        item = self.host.seen[key]
        return Difference(
            item.op.name, item.op.op_type, stage, item.tensor, error, not error <= (limit or self.tolerance)
        )
