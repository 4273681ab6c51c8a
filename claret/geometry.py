"""Shapes and sliding windows: the vocabulary that the runtime and both kernel packages share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Axes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]  # (before, after) for each axis
Combine = Literal["sum", "product", "max", "min"]
OperandType = Literal["float32", "tf32", "float16", "bfloat16"]  # what a GEMM may round its operands to

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
OBJECT: DType = np.dtype(object)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@functools.cache
def identity_of(combine: Combine, dtype: DType) -> float:
    """What combining no values gives."""
    if combine in ("sum", "product"):
        return int(combine == "product")
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if combine == "max" else highest


def inverse(permutation: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def channels_last(rank: int) -> Axes:
    """The axes of an (N, C, *spatial) tensor in the order (N, *spatial, C)."""
    return (0, *range(2, rank), 1)


def filters_last(rank: int) -> Axes:
    """The axes of an (O, I, *kernel) weight in the order (*kernel, I, O)."""
    return (*range(2, rank), 1, 0)


def as_slice(positions: range) -> slice:
    """The slice that picks these positions. A stop of -1 means "past the start" only in a range."""
    if not positions:
        return slice(0, 0)
    return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)


@dataclass(frozen=True)
class Window:
    """How a convolution or a pooling slides over the spatial axes."""

    holds_sizes: ClassVar[bool] = True  # its pads may be symbolic

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Padding

    @property
    def spans(self) -> Shape:
        """The extent that one window covers along each axis."""
        return tuple((taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilations, strict=True))

    def positions(self, extents: Shape) -> Shape:
        """How many windows fit along each axis of an input with these spatial extents."""
        axes = zip(extents, self.pads, self.spans, self.strides, strict=True)
        return tuple((extent + sum(pad) - span) // stride + 1 for extent, pad, span, stride in axes)
