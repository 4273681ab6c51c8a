"""Metrics that are no mean over samples, so that only the whole set gives them. They agree with scikit-learn's."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.session.core.options import check_choice
from claret.session.training.metrics.per_sample import ClassMetric


class _SetMetric(ClassMetric):
    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        return 0.0, 0


@dataclass
class _CountMetric(_SetMetric):
    average: str | None = None
    threshold: float | None = None
    axis: int | None = None
    name: str = ""
    output: str | None = None

    def __post_init__(self) -> None:
        self.name = self.name or type(self).__name__.lower()
        self.average = self.average and check_choice("average", self.average, ("macro", "micro", "weighted", "binary"))

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        """For each class: its hits, answers and labels. Then whether the output has one column."""
        threshold = self._threshold(output, self.threshold)
        is_single = output.size == len(output)
        if threshold is not None:
            scores, truth = self._by_column(output, labels)
            answers = scores > threshold
            answers, truth = (np.hstack([~x, x]) if is_single else x for x in (answers, truth))
            counts = np.stack([(answers & truth).sum(0), answers.sum(0), truth.sum(0)])
        else:
            scores, truth = self._by_class(output, labels)
            answers = scores.argmax(1)
            valid = ~np.isnan(scores).any(1)
            found = truth[(answers == truth) & valid], answers[valid], truth
            counts = np.stack([np.bincount(x, minlength=scores.shape[1]) for x in found])
        return counts[None], np.array([is_single])

    def compute(self, first: Array, second: Array) -> float:
        counts = first.sum(0)
        is_single = second[0]
        average = self.average or ("binary" if is_single else "macro")
        if average == "binary" and counts.shape[1] != 2:
            raise InputError(f"average='binary' needs two classes, but the output has {counts.shape[1]}")
        if average in ("binary", "micro"):
            counts = counts[:, 1:] if average == "binary" else counts.sum(1, keepdims=True)
        else:  # a class that is neither a label nor an answer has no score
            counts = counts[:, counts.any(0)]
        above, below = self._ratio(*counts)
        weights = counts[2] if average == "weighted" else np.ones(len(above))
        return float(np.average(above / np.maximum(below, 1), weights=weights)) if weights.any() else math.nan

    @abstractmethod
    def _ratio(self, hits: Array, answers: Array, labels: Array) -> tuple[Array, Array]: ...


class F1(_CountMetric):
    """The harmonic mean of precision and recall.

    Args:
        average: "macro", "micro", "weighted" or "binary". By default "macro", or for an output of one column "binary".
        threshold: Makes each element a yes or no of its own. By default a binary loss decides.
        axis: That of the classes.

    Example:
        >>> list(trainer.evaluate(x, labels, metrics=[metrics.F1(average="macro")]))
        ['loss', 'f1']
    """

    def _ratio(self, hits: Array, answers: Array, labels: Array) -> tuple[Array, Array]:
        return 2 * hits, answers + labels

    def by_class(self, first: Array, second: Array) -> dict[str, Array]:
        hits, answers, labels = first.sum(0)
        ratios = {"precision": (hits, answers), "recall": (hits, labels), "f1": (2 * hits, answers + labels)}
        is_present = answers + labels > 0
        figures = {name: np.where(is_present, x / np.maximum(y, 1), np.nan) for name, (x, y) in ratios.items()}
        return figures | {"support": labels}


class Precision(_CountMetric):
    """The share of a class's answers that are right. It takes the arguments of `F1`.

    Example:
        >>> list(trainer.evaluate(x, labels, metrics=[metrics.Precision("weighted")]))
        ['loss', 'precision']
    """

    def _ratio(self, hits: Array, answers: Array, labels: Array) -> tuple[Array, Array]:
        return hits, answers


class Recall(_CountMetric):
    """The share of a class's samples that are found. It takes the arguments of `F1`.

    Example:
        >>> list(trainer.evaluate(x, labels, metrics=[metrics.Recall()]))
        ['loss', 'recall']
    """

    def _ratio(self, hits: Array, answers: Array, labels: Array) -> tuple[Array, Array]:
        return hits, labels


@dataclass
class AUC(_SetMetric):
    """The area under the ROC curve: of each class against the rest, averaged over the classes that have both kinds.

    Logits of several classes go through a softmax first. With `multilabel` or under a binary loss, each column is a
    yes or no of its own.

    Example:
        >>> list(trainer.evaluate(x, labels, metrics=[metrics.AUC()]))
        ['loss', 'auc']
    """

    multilabel: bool = False
    axis: int | None = None
    name: str = "auc"
    output: str | None = None

    @property
    def _is_multilabel(self) -> bool:
        return self.multilabel or self._convention.threshold is not None

    def keep(self, output: Array, labels: Array, earlier: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        several = labels.shape == output.shape and output.ndim == 2 and ((labels > 0.5).sum(1) != 1).any()
        several &= self._convention.ignore_index is None  # a loss on classes takes such rows as probabilities
        if self._is_multilabel or several or output.size == len(output):
            return self._by_column(output, labels)
        scores, truth = self._by_class(output, labels)
        return scores, truth[:, None] == np.arange(scores.shape[1])

    def compute(self, first: Array, second: Array) -> float:
        is_one_of_many = not self._is_multilabel and first.shape[1] > 1 and (second.sum(1) == 1).all()
        if is_one_of_many and not (first.min() >= 0 and np.allclose(first.sum(1), 1, atol=1e-3)):
            first = softmax(first.astype(float))
        areas = [_area(x[yes], x[~yes]) for x, yes in zip(first.T, second.T, strict=True) if 0 < yes.sum() < len(yes)]
        return float(np.mean(areas)) if areas else math.nan


@np.errstate(invalid="ignore")
def softmax(logits: Array) -> Array:
    """Each row's probabilities."""
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _area(positives: Array, negatives: Array) -> float:
    """How often a positive sample scores above a negative one. A tie counts half."""
    if np.isnan(positives).any() or np.isnan(negatives).any():
        return math.nan
    ordered = np.sort(negatives)
    wins = ordered.searchsorted(positives, "left") + ordered.searchsorted(positives, "right")
    return float(wins.mean() / 2 / len(negatives))
