"""Greedy text generation with distilgpt2, with the KV cache kept on the device.

python examples/export_distilgpt2.py
python examples/generate.py "The best thing about a small town is"
"""

import sys

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import claret


def open_session(path="distilgpt2.onnx"):
    model = claret.load(path)
    caches = {spec.name: spec.name.replace("past", "present") for spec in model.inputs if spec.name != "tokens"}
    return claret.Session(model, state=caches, max_length=1024)


def generate(session, tokens, count):
    session.reset_state()
    for _ in range(count):
        tokens = [int(session.run([tokens])["logits"].argmax())]
        yield tokens[0]


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
    print(prompt := " ".join(sys.argv[1:]) or "The best thing about a small town is", end="")
    with open_session() as session:
        for token in generate(session, tokenizer.encode(prompt).ids, 40):
            print(tokenizer.decode([token]), end="", flush=True)
    print()
