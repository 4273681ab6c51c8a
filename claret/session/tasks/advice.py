"""What a job says of a classifier that has learnt nothing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from claret.geometry import Array
from claret.session.data.dataset import Dataset
from claret.session.tasks.kinds.task import Training
from claret.session.training.defaults import Choice
from claret.session.training.losses.standard import Loss

_FEW_UPDATES = 30
_FEWEST_HELD_OUT = 20


@dataclass(frozen=True)
class Outcome:
    """The end of a classifier's run. Labels are class numbers, of which negative ones do not count."""

    figures: Mapping[str, float]
    labels: Array
    held_out_labels: Array | None
    updates: int
    lr: float

    def complaint(self, choice: Choice) -> str:
        """The warning, which is empty unless the accuracy is about that of always answering the commonest class."""
        if self.held_out_labels is not None and self.held_out_labels.size >= _FEWEST_HELD_OUT:
            return self._complaint("held-out", self.figures["val_accuracy"], self.held_out_labels, choice)
        return self._complaint("training", self.figures["accuracy"], self.labels, choice)

    def _complaint(self, what: str, accuracy: float, labels: Array, choice: Choice) -> str:
        if not _is_chance(accuracy, labels):
            return ""
        return (
            f"the model is no better than chance: its {what} accuracy is {accuracy:.1%}, and always answering the "
            f"commonest class gives {_commonest_share(labels):.1%}. {self._likely_cause(choice)}"
        )

    def _likely_cause(self, choice: Choice) -> str:
        if not _is_chance(self.figures["accuracy"], self.labels):
            return "It does better on the training data, so that may be too small, or unlike the held-out data"
        if choice.can_restore and not choice.restore_batch_norm:
            rate = f", or --lr {choice.lr:g}" if self.lr > choice.lr else ""
            return f"Its BatchNorm layers were probably folded away on export; try --restore-batch-norm{rate}"
        if self.lr > choice.lr:
            return f"The learning rate is probably too high; try --lr {choice.lr:g}"
        if self.lr < choice.lr / 10:
            return f"The learning rate is probably too low; try --lr {choice.lr:g}"
        if self.updates < _FEW_UPDATES:
            return f"It had only {self.updates} update(s); try more --epochs or a smaller --batch-size"
        return f"Check that the labels fit the data and that the inputs are scaled, or try --lr {self.lr / 10:g}"


def find_complaint(training: Training, figures: Mapping[str, float], updates: int, lr: float, choice: Choice) -> str:
    """The warning for a run with these last figures. Labels that are read batch by batch get none."""
    if "accuracy" not in figures or training.data.labels is None:
        return ""
    held_out = None if training.held_out is None else _classes_of(training.held_out, training.loss)
    return Outcome(figures, _classes_of(training.data, training.loss), held_out, updates, lr).complaint(choice)


def _classes_of(samples: Dataset, loss: Loss) -> Array:
    assert samples.labels is not None
    labels = samples.labels[samples.rows]
    if loss.predicts != "class":
        return np.asarray(labels > 0.5)
    is_one_hot = labels.ndim > 1 and labels.shape[1] > 1 and np.allclose(labels.sum(1), 1, atol=1e-2)
    return np.asarray(labels.argmax(1)) if is_one_hot else labels


def _commonest_share(labels: Array) -> float:
    counted = labels[labels >= 0]
    return float(np.unique(counted, return_counts=True)[1].max(initial=0) / max(1, counted.size))


def _is_chance(accuracy: float, labels: Array) -> bool:
    """Whether the accuracy is within two standard errors of chance, and not a quarter of the way to all right."""
    share = _commonest_share(labels)
    margin = min(2 * math.sqrt(share * (1 - share) / max(1, int((labels >= 0).sum()))), (1 - share) / 4)
    return share < 1 and accuracy <= share + margin
