"""Convolution and pooling over (N, C, *spatial) tensors. How they lie in memory is the layout pass's choice."""

from claret.cpu_kernels import convolution, windows
from claret.geometry import Shape, Window
from claret.runtime.ir.matmuls import exact_for_integers
from claret.runtime.ir.node import Kind, Node, Primitive, ShapeError
from claret.runtime.ir.views import full


def conv(x: Node, weight: Node, window: Window, groups: int) -> Node:
    """`weight` has the shape (filters, channels of a group, *kernel)."""
    positions = _positions(x.shape, window)
    _check_weight(x.shape, x, weight, window, groups)
    shape = (x.shape[0], weight.shape[0], *positions)
    return Node(CONV, (x, weight), shape, x.dtype, {"window": window, "groups": groups})


def conv_input_gradient(gradient: Node, weight: Node, window: Window, groups: int, shape: Shape) -> Node:
    """The transposed convolution: from the shape of `conv`'s result back to `shape`."""
    _check_weight(shape, gradient, weight, window, groups)
    if gradient.shape != (shape[0], weight.shape[0], *_positions(shape, window)):
        raise ShapeError(f"the weight {list(weight.shape)} cannot turn {list(gradient.shape)} into {list(shape)}")
    attrs = {"window": window, "groups": groups, "shape": shape}
    return Node(CONV_INPUT_GRADIENT, (gradient, weight), shape, gradient.dtype, attrs)


def conv_weight_gradient(x: Node, gradient: Node, window: Window, groups: int) -> Node:
    shape = (gradient.shape[1], x.shape[1] // groups, *window.kernel)
    return Node(CONV_WEIGHT_GRADIENT, (x, gradient), shape, x.dtype, {"window": window, "groups": groups})


def sum_pool(x: Node, window: Window) -> Node:
    return conv(x, full((x.shape[1], 1, *window.kernel), 1, x.dtype), window, x.shape[1])


def max_pool(x: Node, window: Window) -> Node:
    return Node(MAX_POOL, (x,), (*x.shape[:2], *_positions(x.shape, window)), x.dtype, {"window": window})


def max_pool_gradient(x: Node, gradient: Node, window: Window) -> Node:
    return Node(MAX_POOL_GRADIENT, (x, gradient), x.shape, x.dtype, {"window": window})


def _positions(shape: Shape, window: Window) -> Shape:
    if len(shape) != len(window.kernel) + 2:
        raise ShapeError(f"a {len(window.kernel)}-D window needs rank {len(window.kernel) + 2}, but got {list(shape)}")
    positions = window.positions(shape[2:])
    if any(count < 1 for count in positions):
        raise ShapeError(f"a window that spans {list(window.spans)} does not fit in {list(shape)}")
    return positions


def _check_weight(shape: Shape, operand: Node, weight: Node, window: Window, groups: int) -> None:
    if weight.shape[2:] != window.kernel or weight.shape[1] * groups != shape[1] or weight.shape[0] % groups:
        raise ShapeError(f"the weight {list(weight.shape)} in {groups} group(s) does not fit {list(shape)}")
    if weight.dtype != operand.dtype:
        raise ShapeError(f"the weight is {weight.dtype}, but the input is {operand.dtype}")


def _conv_derivative(
    g: Node, _: Node, x: Node, weight: Node, window: Window, groups: int, integer: bool = False
) -> list[Node]:
    by_weight = conv_weight_gradient(x, g, window, groups)
    return [conv_input_gradient(g, weight, window, groups, x.shape), by_weight]


def _input_gradient_derivative(
    g: Node, _: Node, gradient: Node, weight: Node, window: Window, groups: int, shape: Shape
) -> list[Node]:
    return [conv(g, weight, window, groups), conv_weight_gradient(g, gradient, window, groups)]


CONV = Primitive("conv", Kind.FUSION_ROOT, exact_for_integers(convolution.conv), _conv_derivative)
CONV_INPUT_GRADIENT = Primitive(
    "conv_input_gradient", Kind.FUSION_ROOT, convolution.conv_input_gradient, _input_gradient_derivative
)
CONV_WEIGHT_GRADIENT = Primitive("conv_weight_gradient", Kind.FUSION_ROOT, convolution.conv_weight_gradient)
MAX_POOL = Primitive(
    "max_pool", Kind.FUSION_ROOT, windows.max_pool, lambda g, y, x, window: [max_pool_gradient(x, g, window)]
)
MAX_POOL_GRADIENT = Primitive("max_pool_gradient", Kind.FUSION_ROOT, windows.max_pool_gradient)
