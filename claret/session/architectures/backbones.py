"""A backbone gives features, and a head is a function of them. Together they make one of transformers' classes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from claret.session.architectures.family import Architecture, Graph
from claret.session.nn import functions
from claret.session.nn.attention import KVCache
from claret.session.nn.graph import Input
from claret.session.nn.layers import Dense, Dropout
from claret.session.nn.tensor import Tensor


@dataclass(frozen=True)
class Features:
    inputs: Sequence[Tensor]  # of text: the ids and the mask come first
    hidden: Tensor
    pooled: Tensor | None = None
    table: Tensor | None = None  # the tokens' embeddings, which a head may share
    caches: Sequence[KVCache] = ()
    encoder_states: Tensor | None = None  # where a model that generates is cut in two

    @property
    def pooler_output(self) -> Tensor:
        """`pooled`, in a family that has it."""
        assert self.pooled is not None
        return self.pooled


# They choose what a detector would read from a backbone of images.
STAGE_KEYS = "out_features", "out_indices", "_out_features", "_out_indices", "stage_names"

Outputs = Mapping[str, Tensor]
Head = Callable[[Features, Any], Outputs]  # the second argument is the family's Config


class Backbone(Architecture):
    """A family's class without a head."""

    prefix: ClassVar[str]  # of its weights' names, under a head

    def features(self, with_caches: bool) -> Features:
        raise NotImplementedError

    def graph(self, with_caches: bool) -> Graph:
        features = self.features(with_caches)
        pooled = {} if features.pooled is None else {"pooler_output": features.pooled}
        return Graph(features.inputs, {"last_hidden_state": features.hidden, **pooled}, features.caches)


class WithHead(Architecture):
    def __init__(self, backbone: type[Backbone], head: Head, config: Any) -> None:
        super().__init__(config)
        setattr(self, backbone.prefix, backbone(config))
        self._backbone: Backbone = getattr(self, backbone.prefix)
        self._head = head

    def graph(self, with_caches: bool) -> Graph:
        features = self._backbone.features(with_caches)
        states = {} if features.encoder_states is None else {"encoder_hidden_states": features.encoder_states}
        return Graph(features.inputs, {**self._head(features, self.config), **states}, features.caches)


def classes(stem: str, backbone: type[Backbone], **heads: Head) -> dict[str, Callable[[Any], Architecture]]:
    """A family's classes by their names, each of which is the stem and "Model" or the name of a head."""
    with_heads = {stem + ending: functools.partial(WithHead, backbone, head) for ending, head in heads.items()}
    return {f"{stem}Model": backbone, **with_heads}


def token_input(name: str, length: str = "length") -> Tensor:
    return Input(name, ("batch", length), np.int64)


def image_input(channels: int, size: Sequence[int | str] = ("height", "width")) -> Tensor:
    return Input("pixel_values", ("batch", channels, *size))


@dataclass(frozen=True)
class DecoderInputs:
    ids: Tensor
    mask: Tensor  # covers the cached positions too
    positions: Tensor
    caches: Sequence[KVCache | None]  # one for each layer


class Decoder(Backbone):
    """A backbone whose `forward` takes `DecoderInputs`. With caches, its graph takes `position_ids` too."""

    @property
    def table(self) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: DecoderInputs) -> Tensor:
        raise NotImplementedError

    def features(self, with_caches: bool) -> Features:
        layers = range(self.config.num_hidden_layers)
        ids = token_input("input_ids")
        mask = token_input("attention_mask", "total_length" if with_caches else "length")
        if not with_caches:
            hidden = self(DecoderInputs(ids, mask, functions.arange(ids.shape[1]), [None for _ in layers]))
            return Features([ids, mask], hidden, table=self.table)
        positions = token_input("position_ids")
        caches = [KVCache(layer) for layer in layers]
        hidden = self(DecoderInputs(ids, mask, positions, caches))
        return Features([ids, mask, positions], hidden, table=self.table, caches=caches)


def vocabulary_layer(features: Features, config: Any, name: str, bias: bool = False) -> Dense:
    """The layer that scores the tokens. It shares the embeddings if the settings tie them."""
    return Dense(config.vocab_size, bias, name=name, weight=features.table if config.tie_word_embeddings else None)


def predict_next_token(features: Features, config: Any) -> Outputs:
    return {"logits": vocabulary_layer(features, config, "lm_head")(features.hidden)}


def classify(x: Tensor, config: Any, dropout: float = 0.0, name: str = "classifier") -> Outputs:
    """The last layer of most classifiers. With no labels there is none."""
    return {"logits": Dense(config.num_labels, name=name)(Dropout(dropout)(x)) if config.num_labels else x}


def classify_by_last_token(features: Features, config: Any) -> Outputs:
    """A decoder's classifier reads the last token that is not padding."""
    ids, mask, *_ = features.inputs
    is_token = mask != 0 if config.pad_token_id is None else (mask != 0) & (ids != config.pad_token_id)
    last = functions.max(functions.where(is_token, functions.arange(ids.shape[1]), 0), 1)
    places = functions.expand(last[:, None, None], (1, 1, features.hidden.shape[2]))
    hidden = functions.gather(features.hidden, 1, places)[:, 0]
    return {"logits": Dense(config.num_labels, bias=False, name="score")(hidden)}


def find_answer(features: Features, _: Any) -> Outputs:
    return split_answer(Dense(2, name="qa_outputs")(features.hidden))


def split_answer(logits: Tensor) -> Outputs:
    """Each token's scores as the start of an answer, and as its end."""
    return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}
