"""PEFT's folder: a LoRA adapter under PyTorch's names and in its layouts, and the settings beside it."""

import json
import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, warn
from claret.geometry import FLOAT32, Array
from claret.runtime.model.files import FilePath, make_folder, replacing
from claret.runtime.model.formats import safetensors_file
from claret.runtime.model.formats.settings import SettingsKeys
from claret.runtime.model.formats.text_files import read_json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
KEYS = SettingsKeys(
    honoured=(
        "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights",
        "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
        "ensure_weight_tying",
    ),
    no_effect=(
        "task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode",
        "lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core", "qalora_group_size", "merge_weights",
        # These serve only the value of init_lora_weights that bears their name.
        "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config",
    ),
    refused=dict.fromkeys(
        (
            "use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "layer_replication",
            "target_parameters", "trainable_token_indices", "megatron_config", "arrow_config", "kasa_config",
            "monteclora_config", "velora_config", "enable_lora",
        ),
        (False, [], {}),
    ),
)  # fmt: skip

_PREFIX = "base_model.model."
_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.default)?(\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_STARTS_FROM_THE_BASE = ("pissa", "olora")  # the others that change the base need data, or chance


@dataclass(frozen=True)
class LowRank:
    """One layer's change, `scale * up @ down`. A grouped convolution's `down` has `rank` rows for each group."""

    down: Array
    up: Array
    scale: float = 1.0
    is_embedding: bool = False

    @property
    def rank(self) -> int:
        return int(self.up.shape[1])

    def components(self, start: int, count: int) -> "LowRank":
        """A part of rank `count`, filled up with zeros where this one ends."""
        down, up = (_columns(x, start, count) for x in (_grouped_down(self), self.up))
        return LowRank(down.reshape(-1, *down.shape[2:]), up, self.scale, self.is_embedding)

    @staticmethod
    def sum(terms: Sequence["LowRank"]) -> "LowRank":
        scale = terms[0].scale or 1.0
        down = np.concatenate([_grouped_down(x) for x in terms], 1)
        up = np.concatenate([x.up * (x.scale / scale) for x in terms], 1)
        return LowRank(down.reshape(-1, *down.shape[2:]), up, scale, terms[0].is_embedding)


def _grouped_down(layer: LowRank) -> Array:
    return layer.down.reshape(-1, layer.rank, *layer.down.shape[1:])


def _columns(x: Array, start: int, count: int) -> Array:
    part = x[:, start : start + count]
    return np.pad(part, [(0, count - part.shape[1] if axis == 1 else 0) for axis in range(x.ndim)])


@dataclass(frozen=True)
class PeftAdapter:
    """What the folder holds.

    Attributes:
        layers: By module.
        tensors: Whole parameters, such as a head's, by name.
        metadata: That of the safetensors file.
    """

    layers: Mapping[str, LowRank]
    tensors: Mapping[str, Array]
    config: Mapping[str, Any]
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def start(self) -> str:
        """The initialization that has taken the adapter's first value out of the base weights, if any."""
        return start if (start := _start_of(self.config)) in _STARTS_FROM_THE_BASE else ""

    def with_start_undone(self, layer: LowRank, weight: Array) -> LowRank:
        """The change to the original `weight`, of twice the rank."""
        if self.start == "pissa":
            left, values, right = np.linalg.svd(weight, full_matrices=False)
            first = LowRank(right[: layer.rank], left[:, : layer.rank] * values[: layer.rank], -1.0)
        else:
            q, r = np.linalg.qr(weight)
            first = LowRank(r[: layer.rank], q[:, : layer.rank], -layer.scale)
        return LowRank.sum([layer, first])


def is_matrix(name: str) -> bool:
    return bool((match := _MATRIX.fullmatch(name)) and (match["embedding"] or name.endswith(".weight")))


def weights_file(path: FilePath) -> Path:
    """Given the folder, or either of its files."""
    if not os.path.exists(path):
        raise InputError(f"there is no adapter at {os.fspath(path)}")
    file = Path(path, WEIGHTS) if os.path.isdir(path) else Path(path)
    file = file.with_name(WEIGHTS) if file.name == CONFIG else file
    if not file.exists() and (pickle := file.with_suffix(".bin")).exists():
        raise InputError(f"{pickle} is a pickle, which claret does not open; load it with PEFT and save it again")
    return file


def read(path: FilePath) -> PeftAdapter:
    file = weights_file(path)
    values = safetensors_file.read(file)
    config_file = file.with_name(CONFIG)
    config = read_json(config_file)
    _check(config, config_file)
    matrices = dict[str, dict[str, Array]]()
    tensors = {}
    embeddings = set()
    for full_name, value in values.items():
        name = full_name.removeprefix(_PREFIX)
        if is_matrix(name) and (match := _MATRIX.fullmatch(name)):
            matrices.setdefault(match["module"], {})[match["side"]] = value.astype(FLOAT32)
            embeddings |= {match["module"]} if match["embedding"] else set()
        elif ".original_module." not in name:  # the base's own, which PEFT keeps beside a module that it replaces
            tensors[_WRAPPER.sub("", name)] = value.astype(FLOAT32)
    try:
        layers = {
            module: _low_rank(module, sides, module in embeddings, config, file)
            for module, sides in sorted(matrices.items())
            if _is_target(module, config)
        }
    except (re.error, TypeError, AttributeError) as error:
        raise InputError(f"{config_file} has a pattern or a number that is not valid: {error}") from error
    if not layers:
        raise InputError(f"{file} has no LoRA matrices for the target_modules of its {CONFIG}")
    if unused := sorted(matrices.keys() - layers.keys()):
        warn(f"{config_file} leaves {len(unused)} layer(s), such as {unused[0]!r}, out of its target_modules; as in "
             "PEFT, their adapters are not used")  # fmt: skip
    return PeftAdapter(layers, tensors, config, safetensors_file.metadata(file))


def write(folder: FilePath, adapter: PeftAdapter, other_modules: Collection[str]) -> None:
    """`other_modules` are the model's layers, which no target may match by accident."""
    layers = adapter.layers
    tensors = {}
    for name, value in adapter.tensors.items():
        module, _, last = name.rpartition(".")
        tensors[f"{module}.base_layer.{last}" if module in layers else name] = value
    for module, layer in layers.items():
        form = "lora_embedding_{}" if layer.is_embedding else "lora_{}.weight"
        tensors |= {f"{module}.{form.format('A')}": layer.down, f"{module}.{form.format('B')}": layer.up}
    config = {"peft_type": "LORA", "bias": "none", "modules_to_save": None, **adapter.config}
    config["target_modules"] = _targets(list(layers), other_modules)
    ranks = {module: layer.rank for module, layer in layers.items()}
    alphas = {module: layer.rank * layer.scale for module, layer in layers.items()}
    for key, pattern_key, values in ("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas):
        config[key] = usual = next(iter(values.values()))
        config[pattern_key] = {f"^{re.escape(module)}": x for module, x in values.items() if x != usual}
    make_folder(folder)
    with replacing(Path(folder, CONFIG)) as settings, replacing(Path(folder, WEIGHTS)) as weights:
        settings.write(json.dumps(config, indent=2).encode())
        named = {_PREFIX + name: value for name, value in tensors.items()}
        safetensors_file.write(weights, named, {"format": "pt", **adapter.metadata})


def _targets(modules: list[str], others: Collection[str]) -> list[str] | str:
    """A list matches by ending, and a regular expression as a whole."""
    endings = tuple(f".{module}" for module in modules)
    is_ambiguous = any(other.endswith(endings) for other in set(others).difference(modules))
    return "|".join(map(re.escape, modules)) if is_ambiguous else modules


def _start_of(config: Mapping[str, Any]) -> str:
    return str(config.get("init_lora_weights")).lower()


def _check(config: Mapping[str, Any], file: Path) -> None:
    if config.get("peft_type") != "LORA":
        raise InputError(f"{file} sets peft_type to {config.get('peft_type')!r}, but claret reads only 'LORA'")
    KEYS.check(config, file, InputError)
    if _start_of(config) not in (*_STARTS_THAT_KEEP_THE_BASE, *_STARTS_FROM_THE_BASE):
        raise InputError(
            f"{file} sets init_lora_weights to {config['init_lora_weights']!r}, which changes the base weights in a "
            "way that claret cannot repeat; save it as plain LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )


def _low_rank(
    module: str, sides: Mapping[str, Array], is_embedding: bool, config: Mapping[str, Any], file: Path
) -> LowRank:
    if len(sides) < 2:
        raise InputError(f"{file} has only one of the two matrices of {module!r}")
    down, up = sides["A"], sides["B"]
    if not (down.ndim == up.ndim > 1 and down.size and up.size and len(down) % up.shape[1] == 0):
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        raise InputError(f"the matrices of {module!r} in {file} have the shapes {shapes}, which do not fit together")
    rank = _setting_for(module, config.get("rank_pattern"), config.get("r", up.shape[1]))
    if rank not in (up.shape[1], len(down)):
        raise InputError(f"{module!r} has the rank {up.shape[1]} in {file}, but r and rank_pattern give it {rank!r}")
    alpha = _setting_for(module, config.get("alpha_pattern"), config.get("lora_alpha", 8))
    return LowRank(down, up, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank), is_embedding)


def _setting_for(module: str, patterns: Mapping[str, Any] | None, usual: Any) -> Any:
    """The first pattern counts that matches the module's name from its start, or from after a dot, to its end."""
    found = (x for key, x in (patterns or {}).items() if key == module or re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, usual)


def scores_tokens(module: str) -> bool:
    """Whether it is the layer that makes a vocabulary's logits. Whisper's name is also that of others' inner layers."""
    return module.endswith("lm_head") or module == "proj_out"


def _is_target(module: str, config: Mapping[str, Any]) -> bool:
    targets = config.get("target_modules")
    if _is_among(module, config.get("exclude_modules") or ()):
        return False
    if targets in (None, "all-linear") or (config.get("ensure_weight_tying") and scores_tokens(module)):
        return True
    if not _is_among(module, targets):
        return False
    numbers = config.get("layers_to_transform")
    lists = config.get("layers_pattern")
    if numbers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    places = [rf"(?:^|\.){x}" for x in ([lists] if isinstance(lists, str) else lists)] if lists else [r"\.[^.]*"]
    match = next(filter(None, (re.search(rf"{place}\.(?P<number>\d+)\.", module) for place in places)), None)
    return match is not None and int(match["number"]) in ([numbers] if isinstance(numbers, int) else numbers)


def _is_among(module: str, names: str | Collection[str]) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)
