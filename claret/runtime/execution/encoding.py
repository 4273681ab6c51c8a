"""Writes plans and other plain data as JSON, with their arrays beside it.

Reading runs nothing but the constructors of claret's own records. A function is only ever named, and must be one of
the pure functions of sizes and arrays that the packages below define.
"""

import dataclasses
import functools
import importlib
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import xxhash

from claret.geometry import Array, DType, inverse
from claret.runtime.ir.node import PRIMITIVES, Primitive
from claret.runtime.model.mapping import check_readable
from claret.symbolic import Deferred, ShapeEnv, SymInt

Constants = Mapping[str, Any]  # a model's payloads, by the hash of their bytes; an array that is one is only named

_PACKAGES = (
    "claret.cells.", "claret.cl_kernels.", "claret.cpu_kernels.", "claret.geometry.", "claret.runtime.ir.",
    "claret.runtime.plan.", "claret.symbolic.",
)  # fmt: skip
_OTHERS: dict[str, Callable[..., Any]] = {
    x.__name__: x
    for x in (
        max, min, tuple, int.bit_length, np.arange,
        operator.floordiv, operator.lshift, operator.rshift, operator.truediv,
    )
}  # fmt: skip
_AS_THEY_ARE = frozenset([int, str, bool, float, type(None)])
_LONGEST_TEXT = 1024  # characters; a longer one is faster to read as bytes


class NotPlainError(ValueError):
    """A value holds something that cannot be written, such as a closure, or its arrays are too large."""


class Encoder:
    """A tuple is a JSON array. Anything else is an object whose one key is its kind."""

    def __init__(self, constants: Constants | None = None, room: int = 0) -> None:
        """`room` is for the arrays, in bytes."""
        self.parts = list[Array]()
        self._constants = constants or {}
        self._constant_sizes = {payload.size for payload in self._constants.values()}
        arrays = {key: x for key, x in self._constants.items() if isinstance(x, np.ndarray)}
        self._constant_at = {(x.ctypes.data, x.size): key for key, x in arrays.items()}  # spares hashing one again
        self._room = room
        self._numbers: dict[str, int] = {}  # of the parts, by their hashes

    def encode(self, value: Any) -> str:
        return json.dumps(self._plain(value), separators=(",", ":"))

    def _plain(self, x: Any) -> Any:
        kind = type(x)
        if kind is str and len(x) > _LONGEST_TEXT:
            return {"text": [self._part(np.frombuffer(x.encode(errors="surrogatepass"), np.uint8))]}
        if kind in _AS_THEY_ARE:
            return x
        if kind is tuple:
            return [part if type(part) is int else self._plain(part) for part in x]
        name, fields = self._taken_apart(x)
        return {name: self._plain(tuple(fields))}

    def _taken_apart(self, x: Any) -> tuple[str, Sequence[Any]]:
        kind = type(x)
        if kind is SymInt:
            return "size", [x.number]
        if isinstance(x, tuple) and hasattr(x, "_fields"):
            return _name_of(kind), x
        if kind in (list, dict, frozenset):
            return kind.__name__, list(x.items()) if kind is dict else sorted(x, key=repr) if kind is frozenset else x
        if kind is range:
            return "range", [x.start, x.stop, x.step]
        if kind is bytes:
            return "bytes", [self._part(np.frombuffer(x, np.uint8))]
        if isinstance(x, np.dtype):
            return "dtype", [_dtype_name(x)]
        if isinstance(x, np.generic):
            return "scalar", [x.dtype, x.tobytes().hex()]
        if kind is np.ndarray:
            return ("objects", [x.shape, *x.flat]) if x.dtype.hasobject else ("array", self._array(x))
        if kind is Primitive:
            return "primitive", [x.name]
        if kind is functools.partial:
            return "partial", [x.func, x.args, x.keywords]
        if isinstance(x, Deferred):
            return _name_of(kind), [x.function, x.arguments]
        if dataclasses.is_dataclass(kind) and all(field.init for field in dataclasses.fields(kind)):
            return _name_of(kind), [getattr(x, field.name) for field in dataclasses.fields(kind)]
        return "function", [_name_of(x)]

    def _array(self, x: Array) -> list[Any]:
        """It keeps the order of its axes in memory, which decides the order of numpy's sums."""
        if x.nbytes > self._room and x.nbytes not in self._constant_sizes:
            raise NotPlainError("its arrays are too large")
        order = range(x.ndim) if x.flags.c_contiguous else sorted(range(x.ndim), key=lambda at: -abs(x.strides[at]))
        stored = x.transpose(order)
        check_readable(x)
        return [x.dtype, stored.shape, inverse(order), self._part(np.ascontiguousarray(stored).ravel().view(np.uint8))]

    def _part(self, contents: Array) -> int | str:
        digest = self._constant_at.get((contents.ctypes.data, contents.size)) or xxhash.xxh3_128_hexdigest(
            contents.data
        )
        if digest in self._constants:
            return digest
        if digest not in self._numbers:
            self._room -= contents.size
            if self._room < 0:
                raise NotPlainError("its arrays are too large")
            self._numbers[digest] = len(self.parts)
            self.parts.append(contents)
        return self._numbers[digest]


def decode(text: Array, parts: Sequence[Array], constants: Constants, env: ShapeEnv | None = None) -> Any:
    """`text` has the bytes of what `Encoder.encode` gave. Symbolic sizes belong to `env`."""

    def part(name: int | str) -> Array:
        if isinstance(name, int):
            return parts[name]
        check_readable(constants[name])
        return np.asarray(constants[name])

    makers: dict[str, Callable[..., Any]] = {
        **_MAKERS,
        "size": functools.cache(lambda number: SymInt(env, number, {})),  # type: ignore[arg-type]
        "text": lambda name: part(name).tobytes().decode(errors="surrogatepass"),
        "bytes": lambda name: part(name).tobytes(),
        "array": lambda dtype, shape, axes, name: part(name).view(dtype).reshape(shape).transpose(axes),
    }

    def make(entry: dict[str, list[Any]]) -> Any:
        ((kind, fields),) = entry.items()
        return (makers.get(kind) or _record_type(kind))(*_as_tuple(fields))

    return json.loads(b'{"list":[%b]}' % text.tobytes(), object_hook=make)[0]


def _as_tuple(items: list[Any]) -> tuple[Any, ...]:
    """A list that has been made already is a _List until then."""
    if _NESTED.isdisjoint(map(type, items)):
        return tuple(items)
    return tuple([_as_tuple(x) if type(x) is list else list(x) if type(x) is _List else x for x in items])


class _List(list[Any]):
    """Tells a list that was written as one from JSON's arrays, which are tuples."""


_NESTED = frozenset([list, _List])


def _dtype_name(dtype: DType) -> str:
    name = dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
    if _dtype(name) != dtype:
        raise NotPlainError(f"it holds the type {dtype}")
    return name


@functools.cache
def _dtype(name: str) -> DType:
    return np.dtype(getattr(ml_dtypes, name, name))


def _objects(shape: tuple[int, ...], *items: Any) -> Array:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _name_of(x: Any) -> str:
    own = getattr(x, "__name__", "")
    name = own if _OTHERS.get(own) is x else f"{getattr(x, '__module__', '')}:{getattr(x, '__qualname__', '')}"
    try:
        if _find(name) is x:
            return name
    except (ImportError, AttributeError):
        pass
    raise NotPlainError(f"it holds {name}, which has no name that a plan may use")


@functools.cache
def _find(name: str) -> Any:
    if name in _OTHERS:
        return _OTHERS[name]
    module, _, path = name.partition(":")
    if not f"{module}.".startswith(_PACKAGES):
        raise NotPlainError(f"it holds {name}, which is not a part of claret's plans")
    found = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    if not callable(found) or (found.__module__, found.__qualname__) != (module, path):
        raise NotPlainError(f"{module} does not define {path}")
    return found


@functools.cache
def _record_type(name: str) -> Any:
    kind = _find(name)
    if not (isinstance(kind, type) and (issubclass(kind, tuple | Deferred) or dataclasses.is_dataclass(kind))):
        raise NotPlainError(f"{name} is no record")
    return kind


_MAKERS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: _List(items),
    "dict": lambda *items: dict(items),
    "frozenset": lambda *items: frozenset(items),
    "range": range,
    "dtype": _dtype,
    "scalar": lambda dtype, digits: np.frombuffer(bytes.fromhex(digits), dtype)[0],
    "objects": _objects,
    "primitive": PRIMITIVES.__getitem__,
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **keywords),
    "function": _find,
}
