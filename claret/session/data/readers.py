"""The command line's readers, for Python."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from claret.errors import InputError
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, ModelSource, load
from claret.session.core.options import check_whole
from claret.session.core.session import Session
from claret.session.data import loading
from claret.session.data.augmentation import Augmentation
from claret.session.data.classes import known_classes, order_classes, output_count
from claret.session.data.dataset import Dataset
from claret.session.data.loading import Reading
from claret.session.data.row import Columns

_NO_CLASS = re.compile(r"|None|\[.*\]|-?\d*\.\d*[1-9]\d*")  # a blank, a list or a fraction


class ImageFolder(Dataset):
    """A folder with a sub-folder of images for each class, prepared for a model's input and read batch by batch.

    Args:
        root: The folder, whose training split is read if it has one. A table in it may give the classes.
        model: A file, a `Model` or a session. Its metadata, or else its folder's settings, give the defaults below.
        image_size: The side of the images that the model gets.
        mean: What is subtracted from each channel, on a scale from 0 to 1.
        std: What each channel is then divided by.
        classes: Their order. By default the model's, with new ones last; else the alphabet's.
        augment: Whether `fit` crops each image and varies its brightness and contrast.
        flip: Whether `fit` mirrors half of them.
        seed: Fixes those choices.

    Raises:
        InputError: The folder has no images by class, or one is damaged.

    Example:
        >>> history = trainer.fit(claret.data.ImageFolder("photos", trainer, augment=True))  # doctest: +SKIP
    """

    def __init__(
        self,
        root: FilePath,
        model: ModelSource | Session,
        *,
        image_size: int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        classes: Sequence[str] | None = None,
        augment: bool = False,
        flip: bool = False,
        seed: int = 0,
    ) -> None:
        if not Path(root).is_dir():
            raise InputError(f"{root} is not a folder")
        reading = Reading(
            image_size=None if image_size is None else check_whole("image_size", image_size, 1),
            mean=_numbers("mean", mean),
            std=_numbers("std", std),
            augmentation=Augmentation(augment, flip, check_whole("seed", seed, 0)) if augment or flip else None,
        )
        loaded = _model_of(model)
        data = loading.read_dataset(Path(root), loaded, reading, labelled=True)
        if data.label_names[1:] or (data.table and any(map(_NO_CLASS.fullmatch, data.class_names()))):
            raise InputError(f"the table in {root} does not give each image one class; use claret.train for it")
        super().__init__(**vars(_number_labels(data, loaded, classes)))


class Table(Dataset):
    """A CSV or Parquet file, whose columns are a model's inputs and its labels.

    Args:
        path: The file.
        model: A file, a `Model` or a session. Columns are matched by name to those that its metadata records.
        label: The column of labels, or several that hold a number each. By default "label" or "labels".
        ignore_columns: Those to leave out.
        classes: The order of labels that are text. By default the model's, else the alphabet's.
        encoding: For a file that is neither UTF-8 nor UTF-16.

    Raises:
        InputError: A cell is wrong. The message gives its row and column.

    Example:
        >>> history = trainer.fit(claret.data.Table("data.csv", trainer, label="kind"))
    """

    def __init__(
        self,
        path: FilePath,
        model: ModelSource | Session,
        label: str | Sequence[str] | None = None,
        *,
        ignore_columns: Sequence[str] = (),
        classes: Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> None:
        ignored = [ignore_columns] if isinstance(ignore_columns, str) else ignore_columns
        columns = label if label is None or isinstance(label, str) else ",".join(label)
        loaded = _model_of(model)
        reading = Reading(columns, columns=Columns(ignored=ignored), encoding=encoding)
        data = loading.read_columns(Path(path), loaded, reading, labelled=True)
        super().__init__(**vars(_number_labels(data, loaded, classes)))


def _model_of(source: ModelSource | Session) -> Model:
    if not isinstance(source, Session):
        return load(source)
    model = source.model
    return Model(model.skeleton, model.payloads, extras=source._core.source.source_only())  # which knows its folder


def _numbers(name: str, given: float | Sequence[float] | None) -> list[float] | None:
    try:
        return None if given is None else [float(x) for x in np.ravel(given)]
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a number, or one for each channel, but is {given!r}") from None


def _number_labels(data: Dataset, model: Model, classes: Sequence[str] | None) -> Dataset:
    return data.number_labels(classes or order_classes(data.class_names(), known_classes(model), output_count(model)))
