"""ModernBERT: pre-norm layers with rotary positions and a gated MLP, most of which attend within a window."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, Outputs, token_input
from claret.session.architectures.blocks import MLP, Attention, activation
from claret.session.architectures.family import Family
from claret.session.architectures.rotary import FULL, SLIDING, Rope, check_layer_types, parameters_for
from claret.session.nn import functions
from claret.session.nn.attention import Rotary
from claret.session.nn.layers import Dense, Dropout, Embedding, LayerNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


@dataclass
class Config:
    vocab_size: int = 50368
    hidden_size: int = 768
    intermediate_size: int = 1152
    num_hidden_layers: int = 22
    num_attention_heads: int = 12
    hidden_activation: str = "gelu"
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    decoder_bias: bool = True
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    mlp_dropout: float = 0.0
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    layer_types: list[str] = dataclasses.field(default_factory=list)
    max_position_embeddings: int = 8192
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    global_rope_theta: float = 160000.0
    local_rope_theta: float | None = 10000.0
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False
    classifier_dropout: float = 0.0
    pad_token_id: int | None = 50283
    tie_word_embeddings: bool = True
    num_labels: int = 2

    def __post_init__(self) -> None:
        if not self.layer_types:
            places = range(self.num_hidden_layers)
            self.layer_types = [SLIDING if at % self.global_attn_every_n_layers else FULL for at in places]
        check_layer_types(self.layer_types, self.num_hidden_layers)

    def rope(self, layer_type: str) -> Rope:
        theta = self.local_rope_theta if layer_type == SLIDING else None
        settings = {"rope_theta": theta or self.global_rope_theta}
        for parameters in self.rope_parameters, self.rope_scaling:
            settings |= parameters_for(layer_type, parameters)
        return Rope.read(settings, self.hidden_size // self.num_attention_heads, self.max_position_embeddings)

    def norm(self, name: str | None = None) -> LayerNorm:
        return LayerNorm(self.norm_eps, bias=self.norm_bias, name=name)


class Layer(Module):
    def __init__(self, config: Config, layer: int) -> None:
        window = config.local_attention // 2 + 1 if config.layer_types[layer] == SLIDING else None
        self.attn_norm = config.norm() if layer else None
        self.attn = Attention(
            ("Wqkv", "Wo"), config.hidden_size, config.num_attention_heads, bias=config.attention_bias, window=window,
            dropout=config.attention_dropout,
        )  # fmt: skip
        self.dropout = Dropout(config.attention_dropout)
        self.mlp_norm = config.norm()
        self.mlp = MLP(
            ("Wi", "Wo"), config.hidden_size, config.intermediate_size, config.hidden_activation, is_gated=True,
            bias=config.mlp_bias, dropout=config.mlp_dropout,
        )  # fmt: skip

    def forward(self, x: Tensor, mask: Tensor, rotate: Rotary) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x) if self.attn_norm else x, mask, rotate=rotate))
        return x + self.mlp(self.mlp_norm(x))


class ModernBertModel(Backbone):
    prefix = "model"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tokens = Embedding(
            config.vocab_size, config.hidden_size, config.pad_token_id, name="embeddings.tok_embeddings"
        )
        self.first_norm = config.norm("embeddings.norm")
        self.dropout = Dropout(config.embedding_dropout)
        self.layers = [Layer(config, layer) for layer in range(config.num_hidden_layers)]
        self.final_norm = config.norm()

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        positions = functions.arange(ids.shape[1])
        rotaries = {kind: self.config.rope(kind).rotary(positions) for kind in (FULL, SLIDING)}
        x = self.dropout(self.first_norm(self.tokens(ids)))
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            x = layer(x, mask, rotaries[kind])
        return self.final_norm(x)

    def features(self, with_caches: bool) -> Features:
        inputs = token_input("input_ids"), token_input("attention_mask")
        return Features(inputs, self(*inputs), table=self.tokens.weight)


def _transform(x: Tensor, config: Config) -> Tensor:
    """Every head starts with it."""
    x = Dense(config.hidden_size, config.classifier_bias, name="head.dense")(x)
    return config.norm("head.norm")(activation(config.classifier_activation)(x))


def _predict_masked_tokens(features: Features, config: Config) -> Outputs:
    decoder = backbones.vocabulary_layer(features, config, "decoder", config.decoder_bias)
    return {"logits": decoder(_transform(features.hidden, config))}


def _classify_text(features: Features, config: Config) -> Outputs:
    if config.classifier_pooling == "cls":
        pooled = features.hidden[:, 0]
    else:
        mask = features.inputs[1][..., None]
        pooled = functions.sum(features.hidden * mask, 1) / functions.sum(mask, 1)
    return backbones.classify(_transform(pooled, config), config, config.classifier_dropout)


def _classify_tokens(features: Features, config: Config) -> Outputs:
    return backbones.classify(_transform(features.hidden, config), config, config.classifier_dropout)


def _find_answer(features: Features, config: Config) -> Outputs:
    return backbones.split_answer(_classify_tokens(features, dataclasses.replace(config, num_labels=2))["logits"])


FAMILY = Family(
    Config,
    backbones.classes(
        "ModernBert",
        ModernBertModel,
        ForMaskedLM=_predict_masked_tokens,
        ForSequenceClassification=_classify_text,
        ForTokenClassification=_classify_tokens,
        ForQuestionAnswering=_find_answer,
    ),
    ModernBertModel.prefix,
    keys=SettingsKeys(
        (),
        no_effect=[
            "deterministic_flash_attn", "initializer_cutoff_factor", "layer_norm_eps", "mask_token_id",
            "position_embedding_type", "reference_compile", "repad_logits_with_grad", "sparse_pred_ignore_index",
            "sparse_prediction",
        ],
    ),
    ties={"decoder.weight": "model.embeddings.tok_embeddings.weight"},
)  # fmt: skip
