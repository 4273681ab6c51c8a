"""ConvNeXt: stages of residual blocks, each a depthwise convolution and an MLP on every pixel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, image_input
from claret.session.architectures.blocks import activation, drop_path
from claret.session.architectures.family import Family
from claret.session.architectures.vit import pair
from claret.session.nn import functions
from claret.session.nn.layers import Conv2d, Dense, LayerNorm, Sequential, global_avg_pool
from claret.session.nn.modules import Module, parameter
from claret.session.nn.tensor import Tensor

_EPS = 1e-6  # of every norm but the last
_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


@dataclass
class Config:
    num_channels: int = 3
    patch_size: int | list[int] = 4
    num_stages: int = 4
    hidden_sizes: Sequence[int] = (96, 192, 384, 768)
    depths: Sequence[int] = (3, 3, 9, 3)
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-12
    layer_scale_init_value: float = 1e-6
    drop_path_rate: float = 0.0  # of the last block; it rises from 0
    num_labels: int = 2


class ChannelNorm(LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functions.transpose(super().forward(functions.transpose(x, _CHANNELS_LAST)), _CHANNELS_FIRST)


class Block(Module):
    def __init__(self, config: Config, channels: int, drop_rate: float) -> None:
        self.dwconv = Conv2d(channels, 7, padding=3, groups=channels)
        self.layernorm = LayerNorm(_EPS)
        self.pwconv1 = Dense(4 * channels)
        self.activation = activation(config.hidden_act)
        self.pwconv2 = Dense(channels)
        scale = config.layer_scale_init_value
        self.layer_scale_parameter = parameter([channels], scale) if scale > 0 else None
        self.drop_rate = drop_rate

    def forward(self, x: Tensor) -> Tensor:
        y = self.layernorm(functions.transpose(self.dwconv(x), _CHANNELS_LAST))
        y = self.pwconv2(self.activation(self.pwconv1(y)))
        if self.layer_scale_parameter is not None:
            y = y * self.layer_scale_parameter
        return x + drop_path(functions.transpose(y, _CHANNELS_FIRST), self.drop_rate)


class ConvNextModel(Backbone):
    prefix = "convnext"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        patch = pair(config.patch_size)
        self.patches = Conv2d(config.hidden_sizes[0], patch, patch, name="embeddings.patch_embeddings")
        self.first_norm = ChannelNorm(_EPS, name="embeddings.layernorm")
        rates = iter(np.linspace(0, config.drop_path_rate, sum(config.depths)).tolist())
        stages = []
        for stage in range(config.num_stages):
            channels = config.hidden_sizes[stage]
            downsampling = Sequential(ChannelNorm(_EPS), Conv2d(channels, 2, 2)) if stage else Sequential()
            blocks = (Block(config, channels, next(rates)) for _ in range(config.depths[stage]))
            stages.append({"downsampling_layer": downsampling, "layers": Sequential(*blocks)})
        self.encoder = {"stages": stages}
        self.layernorm = LayerNorm(config.layer_norm_eps)

    def forward(self, image: Tensor) -> Tensor:
        x = self.first_norm(self.patches(image))
        for stage in self.encoder["stages"]:
            x = stage["layers"](stage["downsampling_layer"](x))
        return x

    def features(self, with_caches: bool) -> Features:
        image = image_input(self.config.num_channels)
        hidden = self(image)
        return Features([image], hidden, self.layernorm(global_avg_pool(hidden)))


FAMILY = Family(
    Config,
    backbones.classes(
        "ConvNext",
        ConvNextModel,
        ForImageClassification=lambda features, config: backbones.classify(features.pooler_output, config),
    ),
    ConvNextModel.prefix,
    keys=SettingsKeys((), no_effect=[*backbones.STAGE_KEYS, "image_size"]),
    old_keys={"num_hidden_layers": "num_stages"},
)
