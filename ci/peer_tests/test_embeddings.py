"""Embeddings and scores of seeded, generated models, against sentence-transformers and transformers."""

import inspect
import json
import string
import warnings

import numpy as np
import pytest
import sentence_transformers as st
import tokenizers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules.pooling import _LEGACY_POOLING_MODE_KWARGS as POOLING_FLAGS

from claret.session.tasks.encoders import sentence_modules
from claret.session.tasks.encoders import settings as encoder_settings
from claret.text import TextEncoder

WIDTH = 16
TEXTS = ["A good Film", "the film was dull in paris, and long as well", "x", "Two  words "]
PAIRS = [("Which film?", text) for text in TEXTS]
ACTIVATIONS = "Identity", "Tanh", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Softplus", "Mish"
FAMILIES = {"bert": ["token_type_ids"], "roberta": ["position_ids"]}  # with the inputs that their exports add

pytestmark = pytest.mark.filterwarnings("ignore:.*rows are longer")


def write_network(folder, random, kind, **settings):
    family = random.choice(list(FAMILIES))
    names = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *string.printable]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: at for at, x in enumerate(names)}, []))
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_input_names=["input_ids", "attention_mask", *{"token_type_ids"} & set(FAMILIES[family])],
        model_max_length=40,
        truncation_side=str(random.choice(["left", "right"])),
        **{f"{name.strip('[]').lower()}_token": name for name in names[:4]},
    ).save_pretrained(folder)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"vocab_size": len(names), "max_position_embeddings": 64, "pad_token_id": 1, "initializer_range": 0.3}
    torch.manual_seed(random.integers(1000))
    network = kind.from_config(transformers.AutoConfig.for_model(family, **sizes, **settings))
    network.save_pretrained(folder)
    network.set_attn_implementation("eager")
    return network


def export(network, folder, output):
    names = ["input_ids", "attention_mask", *FAMILIES[network.config.model_type]]
    forward = network.forward
    network.forward = lambda *given: forward(**dict(zip(names, given, strict=True)))[output]
    example = tuple(torch.tensor([[1, 1, 1], [1, 1, 0]]) for _ in names)
    (folder / "onnx").mkdir()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(), example, str(folder / "onnx/model.onnx"), input_names=names, output_names=[output],
            dynamic_axes={name: {0: "batch", 1: "length"} for name in names}, dynamo=False,
        )  # fmt: skip


def update_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def write_embedder(folder, seed):
    random = np.random.default_rng(seed)
    network = write_network(source := folder.with_name("source"), random, transformers.AutoModel)
    others = random.permutation(modules.Pooling.POOLING_MODES)[: random.integers(3)].tolist()
    modes = list(dict.fromkeys([modules.Pooling.POOLING_MODES[seed % 6], *others]))
    steps = [modules.Transformer(str(source)), modules.Pooling(WIDTH, modes, include_prompt=bool(random.integers(2)))]
    if seed % 4 == 3:
        steps.insert(1, modules.Dense(WIDTH, WIDTH, module_input_name="token_embeddings"))
    width, out = WIDTH * len(modes), int(random.choice([12, WIDTH * len(modes)]))
    activation = getattr(torch.nn, ACTIVATIONS[seed % len(ACTIVATIONS)])()
    optional = [modules.Normalize(), modules.LayerNorm(width), modules.Dropout()]
    torch.nn.init.normal_(optional[1].norm.bias)
    steps += [optional[at] for at in random.permutation(3)[: random.integers(4)]]
    steps += [modules.Dense(width, out, bool(random.integers(2)), activation, use_residual=bool(random.integers(2)))]
    st.SentenceTransformer(
        modules=steps,
        prompts={"query": "Query: ", "other": "P "},
        default_prompt_name=random.choice([None, "query"]),
        truncate_dim=random.choice([None, 7]),
    ).save(str(folder), create_model_card=False)
    if seed % 2:  # as earlier releases wrote them
        flags = {flag: mode in modes for flag, mode in POOLING_FLAGS.items()}
        old = {"word_embedding_dimension": WIDTH, "include_prompt": bool(random.integers(2)), **flags}
        next(folder.glob("*_Pooling/config.json")).write_text(json.dumps(old))
        (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 24, "do_lower_case": True}))
    export(network, folder, "last_hidden_state")


@pytest.mark.parametrize("seed", range(12))
def test_embeddings(tmp_path, seed):
    write_embedder(folder := tmp_path / "model", seed)
    theirs, ours = st.SentenceTransformer(str(folder)), TextEncoder(folder, device="cpu")
    for choice in {}, {"prompt_name": "other"}, {"prompt_name": "document"}, {"prompt": "Mine: "}:
        want = theirs.encode(TEXTS, normalize_embeddings=True, **choice)
        np.testing.assert_allclose(ours.embed(TEXTS, **choice), want, atol=2e-5)


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_trained_modules_load_in_sentence_transformers(tmp_path, seed):
    write_embedder(folder := tmp_path / "model", seed)
    ours = TextEncoder(folder, device="cpu")
    before = ours.embed(TEXTS)
    ours.fit([{"a": text, "b": text[::-1]} for text in TEXTS], lr=0.05, trainable="head.*")
    ours.save(tuned := tmp_path / "tuned")
    (tuned / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes())  # which was frozen
    want = st.SentenceTransformer(str(tuned)).encode(TEXTS, normalize_embeddings=True)
    assert abs(want - before).max() > 0.01
    np.testing.assert_allclose(ours.embed(TEXTS), want, atol=2e-5)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        None,
    ],
)
def test_a_rerankers_scores(tmp_path, config):
    random = np.random.default_rng(len(str(config)))
    network = write_network(tmp_path, random, transformers.AutoModelForSequenceClassification, num_labels=1)
    if config is None:
        settings = {"activation_fn": torch.nn.Identity(), "prompts": {"q": "Q: "}, "default_prompt_name": "q"}
        st.CrossEncoder(str(tmp_path), **settings).save(str(tmp_path := tmp_path / "saved"), create_model_card=False)
    update_json(tmp_path / "config.json", **config or {})
    export(network, tmp_path, "logits")
    want = st.CrossEncoder(str(tmp_path)).predict(PAIRS)
    np.testing.assert_allclose(TextEncoder(tmp_path, device="cpu").score(PAIRS), want, atol=2e-5)


def test_a_reranker_made_of_modules(tmp_path):
    network = write_network(tmp_path / "source", np.random.default_rng(0), transformers.AutoModel)
    steps = [modules.Transformer(str(tmp_path / "source")), modules.Pooling(WIDTH, "cls"), modules.LayerNorm(WIDTH)]
    steps += [modules.Dense(WIDTH, 1, activation_function=None, module_output_name="scores")]
    st.CrossEncoder(modules=steps).save(str(folder := tmp_path / "model"), create_model_card=False)
    export(network, folder, "last_hidden_state")
    want = st.CrossEncoder(str(folder)).predict(PAIRS)
    np.testing.assert_allclose(TextEncoder(folder, device="cpu").score(PAIRS), want, atol=2e-5)


@pytest.mark.parametrize(
    ("problem_type", "count"), [(None, 3), ("multi_label_classification", 3), ("regression", 2), ("regression", 1)]
)
def test_a_classifiers_scores(tmp_path, problem_type, count):
    kind = transformers.AutoModelForSequenceClassification
    network = write_network(tmp_path, np.random.default_rng(count), kind, num_labels=count, problem_type=problem_type)
    export(network, tmp_path, "logits")
    answers = transformers.pipeline("text-classification", str(tmp_path))(TEXTS, top_k=None, truncation=True)
    want = [[x["score"] for x in sorted(answer, key=lambda x: x["label"])] for answer in answers]
    got = TextEncoder(tmp_path, device="cpu").score(TEXTS)
    np.testing.assert_allclose(got.reshape(len(TEXTS), count), want, atol=2e-5)


def test_every_key_is_classified(tmp_path):
    write_embedder(folder := tmp_path / "model", 0)
    embedder = st.SentenceTransformer(str(folder), truncate_dim=4)
    reranker = st.CrossEncoder(str(tmp_path / "source"))
    transformer = set(inspect.signature(modules.Transformer.__init__).parameters) - {"self", "model_name_or_path"}
    files = {
        "config_sentence_transformers.json": (
            encoder_settings.MODEL_KEYS,
            [*embedder._get_model_config(), *reranker._get_model_config()],
        ),
        "sentence_bert_config.json": (
            encoder_settings.TRANSFORMER_KEYS,
            [*transformer, *modules.Transformer.config_keys],
        ),
        "modules.json": (sentence_modules.ENTRY_KEYS, json.loads((folder / "modules.json").read_text())[0]),
        "older Pooling": (sentence_modules.Pooling.KEYS, [*POOLING_FLAGS, *modules.Pooling.config_key_renames]),
        **{name: (x.KEYS, getattr(modules, name).config_keys) for name, x in sentence_modules.MODULES.items()},
    }
    assert [f"{file}: {key}" for file, (ours, theirs) in files.items() for key in theirs if key not in ours] == []
    assert set(modules.Pooling.POOLING_MODES) == set(POOLING_FLAGS.values())
