"""The table of lowerings, by ONNX op type. Outside the default domain, the type has the domain in front."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from claret.runtime.ir import Node
from claret.runtime.lowering.values import Value

# Takes the Context, the node's inputs (None for one that is left out) and its attributes as keywords. An attribute
# that later became an input therefore arrives in one parameter either way. Several outputs are returned as a list.
Lowering = Callable[..., Value | list[Node] | list[Value]]
Route = Literal["primitives", "function", "numpy", "reference"]


@dataclass(frozen=True)
class Entry:
    lower: Lowering
    route: Route  # onto primitives, directly or through ONNX's function body; or to the host
    gradient: bool  # False also where it is zero almost everywhere, or there are no floats to have one


LOWERINGS: dict[str, Entry] = {}
CUSTOM_OPS: set[str] = set()  # those of them that a user has registered

_Function = TypeVar("_Function", bound=Lowering)


def lowers(*op_types: str, route: Route = "primitives", gradient: bool = True) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(op_types, Entry(function, route, gradient)))
        return function

    return register


def lower_directly(gradient: bool = True, /, **functions: Callable[..., Value]) -> None:
    """Register ops that need no context."""
    for op_type, function in functions.items():
        lowers(op_type, gradient=gradient)(_without_context(function))


def lower_without_gradient(**functions: Callable[..., Value]) -> None:
    lower_directly(False, **functions)


def _without_context(function: Callable[..., Value]) -> Lowering:
    return functools.wraps(function)(lambda _, *inputs, **attributes: function(*inputs, **attributes))


class UnsupportedError(Exception):
    """A lowering does not cover this form of its op. The tracer adds the node's name."""
