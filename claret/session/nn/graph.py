"""Symbolic tensors, and the ONNX graph that is written from them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, cast

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from claret.errors import InputError
from claret.geometry import BOOL, FLOAT32, INT64, Array, DType
from claret.runtime.ir import Node, constant
from claret.runtime.lowering.registry import LOWERINGS
from claret.runtime.model.model import Model, load

OPSET = 17
Dims = tuple[int | str | None, ...]  # a dynamic axis is a name, or None

_ON_BOOLEANS = {"And", "Equal", "Not", "Or", "Xor"}
_AS_LOGIC = {"Add": "Or", "Max": "Or", "Min": "And", "Mul": "And"}  # what numpy makes of these on booleans alone
_OPPOSITES = {"GreaterOrEqual": "Less", "LessOrEqual": "Greater"}  # for opsets that lack the former
_ON_FLOATS = {
    "Div", "Erf", "Exp", "LeakyRelu", "Log", "LogSoftmax", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Tanh",
}  # fmt: skip


class Writer:
    """Collects the nodes of one graph, for one opset."""

    def __init__(self, opset: int, seed: int, taken: Sequence[str] = ()) -> None:
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.names: dict[Tensor, str] = {}
        self.lowerings: dict[str, Callable[..., Any]] | None = None  # in a loss: for the nodes that call other losses
        self.loss_calls: list[tuple[Node, Any]] = []  # the output that each of those got, and how it read it
        self._taken, self._layers, self._counts = set(taken), dict[object, list[str]](), Counter[str]()

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self.fresh(op_type.lower())
        self.nodes.append(helper.make_node(op_type, inputs, [output], output, **attributes))
        return output

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def with_axes(self, op_type: str, x: str, axes: Sequence[int], since: int, **attributes: Any) -> str:
        """`since` is the opset in which the axes became an input."""
        if self.opset < since:
            return self.node(op_type, x, axes=list(axes), **attributes)
        return self.node(op_type, x, self.constant(axes), **attributes)

    def weights(self, layer: object, name: str | None, dtype: DType, **makers: Callable[[], Array]) -> list[str]:
        """A layer's weights, which are made when it is first applied."""
        if layer not in self._layers:
            stem = name or self.fresh(type(layer).__name__.lower(), next(iter(makers)))
            self._layers[layer] = [self.reserve(f"{stem}.{part}") for part in makers]
            for full, make in zip(self._layers[layer], makers.values(), strict=True):
                self.initializers.append(numpy_helper.from_array(make().astype(dtype), full))
        return self._layers[layer]

    def fresh(self, stem: str, part: str = "") -> str:
        while True:
            self._counts[stem] += 1
            if self._taken.isdisjoint([name := f"{stem}{self._counts[stem]}", f"{name}.{part}"]):
                return self.reserve(name)

    def reserve(self, name: str) -> str:
        if name in self._taken:
            raise InputError(f"the name {name!r} is used twice")
        self._taken.add(name)
        return name

    def write(self, results: Mapping[str, Tensor]) -> list[onnx.ValueInfoProto]:
        for tensor in tensors_behind(results.values()):
            if tensor in self.names:
                continue
            if tensor.emit is None:
                raise InputError(f"the outputs need the input {tensor.name!r}, which is not among the inputs")
            self.names[tensor] = tensor.emit(self, *(self.names[x] for x in tensor.sources))
        for name, tensor in results.items():
            self.nodes.append(helper.make_node("Identity", [self.names[tensor]], [name], self.fresh("output")))
        return [tensor.described(name) for name, tensor in results.items()]


_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Tensor:
    """Stands for a tensor while a model or a loss is built. It has numpy's operators, slices and `.T`.

    Comparisons, with `==` and `!=`, go element by element, and `& | ^ ~` combine their results.

    Example:
        >>> (rows[:, 1:3] * 2).T.shape
        (2, 'batch')
    """

    shape: Dims
    dtype: DType
    sources: tuple[Tensor, ...] = field(default=(), repr=False)
    emit: Callable[..., str] | None = field(default=None, repr=False)  # from a Writer and the sources' names to its own
    name: str = ""
    is_elementwise: bool = field(default=False, repr=False)  # whether it broadcasts its sources to its own shape
    serial: int = field(default_factory=lambda: next(_serials), repr=False)

    __array_ufunc__ = None  # so that `array * tensor` comes to __rmul__
    __hash__ = object.__hash__

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """Over the axes that are not dynamic."""
        return math.prod(extent for extent in self.shape if isinstance(extent, int))

    def described(self, name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)

    def then(self, emit: Callable[..., str], shape: Dims | None = None, dtype: DType | None = None) -> Tensor:
        return Tensor(self.shape if shape is None else shape, dtype or self.dtype, (self,), emit)

    def astype(self, dtype: DTypeLike) -> Tensor:
        """Converted to this type."""
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        if self.dtype == dtype:
            return self
        return broadcasting(lambda w, x: w.node("Cast", x, to=to), np.dtype(dtype), self)

    @property
    def T(self) -> Tensor:
        """With its axes in reverse order."""
        return self.then(lambda w, x: w.node("Transpose", x), self.shape[::-1])

    def __getitem__(self, key: Any) -> Tensor:
        items = list(key) if isinstance(key, tuple) else [key]
        if not all(map(_is_index, items)):
            raise InputError(f"a tensor takes numbers, slices, None and ... as indices, but got {key!r}")
        rest = self.ndim - sum(x is not None and x is not ... for x in items)
        if rest < 0 or items.count(...) > 1:
            raise InputError(f"the indices {key!r} do not fit a tensor of shape {list(self.shape)}")
        result, axis = self, 0
        for item in items:
            if item is not ...:
                result = result._indexed(axis, item)
            axis += rest if item is ... else not isinstance(item, int | np.integer)
        return result

    def _indexed(self, axis: int, item: int | slice | None) -> Tensor:
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        if item is None:
            return self.then(lambda w, x: w.with_axes("Unsqueeze", x, [axis], 13), (*before, 1, *self.shape[axis:]))
        extent = self.shape[axis]
        if not isinstance(item, slice):
            if isinstance(extent, int) and not -extent <= item < extent:
                raise InputError(f"the index {item} is out of range for axis {axis} of {list(self.shape)}")
            return self.then(lambda w, x: w.node("Gather", x, w.constant(item), axis=axis), (*before, *after))
        if item == slice(None):
            return self
        if item.step == 0:
            raise InputError("a slice's step cannot be zero")
        step, far = item.step or 1, (2**62 if (item.step or 1) > 0 else -(2**62))
        bounds = -far if item.start is None else item.start, far if item.stop is None else item.stop, axis, step
        kept = len(range(extent)[item]) if isinstance(extent, int) else None
        return self.then(lambda w, x: w.node("Slice", x, *(w.constant([n]) for n in bounds)), (*before, kept, *after))

    def __len__(self) -> int:
        if not self.ndim or not isinstance(count := self.shape[0], int):
            raise InputError(f"cannot count the rows of a tensor of shape {list(self.shape)}")
        return count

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
        is_reciprocal = not isinstance(other, Tensor) and (np.asarray(other) < 0).any()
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


def Input(name: str, shape: Sequence[int | str | None], dtype: DTypeLike = np.float32) -> Tensor:
    """An input of a model that is being built.

    Args:
        name: The model will have it.
        shape: With the batch axis. A string is a dynamic axis, and None in first place is the one called "batch".
        dtype: Its type.

    Example:
        >>> nn.Input("image", (None, 3, 8, 8)).shape
        ('batch', 3, 8, 8)
    """
    if not all(
        isinstance(extent, str | None) or (isinstance(extent, int | np.integer) and extent >= 0) for extent in shape
    ):
        raise InputError(f"a shape holds numbers, names and None, but the input {name!r} has {list(shape)}")
    dims = (
        "batch" if x is None and not at else int(x) if isinstance(x, np.integer) else x for at, x in enumerate(shape)
    )
    return Tensor(tuple(dims), np.dtype(dtype), name=name)


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    if isinstance(value, Tensor):
        return value.astype(dtype)
    array = np.asarray(value, dtype)
    return Tensor(array.shape, dtype, (), lambda w: w.constant(array, dtype))


def as_float(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.astype(FLOAT32)


def common_dtype(*operands: Operand) -> DType:
    """As in PyTorch: floats outrank integers, and a number or an array widens a tensor only if it must."""
    dtypes = [x.dtype for x in operands if isinstance(x, Tensor)]
    literals = [np.asarray(x) for x in operands if not isinstance(x, Tensor)]
    if strays := [x for x in literals if x.dtype.kind in "OSUc"]:
        raise InputError(f"an operand must be a tensor, a number or an array of numbers, but is {strays[0].tolist()!r}")
    if floats := [dtype for dtype in dtypes if dtype.kind == "f"]:
        return np.result_type(*floats)
    if not dtypes or any(x.dtype.kind == "f" for x in literals):
        return FLOAT32
    dtype = np.result_type(*dtypes)
    if dtype == BOOL:
        return BOOL if all(x.dtype == BOOL for x in literals) else INT64
    return dtype if all((x.astype(dtype) == x).all() for x in literals) else INT64


def common_shape(*shapes: Dims) -> Dims:
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(fixed := {extent for extent in extents if isinstance(extent, int)} - {1}) > 1:
            raise InputError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(fixed.pop() if fixed else next((extent for extent in extents if extent != 1), 1))
    return tuple(reversed(result))


def elementwise(op_type: str, *operands: Operand, result: DType | None = None, **attributes: Any) -> Tensor:
    if any(isinstance(x, Node) for x in operands):
        return cast(Tensor, in_update(op_type, *operands, **attributes))
    dtype = common_dtype(*operands)
    if op_type in _ON_FLOATS and dtype.kind != "f":
        dtype = FLOAT32
    elif dtype == BOOL and op_type in _AS_LOGIC and len(operands) == 2:
        op_type = _AS_LOGIC[op_type]
    elif dtype == BOOL and op_type not in _ON_BOOLEANS:
        dtype = INT64
    sources = (as_tensor(x, dtype) for x in operands)

    def emit(writer: Writer, *names: str) -> str:
        if writer.opset < 12 and op_type in _OPPOSITES:
            return writer.node("Not", writer.node(_OPPOSITES[op_type], *names))
        if writer.opset < 11 and op_type == "Equal" and dtype.kind == "f":
            return writer.node("Not", writer.node("Or", writer.node("Less", *names), writer.node("Greater", *names)))
        return writer.node(op_type, *names, **attributes)

    return broadcasting(emit, result or dtype, *sources)


def broadcasting(emit: Callable[..., str], dtype: DType, *sources: Tensor) -> Tensor:
    return Tensor(common_shape(*(x.shape for x in sources)), dtype, sources, emit, is_elementwise=True)


def tensors_behind(results: Iterable[Tensor]) -> list[Tensor]:
    """The results and all that they are made from, each after its sources."""
    seen = set(results)
    pending = list(seen)
    while pending:
        fresh = [x for x in pending.pop().sources if x not in seen]
        seen.update(fresh)
        pending += fresh
    return sorted(seen, key=lambda tensor: tensor.serial)


def _is_index(x: object) -> bool:
    """numpy takes a bool as a mask."""
    return x is None or x is ... or (isinstance(x, int | np.integer | slice) and not isinstance(x, bool))


def _logical(op_type: str, sign: str, *operands: Operand) -> Tensor:
    if (dtype := common_dtype(*operands)) != BOOL:
        raise InputError(f"`{sign}` needs booleans, but gets {dtype}; put comparisons in brackets: (x > 0) & (x < 1)")
    return elementwise(op_type, *operands)


def _floor_divide(dividend: Operand, divisor: Operand) -> Tensor:
    multiple = elementwise("Sub", dividend, _modulo(dividend, divisor))
    quotient = broadcasting(
        lambda w, *names: w.node("Div", *names), multiple.dtype, multiple, as_tensor(divisor, multiple.dtype)
    )
    return elementwise("Floor", quotient + 0.5) if quotient.dtype.kind == "f" else quotient


def _modulo(dividend: Operand, divisor: Operand) -> Tensor:
    """The remainder with the sign of the divisor, as in Python. For floats, ONNX has only that of C."""
    if common_dtype(dividend, divisor).kind != "f":
        return elementwise("Mod", dividend, divisor)
    rest = elementwise("Mod", dividend, divisor, fmod=1)
    return rest + (elementwise("Sign", rest) * divisor < 0).astype(rest.dtype) * divisor


def _matmul(first: Operand, second: Operand) -> Tensor:
    dtype = common_dtype(first, second)
    left, right = (as_tensor(x, INT64 if dtype == BOOL else dtype) for x in (first, second))
    if min(left.ndim, right.ndim) < 2 or common_shape(left.shape[-1:], right.shape[-2:-1]) != left.shape[-1:]:
        raise InputError(f"cannot multiply matrices of the shapes {list(left.shape)} and {list(right.shape)}")
    shape = (*common_shape(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return Tensor(shape, left.dtype, (left, right), lambda w, a, b: w.node("MatMul", a, b))


def in_update(op_type: str, *operands: Any, **attributes: Any) -> Any:
    """An optimizer's `update` gets the compiler's own nodes. The same functions serve for those."""
    dtype = next((x.dtype for x in reversed(operands) if isinstance(x, Node) and x.dtype != BOOL), FLOAT32)
    inputs = (x if isinstance(x, Node) else constant(x, dtype) for x in operands)
    return LOWERINGS[op_type].lower(None, *inputs, **attributes)


def named_outputs(outputs: Tensor | Mapping[str, Tensor], default: str = "output") -> dict[str, Tensor]:
    results = dict(outputs) if isinstance(outputs, Mapping) else {default: outputs}
    if not results or not all(isinstance(x, Tensor) for x in results.values()):
        raise InputError(f"outputs must be a tensor, or a dict of tensors by name, but is {outputs!r}")
    return results


def build(inputs: Tensor | Sequence[Tensor], outputs: Tensor | Mapping[str, Tensor], seed: int = 0) -> Model:
    """Make a `Model` of the work between some inputs and outputs.

    Args:
        inputs: One `Input`, or several.
        outputs: Tensors by name. A lone one is called "output".
        seed: Fixes the first weights.

    Raises:
        InputError: An output needs an input that is not listed.

    Example:
        >>> nn.build(rows, nn.Dense(2)(rows))
        <Model rows[batch, 4] -> output[batch, 2], 10 parameters>
    """
    return build_with(Writer(OPSET, seed), [inputs] if isinstance(inputs, Tensor) else list(inputs), outputs)


def build_with(writer: Writer, given: list[Tensor], outputs: Tensor | Mapping[str, Tensor]) -> Model:
    if not all(isinstance(x, Tensor) and x.emit is None for x in given):
        raise InputError("inputs must be tensors that nn.Input has made")
    writer.names = {x: writer.reserve(x.name) for x in given}
    default = "result" if "output" in writer.names.values() else "output"
    results = {writer.reserve(name): x for name, x in named_outputs(outputs, default).items()}
    described = writer.write(results)
    graph = helper.make_graph(
        writer.nodes, "model", [x.described(x.name) for x in given], described, writer.initializers
    )
    return load(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8, producer_name="claret")
    )
