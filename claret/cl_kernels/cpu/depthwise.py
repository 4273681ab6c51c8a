"""Depthwise convolution over a small window, four results at once."""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.statements import epilogue
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import windows
from claret.geometry import Window

_WIDEST_UNROLLED_SPAN = 7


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
    kernel.launch(x.shape[0] * positions[0])
