"""Resize, one axis at a time: each result is a weighted sum of a few gathered neighbours."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from claret.geometry import BOOL, FLOAT32, INT32, Array, DType
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import UnsupportedError, lowers
from claret.symbolic import derive, is_symbolic

_TIE = 1e-6  # a position this close to the middle of two pixels counts as the middle, as in onnxruntime


@lowers("Upsample")
def upsample(context: Context, x: Node, scales: Node | Sequence[float], *, mode: str = "nearest") -> Node:
    factors = scales if isinstance(scales, Node) else ir.constant(scales)
    return resize(
        context, x, None, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="simple"
    )


@lowers("Resize")
def resize(
    context: Context,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    if context.opset < 11 and roi is not None:  # the second input used to be the scales
        return upsample(context, x, roi, mode=mode)
    if mode != "nearest" and x.dtype.kind != "f":
        raise UnsupportedError(f"{mode} interpolation of {x.dtype}")
    chosen = list(range(x.ndim)) if axes is None else context.axes(axes, x.ndim)
    factors, counts = _targets(context, [x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = context.value(roi).reshape(2, -1).T.tolist() if crops and roi is not None else [[0, 1]] * len(chosen)
    if not crops and counts == [x.shape[axis] for axis in chosen]:  # whatever the scales, as in onnxruntime
        return x
    # The scale 0.2 is stored a little too large, so only in float32 does 1 / 0.2 reach pixel 5.
    precision = FLOAT32 if mode == "nearest" else x.dtype

    for axis, factor, count, bound in zip(chosen, factors, counts, bounds, strict=True):
        if factor in (1, None) and count == x.shape[axis] and bound == [0, 1]:
            continue
        sampling = _Sampling(coordinate_transformation_mode, x.shape[axis], count, factor, tuple(bound), precision)
        if mode == "nearest":
            x = ir.gather(x, ir.from_sizes((count,), INT32, _nearest_positions, sampling, nearest_mode), axis)
        else:
            x = _interpolate(x, axis, sampling, _Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)))
        if crops:
            outside = ir.from_sizes((count,), BOOL, _Sampling.outside, sampling)
            x = ir.where(ir.along(outside, axis, x.ndim), extrapolation_value, x)
    return x


@dataclass(frozen=True)
class _Sampling:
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
class _Filter:
    mode: str
    cubic: float
    antialias: bool
    exclude_outside: bool


def _interpolate(x: Node, axis: int, sampling: _Sampling, filter_: _Filter) -> Node:
    if filter_.mode not in ("linear", "bilinear", "cubic"):
        raise UnsupportedError(f"the mode {filter_.mode!r}")
    reach = int(derive(_reach, sampling, filter_))
    terms = []
    for tap in range(2 * reach):
        if is_symbolic(sampling) or _tap_weights(sampling, filter_, tap).any():
            at = ir.from_sizes((sampling.count,), INT32, _tap_positions, sampling, filter_, tap)
            by = ir.from_sizes((sampling.count,), x.dtype, _tap_weights, sampling, filter_, tap)
            terms.append(ir.gather(x, at, axis) * ir.along(by, axis, x.ndim))
    return functools.reduce(operator.add, terms)


def _targets(
    context: Context, extents: list[int], scales: Node | None, sizes: Node | None, policy: str
) -> tuple[Sequence[float | None], list[int]]:
    """The scale and the new extent of each axis."""
    if sizes is None or not sizes.size:
        if scales is None:
            raise ValueError("it has neither scales nor sizes")
        stored = context.value(scales)
        pairs = zip(extents, stored, strict=True)
        return stored.tolist(), [n * int(by) if by.is_integer() else derive(_scale_extent, n, by) for n, by in pairs]
    counts = context.ints(sizes)
    if len(counts) != len(extents) or not all(extents):
        raise ValueError(f"the extents {extents} cannot become {counts}")
    if policy == "stretch":
        return [None] * len(extents), counts
    common = (min if policy == "not_larger" else max)(map(operator.truediv, counts, extents))
    return [common] * len(extents), [int(common * extent + 0.5) for extent in extents]


def _scale_extent(extent: int, scale: np.floating) -> int:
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
            raise UnsupportedError(f"the coordinate transformation {transformation!r}")
    return np.asarray(sources, dtype)


def _nearest_positions(sampling: _Sampling, rounding: str) -> Array:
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
        raise UnsupportedError(f"the nearest mode {rounding!r}")
    return np.asarray(np.clip(choices[rounding], 0, sampling.extent - 1))


def _shrink(sampling: _Sampling, filter_: _Filter) -> float:
    """Antialiasing stretches the filter by its inverse."""
    return min(sampling.factor, 1) if filter_.antialias else 1


def _reach(sampling: _Sampling, filter_: _Filter) -> int:
    return int(np.ceil((2 if filter_.mode == "cubic" else 1) / _shrink(sampling, filter_)))


@functools.lru_cache(8)
def _taps(sampling: _Sampling, filter_: _Filter) -> tuple[Array, Array]:
    """Positions and weights, by tap and result."""
    sources = sampling.sources()
    reach = _reach(sampling, filter_)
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


def _tap_positions(sampling: _Sampling, filter_: _Filter, tap: int) -> Array:
    return np.asarray(_taps(sampling, filter_)[0][tap])


def _tap_weights(sampling: _Sampling, filter_: _Filter, tap: int) -> Array:
    return np.asarray(_taps(sampling, filter_)[1][tap])
