"""Rotary positions: transformers' rope_parameters, and the metadata and tensors that say the same to llama.cpp."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from claret.errors import ModelError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.formats.gguf.container import GgufFile

# Each holds a divisor for every frequency.
FACTORS, LONG_FACTORS, SHORT_FACTORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
TENSORS = {"llama": (FACTORS,), "phi3": (LONG_FACTORS, SHORT_FACTORS)}  # by the architectures that read them

_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def read(file: GgufFile, architecture: str, features: int, context: int) -> dict[str, Any]:
    """rope_parameters, for so many turning features of a head."""

    def get(key: str, kind: type, default: Any = None) -> Any:
        return file.get(f"{architecture}.rope.{key}", kind, default)

    def factors(name: str) -> Array:
        if name not in file.tensors or file.tensors[name].shape != (features // 2,):
            raise ModelError(f"{file.path} must have a tensor {name!r} of shape [{features // 2}]")
        return np.asarray(file.tensors[name], FLOAT32)

    plain = {"rope_theta": get("freq_base", float, 10000.0)}
    kind = get("scaling.type", str, "linear")
    factor = 1.0 if kind == "none" else get("scaling.factor", float) or get("scale_linear", float) or 1.0
    original = get("scaling.original_context_length", int) or context
    attention_factor = get("scaling.attn_factor", float, 1.0)
    present = [name for name in TENSORS.get(architecture, ()) if name in file.tensors]
    if kind not in ("none", "linear", "yarn", "longrope") or (kind == "yarn" and present):
        beside = f" beside {present[0]}" if present else ""
        raise ModelError(f"{file.path} sets rope.scaling.type to {kind!r:.80}{beside}, which claret does not support")
    if kind == "yarn":
        attention_factor *= get("scaling.yarn_attn_factor", float) or _yarn_attention(factor)
        betas = {key: x for key in ("beta_fast", "beta_slow") if (x := get(f"scaling.yarn_{key}", float))}
        own = {"factor": factor, "original_max_position_embeddings": original, "attention_factor": attention_factor}
        return {"rope_type": "yarn", **plain, **own, **betas}
    if not present and attention_factor == 1:
        return {"rope_type": "default", **plain} if factor == 1 else {"rope_type": "linear", **plain, "factor": factor}
    tables = [factors(name) * factor for name in TENSORS[architecture]] if present else [np.full(features // 2, factor)]
    llama3 = {"rope_type": "llama3", **plain, "factor": float(tables[0].max()), **_LLAMA3_BAND}
    if present == [FACTORS] and attention_factor == 1 and np.allclose(_llama3_factors(llama3, features), tables[0]):
        return llama3
    # No other kind in transformers takes any list of factors.
    own = {"long_factor": tables[0].tolist(), "short_factor": tables[-1].tolist(), "factor": context / original}
    own |= {"original_max_position_embeddings": original, "attention_factor": attention_factor}
    return {"rope_type": "longrope", **plain, **own}


def write(
    rope: Mapping[str, Any], architecture: str, features: int, context: int
) -> tuple[dict[str, Any], dict[str, Array]]:
    """The metadata under ARCHITECTURE.rope, and the tensors. A ValueError names what llama.cpp lacks."""
    entries: dict[str, Any] = {"freq_base": float(rope["rope_theta"]), "dimension_count": features}
    tensors = {}
    kind = rope.get("rope_type", "default")
    original = rope.get("original_max_position_embeddings") or context
    factor = float(rope.get("factor") or context / original)
    if kind == "linear":
        entries |= {"scaling.type": "linear", "scaling.factor": factor}
    elif kind == "yarn":
        if other := [key for key, x in _YARN_DEFAULTS.items() if rope.get(key) not in (None, x)]:
            raise ValueError(f"{other[0]}={rope[other[0]]!r}")
        entries |= {"scaling.type": "yarn", "scaling.factor": factor, "scaling.original_context_length": original}
        if (wanted := _own_yarn_attention(rope, factor)) is not None:
            entries["scaling.attn_factor"] = wanted / _yarn_attention(factor)
    elif kind == "llama3" and architecture == "llama":
        tensors[FACTORS] = _llama3_factors(rope, features)
    elif kind == "longrope" and architecture == "phi3":
        usual = math.sqrt(1 + math.log(factor) / math.log(original)) if factor > 1 else 1.0
        entries["scaling.original_context_length"] = original
        entries["scaling.attn_factor"] = float(rope.get("attention_factor") or usual)
        tensors = {LONG_FACTORS: np.array(rope["long_factor"]), SHORT_FACTORS: np.array(rope["short_factor"])}
    elif kind not in ("default", "dynamic"):  # the latter begins only past the context
        raise ValueError(f"rope_type={kind!r}")
    return entries, {name: x.astype(FLOAT32) for name, x in tensors.items()}


def _yarn_attention(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _own_yarn_attention(rope: Mapping[str, Any], factor: float) -> float | None:
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return _yarn_attention(factor, rope["mscale"]) / _yarn_attention(factor, rope["mscale_all_dim"])
    return None


def _llama3_factors(rope: Mapping[str, Any], features: int) -> Array:
    """Fast frequencies stay, slow ones are divided by the factor, and those between are blended."""
    frequencies = float(rope["rope_theta"]) ** -(np.arange(0, features, 2) / features)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    factors: Array = 1 / (kept + (1 - kept) / rope["factor"])
    return factors
