"""Jobs on safetensors checkpoints, and the folders that they write."""

import json

import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import claret
from claret import InputError, ModelError
from claret.session.architectures.saving import round_to
from claret.session.tasks.pipelines.network import Network
from claret.text import LanguageModel, TextEncoder
from tests.support import language
from tests.support.pretrained import LLAMA, SIZES, TEXT, random_weights, write_checkpoint

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
CHATS = [{"prompt": "my parcel", "completion": "desk one"}, {"prompt": "my screen", "completion": "desk two"}]
INPUTS = {"input_ids": np.array([[3, 9, 7]]), "attention_mask": np.ones((1, 3), np.int64)}


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, tmp_path):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_tuned_decoder_keeps_its_types_and_what_it_learnt(tmp_path):
    weights = random_weights(LLAMA, BFLOAT16)
    write_checkpoint(tmp_path / "base", LLAMA, weights, shards=2)
    claret.train("base", CHATS, epochs=60, lr=0.02, validation_share=0, adapter="adapter", progress=False)
    saved = load_file("tuned/model.safetensors")
    assert {name: x.dtype for name, x in saved.items()} == dict.fromkeys(weights, BFLOAT16)
    assert [name for name in weights if np.array_equal(saved[name], weights[name])] == [
        x for x in weights if "_proj" not in x
    ]
    for model in LanguageModel("tuned"), LanguageModel("base", "adapter"):
        assert model.generate([x["prompt"] for x in CHATS]) == ["desk one", "desk two"]


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype(np.float16)])
def test_rounding_keeps_a_change_that_is_smaller_than_a_step(dtype):
    before = np.random.default_rng(0).uniform(1, 2, (200, 200)).astype(dtype).astype(np.float32)
    change = np.float32(float(ml_dtypes.finfo(dtype).eps) / 10)
    np.testing.assert_allclose((round_to(before + change, dtype, "w") - before).mean(), change, rtol=0.05)
    np.testing.assert_array_equal(round_to(before, dtype, "w").astype(np.float32), before)


def test_an_adapter_on_a_tied_head_unties_it(tmp_path):
    write_checkpoint(tmp_path / "base")
    trainer = claret.TrainSession("base", optimizer=claret.optim.Adam(0.1), lora=claret.LoRA("*embed_tokens*"))
    for _ in range(2):
        trainer.step(INPUTS, np.array([[9, 7, 1]]))
    trainer.export("tuned", format="transformers")
    assert not config_of(tmp_path / "tuned")["tie_word_embeddings"]
    np.testing.assert_allclose(claret.Session("tuned").run(INPUTS)["logits"], trainer.run(INPUTS)["logits"], atol=1e-5)


def test_saving_replaces_an_earlier_checkpoint_whole_and_nothing_else(tmp_path):
    session = claret.Session(write_checkpoint(tmp_path / "base"))
    earlier = write_checkpoint(tmp_path / "earlier", shards=2)
    (earlier / "notes.md").write_text("mine")
    session.export(earlier, "transformers", weights="float16")
    assert {x.name for x in earlier.iterdir()} == {"notes.md", *(x.name for x in (tmp_path / "base").iterdir())}
    assert {x.dtype.name for x in load_file(earlier / "model.safetensors").values()} == {config_of(earlier)["dtype"]}
    language.write_folder(tmp_path / "other", language.encoder())
    for target, message in ("base", "own folder"), ("other", "another model"), ("base/config.json", "is a file"):
        with pytest.raises(InputError, match=message):
            session.export(target, "transformers")
    with pytest.raises(InputError, match="read from safetensors"):
        claret.Session("other").export("new", "transformers")


def test_a_decoder_converts_to_a_folder_with_caches(command, tmp_path):
    write_checkpoint(tmp_path / "base")
    assert not command("convert base served --format onnx")[0]
    expected = LanguageModel("base").generate("my parcel", max_new_tokens=4)
    assert LanguageModel("served").generate("my parcel", max_new_tokens=4) == expected
    built = json.loads((tmp_path / "served/genai_config.json").read_text())["model"]
    assert (built["decoder"]["head_size"], built["decoder"]["num_hidden_layers"], built["eos_token_id"]) == (16, 1, [1])


def test_a_vocabulary_serves_in_place_of_a_tokenizer(tmp_path):
    folder = write_checkpoint(tmp_path / "base", TEXT | {"model_type": "bert"})
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        TextEncoder(folder)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "film", "##s"]))
    assert TextEncoder(folder).tokenizer.encode("Films? [MASK]").ids == [2, 5, 6, 1, 4, 3]


@pytest.mark.parametrize("labels", [("yes", "no"), (1000.5, 1200.5)])
def test_an_encoder_gets_its_familys_own_head(tmp_path, labels):
    write_checkpoint(tmp_path / "base", TEXT | {"model_type": "bert", "architectures": ["BertForMaskedLM"]})
    texts = ["good film", "bad film"]
    encoder = TextEncoder("base")
    encoder.fit(
        [{"text": x, "label": y} for x, y in zip(texts, labels, strict=True)], label="label", epochs=40, lr=0.003
    )
    encoder.save("tuned")
    assert config_of(tmp_path / "tuned")["architectures"] == ["BertForSequenceClassification"]
    saved = TextEncoder("tuned")
    if isinstance(labels[0], str):
        assert saved.classify(texts) == list(labels)
    else:
        np.testing.assert_allclose(saved.score(texts), encoder.score(texts), rtol=1e-5)


@pytest.mark.parametrize("architecture", ["ViTModel", "ViTForImageClassification"])
def test_an_image_model_is_saved_with_its_labels_and_preparation(command, tmp_path, architecture):
    write_checkpoint(
        tmp_path / "base",
        SIZES | {"model_type": "vit", "architectures": [architecture], "image_size": 8, "patch_size": 4},
    )
    for colour in "red", "green", "blue":
        (tmp_path / "photos" / colour).mkdir(parents=True)
        Image.new("RGB", (9, 12), colour).save(tmp_path / "photos" / colour / "a.png")
    options = "--replace-head --epochs 30 --lr 0.003 --validation-share 0 --mean 0.1 --std 0.4"
    assert not command(f"train base --data photos {options}")[0]
    assert list(config_of(tmp_path / "tuned")["id2label"].values()) == ["blue", "green", "red"]
    processor = json.loads((tmp_path / "tuned/preprocessor_config.json").read_text())
    assert (processor["image_mean"], processor["size"]) == ([0.1] * 3, {"height": 8, "width": 8})
    assert not command("convert tuned tuned.onnx")[0]
    for model in "tuned", "tuned.onnx":
        lines = command(f"run {model} --input photos")[1]
        assert all(f"{colour}/a.png: {colour}" in lines.replace("\\", "/") for colour in ("red", "green", "blue"))


def test_a_job_that_cannot_fit_is_refused_before_its_first_step(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "base")
    monkeypatch.setattr(claret.limits, "machine_memory", lambda: 100_000)
    with pytest.raises(claret.DeviceError, match=r"at least 0\.179 MB.* has 0\.1 MB.*--lora all-linear needs"):
        claret.train("base", CHATS, trainable="*", progress=False)
    assert not (tmp_path / "tuned").exists()
    claret.train("base", CHATS, lora="all-linear", epochs=1, progress=False)


def test_a_resumed_job_saves_the_whole_folder(tmp_path):
    write_checkpoint(tmp_path / "base")
    options = {"lora": "all-linear", "schedule": "constant", "progress": False}
    claret.train("base", CHATS, epochs=2, output="whole", **options)
    claret.train("base", CHATS, epochs=1, output="half", checkpoint="run.claret", **options)
    claret.train("base", CHATS, epochs=2, output="resumed", resume="run.claret", **options)
    for file in (tmp_path / "whole").iterdir():
        assert (tmp_path / "resumed" / file.name).read_bytes() == file.read_bytes()


def test_weights_that_were_quantized_as_they_were_read_are_saved_as_they_were_trained(tmp_path):
    write_checkpoint(tmp_path / "base", LLAMA, random_weights(LLAMA, np.float16))
    trainer = claret.TrainSession(
        "base", optimizer=claret.optim.Adam(0.1), lora=claret.LoRA("*q_proj*"), weights="int4"
    )
    trainer.step(INPUTS, np.array([[9, 7, 1]]))
    trainer.export("tuned", format="transformers")
    assert {x.dtype.name for x in load_file("tuned/model.safetensors").values()} == {"float16"}
    np.testing.assert_allclose(claret.Session("tuned").run(INPUTS)["logits"], trainer.run(INPUTS)["logits"], atol=0.01)


@pytest.mark.parametrize(("spread", "chosen"), [(0.02, {}), (0.1, {"lr": 0.005}), (1, {"lr": 0.01})])
def test_the_default_rate_grows_with_the_filters_before_batch_norm(tmp_path, spread, chosen):
    settings = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [32], "depths": [1]}
    weights = {name: x * np.float32(8 * spread) for name, x in random_weights(settings).items()}
    network = Network(claret.load(write_checkpoint(tmp_path / "base", settings, weights)))
    assert network.choose_options(claret.TrainOptions(optimizer="adam"), False) == chosen
    assert not network.choose_options(claret.TrainOptions(optimizer="adam", lr=0.1), False)
