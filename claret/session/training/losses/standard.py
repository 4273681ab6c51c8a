"""The base of all losses, and the usual ones. They are written in `nn`, and join the model's graph on its device."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError
from claret.geometry import INT32
from claret.runtime.ir.probabilities import log_probabilities, logits_of_sigmoid, softmax_axes
from claret.session.core.arrays import as_array
from claret.session.core.options import check_real
from claret.session.nn import functions as nn
from claret.session.nn import tracing
from claret.session.nn.tensor import Tensor, constant
from claret.session.nn.tracing import reject
from claret.session.training.losses.labels import Convention, class_axis, fitting_axes, same_but_for_ones
from claret.session.training.losses.output_axes import likely_class_axis

Predicted = Literal["class", "binary", "number"] | None


@dataclass(frozen=True)
class Terms:
    """What a loss gives. Its mean is `total / count`; the two are kept apart so that batches combine exactly."""

    total: Tensor
    count: Tensor | int
    convention: Convention = field(default_factory=Convention)
    outputs: Mapping[str, Tensor] = field(default_factory=dict)  # those of the loss's `extra_outputs`


@dataclass(frozen=True)
class Batch:
    """All that a loss may read, as `nn` tensors.

    Attributes:
        output: The loss's own output.
        labels: Its labels, or a dict of them if `label_names` has others than the output's name. None without any.
        outputs: All the model's outputs, by name.
        inputs: All its inputs.
    """

    output: Tensor
    labels: Any
    outputs: Mapping[str, Tensor]
    inputs: Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class Loss:
    """The base of all losses. One may be called on `nn` tensors, inside another loss.

    For a loss of your own, write `terms` with `claret.nn`, or `batch_terms` if it needs more than one output.
    Its class may set `predicts` to "class", "binary" or "number". `claret.train` then chooses the head, the metrics and
    the scaling as it does for `CrossEntropy`, `BCEWithLogits` or `MSE`.

    Args:
        reduction: "mean" or "sum".
        output: The model's output to compare with the labels. By default the first.

    Example:
        >>> class Hinge(losses.Loss):
        ...     def terms(self, output, labels):
        ...         return losses.Terms(nn.sum(nn.relu(1 - output * labels)), output.size)
        >>> loss = claret.TrainSession("model.onnx", Hinge()).step(x, np.eye(3)[labels] * 2 - 1)
    """

    predicts: ClassVar[Predicted] = None
    extra_outputs: ClassVar[tuple[str, ...]] = ()  # tensors of its own that a metric may name as its `output`
    uses_dropout: ClassVar[bool] = True  # False turns the model's dropout off in training

    _: KW_ONLY
    reduction: Literal["mean", "sum"] = "mean"
    output: str | None = None

    def __post_init__(self) -> None:
        if self.reduction not in ("mean", "sum"):
            raise InputError(
                f"reduction must be 'mean' or 'sum', since a step needs one number, not {self.reduction!r}"
            )

    @property
    def needs_labels(self) -> bool:
        """Whether `step` and `fit` must be given labels."""
        return True

    def label_names(self, output: str) -> list[str]:
        """The keys of its labels, when they are given as a dict. By default that is its output's name."""
        return [output] if self.needs_labels else []

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        """The loss of one output. Labels are int32, or floats; a loss without any gets its output again."""
        raise InputError(f"a {type(self).__name__} is no loss of a single output, since it has no `terms`")

    def batch_terms(self, batch: Batch) -> Terms:
        """The loss of a batch. By default it is the `terms` of its own output."""
        return self.terms(batch.output, batch.output if batch.labels is None else batch.labels)

    def after(self, earlier: Convention, output: Tensor, labels: Tensor) -> Self:
        """This loss, with what an earlier batch has shown and this one leaves open."""
        return self

    def __call__(self, output: Tensor, labels: Tensor | None = None) -> Tensor:
        """Its value, inside another loss."""
        labels = output if labels is None and not self.needs_labels else labels
        if not isinstance(output, Tensor) or not isinstance(labels, Tensor):
            raise InputError("a loss is called on claret.nn tensors, inside a losses.Custom; for arrays use `evaluate`")
        trace = tracing.trace_of(output, labels)
        given, wanted = (tracing.wrap(trace, tracing.unwrap(trace, x)) for x in (output, labels))
        terms = self.terms(given, wanted.astype(output.dtype if labels.dtype.kind == "f" else INT32))
        trace.loss_calls.append((tracing.node_of(given), terms.convention))
        return tracing.wrap(trace, tracing.unwrap(trace, value_of(terms, self.reduction)), [output, labels])

    def parts(self) -> list[tuple["Loss", float]]:
        """The losses on single outputs that make up this one, with their factors."""
        return [(self, 1.0)]


def value_of(terms: Terms, reduction: str) -> Tensor:
    """The sum or the mean. Where every label is ignored, the mean is 0."""
    if not isinstance(terms, Terms) or not isinstance(terms.total, Tensor) or terms.total.ndim:
        raise InputError(f"a loss must give losses.Terms whose total is one number, but gives {terms!r}")
    if reduction == "sum":
        return terms.total
    count = constant(terms.count, terms.total.dtype)
    return terms.total / nn.where(count > 0, count, 1)


@dataclass(frozen=True, eq=False)
class _Pointwise(Loss, ABC):
    """A loss with one label for each element of the output."""

    predicts: ClassVar[Predicted] = "number"

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        if not same_but_for_ones(output.shape, labels.shape):
            raise InputError(f"labels must have the output's shape {list(output.shape)}, but have {list(labels.shape)}")
        targets = nn.reshape(labels, output.shape).astype(output.dtype)
        return Terms(nn.sum(self._each(output, targets)), output.size, Convention(threshold=self._threshold(output)))

    @abstractmethod
    def _each(self, output: Tensor, targets: Tensor) -> Tensor: ...

    def _threshold(self, output: Tensor) -> float | None:
        return None


@dataclass(frozen=True, eq=False)
class MSE(_Pointwise):
    """Squared error.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.MSE(reduction="sum")).step(x, np.zeros((12, 3)))
    """

    def _each(self, output: Tensor, targets: Tensor) -> Tensor:
        return (output - targets) * (output - targets)


@dataclass(frozen=True, eq=False)
class L1(_Pointwise):
    """Absolute error.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.L1()).step(x, np.zeros((12, 3)))
    """

    def _each(self, output: Tensor, targets: Tensor) -> Tensor:
        return abs(output - targets)


@dataclass(frozen=True, eq=False)
class SmoothL1(_Pointwise):
    """Squared error within `beta` of the label, and absolute error beyond.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.SmoothL1(beta=0.5)).step(x, np.zeros((12, 3)))
    """

    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("beta", self.beta)

    def _each(self, output: Tensor, targets: Tensor) -> Tensor:
        error = abs(output - targets)
        if not self.beta:
            return error
        return nn.where(error < self.beta, error * error * (0.5 / self.beta), error - 0.5 * self.beta)


@dataclass(frozen=True, eq=False)
class BinaryCrossEntropy(_Pointwise):
    """Binary cross-entropy for an output of probabilities. Logarithms stop at -100, so it is finite at 0 and 1.

    Args:
        weight: A factor for each element.

    Example:
        >>> loss = losses.BinaryCrossEntropy(reduction="sum")
    """

    predicts = "binary"

    weight: ArrayLike | None = None

    def _each(self, output: Tensor, targets: Tensor) -> Tensor:
        _check_probabilities(targets, "labels must be from 0 to 1")
        _check_probabilities(output, "BinaryCrossEntropy needs outputs from 0 to 1 (use BCEWithLogits for logits)")
        above_zero = output >= float(np.finfo(np.float32).tiny)
        below_one = output < 1
        log_yes = nn.where(above_zero, nn.log(nn.where(above_zero, output, 1)), -100)
        log_no = nn.where(below_one, nn.log1p(-nn.where(below_one, output, 0)), -100)
        return _apply_weight(-(targets * log_yes + (1 - targets) * log_no), self.weight, "weight")

    def _threshold(self, output: Tensor) -> float:
        return 0.5


@dataclass(frozen=True, eq=False)
class BCEWithLogits(_Pointwise):
    """Binary cross-entropy for an output of logits. If the model ends in Sigmoid, the logits behind it are used.

    Args:
        weight: A factor for each element.
        pos_weight: A factor for each class's positive labels.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.BCEWithLogits()).step(x, np.eye(3)[labels])
    """

    predicts = "binary"

    weight: ArrayLike | None = None
    pos_weight: ArrayLike | None = field(default=None, kw_only=True)

    def _each(self, output: Tensor, targets: Tensor) -> Tensor:
        logits = tracing.apply(lambda x: logits_of_sigmoid(x) or x, output)
        positive = _apply_weight(targets, self.pos_weight, "pos_weight")
        return _apply_weight(
            positive * nn.softplus(-logits) + (1 - targets) * nn.softplus(logits), self.weight, "weight"
        )

    def _threshold(self, output: Tensor) -> float:
        return 0.5 if logits_of_sigmoid(tracing.node_of(output)) else 0.0


@dataclass(frozen=True, eq=False)
class NLL(Loss):
    """Negative log-likelihood, for an output of log-probabilities.

    Args:
        weight: A factor for each class.
        ignore_index: A label that does not count.
        axis: That of the classes. By default 1 or the last, as the labels' shape or else the model shows.

    Example:
        >>> loss = losses.NLL(weight=[1.0, 2.0, 0.5])
    """

    predicts = "class"

    weight: ArrayLike | None = None
    _: KW_ONLY
    ignore_index: int = -100
    axis: int | None = None

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        return self._terms(output, labels, self._class_axis(output, labels), 0)

    def after(self, earlier: Convention, output: Tensor, labels: Tensor) -> Self:
        is_open = earlier.axis is not None and len(fitting_axes(output.shape, labels.shape, self.axis)) > 1
        return replace(self, axis=earlier.axis) if is_open else self

    def _class_axis(self, output: Tensor, labels: Tensor) -> int:
        if len(axes := fitting_axes(output.shape, labels.shape, self.axis)) == 1:
            return axes[0]
        node = tracing.node_of(output)
        if labels.shape == output.shape and len(softmax_axes(node)) > 1:  # a heat map, whose channels count apart
            return 1
        return class_axis(output.shape, labels.shape, likely=likely_class_axis(node))

    def _terms(self, logarithms: Tensor, labels: Tensor, axis: int, smoothing: float) -> Terms:
        shape = logarithms.shape
        dtype = logarithms.dtype
        classes = shape[axis]
        weights: Tensor | int = 1
        if self.weight is not None:
            if (given := as_array(self.weight, "weight")).shape != (classes,):
                raise InputError(
                    f"weight must have one value for each of {classes} classes, but has {list(given.shape)}"
                )
            weights = constant(given.reshape(-1, *[1] * (len(shape) - 1 - axis)), dtype)

        count: Tensor | int
        if labels.shape == shape:
            if classes == 1:
                raise InputError(f"the output {list(shape)} has one class; use BCEWithLogits or BinaryCrossEntropy")
            _check_probabilities(labels, "labels of the output's shape must be probabilities, from 0 to 1")
            targets = labels.astype(dtype) * (1 - smoothing) + smoothing / classes
            count = math.prod(shape) // classes
        else:
            labels = nn.reshape(labels, (*shape[:axis], 1, *shape[axis + 1 :]))
            indices = labels.astype(INT32)
            counted = labels != self.ignore_index
            hits = ((tracing.positions(logarithms, axis) == indices) & counted).astype(dtype)
            targets = hits * (1 - smoothing) + counted.astype(dtype) * (smoothing / classes) if smoothing else hits
            count = nn.sum(counted.astype(dtype) if self.weight is None else hits * weights)
            valid = (labels >= 0) & (labels < classes) & (indices.astype(labels.dtype) == labels)
            reject(counted & ~valid, labels, f"labels must be class indices from 0 to {classes - 1}")
        # A class that is masked with -inf, and not asked for, must add 0 rather than NaN.
        products = nn.where(targets == 0, 0, logarithms * targets * weights)
        return Terms(-nn.sum(products), count, Convention(axis, self.ignore_index))


@dataclass(frozen=True, eq=False)
class CrossEntropy(NLL):
    """For an output of logits. If the model ends in a Softmax over the classes, that is not applied again.

    Labels are class indices, or probabilities of the output's shape. It also takes the arguments of `NLL`.

    Args:
        label_smoothing: The share of each label that is spread over all classes.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.CrossEntropy(label_smoothing=0.1)).step(x, labels)
    """

    label_smoothing: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("label_smoothing", self.label_smoothing, at_most=1)

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        axis = self._class_axis(output, labels)
        normalized = softmax_axes(tracing.node_of(output))
        is_heat_map = labels.shape == output.shape and normalized  # whose Softmax runs over its pixels
        if axis in normalized or is_heat_map:
            logarithms = tracing.apply(lambda x: log_probabilities(x, axis), output)
        else:
            logarithms = nn.log_softmax(output, axis)
        return self._terms(logarithms, labels, axis, self.label_smoothing)


@dataclass(frozen=True, eq=False)
class Contrastive(Loss):
    """For embeddings of pairs, with no labels: each first text should be nearer to its second than to the others'.

    A batch holds all the first texts, and then their seconds in the same order. The loss is the cross-entropy of their
    cosine similarities times `scale`, as in sentence-transformers' MultipleNegativesRankingLoss.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.Contrastive()).step(np.vstack([x, x + 0.1]))
    """

    scale: float = 20.0

    @property
    def needs_labels(self) -> bool:
        return False

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        if output.ndim != 2 or output.shape[0] % 2:
            raise InputError(f"Contrastive needs an even number of embeddings, but the output is {list(output.shape)}")
        count = output.shape[0] // 2
        directions = output / nn.sqrt(nn.maximum(nn.sum(output * output, 1, keepdims=True), 1e-24))
        logarithms = nn.log_softmax(directions[:count] @ directions[count:].T * check_real("scale", self.scale))
        is_pair = tracing.positions(logarithms, 0) == tracing.positions(logarithms, 1)
        return Terms(-nn.sum(nn.where(is_pair, logarithms, 0)), count)


def losses_by_name() -> dict[str, type[Loss]]:
    """This file's losses by their names for `--loss`, such as "bce-with-logits"."""
    return {
        re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name).lower(): kind
        for name, kind in globals().items()
        if isinstance(kind, type) and issubclass(kind, Loss) and kind is not Loss and not name.startswith("_")
    }


def predicts(loss: Loss | None) -> Predicted:
    return None if loss is None else loss.predicts


def _check_probabilities(values: Tensor, problem: str) -> None:
    reject((values < 0) | (values > 1), values, problem)


def _apply_weight(x: Tensor, weight: ArrayLike | None, name: str) -> Tensor:
    if weight is None:
        return x
    factors = as_array(weight, name)
    pairs = zip(factors.shape[::-1], x.shape[::-1], strict=False)
    if factors.ndim > x.ndim or any(given not in (1, extent) for given, extent in pairs):
        raise InputError(f"{name} does not fit the output: cannot broadcast {list(factors.shape)} to {list(x.shape)}")
    return x * factors
