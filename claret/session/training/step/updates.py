"""The graph of an update: accumulating gradients, clipping them, and the optimizer's step for each weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from claret.errors import InputError
from claret.geometry import FLOAT32, INT32, DType, Shape
from claret.runtime import ir
from claret.runtime.execution.state import StateStore
from claret.runtime.ir import Node, Origin
from claret.runtime.ir.leaves import StateKey, StateName
from claret.session.nn import tracing
from claret.session.training.optimizers.groups import Groups
from claret.session.training.optimizers.standard import Optimizer
from claret.session.training.step.graph import Updates

STEP = StateKey("step")  # updates so far
# Two kinds of state for each weight. MISSED counts the updates in which it had no gradient; most weights have none.
# ACCUMULATED holds the gradients so far, each times its batch's weight in units of the first batch's.
MISSED, ACCUMULATED = "missed", "accumulated"
UNIT, TOTAL = StateKey("accumulated_unit"), StateKey("accumulated_total")  # that unit, and the sum of those factors

Phase = Literal["update", "accumulate", "accumulate and update"]

_CLIP_GUARD = 1e-6  # as in PyTorch


def settings_key(dtype: DType) -> StateKey:
    return StateKey("settings", detail=dtype)


@dataclass(frozen=True)
class Updater:
    """The graph of each weight's next value, moments and accumulated gradient. New state starts as zeros."""

    groups: Groups
    setting_names: Sequence[str]
    store: StateStore

    def updates(
        self, phase: Phase, weights: Mapping[str, Node], gradients: Mapping[str, Node], batch_weight: Node | None
    ) -> Updates:
        """Accumulated batches count by `batch_weight`, as in one mean over them all. With None they are summed."""
        with ir.originating(Origin("optimizer", type(self.groups.optimizers[0]).__name__)):
            if phase == "update":
                return self._learn(weights, gradients, {})
            held = {
                name: self._state(StateKey(ACCUMULATED, name), weight.shape, weight.dtype)
                for name, weight in weights.items()
                if name in gradients or StateKey(ACCUMULATED, name) in self.store
            }
            factor, counts = (ir.constant(1, FLOAT32), {}) if batch_weight is None else self._batch_factor(batch_weight)
            sums = {
                name: x + gradients[name] * ir.cast(factor, x.dtype) if name in gradients else x
                for name, x in held.items()
            }
            if phase == "accumulate":
                added: Updates = [{StateKey(ACCUMULATED, name): sums[name]} for name in gradients]
                return [*added, counts] if counts else added
            if counts:
                inverse = 1 / ir.where(counts[TOTAL] > 0, counts[TOTAL], 1)
                sums = {name: x * ir.cast(inverse, x.dtype) for name, x in sums.items()}
            cleared: dict[str, dict[StateName, Node]] = {
                name: {StateKey(ACCUMULATED, name): ir.full(x.shape, 0, x.dtype)} for name, x in held.items()
            }
            return self._learn(weights, sums, cleared) + [{name: ir.constant(0, FLOAT32)} for name in counts]

    def _batch_factor(self, batch_weight: Node) -> tuple[Node, dict[StateName, Node]]:
        """This batch's factor, and the next UNIT and TOTAL."""
        unit, total = (self._state(name, (), FLOAT32) for name in (UNIT, TOTAL))
        unit = ir.where(unit > 0, unit, weight := ir.cast(batch_weight, FLOAT32))
        factor = weight / ir.where(unit > 0, unit, 1)
        return factor, {UNIT: unit, TOTAL: total + factor}

    def _learn(
        self, weights: Mapping[str, Node], gradients: Mapping[str, Node], also: Mapping[str, dict[StateName, Node]]
    ) -> Updates:
        step = ir.state(STEP, (), INT32) + 1
        updates: Updates = [{STEP: step}, *self._count_misses(weights, gradients)]
        shrink = self._shrink(gradients)
        for name, gradient in gradients.items():
            weight = weights[name]
            number = self.groups.number_of(name)
            prefix = f"{number}/"
            optimizer = self.groups.optimizers[number]
            keys = {moment: StateKey(moment, name) for moment in optimizer.moment_names()}
            moments = {moment: self._state(key, weight.shape, weight.dtype) for moment, key in keys.items()}
            clipped = gradient * ir.cast(shrink, weight.dtype) if shrink else gradient
            missed = StateKey(MISSED, name)
            own_step = step - ir.state(missed, (), INT32) if missed in self.store else step
            settings = {
                x.removeprefix(prefix): y for x, y in self._settings(weight.dtype).items() if x.startswith(prefix)
            }
            value, new = _trace_update(optimizer, weight, clipped, moments, settings, ir.cast(own_step, weight.dtype))
            changed: dict[StateName, Node] = {name: value}
            changed.update((keys[moment], x) for moment, x in new.items())
            updates.append(changed | also.get(name, {}))
        return updates

    def _count_misses(self, weights: Mapping[str, Node], gradients: Mapping[str, Node]) -> Updates:
        """As in PyTorch, a weight's bias correction follows only the updates in which it has had a gradient."""
        if not (moments := self.groups.moment_names()):
            return []
        started = {name for name in weights if any(StateKey(moment, name) in self.store for moment in moments)}
        if (done := self.store.copy_of(STEP)) or started:
            self.store.assign({StateKey(MISSED, name): done.copy() for name in gradients if name not in started})
        idle = (StateKey(MISSED, name) for name in weights if name in started and name not in gradients)
        return [{key: self._state(key, (), INT32) + 1} for key in idle]

    def _shrink(self, gradients: Mapping[str, Node]) -> Node | None:
        if "clip_norm" not in self.setting_names:
            return None
        squares = ir.stack([ir.cast(ir.total(x * x), FLOAT32) for x in gradients.values()], 0)
        return ir.minimum(self._settings(FLOAT32)["clip_norm"] / (ir.sqrt(ir.total(squares)) + _CLIP_GUARD), 1)

    def _settings(self, dtype: DType) -> dict[str, Node]:
        vector = ir.state(settings_key(dtype), (len(self.setting_names),), dtype)
        return {setting: ir.select(vector, 0, at) for at, setting in enumerate(self.setting_names)}

    def _state(self, name: StateKey, shape: Shape, dtype: DType) -> Node:
        if name not in self.store:
            self.store.assign({name: np.zeros(shape, dtype)})
        return ir.state(name, shape, dtype)


def _trace_update(
    optimizer: Optimizer,
    weight: Node,
    gradient: Node,
    moments: Mapping[str, Node],
    settings: Mapping[str, Node],
    step: Node,
) -> tuple[Node, dict[str, Node]]:
    """The optimizer's `update`, which works on tensors."""
    trace = tracing.new_trace()
    value, new = optimizer.update(
        tracing.wrap(trace, weight),
        tracing.wrap(trace, gradient),
        {name: tracing.wrap(trace, x) for name, x in moments.items()},
        {name: tracing.wrap(trace, x) for name, x in settings.items()},
        tracing.wrap(trace, step),
    )
    for name, x in [("weight", value), *new.items()]:
        if x.shape != weight.shape or (x is not value and name not in moments):
            raise InputError(
                f"update must give the weight and the moments {list(moments)} in the shape {list(weight.shape)}, "
                f"but gives {name!r} in {list(x.shape)}"
            )
    nodes = {name: tracing.unwrap(trace, x.astype(weight.dtype)) for name, x in new.items()}
    return tracing.unwrap(trace, value.astype(weight.dtype)), nodes
