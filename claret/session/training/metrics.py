"""Metrics, computed on the host from each batch's output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from claret.errors import InputError
from claret.geometry import Array
from claret.session.training.labels import class_axis, same_but_for_ones


class Metric(ABC):
    """A mean over samples. Subclass it, with a `name`, for a metric of your own."""

    name: str

    @abstractmethod
    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        """One batch's total, and how many items it covers."""


@dataclass
class Accuracy(Metric):
    """The share of right answers. Labels are class indices, of which negative ones do not count, or one-hot.

    With a `threshold`, each element is a yes or no of its own; an output with one column implies 0.5.
    """

    threshold: float | None = None
    axis: int | None = None
    name: str = "accuracy"

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        if self.threshold is not None or output.size == len(output):
            if not same_but_for_ones(output.shape, labels.shape):
                raise InputError(f"{self.name} needs labels of shape {list(output.shape)}, not {list(labels.shape)}")
            answers = output.ravel() > (0.5 if self.threshold is None else self.threshold)
            return float((answers == (labels.ravel() > 0.5)).sum()), labels.size
        axis = class_axis(output.shape, labels.shape, self.axis)
        truth = (labels.argmax(axis) if labels.shape == output.shape else labels).ravel()
        return float((output.argmax(axis).ravel() == truth).sum()), int((truth >= 0).sum())
