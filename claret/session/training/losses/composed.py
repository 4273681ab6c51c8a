"""Losses that are made of other losses, of the user's own graph, or of the model itself."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

from claret.errors import InputError, ModelError, suggest
from claret.geometry import Array, Shape
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import Probe
from claret.runtime.lowering import tracer
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.support import check_supported
from claret.runtime.lowering.values import tensor
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import working_dtype
from claret.session.core.options import check_real
from claret.session.nn.graph import OPSET, Input, Tensor, Writer, build_with, tensors_behind
from claret.session.training.losses.labels import Convention, same_but_for_ones
from claret.session.training.losses.standard import Loss, Terms
from claret.symbolic import specialize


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
    losses may be called inside it. A function of the output alone trains without labels. Labels of [N] serve
    for [N, 1], and the other way round; they are broadcast only if the function indexes or reshapes them first.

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
            inputs, result = self._call(model, output, labels)
            labels = ir.reshape(labels, cast(Shape, inputs[1].shape))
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
        convention = _convention_of(writer.loss_calls, output)
        return Terms(ir.total(each), ir.constant(each.size, each.dtype), context.checks, convention)

    def _call(self, function: Callable[..., Tensor], output: Node, labels: Node) -> tuple[list[Tensor], Tensor]:
        """The function's inputs and result, with the labels in the first of their shapes that it does not broadcast."""
        output_shape, given = specialize(output.shape), specialize(labels.shape)
        squeezed = (*given[:1], *(extent for extent in given[1:] if extent != 1))
        shapes = [
            shape for shape in (given, output_shape, squeezed, (*squeezed[:1], 1)) if same_but_for_ones(shape, given)
        ]
        errors = []
        for shape in dict.fromkeys(shapes):
            inputs = [Input("output", output_shape, output.dtype), Input("labels", shape, labels.dtype)]
            try:
                if not isinstance(result := function(*inputs[: 1 + self.needs_labels]), Tensor):
                    raise InputError(f"a custom loss must return a claret.nn tensor, but gave {type(result).__name__}")
                _check_not_repeated(result, *inputs)
            except InputError as error:
                errors.append(error)
            else:
                _check_not_paired(result, *inputs)
                return inputs, result
        raise errors[0]


def _check_not_repeated(result: Tensor, output: Tensor, labels: Tensor) -> None:
    """Refuse a function that repeats the labels to fit the output, unless it has indexed or reshaped them itself."""
    from_output = _made_from(output, result)
    like_labels = _made_from(labels, result, lambda x: x.is_elementwise and x.shape == labels.shape)
    like_labels -= from_output
    for x in tensors_behind([result]):
        if x.is_elementwise and x in from_output and x.size > labels.size and not like_labels.isdisjoint(x.sources):
            raise _broadcast_error(labels, x)


def _check_not_paired(result: Tensor, output: Tensor, labels: Tensor) -> None:
    """Refuse a function that pairs each label with every sample for want of an axis, as [N] does with [N, 1]."""
    from_output, from_labels = _made_from(output, result), _made_from(labels, result)
    for x in tensors_behind([result]):
        grows = x.is_elementwise and x.size > max(y.size for y in x.sources)
        ranks = {y.ndim for y in x.sources if y in from_output or y in from_labels} - {0}
        if grows and len(ranks) > 1 and x in from_output and x in from_labels:
            raise _broadcast_error(labels, x)
    if result.size > max(output.size, labels.size) and not same_but_for_ones(
        cast(Shape, output.shape), cast(Shape, labels.shape)
    ):
        raise _broadcast_error(labels, result)


def _made_from(source: Tensor, result: Tensor, through: Callable[[Tensor], bool] = lambda _: True) -> set[Tensor]:
    found = {source}
    for x in tensors_behind([result]):
        if through(x) and not found.isdisjoint(x.sources):
            found.add(x)
    return found


def _broadcast_error(labels: Tensor, to: Tensor) -> InputError:
    return InputError(
        f"the loss would broadcast the labels {list(labels.shape)} to {list(to.shape)}; give them their axes in the "
        "function, as in labels[:, None]"
    )


def _convention_of(calls: list[tuple[Node, Convention]], output: Node) -> Convention:
    """That of a loss which the function calls. One that gets anything but the output tells only of the labels."""
    own = [convention for given, convention in calls if given is output and convention != Convention()]
    ignored = [convention.ignore_index for _, convention in calls if convention.ignore_index is not None]
    return own[0] if own else Convention(ignore_index=ignored[0] if ignored else None)


def _refuse(_: Node) -> Array:
    raise ModelError("the shapes in a loss cannot depend on its data")
