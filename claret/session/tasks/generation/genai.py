"""Writes genai_config.json, with which onnxruntime-genai serves a decoder that claret has built."""

from collections.abc import Sequence
from typing import Any

from claret.runtime.model.declarations import declared_caches
from claret.runtime.model.model import Model
from claret.session.tasks.generation.config import GenerationConfig
from claret.session.tasks.text.folder import Folder

FILE = "genai_config.json"

_SEARCH = "min_length", "no_repeat_ngram_size", "repetition_penalty", "temperature", "top_k", "top_p"


def genai_settings(model: Model, folder: Folder, end_ids: Sequence[int], context_length: int) -> dict[str, Any]:
    """The graph holds all that is particular to a family, so its type is the general one."""
    caches = declared_caches(model.skeleton.graph.input)
    _, heads, _, head_size = next(spec.shape for spec in model.inputs if spec.name in caches) or ()
    inputs = {spec.name: spec.name for spec in model.inputs if spec.name not in caches}
    decoder: dict[str, Any] = {
        "filename": folder.file.name,
        "session_options": {"provider_options": []},
        "head_size": head_size,
        "hidden_size": folder.setting("hidden_size", "n_embd") or 0,
        "num_attention_heads": folder.setting("num_attention_heads", "n_head") or heads,
        "num_key_value_heads": heads,
        "num_hidden_layers": len(caches) // 2,
        "inputs": inputs | {f"past_{part}_names": f"past_key_values.%d.{part}" for part in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{part}_names": f"present.%d.{part}" for part in ("key", "value")},
    }
    first_end = next(iter(end_ids), 0)
    ids = {name: folder.setting(name) for name in ("bos_token_id", "pad_token_id")}
    published = GenerationConfig(folder).read()
    search = {name: published[name] for name in _SEARCH if name in published}
    return {
        "model": {
            "type": "decoder",
            "vocab_size": (model.outputs[0].shape or [0])[-1],
            "context_length": context_length,
            "eos_token_id": list(end_ids),
            **{name: first_end if value is None else value for name, value in ids.items()},
            "decoder": decoder,
        },
        "search": {"max_length": context_length, "do_sample": False, "past_present_share_buffer": False, **search},
    }
