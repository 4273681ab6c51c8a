"""DINOv2: a ViT with scaled branches, whose positions are resized to any image."""

from dataclasses import dataclass

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones, vit
from claret.session.architectures.backbones import Features, Outputs, image_input
from claret.session.architectures.blocks import MLP, drop_path
from claret.session.architectures.family import Family
from claret.session.nn import functions
from claret.session.nn.layers import LayerNorm
from claret.session.nn.modules import Module, parameter
from claret.session.nn.tensor import Tensor


@dataclass
class Config(vit.BaseConfig):
    layer_norm_eps: float = 1e-6
    patch_size: int | list[int] = 14
    mlp_ratio: float = 4
    use_swiglu_ffn: bool = False
    layerscale_value: float = 1.0
    drop_path_rate: float = 0.0


class Embeddings(vit.Embeddings):
    def positions(self, rows: int, columns: int) -> Tensor:
        table = self.position_embeddings
        maps = functions.transpose(functions.reshape(table[:, 1:], (1, *self.grid, -1)), (0, 3, 1, 2))
        return functions.concat([table[:, :1], vit.as_tokens(functions.resize(maps, (rows, columns), "bicubic"))])


class Layer(Module):
    def __init__(self, config: Config) -> None:
        width = config.hidden_size
        inner_width = int(width * config.mlp_ratio)
        self.norm1 = LayerNorm(config.layer_norm_eps)
        self.attention = config.attention()
        self.scale1 = parameter([width], config.layerscale_value, name="layer_scale1.lambda1")
        self.norm2 = LayerNorm(config.layer_norm_eps)
        if config.use_swiglu_ffn:
            inner_width = (int(inner_width * 2 / 3) + 7) // 8 * 8
            self.mlp = MLP(("weights_in", "weights_out"), width, inner_width, "silu", is_gated=True)
        else:
            self.mlp = MLP(("fc1", "fc2"), width, inner_width, config.hidden_act)
        self.scale2 = parameter([width], config.layerscale_value, name="layer_scale2.lambda1")
        self.drop_rate = config.drop_path_rate

    def forward(self, x: Tensor) -> Tensor:
        x = x + drop_path(self.attention(self.norm1(x)) * self.scale1, self.drop_rate)
        return x + drop_path(self.mlp(self.norm2(x)) * self.scale2, self.drop_rate)


class Dinov2Model(vit.Transformer):
    prefix = "dinov2"

    def __init__(self, config: Config) -> None:
        super().__init__(config, Embeddings(config), [Layer(config) for _ in range(config.num_hidden_layers)])

    def features(self, with_caches: bool) -> Features:
        image = image_input(self.config.num_channels)
        hidden = self(image)
        return Features([image], hidden, hidden[:, 0])


def _classify(features: Features, config: Config) -> Outputs:
    return backbones.classify(
        functions.concat([features.pooler_output, functions.mean(features.hidden[:, 1:], 1)]), config
    )


FAMILY = Family(
    Config,
    backbones.classes("Dinov2", Dinov2Model, ForImageClassification=_classify),
    Dinov2Model.prefix,
    keys=SettingsKeys(
        (),
        no_effect=[
            *backbones.STAGE_KEYS,
            "apply_layernorm",
            "reshape_hidden_states",
            "use_mask_token",
            "intermediate_size",
        ],
    ),
    old_weights=vit.ATTENTION_NAMES,
    carried=["embeddings.mask_token"],
)
