"""Device memory before it is allocated, and strided views of it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from claret.geometry import INT32, Array, Axes, DType, Shape
from claret.storage import STORAGE_TYPES, StorageType
from claret.symbolic import Deferred, arange, is_symbolic, length, same, table_of


@dataclass(frozen=True)
class Blocks:
    """Quantized values of a few bits, with a scale for each block of them."""

    parts: tuple["Storage", ...]  # the packed values, the scales, and perhaps the zeros or each value's float
    bits: int
    block_size: int
    zero: float | None  # None where each block has its own
    storage: str = ""  # one of ggml's types, whose blocks hold their own scales and so are the only part

    @property
    def ggml(self) -> StorageType | None:
        return STORAGE_TYPES.get(self.storage)

    @property
    def has_codes(self) -> bool:
        return len(self.parts) > 2 and self.zero is not None


@dataclass(eq=False)
class Storage:
    """A flat run of elements. The memory plan later gives it a buffer."""

    dtype: DType
    size: int
    invariant: bool = False  # keeps its contents from run to run, so that work on it can be prepacked
    value: Array | None = None  # the contents of a constant
    iota: bool = False  # has no memory: each element reads as its own position
    stored_as: DType | None = None  # a narrower element type, which loads widen and stores round to
    deferred: Deferred | None = None  # gives the contents, which depend on the inputs' sizes alone
    blocks: Blocks | None = None  # has no memory: each load dequantizes these
    alias_of: "Storage | None" = None  # has no memory: it is those bytes, as another type

    @property
    def stored_dtype(self) -> DType:
        return self.stored_as or self.dtype

    @property
    def nbytes(self) -> int:
        return self.size * self.stored_dtype.itemsize

    @staticmethod
    def from_array(value: Array) -> "Storage":
        return Storage(value.dtype, value.size, invariant=True, value=np.ravel(value))

    @staticmethod
    def from_function(dtype: DType, size: int, function: Callable[..., Array], *arguments: Any) -> "Storage":
        if is_symbolic(arguments):
            return Storage(dtype, size, deferred=Deferred(function, arguments))
        return Storage.from_array(function(*arguments))

    @staticmethod
    def of_sizes(sizes: Sequence[int]) -> "Storage":
        if is_symbolic(sizes):
            return Storage(INT32, len(sizes), deferred=table_of(sizes))
        return Storage.from_array(np.array(sizes, INT32))


@dataclass(frozen=True)
class View:
    """Strides and the offset count elements. A stride is zero along a broadcast axis, and may be negative."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def over(storage: Storage, shape: Shape, order: Axes | None = None) -> "View":
        """All of a storage, with the axes in `order` from outermost to innermost; row-major by default."""
        strides = [0] * len(shape)
        pitch = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = pitch
            pitch *= shape[axis] or 1
        return View(storage, shape, tuple(strides))

    @staticmethod
    def fresh(
        shape: Shape, dtype: DType, order: Axes | None = None, invariant: bool = False, stored_as: DType | None = None
    ) -> "View":
        return View.over(Storage(dtype, math.prod(shape), invariant, stored_as=stored_as), shape, order)

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def invariant(self) -> bool:
        """Whether it shows the same values in every run."""
        return self.storage.invariant and not is_symbolic(self.shape, self.strides, self.offset)

    @functools.cached_property
    def order(self) -> Axes:
        """The axes from outermost to innermost in memory. Axes that do not move through memory stay in place."""
        moving = [axis for axis in range(self.ndim) if not same(self.shape[axis], 1) and self.strides[axis]]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if axis in moving else axis for axis in range(self.ndim))

    @property
    def innermost(self) -> int | None:
        """The axis that varies fastest in memory, among those longer than 1."""
        return next((axis for axis in reversed(self.order) if not same(self.shape[axis], 1)), None)

    @property
    def repeats(self) -> bool:
        return any(not (stride or same(n, 0) or same(n, 1)) for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def is_whole(self) -> bool:
        """Whether the view is its whole storage, in some order of the axes."""
        return same(self.size, self.storage.size) and same(self.offset, 0) and not self.repeats

    def varies_only_along(self, axis: int) -> bool:
        return all(at == axis or extent == 1 or not self.strides[at] for at, extent in enumerate(self.shape))

    def is_same(self, other: "View") -> bool:
        """Whether two views of one shape reach the same element from every position."""
        moves = zip(self.shape, self.strides, other.strides, strict=True)
        return (self.storage, self.offset) == (other.storage, other.offset) and all(
            n < 2 or a == b for n, a, b in moves
        )

    def permute(self, axes: Sequence[int]) -> "View":
        return View(self.storage, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def broadcast(self, shape: Shape) -> "View":
        """New leading axes and axes of extent 1 repeat."""
        added = len(shape) - self.ndim
        axes = zip(self.shape, shape[added:], self.strides, strict=True)
        strides = (stride if have == want else 0 for have, want, stride in axes)
        return View(self.storage, shape, (*(0,) * added, *strides), self.offset)

    def take(self, ranges: Sequence[range]) -> "View":
        pairs = list(zip(ranges, self.strides, strict=True))
        offset = self.offset + sum(kept.start * stride for kept, stride in pairs if kept)
        return View(
            self.storage, tuple(map(length, ranges)), tuple(kept.step * stride for kept, stride in pairs), offset
        )

    def take_along(self, axis: int, positions: range) -> "View":
        return self.take([positions if at == axis else arange(extent) for at, extent in enumerate(self.shape)])

    def without_repeats(self) -> "View":
        return self.take(
            [arange(n if stride else min(n, 1)) for n, stride in zip(self.shape, self.strides, strict=True)]
        )

    def split_axis(self, axis: int, outer: int) -> "View":
        """One axis as two, of which the first has `outer` positions."""
        inner = self.shape[axis] // outer
        stride = self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :])
        return View(self.storage, shape, strides, self.offset)

    def reshape(self, shape: Shape) -> "View | None":
        """This view in another shape. None where no strides can express that, so that it needs a copy."""
        if self.size == 0:
            return View.over(self.storage, shape)
        runs = merge_axes(range(self.ndim), [self])
        strides = []
        left = 1
        pitch = 1
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                run = runs.pop()
                left, pitch = run.extent, self.strides[run.axis]
            if left % extent:
                return None
            strides.append(pitch)
            left, pitch = left // extent, pitch * extent
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def offsets(self, axes: Sequence[int]) -> Storage:
        """How far each position of these axes, in row-major order, lies from the first."""
        extents, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return Storage.from_function(INT32, math.prod(extents), _offsets, extents, strides)


def _offsets(extents: Shape, strides: Shape) -> Array:
    table = np.zeros(1, INT32)
    for extent, stride in zip(extents, strides, strict=True):
        table = np.add.outer(table, np.arange(extent, dtype=INT32) * stride).ravel()
    return table


@dataclass(frozen=True)
class Run:
    """Neighbouring axes that one loop can walk. `axis` is the innermost of them, whose stride the loop takes."""

    extent: int
    axis: int


def merge_axes(axes: Sequence[int], views: Sequence[View]) -> list[Run]:
    """The fewest loops that walk these axes, in this order, in every one of the views."""
    shape = views[0].shape
    longer = [axis for axis in axes if not same(shape[axis], 1)]
    runs = [Run(shape[axis], axis) for axis in longer[:1]]
    for outer, inner in itertools.pairwise(longer):
        if all(same(view.strides[outer], view.strides[inner] * shape[inner]) for view in views):
            runs[-1] = Run(runs[-1].extent * shape[inner], inner)
        else:
            runs.append(Run(shape[inner], inner))
    return runs
