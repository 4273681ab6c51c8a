"""A model's settings: the entries of config.json and generation_config.json, and the metadata that say the same."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from claret.errors import ModelError, warn
from claret.geometry import Array
from claret.runtime.model.formats.gguf import rotary
from claret.runtime.model.formats.gguf.container import GgufFile, Strings, to_python
from claret.runtime.model.formats.gguf.layouts import ARCHITECTURES, BY_MODEL_TYPE, EMBEDDING, HEAD, Architecture
from claret.runtime.model.formats.settings import SettingsKeys

SLIDING, FULL = "sliding_attention", "full_attention"

# After the architecture's name: each key, its type, and what transformers calls it for most families and for GPT-2.
_SIZES = (
    ("context_length", int, "max_position_embeddings", "n_positions"),
    ("embedding_length", int, "hidden_size", "n_embd"),
    ("feed_forward_length", int, "intermediate_size", "n_inner"),
    ("block_count", int, "num_hidden_layers", "n_layer"),
    ("attention.head_count", int, "num_attention_heads", "n_head"),
    ("attention.layer_norm_rms_epsilon", float, "rms_norm_eps", None),
    ("attention.layer_norm_epsilon", float, None, "layer_norm_epsilon"),
)
_WINDOW, _PERIOD, _LOCAL_BASE = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"
_SCALING = (
    "type", "factor", "attn_factor", "original_context_length", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow",
)  # fmt: skip
_HONOURED = (
    *(row[0] for row in _SIZES), "attention.head_count_kv", "attention.key_length", "attention.value_length", _WINDOW,
    "rope.freq_base", "rope.dimension_count", "rope.scale_linear", *(f"rope.scaling.{key}" for key in _SCALING),
)  # fmt: skip
_NO_EFFECT = "vocab_size", "rope.scaling.finetuned", "pooling_type", "tensor_data_layout"
_REFUSED: dict[str, Sequence[Any]] = {
    "expert_count": [0], "expert_used_count": [0], "attention.causal": [True], "attention.max_alibi_bias": [0],
    "attention.clamp_kqv": [0], "attention.scale": [0], "attention.temperature_scale": [0], "logit_scale": [0, 1],
    "residual_scale": [0, 1], "embedding_scale": [0, 1], "rope.scaling.yarn_ext_factor": [1],
    "rope.scaling.yarn_log_multiplier": [0], "rope.scaling.alpha": [0], "attn_logit_softcapping": [0],
    "final_logit_softcapping": [0], _PERIOD: [], _LOCAL_BASE: [],
}  # fmt: skip
# With llama.cpp's defaults.
_CAPS: dict[str, dict[str, float | None]] = {
    "gemma2": {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": {"final_logit_softcapping": None},
}
_TOKENIZER_KEYS = SettingsKeys(
    honoured=(
        "model", "pre", "tokens", "token_type", "scores", "merges", "add_bos_token", "add_eos_token",
        "add_space_prefix",
        *(f"{x}_token_id" for x in ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask")),
    ),
    no_effect=(
        "add_sep_token", "add_padding_token", "add_unknown_token", "cls_token_id", "token_type_count",
        *(f"fim_{x}_token_id" for x in ("pre", "suf", "mid", "pad", "rep", "sep")),
        *(f"{x}_token_id" for x in ("prefix", "suffix", "middle")),
    ),
    refused={"remove_extra_whitespaces": [False], "precompiled_charsmap": [[]]},
)  # fmt: skip
_SAMPLING = {
    "temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty",
}  # fmt: skip
# What llama.cpp builds whatever a file says.
_FIXED: dict[str, Sequence[Any]] = {
    "hidden_act": ["silu", "swish"],
    "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"],
    "activation_function": ["gelu_pytorch_tanh", "gelu_new"],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
    "use_bidirectional_attention": [False],
}
# The modules to which each of Llama's settings gives a bias. In llama.cpp each one is optional.
_BIASES = {
    "attention_bias": {"attn_q", "attn_k", "attn_v", "attn_output"},
    "mlp_bias": {"ffn_gate", "ffn_up", "ffn_down"},
}
_HEADS_SHARE_WIDTH = "qwen2", "phi3"  # llama.cpp loads these with no other head_dim
_NO_ROPE_PERIOD = 4  # SmolLM3's
_MOST_FEATURES = 1 << 16  # of a head


def read_config(file: GgufFile) -> dict[str, Any]:
    """The entries of config.json."""
    architecture = _architecture_of(file)
    name = architecture.name
    _check_keys(file, architecture)
    if EMBEDDING not in file.tensors:
        raise ModelError(f"{file.path} lacks the tensor {EMBEDDING!r}")
    config: dict[str, Any] = {"model_type": architecture.model_types[0], "architectures": [architecture.class_name]}
    for key, kind, own_key in _sizes_of(architecture):
        config[own_key] = file.require(f"{name}.{key}", kind)
        if not config[own_key] > 0:
            raise ModelError(f"{file.path} sets {name}.{key} to {config[own_key]}, but it must be positive")
    if (layers := file.get(f"{name}.block_count", int)) > len(file.tensors):
        raise ModelError(f"{file.path} sets {name}.block_count to {layers:,}, but has only {len(file.tensors)} tensors")
    config["vocab_size"] = file.tensors[EMBEDDING].shape[0]
    config["tie_word_embeddings"] = HEAD not in file.tensors
    config |= _token_ids(file, config["vocab_size"])
    if name != "gpt2":
        config |= _read_heads(file, name, config)
        config |= _read_family(file, architecture, config)
    return config


def zero_biases(file: GgufFile, config: Mapping[str, Any]) -> dict[str, int]:
    """The biases that the settings imply but no layer of the file has, with their lengths."""
    lacking = {module for key, modules in _BIASES.items() if config.get(key) for module in modules} - _biased(file)
    weights = (name for name in file.tensors if name.endswith(tuple(f".{module}.weight" for module in lacking)))
    return {name.removesuffix("weight") + "bias": file.tensors[name].shape[0] for name in weights}


def _biased(file: GgufFile) -> set[str]:
    return {name.split(".")[-2] for name in file.tensors if name.endswith(".bias")}


def read_generation(file: GgufFile) -> dict[str, Any]:
    """The entries of generation_config.json. Those that only llama.cpp has keep their names, and so get a warning."""
    prefix = "general.sampling."
    keys = [key for key in file.metadata if key.startswith(prefix)]
    return {_SAMPLING.get(key.removeprefix(prefix), key): to_python(file.metadata[key]) for key in keys}


def write_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Array]]:
    """The metadata, and the tensors that hold settings. A ValueError names what llama.cpp lacks.

    Args:
        config: Every setting, with its defaults filled in.
    """
    architecture = BY_MODEL_TYPE[config["model_type"]]
    name = architecture.name
    for key, allowed in _FIXED.items():
        if config.get(key) not in (None, *allowed):
            raise ValueError(f"{key}={config[key]!r}")
    if name == "gpt2":
        config = {**config, "n_inner": config.get("n_inner") or 4 * config["n_embd"]}
    entries = {key: kind(config[own_key]) for key, kind, own_key in _sizes_of(architecture)}
    entries["vocab_size"] = config["vocab_size"]
    tensors: dict[str, Array] = {}
    if name != "gpt2":
        if name in _HEADS_SHARE_WIDTH and config["head_dim"] * config["num_attention_heads"] != config["hidden_size"]:
            raise ValueError(f"head_dim={config['head_dim']} beside hidden_size={config['hidden_size']}")
        entries["attention.head_count_kv"] = config["num_key_value_heads"]
        entries |= dict.fromkeys(("attention.key_length", "attention.value_length"), config["head_dim"])
        entries |= _write_family(config, architecture)
        rope = config["rope_parameters"].get(FULL, config["rope_parameters"])
        features = int(config["head_dim"] * (rope.get("partial_rotary_factor", 1) if name == "phi3" else 1))
        rope_entries, tensors = rotary.write(rope, name, features, config["max_position_embeddings"])
        if SLIDING in config["layer_types"] and name == "gemma3" and rope_entries.get("scaling.attn_factor", 1) != 1:
            raise ValueError("an attention_factor or mscale in only the layers without a window")
        entries |= {f"rope.{key}": value for key, value in rope_entries.items()}
    return {"general.architecture": name} | {f"{name}.{key}": typed(x) for key, x in entries.items()}, tensors


def write_generation(generation: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: x for key, own_key in _SAMPLING.items() if isinstance(x := generation.get(own_key), int | float)}
    return {f"general.sampling.{key}": (np.int32 if key == "top_k" else np.float32)(x) for key, x in given.items()}


def typed(value: bool | float | str) -> Any:
    """A setting in the type that llama.cpp demands of most."""
    return {bool: np.bool_, int: np.uint32, float: np.float32, str: str}[type(value)](value)


def _sizes_of(architecture: Architecture) -> list[tuple[str, type, str]]:
    chosen = ((key, kind, gpt2 if architecture.name == "gpt2" else usual) for key, kind, usual, gpt2 in _SIZES)
    return [(key, kind, own_key) for key, kind, own_key in chosen if own_key]


def _architecture_of(file: GgufFile) -> Architecture:
    if file.get("general.type", str) == "adapter":
        raise ModelError(f"{file.path} is an adapter; pass its base as the model, and this as the adapter")
    if (name := file.require("general.architecture", str)) not in ARCHITECTURES:
        raise ModelError(
            f"{file.path} has the architecture {name!r:.80}, which claret does not build; export the model that it was "
            f"made from to ONNX. The architectures are {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]


def _check_keys(file: GgufFile, architecture: Architecture) -> None:
    """Keys outside the architecture's and the tokenizer's only describe a file."""
    own = [*_CAPS[architecture.name], _PERIOD, _LOCAL_BASE] if architecture.is_gemma else []
    model_keys = SettingsKeys([*_HONOURED, *own], _NO_EFFECT, {x: _REFUSED[x] for x in _REFUSED if x not in own})
    for prefix, keys in (f"{architecture.name}.", model_keys), ("tokenizer.ggml.", _TOKENIZER_KEYS):
        refused = {prefix + key: harmless for key, harmless in keys.refused.items()}
        known = [prefix + key for key in (*keys.honoured, *keys.no_effect)]
        others = {x: to_python(file.metadata[x]) for x in file.metadata if x.startswith(prefix) and x not in known}
        SettingsKeys((), refused=refused).check(others, file.path)


def _token_ids(file: GgufFile, count: int) -> dict[str, int | None]:
    """All three, since a family's defaults may lie outside this vocabulary."""
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, Strings) and tokens.count > count:
        raise ModelError(f"{file.path} has {tokens.count:,} tokens, but its tensor {EMBEDDING!r} has {count:,} rows")
    roles = {"bos": "bos", "eos": "eos", "pad": "padding"}
    ids = {f"{role}_token_id": file.get(f"tokenizer.ggml.{x}_token_id", int, -1) for role, x in roles.items()}
    return {key: x if 0 <= x < count else None for key, x in ids.items()}


def _read_heads(file: GgufFile, name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    heads = config["num_attention_heads"]
    size = file.get(f"{name}.attention.key_length", int, config["hidden_size"] // heads)
    features = file.get(f"{name}.rope.dimension_count", int, size)
    if size % 2 or not 0 < size <= _MOST_FEATURES or file.get(f"{name}.attention.value_length", int, size) != size:
        raise ModelError(f"{file.path} must have the same even {name}.attention.key_length and value_length")
    if features != size and not (name == "phi3" and 0 < features < size):
        raise ModelError(f"{file.path} sets {name}.rope.dimension_count to {features}, but its heads have {size}")
    rope = rotary.read(file, name, features, config["max_position_embeddings"])
    if features != size:
        share = features / size
        rope["partial_rotary_factor"] = share if int(size * share) == features else math.nextafter(share, 1)
    kv_heads = file.get(f"{name}.attention.head_count_kv", int, heads)
    return {"num_key_value_heads": kv_heads, "head_dim": size, "rope_parameters": rope}


def _read_family(file: GgufFile, architecture: Architecture, config: Mapping[str, Any]) -> dict[str, Any]:
    name = architecture.name
    window = file.get(f"{name}.{_WINDOW}", int, 4096 if name == "gemma2" else 0) or None
    if architecture.is_gemma:
        return _read_gemma(file, architecture, config, window)
    if name == "phi3":
        original = file.get("phi3.rope.scaling.original_context_length", int) or config["max_position_embeddings"]
        return {"sliding_window": window, "original_max_position_embeddings": original}
    if name == "llama":
        biases = {key: bool(_biased(file) & modules) for key, modules in _BIASES.items()}
        if window and not any(biases.values()):  # Mistral has none
            return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
        return biases
    # Qwen's converters copy a window that is switched off, and llama.cpp has none for these.
    return {"no_rope_layer_interval": _NO_ROPE_PERIOD} if name == "smollm3" else {}


def _read_gemma(
    file: GgufFile, architecture: Architecture, config: Mapping[str, Any], window: int | None
) -> dict[str, Any]:
    name = architecture.name
    layers = config["num_hidden_layers"]
    if isinstance(slides := file.metadata.get(f"{name}.{_PERIOD}"), np.ndarray) and window:
        layer_types = [SLIDING if x else FULL for x in slides]
    else:
        period = file.get(f"{name}.{_PERIOD}", int, architecture.window_period) if window else 1
        layer_types = _layer_types(period, layers)
    own = {key: file.get(f"{name}.{key}", float, default) or None for key, default in _CAPS[name].items()}
    own |= {"layer_types": layer_types, "query_pre_attn_scalar": architecture.query_scalar(config)}
    own["sliding_window"] = window or config["max_position_embeddings"]
    rope = config["rope_parameters"]
    local_base = file.get(f"{name}.{_LOCAL_BASE}", float, 10000.0 if name == "gemma3" else rope["rope_theta"])
    if name == "gemma3":
        own["rope_parameters"] = {FULL: rope, SLIDING: {"rope_type": "default", "rope_theta": local_base}}
    elif local_base != rope["rope_theta"]:
        raise ModelError(f"{file.path} sets {name}.{_LOCAL_BASE} to {local_base}, which claret does not support")
    return own


def _write_family(config: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    layers = config["num_hidden_layers"]
    if architecture.is_gemma:
        return _write_gemma(config, architecture)
    if architecture.name == "smollm3":
        usual = [kind == SLIDING for kind in _layer_types(_NO_ROPE_PERIOD, layers)]
        if list(map(bool, config["no_rope_layers"][:layers])) != usual:
            raise ValueError(f"no_rope_layers={config['no_rope_layers']}")
    if config["model_type"] not in ("mistral", "phi3"):
        if SLIDING in (config.get("layer_types") or ()):
            raise ValueError("use_sliding_window=True")
        return {}
    window = config.get("sliding_window") or 0
    if 0 < window < config["max_position_embeddings"] and SLIDING in config["layer_types"]:
        warn(f"llama.cpp ignores this family's sliding_window, so its answers differ past {window:,} tokens")
    if FULL in config["layer_types"]:  # a file's window would be read as that of all layers
        window = 0
    return {_WINDOW: window} if window or architecture.name == "phi3" else {}


def _write_gemma(config: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    caps = _CAPS[architecture.name]
    if lacking := [key for key, default in caps.items() if default and not config.get(key)]:
        raise ValueError(f"{lacking[0]}=None")
    entries: dict[str, Any] = {key: float(config[key]) for key in caps if config.get(key)}
    layer_types = list(config["layer_types"])
    if SLIDING not in layer_types:  # llama.cpp aborts on a window that no layer has, and gives Gemma 2 one by default
        return entries | ({_WINDOW: config["max_position_embeddings"]} if architecture.name == "gemma2" else {})
    periods = (architecture.window_period, *range(1, len(layer_types) + 2))
    if not (period := next((x for x in periods if _layer_types(x, len(layer_types)) == layer_types), 0)):
        raise ValueError(f"layer_types={layer_types}")
    entries |= {_WINDOW: config.get("sliding_window") or config["max_position_embeddings"], _PERIOD: period}
    if local := config["rope_parameters"].get(SLIDING):
        if local.get("rope_type", "default") != "default":
            raise ValueError(f"rope_type={local['rope_type']!r} in layers with a window")
        entries[_LOCAL_BASE] = float(local["rope_theta"])
    return entries


def _layer_types(period: int, count: int) -> list[str]:
    return [FULL if period and (at + 1) % period == 0 else SLIDING for at in range(count)]
