"""LoRA on all-MiniLM-L6-v2: tells questions about the past from questions about the future.

pip install huggingface_hub tokenizers
python examples/lora.py
"""

import itertools

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import claret
from claret import metrics, nn, optim

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PEOPLE = ["you", "they", "we", "the neighbours", "your parents", "the students"]
DEEDS = [
    "paint the fence",
    "sell the car",
    "visit Rome",
    "call the doctor",
    "bake bread",
    "fix the roof",
    "learn Greek",
    "win",
]


def questions(deeds):
    """Made up from templates, and labelled by their verb."""
    rows = list(itertools.product(enumerate(["did", "will"]), ["When", "Why", "Where"], PEOPLE, deeds))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([f"{word} {verb} {who} {deed}?" for (_, verb), word, who, deed in rows])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    inputs = {name: np.array([getattr(item, field) for item in encoded]) for name, field in fields.items()}
    return inputs, np.array([label for (label, _), *_ in rows])


if __name__ == "__main__":
    encoder = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    model = nn.attach(encoder, lambda states: nn.Dense(2)(nn.select(states, 1, 0)))
    lora = claret.LoRA(["*/query/MatMul", "*/value/MatMul"], rank=4, alpha=8)
    with claret.TrainSession(model, optimizer=optim.AdamW(lr=1e-3), trainable=["head.*"], lora=lora) as trainer:
        trainer.fit(
            *questions(DEEDS[:6]), 3, 16, validation=questions(DEEDS[6:]), metrics=[metrics.Accuracy()], progress=True
        )
        trainer.save_adapter("tense.safetensors")  # the adapters and the head
        trainer.export("tense.onnx")  # the whole model, with the adapters merged
