"""GPT-2: learnt positions, and pre-norm blocks whose matrices are stored as (inputs, features)."""

from dataclasses import dataclass

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Decoder, DecoderInputs, Features, Outputs
from claret.session.architectures.blocks import MLP, Attention
from claret.session.architectures.family import Family
from claret.session.nn.attention import KVCache
from claret.session.nn.layers import Dense, Dropout, Embedding, LayerNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


@dataclass
class Config:
    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None
    num_labels: int = 2
    classifier_dropout: float = 0.1

    @property
    def num_hidden_layers(self) -> int:
        return self.n_layer


class Conv1D(Dense):
    """A Dense whose weight is stored transposed."""

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape[-1], self.features
        weight = self._weight("weight", shape, x.dtype, lambda random, size: random.normal(0, 0.02, size))
        return x @ weight + self._weight("bias", shape[1:], x.dtype, 0)


class Block(Module):
    def __init__(self, config: Config, layer: int) -> None:
        width = config.n_embd
        scale = (width // config.n_head) ** -0.5 if config.scale_attn_weights else 1
        if config.scale_attn_by_inverse_layer_idx:
            scale /= layer + 1
        self.ln_1 = LayerNorm(config.layer_norm_epsilon)
        self.attn = Attention(
            ("c_attn", "c_proj"),
            width,
            config.n_head,
            linear=Conv1D,
            causal=True,
            scale=scale,
            dropout=config.attn_pdrop,
        )
        self.ln_2 = LayerNorm(config.layer_norm_epsilon)
        self.mlp = MLP(
            ("c_fc", "c_proj"), width, config.n_inner or 4 * width, config.activation_function, linear=Conv1D
        )
        self.dropout = Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, mask: Tensor, cache: KVCache | None) -> Tensor:
        x = x + self.dropout(self.attn(self.ln_1(x), mask, cache=cache))
        return x + self.dropout(self.mlp(self.ln_2(x)))


class GPT2Model(Decoder):
    prefix = "transformer"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.wte = Embedding(config.vocab_size, config.n_embd)
        self.wpe = Embedding(config.n_positions, config.n_embd)
        self.dropout = Dropout(config.embd_pdrop)
        self.h = [Block(config, layer) for layer in range(config.n_layer)]
        self.ln_f = LayerNorm(config.layer_norm_epsilon)

    @property
    def table(self) -> Tensor:
        return self.wte.weight

    def forward(self, inputs: DecoderInputs) -> Tensor:
        x = self.dropout(self.wte(inputs.ids) + self.wpe(inputs.positions))
        for block, cache in zip(self.h, inputs.caches, strict=True):
            x = block(x, inputs.mask, cache)
        return self.ln_f(x)


def _classify_tokens(features: Features, config: Config) -> Outputs:
    return backbones.classify(features.hidden, config, config.classifier_dropout)


FAMILY = Family(
    Config,
    backbones.classes(
        "GPT2",
        GPT2Model,
        LMHeadModel=backbones.predict_next_token,
        ForSequenceClassification=backbones.classify_by_last_token,
        ForTokenClassification=_classify_tokens,
        ForQuestionAnswering=backbones.find_answer,
    ),
    GPT2Model.prefix,
    keys=SettingsKeys(
        (),
        no_effect=[
            "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "summary_activation",
            "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj", "is_decoder",
        ],
        refused={"is_causal": [True]},
    ),
    old_keys={
        "hidden_size": "n_embd", "max_position_embeddings": "n_positions", "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    ignored=["*.attn.bias", "*.attn.masked_bias"],
    ties={"lm_head.weight": "transformer.wte.weight"},
)  # fmt: skip
