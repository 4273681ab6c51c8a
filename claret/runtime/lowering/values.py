"""What a name in a graph can hold: a tensor, a sequence of tensors, or None for an empty optional."""

from claret.runtime.ir import Node

Value = Node | tuple[Node, ...] | None


def tensor(value: Value) -> Node:
    if not isinstance(value, Node):
        raise TypeError(f"a tensor is needed, but {'an empty optional' if value is None else 'a sequence'} came")
    return value
