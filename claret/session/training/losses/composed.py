"""Losses that are made of other losses, of the user's own graph, or of the model itself."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, suggest
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.support import check_supported
from claret.runtime.lowering.tracer import Tracer
from claret.runtime.lowering.values import tensor
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import working_dtype
from claret.session.core.options import check_real
from claret.session.nn import functions as nn
from claret.session.nn import tracing
from claret.session.nn.tensor import Tensor, as_float, constant
from claret.session.training.losses.broadcasting import check_not_paired, check_not_repeated
from claret.session.training.losses.labels import Convention, same_but_for_ones
from claret.session.training.losses.standard import L1, MSE, Batch, Loss, Terms, value_of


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


@dataclass(frozen=True, eq=False)
class ModelOutput(Loss):
    """For a model whose output is its loss already. It takes no labels; the model has them among its inputs.

    Example:
        >>> loss = losses.ModelOutput(output="loss")
    """

    @property
    def needs_labels(self) -> bool:
        return False

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        return Terms(nn.sum(output), output.size)


@dataclass(frozen=True, eq=False)
class Standardized(Loss):
    """A loss on numbers that keeps its value, but has a gradient of the same size in any units of the labels.

    Args:
        spread: That of the labels, for each element of a sample's output.
    """

    predicts = "number"

    loss: Loss
    spread: ArrayLike

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        own = self.loss.terms(output, labels)
        spread = constant(np.asarray(self.spread), output.dtype)
        targets = nn.reshape(labels, output.shape).astype(output.dtype)
        if type(self.loss) in (MSE, L1):
            total = self.loss.terms(output / spread, targets / spread).total
        else:  # which may have settings in the labels' units, so it is divided by its rise over one spread
            far, near = (value_of(self.loss.terms(x, labels), "mean") for x in (targets + spread, targets))
            total = own.total / nn.where(far == near, 1, abs(far - near))
        return replace(own, total=tracing.apply(ir.straight_through, total, own.total))


@dataclass(frozen=True, eq=False)
class Custom(Loss):
    """A function of the output and the labels, written with `claret.nn`; or a Model with those two inputs.

    It gives a loss for each element, for each sample or for the whole batch, which `reduction` then combines. Other
    losses may be called inside it. A function of the output alone trains without labels. Labels of [N] serve
    for [N, 1], and the other way round; they are broadcast only if the function indexes or reshapes them first.

    Args:
        function: If it has the keyword-only parameters `outputs` or `inputs`, it gets all the model's, by name.
        labels: Names for several arrays of labels. `step` and the function then get them as a dict.

    Example:
        >>> cautious = losses.Custom(lambda y, labels: losses.CrossEntropy()(y, labels) + 0.01 * nn.mean(y**2))
        >>> loss = claret.TrainSession("model.onnx", cautious).step(x, labels)
    """

    function: Callable[..., Tensor] | Model
    labels: Sequence[str] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function) and not isinstance(self.function, Model):
            raise InputError(f"a custom loss needs a function or a Model, but gets {type(self.function).__name__}")
        if isinstance(self.labels, str) or (self.labels and isinstance(self.function, Model)):
            raise InputError(f"labels must be a list of names, and goes with a function, but is {self.labels!r}")

    @property
    def needs_labels(self) -> bool:
        if isinstance(self.function, Model):
            return True
        parameters = inspect.signature(self.function).parameters.values()
        kinds = [x.kind for x in parameters if x.name not in _batch_parts(self.function)]
        return len(kinds) != 1 or inspect.Parameter.VAR_POSITIONAL in kinds

    def label_names(self, output: str) -> list[str]:
        return list(self.labels) or super().label_names(output)

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        if self.labels or _batch_parts(self.function):
            raise InputError("a Custom loss that reads the whole batch cannot be called inside another")
        return self.batch_terms(Batch(output, labels if self.needs_labels else None, {}, {}))

    def batch_terms(self, batch: Batch) -> Terms:
        trace = tracing.trace_of(batch.output)
        earlier_calls = len(trace.loss_calls)
        if isinstance(self.function, Model):
            each = _run_model(self.function, batch.output, batch.labels)
        elif isinstance(batch.labels, Tensor):
            each = _call_with_fitting_labels(self.function, batch)
        else:
            each = _call(self.function, batch)
        convention = _convention_of(trace.loss_calls[earlier_calls:], tracing.node_of(batch.output))
        return Terms(nn.sum(as_float(each)), each.size, convention)


def _batch_parts(function: Callable[..., Tensor] | Model) -> list[str]:
    """Which of `inputs` and `outputs` a function asks for."""
    parameters = () if isinstance(function, Model) else inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind is x.KEYWORD_ONLY and x.name in ("inputs", "outputs")]


def _call(function: Callable[..., Tensor], batch: Batch) -> Tensor:
    arguments = [batch.output] if batch.labels is None else [batch.output, batch.labels]
    result = function(*arguments, **{name: getattr(batch, name) for name in _batch_parts(function)})
    if not isinstance(result, Tensor):
        raise InputError(f"a custom loss must return a claret.nn tensor, but gave {type(result).__name__}")
    return result


def _call_with_fitting_labels(function: Callable[..., Tensor], batch: Batch) -> Tensor:
    """The function's result, with the labels in the first of their shapes that it does not broadcast."""
    output = batch.output
    given = batch.labels
    if given.dtype.kind == "f" or given.shape == output.shape:
        given = given.astype(output.dtype)
    squeezed = (*given.shape[:1], *(extent for extent in given.shape[1:] if extent != 1))
    shapes = [given.shape, output.shape, squeezed, (*squeezed[:1], 1)]
    trace = tracing.trace_of(output)
    check_count = len(trace.context.checks)
    call_count = len(trace.loss_calls)
    errors = []
    for at, shape in enumerate(shapes):
        if shape in shapes[:at] or not same_but_for_ones(shape, given.shape):
            continue
        labels = nn.reshape(given, shape)
        try:
            result = _call(function, replace(batch, labels=labels))
            check_not_repeated(result, output, labels)
        except InputError as error:
            errors.append(error)
            del trace.context.checks[check_count:]
            del trace.loss_calls[call_count:]
        else:
            check_not_paired(result, output, labels)
            return result
    raise errors[0]


def _run_model(model: Model, output: Tensor, labels: Tensor) -> Tensor:
    if len(model.inputs) != 2:
        raise InputError(f"a loss's model needs two inputs, the output and the labels, but has {len(model.inputs)}")
    check_supported(model)
    given = {}
    for spec, x in zip(model.inputs, (output, labels), strict=True):
        declared = spec.shape or x.shape
        pairs = zip(declared[1:], x.shape[1:], strict=False)
        if len(declared) != x.ndim or any(isinstance(n, int) and n != m for n, m in pairs):
            raise InputError(f"the loss needs {spec.name!r} of shape {spec.shape_text}, but it has {list(x.shape)}")
        given[spec.name] = tracing.node_of(x.astype(working_dtype(spec.dtype)))
    trace = tracing.trace_of(output)
    tracer = Tracer(model.structure, trace.context, origin=ir.Origin("loss", "Custom"))
    return tracing.wrap(trace, tensor(tracer.run(model.structure.main, given)[0]))


def _convention_of(calls: list[tuple[Node, Convention]], output: Node) -> Convention:
    """The convention of a loss which the function calls. One on another tensor tells only of the labels."""
    own = [convention for given, convention in calls if given is output and convention != Convention()]
    ignored = [convention.ignore_index for _, convention in calls if convention.ignore_index is not None]
    return own[0] if own else Convention(ignore_index=ignored[0] if ignored else None)
