"""The host's part of a graph: Python functions, and the copies between host and device."""

from collections.abc import Callable, Sequence

import numpy as np

from claret.geometry import OBJECT, Array, DType, Shape
from claret.runtime.ir.node import Kind, Node, Primitive

HOST_CALL = Primitive("host_call", Kind.HOST, lambda *arrays, function, **_: function(*arrays))
UNBOX = Primitive("unbox", Kind.HOST, lambda held, position, reason: held.item()[position])
UPLOAD = Primitive("upload", Kind.TRANSFER)
DOWNLOAD = Primitive("download", Kind.TRANSFER)


def host_call(
    function: Callable[..., Array],
    inputs: Sequence[Node],
    shape: Shape,
    dtype: DType,
    reason: str = "it is a Python function",
) -> Node:
    """A pure function of numpy arrays. It has no derivative. `reason` is what its placement says."""
    return Node(HOST_CALL, tuple(inputs), shape, dtype, {"function": function, "reason": reason})


def user_call(function: Callable[..., Array], inputs: Sequence[Node], shape: Shape, dtype: DType) -> Node:
    """A hook or a callback. It is no fallback, and no work moves ahead of it. One input must differ from run to run."""
    attrs = {"function": function, "reason": "it is the user's own function", "requested": True}
    return Node(HOST_CALL, tuple(inputs), shape, dtype, attrs, origin=None)


def host_results(
    function: Callable[..., Sequence[Array]], inputs: Sequence[Node], value: Callable[[Node], Array], reason: str
) -> list[Node]:
    """The results of a host function whose shapes depend on its data. `value` reads a node during the trace."""
    call = host_call(lambda *arrays: box(function(*arrays)), inputs, (), OBJECT, reason)
    described = host_call(lambda held: box(tuple((x.shape, x.dtype) for x in held.item())), [call], (), OBJECT, reason)
    return [unbox(call, at, shape, dtype) for at, (shape, dtype) in enumerate(value(described).item())]


def unbox(call: Node, position: int, shape: Shape, dtype: DType) -> Node:
    """One of the arrays that a host op has put in a box."""
    return Node(UNBOX, (call,), shape, dtype, {"position": position, "reason": call.attrs["reason"]})


def box(item: object) -> Array:
    """Any Python object as a tensor of rank 0."""
    held = np.empty((), OBJECT)
    held[()] = item
    return held
