"""Turns a model that was built from a checkpoint back into one."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from claret.errors import InputError
from claret.geometry import FLOAT16, FLOAT32, Array, DType, Shape
from claret.runtime.model import sources
from claret.runtime.model.declarations import Role
from claret.runtime.model.formats import pretrained, safetensors_file
from claret.runtime.model.formats.gguf.container import is_gguf
from claret.runtime.model.formats.peft_folder import LowRank
from claret.runtime.model.formats.pretrained import CONFIG, METADATA, Pretrained
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.transforms.lora.merging import merge
from claret.runtime.model.transforms.lora.record import adapters_of, changes_of
from claret.session.architectures import loading
from claret.session.architectures.family import Family, untied_settings
from claret.storage import STORAGE_TYPES, Quantized

FLOAT_TYPES = {name: row.dtype for name, row in STORAGE_TYPES.items() if not row.is_quantized}

_CHUNK = 1 << 20  # elements that are widened at once
_DROPPED_BITS = {"bfloat16": 16, "float16": 13}  # of a float32's mantissa
_BATCH_COUNT = "num_batches_tracked"


def is_pretrained(model: Model) -> bool:
    """Whether the model was built from a checkpoint, whatever has been trained since."""
    return METADATA in model.metadata


def settings_of(model: Model) -> dict[str, Any]:
    """The config.json that the model was built from."""
    if not is_pretrained(model):
        raise InputError("only a model that was read from safetensors or GGUF can be written as a checkpoint")
    settings: dict[str, Any] = json.loads(model.metadata[METADATA])
    return settings


def source_folder(model: Model) -> Path | None:
    """The checkpoint's folder. A model that was saved by a session and opened again may lie anywhere else."""
    folder = model.extras.origin.folder
    if not (folder and (folder / CONFIG).is_file()):
        return None
    return folder if pretrained.read_config(folder).get("model_type") == settings_of(model)["model_type"] else None


def source_gguf(model: Model) -> Path | None:
    """The GGUF file that the model was read from, or that a session's checkpoint takes its frozen weights from."""
    origin = model.extras.origin
    return next((file for file in (origin.folder, *origin.files) if file and is_gguf(file)), None)


def left_out_tensors(model: Model, family: Family) -> Fetched:
    """What the checkpoint's files hold and the model does not, such as a pooler that has been cut off."""
    folder = source_folder(model)
    path = folder and pretrained.weights_in(folder)
    if not (source := path and sources.read_pretrained(path)):
        return Fetched({})
    held = {name.removeprefix(f"{family.prefix}.") for name in model.weights}
    keys = {family.current_name(key): key for key in source.tensors}
    names = (name for name in keys if name.removeprefix(f"{family.prefix}.") not in held)
    return Fetched.by(lambda name: source.tensors[keys[name]], names)


def merged_weights(model: Model, family: Family) -> Fetched:
    """The model's weights as they are held, with its adapters added. An adapter on a tied weight unties it."""
    names = [name for name, weight in model.weights.items() if weight.role in (Role.PARAMETER, Role.STATISTIC)]
    adapters = {name for x in adapters_of(model) for name in (x.down, x.up)}
    weights = Fetched.by(model.stored_values, (name for name in names if name not in adapters))  # type: ignore[arg-type]
    if not adapters:
        return weights
    rest, merged = merge(model, Fetched.by(model.values, names))
    weights |= merged
    changes = {f"{module}.weight": change for module, change in changes_of(rest).items()}
    tied = {copy: original for copy, original in family.ties.items() if copy not in weights and original in weights}
    makers = {}
    for name in changes:
        if (original := tied.get(name, name)) not in tied.values():
            raise InputError(f"the adapter of {name!r} cannot be merged; save the adapter, or export ONNX")
        for place in original, *(copy for copy in tied if tied[copy] == original):
            makers[place] = functools.partial(_add_change, weights, original, changes.get(place), place == original)
    return weights | Fetched(makers)


def to_pretrained(model: Model, changes: Mapping[str, Any] | None = None) -> Pretrained:
    """The model as a checkpoint of its class, with these `changes` to its settings. The tensors are lazy and exact.

    Raises:
        InputError: The model has weights that its class has no place for, or lacks some.
    """
    return _Export(model, changes or {}).checkpoint


def write_weights(
    file: BinaryIO, model: Model, changes: Mapping[str, Any], storage: str | None = None
) -> dict[str, Any]:
    """Write safetensors, one tensor at a time, by default in the types that they came in. Gives config.json."""
    export = _Export(model, changes)

    def make(name: str) -> Array:
        dtype = kinds[name][0]
        return round_to(export.checkpoint.tensors[name], dtype, name, keeps_changes=dtype == export.type_of(name))

    kinds = {name: (FLOAT_TYPES[storage] if storage else export.type_of(name), n) for name, n in export.shapes.items()}
    tensors = Fetched.by(make, kinds)
    # PyTorch's BatchNorm counts its batches, and reports a checkpoint without that count as incomplete.
    counts = [name.removesuffix("running_var") + _BATCH_COUNT for name in kinds if name.endswith(".running_var")]
    kinds |= dict.fromkeys(counts, (np.dtype(np.int64), ()))
    safetensors_file.write(
        file, tensors | Fetched.by(lambda _: np.zeros((), np.int64), counts), {"format": "pt"}, kinds
    )
    settings = dict(export.checkpoint.config)
    if storage:
        settings |= {"dtype": storage} | ({"torch_dtype": storage} if "torch_dtype" in settings else {})
    return settings


def round_to(values: Array | Quantized, dtype: DType, name: str, keeps_changes: bool = True) -> Array:
    """The values in a type of floats. With `keeps_changes`, one goes to either neighbour, the nearer more often.

    An adapter changes most weights by less than half a step of bfloat16. Rounding to the nearest would undo that,
    while this keeps each change on average. The weight's name seeds it, so that a file comes out the same each time.
    """
    if values.dtype == dtype or dtype.itemsize >= FLOAT32.itemsize:
        return np.asarray(values).astype(dtype, copy=False)
    if isinstance(values, Quantized) and values.is_transposed:  # its blocks cross the rows
        values = np.asarray(values)
    dropped = _DROPPED_BITS[dtype.name]
    random = np.random.default_rng(xxhash.xxh32_intdigest(name.encode()))
    result = np.empty(values.shape, dtype)
    step = max(1, _CHUNK // max(1, result[:1].size))
    for rows in (slice(at, at + step) for at in range(0, len(result), step)):
        exact = np.ascontiguousarray(values[rows], FLOAT32)
        rounded = exact
        if keeps_changes:
            bits = exact.view(np.uint32) + random.integers(1 << dropped, size=exact.shape, dtype=np.uint32)
            rounded = (bits >> dropped << dropped).view(FLOAT32)
        with np.errstate(over="ignore"):
            result[rows] = rounded
        if (np.isfinite(exact) != np.isfinite(result[rows])).any():
            raise InputError(f"the weight {name!r} has outgrown {dtype}; save the model with float32 weights")
    return result


class _Export:
    """A model's weights, matched with those that its class needs."""

    def __init__(self, model: Model, changes: Mapping[str, Any]) -> None:
        self._model = model
        settings = settings_of(model) | dict(changes)
        self._family, architecture = loading.find_class(settings, CONFIG)
        weights = merged_weights(model, self._family)
        config = self._family.read_config(settings, CONFIG)
        is_untied = any(copy in weights and original in weights for copy, original in self._family.ties.items())
        if is_untied and getattr(config, "tie_word_embeddings", False):
            config = dataclasses.replace(config, tie_word_embeddings=False)
            settings |= untied_settings(config)
        graph = loading.make_graph(self._family, architecture, config, False, CONFIG)
        self.shapes: dict[str, Shape] = loading.weight_shapes(graph)
        if strays := [name for name in weights if name not in self.shapes]:
            raise InputError(f"{architecture} has no place for the weight {strays[0]!r}; export the model as ONNX")
        for name in (name for name in weights if name in model.weights):
            if (shape := model.weights[name].shape) != self.shapes[name]:
                needed = list(self.shapes[name])
                raise InputError(f"{architecture} needs {name!r} in the shape {needed}, but it has {list(shape)}")
        weights |= self._restore([name for name in self.shapes if name not in weights], architecture)
        self._weights = weights
        folder = source_folder(model) or Path()
        self.checkpoint = Pretrained(settings, weights, folder / pretrained.WEIGHTS, folder)

    def type_of(self, name: str) -> DType:
        """The type that a weight came in. A quantized one has none that transformers reads, and gets float16."""
        held = name if name in self._model.weights else self._family.ties.get(name, "")
        if held not in self._model.weights:
            return self._weights[name].dtype
        return FLOAT_TYPES.get(self._model.weights[held].source_storage, FLOAT16)

    def _carried_names(self) -> list[str]:
        """The family's carried tensors that belong to a module of this class, as it spells them."""
        names = (x for name in self._family.carried for x in (name, f"{self._family.prefix}.{name}"))
        modules = {name: name.rpartition(".")[0] + "." for name in names if name not in self.shapes}
        return [name for name, module in modules.items() if any(x.startswith(module) for x in self.shapes)]

    def _restore(self, missing: list[str], architecture: str) -> Fetched:
        """Parts that were cut off come from the checkpoint's files. A class without a head may do without a pooler."""
        wanted = [*missing, *self._carried_names()]
        rest = left_out_tensors(self._model, self._family) if wanted else Fetched({})
        keys = {name: key for name in wanted if (key := loading.find_key(name, rest, self._family))}
        self.shapes |= {name: rest[key].shape for name, key in keys.items()}
        for name in (name for name in missing if name not in keys):
            if architecture != self._family.base or not loading.is_pooler(name):
                raise InputError(f"{architecture} needs the weight {name!r}, which the model no longer has")
            del self.shapes[name]
        return Fetched.by(lambda name: rest[keys[name]], keys)


def _add_change(weights: Fetched, name: str, change: LowRank | None, is_table: bool) -> Array:
    if change is None:
        return weights[name]
    delta = change.scale * change.up @ change.down
    result: Array = np.asarray(weights[name], FLOAT32) + (delta.T if is_table else delta)
    return result
