"""The folders and adapters that jobs on checkpoints write, as transformers and PEFT read them."""

import json

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers as tf
from PIL import Image

import claret
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer
from claret.text import LanguageModel, TextEncoder

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 400, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
TEXTS = ["A good film, isn't it?", "Naïve  films are BAD: 12345 <mask> [MASK]"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.fixture(autouse=True)
def _on_numpy(monkeypatch, tmp_path):
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


def save(kind, family, **settings):
    """A random network as "base". One for text gets a vocabulary, and no tokenizer.json."""
    torch.manual_seed(0)
    kind.from_config(tf.AutoConfig.for_model(family, **settings)).save_pretrained("base")
    if "vocab_size" in settings:
        has_pieces = family in ("bert", "distilbert", "mpnet")
        words = tokenizers.BertWordPieceTokenizer() if has_pieces else tokenizers.ByteLevelBPETokenizer()
        words.train_from_iterator(TEXTS * 2, vocab_size=400, special_tokens=SPECIAL, show_progress=False)
        words.save_model("base")


def load_whole(kind, folder):
    net, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return net.eval()


@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet", "roberta", "gpt2", "qwen2"])
def test_a_vocabulary_gives_transformers_tokens(family):
    save(tf.AutoModel, family, **TEXT, num_key_value_heads=2)
    ours, theirs = Tokenizer(Folder("base")), tf.AutoTokenizer.from_pretrained("base")
    for texts in TEXTS[:1], TEXTS[1:], TEXTS:
        assert ours.encode(*texts).ids == theirs(*texts).input_ids


@pytest.mark.parametrize("labels", [["yes", "no"], [1000.5, 1200.5]])
@pytest.mark.parametrize(("kind", "family"), [(tf.AutoModelForMaskedLM, "bert"), (tf.AutoModel, "roberta")])
def test_a_new_classifier_and_its_adapter_give_the_same_scores(kind, family, labels):
    save(kind, family, **TEXT)
    encoder = TextEncoder("base")
    encoder.fit(
        [{"text": x, "label": y} for x, y in zip(TEXTS, labels, strict=True)],
        label="label",
        epochs=3,
        lr=0.01,
        lora="*query*",
    )
    encoder.save("tuned")
    encoder.save_adapter("adapter")
    inputs = tf.AutoTokenizer.from_pretrained("tuned")(TEXTS, padding=True, return_tensors="pt")
    tuned = load_whole(tf.AutoModelForSequenceClassification, "tuned")
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter", num_labels=tuned.num_labels).eval()
    expected = encoder.score(TEXTS)
    np.testing.assert_allclose(TextEncoder("base", "adapter").score(TEXTS), expected, rtol=1e-4, atol=1e-5)
    for net in tuned, adapted:
        logits = net(**inputs).logits.detach()
        np.testing.assert_allclose(
            logits[:, 0] if tuned.num_labels == 1 else logits.softmax(1), expected, rtol=1e-4, atol=1e-5
        )


def test_a_tuned_embedder_gives_the_same_vectors_in_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    save(tf.AutoModel, "bert", **TEXT)
    SentenceTransformer("base").save("embedder")
    encoder = TextEncoder("embedder")
    encoder.fit([{"anchor": x, "positive": x.lower()[3:]} for x in TEXTS], epochs=2, lr=0.01)
    encoder.save("tuned")
    load_whole(tf.AutoModel, "tuned")
    theirs = SentenceTransformer("tuned").encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(encoder.embed(TEXTS), theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        (tf.AutoModelForCausalLM, "gpt2", TEXT),
        (
            tf.AutoModelForSeq2SeqLM,
            "t5",
            {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "vocab_size": 400, "decoder_start_token_id": 0},
        ),
    ],
)
def test_a_tuned_generator_its_adapter_and_its_onnx_folder_give_the_same_text(kind, family, settings):
    from claret.session.tasks.pipelines import onnx_folder

    save(kind, family, **settings)
    tf.GPT2Tokenizer.from_pretrained("base").save_pretrained("base")
    model = LanguageModel("base")
    model.fit([{"prompt": "A good film", "completion": " isn't it?"}], epochs=15, lr=0.02)
    model.save("tuned")
    model.save_adapter("adapter")
    onnx_folder.write("tuned", "served")
    expected = model.generate("A good film", max_new_tokens=3)
    assert LanguageModel("served").generate("A good film", max_new_tokens=3) == expected
    tokenizer = tf.AutoTokenizer.from_pretrained("tuned")
    inputs = tokenizer("A good film", return_tensors="pt")
    for net in (
        load_whole(kind, "tuned"),
        peft.PeftModel.from_pretrained(kind.from_pretrained("base"), "adapter").eval(),
    ):
        made = net.generate(**inputs, max_new_tokens=3, do_sample=False)[0]
        assert (
            tokenizer.decode(
                made[1 if family == "t5" else inputs.input_ids.shape[1] :], skip_special_tokens=True
            ).strip()
            == expected.strip()
        )


@pytest.mark.parametrize("labels", ["classes", "numbers"])
@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        (
            tf.AutoModelForImageClassification,
            "resnet",
            {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        ),
        (tf.AutoModel, "dinov2", SIZES | {"image_size": 32, "patch_size": 8}),
    ],
)
def test_an_image_model_keeps_its_labels_and_its_preparation(tmp_path, kind, family, settings, labels):
    from claret.session.data.loading import Reading, read_dataset

    save(kind, family, **settings)
    tf.ConvNextImageProcessorPil(size={"shortest_edge": 224}).save_pretrained("base")
    random = np.random.default_rng(0)
    files = [tmp_path / "photos" / name / f"{at}.png" for name in "abc" for at in range(2)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(40, 57, 3), dtype=np.uint8)).save(file)
    options = {"replace_head": True, "epochs": 1, "validation_share": 0, "progress": False}
    if labels == "numbers":
        pixels = random.normal(size=(6, 3, 24, 24)).astype(np.float32)
        np.savez("data.npz", pixel_values=pixels, labels=random.normal(500, 99, 6))
        claret.train("base", "data.npz", **options)
        claret.train("base", "data.npz", output="tuned.onnx", **options)
        given, reference = torch.from_numpy(pixels), "tuned.onnx"
    else:
        claret.train("base", "photos", image_size=24, **options)
        assert json.loads((tmp_path / "tuned/config.json").read_text())["label2id"] == {"a": 0, "b": 1, "c": 2}
        processor = tf.AutoImageProcessor.from_pretrained("tuned")
        given, reference = processor([Image.open(x) for x in files], return_tensors="pt").pixel_values, "tuned"
        trained_on = read_dataset(tmp_path / "photos", claret.load("base"), Reading(image_size=24), labelled=True)
        pixels = trained_on.take(np.arange(6))[0]["pixel_values"]
        np.testing.assert_allclose(given, pixels, atol=0.02)
    theirs = load_whole(tf.AutoModelForImageClassification, "tuned")(given).logits.detach()
    ours = claret.Session(reference).run({"pixel_values": given.numpy()})["logits"]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
