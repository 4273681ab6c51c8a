"""Whether a graph still holds together when some of its weights get new shapes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from claret.errors import ClaretError, InputError
from claret.geometry import Array
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor


def with_new_shapes(model: Model, values: Mapping[str, Array], run: Callable[[Model], Mapping[str, Any]]) -> Model:
    """The model with these weights, and with the outputs that it now gives. `run` tries a model on numpy."""
    old = {name: model.weights[name].shape for name, x in values.items() if x.shape != model.weights[name].shape}
    change = "; ".join(
        f"the weight {name!r} has the shape {list(shape)}, but {list(values[name].shape)} came"
        for name, shape in old.items()
    )
    if any(len(shape) != values[name].ndim or not values[name].size for name, shape in old.items()):
        raise InputError(f"{change}; a weight keeps its rank, and cannot be empty")
    changed = model.with_weights(values)
    try:
        results = run(changed)
    except ClaretError as error:
        raise InputError(
            f"{change}, and the graph does not hold together with that: {error.__cause__ or error}"
        ) from error
    before = run(model)
    editor = Editor(model)
    keep_only(editor.graph.value_info, lambda value: value.name in model.weights)  # which notes their origins
    for name in values:
        editor.set_weight(name, changed.values(name).astype(model.weights[name].dtype, copy=False))
    for value in editor.graph.output:
        if isinstance(now := results[value.name], np.ndarray):
            for declared, was, extent in zip(
                value.type.tensor_type.shape.dim, before[value.name].shape, now.shape, strict=False
            ):
                if declared.dim_value > 0 and was != extent:
                    declared.dim_value = extent
    return editor.finish(prune=False)
