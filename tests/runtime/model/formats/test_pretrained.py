"""Reading safetensors checkpoints: their spellings, their shards, and what can be wrong with them."""

import json

import ml_dtypes
import numpy as np
import pytest

import claret
from claret import ModelError
from claret.runtime.model import sources
from claret.runtime.model.mapping import file_behind
from claret.session.architectures import loading
from tests.support.pretrained import LLAMA, random_weights, write_checkpoint

WEIGHTS = random_weights(LLAMA)
TABLE, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INPUTS = {"input_ids": np.array([[3, 9, 7]]), "attention_mask": np.ones((1, 3), np.int64)}


def logits(source):
    return claret.Session(source, "cpu").run(INPUTS)["logits"]


def without(name):
    return {key: x for key, x in WEIGHTS.items() if key != name}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_shards_are_mapped_and_keep_their_names_and_values(tmp_path, dtype):
    weights = random_weights(LLAMA, dtype)
    model = claret.load(folder := write_checkpoint(tmp_path / "a", LLAMA, weights, shards=3))
    assert all(map(file_behind, sources.read_pretrained(sources.locate(folder)).tensors.values()))
    for name, values in weights.items():
        np.testing.assert_array_equal(model.values(name), values.astype(np.float32))
    assert logits(model).dtype == np.float32


@pytest.mark.parametrize(
    "weights",
    [
        {name.removeprefix("model."): x for name, x in WEIGHTS.items()},
        WEIGHTS | {HEAD: WEIGHTS[TABLE].copy()},
        without(TABLE) | {HEAD: WEIGHTS[TABLE]},
        WEIGHTS | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)},
    ],
    ids=["no prefix", "both tied", "the other tied", "a buffer"],
)
@pytest.mark.filterwarnings("error")
def test_other_spellings_give_the_same_model(tmp_path, weights):
    expected = logits(write_checkpoint(tmp_path / "a"))
    np.testing.assert_array_equal(logits(write_checkpoint(tmp_path / "b", LLAMA, weights)), expected)


def test_a_tied_head_with_other_values_is_used(tmp_path):
    doubled = write_checkpoint(tmp_path / "b", LLAMA, WEIGHTS | {HEAD: 2 * WEIGHTS[TABLE]})
    np.testing.assert_allclose(logits(doubled), 2 * logits(write_checkpoint(tmp_path / "a")), rtol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "changes",
    [{"architectures": ["LLaMAForCausalLM"]}, {"architectures": ["MistralForCausalLM"]}, {"is_decoder": True}],
)
def test_settings_that_transformers_passes_over_give_the_same_model(tmp_path, changes):
    expected = logits(write_checkpoint(tmp_path / "a"))
    np.testing.assert_array_equal(logits(write_checkpoint(tmp_path / "b", LLAMA | changes, WEIGHTS)), expected)


def test_a_head_of_its_own_that_the_class_lacks_gets_a_warning(tmp_path):
    settings = LLAMA | {"architectures": ["LlamaModel"], "tie_word_embeddings": False}
    with pytest.warns(UserWarning, match="does not use: lm_head.weight"):
        claret.load(write_checkpoint(tmp_path / "a", settings, WEIGHTS | {HEAD: 2 * WEIGHTS[TABLE]}))


@pytest.mark.parametrize("prefix", ["", "model."])
def test_dropping_a_head_hides_no_unused_layer(tmp_path, prefix):
    deeper = random_weights(LLAMA | {"num_hidden_layers": 2})
    weights = {prefix + name.removeprefix("model."): x for name, x in deeper.items()} | {"score.weight": WEIGHTS[TABLE]}
    source = sources.read_pretrained(sources.locate(write_checkpoint(tmp_path / "a", LLAMA, weights)))
    with pytest.warns(UserWarning, match=rf"has 9 weight\(s\) that its network does not use: {prefix}layers\.1\."):
        loading.build_as(source, "LlamaModel")


def test_an_unused_weight_and_an_unknown_key_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="does not use: model.norm.bias"):
        claret.load(write_checkpoint(tmp_path / "a", LLAMA, WEIGHTS | {"model.norm.bias": WEIGHTS[NORM].copy()}))
    with pytest.warns(UserWarning, match="ignores: novelty"):
        claret.load(write_checkpoint(tmp_path / "b", LLAMA | {"novelty": 2}))


@pytest.mark.parametrize(
    ("changes", "weights", "message"),
    [
        ({}, without(NORM), "lacks the weight 'model.norm.weight'"),
        ({"tie_word_embeddings": False}, WEIGHTS, "lacks the weight 'lm_head.weight'"),
        ({"tie_word_embeddings": False}, without(TABLE) | {HEAD: WEIGHTS[TABLE]}, f"lacks the weight '{TABLE}'"),
        ({}, WEIGHTS | {NORM: np.ones(5, np.float32)}, r"'model.norm.weight' must be floats of shape \[32\]"),
        ({}, WEIGHTS | {NORM: np.ones(32, np.int32)}, "'model.norm.weight' must be floats"),
        ({"model_type": "mamba"}, WEIGHTS, "'mamba', which claret does not build; export it to ONNX"),
        ({"architectures": ["LlamaForSong"]}, WEIGHTS, "the class LlamaForSong"),
        ({"architectures": ["LlamaBidirectionalModel"]}, WEIGHTS, "the class LlamaBidirectionalModel"),
        ({"quantization_config": {"bits": 4}}, WEIGHTS, "sets quantization_config"),
        ({"num_hidden_layers": 10**9}, WEIGHTS, "sets num_hidden_layers to 1000000000"),
        ({"vocab_size": 10**12}, WEIGHTS, "embed_tokens"),
        ({"hidden_size": "wide"}, WEIGHTS, "sets hidden_size to 'wide'"),
        ({"num_attention_heads": 0}, WEIGHTS, "config.json"),
    ],
)
def test_weights_and_settings_that_do_not_fit_are_named(tmp_path, changes, weights, message):
    with pytest.raises(ModelError, match=message):
        claret.load(write_checkpoint(tmp_path / "a", LLAMA | changes, weights))


def with_entry(contents, **changes):
    length = int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8 : 8 + length])
    header[TABLE] |= changes
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + contents[8 + length :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x[:-9], "'model.norm.weight' in .* may be cut short"),
        (lambda x: x[:40], "header claims"),
        (lambda x: b"", "has 0 bytes"),
        (lambda x: b"\xff" * 8 + x[8:], "header claims"),
        (lambda x: x[:8] + b"[" + x[9:], "header is damaged"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda x: with_entry(x, shape=[2**40, 2**40]), "embed_tokens.* cannot hold"),
        (lambda x: with_entry(x, dtype="F8_E4M3"), "embed_tokens.* F8_E4M3"),
        (lambda x: with_entry(x, data_offsets=None), "embed_tokens.* is damaged"),
        (lambda x: with_entry(x, data_offsets=[4, 4 + WEIGHTS[TABLE].nbytes]), "overlaps"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    file = write_checkpoint(tmp_path / "a") / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=message) as caught:
        claret.load(file.parent)
    assert "model.safetensors" in str(caught.value)


def test_a_missing_shard_or_one_outside_the_folder_is_named(tmp_path):
    folder = write_checkpoint(tmp_path / "a", shards=2)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ModelError, match=r"model-00002-of-00002\.safetensors, which is missing"):
        claret.load(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: "../other.safetensors"}}))
    with pytest.raises(ModelError, match="outside the model's folder"):
        claret.load(folder)


def test_a_pickle_is_not_opened_and_a_bare_name_downloads_nothing(tmp_path):
    folder = write_checkpoint(tmp_path / "a")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"does not open pytorch_model\.bin"):
        claret.load(folder)
    with pytest.raises(ModelError, match=r"write hf://owner/Repo-0\.5B"):
        claret.load("owner/Repo-0.5B")
