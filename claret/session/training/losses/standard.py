"""Losses, as graphs that join the model's, so that they run on its device."""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError
from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir import Check, Node
from claret.runtime.ir.probabilities import log_probabilities, logits_of_sigmoid, softmax_axes
from claret.runtime.lowering.context import Context
from claret.session.core.arrays import as_array
from claret.session.core.options import check_real
from claret.session.nn.graph import Tensor, Writer
from claret.session.training.losses.labels import Convention, class_axis, fitting_axes, same_but_for_ones
from claret.session.training.losses.output_axes import likely_class_axis


@dataclass(frozen=True)
class Terms:
    """The mean loss is `total / count`. They are kept apart so that batches combine exactly."""

    total: Node
    count: Node
    checks: list[Check] = field(default_factory=list)
    convention: Convention = field(default_factory=Convention)


@dataclass(frozen=True, eq=False)
class Loss(ABC):
    """The base of all losses. One may be called on `nn` tensors, inside a `Custom` loss.

    Args:
        reduction: "mean" or "sum".
        output: The model's output to compare with the labels. By default the first.
    """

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

    @abstractmethod
    def terms(self, output: Node, labels: Node) -> Terms:
        """Labels are int32, or of the output's type."""

    def after(self, earlier: Convention, output: Node, labels: Node) -> Self:
        """This loss, with what an earlier batch has shown and this one leaves open."""
        return self

    def __call__(self, output: Tensor, labels: Tensor | None = None) -> Tensor:
        """Its value, inside the function of a `losses.Custom`."""

        def lower(writer: Writer, context: Context, given: Node, wanted: Node) -> Node:
            terms = self.terms(given, ir.cast(wanted, given.dtype if wanted.dtype.kind == "f" else INT32))
            context.checks += terms.checks
            writer.loss_calls.append((given, terms.convention))
            return terms.total if self.reduction == "sum" else terms.total / ir.where(terms.count > 0, terms.count, 1)

        def emit(writer: Writer, *names: str) -> str:
            if writer.lowerings is None:
                raise InputError("a loss can be called only inside the function of a losses.Custom")
            writer.lowerings[name := writer.node("Sum", *names)] = functools.partial(lower, writer)
            return name

        sources = (output, output if labels is None and not self.needs_labels else labels)
        if not all(isinstance(x, Tensor) for x in sources):
            raise InputError("a loss is called on claret.nn tensors, inside a losses.Custom; for arrays use `evaluate`")
        return Tensor((), output.dtype, cast(tuple[Tensor, ...], sources), emit)

    def parts(self) -> list[tuple["Loss", float]]:
        """The losses on single outputs that make up this one, with their factors."""
        return [(self, 1.0)]


@dataclass(frozen=True, eq=False)
class _Pointwise(Loss):
    """A loss with one label for each element of the output."""

    def terms(self, output: Node, labels: Node) -> Terms:
        if not same_but_for_ones(output.shape, labels.shape):
            raise InputError(f"labels must have the output's shape {list(output.shape)}, but have {list(labels.shape)}")
        targets = ir.cast(ir.reshape(labels, output.shape), output.dtype)
        count = ir.constant(output.size, output.dtype)
        convention = Convention(threshold=self._threshold(output))
        return Terms(ir.total(self._each(output, targets)), count, self._checks(output, targets), convention)

    @abstractmethod
    def _each(self, output: Node, targets: Node) -> Node: ...

    def _checks(self, output: Node, targets: Node) -> list[Check]:
        return []

    def _threshold(self, output: Node) -> float | None:
        return None


@dataclass(frozen=True, eq=False)
class MSE(_Pointwise):
    """Squared error.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.MSE(reduction="sum")).step(x, np.zeros((12, 3)))
    """

    def _each(self, output: Node, targets: Node) -> Node:
        return (output - targets) * (output - targets)


@dataclass(frozen=True, eq=False)
class L1(_Pointwise):
    """Absolute error.

    Example:
        >>> loss = claret.TrainSession("model.onnx", losses.L1()).step(x, np.zeros((12, 3)))
    """

    def _each(self, output: Node, targets: Node) -> Node:
        return ir.absolute(output - targets)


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

    def _each(self, output: Node, targets: Node) -> Node:
        error = ir.absolute(output - targets)
        if not self.beta:
            return error
        return ir.where(error < self.beta, error * error * (0.5 / self.beta), error - 0.5 * self.beta)


@dataclass(frozen=True, eq=False)
class BinaryCrossEntropy(_Pointwise):
    """Binary cross-entropy for an output of probabilities. Logarithms stop at -100, so it is finite at 0 and 1.

    Args:
        weight: A factor for each element.

    Example:
        >>> loss = losses.BinaryCrossEntropy(reduction="sum")
    """

    weight: ArrayLike | None = None

    def _each(self, output: Node, targets: Node) -> Node:
        above_zero, below_one = output >= float(np.finfo(np.float32).tiny), output < 1
        log_yes = ir.where(above_zero, ir.log(ir.where(above_zero, output, 1)), -100)
        log_no = ir.where(below_one, ir.log1p(-ir.where(below_one, output, 0)), -100)
        return _weighted(-(targets * log_yes + (1 - targets) * log_no), self.weight, "weight")

    def _checks(self, output: Node, targets: Node) -> list[Check]:
        problem = "BinaryCrossEntropy needs outputs from 0 to 1 (use BCEWithLogits for logits)"
        return [_probabilities(targets, "labels must be from 0 to 1"), _probabilities(output, problem)]

    def _threshold(self, output: Node) -> float:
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

    weight: ArrayLike | None = None
    pos_weight: ArrayLike | None = field(default=None, kw_only=True)

    def _each(self, output: Node, targets: Node) -> Node:
        logits, positive = logits_of_sigmoid(output) or output, _weighted(targets, self.pos_weight, "pos_weight")
        return _weighted(positive * ir.softplus(-logits) + (1 - targets) * ir.softplus(logits), self.weight, "weight")

    def _threshold(self, output: Node) -> float:
        return 0.5 if logits_of_sigmoid(output) else 0.0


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

    weight: ArrayLike | None = None
    _: KW_ONLY
    ignore_index: int = -100
    axis: int | None = None

    def terms(self, output: Node, labels: Node) -> Terms:
        return self._terms(output, labels, self._class_axis(output, labels), 0)

    def after(self, earlier: Convention, output: Node, labels: Node) -> Self:
        is_open = earlier.axis is not None and len(fitting_axes(output.shape, labels.shape, self.axis)) > 1
        return replace(self, axis=earlier.axis) if is_open else self

    def _class_axis(self, output: Node, labels: Node) -> int:
        if len(axes := fitting_axes(output.shape, labels.shape, self.axis)) == 1:
            return axes[0]
        if labels.shape == output.shape and len(softmax_axes(output)) > 1:  # a heat map, whose channels count apart
            return 1
        return class_axis(output.shape, labels.shape, likely=likely_class_axis(output))

    def _terms(self, logarithms: Node, labels: Node, axis: int, smoothing: float) -> Terms:
        shape, dtype = logarithms.shape, logarithms.dtype
        classes = shape[axis]
        given = np.ones(classes) if self.weight is None else as_array(self.weight, "weight")
        if given.shape != (classes,):
            raise InputError(f"weight must have one value for each of {classes} classes, but has {list(given.shape)}")
        weights = 1 if self.weight is None else ir.along(ir.constant(given, dtype), axis, len(shape))

        if labels.shape == shape:
            if classes == 1:
                raise InputError(f"the output {list(shape)} has one class; use BCEWithLogits or BinaryCrossEntropy")
            shares = ir.cast(labels, dtype) * (1 - smoothing) + smoothing / classes
            count = ir.constant(math.prod(shape) // classes, dtype)
            checks = [_probabilities(labels, "labels of the output's shape must be probabilities, from 0 to 1")]
        else:
            labels = ir.reshape(labels, ir.with_extent(shape, axis, 1))
            indices, counted = ir.cast(labels, INT32), ~ir.equal(labels, self.ignore_index)
            hits = ir.cast(ir.equal(ir.positions(classes, axis, len(shape)), indices) & counted, dtype)
            shares = hits * (1 - smoothing) + ir.cast(counted, dtype) * (smoothing / classes) if smoothing else hits
            count = ir.total(ir.cast(counted, dtype) if self.weight is None else hits * weights)
            valid = (labels >= 0) & (labels < classes) & ir.equal(ir.cast(indices, labels.dtype), labels)
            checks = [ir.reject(counted & ~valid, labels, f"labels must be class indices from 0 to {classes - 1}")]
        # A class that is masked with -inf, and not asked for, must add 0 rather than NaN.
        surprise = ir.where(ir.equal(shares, 0), 0, logarithms * shares * weights)
        return Terms(-ir.total(surprise), count, checks, Convention(axis, self.ignore_index))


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

    def terms(self, output: Node, labels: Node) -> Terms:
        axis, normalized = self._class_axis(output, labels), softmax_axes(output)
        soft = labels.shape == output.shape
        is_softmax = axis in normalized or (soft and normalized)  # a heat map's Softmax runs over its pixels
        logarithms = log_probabilities(output, axis) if is_softmax else ir.log_softmax(output, [axis])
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

    def terms(self, output: Node, labels: Node) -> Terms:
        if output.ndim != 2 or output.shape[0] % 2:
            raise InputError(f"Contrastive needs an even number of embeddings, but the output is {list(output.shape)}")
        count, lengths = output.shape[0] // 2, ir.sqrt(ir.maximum(ir.reduce_sum(output * output, [1]), 1e-24))
        firsts, seconds = ir.split(output / lengths, 0, [count, output.shape[0] - count])
        logarithms = ir.log_softmax(ir.matmul(firsts, ir.transpose(seconds)) * check_real("scale", self.scale), [1])
        is_pair = ir.equal(ir.positions(count, 0, 2), ir.positions(count, 1, 2))
        return Terms(-ir.total(ir.where(is_pair, logarithms, 0)), ir.constant(count, output.dtype))


def _probabilities(values: Node, problem: str) -> Check:
    return ir.reject((values < 0) | (values > 1), values, problem)


def _weighted(x: Node, weight: ArrayLike | None, name: str) -> Node:
    if weight is None:
        return x
    factors = ir.constant(as_array(weight, name), x.dtype)
    try:
        return x * ir.broadcast(factors, x.shape)
    except ir.ShapeError as error:
        raise InputError(f"{name} does not fit the output: {error}") from error
