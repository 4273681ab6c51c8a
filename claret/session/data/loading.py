"""From a user's file or folder to a model's inputs and labels."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from claret.errors import InputError, ModelError, suggest, warn
from claret.geometry import Array
from claret.runtime.model.mapping import check_readable
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec
from claret.session.data import image_files, images
from claret.session.data.arrays import read_arrays
from claret.session.data.augmentation import Augmentation, Change
from claret.session.data.dataset import Dataset
from claret.session.data.images import Preparation
from claret.session.training.fit.batches import CLASSES as CLASSES
from claret.session.training.fit.batches import COLUMNS, IMAGE

if TYPE_CHECKING:
    from claret.session.data.csv_table import Table

LABELS = "labels"

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class Reading:
    """The options for reading data."""

    label: str | None = None  # a table's column, or an array's name
    labels_file: Path | None = None
    image_size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    ignored_columns: Sequence[str] = ()
    encoding: str | None = None
    augmentation: Augmentation | None = None


def stored(model: Model, key: str) -> Any:
    try:
        value = json.loads(model.metadata.get(key, "null"))
        if value is not None and key != IMAGE and not all(isinstance(name, str) for name in value):
            raise TypeError("it must be a list of names")
        return Preparation(**value) if value and key == IMAGE else value
    except (ValueError, TypeError) as error:
        raise ModelError(f"the model's metadata {key!r} is damaged: {error}") from error


def read_dataset(path: Path, model: Model, reading: Reading, labelled: bool) -> Dataset:
    """`labelled` demands labels. Otherwise they are read if they are there."""
    if path.is_dir() or image_files.has_image_suffix(path):
        data = read_images(path, model, reading, labelled)
    elif reading.augmentation:
        raise InputError(f"--augment and --flip are for a folder of images, but the data is {path}")
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        data = read_csv(path, model, reading, labelled)
    else:
        data = _from_arrays(path, model, reading)
    if labelled and data.labels is None:
        raise InputError(
            f"{path} has no array called {reading.label or LABELS!r}; add one, or pass --labels with an .npy of them"
        )
    if labelled and data.labels is not None and data.labels.shape[:1] != (len(data),):
        raise InputError(f"{path} has {len(data)} samples, but the labels have the shape {list(data.labels.shape)}")
    return data


def _from_arrays(path: Path, model: Model, reading: Reading) -> Dataset:
    """By name; but where the model has one input and the file one candidate, the name does not matter."""
    arrays, label, names = read_arrays(path), reading.label or LABELS, [spec.name for spec in model.inputs]
    labels = next(iter(read_arrays(reading.labels_file).values()), None) if reading.labels_file else arrays.get(label)
    labels = None if labels is None else np.require(labels, requirements="O")  # a copy, if they are mapped
    if len(names) == len(candidates := [name for name in arrays if name != label]) == 1:
        arrays = {names[0]: arrays[candidates[0]]}
    if missing := [spec.name for spec in model.inputs if spec.name not in arrays and not spec.optional]:
        raise InputError(f"{path} has no array for the model's input {missing[0]!r}; it holds {list(arrays)}")
    return _in_memory({name: arrays[name] for name in names if name in arrays}, labels)


def _in_memory(inputs: dict[str, Array], labels: Array | None, **more: Any) -> Dataset:
    def at(rows: Any) -> dict[str, Array]:
        if not isinstance(rows, slice) and (odd := [name for name, x in inputs.items() if x.ndim and len(x) != count]):
            raise InputError(f"the input {odd[0]!r} has {len(inputs[odd[0]])} samples, but another has {count}")
        for array in inputs.values():
            check_readable(array)
        return {name: x[rows] if x.ndim else x for name, x in inputs.items()}

    count = next((len(x) for x in inputs.values() if x.ndim), 0)
    return Dataset(at, np.arange(count), labels, **more)


def read_csv(path: Path, model: Model, reading: Reading, labelled: bool) -> Dataset:
    from claret.session.data.csv_table import read_table  # pyarrow takes 0.2 s to import

    table = read_table(path, reading.encoding)
    if labelled and reading.label is None and not table.has(LABELS) and not table.has("label"):
        raise InputError(f"name the column of labels in {table.path} with --label; {suggest('', table.header)}")
    label = reading.label or next(filter(table.has, (LABELS, "label")), None)
    target, known = None if label is None else table.column(label), stored(model, COLUMNS)
    labels = None if target is None else table.labels(target)
    if len(model.inputs) > 1 or all(table.has(spec.name) and _width(spec) == 1 for spec in model.inputs):
        return _in_memory({spec.name: _shaped(table, spec, [table.column(spec.name)]) for spec in model.inputs}, labels)
    unused = {target, *map(table.column, reading.ignored_columns)}
    all_there = all(table.has(name) and table.column(name) not in unused for name in known or ())
    by_name = known and table.header and (all_there or not labelled)
    columns = list(map(table.column, known)) if by_name else [at for at in range(table.width) if at not in unused]
    if known and table.header and not by_name:
        missing = next(name for name in known if not table.has(name) or table.column(name) in unused)
        lack = f"the model was trained with a column {missing!r}, which {path} lacks"
        if any(table.has(name) and columns[at : at + 1] != [table.column(name)] for at, name in enumerate(known)):
            raise InputError(f"{lack}, and its other columns are in another order; {suggest(missing, table.header)}")
        warn(f"{lack}, so columns are taken in order")
    metadata = {COLUMNS: json.dumps(known if by_name else [table.header[at] for at in columns])} if table.header else {}
    return _in_memory({model.inputs[0].name: _shaped(table, model.inputs[0], columns)}, labels, metadata=metadata)


def _width(spec: TensorSpec) -> int | None:
    rest = [] if spec.shape is None else [extent for extent in spec.shape[1:] if isinstance(extent, int)]
    return math.prod(rest) if spec.shape is not None and len(rest) == len(spec.shape[1:]) else None


def _shaped(table: "Table", spec: TensorSpec, columns: list[int]) -> Array:
    if _width(spec) not in (None, len(columns)):
        titles = f": {', '.join(repr(table.header[at]) for at in columns[:12])}" if table.header else ""
        raise InputError(
            f"the input {spec.name!r}, {spec.type_text}, takes {_width(spec)} columns, "
            f"but {table.path} has {len(columns)}{titles}"
            + "; leave some out with --ignore-column"
            * (bool(titles) and len(columns) > (_width(spec) or 0))
        )
    values = np.array(list(map(table.texts, columns))).T if spec.dtype.hasobject else table.numbers(columns)
    return values.reshape(-1, *map(int, (spec.shape or ())[1:])) if _width(spec) else values  # type: ignore[arg-type]


def read_images(path: Path, model: Model, reading: Reading, labelled: bool) -> Dataset:
    if len(model.inputs) != 1:
        raise InputError(f"images need a model with one input, but this one has {[spec.name for spec in model.inputs]}")
    (spec,), (files, skipped) = model.inputs, image_files.find_images(path) if path.is_dir() else ([path], 0)
    preparation = images.preparation_for(model, stored(model, IMAGE), reading.image_size, reading.mean, reading.std)
    in_classes = [file for file in files if file != path and file.parent != path]
    if labelled:
        files, skipped = in_classes, skipped + len(files) - len(in_classes)
    if not files:
        raise InputError(f"{path} holds no images" + " in sub-folders, one for each class" * labelled)
    for file in files:
        with image_files.open_image(file):
            pass  # a file that is no image is refused before the work begins
    labels = np.array([file.relative_to(path).parts[0] for file in files]) if files == in_classes else None
    if labelled and labels is not None:
        _warn_of_empty_classes(path, set(labels.tolist()))

    def at(draw: Callable[[int], Change], rows: Any) -> dict[str, Array]:
        pixels = np.stack([preparation.apply(files[row], draw(row)) for row in np.arange(len(files))[rows]])
        return {spec.name: pixels if "float" in spec.dtype.name else np.rint(pixels)}

    plain, metadata = functools.partial(at, lambda _: Change()), {IMAGE: json.dumps(asdict(preparation))}
    data = Dataset(plain, np.arange(len(files)), labels, list(map(str, files)), metadata, skipped)
    if augmentation := reading.augmentation:
        data.augmented = lambda epoch: functools.partial(at, functools.partial(augmentation.draw, epoch))
    return data


def _warn_of_empty_classes(folder: Path, classes: set[str]) -> None:
    """A link whose target is gone may have been a class too."""
    folders = (x.name for x in folder.iterdir() if x.is_dir() or not x.exists())
    if empty := sorted(name for name in folders if name not in classes and not image_files.is_hidden(name)):
        warn(f"these folders in {folder} hold no image that Pillow can read, so they are no classes: {empty}")
