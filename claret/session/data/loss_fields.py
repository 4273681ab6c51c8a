"""Refuses the fields of a row with which other trainers weigh it, or mark it as a bad example."""

from collections.abc import Sequence
from typing import Any

from claret.session.data import numerals
from claret.session.data.row import Row, name_key

IGNORE = "--ignore-column {} learns the row in spite of it"

_ROW_WEIGHTS = "weight", "sample_weight", "loss_weight", "loss_scale"


def check_weight(row: Row, used: Sequence[str] = ()) -> None:
    """`used` are the columns that the user has named as texts or labels."""
    for name in map(name_key, row.names):
        if name in _ROW_WEIGHTS and name not in map(name_key, used) and row.has(name) and as_number(row.get(name)) != 1:
            raise row.problem(f"has a `{name}` other than 1, but claret weighs all rows alike; {IGNORE.format(name)}")


def as_number(value: Any) -> float:
    """A number or a truth value, which a table holds as text. NaN for anything else."""
    text = name_key(str(value))
    return numerals.value(text, numerals.decimal_mark([text], ""))
