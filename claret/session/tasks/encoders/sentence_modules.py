"""The modules of sentence-transformers that follow the transformer: Pooling, Dense, LayerNorm, Normalize, Dropout."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from claret.errors import ModelError, suggest
from claret.geometry import Array
from claret.runtime.model import sources
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.formats.settings import SettingsKeys
from claret.runtime.model.formats.text_files import read_json
from claret.session.nn import functions, layers
from claret.session.nn.tensor import Tensor, elementwise, op

# Modules pass tensors by these names. POOLING_MASK, which can leave a prompt out, is claret's own.
TOKENS, EMBEDDING, SCORES = "token_embeddings", "sentence_embedding", "scores"
MASK, POOLING_MASK = "attention_mask", "pooling_mask"
ENTRY_KEYS = SettingsKeys(["type", "path"], ["idx", "name", "kwargs"])

Features = dict[str, Tensor]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": functions.tanh,
    "ReLU": functions.relu,
    "LeakyReLU": functions.leaky_relu,
    "ELU": functools.partial(elementwise, "Elu"),
    "GELU": functions.gelu,
    "SiLU": functions.silu,
    "Sigmoid": functions.sigmoid,
    "Softplus": functions.softplus,
    "Mish": lambda x: x * functions.tanh(functions.softplus(x)),
}
# Each pooling with its key in the older spelling, in the order in which that spelling concatenates them.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ROUTING = "module_input_name", "module_output_name"


def activation_name(path: Any, known: Mapping[str, Any], file: Path) -> str:
    """The class's own name, from a path such as torch.nn.modules.activation.Tanh."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in known:
        raise ModelError(f"{file} asks for the activation {path}, but claret has only torch's {', '.join(known)}")
    return name


class Module:
    """A step from one named tensor to another.

    Attributes:
        name: What its weights' names start with in a graph, such as "2_Dense".
        weights: As they were read, by their names in `weights_file`.
    """

    KEYS: ClassVar[SettingsKeys]

    def __init__(self, name: str, folder: Path, settings: Mapping[str, Any]) -> None:
        self.name = name
        self.weights_file = folder / sources.MODULE_WEIGHTS
        self.weights: dict[str, Array] = {}
        self.input: str = settings.get("module_input_name") or EMBEDDING
        self.output: str = settings.get("module_output_name") or self.input
        self._file = folder / "config.json"
        self._settings = settings
        self.KEYS.check(settings, self._file)

    def apply(self, x: Tensor, features: Features) -> Tensor:
        raise NotImplementedError

    def _size(self, key: str) -> int:
        if not isinstance(size := self._settings.get(key), int):
            raise ModelError(f"{self._file} must give the number {key}")
        return size

    def _read_weights(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        if not self.weights_file.is_file():
            raise ModelError(
                f"the module {self.name} has no {self.weights_file}. claret reads no pytorch_model.bin, which could "
                "run code; load the model in sentence-transformers, and save it again"
            )
        self.weights = safetensors_file.read(self.weights_file)
        if (found := {name: x.shape for name, x in self.weights.items()}) != shapes:
            raise ModelError(f"{self.weights_file} holds {found}, but {self._file.name} asks for {shapes}")

    def _check_width(self, x: Tensor, key: str) -> None:
        if x.shape[-1] != self._size(key):
            raise ModelError(f"{self._file} sets {key} to {self._size(key)}, but the module is given {x.shape[-1]}")


class Pooling(Module):
    KEYS = SettingsKeys(
        ["pooling_mode", "include_prompt", *_POOLING_FLAGS.values()],
        ["embedding_dimension", "word_embedding_dimension"],
    )

    def __init__(self, name: str, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(name, folder, settings)
        self.input = TOKENS
        flagged = [mode for mode, flag in _POOLING_FLAGS.items() if settings.get(flag)]
        modes = settings.get("pooling_mode") or flagged or "mean"
        self._modes = [str(mode) for mode in (modes if isinstance(modes, list) else [modes])]
        if strays := [mode for mode in self._modes if mode not in _POOLING_FLAGS]:
            raise ModelError(f"{self._file} asks for the pooling {strays[0]!r}; {suggest(strays[0], _POOLING_FLAGS)}")

    def apply(self, x: Tensor, features: Features) -> Tensor:
        mask = features.get(POOLING_MASK, features[MASK]).astype(x.dtype)[:, :, None]
        parts = [self._pool(mode, x, mask, features) for mode in self._modes]
        return parts[0] if len(parts) == 1 else functions.concat(parts)

    def _pool(self, mode: str, states: Tensor, mask: Tensor, features: Features) -> Tensor:
        if mode == "max":
            return functions.max(functions.where(mask > 0, states, np.finfo(np.float32).min), 1)
        if mode == "mean_sqrt_len_tokens":
            return functions.sum(states * mask, 1) / functions.sqrt(functions.sum(mask, 1))
        if mode == "cls" and POOLING_MASK not in features:
            return states[:, 0]
        if mode == "cls":
            mask = functions.where(_running_sum(mask) > 1, 0, mask)
        elif mode == "lasttoken":
            mask = functions.where(_running_sum(mask) < functions.sum(mask, 1, keepdims=True), 0, mask)
        elif mode == "weightedmean":
            mask = mask * _running_sum(features[MASK].astype(states.dtype)[:, :, None])
        return functions.sum(states * mask, 1) / functions.sum(mask, 1)


class Dense(Module):
    KEYS = SettingsKeys(["in_features", "out_features", "bias", "activation_function", "use_residual", *_ROUTING])

    def __init__(self, name: str, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(name, folder, settings)
        path = settings.get("activation_function", "torch.nn.Tanh")
        self._activation = _ACTIVATIONS[activation_name(path, _ACTIVATIONS, self._file)]
        shape = self._size("out_features"), self._size("in_features")
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": shape}
        if settings.get("bias", True):
            shapes["linear.bias"] = shape[:1]
        if settings.get("use_residual") and shape[0] != shape[1]:
            shapes["residual.weight"] = shape
        self._read_weights(shapes)

    def apply(self, x: Tensor, features: Features) -> Tensor:
        self._check_width(x, "in_features")
        result = self._activation(self._layer("linear")(x))
        if not self._settings.get("use_residual"):
            return result
        return result + (self._layer("residual")(x) if "residual.weight" in self.weights else x)

    def _layer(self, part: str) -> layers.Dense:
        return layers.Dense(self._size("out_features"), f"{part}.bias" in self.weights, name=f"{self.name}.{part}")


class LayerNorm(Module):
    KEYS = SettingsKeys(["dimension"])

    def __init__(self, name: str, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(name, folder, settings)
        self._read_weights(dict.fromkeys(("norm.weight", "norm.bias"), (self._size("dimension"),)))

    def apply(self, x: Tensor, features: Features) -> Tensor:
        self._check_width(x, "dimension")
        return layers.LayerNorm(name=f"{self.name}.norm")(x)


class Normalize(Module):
    KEYS = SettingsKeys(_ROUTING)

    def apply(self, x: Tensor, features: Features) -> Tensor:
        return unit_length(x)


class Dropout(Module):
    KEYS = SettingsKeys(["dropout"])

    def apply(self, x: Tensor, features: Features) -> Tensor:
        return layers.Dropout(self._settings.get("dropout", 0.2))(x)


MODULES: dict[str, type[Module]] = {x.__name__: x for x in (Pooling, Dense, LayerNorm, Normalize, Dropout)}


def unit_length(x: Tensor) -> Tensor:
    return x / functions.sqrt(functions.sum(x * x, -1, keepdims=True) + 1e-24)


def read_modules(folder: Path, default_pooling: str) -> list[Module]:
    """Those after the transformer. Without modules.json there is only a pooling."""
    if not (entries := sources.read_modules(folder)):
        place = folder / "1_Pooling"
        return [Pooling(place.name, place, _settings_in(place) or {"pooling_mode": default_pooling})]
    modules = []
    for at, entry in enumerate(entries):
        ENTRY_KEYS.check(entry, folder / sources.MODULES)
        kind = entry["type"].rpartition(".")[2]
        if not entry["type"].startswith("sentence_transformers.") or kind not in (MODULES if at else ["Transformer"]):
            raise ModelError(
                f"{folder / sources.MODULES} lists the module {entry['type']}, but claret has only "
                f"sentence-transformers' Transformer, followed by {', '.join(MODULES)}"
            )
        place = folder / entry["path"]
        if at and kind != "Normalize" and not (place / "config.json").is_file():
            raise ModelError(f"{folder / sources.MODULES} lists a {kind} module, but {place} has no config.json")
        if at:
            modules.append(MODULES[kind](f"{at}_{kind}", place, _settings_in(place)))
    return modules


def apply_modules(modules: list[Module], features: Features, result: str) -> Tensor:
    features = dict(features)
    for module in modules:
        if module.input not in features:
            raise ModelError(f"the module {module.name} reads {module.input}, which no module before it gives")
        features[module.output] = module.apply(features[module.input], features)
    if result not in features or features[result].ndim != 2:
        raise ModelError(f"{sources.MODULES} lists no Pooling, so its modules give no {result} for a whole text")
    return features[result]


def _settings_in(folder: Path) -> dict[str, Any]:
    return read_json(file) if (file := folder / "config.json").is_file() else {}


def _running_sum(x: Tensor) -> Tensor:
    return op("CumSum", x, 1)
