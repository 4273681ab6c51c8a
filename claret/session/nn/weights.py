"""A lazy source of weights, from which `build` takes each by its name."""

import copy
import fnmatch
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError, ModelError, suggest
from claret.geometry import Array, Shape
from claret.runtime.model.mapping import check_readable
from claret.runtime.model.payloads import raw_of
from claret.runtime.model.tensors import working_dtype
from claret.storage import Quantized


class Weights:
    """Values for the weights of a network, by name. Each is read when `build` needs it, and is not copied.

    So a mapped array stays mapped, and no array may change while the model is in use.

    Args:
        arrays: Any mapping. It may read or make an array only when it is asked for it. A matrix of 16-bit floats, or a
            `claret.storage.Quantized` one, stays that narrow until it trains.
        new: Patterns over the model's names, for weights that get first values whatever `arrays` holds.

    Example:
        >>> saved = nn.Weights({"net.fc.weight": np.ones((2, 4)), "net.old": np.ones(2)})
        >>> network = nn.build(rows, nn.Dense(2, bias=False, name="fc")(rows), weights=saved.scope("net"))
        >>> saved.unused()
        ['net.old']
    """

    def __init__(self, arrays: Mapping[str, ArrayLike], new: Sequence[str] | str = ()) -> None:
        if not isinstance(arrays, Mapping):
            raise InputError(f"weights must be a dict of arrays by name, but is {type(arrays).__name__}")
        self._arrays = arrays
        self._new = [new] if isinstance(new, str) else list(new)
        self._prefix = ""
        self._used: set[str] = set()

    def scope(self, path: str) -> Self:
        """The weights under a path, by the rest of their names. What is taken from there counts as used here too."""
        inner = copy.copy(self)
        vars(inner).update(_prefix=f"{self._prefix}{path}.")
        return inner

    def take(self, name: str, shape: Shape) -> Array | Quantized | None:
        """The values of a weight, in the type that they have. None if it is to be new.

        Raises:
            ModelError: It is missing, has another shape, or is not of floats.
        """
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in self._new):
            return None
        key = self._prefix + name
        if key not in self._arrays:
            raise ModelError(f"the weight {key!r} is missing; {suggest(key, self.unused() or self._arrays)}")
        value = self._arrays[key]
        array = value if isinstance(value, Quantized) else np.asarray(value)
        if array.shape != tuple(shape) or working_dtype(array.dtype).name not in ("float32", "float64"):
            raise ModelError(
                f"the weight {key!r} must be floats of shape {list(shape)}, but is {array.dtype}{list(array.shape)}"
            )
        check_readable(raw_of(array))
        self._used.add(key)
        return array

    def unused(self) -> list[str]:
        """The full names of the weights in this scope that nothing has taken."""
        return [key for key in self._arrays if key.startswith(self._prefix) and key not in self._used]
