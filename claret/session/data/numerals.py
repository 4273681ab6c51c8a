"""Numbers as spreadsheets spell them: decimal commas, thousands separators, percentages, TRUE and FALSE."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?%?", re.ASCII)
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity|∞)|na|#?n/a|#(num|value|div/0)!")
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}%?")
_GROUPED = re.compile(r"[+-]?\d{1,3}(\D\d{3})+([.,]\d*)?")
_OTHER_MARK = {".": ",", ",": "."}
_TRUTH = {"true": "1", "false": "0"}


def are_numbers(cells: Sequence[str], with_gaps: bool = True) -> list[bool]:
    """Which cells hold numbers. `with_gaps` counts the likes of NaN beside a number, lest they pass for names."""
    plain = {cell: _plain(cell) for cell in set(cells)}
    found = {cell for cell, text in plain.items() if _NUMBER.fullmatch(text)}
    if with_gaps and found:
        found |= {cell for cell, text in plain.items() if _NOT_FINITE.fullmatch(text)}
    return [cell in found for cell in cells]


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """The mark that more of these cells fit. Empty where only the likes of 1,234 are there to go by."""
    numbers = list(filter(_NUMBER.fullmatch, map(_plain, cells)))
    votes = Counter(mark for text in numbers for mark in ".," if _grammar(mark).fullmatch(text))
    if votes["."] != votes[","]:
        return "." if votes["."] > votes[","] else ","
    return "," if delimiter == ";" and any("," in text for text in numbers) else ""


def value(cell: str, mark: str) -> float:
    """The cell's number. A cell that holds none gives a value that is not finite."""
    if not _fits(text := _plain(cell), mark):
        return math.nan
    decimal = mark or "."
    number = float(text.rstrip("%").replace(_OTHER_MARK[decimal], "").replace(decimal, "."))
    return number / 100 if text.endswith("%") else number


def describe_problem(cell: str, mark: str) -> str:
    """Why `value` has no finite number for this cell."""
    if _NOT_FINITE.fullmatch(text := _plain(cell)):
        return "is not a number, or not a finite one"
    if not _NUMBER.fullmatch(text):
        return "is not a number"
    if _fits(text, mark):
        return "is too large"
    if not mark and "," in text:
        return "may have a decimal comma or a thousands separator; save the file without such separators"
    remedy = "; save the file without thousands separators" if _LIKE_THOUSANDS.fullmatch(text) else ""
    return f"does not fit the decimal {'comma' if mark == ',' else 'point'} of the other numbers{remedy}"


@functools.cache
def _grammar(mark: str) -> re.Pattern[str]:
    """The pattern of numbers with this decimal mark. Without one, no comma is allowed."""
    decimal = mark or "."
    integer = rf"\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}]\d{{3}})+" if mark else r"\d+"
    return re.compile(rf"[+-]?(({integer})([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?%?", re.ASCII)


def _fits(text: str, mark: str) -> bool:
    if mark == "," and "." in text and _LIKE_THOUSANDS.fullmatch(text):
        return False  # a lone 1.234 may as well come from a program that writes decimal points
    return bool(_grammar(mark).fullmatch(text))


def _plain(cell: str) -> str:
    text = cell.strip().lower().replace("\u2212", "-")
    return re.sub("[ \u00a0\u202f']", "", text) if _GROUPED.fullmatch(text) else _TRUTH.get(text, text)
