"""Plans take and give only tensors, so a sequence passes as one tensor for each item and an empty one that marks it.

Strings and maps are tensors of Python objects.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import TypeVar

from claret.geometry import DType

_Tensor = TypeVar("_Tensor")


class TypedMap(dict[object, object]):
    """A map input. It knows the type of its values even when it is empty."""

    def __init__(self, entries: Mapping[object, object], dtype: DType) -> None:
        super().__init__(entries)
        self.dtype = dtype


def flatten(values: Mapping[str, _Tensor | tuple[_Tensor, ...] | None], marker: _Tensor) -> dict[str, _Tensor]:
    flat: dict[str, _Tensor] = {}
    for name, value in values.items():
        if isinstance(value, tuple):
            flat |= {f"{name}\0": marker} | {f"{name}\0{at}": item for at, item in enumerate(value)}
        elif value is not None:
            flat[name] = value
    return flat


def unflatten(names: Iterable[str], flat: Mapping[str, _Tensor]) -> dict[str, _Tensor | tuple[_Tensor, ...] | None]:
    def items(name: str) -> tuple[_Tensor, ...]:
        keys = itertools.takewhile(flat.__contains__, (f"{name}\0{at}" for at in itertools.count()))
        return tuple(flat[key] for key in keys)

    return {name: items(name) if f"{name}\0" in flat else flat.get(name) for name in names}
