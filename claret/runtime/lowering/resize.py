"""Resize, one axis at a time: each result is a weighted sum of a few gathered neighbours."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from claret.geometry import FLOAT32, INT32, Array, DType
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import UnsupportedError, lowers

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
        extent = x.shape[axis]
        if factor == 1 and count == extent and bound == [0, 1]:
            continue
        sources = _sources(coordinate_transformation_mode, extent, count, factor, bound, precision)
        if mode == "nearest":
            before_opset_11 = "ceil" if factor < 1 else "floor"  # as onnxruntime has it; the specification is silent
            x = _take(x, axis, _nearest(sources, before_opset_11 if nearest_mode == "simple" else nearest_mode))
        else:
            taps, weights = _taps(sources, mode, cubic_coeff_a, min(factor, 1) if antialias else 1)
            if exclude_outside:
                weights = weights * ((taps >= 0) & (taps < extent))
            weights = weights / np.where(weights.any(0), weights.sum(0), 1)
            terms = (_take(x, axis, at) * _along(by, axis, x) for at, by in zip(taps, weights, strict=True) if by.any())
            x = functools.reduce(operator.add, terms)
        if crops:
            outside = ir.constant((sources < 0) | (sources > extent - 1))
            x = ir.where(ir.along(outside, axis, x.ndim), extrapolation_value, x)
    return x


def _targets(
    context: Context, extents: list[int], scales: Node | None, sizes: Node | None, policy: str
) -> tuple[list[float], list[int]]:
    """The scale and the new extent of each axis."""
    if sizes is None or not sizes.size:
        if scales is None:
            raise ValueError("it has neither scales nor sizes")
        stored = context.value(scales)
        # In the scales' own precision, as exporters and onnxruntime do: 10 * float32(0.7) is 7.
        return stored.tolist(), (np.array(extents, stored.dtype) * stored).astype(int).tolist()
    counts = context.ints(sizes)
    factors = [count / extent for count, extent in zip(counts, extents, strict=True)]
    if policy == "stretch":
        return factors, counts
    common = min(factors) if policy == "not_larger" else max(factors)
    return [common] * len(extents), [int(common * extent + 0.5) for extent in extents]


def _sources(
    transformation: str, extent: int, count: int, factor: float, bound: Sequence[float], dtype: DType
) -> Array:
    """Where each result lies on the input's axis. The order of the operations is onnxruntime's, to round alike."""
    at, scale = np.arange(count, dtype=dtype), dtype.type(factor)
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


def _nearest(sources: Array, rounding: str) -> Array:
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
    return np.asarray(choices[rounding])


def _taps(sources: Array, mode: str, cubic: float, shrink: float) -> tuple[Array, Array]:
    """Positions and weights, by tap and result. Antialiasing stretches the filter by `1 / shrink`."""
    if mode not in ("linear", "bilinear", "cubic"):
        raise UnsupportedError(f"the mode {mode!r}")
    reach = int(np.ceil((2 if mode == "cubic" else 1) / shrink))
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(taps - sources) * shrink
    if mode != "cubic":
        return taps, np.maximum(0, 1 - distance)
    near, far = np.polyval([cubic + 2, -cubic - 3, 0, 1], distance), cubic * np.polyval([1, -5, 8, -4], distance)
    return taps, np.select([distance <= 1, distance < 2], [near, far])


def _take(x: Node, axis: int, positions: Array) -> Node:
    return ir.gather(x, ir.constant(np.clip(positions, 0, x.shape[axis] - 1), INT32), axis)


def _along(values: Array, axis: int, like: Node) -> Node:
    return ir.along(ir.constant(values, like.dtype), axis, like.ndim)
