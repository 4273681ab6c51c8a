"""Chooses a head's problem type from the labels, and stops where they could mean two things."""

import re
from dataclasses import replace

import numpy as np

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.session.data.classes import class_key, class_names, is_number, order_classes, pad_classes
from claret.session.tasks.job_data import JobData
from claret.session.tasks.labels.problem_types import (
    Classification,
    Head,
    MultiLabel,
    ProblemType,
    Regression,
    SingleLabel,
    are_distributions,
    are_probabilities,
)
from claret.session.tasks.labels.reading import IGNORED, Labels, numbered_names, split_cell
from claret.session.training.losses import standard as losses

_MOST_SCATTERED_CLASSES = 20
_MOST_CLASSES_LISTED = 12
_FRACTION = re.compile(r"[-+]?[\d.,]*[.,]\d+")
_MEANINGS: dict[type[ProblemType], str] = {
    SingleLabel: "cross-entropy (losses.CrossEntropy) for one class a sample",
    MultiLabel: "bce-with-logits (losses.BCEWithLogits) for several labels a sample",
    Regression: "mse (losses.MSE) for numbers",
}


def choose_problem_type(labels: Labels, head: Head, loss: losses.Loss | None, data: JobData) -> ProblemType:
    """The model's own problem type if its head can learn the labels; else one with other names or a new layer."""
    replaces = data.options.replace_head
    current = head.stated
    if not current and head.size == 1 and loss is None and not replaces and _are_two_classes(labels):
        loss = losses.BCEWithLogits()
    kind = _kind_for_loss(loss, labels)
    if not current and head.size:
        kind = kind or _kind_for_network(labels, head, replaces)
        current = SingleLabel(numbered_names(head.size)) if kind is SingleLabel and head.size > 1 else None
    if current and kind in (None, type(current)):
        if not kind and replaces is not False:
            _check_grades(labels, current)
        try:
            continued = current.continued_on(labels, loss)
        except InputError:
            if _has_damaged_numbers(labels, current):
                raise
        else:
            if isinstance(continued, Regression) and _wants_other_numbers(labels, continued, data):
                return Regression.for_labels(labels, loss)
            return _shrink(labels, continued, head, loss, data)
    wanted = _keep_places((kind or _kind_for_labels(labels)).for_labels(labels, loss), head, labels)
    if not head.size:
        return wanted
    if type(wanted) is SingleLabel and wanted.size > head.size > 1 and labels.are_indices and not labels.are_lists:
        used = class_names(labels.singles())
        if len(used) == head.size and str(IGNORED) not in used:  # such as 1, 2 and 3
            problem = f"the data's classes count from {used[0]} to {used[-1]}, but the model's outputs from 0"
            return wanted if confirm_new_head(data, problem, can_keep=True) else SingleLabel(used)
    # A layer of which nothing is stated takes any meaning, unless its activation is for another problem type.
    suits_ending = _suits_ending(wanted, head.ending, labels, loss)
    is_free = not head.stated and wanted.size == head.size and suits_ending and not replaces
    has_room = (
        wanted.size < head.size and isinstance(wanted, SingleLabel) and not (wanted.is_binary or labels.are_lists)
    )
    if not is_free and confirm_new_head(data, _describe_mismatch(wanted, head), has_room or wanted.size == head.size):
        return wanted
    return replace(wanted, names=pad_classes(wanted.names, head.size), is_new=False)


def match_problem_type(labels: Labels, head: Head, loss: losses.Loss | None) -> ProblemType:
    """The problem type under which a head, as it is, can be measured on the labels."""
    if not head.size:
        raise InputError(f"the model has no head for {labels}; train it on such labels first")
    if current := head.stated:
        is_binary = isinstance(current, SingleLabel) and current.is_binary
        suited = {SingleLabel: ["binary" if is_binary else "class"], MultiLabel: ["binary"]}.get(type(current))
        if losses.predicts(loss) not in (None, *(suited or ("binary", "number"))):
            raise InputError(f"the model's problem type is {current.PROBLEM_TYPE}, which this --loss does not suit")
        return current.continued_on(labels, loss)
    if head.size == 1 and loss is None and _are_two_classes(labels):
        loss = losses.BCEWithLogits()
    kind = _kind_for_loss(loss, labels) or _kind_for_network(labels, head, False)
    if kind is SingleLabel and head.size > 1 and (labels.table is not None):
        return SingleLabel(numbered_names(head.size))
    wanted = kind.for_labels(labels, loss)
    if wanted.size != head.size or not _suits_ending(wanted, head.ending, labels, loss):
        raise InputError(f"{_describe_mismatch(wanted, head)}, and does not name them")
    if isinstance(wanted, Classification) and labels.table is None:
        warn(f"the model does not name its classes, so they are taken to be in this order: {list(wanted.names)}")
    return replace(wanted, is_new=False)


def confirm_new_head(data: JobData, problem: str, can_keep: bool) -> bool:
    """Whether the options or the user want a new last layer. It raises if neither says, or the old cannot stay."""
    if data.is_evaluated:
        raise InputError(problem)
    answer = data.options.replace_head
    if answer is None:
        answer = data.confirm(f"{problem}. Replace its last layer with a new one?")
    if answer is None or not (answer or can_keep):
        other = ", or --no-replace-head to keep it" if can_keep else ""
        raise InputError(f"{problem}; pass --replace-head to give it a new last layer{other}")
    return answer


def _wants_other_numbers(labels: Labels, current: Regression, data: JobData) -> bool:
    """A column of another name may hold another quantity, for which the head's scale is wrong."""
    if not current.is_unnamed and set(map(class_key, current.names)) == set(map(class_key, labels.columns)):
        return False
    if current.is_unnamed or not (labels.are_arrays and labels.columns):
        return bool(data.options.replace_head)
    return confirm_new_head(data, f"the data has {labels}, but the model predicts {list(current.names)}", can_keep=True)


def _shrink(labels: Labels, current: ProblemType, head: Head, loss: losses.Loss | None, data: JobData) -> ProblemType:
    """Numbers below the head's size may mean its outputs, or be classes of their own, as digits are to ImageNet."""
    if not isinstance(current, SingleLabel) or labels.are_lists:
        return current
    names = labels.classes()
    is_known = head.stated and set(map(class_key, names)) <= set(map(class_key, current.names))
    are_folders = labels.are_arrays and not labels.are_indices
    if is_known or not 1 < len(names) < current.size or not (data.options.replace_head or are_folders):
        return current
    wanted = SingleLabel.for_labels(labels, loss)
    return wanted if confirm_new_head(data, _describe_mismatch(wanted, head), can_keep=True) else current


def _keep_places(wanted: ProblemType, head: Head, labels: Labels) -> ProblemType:
    """Classes that the model knows keep their outputs, and the others follow."""
    current = head.stated
    if not isinstance(current, Classification) or type(current) is not type(wanted) or wanted.is_unnamed:
        return wanted
    names = order_classes(wanted.names, current.names)
    is_fixed = labels.table is not None or wanted.size == 1  # an output for each column, or one for two classes
    return wanted if is_fixed and len(names) != len(wanted.names) else replace(wanted, names=names)


def _suits_ending(wanted: ProblemType, ending: str, labels: Labels, loss: losses.Loss | None) -> bool:
    """Whether the labels can be learnt through the activation that the model ends in."""
    if not ending:
        return True
    if ending != "Sigmoid" and isinstance(loss, losses.BCEWithLogits):
        return False
    if isinstance(wanted, Regression) and ending != "LogSoftmax" and not are_probabilities(wanted.targets(labels)):
        return False
    return bool(loss) or (ending == "Sigmoid") != (type(wanted) is SingleLabel)


def _describe_mismatch(wanted: ProblemType, head: Head) -> str:
    count = len(wanted.names)
    is_listed = count <= _MOST_CLASSES_LISTED and not wanted.is_unnamed  # one may be a typo
    listed = f" ({', '.join(map(repr, wanted.names))})" if is_listed else ""
    needs = {SingleLabel: f"{count} classes", MultiLabel: f"{count} labels that may go together"}
    purpose = "for other labels" if head.stated or not head.ending else f"after a {head.ending}"
    has = f"{head.size} {purpose}" if wanted.size == head.size else str(head.size)
    return f"the data has {needs.get(type(wanted), f'{count} number(s) a sample')}{listed}, but the model has {has}"


def _kind_for_loss(loss: losses.Loss | None, labels: Labels) -> type[ProblemType] | None:
    if not labels.are_arrays and (type(loss) is losses.NLL or isinstance(loss, losses.BinaryCrossEntropy)):
        raise InputError(f"a head gives logits, which {type(loss).__name__} cannot take; use {_choices(*_MEANINGS)}")
    if losses.predicts(loss) == "class":
        return SingleLabel
    if losses.predicts(loss) == "number":
        return Regression
    if losses.predicts(loss) == "binary":
        if labels.are_arrays and _are_two_names(labels):
            return SingleLabel
        is_one_number = labels.table is not None and not labels.are_lists and labels.are_indices == labels.are_arrays
        return Regression if is_one_number else MultiLabel
    return None


def _kind_for_network(labels: Labels, head: Head, replaces: bool | None) -> type[ProblemType]:
    """The size of a head that stays is a hint at what single whole numbers mean."""
    if replaces or not labels.are_indices or labels.are_lists or labels.table is None or (labels.table % 1).any():
        return _kind_for_labels(labels)
    values = np.unique(labels.table[labels.table != IGNORED])
    if head.size > 1:
        return SingleLabel if np.isin(values, range(head.size)).all() else _kind_for_labels(labels)
    if _are_counted(values) and len(values) <= _MOST_SCATTERED_CLASSES:
        raise ambiguous(labels, "are whole numbers, and the model gives one score", SingleLabel, Regression)
    return Regression


def _kind_for_labels(labels: Labels) -> type[ProblemType]:
    table = labels.table
    if table is None or (labels.are_arrays and not labels.are_indices and not (table % 1).any()):
        return MultiLabel if labels.are_lists else _kind_for_texts(labels)
    if labels.are_arrays and are_distributions(table):
        return SingleLabel
    if (table % 1).any():
        return Regression
    if not labels.are_lists:
        values = np.unique(table[table != IGNORED] if labels.are_indices else table)
        if not _are_counted(values) and len(values) > min(_MOST_SCATTERED_CLASSES, max(2, len(table) / 2)):
            problem = f"are {len(values):,} whole numbers from {values[0]:g} to {values[-1]:g}"
            raise ambiguous(labels, problem, SingleLabel, Regression)
        return SingleLabel
    if table.shape[1] > 1 and np.isin(table, (0, 1)).all():
        if (table.sum(1) == 1).all():
            raise ambiguous(labels, "mark exactly one class in each row", SingleLabel, MultiLabel)
        return MultiLabel
    if len(labels.columns) > 1 or labels.are_arrays:
        return Regression
    raise ambiguous(labels, "are lists of equally many whole numbers", MultiLabel, Regression)


def _are_counted(values: Array) -> bool:
    """Whether sorted whole numbers run from about 0, with few gaps."""
    return not values.size or bool(abs(values[0]) <= 1 and values[-1] < 2 * len(values))


def _are_two_classes(labels: Labels) -> bool:
    if labels.are_lists:
        return False
    if labels.are_indices and labels.table is not None:
        return bool(np.isin(labels.table, (0, 1)).all())
    return len(labels.classes()) == 2


def _are_two_names(labels: Labels) -> bool:
    """Two texts, or two numbers that are no probabilities, such as -1 and 1."""
    if not labels.are_indices or labels.table is None:
        return _are_two_classes(labels)
    return not labels.are_lists and len(np.unique(labels.table)) == 2 and not are_probabilities(labels.table)


def _kind_for_texts(labels: Labels) -> type[ProblemType]:
    texts = [items[0] for items in labels.items if items]
    names = set(map(class_key, texts))
    fractions = [text for text in texts if _FRACTION.fullmatch(class_key(text))]
    if fractions and _are_mostly_numbers(texts) and not all(map(is_number, texts)):
        stray = next(text for text in texts if not is_number(text))
        problem = f"look like numbers, but {stray!r} is not written as one, like 0.5"
        raise ambiguous(labels, problem, SingleLabel, MultiLabel, Regression)
    for text in dict.fromkeys(texts):
        parts = set(map(class_key, split_cell(text)))
        if len(parts) > 1 and parts <= names:
            raise ambiguous(labels, f"have {text!r}, which may be one class or several", SingleLabel, MultiLabel)
    return SingleLabel


def _check_grades(labels: Labels, current: ProblemType) -> None:
    """A reranker's logit could become a plain number, or give way to classes."""
    table = labels.table
    is_logit = isinstance(current, Regression) and current.is_logit
    if is_logit and table is not None and not (table % 1).any() and not np.isin(table, (0, 1)).all():
        raise ambiguous(labels, "are whole numbers, and the model gives one score", SingleLabel, Regression)


def _has_damaged_numbers(labels: Labels, current: ProblemType) -> bool:
    """A stray word among scores is no reason to turn them into classes."""
    texts = [text for items in labels.items for text in items]
    is_single = not labels.are_lists and labels.table is None
    return isinstance(current, Regression) and is_single and _are_mostly_numbers(texts)


def _are_mostly_numbers(texts: list[str]) -> bool:
    return 2 * sum(is_number(text) or bool(_FRACTION.fullmatch(text)) for text in texts) > len(texts)


def ambiguous(labels: Labels, problem: str, *kinds: type[ProblemType]) -> InputError:
    return InputError(f"{labels} {problem}; say what they mean with the loss: {_choices(*kinds)}")


def _choices(*kinds: type[ProblemType]) -> str:
    return ", or ".join(f"--loss {meaning}" for kind, meaning in _MEANINGS.items() if kind in kinds)
