"""Weights and labels as tables spell them."""

import math

import pytest

from claret.session.data.loss_fields import as_number


@pytest.mark.parametrize(
    ("cell", "number"),
    [("1,0", 1), ("0,000", 0), ("-0,5", -0.5), (" TRUE ", 1), (False, 0), ("1.000", 1), (1e-9, 1e-9)],
)
def test_a_number_is_read_with_either_decimal_mark(cell, number):
    assert as_number(cell) == number


@pytest.mark.parametrize("cell", [None, "", "good", [1, 0], "1,0,1", "1,000"])
def test_anything_else_is_no_number(cell):
    assert math.isnan(as_number(cell))
