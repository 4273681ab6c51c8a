"""The table of lowerings, by ONNX op type."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from claret.runtime.ir import Node

# Takes the Context, the node's inputs (None for one that is left out) and its attributes as keywords. An attribute
# that later became an input therefore arrives in one parameter either way.
Lowering = Callable[..., Node | Sequence[Node]]
LOWERINGS: dict[str, Lowering] = {}

_Function = TypeVar("_Function", bound=Lowering)


def lowers(*op_types: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        LOWERINGS.update(dict.fromkeys(op_types, function))
        return function

    return register


def lower_directly(**functions: Callable[..., Node]) -> None:
    """Register ops that need no context."""
    for op_type, function in functions.items():
        LOWERINGS[op_type] = _without_context(function)


def _without_context(function: Callable[..., Node]) -> Lowering:
    return lambda _, *inputs, **attributes: function(*inputs, **attributes)


class UnsupportedError(Exception):
    """A lowering does not cover this form of its op. The tracer adds the node's name."""
