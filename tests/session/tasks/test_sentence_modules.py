"""sentence-transformers' files, against onnxruntime's token states and numpy."""

import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import claret
from claret import nn
from claret.text import TextEncoder
from tests.support import language
from tests.support.models import normal, serve

TEXTS = ["my parcel is very very bad", "help", "a good film"]
PAIRS = [{"a": "my parcel", "b": "desk one"}, {"a": "a film", "b": "desk two is good"}]
POOLINGS = {
    "cls": ("cls_token", lambda x, start: x[start]),
    "max": ("max_tokens", lambda x, start: x[start:].max(0)),
    "mean": ("mean_tokens", lambda x, start: x[start:].mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, start: x[start:].sum(0) / (len(x) - start) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda x, start: np.average(x[start:], 0, np.arange(start, len(x)) + 1)),
    "lasttoken": ("lasttoken", lambda x, start: x[-1]),
}
DENSE = {"in_features": language.WIDTH, "out_features": 8}
PROMPTS = {"prompts": {"query": "help with ", "document": "the "}, "default_prompt_name": "query"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    return language.write_folder(tmp_path / "base", language.encoder(), None)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, **modules):
    entries = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for at, (kind, settings) in enumerate(modules.items(), 1):
        entries.append({"type": f"sentence_transformers.models.{kind}", "path": f"{at}_{kind}"})
        write_json(folder / f"{at}_{kind}/config.json", settings)
    write_json(folder / "modules.json", entries)


def write_dense(folder, settings=DENSE):
    write_modules(folder, Pooling={"pooling_mode": "max"}, Dense=settings, Normalize={})
    width = settings["out_features"]
    weights = {"linear.weight": normal(width, language.WIDTH) / 9, "linear.bias": normal(width)}
    save_file(weights, folder / "2_Dense/model.safetensors")


def serve_text(folder, text):
    ids = np.array([language.tokenizer().encode(text).ids])
    return [x[0] for x in serve(folder / "model.onnx", {"input_ids": ids, "attention_mask": np.ones_like(ids)})]


def dense_outputs(folder):
    weights = load_file(folder / "2_Dense/model.safetensors")
    return [weights["linear.weight"] @ serve_text(folder, x)[0].max(0) + weights["linear.bias"] for x in TEXTS]


def assert_directions(got, want):
    np.testing.assert_allclose(got, want / np.linalg.norm(want, axis=1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("is_old", [True, False])
def test_all_poolings_at_once_after_a_prompt(folder, is_old, include_prompt):
    modes = list(POOLINGS) if is_old else list(POOLINGS)[::-1]
    settings = {f"pooling_mode_{flag}": True for flag, _ in POOLINGS.values()} if is_old else {"pooling_mode": modes}
    write_modules(folder, Pooling=settings | {"include_prompt": include_prompt})
    write_json(folder / "config_sentence_transformers.json", PROMPTS)
    encoder = TextEncoder(folder)
    for prompt, choice in ("help with ", {}), ("the ", {"prompt_name": "document"}), ("", {"prompt": ""}):
        start = 0 if include_prompt else len(prompt.split())
        states = [serve_text(folder, prompt + text)[0] for text in TEXTS]
        want = [np.concatenate([POOLINGS[mode][1](x, start) for mode in modes]) for x in states]
        assert_directions(encoder.embed(TEXTS, **choice), want)
    encoder.fit(PAIRS, prompt_name=["query", "document"], lr=0.01)
    encoder.save(tuned := folder.with_name("tuned"))
    assert len(serve_text(tuned, "help")) == 1
    np.testing.assert_allclose(TextEncoder(tuned).embed(TEXTS), encoder.embed(TEXTS), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"lora": claret.LoRA("all-linear"), "trainable": "head.*"}])
def test_a_dense_module_trains_and_is_saved_in_its_own_file(folder, options):
    write_dense(folder)
    encoder = TextEncoder(folder)
    assert_directions(encoder.embed(TEXTS), np.tanh(dense_outputs(folder)))
    encoder.fit(PAIRS, lr=0.01, **options)
    trained = encoder.embed(TEXTS)
    encoder.fit(PAIRS, lr=1e-9)
    encoder.save(tuned := folder.with_name("tuned"))
    before, after = (load_file(x / "2_Dense/model.safetensors")["linear.bias"] for x in (folder, tuned))
    assert abs(before - after).max() > 1e-3
    assert_directions(trained, np.tanh(dense_outputs(tuned)))
    assert_directions(TextEncoder(tuned).embed(TEXTS), trained)


def test_a_graph_with_its_modules_inside_stays_in_step_with_their_files(folder):
    write_dense(folder)
    pooled = nn.attach(folder / "model.onnx", lambda x: {"sentence_embedding": nn.Dense(8)(x[:, 0])})
    pooled.cut(["last_hidden_state", "sentence_embedding"]).save(folder / "model.onnx")
    encoder = TextEncoder(folder)
    encoder.fit(PAIRS, lr=0.01)
    encoder.save(tuned := folder.with_name("tuned"))
    assert_directions(encoder.embed(TEXTS), np.tanh(dense_outputs(tuned)))
    assert_directions(encoder.embed(TEXTS), [serve_text(tuned, text)[1] for text in TEXTS])
    (folder / "2_Dense/model.safetensors").unlink()
    assert_directions(TextEncoder(folder).embed(TEXTS), [serve_text(folder, text)[1] for text in TEXTS])


def test_a_graph_that_pools_by_itself_cannot_leave_out_a_prompt(folder):
    write_modules(folder, Pooling={"pooling_mode": "cls", "include_prompt": False})
    nn.attach(folder / "model.onnx", lambda x: {"sentence_embedding": x[:, 0]}).save(folder / "model.onnx")
    assert_directions(TextEncoder(folder).embed(TEXTS), [serve_text(folder, text)[0] for text in TEXTS])
    with pytest.raises(claret.ModelError, match="include_prompt"):
        TextEncoder(folder).embed(TEXTS, prompt="help ")


def test_a_reranker_whose_head_is_a_module(folder):
    scores = {"out_features": 1, "module_output_name": "scores", "activation_function": "torch.nn.Identity"}
    write_dense(folder, DENSE | scores)
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Tanh"}
    write_json(folder / "config_sentence_transformers.json", settings)
    encoder = TextEncoder(folder)
    np.testing.assert_allclose(encoder.score(TEXTS), np.tanh(dense_outputs(folder))[:, 0], atol=1e-5)
    encoder.fit([{"text": text, "y": at * 1.5} for at, text in enumerate(TEXTS)], label="y", lr=0.01)
    encoder.save(tuned := folder.with_name("tuned"))
    for model in encoder, TextEncoder(tuned):
        np.testing.assert_allclose(model.score(TEXTS), np.ravel(dense_outputs(tuned)), atol=1e-5)


def test_length_case_and_width_follow_the_settings(folder):
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 3, "do_lower_case": True})
    write_json(folder / "config_sentence_transformers.json", {"truncate_dim": 5})
    write_json(folder / "tokenizer_config.json", {"model_max_length": 2, "truncation_side": "left"})
    write_json(folder / "config.json", {"architectures": ["Qwen3ForCausalLM"]})
    with pytest.warns(UserWarning, match="longer than 3 tokens"):
        got = TextEncoder(folder).embed(["My Parcel is VERY bad"])
    assert_directions(got, [serve_text(folder, "is very bad")[0][-1, :5]])


def test_robertas_positions_start_after_its_padding_token(folder):
    proto = language.encoder()
    proto.graph.input.append(onnx.helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT64, ["N", "T"]))
    proto.graph.node.insert(0, onnx.helper.make_node("Add", ["input_ids", "position_ids"], ["shifted"]))
    proto.graph.node[1].input[1] = "shifted"
    onnx.save(proto, folder / "model.onnx")
    write_json(folder / "config.json", {"model_type": "roberta", "pad_token_id": 1, "max_position_embeddings": 66})
    feeds = {"input_ids": np.int64([[6, 7]]), "attention_mask": np.int64([[1, 1]]), "position_ids": np.int64([[2, 3]])}
    encoder = TextEncoder(folder)
    assert encoder.max_length == 64
    assert_directions(encoder.embed(["my the"]), serve(proto, feeds)[0].mean(1))


@pytest.mark.parametrize("decoder", [language.fused_decoder, language.decomposed_decoder])
def test_an_embedder_made_from_a_decoder_gets_empty_caches(folder, command, tmp_path, decoder):
    proto = claret.load(decoder()).cut(["h", *language.CACHES.values()]).to_proto()
    language.rename(proto.graph, {"h": "last_hidden_state"})
    onnx.save(proto, folder / "model.onnx")
    write_modules(folder, Pooling={"pooling_mode": "lasttoken"})
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    assert not command("run base --input texts.txt --output vectors.npy")[0]
    feeds = (language.decoder_inputs(proto, np.array([language.tokenizer().encode(x).ids])) for x in TEXTS)
    assert_directions(np.load(tmp_path / "vectors.npy"), [serve(proto, x)[0][0, -1] for x in feeds])
    losses = TextEncoder(folder).fit(PAIRS, lr=0.003)["loss"]
    assert losses[-1] < losses[0]


def test_a_quantized_embedding_does_not_depend_on_its_batch(folder):
    proto = language.encoder()
    proto.graph.node[0].output[0] = "exact"
    proto.graph.node.insert(1, onnx.helper.make_node("DynamicQuantizeLinear", ["exact"], ["bytes", "step", "zero"]))
    proto.graph.node.insert(2, onnx.helper.make_node("DequantizeLinear", ["bytes", "step", "zero"], ["e"]))
    onnx.save(proto, folder / "model.onnx")
    assert_directions(TextEncoder(folder).embed(TEXTS), [serve_text(folder, text)[0].mean(0) for text in TEXTS])


@pytest.mark.parametrize(
    ("file", "content", "word"),
    [
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "custom_st"),
        ("modules.json", [{"type": "sentence_transformers.models.Router", "path": ""}], "Router"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": ""}], "no Pooling"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", DENSE | {"activation_function": "mine.Tanh"}, r"mine\.Tanh"),
        ("2_Dense/config.json", DENSE | {"bias": False}, r"linear\.bias"),
        ("2_Dense/model.safetensors", None, r"pytorch_model\.bin"),
        ("1_Pooling/config.json", None, r"no config\.json"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "default_prompt_name"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "add_eos_token"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, file, content, word):
    write_dense(folder)
    (folder / file).unlink(missing_ok=True)
    if content:
        write_json(folder / file, content)
    with pytest.raises(claret.ModelError, match=word):
        TextEncoder(folder).embed(TEXTS)


def test_an_unknown_key_gets_a_warning(folder):
    write_modules(folder, Pooling={"pooling_mode_median": True})
    with pytest.warns(UserWarning, match="pooling_mode_median"):
        TextEncoder(folder)


@pytest.mark.filterwarnings("ignore:.*PEFT will not")  # the layers have no names from PyTorch
@pytest.mark.parametrize("labels", [None, [["a", "b"], ["c"]], [1200.5, 300]])
def test_an_adapter_brings_its_modules_or_its_head(folder, labels):
    write_dense(folder)
    rows = [{"text": pair["a"], "y": y} for pair, y in zip(PAIRS, labels, strict=True)] if labels else PAIRS
    encoder = TextEncoder(folder)
    encoder.fit(rows, label="y" if labels else None, lr=0.01, lora=claret.LoRA("all-linear"))
    encoder.save_adapter(adapter := folder.with_name("adapter"), base="owner/model")
    loaded, answer = TextEncoder(folder, adapter), TextEncoder.score if labels else TextEncoder.embed
    np.testing.assert_allclose(answer(loaded, TEXTS), answer(encoder, TEXTS), rtol=1e-4, atol=1e-5)
    loaded.load_adapter(None)
    assert_directions(loaded.embed(TEXTS), np.tanh(dense_outputs(folder)))
