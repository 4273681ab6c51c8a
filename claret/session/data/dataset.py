"""A user's samples, read for a model."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from claret.geometry import Array
from claret.session.core.options import check_real, check_whole
from claret.session.data.classes import class_key, class_names, class_numbers
from claret.session.training.fit.batches import CLASSES, Samples

if TYPE_CHECKING:
    from claret.session.data.row import Row

InputsAt = Callable[[Any], dict[str, Array]]  # from rows, or from a slice of everything


@dataclass(eq=False, repr=False)
class Dataset(Samples):
    inputs_at: InputsAt
    rows: Array
    labels: Array | None = None  # numbers or class names, for all rows
    names: Sequence[str] = ()  # of the samples, where they are files
    metadata: Mapping[str, str] = field(default_factory=dict)  # how it was prepared
    skipped: int = 0
    inputs_for_epoch: Callable[[int], InputsAt] | None = None  # from an epoch's number
    classes: Sequence[str] = ()  # what the labels stand for, once names have been numbered
    label_names: Sequence[str] = ()  # the columns that the labels come from
    listed_classes: Sequence[str] = ()  # in the order of their numbers, where the file has one
    table: Sequence["Row"] = ()  # a row for each image, where a table lists them

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} samples>"

    def take(self, rows: Array) -> tuple[dict[str, Array], Array | None]:
        return self.inputs_at(self.rows[rows]), None if self.labels is None else self.labels[self.rows[rows]]

    def is_thread_safe(self) -> bool:
        return bool(self.names)  # arrays are, too, but threads would only slow them

    def for_epoch(self, epoch: int) -> Self:
        return self._with(inputs_at=self.inputs_for_epoch(epoch)) if self.inputs_for_epoch else self

    def model_metadata(self) -> Mapping[str, str]:
        return {**self.metadata, **({CLASSES: json.dumps(list(self.classes))} if self.classes else {})}

    def for_model(self, metadata: Mapping[str, str]) -> Self:
        """A split that lacks some of the classes has numbered the others differently."""
        classes = json.loads(metadata.get(CLASSES, "[]"))
        is_subset = self.classes and {*map(class_key, self.classes)} <= {*map(class_key, classes)}
        if self.labels is None or not is_subset or list(self.classes) == classes:
            return self
        return self._with(labels=np.array(self.classes)[self.labels]).number_labels(classes)

    def class_names(self) -> list[str]:
        """The data's classes, or none if the labels are numbers. Spellings that differ only in case are one class."""
        if self.labels is None or self.labels.dtype.kind != "U":
            return []
        return list(self.listed_classes) or class_names(self.labels.ravel().tolist())

    def number_labels(self, classes: Sequence[str]) -> Self:
        """The data with each name replaced by its place among the classes."""
        if self.labels is None or self.labels.dtype.kind != "U":
            return self
        texts = self.labels.ravel().tolist()
        numbers = class_numbers(dict.fromkeys(texts), classes)
        labels = np.array([numbers[text] for text in texts]).reshape(self.labels.shape)
        return self._with(labels=labels, classes=list(classes))

    def split(self, share: float, seed: int = 0) -> tuple[Self, Self | None]:
        """The rest, and a random share that is held out; None if that would be empty."""
        order = np.random.default_rng(check_whole("seed", seed, 0)).permutation(self.rows)
        if not (count := int(len(self) * check_real("share", share, below=1))):
            return self, None
        return self._with(rows=np.sort(order[count:])), self._with(rows=np.sort(order[:count]))

    def _with(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other
