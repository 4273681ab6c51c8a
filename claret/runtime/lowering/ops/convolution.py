"""Convolution."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from claret.geometry import Window, ceil_div
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import lowers
from claret.symbolic import largest


def window_for(
    x: Node,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Window:
    rank = len(kernel_shape)
    ones = (1,) * len(kernel_shape)
    if x.ndim != rank + 2:
        raise ir.ShapeError(f"a {rank}-D window needs an input of rank {rank + 2}, but got {list(x.shape)}")
    sides = tuple(zip(pads[:rank], pads[rank:], strict=True)) if pads and auto_pad != "VALID" else ((0, 0),) * rank
    window = Window(tuple(kernel_shape), tuple(strides) or ones, tuple(dilations) or ones, sides)
    if min(window.kernel + window.strides + window.dilations) < 1 or min(pads, default=0) < 0:
        raise ValueError(f"sizes must be positive and pads not negative, but they are {window}")
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.strides, window.spans, strict=True)
    totals = (largest(0, (ceil_div(extent, stride) - 1) * stride + span - extent) for extent, stride, span in axes)
    return replace(window, pads=tuple(_halves(total, auto_pad) for total in totals))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def with_bias(y: Node, bias: Node | None) -> Node:
    return y if bias is None else y + ir.along(bias, 1, y.ndim)


@lowers("Conv")
def conv(_: Context, x: Node, weight: Node, bias: Node | None = None, *, group: int = 1, **sliding: Any) -> Node:
    window = window_for(x, **{"kernel_shape": weight.shape[2:], **sliding})
    return with_bias(ir.conv(x, weight, window, group), bias)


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
    window = window_for(x, **{"kernel_shape": weight.shape[2:], **sliding})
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
    return with_bias(ir.pad(y, [(0, 0), (0, 0), *((0, max(0, overhang)) for overhang in overhangs)]), bias)
