"""Symbolic sizes, and the ways to work with them that add no guard."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from claret.symbolic.ranges import SymRange, arange, counted_range, length, slice_range
from claret.symbolic.sizes import ShapeEnv, SymInt, hint, steering_hint

__all__ = [
    "Deferred",
    "ShapeEnv",
    "SymInt",
    "all_divisible",
    "arange",
    "cheapest",
    "counted_range",
    "current",
    "derived",
    "fixed",
    "hint",
    "is_symbolic",
    "largest",
    "length",
    "reader_of",
    "same",
    "slice_range",
    "smallest",
    "steering_hint",
    "structure",
    "table_of",
]  # fmt: skip

_T = TypeVar("_T")
_MOST_REGRET = 1.6  # past this ratio to the best choice, a new plan is worth its cost


def _parts(x: Any) -> Sequence[Any]:
    """Sizes are found inside tuples, lists, dicts and those dataclasses that ask for it."""
    if isinstance(x, tuple | list):
        return x
    if isinstance(x, dict):
        return list(x.values())
    if isinstance(x, SymRange) or getattr(x, "holds_sizes", False):
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    return ()


def _symbols_in(x: Any) -> Iterator[SymInt]:
    for part in _parts(x):
        if isinstance(part, SymInt):
            yield part
        elif type(part) is not int:
            yield from _symbols_in(part)


def is_symbolic(*values: Any) -> bool:
    for x in values:
        if (kind := type(x)) is SymInt or (kind is not int and is_symbolic(*(x if kind is tuple else _parts(x)))):
            return True
    return False


def _map_sizes(x: Any, change: Callable[[SymInt], Any]) -> Any:
    if isinstance(x, SymInt):
        return change(x)
    if type(x) is tuple:
        return tuple([part if type(part) in (int, bytes) else _map_sizes(part, change) for part in x])
    if not is_symbolic(x):
        return x
    return _with_parts(x, [_map_sizes(part, change) for part in _parts(x)])


def _with_parts(x: Any, parts: list[Any]) -> Any:
    if isinstance(x, dict):
        return dict(zip(x, parts, strict=True))
    if isinstance(x, tuple | list):
        return type(x)(parts)
    return counted_range(*parts) if isinstance(x, SymRange) else type(x)(*parts)


def current(x: _T) -> _T:
    """`hint`, for every size in a structure."""
    return _map_sizes(x, hint)  # type: ignore[no-any-return]


def reader_of(x: Any) -> Callable[[Sequence[int]], Any]:
    """`current(x)` as a function of a frozen environment's values, for what is read again at every new size."""
    if isinstance(x, SymInt):
        return operator.itemgetter(x.number)
    if not is_symbolic(x):
        return lambda _: x
    parts = _parts(x)
    if type(x) is tuple and len(x) > 1 and all(isinstance(part, SymInt) for part in x):
        return operator.itemgetter(*(part.number for part in x))
    readers = [(at, reader_of(part)) for at, part in enumerate(parts) if is_symbolic(part)]

    def read(values: Sequence[int]) -> Any:
        now = list(parts)
        for at, reader in readers:
            now[at] = reader(values)
        return tuple(now) if type(x) is tuple else _with_parts(x, now)

    return read


def specialize(x: _T) -> _T:
    """`x` with plain integers for its symbolic sizes, under guards that those sizes do not change."""
    return _map_sizes(x, int)  # type: ignore[no-any-return]


def structure(x: Any) -> Hashable:
    """A key that is equal only for what is equal at every size."""
    if isinstance(x, SymInt):
        return SymInt, x.number
    return (type(x), *map(structure, _parts(x))) if type(x) is not int and is_symbolic(x) else x


def same(a: Any, b: Any) -> bool:
    """Whether two sizes, or shapes, are equal at every size. It suits a shortcut, which may be missed."""
    if a is b:
        return True
    if type(a) is int and type(b) is int:
        return a == b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, SymRange) or isinstance(b, SymRange):
        return structure(a) == structure(b)
    return not (isinstance(a, SymInt) or isinstance(b, SymInt) or a != b)


def derive(function: Callable[..., int], *arguments: Any) -> int:
    """A pure function's result, which is computed again for each size. Its other arguments must be hashable."""
    if not is_symbolic(*arguments):
        return function(*arguments)
    if (first := next(_symbols_in(arguments))).env.is_frozen:
        return function(*current(arguments))
    if any(is_symbolic(x) for x in arguments if not isinstance(x, SymInt)):
        return first.env.call(_Closure(function, arguments), list(_symbols_in(arguments)))
    return first.env.call(function, arguments)


def cheapest(costs: Callable[..., Mapping[_T, float]], *arguments: Any) -> _T:
    """The best choice now, under one guard: that it stays possible, and not far from the best.

    `costs` is a pure function, which gives each possible choice a positive cost.
    """
    now = costs(*current(arguments))
    choice = min(now, key=now.__getitem__)
    bool(merit := derive(_merit, costs, choice, *arguments))
    steering_hint(merit)
    return choice


@functools.lru_cache(4096)
def _merit(costs: Callable[..., Mapping[Any, float]], choice: Any, *arguments: Any) -> int:
    """2 for the best choice, 1 for one that is near it, and else 0."""
    now = costs(*arguments)
    if choice == min(now, key=now.__getitem__, default=None):
        return 2
    return int(choice in now and now[choice] <= _MOST_REGRET * min(now.values()))


def all_divisible(divisor: int, *sizes: int) -> int:
    """1 or 0."""
    rests = [rest for size in sizes if not same(rest := size % divisor, 0)]
    return 0 if any(type(rest) is int for rest in rests) else derive(_all_zero, *rests)


def _all_zero(*numbers: int) -> int:
    return int(not any(numbers))


def largest(*sizes: int) -> int:
    return derive(max, *sizes)


def smallest(*sizes: int) -> int:
    return derive(min, *sizes)


class Deferred:
    """An array that is a pure function of sizes, and is made again for each."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.function = function
        self.arguments = arguments
        self._key = (function, structure(arguments))

    def __call__(self) -> Any:
        """Outside a frozen environment, it fixes the sizes."""
        return self.function(*specialize(self.arguments))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Deferred) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class _Closure(Deferred):
    """Takes the sizes that lie inside its arguments."""

    def __call__(self, *sizes: int) -> Any:
        given = iter(sizes)
        return self.function(*_map_sizes(self.arguments, lambda _: next(given)))


def table_of(entries: Sequence[int]) -> Deferred:
    """An int32 vector. A long one has few distinct sizes, so each is read once."""
    sizes = {x.number: x for x in entries if isinstance(x, SymInt)}
    places = {number: at for at, number in enumerate(sizes)}
    fixed = np.array([0 if isinstance(x, SymInt) else x for x in entries], np.int32)
    picks = np.array([(at, places[x.number]) for at, x in enumerate(entries) if isinstance(x, SymInt)], np.intp)
    return Deferred(_filled_table, (fixed.tobytes(), picks.T.tobytes(), tuple(sizes.values())))


def _filled_table(fixed: bytes, picks: bytes, sizes: tuple[int, ...]) -> NDArray[np.int32]:
    table = np.frombuffer(fixed, np.int32).copy()
    positions, chosen = np.frombuffer(picks, np.intp).reshape(2, -1)
    table[positions] = np.array(sizes, np.int32)[chosen]
    return table
