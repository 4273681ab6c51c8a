"""Keeps a session's plans in the cache, so that a later process need not trace or compile.

An entry's key covers all that its plan was made from. Whatever is missing, damaged or not plain data is traced again.
"""

import functools
import glob
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from claret import limits, source_code
from claret.geometry import Array
from claret.runtime.execution.encoding import Constants, Encoder, NotPlainError, decode
from claret.runtime.opencl import cache, tuning
from claret.runtime.opencl.devices import Device
from claret.symbolic import ShapeEnv

_log = logging.getLogger("claret")
_MOST_VARIANTS = 16  # of those with one key, the latest that are tried
_MOST_SAVED = 64  # by one session; one that needs a plan for every input would only churn the cache


class Entry:
    """Values that were saved together. Each is decoded when it is asked for."""

    def __init__(self, name: str, parts: list[Array], constants: Constants) -> None:
        self.name = name
        self._parts = parts
        self._constants = constants

    def value(self, position: int, env: ShapeEnv | None = None) -> Any:
        """None if it cannot be read."""
        try:
            return decode(self._parts[-1 - position], self._parts, self._constants, env)
        except (ValueError, LookupError, TypeError, AttributeError, ImportError):
            return None

    def mark_used(self) -> None:
        cache.mark_used(self.name)


class SavedPlans:
    """Those of one model, with one session's options, on one device."""

    def __init__(self, made_from: Sequence[Any], constants: Constants, device: Device | None) -> None:
        self._made_from = tuple(made_from)
        self._constants = constants
        self._device = device
        self._saves_left = _MOST_SAVED

    def key(self, *parts: Any) -> str | None:
        return key_of(self._device, self._made_from, parts)

    def has(self, key: str) -> bool:
        return bool(cache.entries(f"plans/{key}"))

    def entries(self, key: str, likeliest: Any = None) -> Iterator[Entry]:
        """The likeliest variant comes first, and then the latest."""
        first = _name_of(key, likeliest)
        names = sorted(cache.entries(f"plans/{key}"), key=lambda name: name == first)
        for name in reversed(names[-_MOST_VARIANTS:]):
            if entry := read(name, self._constants):
                yield entry

    def save(self, key: str, variant: Any, *values: Any) -> None:
        """It takes the place of an entry with an equal key and variant."""
        if self._saves_left:
            self._saves_left -= 1
            write(_name_of(key, variant), values, self._constants)


def key_of(device: Device | None, *parts: Any) -> str | None:
    """It adds the device, the driver, claret's settings and its code. None where nothing may be saved or restored."""
    if not limits.max_plan_bytes or os.environ.get("CLARET_PRINT_IR") or not (code := source_code.digest()):
        return None
    try:
        text = Encoder().encode(parts)
    except NotPlainError:
        return None
    variables = sorted(x for x in os.environ.items() if x[0].startswith("CLARET_") and x[0] != "CLARET_CACHE_DIR")
    bounds = sorted((name, value) for name, value in vars(limits).items() if name.startswith("max_"))
    hardware = device and (repr(device), device.identity, device.is_part, device.widest_vector)
    tiles = device and sorted(tuning.stored_tiles(device).items())
    return cache.key_of(code, _libraries(), variables, bounds, hardware, tiles, text)


def read(name: str, constants: Constants) -> Entry | None:
    parts = cache.read_parts(name)
    return Entry(name, parts, constants) if parts else None


def write(name: str, values: Sequence[Any], constants: Constants) -> bool:
    """Whether the entry could be stored."""
    encoder = Encoder(constants, min(limits.max_plan_bytes, limits.max_cache_bytes // 4))
    try:
        texts = [np.frombuffer(encoder.encode(value).encode(), np.uint8) for value in values]
    except NotPlainError as error:
        _log.debug("%s is not saved: %s", name, error)
        return False
    return source_code.is_as_imported() and cache.write_parts(name, [*encoder.parts, *reversed(texts)])


def _name_of(key: str, variant: Any) -> str:
    return f"plans/{key}/{cache.key_of(variant)}"


@functools.cache
def _libraries() -> tuple[object, ...]:
    """Those that a trace relies on. onnx is slow to import, so the name of its distribution's folder serves."""
    spec = importlib.util.find_spec("onnx")
    home = os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else ""
    return sys.version, np.__version__, ml_dtypes.__version__, home, sorted(glob.glob("onnx[-_]*-info", root_dir=home))
