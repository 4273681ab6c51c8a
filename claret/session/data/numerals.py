"""Numbers as spreadsheets spell them: decimal commas, thousands separators, percentages, TRUE and FALSE."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from claret.geometry import Array
from claret.session.data.arrow import Column, to_numpy

_NUMBER = r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?%?"
_NOT_FINITE = r"[+-]?(nan|inf|infinity|∞)|na|#?n/a|#(num|value|div/0)!"
_LIKE_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}%?"
_GROUPED = r"[+-]?\d{1,3}(\D\d{3})+([.,]\d*)?"
_OTHER_MARK = {".": ",", ",": "."}


def are_numbers(cells: Column, with_gaps: bool = True) -> Array:
    """Which cells hold numbers. `with_gaps` counts the likes of NaN beside a number, lest they pass for names."""
    plain = _plain(cells)
    found = _matches(plain, _NUMBER)
    return found | _matches(plain, _NOT_FINITE) if with_gaps and found.any() else found


def decimal_mark(columns: Sequence[pa.ChunkedArray], delimiter: str) -> str:
    """The mark that more numbers fit. Empty where only the likes of 1,234 are there to go by."""
    if not any(_contains(column, ",") for column in columns):
        return "."
    cells = pa.chunked_array([chunk for column in columns for chunk in column.chunks])
    plain = _plain(pc.utf8_trim_whitespace(cells.filter(pc.match_substring_regex(cells, "[.,]"))))
    points, commas = (_matches(plain, _grammar(mark)).sum() for mark in ".,")
    if points != commas:
        return "." if points > commas else ","
    has_commas = _contains(plain.filter(_fullmatch(plain, _NUMBER)), ",")
    return "," if delimiter == ";" and has_commas else ""


def values(cells: Column, mark: str) -> Array:
    """The cells' numbers. A cell that holds none gives a value that is not finite."""
    with contextlib.suppress(pa.ArrowInvalid):  # most columns need no more than this
        if mark != ",":
            return _floats(cells)
        if not _contains(cells, "."):
            return _floats(pc.replace_substring(cells, ",", "."))
    plain = _plain(cells)
    decimal = mark or "."
    fit = _fit(plain, mark)
    numbers = np.full(len(cells), np.nan)
    digits = pc.replace_substring(pc.utf8_rtrim(plain.filter(fit), "%"), _OTHER_MARK[decimal], "")
    numbers[to_numpy(fit)] = _floats(pc.replace_substring(digits, decimal, "."))
    return np.where(_matches(plain, ".*%"), numbers / 100, numbers)


def describe_problem(cell: Column, mark: str) -> str:
    """Why `values` has no finite number for this one cell."""
    plain = _plain(cell)
    if _all(_fullmatch(plain, _NOT_FINITE)):
        return "is not a number, or not a finite one"
    if not _all(_fullmatch(plain, _NUMBER)):
        return "is not a number"
    if _all(_fit(plain, mark)):
        return "is too large"
    if not mark and _contains(plain, ","):
        return "may have a decimal comma or a thousands separator; save the file without such separators"
    remedy = "; save the file without thousands separators" if _all(_fullmatch(plain, _LIKE_THOUSANDS)) else ""
    return f"does not fit the decimal {'comma' if mark == ',' else 'point'} of the other numbers{remedy}"


def _grammar(mark: str) -> str:
    """The pattern of numbers with this decimal mark. Without one, no comma is allowed."""
    decimal = mark or "."
    integer = rf"\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}]\d{{3}})+" if mark else r"\d+"
    return rf"[+-]?(({integer})([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?%?"


def _fit(plain: Column, mark: str) -> Column:
    fit = _fullmatch(plain, _grammar(mark))
    if mark == ",":  # a lone 1.234 may as well come from a program that writes decimal points
        return pc.and_not(fit, pc.and_(_fullmatch(plain, _LIKE_THOUSANDS), pc.match_substring(plain, ".")))
    return fit


def _plain(cells: Column) -> Column:
    cells = pc.ascii_lower(cells)
    if _all(_fullmatch(cells, _NUMBER)):
        return cells
    for spelling, plain in ("\u2212", "-"), ("^true$", "1"), ("^false$", "0"):
        cells = pc.replace_substring_regex(cells, spelling, plain)
    return pc.if_else(_fullmatch(cells, _GROUPED), pc.replace_substring_regex(cells, "[ \u00a0\u202f']", ""), cells)


def _fullmatch(cells: Column, pattern: str) -> Column:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _matches(cells: Column, pattern: str) -> Array:
    return to_numpy(_fullmatch(cells, pattern))


def _contains(cells: Column, text: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, text)).as_py())


def _all(flags: Column) -> bool:
    return bool(pc.all(flags, min_count=0).as_py())


def _floats(cells: Column) -> Array:
    return to_numpy(cells.cast(pa.float64()))
