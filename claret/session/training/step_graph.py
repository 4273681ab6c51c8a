"""The parts that turn a model's trace into a training step: loss, checks on the gradients, and the update."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from claret.errors import ModelError, NonFiniteError
from claret.geometry import FLOAT32, INT32, Array, DType
from claret.runtime import ir
from claret.runtime.ir import Check, Node, Origin
from claret.runtime.ir.indexing import SCATTER
from claret.runtime.ir.views import PERMUTE, RESHAPE
from claret.runtime.plan.state import StateStore
from claret.session.training.losses import Loss
from claret.session.training.optimizers import Optimizer

# Names of claret's own inputs and state. No ONNX exporter puts a NUL in a name.
LABELS, STEP = "\0labels", "\0step"


@dataclass(frozen=True)
class Objective:
    value: Node
    weight: Node  # of this batch in a mean over batches
    checks: list[Check]


def step_counter() -> Node:
    """How many updates have been made."""
    return ir.state(STEP, (), INT32)


def settings_name(dtype: DType) -> str:
    return f"\0settings/{dtype}"


def objective(loss: Loss, name: str, output: Node, labels: Array) -> Objective:
    if output.dtype.kind != "f":
        raise ModelError(f"the output {name!r} is {output.dtype}, but a loss needs floats; name another with `output=`")
    with ir.originating(Origin("loss", type(loss).__name__)):
        terms = loss.terms(output, ir.placeholder(LABELS, labels.shape, labels.dtype))
        if loss.reduction == "sum":
            return Objective(terms.total, ir.constant(1, FLOAT32), terms.checks)
        return Objective(terms.total / terms.count, terms.count, terms.checks)


def finite_checks(loss: Node, gradients: Mapping[str, Node], statistics: list[dict[str, Node]]) -> list[Check]:
    advice = "nothing was changed. Check the data for NaN, infinity or huge values, or lower the learning rate"
    values = {"the loss": loss} | {f"the gradient of {name!r}": value for name, value in gradients.items()}
    values |= {f"the statistic {name!r}": value for update in statistics for name, value in update.items()}
    return [_finite(value, f"{what} is NaN or infinite; {advice}") for what, value in values.items()]


def _finite(value: Node, message: str) -> Check:
    # Looking past rearrangements lets the check share the kernel that makes the values.
    while value.op in (RESHAPE, PERMUTE, SCATTER):
        value = value.inputs[0]
    with ir.originating(value.origin):
        return Check(ir.non_finite(value), lambda _: NonFiniteError(message))


def optimizer_updates(
    optimizer: Optimizer, weights: Mapping[str, Node], gradients: Mapping[str, Node], store: StateStore
) -> list[dict[str, Node]]:
    """The next value of each weight with its moments, and of the step counter. New moments are added to the store."""
    with ir.originating(Origin("optimizer", type(optimizer).__name__)):
        step, setting_names = step_counter() + 1, list(optimizer.settings())
        updates = [{STEP: step}]
        for name, gradient in gradients.items():
            weight = weights[name]
            vector = ir.state(settings_name(weight.dtype), (len(setting_names),), weight.dtype)
            settings = {setting: ir.select(vector, 0, at) for at, setting in enumerate(setting_names)}
            keys = {moment: f"\0{moment}/{name}" for moment in optimizer.moment_names()}
            store.assign({key: np.zeros(weight.shape, weight.dtype) for key in keys.values() if key not in store})
            moments = {moment: ir.state(key, weight.shape, weight.dtype) for moment, key in keys.items()}
            value, new_moments = optimizer.update(weight, gradient, moments, settings, ir.cast(step, weight.dtype))
            updates.append({name: value} | {keys[moment]: new for moment, new in new_moments.items()})
    return updates
