"""The data of a job, which is read once, in the form that its task asks for."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.model import Model
from claret.session.data import loading
from claret.session.data.augmentation import Augmentation
from claret.session.data.dataset import Dataset
from claret.session.data.rows import Row, read_rows
from claret.session.data.splits import find_splits
from claret.session.tasks.options import SESSION_OPTIONS, GenerationOptions, TrainOptions, as_list
from claret.session.tasks.partial_answers import PartialAnswers


@dataclass
class JobData:
    """A job's data, with its options.

    Attributes:
        source: A file or a folder, or a list of rows.
        model: What arrays and images are prepared for.
        is_labelled: Whether the job learns from the data or is measured on it, rather than answers it.
        is_evaluated: Whether it is measured, so that the model must stay as it is.
        confirm: Puts a question to the user, and gives None if there is nobody to ask.
        partial_answers: Where a slow task keeps its answers so far.
    """

    source: Any
    model: Model
    options: TrainOptions
    is_labelled: bool = True
    confirm: Callable[[str], bool | None] = lambda _: None
    is_evaluated: bool = False
    generation: GenerationOptions = field(default_factory=GenerationOptions)
    partial_answers: PartialAnswers = field(default_factory=PartialAnswers)

    @property
    def session_options(self) -> dict[str, Any]:
        """The arguments for a `Session` that a task opens by itself."""
        return {"device": self.options.device} | {x: y for x, y in self.options.session.items() if x in SESSION_OPTIONS}

    @functools.cached_property
    def rows(self) -> list[Row]:
        return self._read_rows(self.source)

    @functools.cached_property
    def held_out_rows(self) -> list[Row]:
        return [] if self.options.validation_data is None else self._read_rows(self.options.validation_data)

    @functools.cached_property
    def samples(self) -> Dataset:
        """The model's inputs from arrays, a table or images, with their labels as they are written."""
        options = self.options
        reading = reading_for(options)
        if options.augment or options.flip:
            reading = replace(reading, augmentation=Augmentation(options.augment, options.flip, options.seed or 0))
        return loading.read_dataset(_as_path(self.source), self.model, reading, self.is_labelled)

    @functools.cached_property
    def held_out_samples(self) -> Dataset | None:
        """Those of the validation data, or of the folder's own split. They are prepared as `samples` are."""
        if not (source := self.options.validation_data or find_splits(_as_path(self.source))[1]):
            return None
        model = self.model.with_metadata(self.samples.metadata)
        return loading.read_dataset(_as_path(source), model, reading_for(self.options), labelled=True)

    def _read_rows(self, source: Any) -> list[Row]:
        is_read = isinstance(source, list) and source and isinstance(source[0], Row)
        return source if is_read else read_rows(source, self.options.encoding)


def reading_for(options: TrainOptions) -> loading.Reading:
    return loading.Reading(
        label=",".join(as_list(options.label)) or None,
        labels_file=Path(options.labels) if options.labels else None,
        image_size=options.image_size,
        mean=options.mean,
        std=options.std,
        ignored_columns=as_list(options.ignore_column),
        encoding=options.encoding,
    )


def describe_skipped(samples: Dataset) -> list[str]:
    return [f"skipped {samples.skipped} file(s) that are not images of a class"] if samples.skipped else []


def _as_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError("the data of a model without a tokenizer is a file or a folder; for arrays, use TrainSession")
    return Path(source)
