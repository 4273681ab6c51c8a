"""Qwen2, a Llama with biases on its queries, keys and values; and Qwen3, which normalizes their heads instead."""

from dataclasses import dataclass
from typing import Any

from claret.session.architectures import llama
from claret.session.architectures.blocks import fixed


@dataclass
class _Config(llama.Config):
    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    max_position_embeddings: int = 32768
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: int = 28  # the first that has the window
    layer_types: list[str] | None = None
    mlp_bias: bool = fixed(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.use_sliding_window:
            self.sliding_window = None

    def is_sliding(self, layer: int) -> bool:
        return self.sliding_window is not None and layer >= self.max_window_layers


@dataclass
class Qwen2Config(_Config):
    attention_bias: bool = fixed(True)

    def attention_settings(self, layer: int) -> dict[str, Any]:
        return super().attention_settings(layer) | {"output_bias": False}


@dataclass
class Qwen3Config(_Config):
    head_dim: int = 128

    def attention_settings(self, layer: int) -> dict[str, Any]:
        return super().attention_settings(layer) | {"norm": self.norm}


QWEN2 = llama.variant("Qwen2", Qwen2Config, no_effect=("use_mrope",))
QWEN3 = llama.variant("Qwen3", Qwen3Config)
