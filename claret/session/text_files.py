"""Reads the text files that users bring."""

import math
from pathlib import Path
from typing import Any

import charset_normalizer

from claret.errors import InputError, warn
from claret.runtime.model.files import FilePath

# Left to choose freely, charset-normalizer takes small Western files for UTF-16, and some UTF-8 for Windows-1252. So a
# file without a zero byte gets the first encoding that decodes it: a sample of one byte leaves nothing else to score.
_WITHOUT_ZEROS: dict[str, Any] = {"cp_isolation": ["utf_8", "cp1252"], "steps": 1, "chunk_size": 1}
_WITH_ZEROS: dict[str, Any] = {"cp_isolation": ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]}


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


def _detected(contents: bytes) -> str:
    candidates = _WITH_ZEROS if 0 in contents else _WITHOUT_ZEROS
    match = charset_normalizer.from_bytes(contents, threshold=math.inf, preemptive_behaviour=False, **candidates).best()
    return match.encoding.replace("_", "-") if match else "cp1252"


def _last_line(text: str) -> int:
    return 1 + text.count("\n") + text.count("\r") - text.count("\r\n")
