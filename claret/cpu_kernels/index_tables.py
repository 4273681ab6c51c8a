"""The positions and weights with which resizing, padding and pooling read their inputs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from claret.geometry import Array, DType, Shape, Window

_TIE = 1e-6  # a position this close to the middle of two pixels counts as the middle, as in onnxruntime


@dataclass(frozen=True)
class Sampling:
    """Along one axis."""

    holds_sizes: ClassVar[bool] = True

    transformation: str
    extent: int
    count: int
    scale: float | None  # None where it follows from the extents
    bound: tuple[float, ...]
    dtype: DType

    @property
    def factor(self) -> float:
        return self.count / self.extent if self.scale is None else self.scale

    def sources(self) -> Array:
        return _sources(self.transformation, self.extent, self.count, self.factor, self.bound, self.dtype)

    def outside(self) -> Array:
        return np.asarray(((sources := self.sources()) < 0) | (sources > self.extent - 1))


@dataclass(frozen=True)
class Filter:
    mode: str
    cubic: float
    antialias: bool
    exclude_outside: bool


def scale_extent(extent: int, scale: np.floating) -> int:
    """An extent times a scale, in the scale's precision, as in exporters and onnxruntime: 10 * float32(0.7) is 7."""
    return int(scale.dtype.type(extent) * scale)


def _sources(
    transformation: str, extent: int, count: int, factor: float, bound: Sequence[float], dtype: DType
) -> Array:
    """Where each result lies on the input's axis. The order of the operations is onnxruntime's, to round alike."""
    at = np.arange(count, dtype=dtype)
    scale = dtype.type(factor)
    match transformation:
        case "asymmetric":
            sources = at / scale
        case "pytorch_half_pixel" | "align_corners" if count == 1:
            sources = at
        case "half_pixel" | "pytorch_half_pixel":
            sources = (at + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            sources = (at + 0.5) / scale
        case "half_pixel_symmetric":
            offset = extent / 2 * (1 - count / (extent * scale))
            sources = offset + (np.arange(count) + 0.5) / scale - 0.5
        case "align_corners":
            sources = at * (extent - 1) / (count - 1)
        case "tf_crop_and_resize":
            start, end = np.array(bound, dtype)
            if count == 1:
                sources = at + (start + end) / 2 * (extent - 1)
            else:
                sources = start * (extent - 1) + at * (end - start) * (extent - 1) / (count - 1)
        case _:
            raise NotImplementedError(f"the coordinate transformation {transformation!r}")
    return np.asarray(sources, dtype)


def nearest_positions(sampling: Sampling, rounding: str) -> Array:
    if rounding == "simple":  # before opset 11, as onnxruntime has it; the specification is silent
        rounding = "ceil" if sampling.factor < 1 else "floor"
    sources = sampling.sources()
    below, above = np.floor(sources), np.ceil(sources)
    past_middle = sources - below - 0.5
    choices = {
        "floor": below,
        "ceil": above,
        "round_prefer_floor": np.where(past_middle > _TIE, above, below),
        "round_prefer_ceil": np.where(past_middle < -_TIE, below, above),
    }
    if rounding not in choices:
        raise NotImplementedError(f"the nearest mode {rounding!r}")
    return np.asarray(np.clip(choices[rounding], 0, sampling.extent - 1))


def _shrink(sampling: Sampling, filter_: Filter) -> float:
    """Antialiasing stretches the filter by its inverse."""
    return min(sampling.factor, 1) if filter_.antialias else 1


def reach_of(sampling: Sampling, filter_: Filter) -> int:
    return int(np.ceil((2 if filter_.mode == "cubic" else 1) / _shrink(sampling, filter_)))


@functools.lru_cache(8)
def _taps(sampling: Sampling, filter_: Filter) -> tuple[Array, Array]:
    """Positions and weights, by tap and result."""
    sources = sampling.sources()
    reach = reach_of(sampling, filter_)
    cubic = filter_.cubic
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - sources) * _shrink(sampling, filter_)
    weights = np.maximum(0, 1 - distance)
    if filter_.mode == "cubic":
        near, far = np.polyval([cubic + 2, -cubic - 3, 0, 1], distance), cubic * np.polyval([1, -5, 8, -4], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if filter_.exclude_outside:
        weights = weights * ((taps >= 0) & (taps < sampling.extent))
    return np.clip(taps, 0, sampling.extent - 1), weights / np.where(weights.any(0), weights.sum(0), 1)


def tap_positions(sampling: Sampling, filter_: Filter, tap: int) -> Array:
    return np.asarray(_taps(sampling, filter_)[0][tap])


def tap_weights(sampling: Sampling, filter_: Filter, tap: int) -> Array:
    return np.asarray(_taps(sampling, filter_)[1][tap])


def padded_positions(extent: int, side: tuple[int, int], mode: Any) -> Array:
    return np.pad(np.arange(extent), side, mode)


def inverse_counts(window: Window, extents: Shape, positions: Shape, count_include_pad: int) -> Array:
    """What each pixel of each window counts for."""
    counts = []
    for axis, (before, after) in enumerate(window.pads):
        starts = np.arange(positions[axis]) * window.strides[axis] - before
        extent = extents[axis]
        visited = np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilations[axis])
        counts.append((visited < extent + after if count_include_pad else (visited >= 0) & (visited < extent)).sum(1))
    return np.asarray(1 / np.maximum(functools.reduce(np.multiply.outer, counts), 1))
