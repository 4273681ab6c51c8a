"""A network's inputs, and the Model that is built from them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from claret.errors import InputError, warn
from claret.runtime.model.model import Model
from claret.session.nn.attention import KVCache
from claret.session.nn.expression import INPUT, Expression
from claret.session.nn.sizes import dims_of
from claret.session.nn.tensor import Tensor, expression_of
from claret.session.nn.weights import Weights
from claret.session.nn.writer import write_model


def Input(name: str, shape: Sequence[int | str | None], dtype: DTypeLike = np.float32) -> Tensor:
    """An input of a model that is being built.

    Args:
        name: The model will have it.
        shape: With the batch axis. A string is a dynamic axis, and None in first place is the one called "batch".
        dtype: Its type.

    Example:
        >>> nn.Input("image", (None, 3, 8, 8)).shape
        ('batch', 3, 8, 8)
    """
    if not all(
        isinstance(extent, str | None) or (isinstance(extent, int | np.integer) and extent >= 0) for extent in shape
    ):
        raise InputError(f"a shape holds numbers, names and None, but the input {name!r} has {list(shape)}")
    dims = dims_of(["batch" if extent is None and not at else extent for at, extent in enumerate(shape)])
    return Tensor(Expression(INPUT, (), {"name": name}, dims, np.dtype(dtype)))


def build(
    inputs: Tensor | Sequence[Tensor],
    outputs: Tensor | Mapping[str, Tensor],
    seed: int = 0,
    *,
    weights: Weights | Mapping[str, ArrayLike] | None = None,
    caches: Sequence[KVCache] = (),
) -> Model:
    """Make a `Model` of the work between some inputs and outputs. It declares its weights, modules and caches.

    Args:
        inputs: One `Input`, or several.
        outputs: Tensors by name. A lone one is called "output".
        seed: Fixes the first weights.
        weights: The values of all weights, by name. They are not copied. Those of a dict that go unused get a warning.
        caches: Each adds its inputs and outputs.

    Raises:
        InputError: An output needs an input that is not listed.
        ModelError: One of `weights` is missing, or has another shape.

    Example:
        >>> nn.build(rows, nn.Dense(2)(rows))
        <Model rows[batch, 4] -> output[batch, 2], 10 parameters>
    """
    given = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if not all(isinstance(x, Tensor) and expression_of(x).op_type == INPUT for x in given):
        raise InputError("inputs must be tensors that nn.Input has made")
    is_taken = any(expression_of(x).attributes["name"] == "output" for x in given)
    results = named_outputs(outputs, "result" if is_taken else "output")
    pairs: dict[Tensor, str] = {}
    for cache in caches:
        if not cache.present:
            raise InputError(f"no attention uses the cache {cache.name!r}")
        if twice := [name for name in cache.present if name in results]:
            raise InputError(f"the name {twice[0]!r} is used twice")
        given += cache.past.values()
        results |= cache.present
        pairs |= dict(zip(cache.past.values(), cache.present, strict=True))
    source = weights if weights is None or isinstance(weights, Weights) else Weights(weights)
    model = write_model(given, results, seed, weights=source, caches=pairs)
    if source and source is not weights and (unused := source.unused()):
        warn(f"the model does not use {len(unused)} of the weights: {', '.join(unused[:8])}")
    return model


def named_outputs(outputs: Tensor | Mapping[str, Tensor], default: str = "output") -> dict[str, Tensor]:
    results = dict(outputs) if isinstance(outputs, Mapping) else {default: outputs}
    if not results or not all(isinstance(x, Tensor) for x in results.values()):
        raise InputError(f"outputs must be a tensor, or a dict of tensors by name, but is {outputs!r}")
    return results
