"""Python's `range`, for bounds that may be symbolic."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from claret.symbolic.sizes import SymInt


@dataclass(frozen=True, eq=False)
class SymRange:
    start: int
    count: int
    step: int

    @property
    def stop(self) -> int:
        return self.start + self.count * self.step

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))

    def __bool__(self) -> bool:
        return self.count > 0

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, range | SymRange):
            return NotImplemented
        if self.count != length(cast(range, other)):
            return False
        return not self or (self.start == other.start and (self.step == other.step or self.count == 1))

    def __hash__(self) -> int:
        return hash((self.start, self.count, self.step))

    def __getitem__(self, key: int | slice) -> Any:
        if not isinstance(key, slice):
            return self.start + (key + self.count if key < 0 else key) * self.step
        step = 1 if key.step is None else int(key.step)
        if not step:
            raise ValueError("slice step cannot be zero")
        ends = (0, self.count) if step > 0 else (self.count - 1, -1)

        def bound(given: int | None, default: int) -> int:
            if given is None:
                return default
            return max(given + self.count, min(ends)) if given < 0 else min(given, max(ends))

        kept = arange(bound(key.start, ends[0]), bound(key.stop, ends[1]), step)
        return counted_range(self.start + kept.start * self.step, length(kept), step * self.step)


def arange(*bounds: int) -> range:
    """It takes the arguments of `range`."""
    if not any(isinstance(x, SymInt) for x in bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return counted_range(start, max(-((start - stop) // step), 0), step)


def counted_range(start: int, count: int, step: int = 1) -> range:
    if any(isinstance(x, SymInt) for x in (start, count, step)):
        return cast(range, SymRange(start, count, step))
    return range(start, start + count * step, step)


def length(positions: range) -> int:
    return positions.count if isinstance(positions, SymRange) else len(positions)


def slice_range(positions: range, key: slice) -> range:
    """Python's own ranges take only plain integers in a slice."""
    return cast(range, SymRange(positions.start, length(positions), positions.step)[key])
