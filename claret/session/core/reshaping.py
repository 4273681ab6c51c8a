"""Whether a graph still holds together when some of its weights get new shapes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from claret.errors import ClaretError, InputError
from claret.geometry import Array
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.model import Model


def with_new_shapes(model: Model, values: Mapping[str, Array], run: Callable[[Model], Mapping[str, Any]]) -> Model:
    """The model with these weights, and with the outputs that it now gives. `run` tries a model on numpy."""
    old = {name: model.weights[name].shape for name, x in values.items() if x.shape != model.weights[name].shape}
    change = "; ".join(
        f"the weight {name!r} has the shape {list(shape)}, but {list(values[name].shape)} came"
        for name, shape in old.items()
    )
    if any(len(shape) != values[name].ndim or not values[name].size for name, shape in old.items()):
        raise InputError(f"{change}; a weight keeps its rank, and cannot be empty")
    draft = model.with_weights(values)
    try:
        results = run(draft)
    except ClaretError as error:
        raise InputError(
            f"{change}, and the graph does not hold together with that: {error.__cause__ or error}"
        ) from error
    before, graph = run(model), draft.skeleton.graph
    keep_only(graph.value_info, lambda value: value.name in draft.weights)  # an exporter notes their origins there
    for value in graph.value_info:
        for declared, extent in zip(value.type.tensor_type.shape.dim, draft.weights[value.name].shape, strict=False):
            declared.dim_value = extent
    keep_only(graph.input, lambda value: value.name not in old)
    draft.skeleton.ir_version = max(draft.skeleton.ir_version, 4)
    for value in graph.output:
        if isinstance(now := results[value.name], np.ndarray):
            for declared, was, extent in zip(
                value.type.tensor_type.shape.dim, before[value.name].shape, now.shape, strict=False
            ):
                if declared.dim_value > 0 and was != extent:
                    declared.dim_value = extent
    return Model(draft.skeleton, draft.payloads)
