"""Gemma 2, a Llama with norms after its sublayers too, windows and caps; and Gemma 3, for text alone."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones, llama
from claret.session.architectures.backbones import Features, Outputs
from claret.session.architectures.blocks import fixed
from claret.session.architectures.rotary import SLIDING, parameters_for
from claret.session.nn import functions
from claret.session.nn.attention import KVCache, Rotary
from claret.session.nn.tensor import Tensor


@dataclass
class Gemma2Config(llama.Config):
    vocab_size: int = 256000
    hidden_size: int = 2304
    intermediate_size: int = 9216
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int | None = 4
    head_dim: int = 256
    hidden_activation: str = "gelu_pytorch_tanh"
    max_position_embeddings: int = 8192
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 0
    query_pre_attn_scalar: float = 256
    sliding_window: int | None = 4096
    sliding_window_pattern: int = fixed(2)
    layer_types: list[str] | None = None
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0
    mlp_bias: bool = fixed(False)

    norm_offset = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hidden_act = self.hidden_activation

    def is_sliding(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def attention_settings(self, layer: int) -> dict[str, Any]:
        scoring = {"scale": self.query_pre_attn_scalar**-0.5, "softcap": self.attn_logit_softcapping or 0}
        return super().attention_settings(layer) | scoring


@dataclass
class Gemma3Config(Gemma2Config):
    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    rope_theta: float = 1e6
    rope_local_base_freq: float = 10000.0
    sliding_window_pattern: int = 6
    attn_logit_softcapping: float | None = fixed(None)
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool = False

    def rope_settings(self, layer_type: str) -> dict[str, Any]:
        own = parameters_for(layer_type, self.rope_parameters)
        if layer_type == SLIDING:
            return {"rope_theta": self.rope_local_base_freq} | own
        return {"rope_theta": self.rope_theta} | own | parameters_for(layer_type, self.rope_scaling)

    def attention_settings(self, layer: int) -> dict[str, Any]:
        settings = super().attention_settings(layer)
        settings["norm"] = self.norm
        if self.use_bidirectional_attention:  # the window then has a half on each side
            settings |= {"causal": False, "window": settings["window"] and settings["window"] // 2 + 1}
        return settings


class Block(llama.Block):
    def __init__(self, config: llama.Config, layer: int) -> None:
        super().__init__(config, layer)
        self.pre_feedforward_layernorm = config.norm()
        self.post_feedforward_layernorm = config.norm()

    def forward(self, x: Tensor, mask: Tensor, rotate: Rotary | None, cache: KVCache | None) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), mask, rotate=rotate, cache=cache))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class GemmaModel(llama.LlamaModel):
    block = Block

    def embed(self, ids: Tensor) -> Tensor:
        return self.embed_tokens(ids) * math.sqrt(self.embed_tokens.features)

    def features(self, with_caches: bool) -> Features:
        if with_caches and not self.config.attention_settings(0)["causal"]:
            raise ValueError("with use_bidirectional_attention it cannot generate text")
        return super().features(with_caches)


def _predict_next_token(features: Features, config: Gemma2Config) -> Outputs:
    logits = backbones.predict_next_token(features, config)["logits"]
    cap = config.final_logit_softcapping
    return {"logits": functions.tanh(logits / cap) * cap if cap else logits}


_NO_EFFECT = "sliding_window_size", "_sliding_window_pattern", "is_decoder"
GEMMA2 = dataclasses.replace(
    llama.FAMILY,
    config=Gemma2Config,
    classes=backbones.classes("Gemma2", GemmaModel, **llama.HEADS | {"ForCausalLM": _predict_next_token}),
    keys=SettingsKeys((), _NO_EFFECT, refused={"is_causal": [True], "use_bidirectional_attention": [False]}),
)
GEMMA3 = dataclasses.replace(
    llama.FAMILY,
    config=Gemma3Config,
    classes={
        **backbones.classes("Gemma3Text", GemmaModel, ForSequenceClassification=backbones.classify_by_last_token),
        "Gemma3ForCausalLM": functools.partial(backbones.WithHead, GemmaModel, _predict_next_token),
    },
    keys=SettingsKeys((), _NO_EFFECT, refused={"is_causal": [True]}),
)
