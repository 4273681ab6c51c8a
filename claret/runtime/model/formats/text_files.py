"""Reads the text files that users bring, and compares the names in them."""

import json
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

from claret.errors import InputError, warn
from claret.runtime.model.files import FilePath

# Left to choose among all encodings, charset-normalizer garbles small Western files.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NUMBER = re.compile(r"[-+]\d+\.?\d*(e[-+]?\d+)?")


def name_key(text: str) -> str:
    """A key that is equal for names that differ only in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_cell(text: str) -> str:
    """The text for a CSV file. A spreadsheet would run a text that starts like a formula, and is no plain number."""
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def read_text(path: FilePath, encoding: str | None = None, remedy: str = "save it as UTF-8") -> str:
    """Without an `encoding`: Unicode, or else Windows-1252 with a warning. `remedy` ends the messages about that."""
    try:
        contents = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    try:
        text = contents.decode(encoding).removeprefix("\ufeff") if encoding else _decode(contents, path, remedy)
    except UnicodeDecodeError as error:
        line = contents.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not text in the encoding {encoding}; {remedy}") from error
    except (LookupError, ValueError) as error:
        raise InputError(f"the encoding {encoding!r} is unknown; give one like utf-8, cp1251 or gbk") from error
    if text is None:
        raise InputError(f"{path} is not text in UTF-8; if it is a spreadsheet, save it as CSV, or else {remedy}")
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise InputError(f"{path} is not text in {encoding or 'UTF-8'}: line {line} holds a zero byte; {remedy}")
    return text


def read_json(path: FilePath) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object, but holds a {type(found).__name__}")
    return found


def _decode(contents: bytes, path: FilePath, remedy: str) -> str | None:
    import charset_normalizer  # slow to import

    matches = charset_normalizer.from_bytes(contents, threshold=math.inf, cp_isolation=_ENCODINGS)
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match and match.encoding == "cp1252" and b"\0" not in contents:
        warn(f"{path} is not UTF-8, and was read in the encoding cp1252 (Western); if that garbles it, {remedy}")
    return None if match is None else str(match)
