"""ViT: pre-norm layers over an image's patches and a class token. It takes images of the size that it was made for."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, image_input
from claret.session.architectures.blocks import Attention, activation
from claret.session.architectures.family import Family
from claret.session.nn import functions
from claret.session.nn.layers import Conv2d, Dense, Dropout, LayerNorm
from claret.session.nn.modules import Module, parameter
from claret.session.nn.tensor import Tensor


@dataclass
class BaseConfig:
    """What DINOv2 has too."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    head_dim: int | None = None
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    image_size: int | list[int] = 224
    patch_size: int | list[int] = 16
    num_channels: int = 3
    qkv_bias: bool = True
    num_labels: int = 2

    def attention(self) -> Attention:
        names = "attention.query", "attention.key", "attention.value", "output.dense"
        return Attention(
            names, self.hidden_size, self.num_attention_heads, head_dim=self.head_dim, bias=self.qkv_bias,
            output_bias=True, dropout=self.attention_probs_dropout_prob,
        )  # fmt: skip


@dataclass
class Config(BaseConfig):
    intermediate_size: int = 3072
    pooler_output_size: int | None = None
    pooler_act: str = "tanh"


def pair(size: int | list[int]) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width


class Embeddings(Module):
    def __init__(self, config: BaseConfig) -> None:
        patch = pair(config.patch_size)
        self.grid = [side // step for side, step in zip(pair(config.image_size), patch, strict=True)]
        self.projection = Conv2d(config.hidden_size, patch, patch, name="patch_embeddings.projection")
        self.cls_token = parameter((1, 1, config.hidden_size))
        self.position_embeddings = parameter((1, 1 + math.prod(self.grid), config.hidden_size))
        self.dropout = Dropout(config.hidden_dropout_prob)

    def positions(self, rows: int, columns: int) -> Tensor:
        return self.position_embeddings

    def forward(self, image: Tensor) -> Tensor:
        patches = self.projection(image)
        first = functions.expand(self.cls_token, (image.shape[0], 1, 1))
        return self.dropout(functions.concat([first, as_tokens(patches)]) + self.positions(*patches.shape[2:]))


def as_tokens(maps: Tensor) -> Tensor:
    """From (batch, channel, row, column) to (batch, position, channel)."""
    return functions.transpose(functions.reshape(maps, (0, 0, -1)), (0, 2, 1))


class Layer(Module):
    def __init__(self, config: Config) -> None:
        self.layernorm_before = LayerNorm(config.layer_norm_eps)
        self.attention = config.attention()
        self.layernorm_after = LayerNorm(config.layer_norm_eps)
        self.up = Dense(config.intermediate_size, name="intermediate.dense")
        self.activation = activation(config.hidden_act)
        self.down = Dense(config.hidden_size, name="output.dense")
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.layernorm_before(x)))
        return x + self.dropout(self.down(self.activation(self.up(self.layernorm_after(x)))))


class Transformer(Backbone):
    def __init__(self, config: BaseConfig, embeddings: Embeddings, layers: list[Any]) -> None:
        super().__init__(config)
        self.embeddings = embeddings
        self.encoder = {"layer": layers}
        self.layernorm = LayerNorm(config.layer_norm_eps)

    def forward(self, image: Tensor) -> Tensor:
        x = self.embeddings(image)
        for layer in self.encoder["layer"]:
            x = layer(x)
        return self.layernorm(x)


class ViTModel(Transformer):
    prefix = "vit"

    def __init__(self, config: Config) -> None:
        super().__init__(config, Embeddings(config), [Layer(config) for _ in range(config.num_hidden_layers)])
        self.pooler = Dense(config.pooler_output_size or config.hidden_size, name="pooler.dense")

    def features(self, with_caches: bool) -> Features:
        image = image_input(self.config.num_channels, pair(self.config.image_size))
        hidden = self(image)
        return Features([image], hidden, activation(self.config.pooler_act)(self.pooler(hidden[:, 0])))


# transformers 5 has these names in memory, and saves them if it is asked to.
ATTENTION_NAMES = {
    r"attention\.q_proj": "attention.attention.query",
    r"attention\.k_proj": "attention.attention.key",
    r"attention\.v_proj": "attention.attention.value",
    r"attention\.o_proj": "attention.output.dense",
}
FAMILY = Family(
    Config,
    backbones.classes(
        "ViT",
        ViTModel,
        ForImageClassification=lambda features, config: backbones.classify(features.hidden[:, 0], config),
    ),
    ViTModel.prefix,
    keys=SettingsKeys((), no_effect=["encoder_stride"]),
    old_weights={
        r"\blayers\.": "encoder.layer.",
        r"mlp\.fc1": "intermediate.dense",
        r"mlp\.fc2": "output.dense",
        **ATTENTION_NAMES,
    },
    ignored=["pooler.*", "embeddings.mask_token"],
)
