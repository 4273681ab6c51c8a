"""The errors that claret raises on purpose."""

import difflib
import inspect
import warnings
from collections.abc import Iterable

warnings_given = 0  # a plan whose trace gave one is not saved, so that every process gives it


class ClaretError(Exception):
    """The base of every expected failure."""


class ModelError(ClaretError):
    """A model file is damaged, inconsistent or unsupported."""


class InputError(ClaretError):
    """An array, label, name or option is wrong."""


class DeviceError(ClaretError):
    """The requested device is missing or cannot do the work."""


class NonFiniteError(ClaretError):
    """A training step met a NaN or an infinity, and changed nothing."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or the first few."""
    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"did you mean {nearest[0]!r}?"
    listed = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return f"the choices are {listed}" if names else "there are none"


def warn(message: str) -> None:
    """A warning that points at the caller's own line, however deep in claret it arises."""
    global warnings_given
    warnings_given += 1
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "claret":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def missing_extra(extra: str, purpose: str) -> InputError:
    """The error for a `purpose`, such as "reading a.parquet", whose packages come with an extra of claret's."""
    return InputError(
        f'{purpose} needs claret[{extra}]; install it from claret\'s clone with: pip install ".[{extra}]"'
    )
