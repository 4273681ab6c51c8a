"""Images that a table lists or holds: Kaggle's train.csv, and Hugging Face's metadata.csv and Parquet files."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from claret.errors import InputError, suggest
from claret.runtime.model.formats.text_files import format_suffix, name_key
from claret.session.data import parquet
from claret.session.data.classes import class_key
from claret.session.data.image_files import (
    EmbeddedImage,
    ImageFile,
    find_images,
    folders_with_images,
    has_image_suffix,
    holds_images,
    is_hidden,
)
from claret.session.data.image_set import ImageSet, LazyList
from claret.session.data.loss_fields import check_weight
from claret.session.data.mask_folders import IMAGE_WORDS, MASK_WORDS
from claret.session.data.row import Columns, Row
from claret.session.data.row_files import CSV_SUFFIXES, JSON_SUFFIXES, read_items
from claret.session.data.rows import Rows, read_rows
from claret.session.data.splits import split_in, split_kind, words_in
from claret.session.data.spool import Spool

SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *parquet.SUFFIXES)

_METADATA = "metadata"
_TABLE_WORDS = {_METADATA, "labels", "label", "classes", "annotations", "data", "set"}
_FILE_WORDS = IMAGE_WORDS | {"file", "filename", "filenames", "path", "filepath", "filepaths", "fname"}
_ID_WORDS = {"id", "uid"}
_LABEL_WORDS = {"label", "labels", "class", "category", "target"}
_SPLIT_COLUMNS = "split", "subset", "data set"


@dataclass(frozen=True)
class ImageTables:
    """The tables of a data set.

    Attributes:
        files: By split. Those whose names tell none are under None.
        first: The first row, which shows the columns.
    """

    files: dict[str | None, list[Path]]
    first: Row
    encoding: str | None

    @property
    def are_embedded(self) -> bool:
        return any(_contents_of(self.first.get(name)) for name in self.first.names)

    @property
    def names_files(self) -> bool:
        """Whether a column holds images, or names them with their suffixes."""
        return bool(_image_columns(self.first))

    def read_all(self) -> ImageSet:
        return self._read([file for files in self.files.values() for file in files], None)

    def read_split(self, kind: str, labelled: bool, label: str | None) -> ImageSet | None:
        """None if there is no such split, or if it is published without the labels that are needed."""
        if not (files := self.files.get(kind) or self.files.get(None)):
            return None
        first = _first_row(files[0], self.encoding, self.first.columns) or self.first
        may_lack_labels = labelled and kind != "train" and not _mask_column(first)
        if may_lack_labels and not _label_candidates(first):
            return None
        found = self._read(files, None if kind in self.files else kind)
        if not found.rows:
            return None
        found = replace(found, split=kind if kind in self.files else found.split)
        if not labelled:
            return found
        columns = [] if found.masks else _label_columns(found.rows, label, _label_candidates(first))
        if columns and may_lack_labels and not any(row.has(name) for row in found.rows for name in columns):
            return None
        for row in found.rows:
            check_weight(row, columns if label or len(columns) == 1 else ())  # weights of 0 and 1 look like a class
        return replace(found, label_columns=columns)

    def _read(self, files: Sequence[Path], kind: str | None) -> ImageSet:
        """With a `kind`, only the rows that say they are of that split."""
        parts = [read_rows(file, self.encoding, self.first.columns) for file in files]
        rows: Sequence[Row] = Rows(*parts)
        sources = [file for file, part in zip(files, parts, strict=True) for _ in range(len(part))]
        first = rows[0]
        if not (column := _image_column(first)):
            raise first.problem(f"has no column of images; {suggest('image', first.names)}")
        places = _places_in_split(rows, column, kind) if kind else range(len(rows))
        finder = _Finder()
        plain = Spool[tuple[str, dict[str, Any]]]()
        paths: dict[str, list[str]] = {name: [] for name in (column, _mask_column(first)) if name}
        names = []
        for at in places:
            row = rows[at]
            plain.append((row.place, {key: _without_bytes(value) for key, value in row.fields.items()}))
            for name, found in paths.items():
                is_embedded = _contents_of(row.get(name))
                found.append("" if is_embedded else str(finder.find(row, name, sources[at], is_mask=name != column)))
            names.append(paths[column][-1] or row.place)

        def files_in(name: str) -> Sequence[ImageFile]:
            def file_at(at: int) -> ImageFile:
                if path := paths[name][at]:
                    return Path(path)
                row = rows[places[at]]
                return EmbeddedImage(f"in {row.place}, column {name!r}", _contents_of(row.get(name)) or b"")

            return LazyList(len(places), file_at)

        images, *masks = map(files_in, paths)
        light = LazyList(len(places), lambda at: replace(first, place=plain[at][0], fields=plain[at][1]))
        split = kind if len(places) < len(rows) else None
        folders = [files[0].parent, *([files[0].parent.parent] if files[0].parent.name == "data" else [])]
        return ImageSet(images, names, split, masks=masks[0] if masks else (), folders=folders, rows=light)


def find_image_tables(
    path: Path, encoding: str | None, columns: Columns, labelled: bool, has_label: bool = False
) -> ImageTables | None:
    """A file that has a column of images, or such files in a folder. None for any other data.

    A folder of classes goes by its sub-folders, unless its metadata has labels or `has_label` says that a column does.
    """
    files = defaultdict[str | None, list[Path]](list)
    firsts = {}
    candidates = list(_tables_in(path)) if path.is_dir() else [path] if format_suffix(path) in SUFFIXES else []
    for file in candidates:
        is_own = format_suffix(file) in parquet.SUFFIXES or _METADATA in words_in(file.stem)
        if (labelled or is_own or file == path) and (row := _first_row(file, encoding, columns)) and _image_column(row):
            firsts[file] = row
            files[None if file == path else split_in(file.relative_to(path))].append(file)
    if labelled and path.is_dir() and not files.keys() & {"train", None}:
        _check_unneeded(path, [x for x in candidates if x.parent == path], encoding)
    if not files:
        return None
    main = files.get("train") or next(iter(files.values()))
    first = firsts[main[0]]
    if path.is_dir() and not (has_label or _contents_of(first.get(_image_column(first) or ""))):
        is_labelled_metadata = main[0].stem.lower() == _METADATA and any(map(first.has, ("label", "labels")))
        if labelled and not is_labelled_metadata and not _mask_column(first) and _has_class_folders(path):
            return None
    for alike in files.values():
        kinds = {(file.parent, re.sub(r"\d+", "", file.name)) for file in alike}
        if len(kinds) > 1 and len({file.parent for file in alike if file.stem.lower() == _METADATA}) < len(alike):
            raise InputError(f"{alike[0]} and {alike[-1]} both list images; name one of them as the data")
    return ImageTables(dict(files), first, encoding)


def _tables_in(folder: Path) -> Iterator[Path]:
    """Parquet files, and those that are called after a split or their labels, down to the folders of splits."""
    for suffix in SUFFIXES:
        any_case = "".join(f"[{x}{x.upper()}]" for x in suffix)
        for file in sorted(x for depth in ("", "*/", "*/*/") for x in folder.glob(f"{depth}*{any_case}")):
            place = file.relative_to(folder)
            is_named = all(x in _TABLE_WORDS or split_kind(x) for x in words_in(file.stem) or [""])
            if (is_named or suffix in parquet.SUFFIXES) and not any(map(is_hidden, place.parts)):
                yield file


def _check_unneeded(root: Path, tables: Sequence[Path], encoding: str | None) -> None:
    """Without its train.csv, the folders train_images/ and test_images/ would pass for two classes."""
    needed = [x for x in tables if format_suffix(x) in CSV_SUFFIXES and split_in(PurePath(x.name)) == "train"]
    if needed and holds_images(root) and not _has_class_folders(root):
        choices = suggest("image", read_rows(needed[0], encoding)[0].names)
        raise InputError(f"{needed[0]} has no column of images; name it with --column image=NAME; {choices}")


def _has_class_folders(root: Path) -> bool:
    folders = folders_with_images(root)
    folders = next((folders_with_images(x) for x in folders if split_kind(x.name) == "train"), folders)
    return sum(not any(x in IMAGE_WORDS or split_kind(x) for x in words_in(folder.name)) for folder in folders) > 1


def _first_row(path: Path, encoding: str | None, columns: Columns) -> Row | None:
    """A file that cannot be read is left to the reader of plain tables, which says why."""
    try:
        item = next(read_items(path, encoding), None)
    except InputError:
        if path.stem.lower() == _METADATA and path.suffix.lower() != ".json":
            raise
        return None
    return Row(item.place, item.value, columns, item.classes) if item and isinstance(item.value, dict) else None


def _image_columns(row: Row) -> list[str]:
    """Those whose cells are images, or else names with an image's suffix."""
    embedded = [name for name in row.names if _contents_of(row.get(name))]
    return embedded or [name for name in row.names if has_image_suffix(PurePath(_name_in(row.get(name))))]


def _image_column(row: Row) -> str | None:
    if found := _image_columns(row):
        return min(found, key=lambda name: (_is_for_masks(name), name_key(name) not in ("image", "file_name")))
    others = [name for name in row.names if _LABEL_WORDS.isdisjoint(words_in(name))]
    titled = (
        name for words in (_FILE_WORDS, _ID_WORDS, {"name"}) for name in others if not words.isdisjoint(words_in(name))
    )
    return next(titled, None)


def _mask_column(row: Row) -> str | None:
    return next((name for name in _image_columns(row) if _is_for_masks(name) and name != _image_column(row)), None)


def _is_for_masks(title: str) -> bool:
    return not MASK_WORDS.isdisjoint(words_in(title))


def _label_candidates(row: Row) -> list[str]:
    def is_other(name: str) -> bool:
        words = set(words_in(name))
        is_reference = bool(words & (_FILE_WORDS | _ID_WORDS)) and not words & _LABEL_WORDS
        return is_reference or name_key(name) in (*_SPLIT_COLUMNS, "unnamed: 0", "index")

    return [name for name in row.names if name not in (_image_column(row), *_image_columns(row)) and not is_other(name)]


def _label_columns(rows: Sequence[Row], label: str | None, candidates: list[str]) -> list[str]:
    """Those that --label names; else the one called label, the only one, or all if they hold only 0 and 1."""
    first = rows[0]
    titles = {name_key(name): name for name in first.names}
    if label:
        wanted = [label] if name_key(label) in titles else label.split(",")
        if strays := [name for name in wanted if name_key(name) not in titles]:
            raise first.problem(f"has no column {strays[0]!r}; {suggest(strays[0], candidates)}")
        return [titles[name_key(name)] for name in wanted]
    if named := [name for name in candidates if name_key(name) in ("labels", "label")]:
        return named[:1]
    cells = (class_key(str(row.get(name))) for row in rows for name in candidates)
    if len(candidates) == 1 or (candidates and all(cell in ("0", "1", "false", "true") for cell in cells)):
        return candidates
    raise first.problem(f"has no column 'label'; name that of the labels with --label; {suggest('', candidates)}")


def _contents_of(cell: Any) -> bytes | None:
    contents = cell.get("bytes") if isinstance(cell, dict) else cell
    return contents if isinstance(contents, bytes) else None


def _name_in(cell: Any) -> str:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return str(name).strip().replace("\\", "/") if isinstance(name, str | int | float) else ""


def _without_bytes(cell: Any) -> Any:
    return _name_in(cell) if _contents_of(cell) else cell


def _places_in_split(rows: Iterable[Row], column: str, kind: str) -> Sequence[int]:
    """By a column for it, or by the first folder in each image's name. Every row must tell its split."""
    kinds = []
    for row in rows:
        stated = next((str(row.get(name)) for name in _SPLIT_COLUMNS if row.has(name)), None)
        kinds.append(split_kind(stated or _name_in(row.get(column)).removeprefix("./").partition("/")[0]))
    if None in kinds or "train" not in kinds:
        return range(len(kinds) if kind == "train" else 0)
    return [at for at, own in enumerate(kinds) if own == kind]


class _Finder:
    """Finds the file that a cell names. It may lack its folders and its suffix, or have another letter case."""

    def __init__(self) -> None:
        self._indexes: dict[Path, dict[str, list[str]]] = {}

    def find(self, row: Row, column: str, table: Path, is_mask: bool) -> Path:
        if not (name := _name_in(row.get(column))):
            raise row.problem(f"has no image in {column!r}")
        if "\0" not in name and len(name) < 4096 and _is_file(path := table.parent / name):
            return path
        given = PurePath(name)
        stem = given.stem if has_image_suffix(given) else given.name
        found = [PurePath(x) for x in self._index(table).get(_file_key(stem), [])]
        ending = [name_key(x) for x in given.parent.parts[-1:]]
        found = [x for x in found if [name_key(y) for y in x.parent.parts[-1:]] == ending] if ending else found
        for is_better in (
            lambda x: is_mask == _is_for_masks(str(x.parent)),
            lambda x: x.suffix.lower() == given.suffix.lower(),
            lambda x: x.stem == stem,
        ):
            found = list(filter(is_better, found)) or found
        if not found:
            raise row.problem(f"names the image {name!r} in {column!r}, but {table.parent.resolve()} holds none such")
        if len(found) > 1:
            first, second = (table.parent / x for x in found[:2])
            raise row.problem(f"names the image {name!r}, which may be {first} or {second}; write its folder too")
        return table.parent / found[0]

    def _index(self, table: Path) -> dict[str, list[str]]:
        """The images near a table, by name. Where its split has a folder, those of other splits are left out."""
        if table not in self._indexes:
            own = split_in(PurePath(table.name)) or "train"
            files = [x.relative_to(table.parent) for x in find_images(table.parent)[0]]
            splits = {folder: split_in(folder) for folder in {x.parent for x in files}}
            index = self._indexes[table] = {}
            for file in files:
                if splits[file.parent] in (own, None) or own not in splits.values():
                    index.setdefault(_file_key(file.stem), []).append(str(file))
        return self._indexes[table]


def _is_file(path: Path) -> bool:
    with contextlib.suppress(OSError):  # the name is too long
        return path.is_file()
    return False


def _file_key(stem: str) -> str:
    """A spreadsheet drops the zeros before a number."""
    key = class_key(stem)
    return key.lstrip("0") if key.isdigit() else key
