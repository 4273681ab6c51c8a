"""A model's settings and weights as a GGUF file shall hold them, and its adapters as llama.cpp's LoRA file."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from claret.errors import InputError, warn
from claret.geometry import FLOAT32, Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.gguf import lora_file
from claret.runtime.model.formats.gguf.container import Entry, Stored
from claret.runtime.model.formats.gguf.layouts import BY_MODEL_TYPE, EMBEDDING, HEAD, POSITIONS, Layout
from claret.runtime.model.formats.peft_folder import PeftAdapter
from claret.runtime.model.formats.pretrained import CONFIG
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.lora.record import adapters_of, changes_of, stacks_of
from claret.session.architectures import llama, loading, saving
from claret.session.architectures.rotary import FULL, SLIDING
from claret.storage import STORAGE_TYPES, Quantized, StorageType, storage_type

# An adapter's changes are mostly smaller than a step of 4 to 6 bits, so rounding to those would undo them.
_CHANGED = STORAGE_TYPES["Q8_0"]
_CHUNK = 1 << 18  # values that get their noise at once


def complete_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of config.json in today's spelling, with all defaults filled in."""
    family, name = loading.find_class(settings, CONFIG)
    if settings["model_type"] not in BY_MODEL_TYPE or not name.endswith(("ForCausalLM", "LMHeadModel")):
        raise InputError(f"GGUF is for the language models of {', '.join(BY_MODEL_TYPE)}, but this is a {name}")
    config = family.read_config(settings, CONFIG)
    complete = dataclasses.asdict(config) | {"model_type": settings["model_type"]}
    if isinstance(config, llama.Config):
        layers = range(config.num_hidden_layers)
        complete["layer_types"] = list(map(config.layer_type, layers))
        complete["no_rope_layers"] = [int(config.has_rope(layer)) for layer in layers]
        complete["rope_parameters"] = {kind: config.rope_settings(kind) for kind in (FULL, SLIDING)}
    if "hidden_activation" in complete:  # Gemma's name for it
        del complete["hidden_act"]
    return complete


class GgufWeights:
    """A model's weights, with its adapters merged. Nothing is computed until an entry is fetched.

    Args:
        storage: A type for all matrices. By default one that has not changed keeps its bytes, and the others
            keep the type that they came in, or in a quantized model take 8 bits.
    """

    def __init__(self, model: Model, storage: str | None = None) -> None:
        self._asked = storage_type(storage) if storage else None
        if self._asked and not self._asked.can_encode:
            raise InputError(
                f"claret cannot quantize to {self._asked.name}; write float16, and pass that to llama-quantize"
            )
        self._model = model
        self._checkpoint = saving.to_pretrained(model)
        self.config = complete_settings(self._checkpoint.config)
        self._layout = Layout(self.config)
        self._adapted = {f"{module}.weight" for module in stacks_of(model)}
        quantized = {name for name, storage in STORAGE_TYPES.items() if storage.is_quantized}
        self._came_quantized = any(weight.source_storage in quantized for weight in model.weights.values())
        self._is_quantized = self._came_quantized or any(x.storage in quantized for x in model.weights.values())

    def entries(self) -> dict[str, Entry]:
        """By llama.cpp's names."""
        entries = {}
        for name in self._checkpoint.tensors:
            if not (file_name := self._layout.file_name(name)):
                raise InputError(f"llama.cpp's {self._layout.architecture.name} has no place for the weight {name!r}")
            entries[file_name] = self._entry(name, file_name)
        if self._asked and self._asked.bits < _CHANGED.bits and self._has_tuned_quantized_weights():
            warn(f"rounding to {self._asked.name} undoes most of what a quantized model has learnt; use 8 bits")
        return entries

    def _has_tuned_quantized_weights(self) -> bool:
        """A session has merged its adapters already, which leaves their layers as floats."""
        layers = (x for x in self._model.weights.values() if len(x.shape) == 2 and x.source_storage in STORAGE_TYPES)
        is_merged = any(x.storage == "float32" and STORAGE_TYPES[x.source_storage].is_quantized for x in layers)
        return is_merged or (self._is_quantized and bool(self._adapted))

    def _entry(self, name: str, file_name: str) -> Entry:
        # A head that an adapter has untied is not among the model's weights.
        held = name if name in self._model.weights else str(self._layout.model_name(EMBEDDING))
        weight = self._model.weights[held]
        is_transposed = self._layout.is_transposed(file_name)
        shape = weight.shape[::-1] if is_transposed else weight.shape
        if len(shape) == 1 or file_name == POSITIONS:  # llama.cpp takes no other type for these
            storage = STORAGE_TYPES["float32"]
            return Entry(shape, storage, functools.partial(self._encode, name, file_name, storage))
        if weight.storage != "float32" and name not in self._adapted and not self._layout.changes_values(file_name):
            stored = self._model.stored_values(held)
            lies_right = not isinstance(stored, Quantized) or stored.is_transposed == is_transposed
            if lies_right and (not self._asked or self._choose(file_name, shape[1], "").name == weight.storage):
                return Entry(shape, STORAGE_TYPES[weight.storage], lambda: self._layout.to_file(file_name, stored))
        storage = self._choose(file_name, shape[1], weight.source_storage)
        return Entry(shape, storage, functools.partial(self._encode, name, file_name, storage))

    def _choose(self, file_name: str, row_length: int, source: str) -> StorageType:
        was_spared = self._came_quantized and source == "float32"  # by whoever quantized the others
        own = STORAGE_TYPES.get(source, STORAGE_TYPES["float32"])
        storage = self._asked or (_CHANGED if self._is_quantized and not was_spared else own)
        makes_logits = file_name == (EMBEDDING if self.config["tie_word_embeddings"] else HEAD)
        if makes_logits and storage.bits < _CHANGED.bits:  # llama-quantize spares it too
            storage = _CHANGED
        return STORAGE_TYPES["float16"] if row_length % storage.block_size else storage

    def _encode(self, name: str, file_name: str, storage: StorageType) -> Stored:
        values = np.asarray(self._layout.to_file(file_name, np.asarray(self._checkpoint.tensors[name], FLOAT32)))
        if not np.isfinite(values).all():
            raise InputError(f"the weight {name!r} has values that are not finite")
        is_own_type = name in self._model.weights and self._model.weights[name].source_storage == storage.name
        keeps_changes = is_own_type or not self._asked
        if not storage.is_quantized:
            return saving.round_to(values, storage.dtype, name, keeps_changes)
        return storage.encode(_dither(values, name) if keeps_changes and storage is _CHANGED else values)


def _dither(values: Array, name: str) -> Array:
    """The values with noise of up to half a step of Q8_0, so that each goes to either neighbour, the nearer more often.

    A weight that came in 8 bits lies on a step, and rounding to the nearest would take it back there. Each block's
    largest value sets its steps, and so stays.
    """
    blocks = np.array(values, order="C").reshape(-1, _CHANGED.block_size)
    random = np.random.default_rng(xxhash.xxh32_intdigest(name.encode()))
    for part in np.array_split(blocks, 1 + blocks.size // _CHUNK):
        largest = np.abs(part).max(1, keepdims=True)
        noise = (random.random(part.shape, np.float32) - 0.5) * (largest / 127)
        part[...] = np.where(np.abs(part) < largest, np.clip(part + noise, -largest, largest), part)
    return blocks.reshape(values.shape)


def check_merging(model: Model) -> None:
    """An adapter on a tied embedding or head parts the two, which not every architecture allows."""
    config = complete_settings(saving.settings_of(model))
    layout = Layout(config)
    tied = [x for x in stacks_of(model) if x == "lm_head" or layout.file_name(f"{x}.weight") == EMBEDDING]
    if tied and not layout.model_name(HEAD):
        raise InputError(f"llama.cpp's {layout.architecture.name} ties its head, so {tied[0]!r} cannot have an adapter")


def read_adapter(path: FilePath, model: Model) -> PeftAdapter:
    return lora_file.read(path, _adapter_settings(model))


def check_adapter(model: Model, trained: Collection[str]) -> None:
    """`trained` names the weights that change."""
    matrices = {name for adapter in adapters_of(model) for name in (adapter.down, adapter.up)}
    lora_file.check(stacks_of(model), set(trained) - matrices, _adapter_settings(model))


def write_adapter(path: FilePath, model: Model, trained: Collection[str]) -> None:
    check_adapter(model, trained)
    if not (changes := changes_of(model)):
        raise InputError("the model has no adapters; train it with `lora=`")
    lora_file.write(path, changes, _adapter_settings(model))


def _adapter_settings(model: Model) -> dict[str, Any]:
    if not saving.is_pretrained(model):
        raise InputError(
            "llama.cpp's LoRA file is for a model that was read from GGUF or safetensors; use PEFT's folder"
        )
    return complete_settings(saving.settings_of(model))
