"""Made-up inputs, for the tools that must run a model without the user's data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from claret.errors import InputError, suggest
from claret.geometry import OBJECT, Shape
from claret.runtime.model.model import Model
from claret.runtime.model.tensors import TensorSpec, working_dtype


def sample_inputs(model: Model, shapes: Mapping[str, Shape] | None = None, seed: int = 0) -> dict[str, Any]:
    """Floats are random. Integers are 0, which any table has a row for, or 1 in a mask. Dynamic axes have extent 1,
    unless `shapes` gives an input's shape or, as a tuple of one, the extent of a named axis.
    """
    given = dict(shapes or {})
    random = np.random.default_rng(seed)
    axes = [extent for spec in model.inputs for extent in spec.shape or () if isinstance(extent, str)]
    known = list(dict.fromkeys([*(spec.name for spec in model.inputs), *axes]))
    for name, shape in list(given.items()):
        if name not in known:
            raise InputError(f"the model has no input or dynamic axis {name!r}; {suggest(name, known)}")
        declared = next((spec.shape or () for spec in model.inputs if spec.name == name), ())
        for axis, extent in zip(declared, shape, strict=False):
            if isinstance(axis, str):
                given.setdefault(axis, (extent,))
    return {spec.name: _sample(spec, given, random) for spec in model.inputs if not spec.optional}


def _sample(spec: TensorSpec, given: Mapping[str, Shape], random: np.random.Generator) -> Any:
    if spec.kind == "map":
        return {}
    declared = (given.get(n, (1,))[0] if isinstance(n, str) else 1 if n is None else n for n in spec.shape or ())
    shape = given.get(spec.name, tuple(declared))
    dtype = working_dtype(spec.dtype)
    if dtype.kind == "f":
        array = np.asarray(random.random(shape), dtype)
    else:
        array = np.full(shape, "" if dtype == OBJECT else "mask" in spec.name.lower(), dtype)
    return array if spec.kind == "tensor" else [array]
