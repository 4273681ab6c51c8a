"""Convolution and pooling."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from claret.geometry import FLOAT32, Shape, Window, ceil_div
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import lower_directly, lowers

lower_directly(
    GlobalAveragePool=lambda x: ir.reduce_mean(x, range(2, x.ndim)),
    GlobalMaxPool=lambda x: ir.reduce_max(x, range(2, x.ndim)),
)


def _window(
    x: Node,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Window:
    rank, ones = len(kernel_shape), (1,) * len(kernel_shape)
    if x.ndim != rank + 2:
        raise ir.ShapeError(f"a {rank}-D window needs an input of rank {rank + 2}, but got {list(x.shape)}")
    sides = tuple(zip(pads[:rank], pads[rank:], strict=True)) if pads and auto_pad != "VALID" else ((0, 0),) * rank
    window = Window(tuple(kernel_shape), tuple(strides) or ones, tuple(dilations) or ones, sides)
    if min(window.kernel + window.strides + window.dilations) < 1 or min(pads, default=0) < 0:
        raise ValueError(f"sizes must be positive and pads not negative, but they are {window}")
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, window.spans, strict=True)
    totals = (max(0, (ceil_div(extent, stride) - 1) * stride + span - extent) for extent, stride, span in axes)
    return replace(window, pads=tuple(_halves(total, auto_pad) for total in totals))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def _with_bias(y: Node, bias: Node | None) -> Node:
    return y if bias is None else y + ir.along(bias, 1, y.ndim)


@lowers("Conv")
def conv(_: Context, x: Node, weight: Node, bias: Node | None = None, *, group: int = 1, **sliding: Any) -> Node:
    window = _window(x, **{"kernel_shape": weight.shape[2:], **sliding})
    return _with_bias(ir.conv(x, weight, window, group), bias)


@lowers("ConvTranspose")
def conv_transpose(
    _: Context,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **sliding: Any,
) -> Node:
    window = _window(x, **{"kernel_shape": weight.shape[2:], **sliding})
    rank = len(window.kernel)
    covered = [
        (n - 1) * stride + span for n, stride, span in zip(x.shape[2:], window.strides, window.spans, strict=True)
    ]
    whole = [extent + extra for extent, extra in zip(covered, output_padding or [0] * rank, strict=True)]
    crops = list(window.pads)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * stride for n, stride in zip(x.shape[2:], window.strides, strict=True)]
        crops = [_halves(a - b, auto_pad) if a >= b else (0, a - b) for a, b in zip(whole, wanted, strict=True)]
    # Pixels past the last window's reach get only the bias, so they are padding rather than part of the primitive.
    overhangs = [full - after - extent for full, (_, after), extent in zip(whole, crops, covered, strict=True)]
    pads = tuple((before, max(0, -overhang)) for (before, _), overhang in zip(crops, overhangs, strict=True))
    shape = (x.shape[0], weight.shape[1] * group, *(n - sum(pad) for n, pad in zip(covered, pads, strict=True)))
    y = ir.conv_input_gradient(x, weight, replace(window, pads=pads), group, shape)
    return _with_bias(ir.pad(y, [(0, 0), (0, 0), *((0, max(0, overhang)) for overhang in overhangs)]), bias)


def _rounded_up(window: Window, extents: Shape) -> Window:
    """With padding for one more window where part of it overhangs, unless it would start in the padding."""
    pads = []
    for extent, (before, after), span, stride in zip(extents, window.pads, window.spans, window.strides, strict=True):
        last = ceil_div(extent + before + after - span, stride) * stride
        pads.append((before, after if last >= extent + before else last + span - extent - before))
    return replace(window, pads=tuple(pads))


@lowers("MaxPool")
def max_pool(_: Context, x: Node, *, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> Node:
    window = _window(x, **sliding)
    floats = x if x.dtype.kind == "f" else ir.cast(x, FLOAT32)  # exact: the op takes only 8-bit integers
    return ir.cast(ir.max_pool(floats, _rounded_up(window, x.shape[2:]) if ceil_mode else window), x.dtype)


@lowers("AveragePool")
def average_pool(_: Context, x: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any) -> Node:
    window = _window(x, **sliding)
    sums = ir.sum_pool(x, _rounded_up(window, x.shape[2:]) if ceil_mode else window)
    counts = []
    for axis, (before, after) in enumerate(window.pads):
        starts, extent = np.arange(sums.shape[2 + axis]) * window.strides[axis] - before, x.shape[2 + axis]
        visited = np.add.outer(starts, np.arange(window.kernel[axis]) * window.dilations[axis])
        counts.append((visited < extent + after if count_include_pad else (visited >= 0) & (visited < extent)).sum(1))
    divisors = np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    return sums * ir.constant(1 / (divisors if np.ptp(divisors) else divisors.max()), x.dtype)
