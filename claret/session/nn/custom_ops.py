"""Users' own ops: an OpenCL kernel, a numpy version and, if they are to train, a gradient."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from claret.errors import InputError
from claret.geometry import Array, Shape
from claret.runtime.ir import Node
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.lowering.registry import CUSTOM_OPS, LOWERINGS, lower_directly
from claret.session.nn import tracing
from claret.session.nn.tensor import Tensor


@dataclass(frozen=True, eq=False)
class CustomKernel:
    """One function of tensors, for `register_op`. Each callable here also gets the node's attributes, as keywords.

    Args:
        numpy: The function on arrays.
        source: OpenCL C. Its kernel takes a pointer to each row-major input, one to the result, the result's size as an
            `int`, and then the `scalars`. There is a work-item for each element, and some to spare.
        name: The kernel's, in `source`.
        result: Gives the result's shape and type from the inputs, which have a `shape` and a `dtype`. By default the
            result is like the first.
        scalars: Gives numpy scalars from the inputs.
        gradient: Gets the result's gradient, the result and the inputs, and returns a gradient or None for each input.
            It computes with `claret.nn`, and by calling kernels like this one.

    Example:
        >>> cube = claret.CustomKernel(lambda x: x**3, gradient=lambda g, y, x: [3 * g * x * x])
    """

    numpy: Callable[..., Array]
    source: str = ""
    name: str = ""
    result: Callable[..., tuple[Sequence[int], DTypeLike]] | None = None
    scalars: Callable[..., Sequence[np.generic]] | None = None
    gradient: Callable[..., Sequence[Tensor | None]] | None = None

    def __post_init__(self) -> None:
        if not callable(self.numpy) or bool(self.source) != bool(self.name):
            raise InputError("a CustomKernel needs a numpy function and, for OpenCL, both a source and a kernel's name")

    def __call__(self, *inputs: Tensor, **attributes: Any) -> Tensor:
        """Apply the kernel inside a gradient, a loss or an update. A network applies it by `nn.op`."""
        return tracing.apply(functools.partial(_lower, self, **attributes), *inputs)


def _lower(kernel: CustomKernel, /, *inputs: Node, **attributes: Any) -> Node:
    shape, dtype = kernel.result(*inputs, **attributes) if kernel.result else (inputs[0].shape, inputs[0].dtype)
    scalars = tuple(kernel.scalars(*inputs, **attributes)) if kernel.scalars else ()
    if strays := [value for value in scalars if not isinstance(value, np.generic)]:
        raise InputError(f"a kernel's scalars need a size, as np.float32 or np.int32 give, but one is {strays[0]!r}")
    attrs = {
        "function": functools.partial(_compute, functools.partial(kernel.numpy, **attributes), tuple(shape)),
        "gradient": kernel.gradient and functools.partial(_gradients, functools.partial(kernel.gradient, **attributes)),
        "source": kernel.source,
        "name": kernel.name,
        "scalars": scalars,
    }
    return Node(CUSTOM, inputs, tuple(shape), np.dtype(dtype), attrs)


def _compute(function: Callable[..., Array], shape: Shape, *arrays: Array) -> Array:
    result = np.asarray(function(*arrays))
    if result.shape != shape:
        raise InputError(f"a custom op's numpy function must give the shape {list(shape)}, not {list(result.shape)}")
    return result


def _gradients(gradient: Callable[..., Sequence[Tensor | None]], g: Node, y: Node, *inputs: Node) -> list[Node | None]:
    trace = tracing.new_trace()
    found = gradient(*(tracing.wrap(trace, x) for x in (g, y, *inputs)))
    nodes = [None if x is None else tracing.unwrap(trace, x) for x in ([found] if isinstance(found, Tensor) else found)]
    if len(nodes) != len(inputs) or any(by and by.shape != x.shape for by, x in zip(nodes, inputs, strict=True)):
        shapes = [list(x.shape) for x in inputs]
        raise InputError(f"the gradient of {y.origin} must give None or a tensor for each of the shapes {shapes}")
    return nodes


def register_op(op_type: str, kernel: CustomKernel, domain: str = "") -> None:
    """Let every later session run the nodes of this type and domain.

    Example:
        >>> claret.register_op("Cube", claret.CustomKernel(lambda x: x**3), domain="example")
    """
    name = f"{domain}.{op_type}" if domain not in ("", "ai.onnx") else op_type
    if not isinstance(kernel, CustomKernel):
        raise InputError(f"kernel must be a claret.CustomKernel, but is {type(kernel).__name__}")
    if name in LOWERINGS and name not in CUSTOM_OPS:
        raise InputError(f"claret already has the op {name}; give yours a domain of its own")
    CUSTOM_OPS.add(name)
    # Even without a gradient: a step then fails with the node's name, rather than leaving weights behind.
    lower_directly(**{name: functools.partial(_lower, kernel)})
