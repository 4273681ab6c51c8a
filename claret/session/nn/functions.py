"""Functions of symbolic tensors. They have no weights."""

import math
from collections.abc import Sequence

import numpy as np

from claret.errors import InputError
from claret.geometry import BOOL, INT64
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.session.nn.graph import (
    Operand,
    Tensor,
    Writer,
    as_float,
    as_tensor,
    broadcasting,
    common_dtype,
    common_shape,
    elementwise,
    in_update,
)

_REDUCTIONS = {"ReduceSum": ir.reduce_sum, "ReduceMean": ir.reduce_mean, "ReduceMax": ir.reduce_max}


def relu(x: Operand) -> Tensor:
    """The larger of `x` and 0."""
    return elementwise("Relu", x)


def sigmoid(x: Operand) -> Tensor:
    """1 / (1 + exp(-x))."""
    return elementwise("Sigmoid", x)


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return elementwise("Tanh", x)


def exp(x: Operand) -> Tensor:
    """e to the power of `x`."""
    return elementwise("Exp", x)


def log(x: Operand) -> Tensor:
    """The natural logarithm."""
    return elementwise("Log", x)


def sqrt(x: Operand) -> Tensor:
    """The square root."""
    return elementwise("Sqrt", x)


def sign(x: Operand) -> Tensor:
    """-1, 0 or 1."""
    return elementwise("Sign", x)


def softplus(x: Operand) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return elementwise("Softplus", x)


def maximum(*operands: Operand) -> Tensor:
    """The largest of the operands, element by element."""
    return elementwise("Max", *operands)


def minimum(*operands: Operand) -> Tensor:
    """The smallest of the operands, element by element."""
    return elementwise("Min", *operands)


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return elementwise("LeakyRelu", x, alpha=float(slope))


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


def gelu(x: Tensor) -> Tensor:
    """`x` times the normal distribution's probability of lying below `x`."""
    return x * (elementwise("Erf", x / math.sqrt(2)) + 1) * 0.5


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The exponentials, scaled so that they sum to 1 along `axis`."""
    return _along("Softmax", x, axis)


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return _along("LogSoftmax", x, axis)


def where(condition: Operand, yes: Operand, no: Operand) -> Tensor:
    """`yes` where the condition holds, and `no` elsewhere.

    Example:
        >>> positive = nn.where(rows > 0, rows, 0)
    """
    if isinstance(condition, Node):
        return in_update("Where", condition, yes, no)
    if isinstance(condition, bool) and (isinstance(yes, Node) or isinstance(no, Node)):
        raise InputError("in an optimizer's update, `==` and `!=` do not compare elements; use `abs(a - b) > 0`")
    dtype = common_dtype(yes, no)
    sources = as_tensor(condition, BOOL), as_tensor(yes, dtype), as_tensor(no, dtype)
    return broadcasting(lambda w, *names: w.node("Where", *names), dtype, *sources)


def one_hot(indices: Tensor, classes: int) -> Tensor:
    """A 1 at each index and zeros beside it, along a new last axis of `classes` elements. It is float32."""
    return (unsqueeze(indices, -1) == np.arange(classes)).astype(np.float32)


def sum(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The sum over one axis, several, or by default all. With `keepdims` they stay, with an extent of 1.

    Example:
        >>> nn.sum(image, (2, 3)).shape
        ('batch', 3)
    """
    return _reduced("ReduceSum", 13, x, axis, keepdims)


def mean(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The mean. It takes the arguments of `sum`."""
    return _reduced("ReduceMean", 18, x, axis, keepdims)


def max(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The largest value. It takes the arguments of `sum`."""
    return _reduced("ReduceMax", 18, x, axis, keepdims)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in another shape, in which 0 keeps an axis as it is and -1 stands for the rest.

    Raises:
        InputError: The sizes differ.

    Example:
        >>> nn.reshape(image, (0, 3, -1)).shape
        ('batch', 3, 64)
    """
    dims = [x.shape[at] if extent == 0 else extent for at, extent in enumerate(shape)]
    dynamic = [
        extent for at, extent in enumerate(x.shape) if not isinstance(extent, int) and list(shape[at : at + 1]) != [0]
    ]
    known = math.prod(extent for extent in dims if isinstance(extent, int) and extent != -1)
    if not dynamic and (x.size % known if -1 in dims else x.size != known):
        raise InputError(f"cannot reshape {list(x.shape)} to {list(shape)}")
    rest = x.size // known if not dynamic else dynamic[0] if len(dynamic) == 1 and x.size == known else None
    return x.then(
        lambda w, name: w.node("Reshape", name, w.constant(shape)), tuple(rest if n == -1 else n for n in dims)
    )


def flatten(x: Tensor) -> Tensor:
    """Every axis after the batch, as one."""
    return reshape(x, [0, -1])


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    """With a new axis of extent 1 at `axis`."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim + 1), None)]


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With its axes in the order of `axes`.

    Example:
        >>> nn.transpose(image, (0, 2, 3, 1)).shape
        ('batch', 8, 8, 3)
    """
    if sorted(order := [axis_of(axis, x.ndim) for axis in axes]) != list(range(x.ndim)):
        raise InputError(f"{list(axes)} is not a permutation of the axes of {list(x.shape)}")
    return x.then(lambda w, name: w.node("Transpose", name, perm=order), tuple(x.shape[at] for at in order))


def select(x: Tensor, axis: int, index: int) -> Tensor:
    """One position along an axis, such as a sentence's first token."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


def concat(parts: Sequence[Tensor], axis: int = 1) -> Tensor:
    """The parts, joined along `axis`.

    Example:
        >>> nn.concat([rows, rows]).shape
        ('batch', 8)
    """
    at, dtype = axis_of(axis, parts[0].ndim), common_dtype(*parts)
    others = common_shape(*((*x.shape[:at], *x.shape[at + 1 :]) for x in parts))
    extents = [extent for x in parts if isinstance(extent := x.shape[at], int)]
    shape = (*others[:at], int(np.sum(extents)) if len(extents) == len(parts) else None, *others[at:])
    return Tensor(
        shape, dtype, tuple(x.astype(dtype) for x in parts), lambda w, *names: w.node("Concat", *names, axis=at)
    )


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def _along(op_type: str, x: Tensor, axis: int) -> Tensor:
    """Over the last axis, which every opset reads alike."""
    order, at = list(range(x.ndim)), axis_of(axis, x.ndim)
    order[at], order[-1] = order[-1], order[at]
    if at == x.ndim - 1:
        return elementwise(op_type, x, axis=at)
    return transpose(elementwise(op_type, transpose(x, order), axis=x.ndim - 1), order)


def _reduced(op_type: str, since: int, x: Tensor, axis: int | Sequence[int] | None, keepdims: bool) -> Tensor:
    if isinstance(axis, Tensor | float):
        raise InputError("the second argument is an axis; nn.maximum gives the larger of two values")
    axes = [axis_of(int(at), x.ndim) for at in (range(x.ndim) if axis is None else np.ravel(axis))]
    shape = tuple(1 if at in axes else extent for at, extent in enumerate(x.shape) if keepdims or at not in axes)
    if isinstance(x, Node):  # in an optimizer's update
        return ir.reshape(_REDUCTIONS[op_type](x, axes), shape)

    def emit(writer: Writer, name: str) -> str:
        return writer.with_axes(op_type, name, axes, since, keepdims=int(keepdims))

    if op_type == "ReduceMean":
        x = as_float(x)
    elif x.dtype == BOOL or (op_type == "ReduceSum" and x.dtype.kind in "iu"):  # a count must not overflow
        x = x.astype(INT64)
    return x.then(emit, shape) if axes else x
