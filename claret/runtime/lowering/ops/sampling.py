"""Ops that read images at computed positions: GridSample, the region poolings and deformable convolution."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.convolution import window_for, with_bias
from claret.runtime.lowering.ops.indexing import flat_position
from claret.runtime.lowering.registry import UnsupportedError, lowers

Taps = list[tuple[Node, Node]]  # along one axis: integer positions, each with its weight

_CUBIC = -0.75


def _taps(at: Node, mode: str = "linear") -> Taps:
    if mode == "nearest":
        return [(ir.rint(at), ir.full(at.shape, 1, at.dtype))]
    below = ir.floor(at)
    past = at - below
    if mode.endswith("linear"):
        return [(below, 1 - past), (below + 1, past)]
    if not mode.endswith("cubic"):
        raise UnsupportedError(f"the mode {mode!r}")
    near = [(d * (_CUBIC + 2) - (_CUBIC + 3)) * d * d + 1 for d in (past, 1 - past)]
    far = [(((d - 5) * d + 8) * d - 4) * _CUBIC for d in (past + 1, 2 - past)]
    return [(below - 1, far[0]), (below, near[0]), (below + 1, near[1]), (below + 2, far[1])]


def _zero_outside(taps: Taps, extent: int) -> Taps:
    return [(at, ir.where((at >= 0) & (at < extent), weight, 0)) for at, weight in taps]


def _reflect(taps: Taps, extent: int, about_centres: bool) -> Taps:
    period = max(1, 2 * (extent - about_centres))
    folded = ((ir.modulo(at, period), weight) for at, weight in taps)
    return [(ir.where(at < extent, at, period - (not about_centres) - at), weight) for at, weight in folded]


def _weighted_pixels(x: Node, images: Node, axes: Sequence[Taps]) -> Iterator[Node]:
    """One term, with channels last, for each choice of a tap along every axis. Positions stop at the border."""
    pixels = ir.merge_axes(ir.move_axis(x, 1, -1), 0, -1)
    extents = x.shape[2:]
    for corner in itertools.product(*axes):
        places = [ir.cast(ir.clip(at, 0, extent - 1), INT32) for (at, _), extent in zip(corner, extents, strict=True)]
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        yield ir.gather(pixels, flat_position([images, *places], (x.shape[0], *extents)), 0) * ir.unsqueeze(weight, -1)


def _interpolate(x: Node, axes: Sequence[Taps]) -> Node:
    """Each image at the positions that share its place in the batch."""
    images = ir.positions(x.shape[0], 0, axes[0][0][0].ndim)
    return ir.move_axis(functools.reduce(operator.add, _weighted_pixels(x, images, axes)), -1, 1)


@lowers("GridSample", "com.microsoft.GridSample")
def grid_sample(
    _: Context, x: Node, grid: Node, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Node:
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ir.ShapeError(f"the grid {list(grid.shape)} does not fit {list(x.shape)}")
    floats = x if x.dtype.kind == "f" else ir.cast(x, grid.dtype)
    axes = []
    for axis, extent in enumerate(x.shape[2:]):
        unit = ir.cast(ir.select(grid, grid.ndim - 1, x.ndim - 3 - axis), floats.dtype) + 1
        taps = _taps(unit / 2 * (extent - 1) if align_corners else (unit * extent - 1) / 2, mode)
        padded = {
            "zeros": _zero_outside(taps, extent),
            "border": taps,
            "reflection": _reflect(taps, extent, bool(align_corners)),
        }
        axes.append(padded[padding_mode])
    return ir.cast(_interpolate(floats, axes), x.dtype)


@lowers("DeformConv")
def deform_conv(
    _: Context,
    x: Node,
    weight: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **sliding: Any,
) -> Node:
    window = window_for(x, **{"kernel_shape": weight.shape[2:], **sliding})
    batch, channels, *extents = x.shape
    rank = len(extents)
    taps = math.prod(window.kernel)
    positions = window.positions(x.shape[2:])
    shifts = ir.reshape(offsets, (batch * offset_group, taps, rank, math.prod(positions)))
    axes = []
    for axis, (tap, position) in enumerate(zip(np.indices(window.kernel), np.indices(positions), strict=True)):
        usual = np.add.outer(tap.ravel() * window.dilations[axis], position.ravel() * window.strides[axis])
        at = ir.select(shifts, 2, axis) + ir.constant(usual - window.pads[axis][0], x.dtype)
        axes.append(_zero_outside(_taps(at), extents[axis]))
    columns = _interpolate(ir.reshape(x, (batch * offset_group, channels // offset_group, *extents)), axes)
    if mask is not None:
        columns = columns * ir.reshape(mask, ir.with_extent(columns.shape, 1, 1))
    k = channels // group * taps
    filters = ir.reshape(weight, (group, weight.shape[0] // group, k))
    y = ir.matmul(filters, ir.reshape(columns, (batch, group, k, math.prod(positions))))
    return with_bias(ir.reshape(y, (batch, weight.shape[0], *positions)), bias)


@lowers("RoiAlign")
def roi_align(
    context: Context,
    x: Node,
    regions: Node,
    images: Node,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Node:
    """Works over the axes (region, row, column, sample row, sample column)."""
    centred = context.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = regions * spatial_scale - 0.5 * centred
    axes = []
    counts = []
    taken = []
    for axis, (bins, extent) in enumerate(zip((output_height, output_width), x.shape[2:], strict=True)):
        start, end = (ir.along(ir.select(corners, 1, column - axis), 0, 5) for column in (1, 3))
        size = (end - start if centred else ir.maximum(end - start, 1)) / bins
        count = ir.full(size.shape, sampling_ratio, x.dtype) if sampling_ratio > 0 else ir.ceil(size)
        most = max(1, context.number(ir.reduce_max(ir.cast(count, INT32), [0])))
        cell, sample = (ir.cast(ir.positions(n, at, 5), x.dtype) for n, at in ((bins, 1 + axis), (most, 3 + axis)))
        counts.append(ir.maximum(count, 1))
        taken.append(sample < count)
        at = start + cell * size + (sample + 0.5) * size / counts[-1]
        inside = taken[-1] & (at >= -1) & (at <= extent)
        axes.append([(place, ir.where(inside, weight, 0)) for place, weight in _taps(ir.clip(at, 0, extent - 1))])
    terms = _weighted_pixels(x, ir.along(context.checked_indices(images, x.shape[0]), 0, 5), axes)
    if mode == "max":
        # The specification takes the largest weighted corner, not the largest interpolated value.
        samples = ir.where(ir.unsqueeze(taken[0] & taken[1], -1), functools.reduce(ir.maximum, terms), -math.inf)
        pooled = _zero_if_empty(ir.reduce_max(samples, [3, 4]))
    else:
        pooled = ir.reduce_sum(functools.reduce(operator.add, terms), [3, 4]) / ir.unsqueeze(counts[0] * counts[1], -1)
    return ir.move_axis(ir.squeeze(pooled, [3, 4]), -1, 1)


@lowers("MaxRoiPool")
def max_roi_pool(
    context: Context, x: Node, regions: Node, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Node:
    pooled = ir.gather(x, context.checked_indices(ir.cast(ir.select(regions, 1, 0), INT32), x.shape[0]), 0)
    corners = ir.sign(regions) * ir.floor(ir.absolute(regions * spatial_scale) + 0.5)
    for axis, bins in enumerate(pooled_shape, 2):
        start, end = (ir.along(ir.select(corners, 1, column - axis), 0, 5) for column in (4, 6))
        size = ir.maximum(end - start + 1, 1) / bins
        cell, pixel = (ir.cast(ir.positions(n, at, 5), x.dtype) for n, at in ((bins, axis), (x.shape[axis], axis + 1)))
        covered = (pixel >= start + ir.floor(cell * size)) & (pixel < start + ir.ceil((cell + 1) * size))
        candidates = ir.where(covered, ir.unsqueeze(pooled, axis), -math.inf)
        pooled = ir.squeeze(ir.reduce_max(candidates, [axis + 1]), [axis + 1])
    return _zero_if_empty(pooled)


def _zero_if_empty(largest: Node) -> Node:
    return ir.where(ir.equal(largest, -math.inf), 0, largest)
