"""A session's files of weights: safetensors under the graph's own names, PEFT's folder, or llama.cpp's LoRA file."""

import json
import os
from collections.abc import Mapping

from claret.errors import InputError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import peft_folder, pretrained, safetensors_file
from claret.runtime.model.formats.gguf.container import is_gguf
from claret.runtime.model.formats.peft_folder import PeftAdapter
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.lora import from_peft
from claret.runtime.model.transforms.lora.parameters import Parameters
from claret.runtime.model.transforms.lora.record import adapters_of, values_for
from claret.runtime.model.transforms.ties import ties_in

_SCALES = "claret.lora_scales"


def to_bytes(weights: Mapping[str, Array], model: Model) -> bytes:
    return safetensors_file.to_bytes(weights, {_SCALES: json.dumps({x.up: x.scale for x in adapters_of(model)})})


def read_adapter(path: FilePath, model: Model) -> PeftAdapter:
    """PEFT's folder, or llama.cpp's file, whose layout depends on the model's family."""
    if not is_gguf(path):
        return peft_folder.read(path)
    adapter: PeftAdapter = pretrained.architectures("gguf_weights").read_adapter(path, model)
    return adapter


def read_weights(source: FilePath | bytes, model: Model, current: Mapping[str, Array]) -> dict[str, Array]:
    """The values under the model's names, given its `current` ones. An adapter keeps the strength that it had."""
    if not isinstance(source, bytes) and is_gguf(source):
        return _read_peft(source, model, current)
    if not isinstance(source, bytes) and os.path.isdir(source):
        source = peft_folder.weights_file(source)
    values = safetensors_file.read(source)
    adapters = adapters_of(model)
    if not isinstance(source, bytes) and any(map(peft_folder.is_matrix, values.keys() - model.weights.keys())):
        return _read_peft(source, model, current)
    if any(".lora_" in name for name in values):
        _check_ties(values, model)
    scales = json.loads(safetensors_file.metadata(source).get(_SCALES, "{}"))
    for x in adapters:
        if f"{x.whole}.lora_B" in values and x.up not in values:
            values[x.down] = values[f"{x.whole}.lora_A"]
            values[x.up] = values[f"{x.whole}.lora_B"][:, slice(*x.columns)]
    for x in {x.up: x for x in adapters}.values():
        if x.up in values and x.scale and scales.get(x.up, x.scale) != x.scale:
            values[x.up] = values[x.up].astype(FLOAT32) * (scales[x.up] / x.scale)
    split = {f"{x.whole}.lora_{side}" for x in adapters if x.whole for side in "AB"}
    return {name: x for name, x in values.items() if name not in split}


def _check_ties(values: Mapping[str, Array], model: Model) -> None:
    """An adapter that was trained with a tie holds both of its weights."""
    for tie in ties_in(model):
        if len(held := values.keys() & set(tie.names)) == 1:
            raise InputError(
                f"the adapter trained {held.pop()!r} alone, but this session ties {tie.original!r} to {tie.copy!r}; "
                "open it with tie_weights=False"
            )


def _read_peft(file: FilePath, model: Model, current: Mapping[str, Array]) -> dict[str, Array]:
    adapter = read_adapter(file, model)
    parameters = Parameters(model)
    placed = from_peft.place(adapter, parameters, current)
    try:
        matrices = values_for(placed.changes, model)
    except InputError as error:
        if not adapter.start:
            raise
        raise InputError(f"{error}; init_lora_weights={adapter.start!r} takes twice the rank r") from error
    return matrices | from_peft.whole_weights(placed, parameters, current)
