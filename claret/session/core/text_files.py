"""Reads the text files that users bring, and compares the names in them."""

import json
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

import charset_normalizer

from claret.errors import InputError, warn
from claret.runtime.model.files import FilePath

# Left to choose among all encodings, charset-normalizer garbles small Western files.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BYTES_TO_RANK = 4096
_NUMBER = re.compile(r"[-+]\d+\.?\d*(e[-+]?\d+)?")


def folded(text: str) -> str:
    """Equal for names that differ only in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def as_cell(text: str) -> str:
    """For a CSV file. A spreadsheet would run a text that starts like a formula, and is no plain number."""
    return "'" * (text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _NUMBER.fullmatch(text)) + text


def read_text(path: FilePath, encoding: str | None = None, remedy: str = "save it as UTF-8") -> str:
    """Without an `encoding`: Unicode, or else Windows-1252 with a warning. `remedy` ends the messages about that."""
    try:
        contents = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if contents.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is not a text file: it is a spreadsheet or an archive; save it as CSV or other text")

    taken = encoding or _detected(contents)
    is_guess = not encoding and not taken.startswith("utf")
    try:
        text = contents.decode(taken, "replace" if is_guess else "strict").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _last_line(error.object[: error.start].decode(taken, "replace"))
        raise InputError(f"{path}: line {line} is not text in the encoding {taken}; {remedy}") from error
    except (LookupError, ValueError) as error:
        raise InputError(f"the encoding {taken!r} is unknown; give one like utf-8, cp1251, gbk or shift-jis") from error
    if "\0" in text:
        line = _last_line(text[: text.index("\0")])
        raise InputError(f"{path}: line {line} holds a zero byte, so it is not text in the encoding {taken}; {remedy}")
    if is_guess:
        warn(f"{path} is not UTF-8, and was read in the encoding {taken} (Western); if that garbles it, {remedy}")
    return text


def read_json(path: FilePath) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object, but holds a {type(found).__name__}")
    return found


def _detected(contents: bytes) -> str:
    """Of the encodings that fit, the one that shows most delimiters and fewest zeros.

    The library's own order is made for prose, and takes some small tables for Chinese in UTF-16.
    """
    matches = charset_normalizer.from_bytes(contents, threshold=math.inf, cp_isolation=_ENCODINGS)
    has_mark = {"cp1252": False} | {match.encoding: match.bom for match in matches}

    def rank(encoding: str) -> tuple[bool, float, bool]:
        start = contents[:_BYTES_TO_RANK].decode(encoding, "replace")
        return has_mark[encoding], sum(map(start.count, "\r\n\t,;:")) / (1 + start.count("\0")), encoding == "utf_8"

    return max(has_mark, key=rank).replace("_", "-")


def _last_line(text: str) -> int:
    return 1 + text.count("\n") + text.count("\r") - text.count("\r\n")
