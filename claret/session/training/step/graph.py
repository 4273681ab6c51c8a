"""The parts that turn a model's trace into a training step: the loss, and checks on the gradients."""

from collections.abc import Mapping
from dataclasses import dataclass

from claret.errors import ModelError, NonFiniteError
from claret.geometry import FLOAT32
from claret.runtime import ir
from claret.runtime.ir import Check, Node, Origin
from claret.runtime.ir.indexing import SCATTER
from claret.runtime.ir.leaves import StateName
from claret.runtime.ir.views import PERMUTE, RESHAPE, before_views, uniform_value
from claret.runtime.lowering.values import Value
from claret.session.core.core import LABELS
from claret.session.training.losses.labels import Convention
from claret.session.training.losses.standard import Loss

# Names of claret's own inputs. No ONNX exporter puts a NUL in a name.
DRAWS, SCALE = "\0draws", "\0scale"

Updates = list[dict[StateName, Node]]


@dataclass(frozen=True)
class Objective:
    value: Node
    weight: Node  # of this batch in a mean over batches
    checks: list[Check]
    conventions: dict[str, Convention]  # by output


def objective(
    parts: Mapping[str, tuple[Loss, float]],
    outputs: Mapping[str, Value],
    leaves: Mapping[str, Node],
    earlier: Mapping[str, Convention],
) -> Objective:
    conventions = {}
    values, weights, checks = list[Node](), [], []
    for name, (loss, factor) in parts.items():
        if not isinstance(output := outputs[name], Node) or output.dtype.kind != "f":
            kind = output.dtype if isinstance(output, Node) else "not a tensor"
            raise ModelError(f"the output {name!r} is {kind}, but a loss needs floats; name another with `output=`")
        with ir.originating(Origin("loss", type(loss).__name__)):
            labels = leaves[LABELS + name] if loss.needs_labels else output
            terms = loss.after(earlier.get(name, Convention()), output, labels).terms(output, labels)
            conventions[name] = terms.convention
            count = ir.where(terms.count > 0, terms.count, 1)  # where every label is ignored, the loss is 0
            value = (terms.total if loss.reduction == "sum" else terms.total / count) * factor
            values.append(value + ir.cast(values.pop(), value.dtype) if values else value)
            if loss.reduction == "sum":
                weights.append(ir.constant(1, FLOAT32))
            elif uniform_value(terms.count) == 1:  # one number for the whole batch
                weights.append(ir.constant(next((x.shape[0] for x in leaves.values() if x.ndim), 1), FLOAT32))
            else:
                weights.append(terms.count)
            checks += terms.checks
    return Objective(values[0], weights[0], checks, conventions)


def finite_checks(loss: Node | None, gradients: Mapping[str, Node], statistics: Updates, skip: bool) -> list[Check]:
    """With `skip`, a failure is no error: the step only changes nothing."""
    advice = "nothing was changed. Check the data for NaN, infinity or huge values, or lower the learning rate"
    values = {"the loss": loss} if loss else {}
    values |= {f"the gradient of {name!r}": value for name, value in gradients.items()}
    values |= {f"the statistic {name!r}": value for update in statistics for name, value in update.items()}
    return [_finite(value, "" if skip else f"{what} is NaN or infinite; {advice}") for what, value in values.items()]


def _finite(value: Node, message: str) -> Check:
    source = _before_rearranging(value)
    with ir.originating(source.origin):
        return Check(ir.non_finite(source), lambda _: NonFiniteError(message) if message else None)


def _before_rearranging(value: Node) -> Node:
    """A check on this can share the kernel that makes the values."""
    while value.op in (RESHAPE, PERMUTE, SCATTER):
        value = value.inputs[0]
    if value.op.name == "multiply" and not (factor := before_views(value.inputs[1])).ndim:  # as by the loss scale
        with ir.originating(value.origin):
            return _before_rearranging(value.inputs[0]) * factor
    return value
