"""T5: an encoder and a decoder of pre-norm blocks, whose scores have a bias for the distance between two tokens."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.architectures import backbones
from claret.session.architectures.backbones import Backbone, Features, Outputs, token_input
from claret.session.architectures.blocks import MLP, Attention, relative_bias, uncached_states
from claret.session.architectures.family import Family
from claret.session.nn.attention import KVCache
from claret.session.nn.layers import Dropout, Embedding, RMSNorm
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


@dataclass
class Config:
    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    dropout_rate: float = 0.1
    layer_norm_epsilon: float = 1e-6
    feed_forward_proj: str = "relu"
    dense_act_fn: str = ""
    is_gated_act: bool | None = None
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None

    def __post_init__(self) -> None:
        name = "gelu_new" if self.feed_forward_proj == "gated-gelu" else self.feed_forward_proj.removeprefix("gated-")
        self.dense_act_fn = self.dense_act_fn or name
        if self.is_gated_act is None:
            self.is_gated_act = self.feed_forward_proj.startswith("gated-")
        if self.scale_decoder_outputs is None:
            self.scale_decoder_outputs = self.tie_word_embeddings


@dataclass(frozen=True)
class Memory:
    """What one block of the decoder reads beside its own input."""

    states: Tensor  # the encoder's, without those that `encoder_cache` holds
    mask: Tensor
    own_cache: KVCache | None = None
    encoder_cache: KVCache | None = None


class Block(Module):
    def __init__(self, config: Config, is_decoder: bool) -> None:
        attention = functools.partial(
            Attention, "qkvo", config.d_model, config.num_heads, head_dim=config.d_kv, bias=False, scale=1,
            dropout=config.dropout_rate,
        )  # fmt: skip
        names = ("wi_0", "wi_1", "wo") if config.is_gated_act else ("wi", "wo")
        own = attention(causal=is_decoder)
        cross = attention()
        mlp = MLP(names, config.d_model, config.d_ff, config.dense_act_fn, bias=False, dropout=config.dropout_rate)
        parts = {"SelfAttention": own, **({"EncDecAttention": cross} if is_decoder else {}), "DenseReluDense": mlp}
        norms = [RMSNorm(config.layer_norm_epsilon) for _ in parts]
        self.layer = [{name: parts[name], "layer_norm": norm} for name, norm in zip(parts, norms, strict=True)]
        self.self_attention = own
        self.cross_attention = cross
        self.mlp = mlp
        self.norms = norms
        self.dropout = Dropout(config.dropout_rate)

    def forward(self, x: Tensor, mask: Tensor | None, bias: Tensor, memory: Memory | None) -> Tensor:
        x = x + self.dropout(
            self.self_attention(self.norms[0](x), mask, bias=bias, cache=memory.own_cache if memory else None)
        )
        if memory:
            y = self.cross_attention(self.norms[1](x), memory.mask, source=memory.states, cache=memory.encoder_cache)
            x = x + self.dropout(y)
        return x + self.dropout(self.mlp(self.norms[-1](x)))


class Stack(Module):
    def __init__(self, config: Config, count: int, is_decoder: bool) -> None:
        self.block = [Block(config, is_decoder) for _ in range(count)]
        self.final_layer_norm = RMSNorm(config.layer_norm_epsilon)
        self.dropout = Dropout(config.dropout_rate)
        buckets = config.relative_attention_num_buckets
        self.distances = Embedding(
            buckets, config.num_heads, name="block.0.layer.0.SelfAttention.relative_attention_bias"
        )
        self.bias = functools.partial(
            relative_bias, buckets=buckets, max_distance=config.relative_attention_max_distance, causal=is_decoder
        )

    def forward(self, x: Tensor, mask: Tensor | None, memories: Sequence[Memory] = ()) -> Tensor:
        """`mask` covers the cached positions too."""
        bias = self.bias(self.distances, x.shape[1], (x if mask is None else mask).shape[1])
        x = self.dropout(x)
        for at, block in enumerate(self.block):
            x = block(x, mask, bias, memories[at] if memories else None)
        return self.dropout(self.final_layer_norm(x))


class T5EncoderModel(Backbone):
    prefix = ""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.shared = Embedding(config.vocab_size, config.d_model)
        self.encoder = Stack(config, config.num_layers, is_decoder=False)

    def features(self, with_caches: bool) -> Features:
        ids, mask = token_input("input_ids"), token_input("attention_mask")
        return Features([ids, mask], self.encoder(self.shared(ids), mask))


class T5Model(T5EncoderModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.decoder = Stack(config, config.num_decoder_layers or config.num_layers, is_decoder=True)

    def features(self, with_caches: bool) -> Features:
        if with_caches:
            return self._cached_features()
        encoded = super().features(with_caches)
        ids = token_input("decoder_input_ids", "decoder_length")
        memories = [Memory(encoded.hidden, encoded.inputs[1]) for _ in self.decoder.block]
        hidden = self.decoder(self.shared(ids), None, memories)
        return Features([*encoded.inputs, ids], hidden, table=self.shared.weight)

    def _cached_features(self) -> Features:
        """The form that generates. Its plain inputs are the decoder's, and it can be cut at the encoder's states."""
        ids, mask = token_input("input_ids"), token_input("attention_mask", "total_length")
        source = token_input("encoder_input_ids", "encoder_length")
        source_mask = token_input("encoder_attention_mask", "encoder_length")
        states = self.encoder(self.shared(source), source_mask)
        places = range(len(self.decoder.block))
        own_caches = [KVCache(f"{at}.decoder") for at in places]
        encoder_caches = [KVCache(f"{at}.encoder", "past_encoder_length") for at in places]
        new_states = uncached_states(states, encoder_caches[0], self.config.num_heads, self.config.d_kv)
        memories = [Memory(new_states, source_mask, *caches) for caches in zip(own_caches, encoder_caches, strict=True)]
        hidden = self.decoder(self.shared(ids), mask, memories)
        inputs = ids, mask, source, source_mask
        return Features(
            inputs, hidden, table=self.shared.weight, caches=own_caches + encoder_caches, encoder_states=states
        )


def _predict_next_token(features: Features, config: Config) -> Outputs:
    if config.scale_decoder_outputs:
        features = dataclasses.replace(features, hidden=features.hidden * config.d_model**-0.5)
    return backbones.predict_next_token(features, config)


FAMILY = Family(
    Config,
    {
        **backbones.classes(
            "T5", T5Model, ForConditionalGeneration=_predict_next_token, WithLMHeadModel=_predict_next_token
        ),
        "T5EncoderModel": T5EncoderModel,
    },
    "transformer",
    keys=SettingsKeys(["n_positions"], no_effect=["classifier_dropout"]),
    old_keys={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    ignored=["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"],
    ties=dict.fromkeys(
        ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"], "shared.weight"
    ),
)
