"""Reads the items of a JSON, CSV, Parquet or plain text file, one at a time."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from claret.errors import InputError
from claret.runtime.model.formats.text_files import TextFile, format_suffix
from claret.session.data import parquet
from claret.session.data.csv_layout import BETWEEN_CELLS, CsvFile

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *parquet.SUFFIXES, ".txt")

_BLOCK_CHARS = 2**16
_FILLED = re.compile(r"\S")


class Item(NamedTuple):
    place: str
    value: Any
    classes: Mapping[str, Sequence[str]] = {}


def read_items(path: Path, encoding: str | None) -> Iterator[Item]:
    if (suffix := format_suffix(path)) not in SUFFIXES:
        if not path.exists():
            raise InputError(f"cannot read {path}: there is no such file or folder")
        raise InputError(f"cannot tell the format of {path}: end its name in .jsonl, .csv, .tsv, .parquet or .txt")
    if suffix in CSV_SUFFIXES:
        return _read_csv(path, encoding)
    if suffix in parquet.SUFFIXES:
        return (Item(f"{path}: row {at}", *record) for at, record in enumerate(parquet.read_records(path), 1))
    text = TextFile(path, encoding, "name its encoding with --encoding")
    if suffix in JSON_SUFFIXES:
        return _JsonReader(text).items()
    return (Item(f"{path}: line {at}", line.rstrip("\r\n")) for at, line in enumerate(text.lines(), 1) if line.strip())


def _read_csv(path: Path, encoding: str | None) -> Iterator[Item]:
    file = CsvFile(path, encoding)
    if not file.header:
        raise InputError(f"{path} needs a first row that names its columns, such as text,label")
    if twice := next((title for at, title in enumerate(file.header) if title and title in file.header[:at]), None):
        raise InputError(f"{path}: two columns are both called {twice!r}")
    for number, record in file.records():
        cells = zip(file.header, record.split(BETWEEN_CELLS), strict=False)
        yield Item(f"{path}: row {number}", {title: cell for title, cell in cells if title})


class _JsonReader:
    """Reads values that follow one another, as in JSONL, or the items of one array."""

    def __init__(self, text: TextFile) -> None:
        self._path = text.path
        self._pieces = text.lines(_BLOCK_CHARS)
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._at = 0  # in the buffer
        self._line = 1  # of that place

    def items(self) -> Iterator[Item]:
        if self._peek() != "[":
            while self._peek():
                yield self._read_item(f"{self._path}: line {self._line}")
            return
        self._move_to(self._at + 1)
        count = 0
        while self._peek() != "]":
            count += 1
            yield self._read_item(f"{self._path}: item {count}")
            if self._peek() == ",":
                self._move_to(self._at + 1)
            elif self._peek() != "]":
                raise InputError(f"{self._path}: line {self._line} is not JSON: a comma or ] must follow item {count}")
        self._move_to(self._at + 1)
        if self._peek():
            raise InputError(
                f"{self._path}: line {self._line} follows a whole array; each row must be an object with named "
                'fields, such as {"messages": [...]}'
            )

    def _peek(self) -> str:
        """Moves to the next character that is no space. Empty at the end of the file."""
        while not (found := _FILLED.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def _read_item(self, place: str) -> Item:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text cannot mend a fault that a line's end follows.
                may_be_cut = "\n" not in self._buffer[error.pos :]
                if not (may_be_cut and self._read_more()):
                    raise self._describe(place, error) from error
            except (ValueError, RecursionError) as error:
                raise InputError(f"{place} cannot be read: {error}") from error
            else:
                self._move_to(end)
                return Item(place, value)

    def _describe(self, place: str, error: json.JSONDecodeError) -> InputError:
        line = self._line + error.doc[: error.pos].count("\n", self._at)
        where = f"at its character {error.pos - self._at + 1}" if line == self._line else f"in line {line}"
        return InputError(f"{place} is not JSON: {error.msg.removesuffix(' at')}, {where}")

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long value is parsed only a few times."""
        wanted = max(_BLOCK_CHARS, len(self._buffer) - self._at)
        pieces = []
        while wanted > 0 and (piece := next(self._pieces, "")):
            pieces.append(piece.rstrip("\r\n") + "\n" if piece[-1] in "\r\n" else piece)
            wanted -= len(piece)
        if pieces:
            self._buffer = "".join([self._buffer[self._at :], *pieces])
            self._at = 0
        return bool(pieces)

    def _move_to(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end
