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
from claret.session.core.inference import LABELS
from claret.session.nn import tracing
from claret.session.nn.tensor import constant
from claret.session.training.losses.labels import Convention
from claret.session.training.losses.standard import Batch, Loss, value_of
from claret.symbolic import is_symbolic

# Names of claret's own inputs. No ONNX exporter puts a NUL in a name.
DRAWS, SCALE = "\0draws", "\0scale"

Updates = list[dict[StateName, Node]]


@dataclass(frozen=True)
class Objective:
    value: Node
    weight: Node  # of this batch in a mean over batches
    checks: list[Check]
    conventions: dict[str, Convention]  # by output
    outputs: dict[str, Node]  # that the losses give for metrics


def objective(
    parts: Mapping[str, tuple[Loss, float]],
    inputs: Mapping[str, Node],
    outputs: Mapping[str, Value],
    leaves: Mapping[str, Node],
    earlier: Mapping[str, Convention],
) -> Objective:
    trace = tracing.new_trace({name: x.shape for name, x in leaves.items() if is_symbolic(x.shape)})
    given, made = (
        {name: tracing.wrap(trace, x) for name, x in nodes.items() if isinstance(x, Node)}
        for nodes in (inputs, outputs)
    )
    conventions = {}
    extra: dict[str, Node] = {}
    values: list[Node] = []  # the running sum
    weights = []
    for name, (loss, factor) in parts.items():
        if name not in made or made[name].dtype.kind != "f":
            kind = made[name].dtype if name in made else "not a tensor"
            raise ModelError(f"the output {name!r} is {kind}, but a loss needs floats; name another with `output=`")
        trace.context.origin = Origin("loss", type(loss).__name__)
        with ir.originating(trace.context.origin):
            labels = {key: tracing.wrap(trace, leaves[LABELS + key]) for key in loss.label_names(name)}
            batch = Batch(made[name], labels[name] if list(labels) == [name] else labels or None, made, given)
            loss = loss.after(earlier.get(name, Convention()), batch.output, labels.get(name, batch.output))
            terms = loss.batch_terms(batch)
            value = tracing.unwrap(trace, value_of(terms, loss.reduction)) * factor
            values.append(value + ir.cast(values[-1], value.dtype) if values else value)
            conventions[name] = terms.convention
            extra |= {key: tracing.unwrap(trace, x) for key, x in terms.outputs.items()}
            count = tracing.unwrap(trace, constant(terms.count, value.dtype))
            if loss.reduction == "sum":
                weights.append(ir.constant(1, FLOAT32))
            elif uniform_value(count) == 1:  # one number for the whole batch
                weights.append(ir.constant(next((x.shape[0] for x in leaves.values() if x.ndim), 1), FLOAT32))
            else:
                weights.append(count)
    return Objective(values[-1], weights[0], trace.context.checks, conventions, extra)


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
