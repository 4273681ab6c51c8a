"""Exports distilgpt2 with its KV cache as inputs and outputs.

pip install torch transformers
python examples/export_distilgpt2.py
"""

import warnings

import torch
from transformers import AutoModelForCausalLM, DynamicCache

LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
CACHES = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class NextToken(torch.nn.Module):
    """From new tokens and the cache to the scores of the next token and the longer cache."""

    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

    def forward(self, tokens, *past):
        cache, seen = DynamicCache(), past[0].shape[2]
        for layer in range(LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
            cache.layers[layer].keys, cache.layers[layer].values = past[2 * layer : 2 * layer + 2]
        positions, keys = torch.arange(seen, seen + tokens.shape[1]), torch.arange(seen + tokens.shape[1])
        mask = torch.where(keys <= positions[:, None], 0.0, -1e30)[None, None]
        states = self.model.transformer(
            tokens, past_key_values=cache, attention_mask=mask, position_ids=positions[None], use_cache=True
        )[0]
        return self.model.lm_head(states[:, -1]), *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(path="distilgpt2.onnx"):
    inputs, outputs = ["tokens", *(f"past.{x}" for x in CACHES)], ["logits", *(f"present.{x}" for x in CACHES)]
    axes = {"tokens": {0: "batch", 1: "new"}, "logits": {0: "batch"}}
    axes |= {name: {0: "batch", 2: name.partition(".")[0]} for name in inputs[1:] + outputs[1:]}
    sample = torch.ones(1, 3, dtype=torch.long), *(torch.zeros(1, HEADS, 2, HEAD_SIZE) for _ in CACHES)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            NextToken().eval(), sample, path, input_names=inputs, output_names=outputs, dynamic_axes=axes, dynamo=False
        )


if __name__ == "__main__":
    export()
