"""What a model records of its LoRA adapters, and the files that hold them: claret's own, and PEFT's folder."""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, suggest
from claret.geometry import FLOAT32, Array
from claret.runtime.model.files import FilePath, make_folder, replacing
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.model import Model
from claret.session.core.text_files import read_json

METADATA = "claret.lora"
# PyTorch layers that an exporter may write as several, with their parts in order.
PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

_SCALES = "claret.lora_scales"
_CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_UNSUPPORTED = "use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication"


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
    made = {name for op in model.structure.main.walk() for name in op.outputs} if METADATA in model.metadata else ()
    return [Adapter(**entry) for entry in json.loads(model.metadata.get(METADATA, "[]")) if entry["base"] in made]


def recorded(adapters: Iterable[Adapter]) -> dict[str, str]:
    return {METADATA: json.dumps(list(map(asdict, adapters)))}


def to_bytes(weights: Mapping[str, Array], model: Model) -> bytes:
    return safetensors_file.to_bytes(weights, {_SCALES: json.dumps({x.up: x.scale for x in adapters_of(model)})})


def read_weights(source: FilePath | bytes, model: Model) -> dict[str, Array]:
    """A safetensors file or PEFT's folder, under the model's names. An adapter keeps the strength that it had."""
    if not isinstance(source, bytes) and os.path.isdir(source):
        source = Path(source, _WEIGHTS)
    values, adapters = safetensors_file.read(source), adapters_of(model)
    if not isinstance(source, bytes) and any(map(_PEFT_NAME.fullmatch, values.keys() - model.weights.keys())):
        return _from_peft(PeftAdapter.read(Path(source).parent, values), model)
    scales = json.loads(safetensors_file.metadata(source).get(_SCALES, "{}"))
    for x in adapters:
        if f"{x.whole}.lora_B" in values and x.up not in values:
            values[x.down], values[x.up] = (
                values[f"{x.whole}.lora_A"],
                values[f"{x.whole}.lora_B"][:, slice(*x.columns)],
            )
    for x in {x.up: x for x in adapters}.values():
        if x.up in values and x.scale and scales.get(x.up, x.scale) != x.scale:
            values[x.up] = values[x.up].astype(FLOAT32) * (scales[x.up] / x.scale)
    split = {f"{x.whole}.lora_{side}" for x in adapters if x.whole for side in "AB"}
    return {name: x for name, x in values.items() if name not in split}


@dataclass(frozen=True)
class PeftAdapter:
    """By module: A and B in PyTorch's layout, with B scaled. `others` are whole weights, such as a new head's."""

    layers: dict[str, tuple[Array, Array]]
    others: dict[str, Array]

    @classmethod
    def read(cls, folder: Path, values: Mapping[str, Array] | None = None) -> "PeftAdapter":
        config, values = read_json(folder / _CONFIG), values or safetensors_file.read(folder / _WEIGHTS)
        if refused := [key for key in _UNSUPPORTED if config.get(key)] + ["peft_type"] * (
            config.get("peft_type") != "LORA"
        ):
            raise InputError(f"{folder} has {refused[0]}={config.get(refused[0])!r}, but claret reads plain LoRA only")
        found = {name: _PEFT_NAME.fullmatch(name) for name in values}
        sides = {(match[1], match[2]): values[name].astype(FLOAT32) for name, match in found.items() if match}
        layers = {}
        for module in dict.fromkeys(module for module, _ in sides):
            if (module, "A") not in sides or (module, "B") not in sides:
                raise InputError(f"{folder} has only one of the two matrices of {module!r}")
            patterns, rank = config.get("alpha_pattern") or {}, len(sides[module, "A"])
            own = (alpha for key, alpha in patterns.items() if f".{module}".endswith(f".{key.lstrip('^')}"))
            scale = next(own, config.get("lora_alpha", 8)) / (math.sqrt(rank) if config.get("use_rslora") else rank)
            layers[module] = sides[module, "A"], sides[module, "B"] * scale
        return cls(layers, {name.removeprefix(_PREFIX): values[name] for name, match in found.items() if not match})

    @property
    def rank(self) -> int:
        return max((len(down) for down, _ in self.layers.values()), default=1)

    def layer_for(self, module: str) -> str | None:
        """A model may have been exported from inside the one that was adapted, or around it."""
        parent, _, last = module.rpartition(".")
        wanted = [module, *(f"{parent}.{packed}" for packed, parts in PACKED.items() if last in parts)]
        if exact := next((name for name in wanted if name in self.layers), None):
            return exact
        near = (own for name in wanted for own in self.layers if own.endswith(f".{name}") or name.endswith(f".{own}"))
        return next(near, None)


def _from_peft(peft: PeftAdapter, model: Model) -> dict[str, Array]:
    """A lower rank is filled up with zeros, and an adapter that the file lacks is switched off."""
    adapters, values = list({x.up: x for x in adapters_of(model)}.values()), dict(peft.others)
    sources = {x.up: peft.layer_for(x.module) for x in adapters}
    if strays := [module for module in peft.layers if module not in sources.values()]:
        advice = suggest(strays[0], (x.module for x in adapters)) if adapters else "open it with `lora=`"
        raise InputError(f"the model has no adapter for {strays[0]!r}; {advice}")
    for x in adapters:
        down_shape, up_shape = model.weights[x.down].shape, model.weights[x.up].shape
        if not (module := sources[x.up]):
            values[x.up] = np.zeros(up_shape, FLOAT32)
            continue
        down, up = peft.layers[module]
        if len(parts := [other for other in adapters if sources[other.up] == module]) > 1:
            order = PACKED.get(module.rpartition(".")[2], ())
            earlier = (
                y for y in parts if y.module.rpartition(".")[2] in order[: order.index(x.module.rpartition(".")[2])]
            )
            start = sum(model.weights[y.up].shape[1] for y in earlier)
            up = up[start : start + up_shape[1]]
        down, up = (down.T, up.T) if down.ndim == 2 else (down, up)
        for name, value, shape in (x.down, down, down_shape), (x.up, up / (x.scale or 1), up_shape):
            rank_axis = int((name == x.down) == (value.ndim == 2))
            missing = np.subtract(shape, value.shape) if value.ndim == len(shape) else np.array([-1])
            if missing.min() < 0 or missing.sum() != missing[rank_axis]:
                raise InputError(
                    f"the adapter of {module!r} has the shape {list(value.shape)}, where {name!r} has {list(shape)}"
                )
            values[name] = np.pad(value, [(0, count) for count in missing])
    return values


def write_peft(
    folder: FilePath, weights: Mapping[str, Array], model: Model, packs: bool = False, **config: Any
) -> None:
    """With `packs`, the PyTorch model has the layers of PACKED, so the parts' adapters are joined."""
    adapters, layers = {x.up: x for x in adapters_of(model)}.values(), dict[str, tuple[Array, Array, float]]()
    for x in adapters:
        down, up = weights[x.down], weights[x.up]
        layers[x.module or x.down.removesuffix(".lora_A")] = (
            *((down.T, up.T) if down.ndim == 2 else (down, up)),
            x.scale,
        )
    if packs:
        layers = _packed(layers)
    tensors = {_PREFIX + name: x for name, x in weights.items() if all(name not in (y.down, y.up) for y in adapters)}
    for module, (down, up, _) in layers.items():
        tensors |= {f"{_PREFIX}{module}.lora_A.weight": down, f"{_PREFIX}{module}.lora_B.weight": up}
    settings = {module: (up.shape[1], up.shape[1] * scale) for module, (_, up, scale) in layers.items()}
    rank, alpha = next(iter(settings.values()))
    config |= {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "bias": "none", "target_modules": list(layers)}
    config["lora_dropout"] = max(x.dropout for x in adapters)
    for at, key in enumerate(("rank_pattern", "alpha_pattern")):
        config[key] = {module: own[at] for module, own in settings.items() if own[at] != (rank, alpha)[at]}
    make_folder(folder)
    with replacing(Path(folder, _WEIGHTS)) as file:
        safetensors_file.write(file, tensors, {"format": "pt"})
    with replacing(Path(folder, _CONFIG)) as file:
        file.write(json.dumps(config, indent=2).encode())


def _packed(layers: dict[str, tuple[Array, Array, float]]) -> dict[str, tuple[Array, Array, float]]:
    from scipy.linalg import block_diag

    joined = {}
    for module, layer in layers.items():
        parent, _, last = module.rpartition(".")
        if not (packed := next((name for name, parts in PACKED.items() if last in parts), None)):
            joined[module] = layer
            continue
        parts = [found for part in PACKED[packed] if (found := layers.get(f"{parent}.{part}"))]
        if len(parts) < len(PACKED[packed]):
            raise InputError(f"PEFT has one adapter for {packed}, so all of {', '.join(PACKED[packed])} need one here")
        ups = block_diag(*(up * scale for _, up, scale in parts))
        joined[f"{parent}.{packed}"] = np.concatenate([down for down, _, _ in parts]), ups, 1.0
    return joined
