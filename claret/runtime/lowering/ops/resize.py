"""Resize, one axis at a time: each result is a weighted sum of a few gathered neighbours."""

import functools
import itertools
import operator
from collections.abc import Sequence

from claret.cpu_kernels import index_tables
from claret.geometry import BOOL, FLOAT32, INT32
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import UnsupportedError, lowers
from claret.symbolic import derive, hint, is_symbolic, same

# Transformations and roundings under which a whole factor repeats each pixel.
_REPEATING = {
    *itertools.product(("asymmetric", "tf_half_pixel_for_nn"), ("floor", "simple")),
    *itertools.product(("half_pixel", "pytorch_half_pixel"), ("round_prefer_floor", "round_prefer_ceil")),
}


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
        sampling = index_tables.Sampling(
            coordinate_transformation_mode, x.shape[axis], count, factor, tuple(bound), precision
        )
        if mode == "nearest":
            x = ir.gather(x, _nearest(sampling, nearest_mode), axis)
        else:
            x = _interpolate(
                x, axis, sampling, index_tables.Filter(mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
            )
        if crops:
            outside = ir.from_sizes((count,), BOOL, index_tables.Sampling.outside, sampling)
            x = ir.where(ir.along(outside, axis, x.ndim), extrapolation_value, x)
    return x


def _nearest(sampling: index_tables.Sampling, rounding: str) -> Node:
    """The input's position for each result. The usual ones need no table from the host when the size changes."""
    if is_symbolic(sampling) and (sampling.transformation, rounding) in _REPEATING and hint(sampling.extent):
        factor = hint(sampling.count) // hint(sampling.extent)
        if factor and sampling.scale in (None, factor) and same(sampling.count, sampling.extent * factor):
            return ir.iota((sampling.count,)) / factor
    return ir.from_sizes((sampling.count,), INT32, index_tables.nearest_positions, sampling, rounding)


def _interpolate(x: Node, axis: int, sampling: index_tables.Sampling, filter_: index_tables.Filter) -> Node:
    if filter_.mode not in ("linear", "bilinear", "cubic"):
        raise UnsupportedError(f"the mode {filter_.mode!r}")
    reach = int(derive(index_tables.reach_of, sampling, filter_))
    terms = []
    for tap in range(2 * reach):
        if is_symbolic(sampling) or index_tables.tap_weights(sampling, filter_, tap).any():
            at = ir.from_sizes((sampling.count,), INT32, index_tables.tap_positions, sampling, filter_, tap)
            by = ir.from_sizes((sampling.count,), x.dtype, index_tables.tap_weights, sampling, filter_, tap)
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
        return stored.tolist(), [
            n * int(by) if by.is_integer() else derive(index_tables.scale_extent, n, by) for n, by in pairs
        ]
    counts = context.ints(sizes)
    if len(counts) != len(extents) or not all(extents):
        raise ValueError(f"the extents {extents} cannot become {counts}")
    if policy == "stretch":
        return [None] * len(extents), counts
    common = (min if policy == "not_larger" else max)(map(operator.truediv, counts, extents))
    return [common] * len(extents), [int(common * extent + 0.5) for extent in extents]
