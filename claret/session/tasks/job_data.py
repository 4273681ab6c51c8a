"""The data of a job, which is read once, in the form that its task asks for."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from claret.errors import InputError
from claret.runtime.model.files import FilePath, check_outputs
from claret.runtime.model.model import Model
from claret.session.data import loading
from claret.session.data.augmentation import Augmentation
from claret.session.data.dataset import Dataset
from claret.session.data.image_set import ImageSet
from claret.session.data.image_sources import ImageSource
from claret.session.data.loss_fields import check_weight
from claret.session.data.row import Columns, Row
from claret.session.data.row_files import read_items
from claret.session.data.rows import Rows, read_rows
from claret.session.data.split_files import Split, SplitFolder
from claret.session.data.splits import split_kind
from claret.session.tasks.options import SESSION_OPTIONS, GenerationOptions, TrainOptions, as_list
from claret.session.tasks.partial_answers import PartialAnswers
from claret.session.tasks.partial_batches import PartialBatches
from claret.session.tasks.progress import track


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
        partial_batches: Where a pipeline keeps its outputs so far.
        outputs: The files that the job will write. Reading one of them as data is an error.
        split: Of a folder of data files, the split that has been read.
    """

    source: Any
    model: Model
    options: TrainOptions
    is_labelled: bool = True
    confirm: Callable[[str], bool | None] = lambda _: None
    is_evaluated: bool = False
    generation: GenerationOptions = field(default_factory=GenerationOptions)
    partial_answers: PartialAnswers = field(default_factory=PartialAnswers)
    partial_batches: PartialBatches = field(default_factory=PartialBatches)
    outputs: Sequence[FilePath | None] = ()
    split: Split | None = field(default=None, init=False)

    @property
    def session_options(self) -> dict[str, Any]:
        """The arguments for a `Session` that a task opens by itself."""
        return {"device": self.options.device} | {x: y for x, y in self.options.session.items() if x in SESSION_OPTIONS}

    @functools.cached_property
    def rows(self) -> Rows:
        return self._read_rows(self._choose_split() if self.options.split or _is_folder(self.source) else self.source)

    @functools.cached_property
    def held_out_rows(self) -> Rows:
        source = self._find_held_out()
        return Rows() if source is None else self._read_rows(source)

    @functools.cached_property
    def images(self) -> ImageSet | None:
        """Those of the job's split, as `_choose_split` chooses it. None if the data is no images."""
        if not (source := self._find_images(self.source)):
            return None
        if not (name := self.options.split):
            found: ImageSet | None = source.read_any(*self._split_kinds)
        elif not (found := source.read(split_kind(name) or name)):
            raise InputError(f"{self.source} has no split {name!r}{' with labels' if self.is_labelled else ''}")
        if found and found.split:
            self.split = Split(found.split, (Path(self.source),))
        return found

    @functools.cached_property
    def held_out_images(self) -> ImageSet | None:
        """Those of the validation data, or of the source's own validation split, or else of its test split."""
        if given := self.options.validation_data:
            source = self._find_images(given)
            return source.read_any("validation", "test", "train") if source else None
        if not (self._trains and self.images and self.images.split == "train"):
            return None
        source = self._find_images(self.source)
        return source.read("validation", "test") if source else None

    @property
    def augmentation(self) -> Augmentation | None:
        options = self.options
        return (
            Augmentation(options.augment, options.flip, options.seed or 0) if options.augment or options.flip else None
        )

    @functools.cached_property
    def samples(self) -> Dataset:
        """The model's inputs from arrays, a table or images, with their labels as they are written."""
        options = self.options
        reading = replace(reading_for(options), augmentation=self.augmentation)
        if self.images:
            return loading.read_images(self.images, self.model, reading, self.is_labelled, self.watch_images)
        if options.column:
            raise InputError("--column is for rows of text or images; name a table's labels with --label")
        source = self._choose_split() if _holds_tables(self.source) else _as_path(self.source)
        if options.split and not self.split:
            raise InputError(f"--split is for a folder with splits; name the split of {source} as the data")
        self.check_spared(source)
        return loading.read_dataset(source, self.model, reading, self.is_labelled)

    @functools.cached_property
    def held_out_samples(self) -> Dataset | None:
        """Those of the validation data, or of the folder's own split. They are prepared as `samples` are."""
        source = self.options.validation_data
        if not self.held_out_images and _holds_tables(source or (None if self.images else self.source)):
            source = self._find_held_out()
        if not (source or self.held_out_images):
            return None
        model = self.model.with_metadata(self.samples.metadata)
        reading = reading_for(self.options)
        if self.held_out_images:
            return loading.read_images(self.held_out_images, model, reading, True, self.watch_images)
        self.check_spared(source)
        return loading.read_dataset(source if isinstance(source, Split) else _as_path(source), model, reading, True)

    def check_spared(self, source: Any) -> None:
        """Refuse to read a file, or a split's files, that an output would replace."""
        files = source.files if isinstance(source, Split) else [source]
        check_outputs(self.outputs, [file for file in files if isinstance(file, str | os.PathLike)])

    def watch_images(self, items: Iterable[Any], count: int) -> Iterable[Any]:
        return track(items, count, "reading images", self.options.progress)

    def _find_images(self, source: Any) -> ImageSource | None:
        if not isinstance(source, str | os.PathLike):
            return None
        found = loading.find_image_source(Path(source), self.model, reading_for(self.options), self.is_labelled)
        check_outputs(self.outputs, found.table_files)
        return found

    def _read_rows(self, source: Any) -> Rows:
        self.check_spared(source)
        options = self.options
        watch = functools.partial(track, total=None, description="reading rows", is_shown=options.progress)
        rows = read_rows(source, options.encoding, columns_for(options), watch)
        used = [x.strip() for names in (*as_list(options.text), *as_list(options.label)) for x in names.split(",")]
        for row in rows if self.is_labelled else ():
            check_weight(row, used)
        return rows

    def _choose_split(self) -> Split:
        """Training takes the training split. Other jobs take the test split, unless they need labels that it lacks."""
        if not _is_folder(self.source):
            raise InputError("--split is for a folder of data files")
        folder = SplitFolder(Path(self.source))
        kinds = self._split_kinds
        if self.is_evaluated and not self.options.split and folder.has("test") and folder.has("validation"):
            test, validation = (folder.choose(None, kind) for kind in kinds[:2])
            if self._has_label(validation) and not self._has_label(test):
                kinds.remove("test")
        self.split = folder.choose(self.options.split, *kinds)
        return self.split

    def _find_held_out(self) -> Any:
        if _is_folder(given := self.options.validation_data):
            return SplitFolder(Path(given)).choose(None, "validation", "test", "train")
        if given is None and self._trains and _is_folder(self.source):
            return SplitFolder(Path(self.source)).validation_for(self.split or self._choose_split())
        return given

    def _has_label(self, split: Split) -> bool:
        """Whether its first row has one."""
        items = itertools.islice(read_items(split.files[0], self.options.encoding), 1)
        rows = [Row(x.place, x.value, columns_for(self.options)) for x in items if isinstance(x.value, dict)]
        return any(row.has(name) for row in rows for name in as_list(self.options.label) or ("label", "labels"))

    @property
    def _split_kinds(self) -> list[str]:
        return ["train"] if self._trains else ["test", "validation", "train"]

    @property
    def _trains(self) -> bool:
        return self.is_labelled and not self.is_evaluated


def columns_for(options: TrainOptions) -> Columns:
    return Columns.parse(as_list(options.column), as_list(options.ignore_column))


def reading_for(options: TrainOptions) -> loading.Reading:
    return loading.Reading(
        label=",".join(as_list(options.label)) or None,
        labels_file=Path(options.labels) if options.labels else None,
        image_size=options.image_size,
        mean=options.mean,
        std=options.std,
        columns=columns_for(options),
        encoding=options.encoding,
    )


def describe_skipped(samples: Dataset | ImageSet) -> list[str]:
    return [f"skipped {samples.skipped} file(s) that are not images of a class"] if samples.skipped else []


def _is_folder(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def _holds_tables(source: Any) -> bool:
    return _is_folder(source) and SplitFolder(Path(source)).has_tables


def _as_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise InputError("the data of a model without a tokenizer is a file or a folder; for arrays, use TrainSession")
    return Path(source)
