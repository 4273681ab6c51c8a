"""Metrics, computed on the host from each batch's output."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.session.core.options import check_whole
from claret.session.training.labels import class_axis, same_but_for_ones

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


@dataclass
class Accuracy(Metric):
    """The share of right answers. Labels are class indices, of which negative ones do not count, or one-hot.

    With a `threshold`, each element is a yes or no of its own; an output with one column implies 0.5. A NaN among a
    sample's scores is a wrong answer.

    Example:
        >>> 0 <= trainer.evaluate(x, labels, metrics=[metrics.Accuracy()])["accuracy"] <= 1
        True
    """

    threshold: float | None = None
    axis: int | None = None
    name: str = "accuracy"
    output: str | None = None
    ignore_index: int = -100

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        if self.threshold is not None or output.size == len(output):
            if not same_but_for_ones(output.shape, labels.shape):
                raise InputError(f"{self.name} needs labels of shape {list(output.shape)}, not {list(labels.shape)}")
            answers = output.ravel() > (0.5 if self.threshold is None else self.threshold)
            return float(((answers == (labels.ravel() > 0.5)) & ~np.isnan(output.ravel())).sum()), labels.size
        axis = class_axis(output.shape, labels.shape, self.axis)
        truth = (labels.argmax(axis) if labels.shape == output.shape else labels).ravel()
        counted = (truth >= 0) & (truth != self.ignore_index)
        right = (output.argmax(axis).ravel() == truth) & ~np.isnan(output).any(axis).ravel()
        return float((right & counted).sum()), int(counted.sum())


@dataclass
class TopKAccuracy(Metric):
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
        axis = class_axis(output.shape, labels.shape, self.axis)
        truth = (labels.argmax(axis) if labels.shape == output.shape else labels).reshape(-1, 1)
        scores = np.moveaxis(output, axis, -1).reshape(len(truth), -1)
        right = np.argsort(-scores, kind="stable")[:, : self.k] == truth
        return float(right[~np.isnan(scores).any(1)].sum()), int((truth >= 0).sum())


@dataclass
class Custom(Metric):
    """`function(output, labels)` gives a value for each sample, or one number.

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
        values = np.asarray(self.function(output, labels), float)
        self._is_one_number = not values.ndim
        return (float(values.sum()), values.size) if values.ndim else (float(values) * len(output), len(output))

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array] | None:
        if self.is_mean or not self._is_one_number:
            return None
        first = earlier[0] if earlier else (output, labels)
        is_ragged = (first[0].shape[1:], first[1].shape[1:]) != (output.shape[1:], labels.shape[1:])
        if is_ragged or (len(earlier) + 1) * output.nbytes > _MOST_KEPT_BYTES:
            warn(f"the outputs are too large or too uneven to keep, so {self.name} is the mean of its batches' values")
            self.is_mean, earlier[:] = True, []
            return None
        return output, labels.copy()

    def compute(self, first: Array, second: Array) -> float:
        return float(np.asarray(self.function(first, second), float))
