"""Nodes with no inputs."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from claret.cpu_kernels import movement
from claret.geometry import INT32, DType, Shape
from claret.runtime.ir.node import Kind, Node, Primitive

INPUT = Primitive("input", Kind.LEAF)
STATE = Primitive("state", Kind.LEAF)
CONSTANT = Primitive("constant", Kind.LEAF, lambda value: value)
IOTA = Primitive("iota", Kind.LEAF, movement.iota)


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
    array = np.asarray(value, dtype)
    return Node(CONSTANT, (), array.shape, array.dtype, {"value": array})


def iota(shape: Shape) -> Node:
    """Each element's row-major position. On a device it takes no memory."""
    return Node(IOTA, (), shape, INT32, {"shape": shape})
