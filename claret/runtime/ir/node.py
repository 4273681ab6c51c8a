"""The immutable node that all graphs are made of."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from contextlib import ContextDecorator
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Final

from claret.geometry import Array, DType, Shape


class Kind(Enum):
    """What the passes need to know about a primitive."""

    LEAF = auto()
    VIEW = auto()  # changes only how a buffer is indexed
    ELEMENTWISE = auto()
    REDUCTION = auto()
    FUSION_ROOT = auto()  # owns a kernel's loops; elementwise work on its result joins that kernel
    OPAQUE = auto()  # has kernels of its own, which nothing joins
    COMPOSITE = auto()  # has a derivative of its own, and is then expanded into other primitives
    HOST = auto()  # runs in Python
    TRANSFER = auto()


@dataclass(frozen=True, eq=False)
class Primitive:
    """One operation of the IR. `numpy` takes the input arrays, then the node's attributes as keywords."""

    name: str
    kind: Kind
    numpy: Callable[..., Any] | None = None
    # From the result's gradient, the result and the inputs to one gradient (or None) for each input.
    derivative: Callable[..., Sequence[Node | None]] | None = None
    c: str = ""  # an elementwise op in OpenCL C: {0}, {1} are the operands and {T} the result's type
    cost: int = 1  # roughly, in additions; decides between computing a value again and storing it
    expand: Callable[..., Node] | None = None
    # In place of `derivative`, for all results at once. It takes their gradients by position, and then the inputs.
    joint_derivative: Callable[..., Sequence[Node | None]] | None = None

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name


PRIMITIVES: dict[str, Primitive] = {}
# The functions that make some primitives' nodes, for code that those primitives' own definitions depend on.
BUILDERS: dict[str, Callable[..., Node]] = {}


@dataclass(frozen=True)
class Origin:
    """The model node, loss or optimizer that an IR node came from."""

    node: str
    op: str

    def __str__(self) -> str:
        return f"{self.op} node {self.node!r}"


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
_serials = itertools.count()


def current_origin() -> Origin | None:
    return _origin.get()


class originating(ContextDecorator):
    """Credit the nodes made inside the block to `origin`. A generator would take longer than a node does."""

    def __init__(self, origin: Origin | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _origin.set(self._origin)

    def __exit__(self, *_: object) -> None:
        _origin.reset(self._token)


@dataclass(eq=False, slots=True, repr=False)  # Final, since `frozen` makes one several times slower to build
class Node:
    """One value with a known shape. Nodes compare by identity; arithmetic operators build new ones."""

    op: Final[Primitive]
    inputs: Final[tuple[Node, ...]]
    shape: Final[Shape]
    dtype: Final[DType]  # of its arithmetic; in a matmul or convolution, of the accumulator
    attrs: Final[dict[str, Any]] = field(default_factory=dict)
    origin: Final[Origin | None] = field(default_factory=_origin.get)
    on_device: Final[bool] = False  # set by the scheduler
    stored_as: Final[DType | None] = None  # a narrower element type that it has in memory
    recomputed: Final[bool] = False  # a deliberate duplicate, which is not merged with its equals
    serial: Final[int] = field(default_factory=_serials.__next__)  # an input is always older than its reader

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def with_inputs(self, inputs: Iterable[Node], on_device: bool | None = None) -> Node:
        placed = self.on_device if on_device is None else on_device
        return Node(
            self.op, tuple(inputs), self.shape, self.dtype, self.attrs, self.origin, placed, self.stored_as,
            self.recomputed,
        )  # fmt: skip

    def __repr__(self) -> str:
        return f"%{self.serial}:{self.op.name}:{self.dtype}{list(self.shape)}"

    def __add__(self, other: Operand) -> Node:
        return BUILDERS["add"](self, other)

    def __radd__(self, other: Operand) -> Node:
        return BUILDERS["add"](other, self)

    def __sub__(self, other: Operand) -> Node:
        return BUILDERS["subtract"](self, other)

    def __rsub__(self, other: Operand) -> Node:
        return BUILDERS["subtract"](other, self)

    def __mul__(self, other: Operand) -> Node:
        return BUILDERS["multiply"](self, other)

    def __rmul__(self, other: Operand) -> Node:
        return BUILDERS["multiply"](other, self)

    def __truediv__(self, other: Operand) -> Node:
        return BUILDERS["divide"](self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return BUILDERS["divide"](other, self)

    def __neg__(self) -> Node:
        return BUILDERS["negative"](self)

    def __abs__(self) -> Node:
        return BUILDERS["absolute"](self)

    def __pow__(self, other: Operand) -> Node:
        return BUILDERS["power"](self, other)

    def __rpow__(self, other: Operand) -> Node:
        return BUILDERS["power"](other, self)

    def __lt__(self, other: Operand) -> Node:
        return BUILDERS["less"](self, other)

    def __le__(self, other: Operand) -> Node:
        return BUILDERS["less_equal"](self, other)

    def __gt__(self, other: Operand) -> Node:
        return BUILDERS["less"](other, self)

    def __ge__(self, other: Operand) -> Node:
        return BUILDERS["less_equal"](other, self)

    def __and__(self, other: Node) -> Node:
        return BUILDERS["and"](self, other)

    def __or__(self, other: Node) -> Node:
        return BUILDERS["or"](self, other)

    def __invert__(self) -> Node:
        return BUILDERS["not"](self)


Operand = Node | float
Values = dict[Node, Array]


class ShapeError(ValueError):
    """Operands do not fit together. The caller knows whether the model or its input is to blame."""


def several_results(op: Primitive, inputs: Sequence[Node], *types: tuple[Shape, DType], **attrs: Any) -> list[Node]:
    """A node for each result of an opaque op, numbered by the attribute `result`. They share their launches."""
    return [Node(op, tuple(inputs), shape, dtype, attrs | {"result": at}) for at, (shape, dtype) in enumerate(types)]


def call_of(node: Node) -> Hashable:
    """What the results of one op have in common. For an op with a single result, it is the node."""
    if "result" not in node.attrs:
        return node
    return node.op, node.inputs, node.recomputed, *(x for x in node.attrs.items() if x[0] != "result")


def in_order(results: Iterable[Node], skip: Container[Node] = ()) -> list[Node]:
    """Every node that the results depend on, oldest first, which puts inputs before their readers.

    The nodes in `skip` are left out, with whatever only they read.
    """
    seen = {result for result in results if result not in skip}
    pending = list(seen)
    while pending:
        for source in pending.pop().inputs:
            if source not in seen and source not in skip:
                seen.add(source)
                pending.append(source)
    return sorted(seen, key=operator.attrgetter("serial"))
