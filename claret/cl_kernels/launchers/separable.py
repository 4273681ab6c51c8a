"""A convolution and the depthwise one after it, as one kernel for CPUs. The widest tensors of a MobileNet lie there."""

from dataclasses import dataclass

from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import COLUMN
from claret.cl_kernels.codegen.launch import Recorder, Target
from claret.cl_kernels.codegen.statements import Statements, epilogue
from claret.cl_kernels.codegen.types import STORED_AS
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.launchers import contraction, convolution, windows
from claret.geometry import Shape, Window, ceil_div

_STRIP_PIXELS = 2048  # with 16 or 32 channels each, well within a second-level cache
_RUN = 7  # neighbouring results that share each weight
_LONGEST_DEPTH = 512  # the depth is not cut into blocks
_MOST_REPEATED = 0.25  # of a strip's lines, which its neighbour computes too


@dataclass(frozen=True)
class Layer:
    x: View
    weight: View
    window: Window
    groups: int
    whole: bool = False


def can_join(target: Target, first_body: Body, first: Layer, second: Layer) -> bool:
    if target.family != "cpu" or second.x.ndim != 4 or not second.x.size or not first.weight.size:
        return False
    channels, window = second.x.shape[1], second.window
    return (
        (first.groups, second.groups, second.weight.shape[0]) == (1, channels, channels)
        and not (first.whole or second.whole)
        and first.weight.storage.steady
        and first.weight.size // channels <= _LONGEST_DEPTH
        and channels % target.vector_width == 0
        and all(_is_by_channel(view) for view in first_body.views()[1:])
        and windows.is_small(window)
        and _lines_that_fit(second) >= min(_positions(second)[0], max(1, _repeated(window) / _MOST_REPEATED))
    )


def launch(recorder: Recorder, first_body: Body, first: Layer, second_body: Body, second: Layer) -> None:
    """`first_body` has one sink, whose value is the second layer's input. It is not stored."""
    target, (images, channels) = recorder.target, second.x.shape[:2]
    vectors, positions = _vectors(target, channels), _positions(second)
    panel = vectors * target.vector_width
    work = convolution.as_contraction(recorder, first.x, first.weight, first.window, 1)
    panels = contraction.packed_panels(recorder, work, panel)

    kernel = windows.start_kernel(recorder, "cpu/separable.cl", second.window, second.x.shape, positions)
    kernel.define(TILE_ROWS=8 if target.vector_width == 16 else 6, TILE_VECTORS=vectors)
    kernel.define(STRIP_PIXELS=_STRIP_PIXELS, RUN=_RUN, B=kernel.pointer(panels.storage))
    kernel.define(A=kernel.pointer(work.a.storage), A_TYPE=STORED_AS[work.a.storage.stored_dtype])
    contraction.define_offset(kernel, "A_ROW", work.a, work.row_axes)
    contraction.define_offset(kernel, "A_DEPTH", work.a, work.a_depth_axes)
    middle = Statements(kernel, {1: COLUMN}, dict.fromkeys(first_body.anchors(), "anchor"))
    middle.add(f"slot = {middle.value(first_body.sinks[0].value)};")
    kernel.define_macro("MIDDLE(slot)", middle.finishing(()))
    kernel.define(FINISH=epilogue(kernel, second_body, windows.PLANE))
    kernel.define(FACTOR=windows.factor(kernel, second.weight))

    others = images * channels // panel
    strips = max(ceil_div(positions[0], _lines_that_fit(second)), ceil_div(target.compute_units, others))
    y_block = ceil_div(positions[0], strips)
    kernel.sizes(depth=work.depth, a_start=work.a.offset, pitch=_pitch(second), y_block=y_block)
    kernel.sizes(line_reciprocal=ceil_div(2**24, second.x.shape[3]))  # exact for the pixels of a strip
    kernel.launch(others * ceil_div(positions[0], y_block))


def _is_by_channel(view: View) -> bool:
    return all(axis == 1 or extent == 1 or not view.strides[axis] for axis, extent in enumerate(view.shape))


def _vectors(target: Target, channels: int) -> int:
    return 1 if channels % (2 * target.vector_width) else 2


def _positions(layer: Layer) -> Shape:
    return layer.window.positions(layer.x.shape[2:])


def _pitch(layer: Layer) -> int:
    return layer.x.shape[3] + sum(layer.window.pads[1])


def _repeated(window: Window) -> int:
    return max(0, window.spans[0] - window.strides[0])


def _lines_that_fit(layer: Layer) -> int:
    """Of the result."""
    return (_STRIP_PIXELS // _pitch(layer) - layer.window.spans[0]) // layer.window.strides[0] + 1
