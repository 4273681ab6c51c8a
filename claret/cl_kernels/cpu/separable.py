"""A convolution and the depthwise one after it, as one kernel. The widest tensors of a MobileNet lie there."""

from dataclasses import dataclass

from claret.cl_kernels.backend import DotProduct, FusedOp, Recorder
from claret.cl_kernels.codegen.builder import COLUMN
from claret.cl_kernels.codegen.statements import Statements, epilogue
from claret.cl_kernels.codegen.types import STORED_AS
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import convolution, maps, windows
from claret.cl_kernels.common.gemm import define_offset
from claret.cl_kernels.cpu import depthwise
from claret.cl_kernels.cpu.gemm import packed_panels
from claret.geometry import OperandType, Shape, Window, ceil_div
from claret.symbolic import largest, smallest

_STRIP_PIXELS = 2048  # with 16 or 32 channels each, well within a second-level cache
_RUN = 7  # neighbouring results that share each weight
_LONGEST_K = 512  # K is not cut into blocks
_LEAST_REUSE = 4  # a strip's lines, for each one that its neighbour computes too


@dataclass(frozen=True)
class Layer:
    x: View
    weight: View
    window: Window
    groups: int
    integer: bool = False
    integer_dot: DotProduct | None = None
    operands: OperandType = "float32"  # its layers are too thin to gain by rounding


def can_fuse(width: int, producer: FusedOp, consumer: FusedOp) -> bool:
    first, second = _layer(producer), _layer(consumer)
    if second.x.ndim != 4 or not second.x.size or not first.weight.size:
        return False
    channels = second.x.shape[1]
    window = second.window
    return (
        (first.groups, second.groups, second.weight.shape[0]) == (1, channels, channels)
        and not (first.integer or second.integer)
        and first.weight.invariant
        and first.weight.size // channels <= _LONGEST_K
        and channels % width == 0
        and all(view.varies_only_along(1) for view in producer.body.views()[1:])
        and depthwise.is_small(window)
        and _lines_that_fit(second) >= smallest(_positions(second)[0], max(1, _overlap(window) * _LEAST_REUSE))
    )


def launch(recorder: Recorder, producer: FusedOp, consumer: FusedOp) -> None:
    """The producer's body has one sink, whose value is the consumer's input. It is not stored."""
    first, second = _layer(producer), _layer(consumer)
    width = recorder.backend.vector_width
    images, channels = second.x.shape[:2]
    vectors = 1 if channels % (2 * width) else 2
    positions = _positions(second)
    panel = vectors * width
    work = convolution.as_gemm(recorder, maps.in_float32(recorder, first.x), first.weight, first.window, 1)
    panels = packed_panels(recorder, work, panel)

    kernel = windows.start_kernel(recorder, "cpu/separable.cl", second.window, second.x.shape, positions)
    kernel.define(TILE_ROWS=8 if width == 16 else 6, TILE_VECTORS=vectors)
    kernel.define(AT_ONCE=next(steps for steps in (4, 3, 1) if work.k % steps == 0))
    kernel.define(STRIP_PIXELS=_STRIP_PIXELS, RUN=_RUN, B=kernel.pointer(panels.storage))
    kernel.define(A=kernel.pointer(work.a.storage), A_TYPE=STORED_AS[work.a.storage.stored_dtype])
    define_offset(kernel, "A_ROW", work.a, work.row_axes)
    define_offset(kernel, "A_K", work.a, work.a_k_axes)
    middle = Statements(kernel, {1: COLUMN}, dict.fromkeys(producer.body.roots(), "root"))
    middle.add(f"slot = {middle.value(producer.body.sinks[0].value)};")
    kernel.define_macro("MIDDLE(slot)", middle.finish(()))
    kernel.define(FINISH=epilogue(kernel, consumer.body, windows.PLANE))
    kernel.define(FETCH_FOR_FINISH=kernel.prefetch(consumer.body.views(), windows.PLANE))
    kernel.define(FACTOR=windows.factor(kernel, second.weight))

    others = images * channels // panel
    strips = largest(ceil_div(positions[0], _lines_that_fit(second)), ceil_div(recorder.target.compute_units, others))
    y_block = ceil_div(positions[0], strips)
    kernel.sizes(k_count=work.k, a_start=work.a.offset, pitch=_pitch(second), y_block=y_block)
    lines = (y_block - 1) * second.window.strides[0] + second.window.spans[0]
    places = View(work.a.storage, (lines, second.x.shape[3]), (_pitch(second) * vectors, vectors)).offsets([0, 1])
    kernel.define_macro("PLACE(pixel)", kernel.lookup(places, "pixel"))
    kernel.launch(others * ceil_div(positions[0], y_block))


def _layer(conv: FusedOp) -> Layer:
    x, weight = conv.operands
    return Layer(x, weight, **conv.attrs)


def _positions(layer: Layer) -> Shape:
    return layer.window.positions(layer.x.shape[2:])


def _pitch(layer: Layer) -> int:
    return layer.x.shape[3] + sum(layer.window.pads[1])


def _overlap(window: Window) -> int:
    return max(0, window.spans[0] - window.strides[0])


def _lines_that_fit(layer: Layer) -> int:
    """The lines of the result whose input fits in one strip."""
    return (_STRIP_PIXELS // _pitch(layer) - layer.window.spans[0]) // layer.window.strides[0] + 1
