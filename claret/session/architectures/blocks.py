"""The parts that many families share. Their attributes have the names that transformers gives them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from claret.geometry import Array
from claret.session.architectures.family import Architecture, Graph
from claret.session.nn import functions
from claret.session.nn.attention import KVCache
from claret.session.nn.graph import Input
from claret.session.nn.layers import Dense
from claret.session.nn.modules import Module
from claret.session.nn.tensor import Tensor


class GatedMLP(Module):
    def __init__(
        self, width: int, inner_width: int, bias: bool = False, activation: Callable[[Tensor], Tensor] = functions.silu
    ) -> None:
        self.gate_proj = Dense(inner_width, bias)
        self.up_proj = Dense(inner_width, bias)
        self.down_proj = Dense(width, bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


def rotary_frequencies(features: int, theta: float) -> Array:
    """One for each pair of features. They are computed in float32, as checkpoints were trained with them."""
    return 1 / np.float32(theta) ** (np.arange(0, features, 2, dtype=np.float32) / features)


@dataclass(frozen=True)
class DecoderInputs:
    ids: Tensor
    mask: Tensor  # covers the cached positions too
    positions: Tensor
    caches: list[KVCache] | list[None]  # one for each layer


class Decoder(Architecture):
    """A class whose `forward` takes `DecoderInputs`, and gives the output of this name."""

    output = "logits"

    def forward(self, inputs: DecoderInputs) -> Tensor:
        raise NotImplementedError

    def graph(self, with_caches: bool) -> Graph:
        """With caches it takes `position_ids` too."""
        layers = range(self.config.num_hidden_layers)
        ids = Input("input_ids", ("batch", "length"), np.int64)
        mask = Input("attention_mask", ("batch", "total_length" if with_caches else "length"), np.int64)
        if not with_caches:
            inputs = DecoderInputs(ids, mask, functions.arange(ids.shape[1]), [None for _ in layers])
            return Graph([ids, mask], {self.output: self(inputs)})
        positions = Input("position_ids", ("batch", "length"), np.int64)
        caches = [KVCache(layer) for layer in layers]
        return Graph([ids, mask, positions], {self.output: self(DecoderInputs(ids, mask, positions, caches))}, caches)
