"""Follows symbolic sizes through the small tensors in which a model computes shapes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from claret.geometry import OBJECT, Array, DType
from claret.runtime.ir.evaluate import compute
from claret.runtime.ir.leaves import CONSTANT, sizes_in
from claret.runtime.ir.node import Kind, Node, in_order
from claret.symbolic import SymInt, is_symbolic, largest, smallest

_LARGEST_TENSOR = 64  # elements


class _InexactError(Exception):
    pass


def _divide(a: int, b: int) -> int:
    """Toward zero."""
    if not b:
        raise _InexactError
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _divide_floats(a: int, b: int) -> int:
    if not b or isinstance(rest := a % b, SymInt) or rest:
        raise _InexactError
    return a // b


def _identity(x: int) -> int:
    return x


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": abs,
    "divide": _divide,
    "remainder": lambda a, b: a - _divide(a, b) * b,
    "maximum": largest,
    "minimum": smallest,
    "at_least": largest,
    "at_most": smallest,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
    **dict.fromkeys(("cast", "floor", "ceil", "rint"), _identity),
}


class ShapeArithmetic:
    """It holds arrays of Python integers, also for floats without a fraction. Anything else is left to the run."""

    def __init__(self) -> None:
        self._values: dict[Node, Array | None] = {}
        self._from_sizes: set[Node] = set()

    def symbolic_ints(self, result: Node) -> list[int]:
        for node in in_order([result], skip=self._values):
            try:
                self._values[node] = self._value(node)
            except _InexactError:
                self._values[node] = None
            if sizes_in(node) or not self._from_sizes.isdisjoint(node.inputs):
                self._from_sizes.add(node)
        value = self._values[result]
        return list(value.flat) if value is not None and result in self._from_sizes else []

    def _value(self, node: Node) -> Array | None:
        inputs = [value for source in node.inputs if (value := self._values[source]) is not None]
        if len(inputs) < len(node.inputs) or is_symbolic(node.shape) or node.size > _LARGEST_TENSOR:
            return None
        if node.dtype.kind not in "biuf":
            return None
        if sizes := sizes_in(node):
            return _object_array(sizes, node)
        if node.op is CONSTANT:
            stored = node.attrs["value"]
            return (
                _object_array(list(map(int, stored.flat)), node)
                if np.isfinite(stored).all() and (stored == np.floor(stored)).all()
                else None
            )
        if node.op.name == "gather":
            inputs[1] = np.array(list(map(int, inputs[1].flat)), np.int64).reshape(inputs[1].shape)
        if node.op.kind is Kind.VIEW or node.op.name in ("concat", "gather"):
            return _rearrange(node, inputs)
        function = (
            _divide_floats if (node.op.name, node.dtype.kind) == ("divide", "f") else _ELEMENTWISE.get(node.op.name)
        )
        if function is None:
            return None
        return _object_array(
            [_within(function(*operands), node.dtype) for operands in zip(*(x.flat for x in inputs), strict=True)], node
        )


def _rearrange(node: Node, inputs: list[Array]) -> Array:
    """Move the elements by their numbers, since numpy would ask a lone symbolic size for its value."""
    moved = inputs[:1] if node.op.name == "gather" else inputs
    elements = [element for x in moved for element in x.flat]
    starts = np.cumsum([0, *(x.size for x in moved)])
    numbers = [start + np.arange(x.size).reshape(x.shape) for start, x in zip(starts, moved, strict=False)]
    picks = compute(Node(node.op, (), node.shape, starts.dtype, node.attrs), [*numbers, *inputs[len(moved) :]])
    return _object_array([elements[at] for at in picks.flat], node)


def _within(value: int, dtype: DType) -> int:
    if dtype.kind != "b":
        most = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max
        if not (-most if dtype.kind == "f" else np.iinfo(dtype).min) <= value <= most:
            raise _InexactError
    return int(value) if isinstance(value, bool) else value


def _object_array(elements: Any, node: Node) -> Array:
    return np.fromiter(elements, OBJECT, math.prod(node.shape)).reshape(node.shape)
