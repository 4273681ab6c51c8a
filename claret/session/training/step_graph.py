"""The parts that turn a model's trace into a training step: loss, checks on the gradients, and the update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from claret.errors import ModelError, NonFiniteError
from claret.geometry import FLOAT32, INT32, DType
from claret.runtime import ir
from claret.runtime.ir import Check, Node, Origin
from claret.runtime.ir.indexing import SCATTER
from claret.runtime.ir.views import PERMUTE, RESHAPE, uniform_value
from claret.runtime.lowering.values import Value
from claret.runtime.plan.state import StateStore
from claret.session.training.losses import Loss
from claret.session.training.optimizers import Optimizer

# Names of claret's own inputs and state. No ONNX exporter puts a NUL in a name.
LABELS, STEP, DRAWS, SCALE = "\0labels/", "\0step", "\0draws", "\0scale"
ACCUMULATED = "\0accumulated/"

Phase = Literal["update", "accumulate", "accumulate and update"]
Updates = list[dict[str, Node]]

_CLIP_GUARD = 1e-6  # as in PyTorch


@dataclass(frozen=True)
class Objective:
    value: Node
    weight: Node  # of this batch in a mean over batches
    checks: list[Check]


def settings_name(dtype: DType) -> str:
    return f"\0settings/{dtype}"


def moment_name(moment: str, weight: str) -> str:
    return f"\0{moment}/{weight}"


def objective(
    parts: Mapping[str, tuple[Loss, float]],
    outputs: Mapping[str, Value],
    leaves: Mapping[str, Node],
    may_be_empty: bool,
) -> Objective:
    """`may_be_empty`: whether labels that are all ignored give 0 rather than NaN."""
    values, weights, checks = list[Node](), [], []
    for name, (loss, factor) in parts.items():
        if not isinstance(output := outputs[name], Node) or output.dtype.kind != "f":
            kind = output.dtype if isinstance(output, Node) else "not a tensor"
            raise ModelError(f"the output {name!r} is {kind}, but a loss needs floats; name another with `output=`")
        with ir.originating(Origin("loss", type(loss).__name__)):
            terms = loss.terms(output, leaves[LABELS + name] if loss.needs_labels else output)
            count = ir.where(terms.count > 0, terms.count, 1) if may_be_empty else terms.count
            value = (terms.total if loss.reduction == "sum" else terms.total / count) * factor
            values.append(value + ir.cast(values.pop(), value.dtype) if values else value)
            if loss.reduction == "sum":
                weights.append(ir.constant(1, FLOAT32))
            elif uniform_value(terms.count) == 1:  # one number for the whole batch
                weights.append(ir.constant(next((x.shape[0] for x in leaves.values() if x.ndim), 1), FLOAT32))
            else:
                weights.append(terms.count)
            checks += terms.checks
    return Objective(values[0], weights[0], checks)


def finite_checks(loss: Node | None, gradients: Mapping[str, Node], statistics: Updates, skip: bool) -> list[Check]:
    """With `skip`, a failure is no error: the step only changes nothing."""
    advice = "nothing was changed. Check the data for NaN, infinity or huge values, or lower the learning rate"
    values = {"the loss": loss} if loss else {}
    values |= {f"the gradient of {name!r}": value for name, value in gradients.items()}
    values |= {f"the statistic {name!r}": value for update in statistics for name, value in update.items()}
    return [_finite(value, "" if skip else f"{what} is NaN or infinite; {advice}") for what, value in values.items()]


def _finite(value: Node, message: str) -> Check:
    # Looking past rearrangements lets the check share the kernel that makes the values.
    while value.op in (RESHAPE, PERMUTE, SCATTER):
        value = value.inputs[0]
    with ir.originating(value.origin):
        return Check(ir.non_finite(value), lambda _: NonFiniteError(message) if message else None)


@dataclass(frozen=True)
class Updater:
    """Makes the next value of each weight, with its moments and accumulated gradient. New state starts as zeros."""

    optimizer: Optimizer
    setting_names: Sequence[str]
    store: StateStore
    accumulate: int

    def updates(self, phase: Phase, weights: Mapping[str, Node], gradients: Mapping[str, Node]) -> Updates:
        with ir.originating(Origin("optimizer", type(self.optimizer).__name__)):
            if phase == "update":
                return self._learn(weights, gradients, {})
            held = {
                name: self._state(ACCUMULATED + name, weight)
                for name, weight in weights.items()
                if name in gradients or ACCUMULATED + name in self.store
            }
            totals = {name: x + gradients[name] if name in gradients else x for name, x in held.items()}
            if phase == "accumulate":
                return [{ACCUMULATED + name: totals[name]} for name in gradients]
            cleared = {name: {ACCUMULATED + name: ir.full(x.shape, 0, x.dtype)} for name, x in held.items()}
            return self._learn(weights, {name: x * (1 / self.accumulate) for name, x in totals.items()}, cleared)

    def _learn(
        self, weights: Mapping[str, Node], gradients: Mapping[str, Node], also: Mapping[str, dict[str, Node]]
    ) -> Updates:
        step = ir.state(STEP, (), INT32) + 1
        updates, shrink = [{STEP: step}], self._shrink(gradients)
        for name, gradient in gradients.items():
            weight = weights[name]
            keys = {moment: moment_name(moment, name) for moment in self.optimizer.moment_names()}
            moments = {moment: self._state(key, weight) for moment, key in keys.items()}
            slope = gradient * ir.cast(shrink, weight.dtype) if shrink else gradient
            value, new = self.optimizer.update(
                weight, slope, moments, self._settings(weight.dtype), ir.cast(step, weight.dtype)
            )
            updates.append({name: value} | {keys[moment]: x for moment, x in new.items()} | also.get(name, {}))
        return updates

    def _shrink(self, gradients: Mapping[str, Node]) -> Node | None:
        if "clip_norm" not in self.setting_names:
            return None
        squares = ir.stack([ir.cast(ir.total(x * x), FLOAT32) for x in gradients.values()], 0)
        return ir.minimum(self._settings(FLOAT32)["clip_norm"] / (ir.sqrt(ir.total(squares)) + _CLIP_GUARD), 1)

    def _settings(self, dtype: DType) -> dict[str, Node]:
        vector = ir.state(settings_name(dtype), (len(self.setting_names),), dtype)
        return {setting: ir.select(vector, 0, at) for at, setting in enumerate(self.setting_names)}

    def _state(self, name: str, like: Node) -> Node:
        if name not in self.store:
            self.store.assign({name: np.zeros(like.shape, like.dtype)})
        return ir.state(name, like.shape, like.dtype)
