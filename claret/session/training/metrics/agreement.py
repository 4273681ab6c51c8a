"""The further figures that `claret evaluate` gives for numbers, several labels and pairs."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from claret.geometry import Array
from claret.session.training.metrics.per_sample import ClassMetric, Metric

_MOST_SIMILARITIES = 2**24  # that are held at once
_TIE = 1e-5  # between cosines: equal texts in different batches round differently


@dataclass
class MeanError(Metric):
    """The mean absolute error over all elements, or the root of the mean squared error."""

    name: Literal["mae", "rmse"] = "mae"

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        return (float(abs(_errors(output, labels)).sum()), output.size) if self.name == "mae" else (0.0, 0)

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array] | None:
        if self.name == "mae":
            return None
        return np.array([np.square(_errors(output, labels)).sum()]), np.array([output.size])

    def compute(self, first: Array, second: Array) -> float:
        return math.sqrt(first.sum() / second.sum())


class Spearman(Metric):
    """The correlation between the ranks of one number a sample and those of its labels."""

    name = "spearman"

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        return 0.0, 0

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        return output.ravel(), labels.ravel()

    def compute(self, first: Array, second: Array) -> float:
        if np.isnan(first).any() or not (np.ptp(first) and np.ptp(second)):
            return math.nan
        return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


class SubsetAccuracy(ClassMetric):
    """The share of samples whose several labels are all right."""

    name = "subset_accuracy"
    axis = None

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        scores, truth = self._by_column(output, labels)
        right = ((scores > (self._threshold(output, None) or 0)) == truth) & ~np.isnan(scores)
        return float(right.all(1).sum()), len(right)


@dataclass
class Retrieval(Metric):
    """For batches of pairs, as `Contrastive` takes them: each first text looks for its second among all the seconds.

    "accuracy" is the share that find it first, and "mrr" the mean of the reciprocal rank. A tie is no miss.
    """

    name: Literal["accuracy", "mrr"] = "accuracy"

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        return 0.0, 0

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        first, second = np.split(output, 2)
        return first, second

    def compute(self, first: Array, second: Array) -> float:
        if np.isnan(first).any() or np.isnan(second).any():
            return math.nan
        size = max(1, _MOST_SIMILARITIES // len(second))
        ranks = []
        for at in range(0, len(first), size):
            cosines = first[at : at + size] @ second.T
            ranks.append(1 + (cosines > cosines.diagonal(at)[:, None] + _TIE).sum(1))
        joined = np.concatenate(ranks)
        return float(np.mean(joined == 1 if self.name == "accuracy" else 1 / joined))


def _errors(output: Array, labels: Array) -> Array:
    return np.asarray(output.ravel().astype(float) - labels.ravel())


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    ordered = np.sort(values)
    return np.asarray((ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2)
