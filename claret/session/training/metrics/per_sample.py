"""Metrics, computed on the host from each batch's output."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.session.core.options import check_whole
from claret.session.training.losses.labels import Convention, class_axis, same_but_for_ones

_MOST_KEPT_BYTES = 2**30


class Metric(ABC):
    """A mean over samples. Subclass it, with a `name`, for a metric of your own.

    Example:
        >>> class Confidence(metrics.Metric):
        ...     name = "confidence"
        ...
        ...     def measure(self, output, labels):
        ...         return float(output.max(1).sum()), len(output)
        >>> figures = trainer.evaluate(x, labels, metrics=[Confidence()])
    """

    name: str
    output: str | None = None  # of a model with several; by default the one that the loss is on

    @abstractmethod
    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        """One batch's total, and how many items it covers."""

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array] | None:
        """For a metric that is no mean: two arrays from this batch, which are joined to the others' for `compute`."""
        return None

    def compute(self, first: Array, second: Array) -> float:
        """The value for the whole set, from what `keep` gave."""
        raise NotImplementedError

    def by_class(self, first: Array, second: Array) -> dict[str, Array]:
        """For `claret evaluate`: figures for each class, from what `keep` gave. NaN marks an absent one."""
        return {}

    def under(self, convention: Convention) -> Self:
        """The metric to use beside a loss that reads the output and the labels in this way."""
        return self


class ClassMetric(Metric):
    """A metric of classes. Whatever its own arguments leave open, it takes from the loss."""

    axis: int | None
    _convention = Convention()

    def under(self, convention: Convention) -> Self:
        bound = copy.copy(self)
        vars(bound).update(_convention=convention)
        return bound

    def _threshold(self, output: Array, requested: float | None) -> float | None:
        """The value between no and yes, or None if each sample has one class of several."""
        if requested is not None:
            return requested
        if self._convention.threshold is not None:
            return self._convention.threshold
        return 0.5 if output.size == len(output) else None

    def _by_class(self, output: Array, labels: Array, ignored: int | None = None) -> tuple[Array, Array]:
        """A row of scores and a class for each sample that counts."""
        axis = class_axis(output.shape, labels.shape, self.axis, self._convention.axis)
        if labels.shape == output.shape:
            truth = labels.argmax(axis).ravel()
            counted = labels.any(axis).ravel()
        else:
            truth = labels.ravel().astype(int)
            counted = (truth >= 0) & (truth != self._convention.ignore_index)
        counted &= truth != ignored
        scores = np.moveaxis(output, axis, -1).reshape(len(truth), -1)
        return scores[counted], truth[counted]

    def _by_column(self, output: Array, labels: Array) -> tuple[Array, Array]:
        """The scores and the truth, with a column for each class, where each element is a yes or no."""
        if not same_but_for_ones(output.shape, labels.shape):
            raise InputError(f"{self.name} needs labels of shape {list(output.shape)}, not {list(labels.shape)}")
        if output.ndim == 1 or (output.shape[-1] == 1 and output.ndim == 3 and self._convention.axis != 1):
            return output.reshape(-1, 1), labels.reshape(-1, 1) > 0.5
        axis = next(axis for axis in (self.axis, self._convention.axis, 1) if axis is not None)
        scores, truth = (np.moveaxis(x, axis, -1) for x in (output, labels.reshape(output.shape)))
        return scores.reshape(-1, scores.shape[-1]), truth.reshape(-1, scores.shape[-1]) > 0.5


@dataclass
class Accuracy(ClassMetric):
    """The share of right answers. Labels are class indices or one-hot. Negative and ignored ones do not count.

    Under a binary loss, with a `threshold`, or for an output of one column, each element is a yes or no of its own. A
    NaN among a sample's scores is a wrong answer.

    Example:
        >>> 0 <= trainer.evaluate(x, labels, metrics=[metrics.Accuracy()])["accuracy"] <= 1
        True
    """

    threshold: float | None = None
    axis: int | None = None
    name: str = "accuracy"
    output: str | None = None
    ignore_index: int | None = None  # beside that of the loss

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        if (threshold := self._threshold(output, self.threshold)) is not None:
            scores, truth = self._by_column(output, labels)
            right = ((scores > threshold) == truth) & ~np.isnan(scores)
        else:
            scores, truth = self._by_class(output, labels, self.ignore_index)
            right = (scores.argmax(1) == truth) & ~np.isnan(scores).any(1)
        return float(right.sum()), right.size


@dataclass
class TopKAccuracy(ClassMetric):
    """The share of samples whose label is among the `k` highest scores. A tie goes to the lower index, as in argmax.

    Example:
        >>> trainer.evaluate(x, labels, metrics=[metrics.TopKAccuracy(3)])["top3_accuracy"]
        1.0
    """

    k: int = 5
    axis: int | None = None
    name: str = ""
    output: str | None = None

    def __post_init__(self) -> None:
        self.name = self.name or f"top{check_whole('k', self.k, 1)}_accuracy"

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        scores, truth = self._by_class(output, labels)
        right = np.argsort(-scores, kind="stable")[:, : self.k] == truth[:, None]
        return float(right[~np.isnan(scores).any(1)].sum()), len(truth)


class _Labels(np.ndarray[Any, Any]):
    """Labels that line up with another operand where numpy would pair each with every sample, as [N] with [N, 1]."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        plain = [np.asarray(x) if isinstance(x, _Labels) else x for x in operands]
        if method != "__call__" or ufunc.signature:
            return getattr(ufunc, method)(*plain, **options)
        others = [x for x in operands if np.ndim(x) and not isinstance(x, _Labels)]
        if others and same_but_for_ones(self.shape, shape := np.shape(others[0])):
            plain = [np.asarray(x).reshape(shape) if x is self else y for x, y in zip(operands, plain, strict=True)]
        result = ufunc(*plain, **options)
        return result.view(_Labels) if isinstance(result, np.ndarray) and not others else result


@dataclass
class Custom(Metric):
    """`function(output, labels)` gives a value for each sample, or one number. Labels of [N] serve for [N, 1].

    One number is computed again over the whole set, for which the outputs are kept. If they pass 1 GiB or differ in
    shape, or if `is_mean` says that there is no need, it is the mean of the batches' numbers.

    Example:
        >>> worst = metrics.Custom(lambda output, labels: output.max(), "largest")
        >>> list(trainer.evaluate(x, labels, metrics=[worst]))
        ['loss', 'largest']
    """

    function: Callable[[Array, Array], ArrayLike]
    name: str = ""
    output: str | None = None
    is_mean: bool = False

    def __post_init__(self) -> None:
        self._is_one_number = False
        self.name = self.name or getattr(self.function, "__name__", "metric").strip("<>")

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        values = np.asarray(self.function(output, labels.view(_Labels)), float)
        self._is_one_number = not values.ndim
        return (float(values.sum()), values.size) if values.ndim else (float(values) * len(output), len(output))

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array] | None:
        if self.is_mean or not self._is_one_number:
            return None
        first = earlier[0] if earlier else (output, labels)
        is_ragged = (first[0].shape[1:], first[1].shape[1:]) != (output.shape[1:], labels.shape[1:])
        if is_ragged or (len(earlier) + 1) * output.nbytes > _MOST_KEPT_BYTES:
            warn(f"the outputs are too large or too uneven to keep, so {self.name} is the mean of its batches' values")
            self.is_mean = True
            earlier.clear()
            return None
        return output, labels.copy()

    def compute(self, first: Array, second: Array) -> float:
        return float(np.asarray(self.function(first, second.view(_Labels)), float))
