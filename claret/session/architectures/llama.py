"""Llama: pre-norm blocks of grouped attention with rotary positions, and a gated MLP."""

from dataclasses import dataclass

from claret.session.architectures.blocks import DecoderInputs, GatedMLP, rotary_frequencies
from claret.session.nn.attention import KVCache, Rotary, attention, merge_heads, split_heads
from claret.session.nn.layers import Dense, Embedding, RMSNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


@dataclass(frozen=True)
class Config:
    """The settings, by their names in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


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


class LlamaModel(Module):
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


class LlamaForCausalLM(Module):
    def __init__(self, config: Config) -> None:
        self.model = LlamaModel(config)
        tied = self.model.embed_tokens.weight if config.tie_word_embeddings else None
        self.lm_head = Dense(config.vocab_size, bias=False, weight=tied)

    def forward(self, inputs: DecoderInputs) -> Tensor:
        return self.lm_head(self.model(inputs))
