"""The table of llama.cpp's architectures, and how each names and lays out the weights of transformers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.geometry import FLOAT32
from claret.runtime.model.formats.gguf.container import Stored

EMBEDDING, HEAD, POSITIONS = "token_embd.weight", "output.weight", "position_embd.weight"

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class Architecture:
    """A value of general.architecture.

    Attributes:
        model_types: The families of transformers that it stands for. A file is read as the first.
        modules: llama.cpp's name for each of their modules, with {} for a layer's number.
        biased: Those of its modules, by their last names, whose bias llama.cpp adds.
        interleaves: Rotary positions turn neighbouring features of a head, where transformers turns its two halves.
        window_period: By default each so-manyth layer attends to all. 0 if layers cannot differ so.
        largest: The number of layers of the Gemma that scales its queries by another rule.
    """

    name: str
    model_types: Sequence[str]
    class_name: str
    modules: Mapping[str, str]
    biased: Sequence[str] = ()
    interleaves: bool = False
    window_period: int = 0
    largest: int = 0

    @property
    def is_gemma(self) -> bool:
        return self.name.startswith("gemma")

    def query_scalar(self, config: Mapping[str, Any]) -> int:
        """Gemma's query_pre_attn_scalar. A file does not hold it, so llama.cpp tells it from the model's size."""
        is_largest = config["num_hidden_layers"] == self.largest
        return int(config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"])


def _decoder(*layer: Mapping[str, str], has_head: bool = True) -> dict[str, str]:
    inner = {f"model.layers.{{}}.{ours}": f"blk.{{}}.{theirs}" for part in layer for ours, theirs in part.items()}
    head = {"lm_head": "output"} if has_head else {}
    return {"model.embed_tokens": "token_embd", **inner, "model.norm": "output_norm", **head}


_BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.down_proj": "ffn_down",
}
_LLAMA = _BLOCK | {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
}
_PHI3 = _BLOCK | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
_GEMMA = _LLAMA | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_HEAD_NORMS = {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
_GPT2 = {
    "transformer.wte": "token_embd",
    "transformer.wpe": "position_embd",
    "transformer.h.{}.ln_1": "blk.{}.attn_norm",
    "transformer.h.{}.attn.c_attn": "blk.{}.attn_qkv",
    "transformer.h.{}.attn.c_proj": "blk.{}.attn_output",
    "transformer.h.{}.ln_2": "blk.{}.ffn_norm",
    "transformer.h.{}.mlp.c_fc": "blk.{}.ffn_up",
    "transformer.h.{}.mlp.c_proj": "blk.{}.ffn_down",
    "transformer.ln_f": "output_norm",
    "lm_head": "output",
}
_QKV = "attn_q", "attn_k", "attn_v"
_LLAMA_BIASES = *_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"
_GPT2_BIASES = "attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down", "output_norm"

_ROWS = (
    Architecture("llama", ["llama", "mistral"], "LlamaForCausalLM", _decoder(_LLAMA), _LLAMA_BIASES, interleaves=True),
    Architecture("smollm3", ["smollm3"], "SmolLM3ForCausalLM", _decoder(_LLAMA), interleaves=True),
    Architecture("qwen2", ["qwen2"], "Qwen2ForCausalLM", _decoder(_LLAMA), _QKV),
    Architecture("qwen3", ["qwen3"], "Qwen3ForCausalLM", _decoder(_LLAMA, _HEAD_NORMS)),
    Architecture(
        "gemma2", ["gemma2"], "Gemma2ForCausalLM", _decoder(_GEMMA, has_head=False), window_period=2, largest=46
    ),
    Architecture(
        "gemma3", ["gemma3_text"], "Gemma3ForCausalLM", _decoder(_GEMMA, _HEAD_NORMS), window_period=6, largest=62
    ),
    Architecture("phi3", ["phi3"], "Phi3ForCausalLM", _decoder(_PHI3)),
    Architecture("gpt2", ["gpt2"], "GPT2LMHeadModel", _GPT2, _GPT2_BIASES),
)
ARCHITECTURES = {row.name: row for row in _ROWS}
BY_MODEL_TYPE = {model_type: row for row in _ROWS for model_type in row.model_types}


class Layout:
    """One model's weights on their way to a file and back. `config` has every setting, with its defaults filled in."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.architecture = BY_MODEL_TYPE[config["model_type"]]
        self._config = config
        modules = self.architecture.modules
        biased = {ours: x for ours, x in modules.items() if x.rpartition(".")[2] in self.architecture.biased}
        self._to_file = {f"{ours}.weight": f"{theirs}.weight" for ours, theirs in modules.items()}
        self._to_file |= {f"{ours}.bias": f"{theirs}.bias" for ours, theirs in biased.items()}
        self._from_file = {theirs: ours for ours, theirs in self._to_file.items()}

    def file_name(self, name: str) -> str | None:
        return _rename(name, self._to_file)

    def model_name(self, file_name: str) -> str | None:
        return _rename(file_name, self._from_file)

    def is_transposed(self, file_name: str) -> bool:
        """GPT-2 keeps its layers' matrices as inputs by outputs."""
        return self.architecture.name == "gpt2" and file_name.startswith("blk.")

    def changes_values(self, file_name: str) -> bool:
        """Whether a tensor's values differ in the file, and not only their order."""
        return self._shifts(file_name) or self._scale(file_name) != 1

    def to_file(self, file_name: str, value: Stored) -> Stored:
        value = value.T if self.is_transposed(file_name) else value
        return self.rows_to_file(file_name, np.asarray(value, FLOAT32) + 1 if self._shifts(file_name) else value)

    def from_file(self, file_name: str, value: Stored) -> Stored:
        value = self.rows_from_file(file_name, value)
        value = np.asarray(value, FLOAT32) - 1 if self._shifts(file_name) else value
        return value.T if self.is_transposed(file_name) else value

    def rows_to_file(self, file_name: str, value: Stored) -> Stored:
        """For anything with a row for each of a layer's outputs: its matrix, its bias, or an adapter's second."""
        return self._convert_rows(file_name, value, (2, -1), self._scale(file_name))

    def rows_from_file(self, file_name: str, value: Stored) -> Stored:
        return self._convert_rows(file_name, value, (-1, 2), 1 / self._scale(file_name))

    def _convert_rows(self, file_name: str, value: Stored, pairs: tuple[int, int], scale: float) -> Stored:
        if scale != 1:
            return np.asarray(np.asarray(value, FLOAT32) * scale)
        if not (self.architecture.interleaves and file_name.split(".")[-2] in ("attn_q", "attn_k")):
            return value
        heads, rest = divmod(value.shape[0], self._config["head_dim"])
        if rest:  # whoever takes the weight refuses its shape
            return value
        order = np.arange(value.shape[0]).reshape(heads, *pairs).swapaxes(1, 2).reshape(-1)
        return value[order]

    def _shifts(self, file_name: str) -> bool:
        """Gemma multiplies by one plus a norm's weight, and llama.cpp by the weight."""
        return self.architecture.is_gemma and file_name.endswith("norm.weight")

    def _scale(self, file_name: str) -> float:
        """Where llama.cpp would scale Gemma's queries otherwise than the settings ask, their last weight makes up."""
        last = {"gemma2": ".attn_q.weight", "gemma3": ".attn_q_norm.weight"}.get(self.architecture.name)
        if not (last and file_name.endswith(last)):
            return 1
        return float((self.architecture.query_scalar(self._config) / self._config["query_pre_attn_scalar"]) ** 0.5)


def _rename(name: str, table: Mapping[str, str]) -> str | None:
    found = table.get(_LAYER.sub("{}", name)) if "{}" not in name else None
    return found and found.format(*_LAYER.findall(name))
