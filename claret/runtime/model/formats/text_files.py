"""Reads the text files that users bring, and compares the names in them."""

import contextlib
import gzip
import io
import itertools
import json
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from claret.errors import InputError, warn
from claret.runtime.model.files import FilePath

# Left to choose among all encodings, charset-normalizer garbles small Western files.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BLOCK_BYTES = 2**18
_NUMBER = re.compile(r"[-+]\d+\.?\d*(e[-+]?\d+)?")


def name_key(text: str) -> str:
    """A key that is equal for names that differ only in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_cell(text: str) -> str:
    """The text for a CSV file. A spreadsheet would run a text that starts like a formula, and is no plain number."""
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def format_suffix(path: Path) -> str:
    """The suffix that tells a file's format, before any .gz."""
    return (path.with_suffix("") if _is_gzipped(path) else path).suffix.lower()


def read_text(path: FilePath, encoding: str | None = None, remedy: str = "save it as UTF-8") -> str:
    """Without an `encoding`: Unicode, or else Windows-1252 with a warning. `remedy` ends the messages about that."""
    return "".join(TextFile(path, encoding, remedy).lines())


class TextFile:
    """A file, perhaps gzipped, that is read line by line. The arguments are those of `read_text`."""

    def __init__(self, path: FilePath, encoding: str | None = None, remedy: str = "save it as UTF-8") -> None:
        self.path = Path(path)
        self._remedy = remedy
        self._encoding = encoding or self._find_encoding()

    def lines(self, longest: int = -1) -> Iterator[str]:
        """The lines with their ends. One of more than `longest` characters comes in pieces."""
        number = 1
        with self._open() as file, self._decode(file) as text:
            try:
                line = text.readline(longest).removeprefix("\ufeff") or text.readline(longest)
                while line:
                    if "\0" in line:
                        raise InputError(
                            f"{self.path} is not text in {self._encoding}: line {number} holds a zero byte; "
                            f"{self._remedy}"
                        )
                    yield line
                    number += line[-1] in "\r\n"
                    line = text.readline(longest)
            except UnicodeError as error:
                number += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
                raise InputError(
                    f"{self.path}: line {number} is not text in the encoding {self._encoding}; {self._remedy}"
                ) from error

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with gzip.open(self.path) if _is_gzipped(self.path) else self.path.open("rb") as file:
                yield file
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}") from error

    def _decode(self, file: BinaryIO) -> io.TextIOWrapper:
        try:
            return io.TextIOWrapper(file, self._encoding, newline="")
        except (LookupError, ValueError) as error:
            raise InputError(
                f"the encoding {self._encoding!r} is unknown; give one like utf-8, cp1251 or gbk"
            ) from error

    def _find_encoding(self) -> str:
        """The first block that is not ASCII decides."""
        with self._open() as file:
            blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
            block = next(itertools.filterfalse(bytes.isascii, blocks), b"")
            # In every encoding here, two ASCII bytes at a multiple of 4 begin a character.
            sample = bytearray(block)
            while not (more := file.read(4))[:2].isascii():
                sample += more
        if not sample:
            return "UTF-8"
        import charset_normalizer  # slow to import

        matches = charset_normalizer.from_bytes(bytes(sample), threshold=math.inf, cp_isolation=_ENCODINGS)
        encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default=None)
        if encoding is None or (encoding == "cp1252" and b"\0" in sample):
            raise InputError(
                f"{self.path} is not text in UTF-8; if it is a spreadsheet, save it as CSV, or else {self._remedy}"
            )
        if encoding == "cp1252":
            warn(
                f"{self.path} is not UTF-8, and was read in the encoding cp1252 (Western); if that garbles it, "
                f"{self._remedy}"
            )
        return encoding.replace("utf_", "UTF-")


def read_json(path: FilePath) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object, but holds a {type(found).__name__}")
    return found


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
