"""Tiny checkpoints with random weights, in the folders that transformers writes."""

import json

import numpy as np
from safetensors.numpy import save_file

from claret.session.architectures import loading
from tests.support import language

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": language.VOCABULARY, "max_position_embeddings": 64, "pad_token_id": 0, "eos_token_id": 1}
LLAMA = TEXT | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}


def random_weights(settings, dtype=np.float32):
    family, name = loading.find_class(settings, "config.json")
    graph = loading.make_graph(family, name, family.read_config(settings, "config.json"), False, "config.json")
    random = np.random.default_rng(0)
    return {
        name: (random.normal(size=shape) / 8 + (len(shape) == 1 and name.endswith(("weight", "var")))).astype(dtype)
        for name, shape in loading.weight_shapes(graph).items()
    }


def write_checkpoint(folder, settings=LLAMA, weights=None, shards=1):
    weights = random_weights(settings) if weights is None else weights
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(settings))
    files = (
        [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
        if shards > 1
        else ["model.safetensors"]
    )
    places = {name: files[at % shards] for at, name in enumerate(weights)}
    for file in files:
        save_file({name: x for name, x in weights.items() if places[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if "vocab_size" in settings:
        language.tokenizer().save(str(folder / "tokenizer.json"))
        tokens = {"eos_token": "<end>", "pad_token": "<pad>", "chat_template": language.TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    return folder
