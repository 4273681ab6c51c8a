"""SmolLM3: a Llama in which some layers have no rotary positions."""

from dataclasses import dataclass

from claret.session.architectures import llama


@dataclass
class Config(llama.Config):
    vocab_size: int = 128256
    hidden_size: int = 2048
    num_hidden_layers: int = 36
    num_attention_heads: int = 16
    num_key_value_heads: int | None = 4
    max_position_embeddings: int = 32768
    rope_theta: float = 2e6
    tie_word_embeddings: bool = True
    pad_token_id: int | None = 128004
    use_sliding_window: bool = False
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    no_rope_layers: list[int] | None = None  # despite its name, it has a 1 for each layer that has them
    no_rope_layer_interval: int = 4

    def has_rope(self, layer: int) -> bool:
        return bool(self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval)

    def is_sliding(self, layer: int) -> bool:
        return self.use_sliding_window and not self.has_rope(layer)


FAMILY = llama.variant("SmolLM3", Config, no_effect=("max_window_layers",))
