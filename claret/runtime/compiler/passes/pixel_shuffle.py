"""Turns a thin transposed convolution whose windows tile its result into a pointwise one and a pixel shuffle.

Otherwise it is one GEMM for each tap, with too few columns to fill a vector. Segmentation networks end in such a layer.
"""

import math

from claret.geometry import Window
from claret.runtime import ir
from claret.runtime.compiler.rewrite import Rules, op
from claret.runtime.ir.node import Node
from claret.symbolic import is_symbolic, same

_MOST_CHANNELS = 3


def _shuffle(node: Node) -> Node | None:
    x, weight = node.inputs
    window = node.attrs["window"]
    images, channels, *extents = node.shape
    rank = len(extents)
    ones = (1,) * rank
    tiling = Window(window.strides, window.strides, ones, ((0, 0),) * rank)
    if is_symbolic(window, weight.shape) or window != tiling or window.strides == ones or node.attrs["groups"] > 1:
        return None
    covered = tuple(extent * taps for extent, taps in zip(x.shape[2:], window.kernel, strict=True))
    if weight.shape[1] > _MOST_CHANNELS or not same(covered, tuple(extents)):
        return None
    filters = ir.reshape(ir.move_axis(weight, 0, -1), (math.prod(weight.shape[1:]), weight.shape[0], *ones))
    by_tap = ir.conv(x, filters, Window(ones, ones, ones, tiling.pads), 1)
    pixels = ir.reshape(by_tap, (images, channels, *window.kernel, *x.shape[2:]))
    interleaved = (axis for at in range(2, 2 + rank) for axis in (at + rank, at))
    return ir.reshape(ir.permute(pixels, (0, 1, *interleaved)), node.shape)


use_pixel_shuffles = Rules((op("conv_input_gradient", name="node"), _shuffle))
