"""Reads which part of its audio file a row means, from its start and its end or duration."""

import math
import re
from collections.abc import Sequence

from claret.session.data import numerals
from claret.session.data.audio_files import SLACK, Audio, Excerpt, File, measure_seconds
from claret.session.data.row import Row, name_key

_STARTS = "offset", "start", "begin"
_ENDS = "end", "stop"
_DURATIONS = ("duration",)
_TITLE = re.compile(r"([a-z]+?)[ _-]*(?:time)?[ _(-]*(s|secs?|seconds|ms)?\)?")
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d\d(?:[.,]\d+)?)", re.ASCII)
_ROUNDING = 1.0  # a duration that only describes a file may be in whole seconds


def choose_part(row: Row, file: File) -> Audio:
    """The whole file, unless the row's times mark a part of it."""
    start, end = _read_time(row, _STARTS), _read_time(row, _ENDS)
    if start is None:
        if end is not None:
            raise row.problem("has an end, but no start; write 0 for the beginning of its file")
        _check_whole(row, file)
        return file
    if (duration := _read_time(row, _DURATIONS)) is not None:
        if end is not None and abs(start + duration - end) > SLACK:
            raise row.problem("has an end and a duration that disagree; hide one with --ignore-column")
        end = start + duration if end is None else end
    if end is None:
        return Excerpt(file, start, math.inf) if start else file
    if end <= start:
        raise row.problem(f"ends at {end:g} s, which is not after its start at {start:g} s")
    # Data sets of clips that are already cut often keep their times in the original recording.
    if start > SLACK and abs(measure_seconds(file, end - start + SLACK) - (end - start)) <= SLACK:
        return file
    return Excerpt(file, start, end)


def _check_whole(row: Row, file: File) -> None:
    """NeMo cuts a file at a duration that has no offset. Elsewhere, that only describes the file."""
    for name, seconds in _find_times(row, _DURATIONS).items():
        if 0 < seconds < math.inf and measure_seconds(file, seconds + _ROUNDING) > seconds + _ROUNDING:
            raise row.problem(
                f"has a `{name}` of {seconds:g} s and no start, but {file} is longer; give it an `offset`, or pass "
                f"--ignore-column {name} for the whole file"
            )


def _read_time(row: Row, kinds: Sequence[str]) -> float | None:
    times = _find_times(row, kinds)
    for name, seconds in times.items():
        if not 0 <= seconds < math.inf:
            raise row.problem(f"has {row.get(name)!r:.80} as its `{name}`, which is no time like 75.5 or 1:15.5")
    if times and max(times.values()) - min(times.values()) > SLACK:
        raise row.problem(f"has times in {list(times)} that disagree; hide one with --ignore-column")
    return next(iter(times.values()), None)


def _find_times(row: Row, kinds: Sequence[str]) -> dict[str, float]:
    """In seconds, by column. NaN for a cell that holds no time."""
    matches = ((name, _TITLE.fullmatch(name_key(name))) for name in row.names)
    titles = {name: x for name, x in matches if x and x[1] in (*_STARTS, *_ENDS, *_DURATIONS) and row.has(name)}
    cells = {name: str(row.get(name)).strip() for name in titles}
    mark = numerals.decimal_mark(cells.values(), "")  # another of the row's times may tell what 2,125 is
    return {
        name: _parse_time(cells[name], mark, 1000 if title[2] == "ms" else 1)
        for name, title in titles.items()
        if title[1] in kinds
    }


def _parse_time(text: str, mark: str, per_second: int) -> float:
    if clock := _CLOCK.fullmatch(text):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    return numerals.value(text, mark) / per_second
