"""Whisper: an encoder of log-mel frames and a decoder of text, both of pre-norm layers with absolute positions."""

from collections.abc import Sequence
from dataclasses import dataclass

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, Outputs, token_input
from claret.session.architectures.blocks import Attention, activation, uncached_states
from claret.session.architectures.family import Family
from claret.session.nn import functions
from claret.session.nn.attention import KVCache
from claret.session.nn.graph import Input
from claret.session.nn.layers import Conv1d, Dense, Dropout, Embedding, LayerNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor, constant

FRAMES_PER_POSITION = 2

_PROJECTIONS = "q_proj", "k_proj", "v_proj", "out_proj"


@dataclass
class Config:
    vocab_size: int = 51865
    num_mel_bins: int = 80
    d_model: int = 384
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    encoder_layerdrop: float = 0.0
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    decoder_ffn_dim: int = 1536
    decoder_layerdrop: float = 0.0
    activation_function: str = "gelu"
    dropout: float = 0.0
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    max_source_positions: int = 1500
    max_target_positions: int = 448
    pad_token_id: int | None = 50256
    tie_word_embeddings: bool = True
    # SpecAugment, which the speech task applies to its samples.
    apply_spec_augment: bool = False
    mask_time_prob: float = 0.05
    mask_time_length: int = 10
    mask_time_min_masks: int = 2
    mask_feature_prob: float = 0.0
    mask_feature_length: int = 10
    mask_feature_min_masks: int = 0


@dataclass(frozen=True)
class Memory:
    """What one layer of the decoder reads beside its own input."""

    states: Tensor  # the encoder's, without those that `encoder_cache` holds
    own_cache: KVCache | None = None
    encoder_cache: KVCache | None = None


class Layer(Module):
    def __init__(self, config: Config, heads: int, inner_width: int, is_decoder: bool) -> None:
        width = config.d_model
        rate = config.attention_dropout
        self.self_attn_layer_norm = LayerNorm()
        self.self_attn = Attention(_PROJECTIONS, width, heads, key_bias=False, dropout=rate, causal=is_decoder)
        self.encoder_attn_layer_norm = LayerNorm()
        self.encoder_attn = Attention(_PROJECTIONS, width, heads, key_bias=False, dropout=rate)
        self.final_layer_norm = LayerNorm()
        self.fc1 = Dense(inner_width)
        self.fc2 = Dense(width)
        self.activation = activation(config.activation_function)
        self.activation_dropout = Dropout(config.activation_dropout)
        self.dropout = Dropout(config.dropout)
        self.layerdrop = config.decoder_layerdrop if is_decoder else config.encoder_layerdrop

    def forward(self, x: Tensor, memory: Memory | None = None) -> Tensor:
        y = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x), cache=memory.own_cache if memory else None))
        if memory:
            queries = self.encoder_attn_layer_norm(y)
            y = y + self.dropout(self.encoder_attn(queries, source=memory.states, cache=memory.encoder_cache))
        inner = self.activation(self.fc1(self.final_layer_norm(y)))
        y = y + self.dropout(self.fc2(self.activation_dropout(inner)))
        return functions.where(Dropout(self.layerdrop)(constant([1.0], x.dtype)) != 0, y, x) if self.layerdrop else y


class Encoder(Module):
    def __init__(self, config: Config) -> None:
        self.conv1 = Conv1d(config.d_model, 3, padding=1)
        self.conv2 = Conv1d(config.d_model, 3, stride=FRAMES_PER_POSITION, padding=1)
        self.embed_positions = Embedding(config.max_source_positions, config.d_model)
        self.layers = [
            Layer(config, config.encoder_attention_heads, config.encoder_ffn_dim, is_decoder=False)
            for _ in range(config.encoder_layers)
        ]
        self.layer_norm = LayerNorm()
        self.dropout = Dropout(config.dropout)

    def forward(self, frames: Tensor) -> Tensor:
        x = functions.gelu(self.conv2(functions.gelu(self.conv1(frames))))
        x = self.dropout(functions.transpose(x, (0, 2, 1)) + self.embed_positions.weight)
        for layer in self.layers:
            x = layer(x)
        return self.layer_norm(x)


class Decoder(Module):
    def __init__(self, config: Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.d_model, config.pad_token_id)
        self.embed_positions = Embedding(config.max_target_positions, config.d_model)
        self.layers = [
            Layer(config, config.decoder_attention_heads, config.decoder_ffn_dim, is_decoder=True)
            for _ in range(config.decoder_layers)
        ]
        self.layer_norm = LayerNorm()
        self.dropout = Dropout(config.dropout)

    def forward(self, ids: Tensor, positions: Tensor, memories: Sequence[Memory]) -> Tensor:
        x = self.dropout(self.embed_tokens(ids) + self.embed_positions(positions))
        for layer, memory in zip(self.layers, memories, strict=True):
            x = layer(x, memory)
        return self.layer_norm(x)


class WhisperModel(Backbone):
    prefix = "model"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def features(self, with_caches: bool) -> Features:
        config = self.config
        length = FRAMES_PER_POSITION * config.max_source_positions
        frames = Input("input_features", ("batch", config.num_mel_bins, length))
        states = self.encoder(frames)
        if with_caches:
            return self._cached_features(frames, states)
        ids = token_input("decoder_input_ids", "decoder_length")
        hidden = self.decoder(ids, functions.arange(ids.shape[1]), [Memory(states) for _ in self.decoder.layers])
        return Features([frames, ids], hidden, table=self.decoder.embed_tokens.weight)

    def _cached_features(self, frames: Tensor, states: Tensor) -> Features:
        """The form that generates. All rows begin alike, so none is padded on the left, and there is no mask."""
        ids, positions = token_input("input_ids"), token_input("position_ids")
        places = range(self.config.decoder_layers)
        own_caches = [KVCache(f"{at}.decoder") for at in places]
        encoder_caches = [KVCache(f"{at}.encoder", "past_encoder_length") for at in places]
        heads = self.config.decoder_attention_heads
        new_states = uncached_states(states, encoder_caches[0], heads, self.config.d_model // heads)
        memories = [Memory(new_states, *caches) for caches in zip(own_caches, encoder_caches, strict=True)]
        return Features(
            [ids, positions, frames], self.decoder(ids, positions, memories), table=self.decoder.embed_tokens.weight,
            caches=own_caches + encoder_caches, encoder_states=states,
        )  # fmt: skip


def _predict_next_token(features: Features, config: Config) -> Outputs:
    return {"logits": backbones.vocabulary_layer(features, config, "proj_out")(features.hidden)}


FAMILY = Family(
    Config,
    backbones.classes("Whisper", WhisperModel, ForConditionalGeneration=_predict_next_token),
    "model",
    keys=SettingsKeys(
        ["forced_decoder_ids"],
        # transformers reads scale_embedding, and never applies it.
        no_effect=[
            "scale_embedding", "init_std", "num_hidden_layers", "median_filter_width", "classifier_proj_size",
            "use_weighted_layer_sum",
        ],
    ),
    old_keys={"hidden_size": "d_model", "num_attention_heads": "encoder_attention_heads"},
    ties={"proj_out.weight": "model.decoder.embed_tokens.weight"},
)  # fmt: skip
