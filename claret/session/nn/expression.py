"""What a Tensor stands for: an ONNX op and its sources. It is written into a model, or lowered into a step's IR."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import DType
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.symbolic import current

Dims = tuple[int | str, ...]  # a dynamic axis is a name in a model, and a SymInt in a step
UNNAMED = "?"  # is in the name of each dynamic axis that the user has not named

# The kinds of expression that are no ONNX node.
INPUT = "input"
WEIGHT = "weight"
LATER_OUTPUT = "later output"  # of its source, an op that has several
IR_NODE = "IR node"

_serials = itertools.count()


@dataclass(eq=False)
class Scope:
    """The place of a module or a weight in the tree of modules, which gives it its path."""

    name: str = ""
    parent: Scope | None = None
    kind: str = ""  # without a name it is numbered, as "dense1" is; without a kind too, it adds nothing to a path


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextmanager
def inside(scope: Scope) -> Iterator[None]:
    """Credit the expressions that the block makes to a module."""
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@dataclass(eq=False)
class Trace:
    """The lowering of a loss, an update or a gradient. An op on one of its tensors is lowered at once."""

    context: Context
    nodes: dict[Expression, list[Node]] = field(default_factory=dict)
    loss_calls: list[tuple[Node, Any]] = field(default_factory=list)  # each inner loss's output, and how it read it
    random: np.random.Generator | None = None  # for the layers in a loss


@dataclass(eq=False, slots=True)
class Expression:
    op_type: str
    sources: tuple[Expression | None, ...]  # None for an input that is left out
    attributes: Mapping[str, Any]
    dims: Dims
    dtype: DType
    output_count: int = 1
    is_elementwise: bool = False  # whether it broadcasts its sources to its own shape
    declarations: Mapping[str, float] | None = None  # what its node states, that ONNX has no attribute for
    trace: Trace | None = None
    scope: Scope | None = field(default_factory=_scope.get)
    serial: int = field(default_factory=lambda: next(_serials))


def expressions_behind(results: Iterable[Expression]) -> list[Expression]:
    """The results and all that they are made from, each after its sources."""
    seen = set(results)
    pending = list(seen)
    while pending:
        fresh = [x for x in pending.pop().sources if x and x not in seen]
        seen.update(fresh)
        pending += fresh
    return sorted(seen, key=lambda expression: expression.serial)


def unknown_size() -> str:
    return f"{UNNAMED}{next(_serials)}"


def shape_text(dims: Iterable[int | str]) -> str:
    """A shape for a message. Formatting a symbolic size itself would tie the plan to its value."""
    return str(list(current(tuple(dims))))


def common_shape(*shapes: Dims) -> Dims:
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = [extent for extent in extents if extent != 1]
        numbers = [extent for extent in others if not isinstance(extent, str)]
        if any(extent != numbers[0] for extent in numbers[1:]):
            raise InputError(f"the shapes {' and '.join(map(shape_text, shapes))} do not broadcast")
        result.append((numbers or others or [1])[0])
    return tuple(reversed(result))
