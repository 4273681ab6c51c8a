"""SegFormer: stages of transformer layers over ever coarser patches, and a head that mixes the stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, Outputs, image_input
from claret.session.architectures.blocks import Attention, activation, drop_path
from claret.session.architectures.family import Family
from claret.session.architectures.vit import as_tokens
from claret.session.nn import functions
from claret.session.nn.layers import BatchNorm, Conv2d, Dense, Dropout, LayerNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


@dataclass
class Config:
    num_channels: int = 3
    num_encoder_blocks: int = 4
    depths: Sequence[int] = (2, 2, 2, 2)
    sr_ratios: Sequence[int] = (8, 4, 2, 1)
    hidden_sizes: Sequence[int] = (32, 64, 160, 256)
    patch_sizes: Sequence[int] = (7, 3, 3, 3)
    strides: Sequence[int] = (4, 2, 2, 2)
    num_attention_heads: Sequence[int] = (1, 2, 5, 8)
    mlp_ratios: Sequence[float] = (4, 4, 4, 4)
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    classifier_dropout_prob: float = 0.1
    drop_path_rate: float = 0.1  # of the last layer; it rises from 0
    decoder_hidden_size: int = 256
    reshape_last_stage: bool = True
    num_labels: int = 2


@dataclass(frozen=True, kw_only=True)
class StageFeatures(Features):
    stages: Sequence[tuple[Tensor, Sequence[int]]]  # the tokens of each, and its rows and columns


def as_maps(tokens: Tensor, grid: Sequence[int]) -> Tensor:
    return functions.reshape(functions.transpose(tokens, (0, 2, 1)), (0, 0, *grid))


class Layer(Module):
    def __init__(self, config: Config, stage: int, drop_rate: float) -> None:
        width = config.hidden_sizes[stage]
        inner_width = int(width * config.mlp_ratios[stage])
        ratio = config.sr_ratios[stage]
        names = "self.query", "self.key", "self.value", "output.dense"
        self.layer_norm_1 = LayerNorm()
        self.reduction = Conv2d(width, ratio, ratio, name="attention.self.sr") if ratio > 1 else None
        self.reduction_norm = LayerNorm(name="attention.self.layer_norm")
        self.attention = Attention(
            names, width, config.num_attention_heads[stage], dropout=config.attention_probs_dropout_prob
        )
        self.layer_norm_2 = LayerNorm()
        self.up = Dense(inner_width, name="mlp.dense1")
        self.mix = Conv2d(inner_width, 3, padding=1, groups=inner_width, name="mlp.dwconv.dwconv")
        self.activation = activation(config.hidden_act)
        self.down = Dense(width, name="mlp.dense2")
        self.dropout = Dropout(config.hidden_dropout_prob)
        self.drop_rate = drop_rate

    def forward(self, x: Tensor, grid: Sequence[int]) -> Tensor:
        y = self.layer_norm_1(x)
        source = self.reduction_norm(as_tokens(self.reduction(as_maps(y, grid)))) if self.reduction else y
        x = x + drop_path(self.dropout(self.attention(y, source=source)), self.drop_rate)
        y = as_tokens(self.mix(as_maps(self.up(self.layer_norm_2(x)), grid)))
        return x + drop_path(self.dropout(self.down(self.dropout(self.activation(y)))), self.drop_rate)


class SegformerModel(Backbone):
    prefix = "segformer"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        stages = range(config.num_encoder_blocks)
        rates = iter(np.linspace(0, config.drop_path_rate, sum(config.depths)).tolist())
        windows = ((config.hidden_sizes[at], config.patch_sizes[at], config.strides[at]) for at in stages)
        self.encoder = {
            "patch_embeddings": [
                {"proj": Conv2d(width, size, stride, size // 2), "layer_norm": LayerNorm()}
                for width, size, stride in windows
            ],
            "block": [[Layer(config, at, next(rates)) for _ in range(config.depths[at])] for at in stages],
            "layer_norm": [LayerNorm() for _ in stages],
        }

    def forward(self, image: Tensor) -> list[tuple[Tensor, Sequence[int]]]:
        stages: list[tuple[Tensor, Sequence[int]]] = []
        for patches, layers, norm in zip(*self.encoder.values(), strict=True):
            maps = patches["proj"](as_maps(*stages[-1]) if stages else image)
            x = patches["layer_norm"](as_tokens(maps))
            for layer in layers:
                x = layer(x, maps.shape[2:])
            stages.append((norm(x), maps.shape[2:]))
        return stages

    def features(self, with_caches: bool) -> Features:
        image = image_input(self.config.num_channels)
        stages = self(image)
        hidden = as_maps(*stages[-1]) if self.config.reshape_last_stage else stages[-1][0]
        return StageFeatures([image], hidden, stages=stages)


def _classify(features: Features, config: Config) -> Outputs:
    assert isinstance(features, StageFeatures)
    return backbones.classify(functions.mean(features.stages[-1][0], 1), config)


def _segment(features: Features, config: Config) -> Outputs:
    """The logits have the size of the first stage, which is usually a quarter of the image's."""
    assert isinstance(features, StageFeatures)
    width = config.decoder_hidden_size
    maps = []
    for at, (tokens, grid) in enumerate(features.stages):
        own = as_maps(Dense(width, name=f"decode_head.linear_c.{at}.proj")(tokens), grid)
        maps.append(functions.resize(own, features.stages[0][1]) if at else own)
    fused = Conv2d(width, 1, bias=False, name="decode_head.linear_fuse")(functions.concat(maps[::-1]))
    x = Dropout(config.classifier_dropout_prob)(functions.relu(BatchNorm(name="decode_head.batch_norm")(fused)))
    return {"logits": Conv2d(config.num_labels, 1, name="decode_head.classifier")(x)}


FAMILY = Family(
    Config,
    backbones.classes("Segformer", SegformerModel, ForImageClassification=_classify, ForSemanticSegmentation=_segment),
    SegformerModel.prefix,
    # transformers gives every LayerNorm PyTorch's epsilon, whatever layer_norm_eps says.
    keys=SettingsKeys(["semantic_loss_ignore_index"], no_effect=["layer_norm_eps", "image_size", "downsampling_rates"]),
    # transformers 5 has these names in memory, and saves them if it is asked to.
    old_weights={
        r"stages\.(\d+)\.(patch_embeddings|layer_norm)\.": r"encoder.\2.\1.",
        r"stages\.(\d+)\.blocks\.": r"encoder.block.\1.",
        r"attention\.q_proj": "attention.self.query",
        r"attention\.k_proj": "attention.self.key",
        r"attention\.v_proj": "attention.self.value",
        r"attention\.o_proj": "attention.output.dense",
        r"sequence_reduction\.sequence_reduction": "self.sr",
        r"sequence_reduction\.layer_norm": "self.layer_norm",
        r"mlp\.fc(\d)": r"mlp.dense\1",
        "layernorm_before": "layer_norm_1",
        "layernorm_after": "layer_norm_2",
        "linear_projections": "linear_c",
    },
)
