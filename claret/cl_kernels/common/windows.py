"""Windows that treat each channel on its own: depthwise convolution, max pooling, their gradients, and padding."""

import math

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Body, storing_root
from claret.cl_kernels.codegen.builder import COLUMN, KernelBuilder
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps
from claret.cl_kernels.common.reductions import finish
from claret.geometry import FLOAT16, FLOAT32, Padding, Shape, Window, ceil_div, channels_last, filters_last
from claret.symbolic import largest, smallest

MAX_SPATIAL_RANK = 3
PLANE = {0: "image", 2: "y", 3: "x", 1: COLUMN}  # the templates' names for the axes of a result
SOURCE_PLANE = PLANE | {2: "sy", 3: "sx"}
_MOST_UNROLLED_TAPS = 49
_LARGEST_INTEGER_IN_HALF = 2048
_LONGEST_PART = 2048  # pixels in one partial sum of a weight gradient


def depthwise(recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None:
    _weighted_sum(recorder, body, x, weight, window, window.positions(x.shape[2:]), transposed=False)


def depthwise_input_gradient(
    recorder: Recorder, body: Body, gradient: View, weight: View, window: Window, shape: Shape
) -> None:
    _weighted_sum(recorder, body, gradient, weight, window, shape[2:], transposed=True)


def depthwise_weight_gradient(recorder: Recorder, body: Body, x: View, gradient: View, window: Window) -> None:
    backend = recorder.backend
    target = recorder.target
    channels = x.shape[1]
    lines = x.shape[0] * math.prod(gradient.shape[2:-1])
    width = gradient.shape[-1]
    lanes = backend.width_holding(math.prod(window.kernel[-2:]))
    others = ceil_div(channels, lanes) * _in_3d(window.kernel, 1)[0]
    wanted = ceil_div(4 * target.compute_units * backend.group_size, others)
    most_parts = target.most_floats // (channels * math.prod(window.kernel))
    line_block = largest(1, smallest(_LONGEST_PART // width, ceil_div(lines, wanted)), ceil_div(lines, most_parts))
    order = (0, *(axis + 1 for axis in filters_last(x.ndim)))
    partials = View.fresh((ceil_div(lines, line_block) or 1, channels, 1, *window.kernel), x.dtype, order)

    kernel = start_kernel(recorder, "common/depthwise_weights.cl", window, x.shape, gradient.shape[2:], lanes)
    kernel.sizes(image_count=x.shape[0], line_block=line_block)
    kernel.define(FETCH_PIXEL=kernel.prefetch([x], _indices(x.ndim, "s")))
    kernel.define(FETCH_GRADIENT=kernel.prefetch([gradient], _indices(x.ndim, "")))
    kernel.define(PIXEL=pixel(kernel, x, "s"), GRADIENT=pixel(kernel, gradient, ""))
    address = kernel.address(partials, {0: "part", 1: COLUMN} | _spatial(partials.ndim, x.ndim - 2, "k"))
    kernel.define_macro("STORE(value)", kernel.store(partials, address, "value"))
    kernel.launch_items(partials.shape[0] * others)
    finish(recorder, body, dict.fromkeys(body.roots(), partials))


def max_pool(recorder: Recorder, body: Body, x: View, window: Window) -> None:
    positions = window.positions(x.shape[2:])
    kernel = start_kernel(recorder, "common/window.cl", window, x.shape, positions)
    tap = f"const FLOATS pixel = {pixel(kernel, x, 's')}; root = LARGER(pixel, root);"
    _slide(recorder, kernel, body, (*x.shape[:2], *positions), "FLOATS root = -INFINITY;", tap)


def max_pool_gradient(recorder: Recorder, body: Body, x: View, gradient: View, window: Window) -> None:
    """First note which tap wins each window; then each pixel collects from the windows that it won."""
    narrow = FLOAT16 if x.storage.stored_as and math.prod(window.kernel) <= _LARGEST_INTEGER_IN_HALF else None
    winners = View.fresh(gradient.shape, FLOAT32, channels_last(x.ndim), stored_as=narrow)
    kernel = start_kernel(recorder, "common/window.cl", window, x.shape, gradient.shape[2:])
    tap = (
        f"const FLOATS pixel = {pixel(kernel, x, 's')}; "
        "root = pixel > best ? (FLOATS)tap : root; best = LARGER(pixel, best);"
    )
    _slide(recorder, kernel, storing_root(winners), winners.shape, "FLOATS root = 0, best = -INFINITY;", tap)

    kernel = start_kernel(recorder, "common/window.cl", window, gradient.shape, x.shape[2:])
    tap = f"root += {pixel(kernel, winners, 's')} == tap ? {pixel(kernel, gradient, 's')} : (FLOATS)0;"
    _slide(recorder, kernel, body, x.shape, "FLOATS root = 0;", tap, transposed=True)


def col2im(recorder: Recorder, body: Body, columns: View, window: Window, shape: Shape) -> None:
    """Each pixel adds up its part of every window that covers it. `columns` has the axes (N, C, *windows, *taps)."""
    rank = len(shape)
    kernel = start_kernel(recorder, "common/window.cl", window, columns.shape[:rank], shape[2:])
    address = kernel.address(columns, _indices(rank, "s") | _spatial(columns.ndim, rank - 2, "k"))
    _slide(recorder, kernel, body, shape, "FLOATS root = 0;", f"root += {kernel.load(columns, address)};", True)


def pad_image(recorder: Recorder, x: View, pads: Padding, as_stored: bool = False) -> View:
    """`x` with zeros around its spatial axes. A convolution and its weight gradient share the copy."""
    if not any(map(any, pads)):
        return x
    stored_as = x.storage.stored_as if as_stored else None
    key = ("padded", x, pads, stored_as)
    if key not in recorder.copies:
        ones = (1,) * len(pads)
        window = Window(ones, ones, ones, pads)
        shape = (*x.shape[:2], *window.positions(x.shape[2:]))
        order = channels_last(x.ndim) if x.innermost == 1 else x.order
        result = View.fresh(shape, x.dtype, order, stored_as=stored_as)
        if x.innermost == 1:
            kernel = start_kernel(recorder, "common/window.cl", window, x.shape, shape[2:])
            tap = f"root = {pixel(kernel, x, 's')};"
            _slide(recorder, kernel, storing_root(result), shape, "FLOATS root = 0;", tap)
        else:
            maps.pad(recorder, result, x, pads=((0, 0), (0, 0), *pads))
        recorder.copies[key] = result
    return recorder.copies[key]


def _weighted_sum(
    recorder: Recorder, body: Body, source: View, weight: View, window: Window, positions: Shape, transposed: bool
) -> None:
    kernel = start_kernel(recorder, "common/window.cl", window, source.shape, positions)
    tap = f"root += {pixel(kernel, source, 's')} * {factor(kernel, weight)};"
    _slide(recorder, kernel, body, (*source.shape[:2], *positions), "FLOATS root = 0;", tap, transposed)


def start_kernel(
    recorder: Recorder, template: str, window: Window, source: Shape, positions: Shape, width: int | None = None
) -> KernelBuilder:
    """The geometry of a window, as three spatial axes whatever its rank."""
    kernel = recorder.kernel(template, width)
    kernel.has_fixed_alignment = source[1] % kernel.width == 0
    befores = tuple(before for before, _ in window.pads)
    for at, axis in enumerate("ZYX"):
        fixed = {"TAPS": window.kernel, "STRIDE": window.strides, "DILATION": window.dilations}
        kernel.define(**{f"{name}_{axis}": _in_3d(values, 1)[at] for name, values in fixed.items()})
        kernel.sizes(**{f"pad_{axis}": _in_3d(befores, 0)[at], f"source_{axis}": _in_3d(source[2:], 1)[at]})
        kernel.sizes(**{f"{axis.lower()}_count": _in_3d(positions, 1)[at]})
    kernel.sizes(col_count=source[1])
    kernel.define(WHOLE_VECTORS=source[1] % kernel.width == 0)
    kernel.define(UNROLL_TAPS="UNROLL" if math.prod(window.kernel[-2:]) <= _MOST_UNROLLED_TAPS else "NO_UNROLL")
    return kernel


def _slide(
    recorder: Recorder, kernel: KernelBuilder, body: Body, shape: Shape, start: str, tap: str, transposed: bool = False
) -> None:
    if 0 in shape:
        return
    kernel.define(START=start, TAP=tap, TRANSPOSED=transposed, FINISH=epilogue(kernel, body, _indices(len(shape), "")))
    x_block, col_block = recorder.backend.blocks(shape[1])
    kernel.sizes(x_block=x_block, col_block=col_block)
    lines = shape[0] * math.prod(shape[2:-1])
    kernel.launch_items(lines * ceil_div(shape[-1], x_block) * ceil_div(shape[1], col_block))


def factor(kernel: KernelBuilder, weight: View) -> str:
    return f"({kernel.load(weight, kernel.address(weight, {0: COLUMN} | _spatial(weight.ndim, weight.ndim - 2, 'k')))})"


def pixel(kernel: KernelBuilder, view: View, prefix: str) -> str:
    return f"({kernel.load(view, kernel.address(view, _indices(view.ndim, prefix)))})"


def _indices(rank: int, prefix: str) -> dict[int, str]:
    return {0: "image", **_spatial(rank, rank - 2, prefix), 1: COLUMN}


def _spatial(rank: int, count: int, prefix: str) -> dict[int, str]:
    """The template's names for the last `count` axes."""
    return {rank - count + at: prefix + name for at, name in enumerate("zyx"[MAX_SPATIAL_RANK - count :])}


def _in_3d(values: Shape, neutral: int) -> Shape:
    return (neutral,) * (MAX_SPATIAL_RANK - len(values)) + values
