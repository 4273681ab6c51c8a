"""Pooling, and the ops that put windows back."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from claret.cpu_kernels import index_tables
from claret.geometry import FLOAT32, INT32, INT64, Array, Shape, Window, ceil_div
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.convolution import window_for
from claret.runtime.lowering.ops.reductions import norm, root
from claret.runtime.lowering.ops.scatter import write_rows
from claret.runtime.lowering.registry import lower_directly, lowers

lower_directly(
    GlobalAveragePool=lambda x: ir.reduce_mean(x, range(2, x.ndim)),
    GlobalMaxPool=lambda x: ir.reduce_max(x, range(2, x.ndim)),
    GlobalLpPool=lambda x, p=2: norm(x, range(2, x.ndim), p),
)


def _ceil_mode_window(window: Window, extents: Shape) -> Window:
    """The window, padded for one more position where part of it overhangs, unless it would start in the padding."""
    pads = []
    for extent, (before, after), span, stride in zip(extents, window.pads, window.spans, window.strides, strict=True):
        last = ceil_div(extent + before + after - span, stride) * stride
        pads.append((before, after if last >= extent + before else last + span - extent - before))
    return replace(window, pads=tuple(pads))


def _tap_positions(window: Window, extents: Shape) -> Array:
    """The row-major position of the pixel under each tap of each window, or the number of pixels for padding."""
    ir.check_indexable(extents)
    count = math.prod(extents)
    rank = len(extents)
    frame = np.pad(np.arange(count, dtype=INT32).reshape(extents), window.pads, constant_values=count)
    steps = tuple(slice(None, None, step) for step in window.strides + window.dilations)
    windows = np.lib.stride_tricks.sliding_window_view(frame, window.spans)[steps]
    return np.moveaxis(windows.reshape(*windows.shape[:rank], -1), -1, 0)


@lowers("MaxPool")
def max_pool(context: Context, x: Node, *, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> list[Node]:
    window = window_for(x, **sliding)
    extents = x.shape[2:]
    window = _ceil_mode_window(window, extents) if ceil_mode else window
    floats = x if x.dtype.kind == "f" else ir.cast(x, FLOAT32)  # exact: the op takes only 8-bit integers
    largest = ir.max_pool(floats, window)
    if not any(context.node.outputs[1:]):
        return [ir.cast(largest, x.dtype)]

    count = math.prod(extents)
    visited = ir.constant(_tap_positions(window, extents))
    wins = ir.equal(ir.gather(ir.merge_axes(floats, 2), visited, 2), ir.unsqueeze(largest, 2))
    pixels = ir.squeeze(ir.reduce_min(ir.where(wins, visited, count), [2]), [2])
    if storage_order:
        pixels = ir.gather(ir.constant(np.arange(count).reshape(extents, order="F").ravel(), INT32), pixels, 0)
    planes = ir.cast(ir.iota(x.shape[:2] + (1,) * len(extents)), INT64)
    return [ir.cast(largest, x.dtype), planes * count + ir.cast(pixels, INT64)]


@lowers("MaxUnpool")
def max_unpool(context: Context, x: Node, indices: Node, output_shape: Node | None = None, **sliding: Any) -> Node:
    """Indices count through the result, as in onnxruntime and PyTorch."""
    window = window_for(x, **sliding)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    inferred = [*x.shape[:2], *((n - 1) * stride + taps - sum(pad) for n, stride, taps, pad in axes)]
    shape = inferred if output_shape is None else context.ints(output_shape)
    zeros = ir.full((math.prod(shape),), 0, x.dtype)
    targets = context.checked_indices(ir.merge_axes(indices, 0), zeros.size)
    return ir.reshape(write_rows(zeros, targets, ir.merge_axes(x, 0)), shape)


@lowers("Col2Im")
def col2im(context: Context, columns: Node, image_shape: Node, block_shape: Node, **sliding: Any) -> Node:
    extents = tuple(context.ints(image_shape))
    block = context.ints(block_shape)
    shape = (columns.shape[0], columns.shape[1] // math.prod(block), *extents)
    count = math.prod(extents)
    visited = _tap_positions(window_for(ir.full(shape, 0, columns.dtype), block, **sliding), extents).ravel()
    sums = ir.scatter(ir.reshape(columns, (*shape[:2], visited.size)), ir.constant(visited), 2, count + 1)
    return ir.reshape(ir.take_range(sums, 2, range(count)), shape)


@lowers("LpPool")
def lp_pool(_: Context, x: Node, *, p: int = 2, ceil_mode: int = 0, **sliding: Any) -> Node:
    window = window_for(x, **sliding)
    return root(
        ir.sum_pool(ir.power(ir.absolute(x), p), _ceil_mode_window(window, x.shape[2:]) if ceil_mode else window), p
    )


@lowers("AveragePool")
def average_pool(_: Context, x: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any) -> Node:
    window = window_for(x, **sliding)
    sums = ir.sum_pool(x, _ceil_mode_window(window, x.shape[2:]) if ceil_mode else window)
    if not (ceil_mode or (any(map(any, window.pads)) and not count_include_pad)):
        return sums * (1 / math.prod(window.kernel))
    positions = sums.shape[2:]
    return sums * ir.from_sizes(
        positions, x.dtype, index_tables.inverse_counts, window, x.shape[2:], positions, count_include_pad
    )
