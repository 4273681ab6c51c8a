"""Depthwise convolution over a small window, four results at once."""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import moments, windows
from claret.geometry import Window, ceil_div, channels_last
from claret.symbolic import largest, smallest

_WIDEST_UNROLLED_SPAN = 7
_SUMMED_FLOATS = 16384  # in one block of the result, which is read again from the cache


def is_small(window: Window) -> bool:
    return len(window.kernel) == 2 and max(*window.spans, *window.strides) <= _WIDEST_UNROLLED_SPAN


def launch(recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None:
    if not is_small(window) or x.innermost != 1:
        windows.depthwise(recorder, body, x, weight, window)
        return
    positions = window.positions(x.shape[2:])
    kernel = windows.start_kernel(recorder, "cpu/depthwise.cl", window, x.shape, positions)
    if weight.invariant:  # worth a kernel for each number of channels, since it frees the address registers
        kernel.fixed_strides = frozenset({"sx", "kx", "ky"})
    kernel.define(PIXEL=windows.pixel(kernel, x, "s"), FACTOR=windows.factor(kernel, weight))
    kernel.define(FINISH=epilogue(kernel, body, windows.PLANE))
    kernel.define(FETCH_PIXEL=kernel.prefetch([x], windows.SOURCE_PLANE))
    kernel.define(FETCH_FOR_FINISH=kernel.prefetch(body.views(), windows.PLANE))
    lines = x.shape[0] * positions[0]
    line_block = 1
    if summed := moments.result_to_sum(body.rearrange(lambda view: view.permute(channels_last(4)))):
        fitting = _SUMMED_FLOATS // (positions[1] * x.shape[1])
        line_block = largest(1, smallest(fitting, lines // (4 * recorder.target.compute_units)))
        moments.define(recorder, kernel, summed, ceil_div(lines, line_block))
    kernel.sizes(line_count=lines, line_block=line_block)
    kernel.launch(ceil_div(lines, line_block))
