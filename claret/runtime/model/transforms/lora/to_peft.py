"""Writes a model's adapters as PEFT's folder, under the names that the PyTorch model has."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from claret.errors import warn
from claret.geometry import FLOAT32, Array
from claret.runtime.model import origins
from claret.runtime.model.analysis.layers import EMBEDDINGS
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import peft_folder
from claret.runtime.model.formats.peft_folder import LowRank, PeftAdapter, scores_tokens
from claret.runtime.model.formats.text_files import read_json
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.lora.from_peft import WRITER
from claret.runtime.model.transforms.lora.parameters import ATTACHED_HEAD, CLASSIFIERS, Parameters, is_from_builder
from claret.runtime.model.transforms.lora.record import adapters_of, changes_of

# By task: modules that transformers' class holds directly. What stands before them is an exporter's wrapper.
_TOP_MODULES = {
    "CAUSAL_LM": ("lm_head",),
    "SEQ_2_SEQ_LM": ("lm_head",),
    "SEQ_CLS": CLASSIFIERS,
    "TOKEN_CLS": CLASSIFIERS,
    "FEATURE_EXTRACTION": ("embeddings",),
}


@dataclass(frozen=True)
class Origin:
    """What is known of the PyTorch model."""

    family: str = ""  # transformers' model_type
    architecture: str = ""  # its class
    task: str | None = None  # PEFT's task_type
    config: Mapping[str, Any] = field(default_factory=dict)  # more of PEFT's settings


def write(
    folder: FilePath,
    model: Model,
    trained: Collection[str],
    origin: Origin | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`trained` names the weights that have changed beside the adapters."""
    origin = origin or Origin()
    parameters = Parameters(model, origin.family)
    changes = changes_of(model)
    config = {"task_type": origin.task, **origin.config, "lora_dropout": max(x.dropout for x in adapters_of(model))}
    wrapper = _wrapper_of(parameters, origin.task)
    # PEFT demands a classifier's whole head and gives it no adapter. An attached head it does not have at all.
    classifies = origin.task in ("SEQ_CLS", "TOKEN_CLS")
    tops = (ATTACHED_HEAD, *CLASSIFIERS) if classifies else (ATTACHED_HEAD,) if origin.task else ()
    head = [x for x in parameters.by_name if x.removeprefix(wrapper).partition(".")[0] in tops]
    head = [x for x in head if x.endswith((".weight", ".bias"))]
    if not all(parameters.by_name[x].is_plain for x in head) or all(f"{x}.weight" in head for x in changes):
        head = []
    if classifies and not head:
        mapping = {"base_model_class": origin.architecture, "parent_library": "transformers"}
        config |= {"task_type": None, "auto_mapping": mapping}

    names = [name for name, x in parameters.by_name.items() if x.weight in trained and x.is_plain and x.is_named]
    replaced = [x.removesuffix(".weight") for x in names if _is_replaced_whole(x, parameters, changes)]
    names += [f"{module}.bias" for module in replaced if f"{module}.bias" in parameters.by_name]
    tensors = {name: _value_of(name, parameters, model) for name in (*names, *head)}
    for module in [module for module in changes if f"{module}.weight" in head]:
        change = changes.pop(module)
        tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + change.scale * change.up @ change.down
    config["modules_to_save"] = [module.removeprefix(wrapper) for module in replaced] or None
    config["fan_in_fan_out"] = any(x.is_conv1d for module in changes for x in parameters.layers.get(module, ()))

    covered = {parameters.by_name[name].weight for name in tensors}
    covered |= {name for x in adapters_of(model) for name in (x.down, x.up)}
    rest = {name: model.values(name) for name in trained if name in model.weights and name not in covered}
    _warn_of_unknown_names([*(x for x in changes if not _fits_peft(x, parameters)), *rest])
    layers = {x.removeprefix(wrapper): change for x, change in _pytorch_layers(changes, parameters).items()}
    tensors = {x.removeprefix(wrapper): value for x, value in _pytorch_tensors(tensors, parameters).items()}
    adapter = PeftAdapter(layers, tensors | rest, config, {WRITER: "claret", **(metadata or {})})
    peft_folder.write(folder, adapter, [module.removeprefix(wrapper) for module in parameters.layers])


def origin_beside(model: Model, source: origins.Origin) -> Origin:
    """The family, for a graph of onnxruntime-genai's builder. It gives every family the names of a Llama."""
    if not is_from_builder(model):
        return Origin()
    if (file := source.settings_file("config.json")) and (family := read_json(file).get("model_type")):
        return Origin(family)
    if file := source.settings_file("genai_config.json"):
        return Origin(read_json(file).get("model", {}).get("type", ""))
    warn("no config.json beside the model names its family, so the adapter has a Llama's names, which PEFT may lack")
    return Origin()


def _wrapper_of(parameters: Parameters, task: str | None) -> str:
    tops = "|".join(_TOP_MODULES.get(task or "", ()))
    named = (module for module, layers in parameters.layers.items() if layers[0].is_named and tops)
    found = (re.match(rf"(.*?\.)??({tops})(\.|$)", module) for module in named)
    return next((match[1] or "" for match in found if match), "")


def _is_replaced_whole(name: str, parameters: Parameters, changes: Collection[str]) -> bool:
    """Whether to list its module in modules_to_save. PEFT loads any other tensor into the base model's own."""
    module = name.removesuffix(".weight")
    return scores_tokens(module) and module in parameters.layers and module not in changes


def _value_of(name: str, parameters: Parameters, model: Model) -> Array:
    parameter = parameters.by_name[name]
    return parameter.view(model.values(parameter.weight)).astype(FLOAT32)


def _fits_peft(module: str, parameters: Parameters) -> bool:
    if not (layers := parameters.layers.get(module)) or not parameters.has_pytorchs_layers:
        return False
    layer = layers[0]
    is_grouped = layer.op.attributes.get("group", 1) > 1  # PEFT's first matrix reads every group
    return layer.is_named and not (layer.has_folded_norm or is_grouped or parameters.uses_of(module)[1:])


def _warn_of_unknown_names(names: list[str]) -> None:
    if names:
        warn(
            f"{len(names)} of the adapter's layers and weights, such as {names[0]!r}, have no known counterpart in "
            "PEFT; claret loads this adapter whole, but PEFT will not"
        )


def _pytorch_layers(changes: Mapping[str, LowRank], parameters: Parameters) -> dict[str, LowRank]:
    """The adapters of a packed layer's parts become one, in which zeros keep each to its own rows."""
    layers = {}
    for name in dict.fromkeys(parameters.pytorch_name(f"{module}.weight") for module in changes):
        modules = [x.removesuffix(".weight") for x in parameters.places(name)]
        widths = [parameters.widths[module] for module in modules]
        terms = []
        for at, module in enumerate(modules):
            if change := changes.get(module):
                margins = [(sum(widths[:at]), sum(widths[at + 1 :])), *[(0, 0)] * (change.up.ndim - 1)]
                is_embedding = any(layer.kind in EMBEDDINGS for layer in parameters.layers.get(module, ()))
                terms.append(replace(change, up=np.pad(change.up, margins), is_embedding=is_embedding))
        layers[name.removesuffix(".weight")] = LowRank.sum(terms)
    return layers


def _pytorch_tensors(tensors: Mapping[str, Array], parameters: Parameters) -> dict[str, Array]:
    packed = {}
    for name in dict.fromkeys(map(parameters.pytorch_name, tensors)):
        places = parameters.places(name)
        parts = [tensors[x] if x in tensors else _value_of(x, parameters, parameters.editor.model) for x in places]
        packed[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
    return packed
