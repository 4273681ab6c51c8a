"""Functions of tensors. They have no weights."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from claret.errors import InputError
from claret.geometry import BOOL, INT64
from claret.session.core.options import check_choice
from claret.session.nn.expression import common_shape, shape_text
from claret.session.nn.sizes import Size
from claret.session.nn.tensor import Operand, Tensor, as_float, broadcasting, common_dtype, constant, elementwise, op

_RESIZE_MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}  # PyTorch's names, and ONNX's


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


def log1p(x: Operand) -> Tensor:
    """log(1 + x). In a loss or an update it is exact near 0."""
    return elementwise("Log1p", x)


def expm1(x: Operand) -> Tensor:
    """exp(x) - 1. In a loss or an update it is exact near 0."""
    return elementwise("Expm1", x)


def sin(x: Operand) -> Tensor:
    """The sine."""
    return elementwise("Sin", x)


def cos(x: Operand) -> Tensor:
    """The cosine."""
    return elementwise("Cos", x)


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


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution's probability of lying below `x`. `approximate` may be "tanh"."""
    if check_choice("approximate", approximate, ("none", "tanh")) == "tanh":
        return elementwise("Gelu", as_float(x), approximate="tanh")
    return x * (elementwise("Erf", x / math.sqrt(2)) + 1) * 0.5


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The exponentials, scaled so that they sum to 1 along `axis`."""
    return elementwise("Softmax", x, axis=axis_of(axis, x.ndim))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return elementwise("LogSoftmax", x, axis=axis_of(axis, x.ndim))


def where(condition: Operand, yes: Operand, no: Operand) -> Tensor:
    """`yes` where the condition holds, and `no` elsewhere.

    Example:
        >>> positive = nn.where(rows > 0, rows, 0)
    """
    dtype = common_dtype(yes, no)
    return broadcasting("Where", dtype, constant(condition, BOOL), constant(yes, dtype), constant(no, dtype))


def arange(start: int, stop: int | None = None, dtype: DTypeLike = np.int64) -> Tensor:
    """The integers from `start` up to `stop`, or from 0 up to `start`. Either may be a dynamic size.

    Example:
        >>> nn.arange(rows.shape[0]).shape
        ('batch',)
    """
    count = start if stop is None else stop - start
    bounds = (0, start, 1) if stop is None else (start, stop, 1)
    shape = [count if isinstance(count, Size) or count >= 0 else 0]
    return op("Range", *(constant(n, INT64) for n in bounds), shape=shape).astype(dtype)


def one_hot(indices: Tensor, classes: int) -> Tensor:
    """A 1 at each index and zeros beside it, along a new last axis of `classes` elements. It is float32."""
    return (unsqueeze(indices, -1) == arange(classes)).astype(np.float32)


def gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """The elements that `indices`, which has as many axes as `x`, picks along one axis. `x[indices]` picks rows.

    Example:
        >>> nn.gather(rows, 1, nn.Input("picks", (None, 1), np.int64)).shape
        ('batch', 1)
    """
    if indices.dtype.kind not in "iu" or indices.ndim != x.ndim:
        raise InputError(f"gather needs integers with {x.ndim} axes, but gets {indices!r}")
    return op("GatherElements", x, indices.astype(INT64), axis=axis_of(axis, x.ndim), shape=indices.shape)


def sum(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The sum over one axis, several, or by default all. With `keepdims` they stay, with an extent of 1.

    Example:
        >>> nn.sum(image, (2, 3)).shape
        ('batch', 3)
    """
    return _reduce("ReduceSum", x, axis, keepdims)


def mean(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The mean. It takes the arguments of `sum`."""
    return _reduce("ReduceMean", x, axis, keepdims)


def max(x: Tensor, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Tensor:
    """The largest value. It takes the arguments of `sum`."""
    return _reduce("ReduceMax", x, axis, keepdims)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in another shape, in which 0 keeps an axis as it is and -1 stands for the rest.

    Raises:
        InputError: The sizes differ.

    Example:
        >>> nn.reshape(image, (0, 3, -1)).shape
        ('batch', 3, 64)
    """
    problem = f"cannot reshape {shape_text(x.shape)} to {shape_text(shape)}"
    if list(shape).count(-1) > 1 or 0 in shape[x.ndim :]:
        raise InputError(problem)
    dims = [x.shape[at] if extent == 0 else extent for at, extent in enumerate(shape)]
    dynamic_before, dynamic_after = (Counter(n for n in each if isinstance(n, Size)) for each in (x.shape, dims))
    known = math.prod(extent for extent in dims if not isinstance(extent, Size) and extent != -1)
    rest = None
    if dynamic_before == dynamic_after:
        if x.size % known if -1 in dims else x.size != known:
            raise InputError(problem)
        rest = x.size // known
    elif dynamic_after <= dynamic_before and (dynamic_before - dynamic_after).total() == 1 and x.size == known:
        (rest,) = dynamic_before - dynamic_after
    return op("Reshape", x, constant(list(shape), INT64), shape=[rest if n == -1 else n for n in dims])


def expand(x: Operand, shape: Sequence[int]) -> Tensor:
    """`x`, broadcast with a shape.

    Example:
        >>> nn.expand([1.0, 2.0], (rows.shape[0], 1)).shape
        ('batch', 2)
    """
    x = constant(x)
    return op("Expand", x, constant(list(shape), INT64), shape=common_shape(x.shape, tuple(shape)))


def resize(x: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
    """The last axes, resized as by PyTorch's `interpolate`. `mode` is "bilinear", "bicubic" or "nearest".

    Example:
        >>> nn.resize(image, (16, 12)).shape
        ('batch', 3, 16, 12)
    """
    if not 0 < len(size) <= x.ndim:
        raise InputError(f"cannot resize {shape_text(x.shape)} to {shape_text(size)}")
    shape = [*x.shape[: -len(size)], *size]
    settings = {"mode": _RESIZE_MODES[check_choice("mode", mode, _RESIZE_MODES)]}
    if settings["mode"] == "nearest":
        settings |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return op("Resize", x, None, None, constant(shape, INT64), shape=shape, dtype=x.dtype, **settings)


def flatten(x: Tensor) -> Tensor:
    """Every axis after the batch, as one."""
    return reshape(x, [0, -1])


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    """The tensor with a new axis of extent 1 at `axis`."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim + 1), None)]


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The tensor with its axes in the order of `axes`.

    Example:
        >>> nn.transpose(image, (0, 2, 3, 1)).shape
        ('batch', 8, 8, 3)
    """
    if sorted(order := [axis_of(axis, x.ndim) for axis in axes]) != list(range(x.ndim)):
        raise InputError(f"{list(axes)} is not a permutation of the axes of {shape_text(x.shape)}")
    return op("Transpose", x, perm=order, shape=[x.shape[at] for at in order])


def select(x: Tensor, axis: int, index: int) -> Tensor:
    """One position along an axis, such as a sentence's first token."""
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


def concat(parts: Sequence[Tensor], axis: int = 1) -> Tensor:
    """The parts, joined along `axis`.

    Example:
        >>> nn.concat([rows, rows]).shape
        ('batch', 8)
    """
    dtype = common_dtype(*parts)
    return op("Concat", *(x.astype(dtype) for x in parts), axis=axis_of(axis, parts[0].ndim))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def _reduce(op_type: str, x: Tensor, axis: int | Sequence[int] | None, keepdims: bool) -> Tensor:
    if isinstance(axis, Tensor | float):
        raise InputError("the second argument is an axis; nn.maximum gives the larger of two values")
    axes = [axis_of(int(at), x.ndim) for at in (range(x.ndim) if axis is None else np.ravel(axis))]
    if op_type == "ReduceMean":
        x = as_float(x)
    elif x.dtype == BOOL or (op_type == "ReduceSum" and x.dtype.kind in "iu"):  # a count must not overflow
        x = x.astype(INT64)
    return op(op_type, x, axes=axes, keepdims=int(keepdims)) if axes else x
