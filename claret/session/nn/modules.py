"""Modules, whose attributes' names make up the paths of their weights, and the weights themselves."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from claret.errors import InputError
from claret.geometry import Array, DType, Shape
from claret.runtime.model.declarations import Role
from claret.session.core.options import check_whole
from claret.session.nn.expression import WEIGHT, Expression, Scope, inside
from claret.session.nn.tensor import Tensor, expression_of

Initial = ArrayLike | Callable[[np.random.Generator, Shape], ArrayLike]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", covariant=True)


class _HasForward(Protocol[_Arguments, _Result]):
    def forward(self, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result: ...


class Module:
    """The base of a network's parts. A subclass keeps its parts as attributes, and calls them in `forward`.

    The attributes' names make up the weights' names, as in PyTorch. An attribute may be a module, a layer, a
    `parameter`, or a list or dict of them. One that has two places is named after the first.

    Example:
        >>> class Block(nn.Module):
        ...     def __init__(self):
        ...         self.layers = [nn.Dense(4, bias=False), nn.Dense(4, bias=False)]
        ...
        ...     def forward(self, x):
        ...         return x + self.layers[1](nn.relu(self.layers[0](x)))
        >>> list(nn.build(rows, Block()(rows)).weights)
        ['layers.0.weight', 'layers.1.weight']
    """

    @functools.cached_property
    def _scope(self) -> Scope:
        return Scope()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _adopt(self, name, value)

    def __call__(
        self: _HasForward[_Arguments, _Result], *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> _Result:
        assert isinstance(self, Module)
        for name, value in list(vars(self).items()):  # a list may have grown since it was assigned
            _adopt(self, name, value)
        with inside(self._scope):
            return self.forward(*arguments, **keywords)


class Container:
    """Holds modules as a list does, and so has no place of its own among them."""

    layers: Sequence[Any]


def parameter(
    shape: Sequence[int],
    initial: Initial = 0.0,
    *,
    name: str | None = None,
    trainable: bool = True,
    dtype: DTypeLike = np.float32,
) -> Tensor:
    """A weight of its own, such as a class token.

    Args:
        shape: Its fixed shape.
        initial: Its first values, or a function of a numpy `Generator` and the shape that draws them.
        name: By default that of the module's attribute that holds it.
        trainable: If false it is a buffer, which is saved and loaded, but trains only if `trainable=` names it.
        dtype: A type of floats.

    Example:
        >>> nn.build(rows, rows * nn.parameter([4], 1.0, name="gain"))
        <Model rows[batch, 4] -> output[batch, 4], 4 parameters>
    """
    if np.dtype(dtype).kind != "f":
        raise InputError(f"a parameter holds floats, not {np.dtype(dtype)}; nn.constant takes any type")
    extents = tuple(check_whole("each extent of a parameter", extent, 1) for extent in shape)
    role = Role.PARAMETER if trainable else Role.BUFFER
    return new_weight(Scope(name or "", kind="parameter"), extents, np.dtype(dtype), initial, role)


def new_weight(scope: Scope, shape: Shape, dtype: DType, initial: Initial, role: Role) -> Tensor:
    """A weight gets its values only when a model is written, and only if no source has them."""

    def initialize(random: np.random.Generator) -> Array:
        values = np.asarray(initial(random, shape) if callable(initial) else initial)
        try:
            return np.broadcast_to(values, shape).astype(dtype)
        except ValueError:
            raise InputError(f"a weight of shape {list(shape)} cannot start from {list(values.shape)}") from None

    return Tensor(Expression(WEIGHT, (), {"initialize": initialize, "role": role}, shape, dtype, scope=scope))


def _adopt(parent: Module, name: str, value: object, prefix: str = "") -> None:
    """Give the modules and weights in `value` their places under `parent`, unless they have one."""
    if isinstance(value, Container):
        value = value.layers
    if isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            _adopt(parent, str(key), item, f"{prefix}{name}.")
        return
    scope = _scope_of(value)
    if not scope or scope.parent:
        return
    ancestor = home = _scope_of(parent)
    while ancestor and ancestor is not scope:
        ancestor = ancestor.parent
    if not ancestor:  # else a part only refers back to its owner
        scope.name = prefix + (scope.name or name)
        scope.parent = home


def _scope_of(value: object) -> Scope | None:
    if isinstance(value, Tensor) and expression_of(value).op_type == WEIGHT:
        return expression_of(value).scope
    return value._scope if isinstance(value, Module) else None  # noqa: SLF001
