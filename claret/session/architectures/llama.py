"""Llama: pre-norm blocks of grouped attention with rotary positions, and a gated MLP. Most decoders vary it."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Decoder, DecoderInputs, Features, Outputs
from claret.session.architectures.blocks import MLP, Attention, fixed
from claret.session.architectures.family import Family
from claret.session.architectures.rotary import FULL, SLIDING, Rope, check_layer_types, parameters_for
from claret.session.nn.attention import KVCache, Rotary
from claret.session.nn.layers import Dense, Dropout, Embedding, RMSNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


@dataclass
class Config:
    """The settings, by their names in config.json. A family that varies Llama overrides them and the methods."""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int = 0
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    max_position_embeddings: int = 2048
    original_max_position_embeddings: int | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10000.0
    partial_rotary_factor: float = fixed(1.0)
    sliding_window: int | None = fixed(None)
    layer_types: list[str] | None = fixed(None)  # noqa: RUF009
    resid_pdrop: float = fixed(0.0)
    num_labels: int = 2
    classifier_dropout: float = 0.1
    token_classification_bias: bool = True

    attention_names: ClassVar[tuple[str, ...]] = "q_proj", "k_proj", "v_proj", "o_proj"
    mlp_names: ClassVar[tuple[str, ...]] = "gate_proj", "up_proj", "down_proj"
    norm_offset: ClassVar[float] = 0.0

    def __post_init__(self) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.layer_types:
            check_layer_types(self.layer_types, self.num_hidden_layers)

    def layer_type(self, layer: int) -> str:
        if self.layer_types:
            return self.layer_types[layer]
        return SLIDING if self.is_sliding(layer) else FULL

    def is_sliding(self, layer: int) -> bool:
        """Decides where `layer_types` is not given."""
        return self.sliding_window is not None

    def has_rope(self, layer: int) -> bool:
        return True

    def rope_settings(self, layer_type: str) -> dict[str, Any]:
        settings = {"rope_theta": self.rope_theta} | parameters_for(
            layer_type, self.rope_scaling or self.rope_parameters
        )
        if self.original_max_position_embeddings:
            settings["original_max_position_embeddings"] = self.original_max_position_embeddings
        return settings | {"partial_rotary_factor": self.partial_rotary_factor}

    def attention_settings(self, layer: int) -> dict[str, Any]:
        """The keywords of `Attention`."""
        return {
            "key_heads": self.num_key_value_heads,
            "head_dim": self.head_dim,
            "bias": self.attention_bias,
            "causal": True,
            "window": self.sliding_window if self.layer_type(layer) == SLIDING else None,
            "dropout": self.attention_dropout,
        }

    def norm(self) -> RMSNorm:
        return RMSNorm(self.rms_norm_eps, offset=self.norm_offset)


class Block(Module):
    def __init__(self, config: Config, layer: int) -> None:
        width = config.hidden_size
        self.input_layernorm = config.norm()
        self.self_attn = Attention(
            config.attention_names, width, config.num_attention_heads, **config.attention_settings(layer)
        )
        self.post_attention_layernorm = config.norm()
        self.mlp = MLP(
            config.mlp_names, width, config.intermediate_size, config.hidden_act, is_gated=True, bias=config.mlp_bias
        )
        self.dropout = Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, mask: Tensor, rotate: Rotary | None, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), mask, rotate=rotate, cache=cache))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class LlamaModel(Decoder):
    prefix = "model"
    block: ClassVar[type[Block]] = Block

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = [self.block(config, layer) for layer in range(config.num_hidden_layers)]
        self.norm = config.norm()

    @property
    def table(self) -> Tensor:
        return self.embed_tokens.weight

    def embed(self, ids: Tensor) -> Tensor:
        return self.embed_tokens(ids)

    def forward(self, inputs: DecoderInputs) -> Tensor:
        config: Config = self.config

        @functools.cache
        def rotary(layer_type: str) -> Rotary:
            rope = Rope.read(config.rope_settings(layer_type), config.head_dim, config.max_position_embeddings)
            return rope.rotary(inputs.positions)

        x = self.embed(inputs.ids)
        for at, (layer, cache) in enumerate(zip(self.layers, inputs.caches, strict=True)):
            x = layer(x, inputs.mask, rotary(config.layer_type(at)) if config.has_rope(at) else None, cache)
        return self.norm(x)


def _classify_tokens(features: Features, config: Config) -> Outputs:
    score = Dense(config.num_labels, config.token_classification_bias, name="score")
    return {"logits": score(Dropout(config.classifier_dropout)(features.hidden))}


HEADS: dict[str, backbones.Head] = {
    "ForCausalLM": backbones.predict_next_token,
    "ForSequenceClassification": backbones.classify_by_last_token,
    "ForTokenClassification": _classify_tokens,
}
FAMILY = Family(
    Config,
    backbones.classes("Llama", LlamaModel, **HEADS),
    LlamaModel.prefix,
    keys=SettingsKeys(
        (),
        no_effect=["pretraining_tp", "is_llama_config", "is_decoder"],
        refused={"rope_interleaved": [False], "is_causal": [True]},
    ),
    ties={"lm_head.weight": "model.embed_tokens.weight"},
)


def variant(stem: str, config: type[Config], no_effect: tuple[str, ...] = ()) -> Family:
    """A family that differs from Llama only in its Config."""
    keys = dataclasses.replace(FAMILY.keys, no_effect=[*FAMILY.keys.no_effect, *no_effect])
    return dataclasses.replace(FAMILY, config=config, classes=backbones.classes(stem, LlamaModel, **HEADS), keys=keys)
