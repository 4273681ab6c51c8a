"""Nodes with no inputs."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from claret.cpu_kernels import movement
from claret.geometry import INT32, INT64, Array, DType, Shape
from claret.runtime.ir.node import Kind, Node, Primitive, ShapeError
from claret.symbolic import Deferred, SymInt, current, is_symbolic

INPUT = Primitive("input", Kind.LEAF)
STATE = Primitive("state", Kind.LEAF)
CONSTANT = Primitive("constant", Kind.LEAF, lambda value: value)
COMPUTED = Primitive("computed", Kind.LEAF, lambda deferred: deferred())
IOTA = Primitive("iota", Kind.LEAF, movement.iota)

RUN_COUNT = "\0runs"  # the name of an int32 input that differs from run to run


class StateKey(NamedTuple):
    """Names state that is not one of the model's weights."""

    kind: str
    weight: str = ""  # the one that it serves, and whose layout it takes
    detail: Hashable = None


StateName = str | StateKey  # a weight goes by its name in the file


def placeholder(name: str, shape: Shape, dtype: DType) -> Node:
    """An array that the caller passes to each run."""
    return Node(INPUT, (), shape, dtype, {"name": name})


def state(name: StateName, shape: Shape, dtype: DType) -> Node:
    """An array that the session keeps between runs: a weight, a statistic, an optimizer's moment or setting."""
    return Node(STATE, (), shape, dtype, {"name": name})


def constant(value: Any, dtype: DType | None = None) -> Node:
    """A size, or a flat tuple or list, may be symbolic."""
    if isinstance(value, SymInt):
        return tensor_of_sizes((value,), (), dtype or INT64)
    if isinstance(value, tuple | list) and any(isinstance(x, SymInt) for x in value):
        return tensor_of_sizes(tuple(value), (len(value),), dtype or INT64)
    array = np.asarray(value, dtype)
    return Node(CONSTANT, (), array.shape, array.dtype, {"value": array})


def from_sizes(shape: Shape, dtype: DType, function: Callable[..., Any], *arguments: Any) -> Node:
    """A pure function of sizes, which the host evaluates again when they change."""
    if not is_symbolic(shape, arguments):
        return constant(_as_array(shape, dtype, function, *arguments))
    function(*current(arguments))  # so that an error in it comes now
    return Node(COMPUTED, (), shape, dtype, {"deferred": Deferred(_as_array, (shape, dtype, function, *arguments))})


def tensor_of_sizes(values: tuple[int, ...], shape: Shape, dtype: DType) -> Node:
    """`values` are its elements in row-major order. Shape arithmetic can read them back with `sizes_in`."""
    return from_sizes(shape, dtype, tuple, values)


def sizes_in(node: Node) -> tuple[int, ...] | None:
    arguments = node.attrs["deferred"].arguments if node.op is COMPUTED else ()
    return arguments[3] if arguments and arguments[2] is tuple else None


def _as_array(shape: Shape, dtype: DType, function: Callable[..., Any], *arguments: Any) -> Array:
    return np.asarray(function(*arguments), dtype).reshape(shape)


def check_indexable(shape: Shape) -> None:
    """Positions are int32."""
    if math.prod(shape) >= 2**31:
        raise ShapeError(f"it would number the elements of {list(shape)}, but positions must stay below 2^31")


def iota(shape: Shape) -> Node:
    """Each element's row-major position. On a device it takes no memory."""
    check_indexable(shape)
    return Node(IOTA, (), shape, INT32, {"shape": shape})
