"""Convolution and its two gradients, as contractions over strided views of the padded input. Nothing is unfolded."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.launch import Recorder
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.launchers import windows, winograd
from claret.cl_kernels.launchers.contraction import Contraction, contract
from claret.geometry import Shape, Window


def conv(
    recorder: Recorder, body: Body, x: View, weight: View, window: Window, groups: int, whole: bool = False
) -> None:
    if _is_depthwise(x.shape[1], weight.shape[0], groups) and not whole:
        windows.depthwise(recorder, body, x, weight, window)
        return
    side = winograd.tile_side(recorder.target, x, weight.shape[0], window, groups, weight.storage.steady)
    if side and not whole:
        winograd.conv(recorder, body, x, weight, window, side)
        return
    work = replace(as_contraction(recorder, x, weight, window, groups), whole=whole)
    contract(recorder, body.rearranged(lambda view: _by_pixel(view, groups)), work)


def as_contraction(recorder: Recorder, x: View, weight: View, window: Window, groups: int) -> Contraction:
    return Contraction(_input_windows(recorder, x, window, groups), _by_filter(weight, groups), batch_rank=1)


def conv_weight_gradient(recorder: Recorder, body: Body, x: View, gradient: View, window: Window, groups: int) -> None:
    if _is_depthwise(x.shape[1], gradient.shape[1], groups):
        windows.depthwise_weight_gradient(recorder, body, x, gradient, window)
        return
    if side := winograd.tile_side(recorder.target, x, gradient.shape[1], window, groups, steady=False):
        winograd.weight_gradient(recorder, body, x, gradient, window, side)
        return
    pixels = _input_windows(recorder, x, window, groups)
    by_tap = pixels.permute((0, *range(x.ndim, pixels.ndim), *range(1, x.ndim)))
    work = Contraction(by_tap, _by_pixel(gradient, groups), batch_rank=1, deep=True)
    contract(recorder, body.rearranged(lambda view: _by_filter(view, groups)), work)


def conv_input_gradient(
    recorder: Recorder, body: Body, gradient: View, weight: View, window: Window, groups: int, shape: Shape
) -> None:
    """Pixels a stride apart meet the same taps, so each such phase is a dense convolution of the gradient."""
    margins = zip(window.spans, window.pads, strict=True)
    backwards = replace(window, pads=tuple((span - 1 - before, span - 1 - after) for span, (before, after) in margins))
    flipped = weight.take([*map(range, weight.shape[:2]), *(range(size)[::-1] for size in window.kernel)])
    if _is_depthwise(shape[1], weight.shape[0], groups):
        if set(window.strides) == {1}:
            windows.depthwise(recorder, body, gradient, flipped, backwards)
        else:
            windows.depthwise_input_gradient(recorder, body, gradient, weight, window, shape)
        return
    if side := winograd.tile_side(recorder.target, gradient, shape[1], backwards, groups, weight.storage.steady):
        winograd.conv(recorder, body, gradient, flipped.permute((1, 0, 2, 3)), backwards, side)
        return
    by_axis = [_phases(window, axis, extent) for axis, extent in enumerate(shape[2:])]
    pads = tuple(_margins(phases, extent) for phases, extent in zip(by_axis, gradient.shape[2:], strict=True))
    frame = windows.padded(recorder, gradient, pads)
    for phases in itertools.product(*by_axis):
        corner = [phase.first + before for phase, (before, _) in zip(phases, pads, strict=True)]
        a = _windows(
            frame.take([*map(range, frame.shape[:2]), *(range(at, at + 1) for at in corner)]),
            groups,
            [range(len(phase.pixels)) for phase in phases],
            [range(0, -phase.back * len(phase.taps), -phase.back) for phase in phases],
        )
        taps = weight.take([*map(range, weight.shape[:2]), *(phase.taps for phase in phases)]).split_axis(0, groups)
        work = Contraction(a, taps.permute((0, *range(3, taps.ndim), 1, 2)), batch_rank=1)
        pixels = [*map(range, shape[:2]), *(phase.pixels for phase in phases)]
        contract(recorder, body.rearranged(functools.partial(_phase_by_pixel, pixels, groups)), work)


@dataclass(frozen=True)
class _Phase:
    """Along one axis, pixel j and tap i of these meet at the gradient's position `first + j - back * i`."""

    pixels: range
    taps: range
    first: int
    back: int


def _phases(window: Window, axis: int, extent: int) -> list[_Phase]:
    stride, dilation, size = window.strides[axis], window.dilations[axis], window.kernel[axis]
    common = math.gcd(stride, dilation)
    phases = []
    for start in range(min(stride, extent)):
        reach = start + window.pads[axis][0]
        tap = next((tap for tap in range(size) if (reach - tap * dilation) % stride == 0), size)
        first = (reach - tap * dilation) // stride if tap < size else 0
        phases.append(
            _Phase(range(start, extent, stride), range(tap, size, stride // common), first, dilation // common)
        )
    return phases


def _margins(phases: list[_Phase], extent: int) -> tuple[int, int]:
    """How far the phases read before and after the gradient."""
    reading = [phase for phase in phases if phase.taps]
    before = [phase.back * (len(phase.taps) - 1) - phase.first for phase in reading]
    after = [phase.first + len(phase.pixels) - extent for phase in reading]
    return max([0, *before]), max([0, *after])


def _is_depthwise(channels: int, filters: int, groups: int) -> bool:
    return channels == filters == groups > 1


def _input_windows(recorder: Recorder, x: View, window: Window, groups: int) -> View:
    positions = zip(window.positions(x.shape[2:]), window.strides, strict=True)
    return _windows(
        windows.padded(recorder, x, window.pads),
        groups,
        [range(0, count * stride, stride) for count, stride in positions],
        [range(0, span, dilation) for span, dilation in zip(window.spans, window.dilations, strict=True)],
    )


def _windows(frame: View, groups: int, positions: list[range], taps: list[range]) -> View:
    """(groups, N, *positions, *taps, channels of a group), counted from the frame's first pixel."""
    images, _, channels = (grouped := frame.split_axis(1, groups)).shape[:3]
    by_image, by_group, by_channel, *pitches = grouped.strides
    steps = (walk.step * pitch for walk, pitch in zip(positions + taps, pitches * 2, strict=True))
    shape = (groups, images, *map(len, positions + taps), channels)
    return View(frame.storage, shape, (by_group, by_image, *steps, by_channel), frame.offset)


def _by_pixel(view: View, groups: int) -> View:
    """(N, C, *spatial) as (groups, N, *spatial, channels of a group)."""
    return view.split_axis(1, groups).permute((1, 0, *range(3, view.ndim + 1), 2))


def _phase_by_pixel(pixels: list[range], groups: int, view: View) -> View:
    return _by_pixel(view.take(pixels), groups)


def _by_filter(weight: View, groups: int) -> View:
    """(O, I, *kernel) as (groups, *kernel, I, filters of a group)."""
    return weight.split_axis(0, groups).permute((0, *range(3, weight.ndim + 1), 2, 1))
