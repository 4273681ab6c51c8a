"""GGUF files against llama.cpp's programs, which are on the PATH or in $LLAMA_CPP, and against transformers."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import claret
from claret.runtime.model.formats.gguf import container
from claret.runtime.model.formats.gguf.tokenizer import PRE_TOKENIZERS
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer
from tests.support import gguf_models as tiny

TEXTS = [
    tiny.PROMPT,
    " It's  2012,   isn't it? WE'LL see:\n\n\tx = 1234567+$3.5 // camelCase\r\n/ é 你好 안녕 🙂 ",
    "<|im_start|>user\nthe rain<|im_end|>\n<|im_start|> in</s>",
]


def run(name, *arguments):
    if not (program := shutil.which(name, path=os.environ.get("LLAMA_CPP"))):
        pytest.skip(f"{name} is not on the PATH or in $LLAMA_CPP")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert not done.returncode, done.stderr.decode(errors="replace")[-600:]
    return done.stdout


def in_llama_cpp(file, *options):
    """The prompt's tokens, and the logits after the last."""
    folder = file.with_suffix(".logits")
    exact = "-t", 1, "-c", 256, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup", "-fit", "off"
    run("llama-debug", "-m", file, "-p", tiny.PROMPT, *exact, "--save-logits", "--logits-output-dir", folder, *options)
    ids = np.fromfile(folder / f"llamacpp-{file.stem}-tokens.bin", np.int32).tolist()
    return ids, np.fromfile(folder / f"llamacpp-{file.stem}.bin", np.float32)


def tokens_in_llama_cpp(file, text):
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(run("llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape", "--log-disable"))


def in_transformers(folder, ids):
    net = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return net(torch.tensor([ids])).logits[0, -1].detach().numpy()


def assert_close(got, want, tolerance=3e-3):
    """llama.cpp's GELU is a table of float16."""
    assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_written_file_gives_the_checkpoints_logits(tmp_path, name):
    source = tiny.write_checkpoint(tmp_path / "source", name)
    file = tiny.convert(source, tmp_path / "model.gguf")
    ids, got = in_llama_cpp(file)
    want = in_transformers(source, ids)
    assert_close(got, want)
    assert_close(tiny.logits(file, ids)[-1], want, 1e-4)
    claret.text.LanguageModel(file, device="cpu").save(tmp_path / "back")
    assert_close(in_transformers(tmp_path / "back", ids), want, 1e-4)
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "back")(tiny.PROMPT).input_ids == ids


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_gemma_without_windows(tmp_path, name):
    source = tiny.write_checkpoint(tmp_path / "source", name, layer_types=["full_attention"] * 2)
    ids, got = in_llama_cpp(tiny.convert(source, tmp_path / "model.gguf"))
    assert_close(got, in_transformers(source, ids))


@pytest.mark.parametrize("name", ["llama with biases", "qwen3", "gemma2", "gemma3", "phi3", "smollm3", "gpt2"])
def test_an_adapter_does_the_same_beside_its_base_and_merged(tmp_path, name):
    source = tiny.write_checkpoint(tmp_path / "source", name)
    base = tiny.convert(source, tmp_path / "base.gguf")
    targets = ["all-linear", "lm_head", "model.embed_tokens"] if name == "qwen3" else "all-linear"
    with tiny.with_random_adapter(source, targets) as trainer:
        trainer.save_adapter(tmp_path / "adapter.gguf")
        trainer.export(tmp_path / "merged.gguf")
        ids, got = in_llama_cpp(base, "--lora", tmp_path / "adapter.gguf")
        want = trainer.run(tiny.inputs_for(ids))["logits"][0, -1]
    assert_close(got, want)
    assert_close(in_llama_cpp(tmp_path / "merged.gguf")[1], want)


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q5_1", "Q4_0", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M"])
def test_a_file_that_llama_cpp_has_quantized_and_split(tmp_path, kind):
    source = tiny.write_checkpoint(tmp_path / "source", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    run("llama-quantize", tiny.convert(source, tmp_path / "whole.gguf"), file := tmp_path / "narrow.gguf", kind, 1)
    run("llama-gguf-split", "--split-max-tensors", 8, file, tmp_path / "part")
    ids, want = in_llama_cpp(file)
    got = tiny.logits(tmp_path / "part-00001-of-00002.gguf", ids)[-1]
    assert_close(got, want, 0.08)  # llama.cpp rounds the activations to 8 bits
    np.testing.assert_array_equal(in_llama_cpp(tiny.convert(file, tmp_path / "copy.gguf"))[1], want)


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_a_pre_tokenizer_splits_as_llama_cpps(tmp_path, pre):
    """The vocabulary has learnt each whole text, so a split that is missing shows."""
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": tiny.SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    library.train_from_iterator(TEXTS[:2], tokenizers.trainers.BpeTrainer(**options))
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    source = tiny.write_checkpoint(tmp_path / "source", tokenizer=library, vocab_size=library.get_vocab_size())
    file = tiny.convert(source, tmp_path / "model.gguf")
    metadata = {key: x for key, x in container.read(file).metadata.items() if not key.endswith("add_bos_token")}
    tiny.rewrite(file, metadata | {"tokenizer.ggml.pre": pre})
    ours = Tokenizer(Folder(file))
    for text in TEXTS:
        assert ours.encode(text).ids == tokens_in_llama_cpp(file, text)


@pytest.mark.parametrize("marks_start", [True, False])
def test_sentencepiece_makes_the_same_tokens(tmp_path, marks_start):
    library = tiny.sentencepiece(marks_start)
    file = tiny.convert(tiny.write_checkpoint(tmp_path / "source", tokenizer=library), tmp_path / "model.gguf")
    ours = Tokenizer(Folder(file))
    for text in TEXTS:
        assert ours.encode(text).ids == tokens_in_llama_cpp(file, text) == library.encode(text).ids
