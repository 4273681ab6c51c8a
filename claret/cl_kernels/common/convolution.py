"""Convolution and its two gradients, as GEMMs over strided views of the input. Nothing is unfolded."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from claret.cl_kernels.backend import DotProduct, Recorder
from claret.cl_kernels.codegen.body import Body, storing_root
from claret.cl_kernels.codegen.gemm import AxisMask, Gemm
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps, windows, winograd
from claret.cl_kernels.common.gemm import FEW_COLUMNS, gemm
from claret.cl_kernels.common.words import words
from claret.geometry import FLOAT32, OperandType, Padding, Shape, Window, ceil_div
from claret.symbolic import arange, counted_range, is_symbolic, largest, length

Masks = tuple[AxisMask | None, ...]

_MASK_BITS = 31
_LONE_VECTOR_COST, _STORE_COST, _TAP_COST = 1.4, 24, 6  # in multiply-adds of a wide tile
_MOST_COLUMN_FLOATS = 2**24


def conv(
    recorder: Recorder,
    body: Body,
    x: View,
    weight: View,
    window: Window,
    groups: int,
    integer: bool = False,
    operands: OperandType = "float32",
    integer_dot: DotProduct | None = None,
) -> None:
    if _is_depthwise(x.shape[1], weight.shape[0], groups) and not integer:
        recorder.backend.launch_depthwise(recorder, body, x, weight, window)
        return
    backend = recorder.backend
    side = winograd.tile_side(backend, x, weight.shape[0], window, groups, weight.invariant)
    if side and not integer and _winograd_competes(recorder, operands):
        winograd.conv(recorder, body, x, weight, window, side)
        return
    work = as_gemm(recorder, x, weight, window, groups, integer_dot or backend.float_dot(operands))
    gemm(
        recorder,
        body.rearrange(lambda view: _by_pixel(view, groups)),
        replace(work, integer=integer, operands=operands),
    )


def as_gemm(recorder: Recorder, x: View, weight: View, window: Window, groups: int, dot: DotProduct | None) -> Gemm:
    code = ""
    if dot and x.size and weight.shape[1] % dot.count == 0:
        x = words(recorder, x, 1, dot.left)
        weight = words(recorder, weight, 1, dot.right)
        code = dot.code
    pixels, masks = _input_windows(recorder, x, window, groups, weight.shape[0])
    return Gemm(pixels, _by_filter(weight, groups), batch_rank=1, dot=code, a_masks=masks)


def conv_weight_gradient(
    recorder: Recorder,
    body: Body,
    x: View,
    gradient: View,
    window: Window,
    groups: int,
    operands: OperandType = "float32",
) -> None:
    if _is_depthwise(x.shape[1], gradient.shape[1], groups):
        windows.depthwise_weight_gradient(recorder, body, x, gradient, window)
        return
    side = winograd.tile_side(recorder.backend, x, gradient.shape[1], window, groups, invariant=False)
    if side and _winograd_competes(recorder, operands):
        winograd.weight_gradient(recorder, body, x, gradient, window, side)
        return
    pixels, masks = _input_windows(recorder, x, window, groups, gradient.shape[1])
    by_tap = (0, *range(x.ndim, pixels.ndim), *range(1, x.ndim))
    masks = tuple(masks[axis] for axis in by_tap if masks)
    work = Gemm(pixels.permute(by_tap), _by_pixel(gradient, groups), 1, long_k=True, operands=operands, a_masks=masks)
    gemm(recorder, body.rearrange(lambda view: _by_filter(view, groups)), work)


def conv_input_gradient(
    recorder: Recorder,
    body: Body,
    gradient: View,
    weight: View,
    window: Window,
    groups: int,
    shape: Shape,
    operands: OperandType = "float32",
) -> None:
    """Pixels a stride apart meet the same taps, so each such phase is a dense convolution of the gradient."""
    margins = zip(window.spans, window.pads, strict=True)
    backwards = replace(window, pads=tuple((span - 1 - before, span - 1 - after) for span, (before, after) in margins))
    flipped = weight.take([*map(range, weight.shape[:2]), *(range(size)[::-1] for size in window.kernel)])
    if _is_depthwise(shape[1], weight.shape[0], groups):
        if set(window.strides) == {1}:
            recorder.backend.launch_depthwise(recorder, body, gradient, flipped, backwards)
        else:
            windows.depthwise_input_gradient(recorder, body, gradient, weight, window, shape)
        return
    side = winograd.tile_side(recorder.backend, gradient, shape[1], backwards, groups, weight.invariant)
    if side and _winograd_competes(recorder, operands):
        winograd.conv(recorder, body, gradient, flipped.permute((1, 0, 2, 3)), backwards, side)
        return
    if groups == 1 and _col2im_pays(recorder, gradient, window, shape):
        _by_col2im(recorder, body, gradient, weight, window, shape, operands)
        return
    by_axis = [_phases(window, axis, extent) for axis, extent in enumerate(shape[2:])]
    pads = tuple(_margins(phases, extent) for phases, extent in zip(by_axis, gradient.shape[2:], strict=True))
    frame, corner = _frame(recorder, gradient, pads, window, shape[1])
    for phases in itertools.product(*by_axis):
        positions = [
            counted_range(phase.first + at, length(phase.pixels)) for phase, at in zip(phases, corner, strict=True)
        ]
        a, masks = _windows(frame, groups, positions, [range(0, -x.back * len(x.taps), -x.back) for x in phases])
        taps = weight.take([*map(range, weight.shape[:2]), *(phase.taps for phase in phases)]).split_axis(0, groups)
        work = Gemm(a, taps.permute((0, *range(3, taps.ndim), 1, 2)), batch_rank=1, operands=operands, a_masks=masks)
        pixels = [*map(arange, shape[:2]), *(phase.pixels for phase in phases)]
        gemm(recorder, body.rearrange(functools.partial(_phase_by_pixel, pixels, groups)), work)


def _col2im_pays(recorder: Recorder, gradient: View, window: Window, shape: Shape) -> bool:
    """With few channels, a phase's GEMM leaves lanes idle. The costs count operations on vectors, for one window."""
    backend = recorder.backend
    channels, filters, taps = shape[1], gradient.shape[1], math.prod(window.kernel)
    if backend.pads_in_loads or len(shape) - 2 > windows.MAX_SPATIAL_RANK or not gradient.size or not channels:
        return False
    vectors = ceil_div(channels, backend.vector_width)
    direct = taps * filters * max(vectors, _LONE_VECTOR_COST)
    if not is_symbolic(shape[2:], gradient.shape[2:]):  # the phases also multiply by the gradient's padding
        direct *= math.prod(shape[2:]) / math.prod(gradient.shape[2:] + window.strides)
    by_columns = ceil_div(taps * channels, backend.vector_width) * (filters + _STORE_COST) + taps * vectors * _TAP_COST
    most = min(_MOST_COLUMN_FLOATS, recorder.target.most_floats)
    return by_columns < 0.8 * direct and gradient.size // filters * taps * channels <= most


def _by_col2im(
    recorder: Recorder, body: Body, gradient: View, weight: View, window: Window, shape: Shape, operands: OperandType
) -> None:
    """One GEMM gives each window's part of the gradient, with all its taps side by side."""
    by_tap = weight.permute((0, *range(2, weight.ndim), 1))
    maps.copy(recorder, by_tap, taps := View.fresh(by_tap.shape, FLOAT32, invariant=weight.invariant))
    matrix = View.over(taps.storage, (1, weight.shape[0], math.prod(by_tap.shape[1:])))
    pixels = _by_pixel(gradient, 1)
    flat = View.fresh((*pixels.shape[:-1], matrix.shape[-1]), FLOAT32)
    gemm(recorder, storing_root(flat), Gemm(pixels, matrix, batch_rank=1, operands=operands))
    columns = View.over(flat.storage, (*pixels.shape[1:-1], *by_tap.shape[1:]))
    windows.col2im(recorder, body, columns.permute((0, columns.ndim - 1, *range(1, columns.ndim - 1))), window, shape)


@dataclass(frozen=True)
class _Phase:
    """Along one axis, pixel j and tap i of these meet at the gradient's position `first + j - back * i`."""

    pixels: range
    taps: range
    first: int
    back: int


def _phases(window: Window, axis: int, extent: int) -> list[_Phase]:
    stride = window.strides[axis]
    dilation = window.dilations[axis]
    size = window.kernel[axis]
    common = math.gcd(stride, dilation)
    phases = []
    for start in range(min(stride, extent)):
        reach = start + window.pads[axis][0]
        tap = next((tap for tap in range(size) if (reach - tap * dilation) % stride == 0), size)
        first = (reach - tap * dilation) // stride if tap < size else 0
        phases.append(
            _Phase(arange(start, extent, stride), range(tap, size, stride // common), first, dilation // common)
        )
    return phases


def _margins(phases: list[_Phase], extent: int) -> tuple[int, int]:
    """How far the phases read before and after the gradient."""
    reading = [phase for phase in phases if phase.taps]
    before = [phase.back * (len(phase.taps) - 1) - phase.first for phase in reading]
    after = [phase.first + length(phase.pixels) - extent for phase in reading]
    return largest(0, 0, *before), largest(0, 0, *after)


def _winograd_competes(recorder: Recorder, operands: OperandType) -> bool:
    """It saves more than a dot product of pairs does, but less than matrix units."""
    return operands == "float32" or bool(recorder.backend.float_dot(operands))


def _is_depthwise(channels: int, filters: int, groups: int) -> bool:
    return channels == filters == groups > 1


def _frame(recorder: Recorder, x: View, pads: Padding, window: Window, filters: int) -> tuple[View, Shape]:
    """`x` where the GEMM's loads supply the padding, else a padded copy; and where in it the first pixel of `x` is."""
    if recorder.backend.pads_in_loads and sum(window.kernel) <= _MASK_BITS:
        return x, (0,) * len(pads)
    return windows.pad_image(recorder, x, pads, as_stored=filters <= FEW_COLUMNS), tuple(before for before, _ in pads)


def _input_windows(recorder: Recorder, x: View, window: Window, groups: int, filters: int) -> tuple[View, Masks]:
    frame, corner = _frame(recorder, x, window.pads, window, filters)
    starts = (at - before for at, (before, _) in zip(corner, window.pads, strict=True))
    positions = zip(starts, window.positions(x.shape[2:]), window.strides, strict=True)
    return _windows(
        frame,
        groups,
        [counted_range(start, count, stride) for start, count, stride in positions],
        [range(0, span, dilation) for span, dilation in zip(window.spans, window.dilations, strict=True)],
    )


def _windows(frame: View, groups: int, positions: list[range], taps: list[range]) -> tuple[View, Masks]:
    """(groups, N, *positions, *taps, channels of a group). A pixel of the frame is a position plus a tap."""
    images, _, channels = (grouped := frame.split_axis(1, groups)).shape[:3]
    by_image, by_group, by_channel, *pitches = grouped.strides
    steps = (walk.step * pitch for walk, pitch in zip(positions + taps, pitches * 2, strict=True))
    shape = (groups, images, *map(length, positions + taps), channels)
    offset = frame.offset + sum(walk.start * pitch for walk, pitch in zip(positions, pitches, strict=True))
    view = View(frame.storage, shape, (by_group, by_image, *steps, by_channel), offset)
    return view, _masks(frame.shape[2:], positions, taps) if view.size else ()


def _masks(extents: Shape, positions: list[range], taps: list[range]) -> Masks:
    of_positions: list[AxisMask | None] = [None] * len(extents)
    of_taps = list(of_positions)
    used = 0
    for axis, (extent, places, reaches) in enumerate(zip(extents, positions, taps, strict=True)):
        if places[0] + min(reaches) < 0 or places[-1] + max(reaches) >= extent:
            of_positions[axis], of_taps[axis] = (AxisMask(extent, places, reaches, used, x) for x in (False, True))
            used += len(reaches)
    return (None, None, *of_positions, *of_taps, None) if used else ()


def _by_pixel(view: View, groups: int) -> View:
    """(N, C, *spatial) as (groups, N, *spatial, channels of a group)."""
    return view.split_axis(1, groups).permute((1, 0, *range(3, view.ndim + 1), 2))


def _phase_by_pixel(pixels: list[range], groups: int, view: View) -> View:
    return _by_pixel(view.take(pixels), groups)


def _by_filter(weight: View, groups: int) -> View:
    """(O, I, *kernel) as (groups, *kernel, I, filters of a group)."""
    return weight.split_axis(0, groups).permute((0, *range(3, weight.ndim + 1), 2, 1))
