"""Finds the place in a model of each tensor of PEFT's adapter."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from claret.errors import InputError, suggest, warn
from claret.geometry import FLOAT32, Array
from claret.runtime.model.analysis.layers import EMBEDDINGS
from claret.runtime.model.formats.peft_folder import LowRank, PeftAdapter, scores_tokens
from claret.runtime.model.transforms.lora.parameters import Parameters, is_head

WRITER = "claret.writer"  # in the metadata of the adapters that claret writes

Places = Callable[[str], list[str]]


@dataclass(frozen=True)
class Placed:
    """An adapter under the model's own names.

    Attributes:
        changes: By module.
        tensors: By parameter, in PyTorch's layout: those that differ from the model's.
        weights: By weight, in the graph's layout: those for which PyTorch has no name.
    """

    changes: dict[str, LowRank]
    tensors: dict[str, Array]
    weights: dict[str, Array]


def place(adapter: PeftAdapter, parameters: Parameters, values: Mapping[str, Array]) -> Placed:
    """`values` are those of the model's weights."""
    places = _places_for(adapter, parameters)
    # Early versions of claret wrote no modules_to_save, and whole weights as the graph stores them.
    is_early = "modules_to_save" not in adapter.config
    is_own = is_early or WRITER in adapter.metadata
    changes = dict[str, LowRank]()
    tensors = dict[str, Array]()
    weights = dict[str, Array]()
    for module, change in adapter.layers.items():
        if not (names := places(f"{module}.weight")):
            _skip_or_refuse(module, change, parameters)
            continue
        if adapter.start and not change.is_embedding:
            change = _with_start_undone(adapter, module, names, parameters, values)
        modules = [name.removesuffix(".weight") for name in names]
        if not is_own and any(x.has_folded_norm for x in parameters.layers.get(modules[0], ())):
            raise InputError(
                f"the exporter has folded a BatchNorm into {module!r}, so PEFT's adapter does not fit it; merge the "
                "adapter before the export"
            )
        for own, up in zip(modules, _split(change.up, [parameters.widths[x] for x in modules]), strict=True):
            others = [] if is_own else [x for x in parameters.uses_of(own) if x not in changes]
            changes |= dict.fromkeys([own, *others], replace(change, up=up))
    if not changes:
        raise InputError(f"the adapter is only for {next(iter(adapter.layers))!r}, which the model lacks")
    for name, value in adapter.tensors.items():
        found = [x for x in places(name) if x in parameters.by_name]
        if (is_early and (name in values or not found)) or (is_own and not found and name in values):
            weights[name] = value
        elif found:
            tensors |= _changed_parts(name, value, found, parameters, values)
        elif not _is_pooler(name):
            raise InputError(
                f"the adapter replaces {name!r} (by modules_to_save or bias), but the model has no such weight; "
                + ("export the model with that head" if is_head(name) else suggest(name, parameters.by_name))
            )
    return Placed(changes, tensors, weights)


def lacks_own_floats(name: str, placed: Placed, parameters: Parameters) -> bool:
    """Whether a parameter cannot take its new value where it is: quantized, or tied to one that gets another."""
    value = placed.tensors[name]
    is_apart = (
        x not in placed.tensors or not np.array_equal(placed.tensors[x], value) for x in parameters.sharers(name)
    )
    return not parameters.by_name[name].is_plain or any(is_apart)


def whole_weights(placed: Placed, parameters: Parameters, values: Mapping[str, Array]) -> dict[str, Array]:
    """The new values of the weights that the adapter replaces."""
    weights = dict(placed.weights)
    for name, value in placed.tensors.items():
        parameter = parameters.by_name[name]
        if lacks_own_floats(name, placed, parameters) or parameter.weight not in values:
            raise InputError(
                f"the adapter replaces {name!r} (by modules_to_save or bias), but in the model that is quantized, "
                "computed, or stored as one with another weight"
            )
        if parameter.weight not in weights:
            weights[parameter.weight] = np.array(values[parameter.weight])
        parameter.view(weights[parameter.weight])[...] = value
    return weights


def _places_for(adapter: PeftAdapter, parameters: Parameters) -> Places:
    """A model may have been exported from inside the adapted one, or around it. Then all names differ alike."""

    def shift(removed: str, added: str) -> Places:
        def places(name: str) -> list[str]:
            found = parameters.places(added + name.removeprefix(removed)) if name.startswith(removed) else []
            return found or (parameters.places(name) if is_head(name) else [])

        return places

    ours = [x for x, (layer, *_) in parameters.layers.items() if layer.is_named and layer.kind not in EMBEDDINGS]
    outer = _shared_parents(adapter.layers)
    inner = _shared_parents(ours)
    if outer and any(module.startswith(outer[-1]) for module in ours):
        outer = []  # the model has that very parent
    options = [shift("", ""), *(shift(x, "") for x in outer), *(shift("", x) for x in inner)]
    return min(options, key=lambda places: sum(not places(f"{module}.weight") for module in adapter.layers))


def _shared_parents(modules: Iterable[str]) -> list[str]:
    """The parents that hold all the modules but the heads, from the outermost on, each with its dot."""
    paths = [module.split(".")[:-1] for module in modules if not is_head(module)]
    shared = itertools.takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False))
    return list(itertools.accumulate(f"{steps[0]}." for steps in shared))


def _is_pooler(name: str) -> bool:
    """An export of BERT's states leaves its pooler out, since they do not depend on it."""
    return ".pooler.dense." in f".{name}."


def _skip_or_refuse(module: str, change: LowRank, parameters: Parameters) -> None:
    if not _is_pooler(module):
        raise InputError(
            f"the adapter is for other layers than the model has, such as {module!r}; "
            + suggest(module, parameters.widths)
        )
    if change.up.any():
        warn(f"the model was exported without {module!r}, so that layer's adapter is not used")


def _split(value: Array, sizes: list[int]) -> list[Array]:
    """A packed layer's rows, by part. The last takes the rest, so that a wrong size shows there."""
    return np.split(value, np.cumsum(sizes[:-1], dtype=int)) if len(sizes) > 1 else [value]


def _with_start_undone(
    adapter: PeftAdapter, module: str, names: list[str], parameters: Parameters, values: Mapping[str, Array]
) -> LowRank:
    change = adapter.layers[module]
    parts = []
    for name in names:
        x = parameters.by_name.get(name)
        # PEFT would change an embedding along with a head that is tied to it.
        if not (x and x.is_plain and x.weight in values and len(x.shape) == 2) or scores_tokens(module):
            raise InputError(
                f"init_lora_weights={adapter.start!r} needs the layer's own floats, which the model lacks for "
                f"{module!r}; save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
            )
        matrix = x.view(values[x.weight]).astype(FLOAT32)
        parts.append(matrix.T if parameters.layers[name.removesuffix(".weight")][0].is_conv1d else matrix)
    weight = np.concatenate(parts)
    if weight.shape != (shape := (len(change.up), change.down.shape[1])):
        raise InputError(f"the adapter of {module!r} has the shape {list(shape)}, but the layer {list(weight.shape)}")
    return adapter.with_start_undone(change, weight)


def _changed_parts(
    name: str, value: Array, names: list[str], parameters: Parameters, values: Mapping[str, Array]
) -> dict[str, Array]:
    """PEFT saves an adapted embedding or head whole, though it has not changed."""
    changed = {}
    sizes = [parameters.by_name[x].shape[0] for x in names] if len(names) > 1 else []
    for own, part in zip(names, _split(value, sizes), strict=True):
        x = parameters.by_name[own]
        if part.shape != x.shape:
            raise InputError(
                f"the adapter replaces {name!r} (by modules_to_save or bias) with the shape {list(part.shape)}, but "
                f"the model has {list(x.shape)}"
            )
        stored_type = parameters.editor.model.weights[x.weight].dtype if x.is_plain and x.weight in values else None
        if not stored_type or not np.array_equal(x.view(values[x.weight]), part.astype(stored_type).astype(FLOAT32)):
            changed[own] = part
    return changed
