"""What a model records of its LoRA adapters, and their values as the change to each module."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from claret.errors import InputError, suggest
from claret.geometry import FLOAT32, Array
from claret.runtime.model.formats.peft_folder import LowRank
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor

_METADATA = "claret.lora"


@dataclass(frozen=True)
class Adapter:
    """The names of a layer's result before and after it, and of its two matrices."""

    base: str
    result: str
    down: str
    up: str
    scale: float
    module: str = ""  # PyTorch's name for the layer
    columns: Sequence[int] = ()  # the first and the end, where it serves one part of a packed layer
    whole: str = ""  # and then the stem of the names that one adapter for that whole layer has
    dropout: float = 0.0


def adapters_of(model: Model) -> list[Adapter]:
    entries = json.loads(model.metadata.get(_METADATA, "[]"))
    return [Adapter(**entry) for entry in entries if entry["base"] in model.structure.producers]


def record_adapters(editor: Editor, adapters: Sequence[Adapter]) -> None:
    editor.set_metadata(_METADATA, json.dumps(list(map(asdict, adapters))) if adapters else None)


def stacks_of(model: Model) -> dict[str, list[list[Adapter]]]:
    """For each module, and each use of it that has matrices of its own: the adapters that add up there."""
    adapters = adapters_of(model)
    stacks = defaultdict[tuple[str, str], list[Adapter]](list)
    results = {x.base: x.result for x in adapters}
    for x in adapters:
        outermost = x.base
        while results[outermost] in results:
            outermost = results[outermost]
        stacks[x.module or x.down.removesuffix(".lora_A"), outermost].append(x)
    found = defaultdict[str, dict[str, list[Adapter]]](dict)
    for (module, _), stack in stacks.items():
        found[module][stack[0].up] = stack  # the branches of an If share theirs
    return {module: list(uses.values()) for module, uses in found.items()}


def changes_of(model: Model) -> dict[str, LowRank]:
    """What the model's adapters add to each module's weight."""

    def change(x: Adapter) -> LowRank:
        down, up = (_flip(model.values(name).astype(FLOAT32)) for name in (x.down, x.up))
        return LowRank(down, up, x.scale)

    changes = {}
    for module, stacks in stacks_of(model).items():
        first, *others = (LowRank.sum(list(map(change, stack))) for stack in stacks)
        if not all(np.array_equal(x.down, first.down) and np.array_equal(x.up, first.up) for x in others):
            raise InputError(
                f"each use of {module!r} has an adapter of its own, but PEFT has one for a module; "
                "save them as safetensors"
            )
        changes[module] = first
    return changes


def values_for(changes: Mapping[str, LowRank], model: Model) -> dict[str, Array]:
    """The values that make the model's adapters add these changes, and its other adapters nothing."""
    stacks = stacks_of(model)
    values = dict[str, Array]()
    if strays := [module for module in changes if module not in stacks]:
        advice = suggest(strays[0], stacks) if stacks else "open it with `lora=`"
        raise InputError(f"the model has no adapter for {strays[0]!r}; {advice}")
    for module, uses in stacks.items():
        for stack in uses:
            if module in changes:
                values |= _spread(changes[module], stack, module, model)
            else:
                values |= {x.up: np.zeros(model.weights[x.up].shape, FLOAT32) for x in stack}
    return values


def _spread(change: LowRank, stack: list[Adapter], module: str, model: Model) -> dict[str, Array]:
    values = dict[str, Array]()
    start = 0
    for x in stack:
        up_shape = model.weights[x.up].shape
        part = change.components(start, up_shape[0 if len(up_shape) == 2 else 1])
        start += part.rank
        values |= {x.down: _flip(part.down), x.up: _flip(part.up * (part.scale / (x.scale or 1)))}
    if start < change.rank:
        raise InputError(f"the adapter of {module!r} needs a rank of {change.rank}, but the model's has {start}")
    for name, value in values.items():
        if value.shape != (shape := model.weights[name].shape):
            raise InputError(
                f"the adapter of {module!r} has the shape {list(value.shape)}, where {name!r} has {list(shape)}"
            )
    return values


def _flip(matrix: Array) -> Array:
    """Convert between PyTorch's layout and a MatMul's. A convolution's is the same in both."""
    return matrix.T if matrix.ndim == 2 else matrix
