"""Checks on the values of options."""

import math
import numbers
from collections.abc import Collection

from claret.errors import InputError


def check_real(name: str, value: object, below: float = math.inf, at_most: float = math.inf) -> float:
    """A finite number that is not negative."""
    if isinstance(value, numbers.Real) and 0 <= float(value) < below and float(value) <= at_most:
        return float(value)
    limit = f" and below {below:g}" if below < math.inf else f" and at most {at_most:g}" if at_most < math.inf else ""
    raise InputError(f"{name} must be a finite number of at least 0{limit}, but is {value!r}")


def check_whole(name: str, value: object, least: int) -> int:
    if isinstance(value, numbers.Integral) and int(value) >= least:
        return int(value)
    raise InputError(f"{name} must be a whole number of at least {least}, but is {value!r}")


def check_choice(name: str, value: str, choices: Collection[str]) -> str:
    """The choice that the value names, in any letter case. Use the result, not the value."""
    if isinstance(value, str):
        found = [value] if value in choices else [x for x in choices if x.lower() == value.lower()]
        if len(found) == 1:
            return found[0]
    raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}")
