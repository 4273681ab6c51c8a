"""Losses that are made of other losses, of the user's own graph, or of the model itself."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from claret.errors import InputError, ModelError, suggest
from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import Probe
from claret.runtime.lowering import tracer
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.support import check_supported
from claret.runtime.lowering.values import tensor
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import working_dtype
from claret.session.building.graph import OPSET, Input, Tensor, Writer, build_with
from claret.session.core.options import check_real
from claret.session.training.labels import same_but_for_ones
from claret.session.training.losses import Loss, Terms
from claret.symbolic import fixed


@dataclass(frozen=True, eq=False)
class WeightedSum(Loss):
    """A loss for each of several outputs, by name. Labels are a dict with the same names. Weights default to 1.

    Example:
        >>> loss = losses.WeightedSum({"kind": losses.CrossEntropy(), "box": losses.L1()}, {"box": 0.5})
    """

    losses: Mapping[str, Loss]
    weights: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.losses, Mapping) or not self.losses:
            raise InputError(f"losses must be a dict from output names to losses, but is {self.losses!r}")
        if strays := [x for x in self.losses.values() if not isinstance(x, Loss) or isinstance(x, WeightedSum)]:
            raise InputError(f"each of the losses must be a loss on one output, but one is {strays[0]!r}")
        for name, weight in self.weights.items():
            check_real(f"the weight of {name!r}", weight)
            if name not in self.losses:
                raise InputError(f"there is a weight for {name!r}, but no loss; {suggest(name, self.losses)}")

    def parts(self) -> list[tuple[Loss, float]]:
        return [(replace(loss, output=name), self.weights.get(name, 1.0)) for name, loss in self.losses.items()]

    def terms(self, output: Node, labels: Node) -> Terms:
        raise InputError("a WeightedSum has no single output; use its parts")


@dataclass(frozen=True, eq=False)
class ModelOutput(Loss):
    """For a model whose output is its loss already. It takes no labels; the model has them among its inputs.

    Example:
        >>> loss = losses.ModelOutput(output="loss")
    """

    @property
    def needs_labels(self) -> bool:
        return False

    def terms(self, output: Node, labels: Node) -> Terms:
        return Terms(ir.total(output), ir.constant(output.size, output.dtype))


@dataclass(frozen=True, eq=False)
class Custom(Loss):
    """A function of the output and the labels, written with `claret.nn`; or a Model with those two inputs.

    It gives a loss for each element, for each sample or for the whole batch, which `reduction` then combines. Other
    losses may be called inside it. A function of the output alone trains without labels.

    Example:
        >>> cautious = losses.Custom(lambda y, labels: losses.CrossEntropy()(y, labels) + 0.01 * nn.mean(y**2))
        >>> loss = claret.TrainSession("model.onnx", cautious).step(x, labels)
    """

    function: Callable[..., Tensor] | Model

    @property
    def needs_labels(self) -> bool:
        return (
            isinstance(self.function, Model)
            or len(parameters := inspect.signature(self.function).parameters) != 1
            or any(x.kind is x.VAR_POSITIONAL for x in parameters.values())
        )

    def terms(self, output: Node, labels: Node) -> Terms:
        model, writer = self.function, Writer(OPSET, seed=0)
        writer.lowerings = calls = dict[str, Any]()
        if not isinstance(model, Model):
            if labels.dtype.kind == "f" or labels.shape == output.shape:
                labels = ir.cast(labels, output.dtype)
            inputs = [Input(name, fixed(x.shape), x.dtype) for name, x in (("output", output), ("labels", labels))]
            if not isinstance(result := model(*inputs[: 1 + self.needs_labels]), Tensor):
                raise InputError(f"a custom loss must return a claret.nn tensor, but gave {type(result).__name__}")
            if result.size > max(output.size, labels.size) and not same_but_for_ones(output.shape, labels.shape):
                raise InputError(
                    f"the loss broadcast the labels {list(labels.shape)} over the output {list(output.shape)}"
                )
            model = build_with(writer, inputs, result)
        if len(model.inputs) != 2:
            raise InputError(f"a loss's model needs two inputs, the output and the labels, but has {len(model.inputs)}")
        check_supported(model)
        given = {
            spec.name: ir.cast(x, working_dtype(spec.dtype))
            for spec, x in zip(model.inputs, (output, labels), strict=True)
        }
        for spec, x in zip(model.inputs, given.values(), strict=True):
            declared = spec.shape or x.shape
            if len(declared) != x.ndim or any(
                isinstance(n, int) and n != m for n, m in zip(declared[1:], x.shape[1:], strict=True)
            ):
                raise InputError(f"the loss needs {spec.name!r} of shape {spec.shape_text}, but it has {list(x.shape)}")
        context = Context(Probe(_refuse, _refuse))
        each = tensor(
            *tracer.Tracer(
                model.structure, context, lambda op, own: calls.get(op.name, own), origin=ir.Origin("loss", "Custom")
            ).run(model.structure.main, given)[:1]
        )
        return Terms(ir.total(each), ir.constant(each.size, each.dtype), context.checks)


def _refuse(_: Node) -> Array:
    raise ModelError("the shapes in a loss cannot depend on its data")
