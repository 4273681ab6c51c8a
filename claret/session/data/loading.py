"""From a user's file or folder to a model's inputs and labels."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, suggest, warn
from claret.geometry import Array
from claret.runtime.model.formats.text_files import format_suffix
from claret.runtime.model.mapping import check_readable
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec
from claret.session.data import parquet
from claret.session.data.arrays import read_arrays
from claret.session.data.augmentation import Augmentation, Change
from claret.session.data.csv_table import Table, read_table
from claret.session.data.dataset import Dataset
from claret.session.data.image_files import ImageFile, Watch, check_image, unwatched
from claret.session.data.image_set import ImageSet
from claret.session.data.image_settings import choose_preparation, published_preparation
from claret.session.data.image_sources import ImageSource
from claret.session.data.images import Preparation
from claret.session.data.model_settings import recorded_names
from claret.session.data.row import Columns
from claret.session.data.split_files import Split
from claret.session.training.fit.batches import COLUMNS, IMAGE
from claret.session.training.fit.prefetch import prefetch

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
    columns: Columns = field(default_factory=Columns)
    encoding: str | None = None
    augmentation: Augmentation | None = None


def read_dataset(path: Path | Split, model: Model, reading: Reading, labelled: bool) -> Dataset:
    """The samples in a file or folder. `labelled` demands labels; otherwise they are read if they are there."""
    source = find_image_source(path, model, reading, labelled) if isinstance(path, Path) else None
    if source is not None and (source or (isinstance(path, Path) and path.is_dir())):
        return read_images(source.read_any("train"), model, reading, labelled)
    if reading.augmentation:
        raise InputError(f"--augment and --flip are for a folder of images, but the data is {path}")
    if isinstance(path, Split) or format_suffix(path) in _TABLE_SUFFIXES:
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
    unused = {*targets, *map(table.column, reading.columns.ignored)}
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


def find_image_source(path: Path, model: Model, reading: Reading, labelled: bool) -> ImageSource:
    return ImageSource(path, model, labelled, reading.label, reading.columns, reading.encoding)


def read_images(found: ImageSet, model: Model, reading: Reading, labelled: bool, watch: Watch = unwatched) -> Dataset:
    """A damaged image is refused before the work begins."""
    check_one_input(model)
    if found.masks:
        raise InputError(f"{found.names[0]} has a mask and no label, so it is for --task segmentation")
    preparation = choose_preparation(model, reading.image_size, reading.mean, reading.std)
    for _ in watch(prefetch(functools.partial(check_image, decodes=labelled), found.images), len(found.images)):
        pass
    data = image_dataset(found.images, found.names, model, lambda _: preparation, reading.augmentation)
    data.labels = found.labels
    if found.label_columns:
        data.labels = np.array([",".join(str(row.get(x)).strip() for x in found.label_columns) for row in found.rows])
    metadata = {IMAGE: json.dumps(asdict(preparation))}
    return replace(data, metadata=metadata, skipped=found.skipped, label_names=found.label_columns, table=found.rows)


def image_dataset(
    files: Sequence[ImageFile], names: Sequence[str], model: Model, preparation_at: Callable[[int], Preparation],
    augmentation: Augmentation | None = None,
) -> Dataset:  # fmt: skip
    spec = model.inputs[0]
    everything = np.arange(len(files))

    def at(draw: Callable[[int], Change], rows: Any) -> dict[str, Array]:
        images = [preparation_at(row).apply(files[row], draw(row)) for row in everything[rows]]
        if len({image.shape for image in images}) > 1:
            raise InputError("the model's settings leave the images in several sizes; give --image-size")
        pixels = np.stack(images)
        return {spec.name: pixels if "float" in spec.dtype.name else np.rint(pixels)}

    data = Dataset(functools.partial(at, lambda _: Change()), everything, names=names)
    if augmentation:
        data.inputs_for_epoch = lambda epoch: functools.partial(at, functools.partial(augmentation.draw, epoch))
    return data


def check_one_input(model: Model) -> None:
    if len(model.inputs) != 1:
        raise InputError(f"images need a model with one input, but this one has {[spec.name for spec in model.inputs]}")
