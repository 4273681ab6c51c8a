"""The Tensor and its operators, and the one way in which an op is applied."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper

from claret.errors import InputError
from claret.geometry import BOOL, FLOAT32, INT64, Array, DType
from claret.session.nn.expression import LATER_OUTPUT, Dims, Expression, common_shape, shape_text
from claret.session.nn.lowering import lower
from claret.session.nn.schemas import infer_types, least_opset
from claret.session.nn.sizes import Size, dims_of
from claret.symbolic import SymInt, current, is_symbolic

_ON_BOOLEANS = {"And", "Equal", "Not", "Or", "Xor"}
_AS_LOGIC = {"Add": "Or", "Max": "Or", "Min": "And", "Mul": "And"}  # what numpy makes of these on booleans alone
_ON_FLOATS = {
    "Cos", "Div", "Erf", "Exp", "Expm1", "LeakyRelu", "Log", "Log1p", "LogSoftmax", "Sigmoid", "Sin", "Softmax",
    "Softplus", "Sqrt", "Tanh",
}  # fmt: skip
_FAR = 2**62  # the open end of a slice


class Tensor:
    """Stands for a tensor in a network, a loss or an update. It has numpy's operators, slices and `.T`.

    Comparisons, with `==` and `!=`, go element by element, and `& | ^ ~` combine their results.

    Example:
        >>> (rows[:, 1:3] * 2).T.shape
        (2, 'batch')
    """

    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__
    __hash__ = object.__hash__

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{shape_text(self._expression.dims)}>"

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """Its extents. That of a dynamic axis serves in arithmetic, slices and shapes as a number does."""
        return tuple(
            Size(extent, functools.partial(_read_extent, self, axis)) if isinstance(extent, str) else extent
            for axis, extent in enumerate(self._expression.dims)
        )

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._expression.dtype

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self._expression.dims)

    @property
    def size(self) -> int:
        """The number of its elements. In a network, that is without its dynamic axes."""
        return math.prod(extent for extent in self._expression.dims if not isinstance(extent, str))

    def astype(self, dtype: DTypeLike) -> Tensor:
        """The tensor, converted to this type."""
        if self.dtype == dtype:
            return self
        return broadcasting("Cast", np.dtype(dtype), self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return op("Transpose", self, shape=self.shape[::-1])

    def __getitem__(self, key: Any) -> Tensor:
        items = list(key) if isinstance(key, tuple) else [key]
        if not all(map(_is_index, items)):
            raise InputError(f"a tensor takes integers, slices, None and ... as indices, but got {key!r}")
        if any(isinstance(x, Tensor) for x in items) and sum(map(_picks, items)) > 1:
            raise InputError("a tensor of indices goes only with slices; nn.gather picks single elements")
        rest = self.ndim - sum(x is not None and x is not ... for x in items)
        if rest < 0 or sum(x is ... for x in items) > 1:
            raise InputError(f"the indices {key!r} do not fit a tensor of shape {shape_text(self.shape)}")
        result = self
        axis = 0
        for item in items:
            if item is ...:
                axis += rest
            else:
                axes_after = result.ndim - axis - (item is not None)
                result = _index(result, axis, item)
                axis = result.ndim - axes_after
        return result

    def __len__(self) -> int:
        if not self.ndim or isinstance(self.shape[0], Size):
            raise InputError(f"cannot count the rows of a tensor of shape {shape_text(self.shape)}")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[at] for at in range(len(self)))

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("Add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return elementwise("Add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return elementwise("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("Mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return elementwise("Mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return elementwise("Div", other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return _floor_divide(other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return _modulo(self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return _modulo(other, self)

    def __pow__(self, other: Operand) -> Tensor:
        is_reciprocal = not isinstance(other, Tensor | Size) and (_literal(other) < 0).any()
        return elementwise("Pow", as_float(self) if is_reciprocal else self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return elementwise("Pow", other, as_float(self))

    def __matmul__(self, other: Operand) -> Tensor:
        return _matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return _matmul(other, self)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return elementwise("Neg", self)

    def __abs__(self) -> Tensor:
        return elementwise("Abs", self)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else elementwise("Equal", self, other, result=BOOL)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None else ~(self == other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("Less", self, other, result=BOOL)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("Greater", self, other, result=BOOL)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise("LessOrEqual", self, other, result=BOOL)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("GreaterOrEqual", self, other, result=BOOL)

    def __invert__(self) -> Tensor:
        return _logical("Not", "~", self)

    def __and__(self, other: Operand) -> Tensor:
        return _logical("And", "&", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return _logical("Or", "|", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return _logical("Xor", "^", self, other)

    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    def __bool__(self) -> NoReturn:
        raise InputError(
            "a tensor has no value while a model is built; use nn.where instead of `if`, `& | ~` instead of `and`, "
            "`or`, `not` and `a < x < b`, and nn.maximum or nn.minimum instead of `max` or `min`"
        )

    def __contains__(self, _: object) -> NoReturn:
        raise InputError("a tensor has no value while a model is built; use `==` instead of `in`")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise InputError("a tensor has no value while a model is built; use the functions of claret.nn, not numpy's")


Operand = Tensor | ArrayLike


def expression_of(x: Tensor) -> Expression:
    return x._expression  # noqa: SLF001


def op(
    op_type: str,
    /,
    *inputs: Operand | None,
    shape: Sequence[int | str | None] | None = None,
    dtype: DTypeLike | None = None,
    **attributes: Any,
) -> Tensor:
    """Apply any ONNX op, with ONNX's inputs and attributes.

    Args:
        op_type: Its name, with the domain in front unless that is the default one.
        inputs: Tensors, numbers, arrays or lists of sizes, and None for one that is left out.
        shape: That of the result, where ONNX cannot infer it. None in it is a dynamic axis.
        dtype: Goes with `shape`. By default it is the first input's.
        attributes: Its attributes. A constant input, such as `axes`, may be given by its name too.

    Example:
        >>> nn.op("ArgMax", image, axis=1, keepdims=0).shape
        ('batch', 8, 8)
    """
    return _apply(op_type, inputs, attributes, 1, None if shape is None else [shape], dtype)[0]


def op_outputs(
    op_type: str,
    count: int,
    /,
    *inputs: Operand | None,
    shapes: Sequence[Sequence[int | str | None]] | None = None,
    **attributes: Any,
) -> list[Tensor]:
    """Apply an ONNX op that has several outputs, as `op` does, and give the first `count` of them.

    `shapes` has theirs where ONNX cannot infer them. They then have the first input's type.

    Example:
        >>> values, indices = nn.op_outputs("TopK", 2, rows, [3])
    """
    return _apply(op_type, inputs, attributes, count, shapes, None)


def _apply(
    op_type: str,
    inputs: Sequence[Operand | None],
    attributes: dict[str, Any],
    count: int,
    shapes: Sequence[Sequence[int | str | None]] | None,
    dtype: DTypeLike | None,
) -> list[Tensor]:
    sources = tuple(None if x is None else expression_of(constant(x)) for x in inputs)
    while sources and sources[-1] is None:
        sources = sources[:-1]
    given = [source for source in sources if source]
    like = (given[0].dims, given[0].dtype) if given else ((), FLOAT32)
    first = Expression(op_type, sources, attributes, *like, count)
    first.trace = next((source.trace for source in given if source.trace), None)
    types: list[tuple[Dims, DType]]
    if first.trace:
        types = [(node.shape, node.dtype) for node in lower(first.trace, first)[:count]]
    elif shapes is None:
        types = infer_types(first)
    else:
        least_opset(first)  # so that a wrong name is refused here
        types = [(dims_of(shape), first.dtype if dtype is None else np.dtype(dtype)) for shape in shapes]
    first.dims, first.dtype = types[0]
    later = (
        Expression(LATER_OUTPUT, (first,), {"position": at}, *types[at], trace=first.trace) for at in range(1, count)
    )
    return [Tensor(first), *map(Tensor, later)]


def constant(value: Operand, dtype: DTypeLike | None = None) -> Tensor:
    """A number, an array, a size or a list of sizes, as a tensor that does not train. Python's floats are float32.

    Example:
        >>> nn.constant([0.5, 2.0]).shape
        (2,)
    """
    if isinstance(value, Size):
        value = value.tensor
    elif isinstance(value, list | tuple) and any(isinstance(x, Size) for x in value):
        parts = (constant(x)[None] if isinstance(x, Size) else constant([x], INT64) for x in value)
        value = op("Concat", *parts, axis=0, shape=[len(value)])
    if isinstance(value, Tensor):
        return value if dtype is None else value.astype(dtype)
    array = _literal(value)
    if dtype is None:
        dtype = FLOAT32 if array.dtype.kind == "f" and not hasattr(value, "dtype") else array.dtype
    held = value if is_symbolic(value) else np.asarray(value, dtype)
    return Tensor(Expression("Constant", (), {"value": held}, array.shape, np.dtype(dtype)))


def as_float(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.astype(FLOAT32)


def common_dtype(*operands: Operand) -> DType:
    """The type of a result, as in PyTorch: floats outrank integers, and a literal widens a tensor only if it must."""
    dtypes = [x.dtype if isinstance(x, Tensor) else INT64 for x in operands if isinstance(x, Tensor | Size)]
    literals = [_literal(x) for x in operands if not isinstance(x, Tensor | Size)]
    if floats := [dtype for dtype in dtypes if dtype.kind == "f"]:
        return np.result_type(*floats)
    if not dtypes or any(x.dtype.kind == "f" for x in literals):
        return FLOAT32
    dtype = np.result_type(*dtypes)
    if dtype == BOOL:
        return BOOL if all(x.dtype == BOOL for x in literals) else INT64
    return dtype if all((x.astype(dtype) == x).all() for x in literals) else INT64


def elementwise(op_type: str, *operands: Operand, result: DType | None = None, **attributes: Any) -> Tensor:
    """Apply an op to operands that broadcast, in their common type."""
    dtype = common_dtype(*operands)
    if op_type in _ON_FLOATS and dtype.kind != "f":
        dtype = FLOAT32
    elif dtype == BOOL and op_type in _AS_LOGIC and len(operands) == 2:
        op_type = _AS_LOGIC[op_type]
    elif dtype == BOOL and op_type not in _ON_BOOLEANS:
        dtype = INT64
    return broadcasting(op_type, result or dtype, *(constant(x, dtype) for x in operands), **attributes)


def broadcasting(op_type: str, dtype: DType, *sources: Tensor, **attributes: Any) -> Tensor:
    shape = common_shape(*(expression_of(x).dims for x in sources))
    result = op(op_type, *sources, shape=shape, dtype=dtype, **attributes)
    expression_of(result).is_elementwise = True
    return result


def _literal(value: object) -> Array:
    """A literal as an array, with the values that its symbolic sizes have now."""
    array = np.asarray(current(value) if is_symbolic(value) else value)
    if array.dtype.kind in "OSUc":
        raise InputError(f"an operand must be a tensor, a number or an array of numbers, but is {array.tolist()!r}")
    return array


def _read_extent(x: Tensor, axis: int) -> Tensor:
    return op("Shape", x, shape=[x.ndim], dtype=INT64)[axis]


def _picks(index: object) -> bool:
    """Whether an index picks positions. numpy takes a bool as a mask."""
    if isinstance(index, Tensor):
        return index.dtype.kind in "iu"
    return isinstance(index, int | np.integer | Size | SymInt) and not isinstance(index, bool)


def _is_index(index: object) -> bool:
    return index is None or index is ... or isinstance(index, slice) or _picks(index)


def _index(x: Tensor, axis: int, item: Tensor | int | slice | None) -> Tensor:
    if item is None:
        return op("Unsqueeze", x, axes=[axis], shape=(*x.shape[:axis], 1, *x.shape[axis:]))
    extent = x.shape[axis]
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if not isinstance(item, slice):
        if type(extent) is int and isinstance(item, int | np.integer) and not -extent <= item < extent:
            raise InputError(f"the index {item} is out of range for axis {axis} of {shape_text(x.shape)}")
        indices = constant(item, INT64)
        return op("Gather", x, indices, axis=axis, shape=(*before, *indices.shape, *after))
    if item == slice(None):
        return x
    if item.step == 0:
        raise InputError("a slice's step cannot be zero")
    step = item.step or 1
    far = _FAR if step > 0 else -_FAR
    bounds = [-far if item.start is None else item.start, far if item.stop is None else item.stop, axis, step]
    is_fixed = all(isinstance(n, int | np.integer) for n in (extent, *bounds))
    kept = len(range(extent)[item]) if is_fixed else None
    return op("Slice", x, *(constant([n], INT64) for n in bounds), shape=(*before, kept, *after))


def _logical(op_type: str, sign: str, *operands: Operand) -> Tensor:
    if (dtype := common_dtype(*operands)) != BOOL:
        raise InputError(f"`{sign}` needs booleans, but gets {dtype}; put comparisons in brackets: (x > 0) & (x < 1)")
    return elementwise(op_type, *operands)


def _floor_divide(dividend: Operand, divisor: Operand) -> Tensor:
    multiple = elementwise("Sub", dividend, _modulo(dividend, divisor))
    quotient = broadcasting("Div", multiple.dtype, multiple, constant(divisor, multiple.dtype))
    return elementwise("Floor", quotient + 0.5) if quotient.dtype.kind == "f" else quotient


def _modulo(dividend: Operand, divisor: Operand) -> Tensor:
    """The remainder with the sign of the divisor, as in Python. For floats, ONNX has only that of C."""
    if common_dtype(dividend, divisor).kind != "f":
        return elementwise("Mod", dividend, divisor)
    rest = elementwise("Mod", dividend, divisor, fmod=1)
    return rest + (elementwise("Sign", rest) * divisor < 0).astype(rest.dtype) * divisor


def _matmul(first: Operand, second: Operand) -> Tensor:
    dtype = common_dtype(first, second)
    left, right = (constant(x, INT64 if dtype == BOOL else dtype) for x in (first, second))
    inner = [n for n in (*left.shape[-1:], *right.shape[-2:-1]) if not isinstance(n, Size)]
    if min(left.ndim, right.ndim) < 2 or inner[:1] != inner[-1:]:
        raise InputError(
            f"cannot multiply matrices of the shapes {shape_text(left.shape)} and {shape_text(right.shape)}"
        )
    shape = (*common_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return op("MatMul", left, right, shape=shape)
