"""A user's own kernel as a primitive."""

from collections.abc import Callable, Sequence
from typing import Any

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.ir.node import Kind, Node, Primitive


def _on_numpy(*arrays: Array, function: Callable[..., Array], **_: Any) -> Array:
    return function(*arrays)


def _derivative(
    g: Node, y: Node, *inputs: Node, gradient: Callable[..., Sequence[Node | None]] | None, **_: Any
) -> Sequence[Node | None]:
    if gradient is None:
        raise ModelError(f"{y.origin} has no gradient; register one, or freeze the weights that come before it")
    return gradient(g, y, *inputs)


# Its attributes are `function` and `gradient`, as above, and `source`, `name` and `scalars` for the launcher.
CUSTOM = Primitive("custom", Kind.OPAQUE, _on_numpy, _derivative)
