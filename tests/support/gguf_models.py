"""Tiny checkpoints of each family that GGUF holds, with tokenizers, for the tests here and those against llama.cpp."""

import json
import zlib

import numpy as np
import safetensors.numpy
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

import claret
from claret.runtime.model.formats.gguf import container
from claret.session.architectures import loading
from claret.storage import STORAGE_TYPES

VOCABULARY = 352
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "vocab_size": VOCABULARY, "pad_token_id": 0}
GEMMA = SIZES | {"head_dim": 32, "sliding_window": 5}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"type": "longrope", "short_factor": [1, 1.5, 2, 2.5, 3, 4], "long_factor": [2, 3, 4, 5, 6, 7]}
MODELS = {
    "llama": ("llama", SIZES | {"tie_word_embeddings": True}),
    "llama with biases": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": ("llama", SIZES | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}}),
    "llama3, another band": ("llama", SIZES | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "mistral": ("mistral", SIZES | {"sliding_window": None, "rope_scaling": {"type": "linear", "factor": 3.0}}),
    "qwen2": ("qwen2", SIZES | {"rope_theta": 500.0, "rope_scaling": YARN}),
    "qwen3": ("qwen3", SIZES | {"head_dim": 32, "rope_scaling": YARN | {"attention_factor": 1.3}}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 8.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": (
        "phi3",
        SIZES
        | {
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
            "partial_rotary_factor": 0.75,
            "rope_scaling": LONG,
        },
    ),
    "smollm3": ("smollm3", SIZES | {"num_hidden_layers": 4}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "vocab_size": VOCABULARY}),
}
TEMPLATE = (
    "{% for x in messages %}<|im_start|>{{ x.role }}\n{{ x.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
PROMPT = "the rain in the north stays in the plain, and then 12 others start"
_CORPUS = [PROMPT, "the user and the assistant say that there is  another   thing in 2012", "it's in the interest"]


def byte_level(splitter=None, **options):
    library = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    library.pre_tokenizer = splitter or pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    library.train_from_iterator(_CORPUS, trainer)
    return library


def sentencepiece(marks_start=True):
    """As Llama 2's tokenizer.json has it, or without `marks_start` Gemma's."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=80, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    ids = {token: at for at, token in enumerate(tokens)}
    merges = [(x[:at], x[at:]) for x in learnt["vocab"] for at in range(len(x)) if x[:at] in ids and x[at:] in ids]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    library.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁" if marks_start else ""), normalizers.Replace(" ", "▁")]
    )
    library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    library.add_special_tokens(SPECIAL)
    return library


def write_checkpoint(folder, name="llama", tokenizer=None, dtype=np.float32, **changes):
    model_type, settings = MODELS[name]
    family = loading.family_named(model_type)
    architecture = family.class_for("ForCausalLM") or family.class_for("LMHeadModel")
    settings = {"model_type": model_type, "architectures": [architecture], "eos_token_id": 2, **settings, **changes}
    graph = loading.make_graph(family, architecture, family.read_config(settings, ""), False, "")
    weights = {}
    for key, shape in loading.weight_shapes(graph).items():
        values = np.random.default_rng(zlib.crc32(key.encode())).normal(0, 0.15, shape)
        is_gain = len(shape) == 1 and key.endswith("weight") and "gemma" not in name
        weights[key] = (values + is_gain).astype(dtype)
    folder.mkdir()
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    (tokenizer or byte_level()).save(str(folder / "tokenizer.json"))
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles | {"chat_template": TEMPLATE}))
    return folder


def convert(source, target, weights=None):
    with claret.Session(source, "cpu") as session:
        session.export(target, weights=weights)
    return target


def inputs_for(ids):
    return {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}


def logits(source, ids):
    with claret.Session(source, "cpu") as session:
        return session.run(inputs_for(ids))["logits"][0]


def with_random_adapter(source, targets="all-linear", size=0.1):
    """A session whose adapters change its outputs."""
    trainer = claret.TrainSession(
        source, claret.losses.MSE(), device="cpu", lora=claret.LoRA(targets, rank=4, alpha=12)
    )
    random = np.random.default_rng(0)
    trainer.update_weights({name: random.normal(0, size, x.shape) for name, x in sorted(trainer.adapter().items())})
    return trainer


def rewrite(file, metadata=None, change=lambda tensors: tensors):
    """Give a file of float32 other metadata or tensors."""
    old = container.read(file)
    tensors = change({name: np.array(x) for name, x in old.tensors.items()})
    entries = {name: container.Entry(x.shape, STORAGE_TYPES["float32"], x.copy) for name, x in tensors.items()}
    container.write(file, metadata or old.metadata, entries)
    return file
