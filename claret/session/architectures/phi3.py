"""Phi-3: a Llama with packed projections, whose rotary positions may turn only a part of each head."""

from dataclasses import dataclass
from typing import Any

from claret.session.architectures import llama
from claret.session.architectures.blocks import fixed
from claret.session.architectures.rotary import parameters_for


@dataclass
class Config(llama.Config):
    vocab_size: int = 32064
    hidden_size: int = 3072
    intermediate_size: int = 8192
    rms_norm_eps: float = 1e-5
    pad_token_id: int | None = 32000
    max_position_embeddings: int = 4096
    original_max_position_embeddings: int | None = 4096
    partial_rotary_factor: float = 1.0
    sliding_window: int | None = None
    resid_pdrop: float = 0.0
    attention_bias: bool = fixed(False)
    mlp_bias: bool = fixed(False)

    attention_names = "qkv_proj", "o_proj"
    mlp_names = "gate_up_proj", "down_proj"

    def rope_settings(self, layer_type: str) -> dict[str, Any]:
        settings = super().rope_settings(layer_type)
        own = parameters_for(layer_type, self.rope_scaling or self.rope_parameters)
        settings["partial_rotary_factor"] = own.get("partial_rotary_factor", self.partial_rotary_factor)
        if settings.get("rope_type") in ("su", "yarn"):  # its older names
            settings["rope_type"] = "longrope"
        return settings


FAMILY = llama.variant("Phi3", Config, no_effect=("embd_pdrop", "full_attn_mod", "interpolate_factor", "lm_head_bias"))
