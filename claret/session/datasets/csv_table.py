"""Reads a CSV file as spreadsheets save it. Rows and columns in messages count from 1, as in the spreadsheet."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from claret.errors import InputError, suggest
from claret.geometry import Array

_DELIMITERS = "\t;,|"
_ROWS_TO_SNIFF = 200
_ZEROS_OF_UTF16 = 0.1  # the least share of the bytes: every digit and delimiter has one
_SPACES = re.compile("[ \u00a0\u202f']")
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?%?", re.ASCII)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}%?")
_TRUTHS = {"true": "1", "false": "0"}

Row = tuple[int, list[str]]


def folded(text: str) -> str:
    """Equal for names that differ only in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # empty if the file has none
    rows: list[Row]
    delimiter: str
    column_numbers: list[int]  # in the spreadsheet, where there may be margins too

    @property
    def width(self) -> int:
        return len(self.rows[0][1])

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.header)

    def column(self, name: str) -> int:
        found = [at for at, title in enumerate(self.header) if folded(title) == folded(name)]
        if len(found) > 1:
            first, second = (self.column_numbers[at] for at in found[:2])
            raise InputError(f"{self.path}: the columns {first} and {second} are both called {name!r}")
        if not found:
            raise InputError(f"{self.path} has no column {name!r}; {suggest(name, self.header)}")
        return found[0]

    def texts(self, column: int) -> list[str]:
        for number, cells in self.rows:
            if not cells[column]:
                raise self.problem(number, column, "is empty")
        return [cells[column] for _, cells in self.rows]

    def is_numeric(self, column: int) -> bool:
        return all(map(_is_number, self.texts(column)))

    def numbers(self, columns: list[int]) -> Array:
        values, mark = np.empty((len(self.rows), len(columns))), self._decimal_mark()
        for at, column in enumerate(columns):
            for row, ((number, _), cell) in enumerate(zip(self.rows, self.texts(column), strict=True)):
                try:
                    values[row, at] = _value(_plain(cell), mark)
                except ValueError as error:
                    raise self.problem(number, column, f"holds {cell!r}, which {error}") from None
        return values

    def problem(self, row: int, column: int, text: str) -> InputError:
        title = f" ({self.header[column]!r})" if self.header else ""
        return InputError(f"{self.path}: row {row}, column {self.column_numbers[column]}{title} {text}")

    def _decimal_mark(self) -> str:
        """What the first number that leaves no doubt uses. Empty where only the likes of 1,234 are there to go by."""
        doubtful = set[str]()
        for cell in (_plain(cell) for _, cells in self.rows for cell in cells):
            if _NUMBER.fullmatch(cell) and (marks := re.findall("[.,]", cell)):
                if not _LIKE_THOUSANDS.fullmatch(cell):
                    return marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]
                doubtful.add(marks[0])
        return "." if "," not in doubtful else "," if self.delimiter == ";" and doubtful == {","} else ""


def read_table(path: Path) -> Table:
    try:
        text = _decoded(path.read_bytes())
        declared = re.match(r'"?sep=(.)"?[ \t]*(\r\n|\r|\n)', text, re.IGNORECASE)
        delimiter = declared[1] if declared else max(_DELIMITERS, key=lambda mark: _regularity(text, mark))
        rows = _rows(text, delimiter)[bool(declared) :]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (UnicodeError, csv.Error) as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    if not rows:
        raise InputError(f"{path} holds no rows")

    filled = Counter(sum(map(bool, cells)) for _, cells in rows).most_common(1)[0][0]
    while len(rows) > 1 and _is_title(rows[0][1], rows[1][1], filled):
        del rows[0]
    first = rows[0][1]
    has_header = not all(_is_number(cell) for cell in first if cell) and (
        len(rows) == 1 or not _is_like(first, rows[1][1])
    )
    if has_header and len(rows) == 1:
        raise InputError(f"{path} has a header, but no rows")
    width = max(at + 1 for _, cells in rows[: 1 if has_header else None] for at, cell in enumerate(cells) if cell)
    for number, cells in rows:
        if any(cells[width:]):
            raise InputError(f"{path}: row {number} has a value past column {width}, the last that has a name")
    # Columns without a name are margins if they are empty, and row numbers if they come first.
    kept = [at for at in range(width) if any(cells[at : at + 1] != [""] and cells[at:] for _, cells in rows)]
    kept = [at for at in kept if at or not has_header or first[0]]
    header, *body = [(number, [cells[at] if at < len(cells) else "" for at in kept]) for number, cells in rows]
    titles, body = (header[1], body) if has_header else ([], [header, *body])
    return Table(path, titles, body, delimiter, [at + 1 for at in kept])


def _decoded(contents: bytes) -> str:
    if contents.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise csv.Error("it is a spreadsheet; save it as CSV")
    for marks, encoding in (
        ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
        ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ):
        if contents.startswith(marks):
            return contents.decode(encoding)
    if contents.count(0) > len(contents) * _ZEROS_OF_UTF16:
        return contents.decode("utf-16-le" if contents[1::2].count(0) > contents[::2].count(0) else "utf-16-be")
    if 0 in contents:
        raise csv.Error(f"line {len(contents[: contents.index(0) + 1].splitlines())} holds a zero byte")
    try:
        return contents.decode("utf-8-sig")
    except UnicodeDecodeError:
        return contents.decode("cp1252", "replace")


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ((number, [cell.strip() for cell in cells]) for number, cells in enumerate(reader, 1))
    return [(number, cells) for number, cells in rows if any(cells)]


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows have the commonest width. A comma counts for less, since it may be decimal."""
    try:
        widths = Counter(len(cells) for _, cells in _rows("\n".join(text.splitlines()[:_ROWS_TO_SNIFF]), delimiter))
    except csv.Error:
        return 0
    return (
        max((count for width, count in widths.items() if width > 1), default=0) * (1 if delimiter == "," else 2)
        if widths[1] <= widths.total() / 2
        else 0
    )


def _is_title(cells: list[str], below: list[str], usual: int) -> bool:
    count = sum(map(bool, cells))
    is_text_above_text = not all(map(_is_number, filter(None, cells))) and not any(map(_is_number, below))
    return count < usual and (is_text_above_text or (count == 1 and not _is_number(max(cells)) and usual > 2))


def _is_like(first: list[str], second: list[str]) -> bool:
    """Whether two rows have their numbers in the same columns, and so are both data."""
    kinds = list(map(_is_number, first))
    return any(kinds) and kinds == list(map(_is_number, second))


def _plain(cell: str) -> str:
    lowered = cell.lower().replace("\u2212", "-")
    grouped = re.fullmatch(r"[+-]?\d{1,3}(\D\d{3})+([.,]\d*)?", lowered)
    return _TRUTHS.get(lowered, _SPACES.sub("", lowered) if grouped else lowered)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(_plain(cell)))


def _value(cell: str, mark: str) -> float:
    if not _NUMBER.fullmatch(cell):
        raise ValueError("is not a number")
    if not mark and "," in cell:
        raise ValueError("may have a decimal comma or a thousands separator; save the file without such separators")
    decimal, thousands = (",", ".") if mark == "," else (".", ",")
    whole, _, rest = cell.removesuffix("%").partition(decimal)
    is_grouped = re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+", whole) and not (
        mark == "," and _LIKE_THOUSANDS.fullmatch(cell)
    )
    if (thousands in whole and not is_grouped) or re.search("[.,]", rest):
        raise ValueError(f"does not fit the decimal {'comma' if decimal == ',' else 'point'} of the other numbers")
    value = float(whole.replace(thousands, "") + f".{rest}" * bool(rest)) / (100 if cell.endswith("%") else 1)
    if not np.isfinite(value):
        raise ValueError("is too large")
    return value
