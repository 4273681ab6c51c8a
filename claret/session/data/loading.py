"""From a user's file or folder to a model's inputs and labels."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, suggest, warn
from claret.geometry import Array
from claret.runtime.model.formats.text_files import format_suffix
from claret.runtime.model.mapping import check_readable
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec
from claret.session.data import image_files, parquet
from claret.session.data.arrays import read_arrays
from claret.session.data.augmentation import Augmentation, Change
from claret.session.data.csv_table import Table, read_table
from claret.session.data.dataset import Dataset
from claret.session.data.image_settings import choose_preparation, published_preparation
from claret.session.data.model_settings import recorded_names
from claret.session.data.split_files import Split
from claret.session.data.splits import find_splits, split_kind
from claret.session.training.fit.batches import COLUMNS, IMAGE

LABELS = "labels"

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *parquet.SUFFIXES)


@dataclass(frozen=True)
class Reading:
    """The options for reading data."""

    label: str | None = None  # an array's name, a table's column, or several as "a,b"
    labels_file: Path | None = None
    image_size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    ignored_columns: Sequence[str] = ()
    encoding: str | None = None
    augmentation: Augmentation | None = None


def read_dataset(path: Path | Split, model: Model, reading: Reading, labelled: bool) -> Dataset:
    """The samples in a file or folder. `labelled` demands labels; otherwise they are read if they are there."""
    if isinstance(path, Path) and (path.is_dir() or image_files.has_image_suffix(path)):
        data = read_images(path, model, reading, labelled)
    elif reading.augmentation:
        raise InputError(f"--augment and --flip are for a folder of images, but the data is {path}")
    elif isinstance(path, Split) or format_suffix(path) in _TABLE_SUFFIXES:
        data = read_columns(path, model, reading, labelled)
    else:
        data = _from_arrays(path, model, reading)
        data.metadata = published_preparation(model) if labelled else {}
    if labelled and data.labels is None:
        raise InputError(
            f"{path} has no array called {reading.label or LABELS!r}; add one, or pass --labels with an .npy of them"
        )
    if labelled and data.labels is not None and data.labels.shape[:1] != (len(data),):
        raise InputError(f"{path} has {len(data)} samples, but the labels have the shape {list(data.labels.shape)}")
    return data


def _from_arrays(path: Path, model: Model, reading: Reading) -> Dataset:
    """Arrays are matched to inputs by name, unless the model has one input and the file one array for it."""
    arrays = read_arrays(path)
    label = reading.label or LABELS
    names = [spec.name for spec in model.inputs]
    labels = next(iter(read_arrays(reading.labels_file).values()), None) if reading.labels_file else arrays.get(label)
    labels = None if labels is None else np.require(labels, requirements="O")  # a copy, if they are mapped
    if labels is not None and labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    if len(names) == len(candidates := [name for name in arrays if name != label]) == 1:
        arrays = {names[0]: arrays[candidates[0]]}
    if missing := [spec.name for spec in model.inputs if spec.name not in arrays and not spec.optional]:
        advice = "; if one has the labels, name it with --label" if len(arrays) > len(names) and labels is None else ""
        raise InputError(f"{path} has no array for the model's input {missing[0]!r}; it holds {list(arrays)}{advice}")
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


def read_columns(path: Path | Split, model: Model, reading: Reading, labelled: bool) -> Dataset:
    """The samples in a CSV or Parquet file."""
    files = path.files if isinstance(path, Split) else [path]
    if format_suffix(files[0]) in parquet.SUFFIXES:
        table = parquet.read_parquet_table(files)
    elif len(files) == 1:
        table = read_table(files[0], reading.encoding)
    else:
        raise InputError(f"a table is one CSV file, but {path} has several; name one, or join them")
    has_words = table.width == 1 and any(name.count(" ") == table.texts(0)[0].count(" ") > 0 for name in table.header)
    if has_words and not any(spec.dtype.hasobject for spec in model.inputs):
        raise InputError(f"{table.path} has one column; if spaces part its cells, add 'sep= ' as its first line")
    targets = _label_columns(table, reading.label)
    if labelled and not targets:
        raise InputError(f"name the column of labels in {table.path} with --label; {suggest('', table.header)}")
    labels = table.numbers(targets) if len(targets) > 1 else table.labels(targets[0]) if targets else None
    label_names = [table.header[at] for at in targets]
    of_labels = {"label_names": label_names, "listed_classes": table.classes.get(",".join(label_names), ())}
    if len(model.inputs) > 1 or all(table.has(spec.name) and _width(spec) == 1 for spec in model.inputs):
        inputs = {spec.name: _input_from(table, spec, [table.column(spec.name)]) for spec in model.inputs}
        return _in_memory(inputs, labels, **of_labels)
    unused = {*targets, *map(table.column, reading.ignored_columns)}
    columns, names = _input_columns(table, unused, recorded_names(model, COLUMNS) or [], labelled)
    inputs = {model.inputs[0].name: _input_from(table, model.inputs[0], columns)}
    return _in_memory(inputs, labels, **of_labels, metadata={COLUMNS: json.dumps(names)} if names else {})


def _label_columns(table: Table, label: str | None) -> list[int]:
    if not label:
        return [table.column(name) for name in (LABELS, "label") if table.has(name)][:1]
    return [table.column(name) for name in ([label] if table.has(label) else label.split(","))]


def _input_columns(table: Table, unused: set[int], known: list[str], labelled: bool) -> tuple[list[int], list[str]]:
    """The columns of the model's one input, with their names. They are found by the `known` names if they can be."""
    columns = [at for at in range(table.width) if at not in unused]
    if not table.header:
        return columns, []
    missing = [name for name in known if not table.has(name) or table.column(name) in unused]
    if known and not (missing and labelled):
        return list(map(table.column, known)), known
    if missing:
        lack = f"the model was trained with a column {missing[0]!r}, which {table.path} lacks"
        if any(table.has(name) and columns[at : at + 1] != [table.column(name)] for at, name in enumerate(known)):
            raise InputError(f"{lack}, and its other columns are in another order; {suggest(missing[0], table.header)}")
        warn(f"{lack}, so columns are taken in order")
    return columns, [table.header[at] for at in columns]


def _width(spec: TensorSpec) -> int | None:
    rest = [] if spec.shape is None else [extent for extent in spec.shape[1:] if isinstance(extent, int)]
    return math.prod(rest) if spec.shape is not None and len(rest) == len(spec.shape[1:]) else None


def _input_from(table: Table, spec: TensorSpec, columns: list[int]) -> Array:
    if _width(spec) not in (None, len(columns)):
        titles = f": {', '.join(repr(table.header[at]) for at in columns[:12])}" if table.header else ""
        advice = "; leave some out with --ignore-column" if titles and len(columns) > (_width(spec) or 0) else ""
        raise InputError(
            f"the input {spec.name!r}, {spec.type_text}, takes {_width(spec)} columns, "
            f"but {table.path} has {len(columns)}{titles}{advice}"
        )
    values = np.array(list(map(table.texts, columns))).T if spec.dtype.hasobject else table.numbers(columns)
    return values.reshape(-1, *map(int, (spec.shape or ())[1:])) if _width(spec) else values  # type: ignore[arg-type]


def read_images(path: Path, model: Model, reading: Reading, labelled: bool) -> Dataset:
    if len(model.inputs) != 1:
        raise InputError(f"images need a model with one input, but this one has {[spec.name for spec in model.inputs]}")
    spec = model.inputs[0]
    path = find_splits(path)[0] if labelled else path
    files, skipped = image_files.find_images(path) if path.is_dir() else ([path], 0)
    preparation = choose_preparation(model, reading.image_size, reading.mean, reading.std)
    if labelled:
        in_classes = [file for file in files if path not in (file, file.parent)]
        skipped += len(files) - len(in_classes)
        files = in_classes
    if not files:
        raise InputError(f"{path} holds no images{' in sub-folders, one for each class' if labelled else ''}")
    for file in files:
        with image_files.open_image(file):
            pass  # a file that is no image is refused before the work begins
    labels = _folder_labels([file.relative_to(path).parts[:-1] for file in files], skips_splits=not labelled)
    if labelled and labels is not None:
        _warn_of_empty_classes(path, set(labels.tolist()))

    def at(draw: Callable[[int], Change], rows: Any) -> dict[str, Array]:
        images = [preparation.apply(files[row], draw(row)) for row in np.arange(len(files))[rows]]
        if len({image.shape for image in images}) > 1:
            raise InputError(f"the model's settings leave the images of {path} in several sizes; give --image-size")
        pixels = np.stack(images)
        return {spec.name: pixels if "float" in spec.dtype.name else np.rint(pixels)}

    plain = functools.partial(at, lambda _: Change())
    metadata = {IMAGE: json.dumps(asdict(preparation))}
    data = Dataset(plain, np.arange(len(files)), labels, list(map(str, files)), metadata, skipped)
    if augmentation := reading.augmentation:
        data.inputs_for_epoch = lambda epoch: functools.partial(at, functools.partial(augmentation.draw, epoch))
    return data


def _folder_labels(folders: list[tuple[str, ...]], skips_splits: bool) -> Array | None:
    """Each image's class, from the folders above it; None unless all have one."""
    if skips_splits and all(names and split_kind(names[0]) for names in folders):
        folders = [names[1:] for names in folders]
    return np.array([names[0] for names in folders]) if all(folders) else None


def _warn_of_empty_classes(folder: Path, classes: set[str]) -> None:
    """A link whose target is gone may have been a class too."""
    folders = (x.name for x in folder.iterdir() if x.is_dir() or not x.exists())
    if empty := sorted(name for name in folders if name not in classes and not image_files.is_hidden(name)):
        warn(f"these folders in {folder} hold no image that Pillow can read, so they are no classes: {empty}")
