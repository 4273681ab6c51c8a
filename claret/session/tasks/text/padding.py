"""Rows of tokens as one array."""

from collections.abc import Sequence

import numpy as np

from claret.geometry import Array


def pad_rows(rows: Sequence[Sequence[int]], fill: int, on_the_left: bool = False) -> Array:
    result = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for line, row in zip(result, rows, strict=True):
        line[len(line) - len(row) if on_the_left else 0 :][: len(row)] = row
    return result


def mask_of(rows: Sequence[Sequence[int]], on_the_left: bool = False) -> Array:
    return pad_rows([[1] * len(row) for row in rows], 0, on_the_left)
