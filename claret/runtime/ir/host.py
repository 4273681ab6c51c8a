"""The host's part of a graph: Python functions, and the copies between host and device."""

from collections.abc import Callable, Sequence

from claret.geometry import Array, DType, Shape
from claret.runtime.ir.node import Kind, Node, Primitive

HOST_CALL = Primitive("host_call", Kind.HOST, lambda *arrays, function: function(*arrays))
UPLOAD = Primitive("upload", Kind.TRANSFER)
DOWNLOAD = Primitive("download", Kind.TRANSFER)


def host_call(function: Callable[..., Array], inputs: Sequence[Node], shape: Shape, dtype: DType) -> Node:
    """A pure function of numpy arrays. It has no derivative."""
    return Node(HOST_CALL, tuple(inputs), shape, dtype, {"function": function})
