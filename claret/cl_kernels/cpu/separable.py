"""A convolution and the depthwise one after it, as one kernel. The widest tensors of a MobileNet lie there."""

import functools
from dataclasses import dataclass

from claret.cl_kernels.backend import DotProduct, FusedOp, Recorder
from claret.cl_kernels.codegen.builder import COLUMN
from claret.cl_kernels.codegen.statements import Statements, epilogue
from claret.cl_kernels.codegen.types import STORED_AS
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import convolution, maps, windows
from claret.cl_kernels.common.gemm import define_offset
from claret.cl_kernels.cpu import depthwise
from claret.cl_kernels.cpu.gemm import epilogue_width, packed_panels
from claret.geometry import OperandType, Shape, Window, ceil_div
from claret.symbolic import derive

_STRIP_PIXELS = 2048  # with 16 or 32 channels each, well within a second-level cache
_RUN = 7  # neighbouring results that share each weight
_LONGEST_K = 512  # K is not cut into blocks
_NARROWEST_BLOCK = 42  # results
_LINE_COST = 4  # in pixels; memory delivers short lines more slowly


@dataclass(frozen=True)
class Layer:
    x: View
    weight: View
    window: Window
    groups: int
    integer: bool = False
    integer_dot: DotProduct | None = None
    operands: OperandType = "float32"  # its layers are too thin to gain by rounding


def can_fuse(producer: FusedOp, consumer: FusedOp) -> bool:
    first, second = _layer(producer), _layer(consumer)
    if second.x.ndim != 4 or not (first.x.size and second.x.size and first.weight.size):
        return False
    channels = second.x.shape[1]
    return (
        (first.groups, second.groups, second.weight.shape[0]) == (1, channels, channels)
        and (first.integer_dot is not None or not first.integer)
        and not second.integer
        and first.weight.invariant
        and first.weight.size // channels <= _LONGEST_K
        and all(view.varies_only_along(1) for view in producer.body.views()[1:])
        and depthwise.is_small(second.window)
    )


def launch(recorder: Recorder, producer: FusedOp, consumer: FusedOp) -> None:
    """The producer's body has one sink, whose value is the consumer's input. It is not stored."""
    first, second = _layer(producer), _layer(consumer)
    width = recorder.backend.vector_width
    images, channels = second.x.shape[:2]
    vectors = 1 if ceil_div(channels, width) in (1, 3) else 2
    positions = second.window.positions(second.x.shape[2:])
    panel = vectors * width
    x = first.x if first.integer_dot else maps.in_float32(recorder, first.x)
    work = convolution.as_gemm(recorder, x, first.weight, first.window, 1, first.integer_dot)
    panels = packed_panels(recorder, work, panel)

    kernel = windows.start_kernel(recorder, "cpu/separable.cl", second.window, second.x.shape, positions)
    rows = 5 if work.dot else 6  # an instruction in several steps needs spare registers
    kernel.define(TILE_ROWS=8 if width == 16 or vectors == 1 else rows, TILE_VECTORS=vectors)
    if work.dot:
        kernel.define_macro("DOT(sum, a, b)", work.dot)
    kernel.define(AT_ONCE=next(steps for steps in (4, 3, 1) if work.k % steps == 0))
    kernel.define(STRIP_PIXELS=_STRIP_PIXELS, RUN=_RUN, B=kernel.pointer(panels.storage))
    kernel.define(A=kernel.pointer(work.a.storage), A_TYPE=STORED_AS[work.a.storage.stored_dtype])
    define_offset(kernel, "A_K", work.a, work.a_k_axes)
    with kernel.at_width(epilogue_width(width, panel, producer.body, work)):
        root = "AS_INT(root)" if work.dot else "root"
        middle = Statements(kernel, {1: COLUMN}, dict.fromkeys(producer.body.roots(), root))
        middle.add(f"slot = {middle.value(producer.body.sinks[0].value)};")
        kernel.define_macro("MIDDLE(slot)", middle.finish(()))
        kernel.define(TILE_W=width, MIDDLE_W=kernel.width)
    kernel.define(FINISH=epilogue(kernel, consumer.body, windows.PLANE))
    kernel.define(FETCH_FOR_FINISH=kernel.prefetch(consumer.body.views(), windows.PLANE))
    kernel.define(FACTOR=windows.factor(kernel, second.weight))

    others = images * ceil_div(channels, panel)
    problem = *positions, second.window.spans, second.window.strides, others, recorder.target.compute_units
    y_block, x_block = (derive(_block_along, axis, *problem) for axis in range(2))
    a_image, a_line, a_pixel = work.a.strides[1:4]
    kernel.sizes(k_count=work.k, y_block=y_block, x_block=x_block)
    kernel.sizes(a_start=work.a.offset, a_image=a_image, a_line=a_line, a_pixel=a_pixel)
    kernel.launch(others * ceil_div(positions[0], y_block) * ceil_div(positions[1], x_block))


def _layer(conv: FusedOp) -> Layer:
    x, weight = conv.operands
    return Layer(x, weight, **conv.attrs)


def _block_along(axis: int, *problem: int | Shape) -> int:
    return _block(*problem)[axis]


@functools.lru_cache(4096)
def _block(height: int, width: int, spans: Shape, strides: Shape, others: int, cores: int) -> tuple[int, int]:
    """The results of a work-item that let the busiest core compute the fewest pixels."""
    times = {}
    longest = (_STRIP_PIXELS // spans[0] - spans[1]) // strides[1] + 1
    fewest = ceil_div(width, longest // _RUN * _RUN)
    for columns in range(fewest, fewest + 1 + width // _NARROWEST_BLOCK):
        x_block = width if columns == 1 else ceil_div(width, columns * _RUN) * _RUN
        pitch = (x_block - 1) * strides[1] + spans[1]
        fitting = (_STRIP_PIXELS // pitch - spans[0]) // strides[0] + 1
        items = others * ceil_div(width, x_block)
        y_block = ceil_div(height, max(ceil_div(height, fitting), ceil_div(cores, items)))
        lines = (y_block - 1) * strides[0] + spans[0]
        times[y_block, x_block] = ceil_div(items * ceil_div(height, y_block), cores) * lines * (pitch + _LINE_COST)
    return min(times, key=times.__getitem__)
