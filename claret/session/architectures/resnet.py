"""ResNet: stages of residual blocks of convolutions with BatchNorm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, Outputs, image_input
from claret.session.architectures.blocks import activation
from claret.session.architectures.family import Family
from claret.session.nn import functions
from claret.session.nn.layers import BatchNorm, Conv2d, MaxPool2d, Sequential
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor, op


@dataclass
class Config:
    num_channels: int = 3
    embedding_size: int = 64
    hidden_sizes: Sequence[int] = (256, 512, 1024, 2048)
    depths: Sequence[int] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: str = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    num_labels: int = 2


class ConvLayer(Module):
    def __init__(self, channels: int, size: int, stride: int = 1, function: str = "relu") -> None:
        self.convolution = Conv2d(channels, size, stride, size // 2, bias=False)
        self.normalization = BatchNorm()
        self.activation = activation(function)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.normalization(self.convolution(x)))


class Block(Module):
    def __init__(self, config: Config, channels: int, stride: int) -> None:
        """`hidden_act` follows the sum. Within the branch it is always a ReLU, as in transformers."""
        if config.layer_type == "basic":
            self.layer = Sequential(ConvLayer(channels, 3, stride), ConvLayer(channels, 3, function="linear"))
        else:
            first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
            self.layer = Sequential(
                ConvLayer(channels // 4, 1, first),
                ConvLayer(channels // 4, 3, second),
                ConvLayer(channels, 1, function="linear"),
            )
        self.shortcut = ConvLayer(channels, 1, stride, "linear")
        self.activation = activation(config.hidden_act)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        y = self.layer(x)
        keeps_shape = self.stride == 1 and x.shape[1] == y.shape[1]
        return self.activation(y + (x if keeps_shape else self.shortcut(x)))


class ResNetModel(Backbone):
    prefix = "resnet"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedder = {"embedder": ConvLayer(config.embedding_size, 7, 2, config.hidden_act)}
        stages = []
        for stage, (channels, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=False)):
            stride = 2 if stage or config.downsample_in_first_stage else 1
            blocks = [Block(config, channels, stride), *(Block(config, channels, 1) for _ in range(depth - 1))]
            stages.append({"layers": Sequential(*blocks)})
        self.encoder = {"stages": stages}

    def forward(self, image: Tensor) -> Tensor:
        x = MaxPool2d(3, 2, 1)(self.embedder["embedder"](image))
        for stage in self.encoder["stages"]:
            x = stage["layers"](x)
        return x

    def features(self, with_caches: bool) -> Features:
        image = image_input(self.config.num_channels)
        hidden = self(image)
        return Features([image], hidden, op("GlobalAveragePool", hidden))


def _classify(features: Features, config: Config) -> Outputs:
    return backbones.classify(functions.flatten(features.pooler_output), config, name="classifier.1")


FAMILY = Family(
    Config,
    backbones.classes("ResNet", ResNetModel, ForImageClassification=_classify),
    ResNetModel.prefix,
    keys=SettingsKeys((), no_effect=backbones.STAGE_KEYS),
)
