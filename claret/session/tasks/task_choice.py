"""Chooses an encoder's job from its labels, and stops where they could mean two things."""

import re
from dataclasses import replace

import numpy as np

from claret.errors import InputError
from claret.session.tasks.encoder_tasks import Embedding, MultiLabel, Prediction, Regression, SingleLabel
from claret.session.tasks.labels import Labels, class_key, is_number, split_cell
from claret.session.training.losses import standard as losses

_MOST_SCATTERED_CLASSES = 20
_FRACTION = re.compile(r"[-+]?[\d.,]*[.,]\d+")
_MEANINGS: dict[type[Prediction], str] = {
    SingleLabel: "cross-entropy (losses.CrossEntropy) for one class a text",
    MultiLabel: "bce-with-logits (losses.BCEWithLogits) for several labels a text",
    Regression: "mse (losses.MSE) for numbers",
}


def choose_task(
    labels: Labels, current: Embedding | Prediction, loss: losses.Loss | None, keeps_head: bool
) -> Prediction:
    """The model's own job if its head can learn the labels. Otherwise one with a new head."""
    kind = _kind_for_loss(loss, labels)
    if isinstance(current, Prediction) and kind in (None, type(current)):
        if not kind and not keeps_head:
            _check_grades(labels, current)
        try:
            return current.continued_on(labels, loss)
        except InputError:
            if keeps_head or _has_damaged_numbers(labels, current):
                raise
    if keeps_head:
        raise InputError(f"the model's head does not train with {type(loss).__name__}, so it needs a new one")
    task = (kind or _kind_for_labels(labels)).for_labels(labels, loss)
    if isinstance(current, SingleLabel | MultiLabel) and type(task) is type(current):
        known = set(map(class_key, current.names))
        added = [name for name in task.names if class_key(name) not in known]
        if len(known) + len(added) == len(task.names):  # the data has all the model's classes, which keep their places
            return replace(task, names=[*current.names, *added])
    return task


def _kind_for_loss(loss: losses.Loss | None, labels: Labels) -> type[Prediction] | None:
    if isinstance(loss, losses.CrossEntropy):
        return SingleLabel
    if isinstance(loss, losses.MSE | losses.L1 | losses.SmoothL1):
        return Regression
    if isinstance(loss, losses.BCEWithLogits):
        is_one_number = labels.table is not None and not labels.are_lists
        return Regression if is_one_number else MultiLabel
    if isinstance(loss, losses.NLL | losses.BinaryCrossEntropy):
        raise InputError(f"a head gives logits, which {type(loss).__name__} cannot take; use {_choices(*_MEANINGS)}")
    return None


def _kind_for_labels(labels: Labels) -> type[Prediction]:
    table = labels.table
    if table is None:
        return MultiLabel if labels.are_lists else _kind_for_texts(labels)
    if (table % 1).any():
        return Regression
    if not labels.are_lists:
        values = np.unique(table)
        are_counted = abs(values[0]) <= 1 and values[-1] < 2 * len(values)
        if not are_counted and len(values) > min(_MOST_SCATTERED_CLASSES, max(2, len(table) / 2)):
            problem = f"are {len(values):,} whole numbers from {values[0]:g} to {values[-1]:g}"
            raise _ambiguous(labels, problem, SingleLabel, Regression)
        return SingleLabel
    if table.shape[1] > 1 and np.isin(table, (0, 1)).all():
        if (table.sum(1) == 1).all():
            raise _ambiguous(labels, "mark exactly one class in each row", SingleLabel, MultiLabel)
        return MultiLabel
    if len(labels.columns) > 1:
        return Regression
    raise _ambiguous(labels, "are lists of equally many whole numbers", MultiLabel, Regression)


def _kind_for_texts(labels: Labels) -> type[Prediction]:
    texts = [items[0] for items in labels.items if items]
    names = set(map(class_key, texts))
    fractions = [text for text in texts if _FRACTION.fullmatch(class_key(text))]
    if fractions and _are_mostly_numbers(texts) and not all(map(is_number, texts)):
        stray = next(text for text in texts if not is_number(text))
        problem = f"look like numbers, but {stray!r} is not written as one, like 0.5"
        raise _ambiguous(labels, problem, SingleLabel, MultiLabel, Regression)
    for text in dict.fromkeys(texts):
        parts = set(map(class_key, split_cell(text)))
        if len(parts) > 1 and parts <= names:
            raise _ambiguous(labels, f"have {text!r}, which may be one class or several", SingleLabel, MultiLabel)
    return SingleLabel


def _check_grades(labels: Labels, current: Prediction) -> None:
    """A reranker's logit could become a plain number, or give way to classes."""
    table = labels.table
    is_logit = isinstance(current, Regression) and current.is_logit
    if is_logit and table is not None and not (table % 1).any() and not np.isin(table, (0, 1)).all():
        raise _ambiguous(labels, "are whole numbers, and the model gives one score", SingleLabel, Regression)


def _has_damaged_numbers(labels: Labels, current: Prediction) -> bool:
    """A stray word among scores is no reason to turn them into classes."""
    texts = [text for items in labels.items for text in items]
    is_single = not labels.are_lists and labels.table is None
    return isinstance(current, Regression) and is_single and _are_mostly_numbers(texts)


def _are_mostly_numbers(texts: list[str]) -> bool:
    return 2 * sum(is_number(text) or bool(_FRACTION.fullmatch(text)) for text in texts) > len(texts)


def _ambiguous(labels: Labels, problem: str, *kinds: type[Prediction]) -> InputError:
    return InputError(f"{labels} {problem}; say what they mean with the loss: {_choices(*kinds)}")


def _choices(*kinds: type[Prediction]) -> str:
    return ", or ".join(f"--loss {meaning}" for kind, meaning in _MEANINGS.items() if kind in kinds)
