"""Mistral: a Llama whose attention may have a window."""

from dataclasses import dataclass

from claret.session.architectures import llama
from claret.session.architectures.blocks import fixed


@dataclass
class Config(llama.Config):
    intermediate_size: int = 14336
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    sliding_window: int | None = 4096
    layer_types: list[str] | None = None
    attention_bias: bool = fixed(False)
    mlp_bias: bool = fixed(False)


FAMILY = llama.variant("Mistral", Config)
