"""Cuts many samples into batches, where a model gives for them what one run on them all would."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from claret.errors import ClaretError
from claret.geometry import Array
from claret.runtime.model.mapping import check_readable
from claret.session.core.batches import join_outputs, rows_of
from claret.session.core.session import Session

SMALLEST_BATCH = 32
ALL_ROWS = slice(None)

_LARGEST_BATCH = 1024
_BATCH_ELEMENTS = 2**15  # of the inputs
_FEWEST_BATCHES = 4  # fewer would not repay the check


def split(session: Session, inputs: Mapping[str, Array], batch_size: int | None = None) -> list[slice]:
    """Each batch's rows. The first axis may be time, or the model may compare rows: a check on a few finds that out."""
    counts = {len(x) for x in inputs.values() if x.ndim}
    if len(counts) != 1:
        return [ALL_ROWS]
    count = counts.pop()
    row = sum(math.prod(x.shape[1:]) for x in inputs.values())
    size = batch_size or min(max(SMALLEST_BATCH, _BATCH_ELEMENTS // max(row, 1)), _LARGEST_BATCH)
    is_small = count <= size * (1 if batch_size else _FEWEST_BATCHES)
    if is_small or not _rows_are_independent(session, inputs, count, size):
        return [ALL_ROWS]
    return [slice(at, at + size) for at in range(0, count, size)]


def take(inputs: Mapping[str, Array], rows: slice) -> Mapping[str, Array]:
    for array in inputs.values():
        check_readable(array)
    return rows_of(inputs, rows)


def _rows_are_independent(session: Session, inputs: Mapping[str, Array], count: int, size: int) -> bool:
    """Whether some rows, from all over the data, give together what they give in two parts."""
    rows = np.linspace(0, count - 1, max(size, 4)).astype(int)
    try:
        whole, *parts = (session.run(rows_of(inputs, x)) for x in (rows, *np.split(rows, [len(rows) // 2])))
        if any(value is None or np.ndim(value) == 0 or len(value) != len(rows) for value in whole.values()):
            return False
        return all(_agree(whole[name], value) for name, value in join_outputs(parts).items())
    except (ClaretError, ValueError):
        return False


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, dict):
        return first.keys() == second.keys() and _agree(np.array([*first.values()]), np.array([*second.values()]))
    if first.shape != second.shape or "float" not in first.dtype.name:
        return np.array_equal(first, second)
    rounding = 1e-5 if first.itemsize > 2 else 2e-3
    largest = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    return np.allclose(first.astype(float), second.astype(float), 0, rounding * largest, equal_nan=True)
