"""The extents of a network's dynamic axes, which compute as numbers do."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from claret.session.nn.expression import Dims, unknown_size
from claret.symbolic import SymInt

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "truediv": "/", "pow": "**"}


# To a type checker it is an int, as a SymInt is.
class Size(int if TYPE_CHECKING else str):  # type: ignore[misc]
    """The extent of a dynamic axis in a network. It is the axis's name, and computes as the number will."""

    __array_ufunc__ = None
    _make: Callable[[], Any]

    def __new__(cls, name: str, make: Callable[[], Any]) -> Size:
        size: Size = super().__new__(cls, name)
        size._make = make
        return size

    @functools.cached_property
    def tensor(self) -> Any:
        """The scalar Tensor that computes it."""
        return self._make()

    def __neg__(self) -> int:
        return 0 - self


def _size_operator(operation: Callable[[Any, Any], Any], sign: str, is_reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if type(other) is str:
            return NotImplemented
        left, right = (other, self) if is_reflected else (self, other)

        def compute() -> Any:
            return operation(*(x.tensor if isinstance(x, Size) else x for x in (left, right)))

        is_size = isinstance(other, int | np.integer | Size) and sign not in ("/", "**")
        return Size(f"({left} {sign} {right})", compute) if is_size else compute()

    return method


for _name, _sign in _SIGNS.items():
    setattr(Size, f"__{_name}__", _size_operator(getattr(operator, _name), _sign, is_reflected=False))
    setattr(Size, f"__r{_name}__", _size_operator(getattr(operator, _name), _sign, is_reflected=True))


def dims_of(shape: Sequence[int | str | None]) -> Dims:
    """A shape as an expression holds it."""
    return tuple(
        unknown_size() if n is None else str(n) if isinstance(n, str) else n if isinstance(n, SymInt) else int(n)
        for n in shape
    )
