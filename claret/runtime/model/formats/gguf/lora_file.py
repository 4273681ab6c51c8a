"""llama.cpp's LoRA file. It holds two matrices for each layer, and no whole weight."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, ModelError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.gguf import container
from claret.runtime.model.formats.gguf.container import Entry
from claret.runtime.model.formats.gguf.layouts import EMBEDDING, HEAD, POSITIONS, Layout
from claret.runtime.model.formats.peft_folder import LowRank, PeftAdapter
from claret.runtime.model.formats.settings import SettingsKeys
from claret.storage import STORAGE_TYPES

_DOWN, _UP = ".lora_a", ".lora_b"
_KEYS = SettingsKeys(
    honoured=("adapter.type", "adapter.lora.alpha", "adapter.lora.use_rslora"),
    no_effect=("adapter.lora.task_name", "adapter.lora.prompt_prefix"),
    refused={"adapter.alora.invocation_tokens": [[]]},
)
_REMEDY = "save the adapter as PEFT's folder, or the whole model as GGUF"


def read(path: FilePath, config: Mapping[str, Any]) -> PeftAdapter:
    """The adapter, for a model with these settings."""
    layout = Layout(config)
    try:
        file = container.read(Path(path))
        kinds = [file.get(key, str) for key in ("general.type", "adapter.type", "general.architecture")]
        alpha = file.get("adapter.lora.alpha", float, 0.0)
    except ModelError as error:
        raise InputError(str(error)) from error
    if kinds[:2] != ["adapter", "lora"]:
        raise InputError(f"{path} is not a LoRA adapter: its general.type is {kinds[0]!r:.80}")
    if kinds[2] != layout.architecture.name:
        raise InputError(f"{path} is an adapter for {kinds[2]!r:.80}, but the model is {layout.architecture.name!r}")
    own = {key: container.to_python(x) for key, x in file.metadata.items() if key.startswith("adapter.")}
    _KEYS.check(own, path, InputError)
    layers = {}
    for file_name in dict.fromkeys(name.removesuffix(_DOWN).removesuffix(_UP) for name in file.tensors):
        name = layout.model_name(file_name) or ""
        sides = [file.tensors.get(file_name + side) for side in (_DOWN, _UP)]
        if not name.endswith(".weight") or any(x is None or x.ndim != 2 for x in sides):
            raise InputError(f"{path} has {file_name!r:.80}, but not as the two matrices of a layer's adapter")
        down, up = (np.array(x, FLOAT32) for x in sides)
        down = down.T if file_name == EMBEDDING else down
        if len(down) != (rank := up.shape[1]):
            raise InputError(f"the matrices of {file_name!r} in {path} have the ranks {len(down)} and {rank}")
        scale = alpha / (math.sqrt(rank) if own.get("adapter.lora.use_rslora") else rank) if alpha else 1.0
        up = np.asarray(layout.rows_from_file(file_name, up))
        layers[name.removesuffix(".weight")] = LowRank(down, up, scale, is_embedding=file_name == EMBEDDING)
    if not layers:
        raise InputError(f"{path} has no LoRA matrices")
    return PeftAdapter(layers, {}, {"modules_to_save": None})


def check(modules: Collection[str], trained: Collection[str], config: Mapping[str, Any]) -> None:
    """Refuse adapters on these modules, or weights that train beside them, if llama.cpp has no place for them."""
    if trained:
        raise InputError(f"llama.cpp's LoRA file cannot hold {min(trained)!r}, which trains whole; {_REMEDY}")
    layout = Layout(config)
    tied = (EMBEDDING, HEAD) if config["tie_word_embeddings"] else ()
    for module in modules:
        if layout.file_name(f"{module}.weight") in (None, POSITIONS, *tied):
            raise InputError(f"llama.cpp cannot add an adapter to this model's {module!r}; {_REMEDY}")


def write(path: FilePath, changes: Mapping[str, LowRank], config: Mapping[str, Any]) -> None:
    """`changes` are by module, and have passed `check`."""
    layout = Layout(config)
    first = next(iter(changes.values()))
    alpha = np.float32(first.scale * first.rank or 1)
    tensors = {}
    for module, change in changes.items():
        name = str(layout.file_name(f"{module}.weight"))
        up = change.up * (change.scale * change.rank / float(alpha))  # a file has one alpha
        tensors[name + _DOWN] = _entry(change.down.T if name == EMBEDDING else change.down)
        tensors[name + _UP] = _entry(np.asarray(layout.rows_to_file(name, up)))
    kinds = {"general.architecture": layout.architecture.name, "general.type": "adapter", "adapter.type": "lora"}
    container.write(path, kinds | {"adapter.lora.alpha": alpha}, tensors)


def _entry(matrix: Array) -> Entry:
    return Entry(matrix.shape, STORAGE_TYPES["float32"], lambda: matrix.astype(FLOAT32))
