"""Llama: pre-norm blocks of grouped attention with rotary positions, and a gated MLP."""

from dataclasses import dataclass
from typing import Any

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures.blocks import Decoder, DecoderInputs, GatedMLP, rotary_frequencies
from claret.session.architectures.family import Family
from claret.session.nn.attention import KVCache, Rotary, attention, merge_heads, split_heads
from claret.session.nn.layers import Dense, Embedding, RMSNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


@dataclass
class Config:
    """The settings, by their names in config.json."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = 0
    head_dim: int = 0
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        rope = self.rope_parameters or {}
        if rope.get("rope_type", "default") != "default":
            raise ValueError(f"the rope_type {rope['rope_type']!r} is not supported")
        self.rope_theta = rope.get("rope_theta", self.rope_theta)


class Attention(Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.q_proj = Dense(config.num_attention_heads * config.head_dim, config.attention_bias)
        self.k_proj = Dense(config.num_key_value_heads * config.head_dim, config.attention_bias)
        self.v_proj = Dense(config.num_key_value_heads * config.head_dim, config.attention_bias)
        self.o_proj = Dense(config.hidden_size, config.attention_bias)

    def forward(self, x: Tensor, rotate: Rotary, mask: Tensor, cache: KVCache | None) -> Tensor:
        query = rotate(split_heads(self.q_proj(x), self.config.num_attention_heads))
        key = rotate(split_heads(self.k_proj(x), self.config.num_key_value_heads))
        value = split_heads(self.v_proj(x), self.config.num_key_value_heads)
        return self.o_proj(merge_heads(attention(query, key, value, mask=mask, causal=True, cache=cache)))


class Block(Module):
    def __init__(self, config: Config) -> None:
        self.input_layernorm = RMSNorm(config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.rms_norm_eps)
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.mlp_bias)

    def forward(self, x: Tensor, rotate: Rotary, mask: Tensor, cache: KVCache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotate, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class LlamaModel(Decoder):
    output = "last_hidden_state"

    def __init__(self, config: Config) -> None:
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = [Block(config) for _ in range(config.num_hidden_layers)]
        self.norm = RMSNorm(config.rms_norm_eps)

    def forward(self, inputs: DecoderInputs) -> Tensor:
        rotate = Rotary(inputs.positions, rotary_frequencies(self.config.head_dim, self.config.rope_theta))
        x = self.embed_tokens(inputs.ids)
        for layer, cache in zip(self.layers, inputs.caches, strict=True):
            x = layer(x, rotate, inputs.mask, cache)
        return self.norm(x)


class LlamaForCausalLM(Decoder):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.model = LlamaModel(config)
        tied = self.model.embed_tokens.weight if config.tie_word_embeddings else None
        self.lm_head = Dense(config.vocab_size, bias=False, weight=tied)

    def forward(self, inputs: DecoderInputs) -> Tensor:
        return self.lm_head(self.model(inputs))


FAMILY = Family(
    Config,
    {"LlamaModel": LlamaModel, "LlamaForCausalLM": LlamaForCausalLM},
    prefix="model",
    keys=SettingsKeys(
        honoured=["max_position_embeddings"],
        no_effect=["pretraining_tp", "is_llama_config"],
        refused={"hidden_act": ["silu"], "rope_scaling": [], "attention_dropout": [0], "rope_interleaved": [False]},
    ),
    ties={"lm_head.weight": "model.embed_tokens.weight"},
)
