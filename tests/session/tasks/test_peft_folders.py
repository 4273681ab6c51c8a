"""PEFT's folder in both directions. The oracle is onnxruntime, on a model whose weights numpy has changed."""

import json

import numpy as np
import onnx
import pytest
from safetensors import numpy as safetensors

import claret
from claret import callbacks
from claret.text import LanguageModel, TextEncoder
from tests.support import language
from tests.support.language import VOCABULARY, WIDTH, write_folder
from tests.support.models import error, model, normal, serve

LAYER = "model.layers.0"
ROWS = [{"prompt": "my parcel", "completion": "desk one"}] * 2
SIZES = {"self_attn.o_proj": ("wo", 64, WIDTH), "mlp.up_proj": ("wu", WIDTH, 64), "mlp.down_proj": ("wd", 64, WIDTH)}


def decoder(tied=False):
    proto = language.fused_decoder()
    nodes = {node.output[0]: node for node in proto.graph.node}
    nodes["e"].name, nodes["logits"].name = "/model/embed_tokens/Gather", "/lm_head/MatMul"
    if tied:
        nodes["e"].input[0] = "turned"
        proto.graph.node.insert(0, onnx.helper.make_node("Transpose", ["head"], ["turned"]))
    return claret.load(proto).cut([x.name for x in proto.graph.output])


def open_model(folder, adapter=None):
    return LanguageModel(folder, adapter, device="cpu")


def folder_of(base, path, **config):
    write_folder(path, base.to_proto())
    (path / "config.json").write_text(json.dumps({"eos_token_id": 1, "max_position_embeddings": 64, **config}))
    return path


@pytest.fixture
def folder(tmp_path):
    return folder_of(decoder(), tmp_path / "base")


def logits(tuned):
    proto = getattr(tuned, "model", tuned).to_proto()
    return serve(proto, language.decoder_inputs(proto, np.arange(12)[None]))[0]


def matrices(module, inputs, outputs, rank=2, form="lora_{}.weight"):
    """PEFT's tensors, and their product with a row for each input."""
    down, up = normal(rank, inputs, seed=len(module)) / 4, normal(outputs, rank, seed=len(module) + 1) / 4
    return {f"{module}.{form.format('A')}": down, f"{module}.{form.format('B')}": up}, (up @ down).T


def write_peft(path, tensors, **config):
    path.mkdir()
    named = {f"base_model.model.{name}": np.ascontiguousarray(x) for name, x in tensors.items()}
    safetensors.save_file(named, path / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "modules_to_save": None}
    (path / "adapter_config.json").write_text(json.dumps(usual | config))
    return path


def read_peft(path):
    tensors = safetensors.load_file(path / "adapter_model.safetensors")
    config = json.loads((path / "adapter_config.json").read_text())
    return {name.removeprefix("base_model.model."): x for name, x in tensors.items()}, config


def three_layers():
    made = {weight: matrices(f"{LAYER}.{module}", *shape) for module, (weight, *shape) in SIZES.items()}
    return {name: x for own, _ in made.values() for name, x in own.items()}, {x: made[x][1] for x in made}


def plus(base, changes):
    return base.with_weights({name: np.float32(base.values(name) + change) for name, change in changes.items()})


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({"alpha_pattern": {r"layers\.\d+\.mlp\..*": 6, "up_proj": 10}}, (1, 3, 3)),
        ({"alpha_pattern": {"^up_proj": 6, "p_proj": 6, "^model.*o_proj": 4}}, (2, 1, 1)),
        ({"use_rslora": True, "r": 8, "rank_pattern": {".*_proj": 2}}, (2**0.5,) * 3),
        ({"target_modules": r".*\.(o|up|down)_proj", "init_lora_weights": "gaussian"}, (1, 1, 1)),
    ],
)
def test_patterns_are_regular_expressions(folder, tmp_path, config, scales):
    tensors, changes = three_layers()
    want = plus(decoder(), {name: x * scale for (name, x), scale in zip(changes.items(), scales, strict=True)})
    assert error(logits(open_model(folder, write_peft(tmp_path / "a", tensors, **config))), logits(want)) < 1e-5


def test_tensors_that_the_targets_leave_out_are_reported(folder, tmp_path):
    tensors, changes = three_layers()
    adapter = write_peft(tmp_path / "a", tensors, target_modules=["o_proj", "up_proj"], exclude_modules=".*mlp.*")
    with pytest.warns(UserWarning, match="2 layer"):
        tuned = open_model(folder, adapter)
    assert error(logits(tuned), logits(plus(decoder(), {"wo": changes["wo"]}))) < 1e-5


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_changed_the_base_is_taken_out_of_it(folder, tmp_path, start):
    (tensors, changes), base = three_layers(), decoder()
    for name, change in changes.items():
        weight = base.values(name).T
        left, values, right = np.linalg.svd(weight)
        q, r = np.linalg.qr(weight)
        first = left[:, :2] * values[:2] @ right[:2] if start == "pissa" else 3 * q[:, :2] @ r[:2]
        changes[name] = 3 * change - first.T
    adapter, want = write_peft(tmp_path / "a", tensors, lora_alpha=6, init_lora_weights=start), plus(base, changes)
    assert error(logits(open_model(folder, adapter)), logits(want)) < 1e-5
    session = claret.TrainSession(base, lora=claret.LoRA("all-linear", 4), device="cpu")
    session.update_weights(adapter)
    assert error(logits(session), logits(want)) < 1e-5


@pytest.mark.parametrize(
    ("config", "more", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"trainable_token_indices": [0]}, {}, "trainable_token_indices"),
        ({"init_lora_weights": "loftq"}, {}, "init_lora_weights"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"r": 4}, {}, "rank_pattern"),
        ({"alpha_pattern": {"(": 1}}, {}, "not valid"),
        ({}, {"score.weight": normal(2, WIDTH)}, "modules_to_save"),
        ({}, {"lm_head.weight": normal(VOCABULARY + 1, WIDTH)}, "modules_to_save.*shape"),
        ({}, matrices("model.layers.1.mlp.up_proj", WIDTH, 64)[0], "layers.1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_changes_nothing(folder, tmp_path, config, more, message):
    tuned = open_model(folder)
    with pytest.raises(claret.InputError, match=message):
        tuned.load_adapter(write_peft(tmp_path / "a", three_layers()[0] | more, **config))
    assert error(logits(tuned), logits(decoder())) == 0


@pytest.mark.parametrize("tied", [False, True])
def test_adapters_on_the_embedding_and_the_head(tmp_path, tied):
    base = decoder(tied)
    table = base.values("head").T if tied else base.values("table")
    first, of_table = matrices("model.embed_tokens", VOCABULARY, WIDTH, form="lora_embedding_{}")
    last, of_head = matrices("lm_head", WIDTH, VOCABULARY)
    adapter = write_peft(tmp_path / "a", first | last | {"model.embed_tokens.base_layer.weight": table})
    want = logits(plus(decoder().with_weights({"table": table}), {"table": of_table, "head": of_head}))
    tuned = open_model(folder_of(base, tmp_path / "base"), adapter)
    tuned.save(tmp_path / "saved")
    tuned.save_adapter(tmp_path / "again")
    assert error(logits(tuned), want) < 1e-5
    assert error(logits(claret.load(tmp_path / "saved")), want) < 1e-5
    assert read_peft(tmp_path / "again")[0].keys() == (first | last).keys()


@pytest.mark.parametrize("tied", [False, True])
def test_a_whole_head_comes_and_goes_with_its_adapter(tmp_path, tied):
    base, (tensors, changes), head = decoder(tied), three_layers(), normal(VOCABULARY, WIDTH, seed=5)
    with_head = write_peft(tmp_path / "a", tensors | {"lm_head.weight": head}, modules_to_save=["lm_head"])
    table = base.values("head").T if tied else base.values("table")
    wanted = {
        with_head: plus(decoder().with_weights({"table": table, "head": head.T}), changes),
        write_peft(tmp_path / "b", tensors): plus(base, changes),
        None: base,
    }
    tuned = open_model(folder_of(base, tmp_path / "base"))
    for at, adapter in enumerate([*wanted, with_head, None]):
        tuned.load_adapter(adapter)
        wanted[adapter].save(served := tmp_path / f"{at}.onnx")
        assert tuned.generate("my parcel", max_new_tokens=6) == language.served_answer(served, "my parcel", 6)
        assert error(logits(tuned), logits(wanted[adapter])) < 1e-5


def test_a_trained_head_is_saved_as_pytorch_has_it_however_long_ago_it_trained(folder, tmp_path):
    tuned = open_model(folder)
    tuned.fit(ROWS, epochs=2, lr=0.05, lora=claret.LoRA("o_proj"), trainable="head")
    tuned.fit(ROWS, epochs=1)
    tuned.save_adapter(tmp_path / "first")
    open_model(folder, tmp_path / "first").save_adapter(tmp_path / "second")
    tensors, config = read_peft(tmp_path / "second")
    assert config["modules_to_save"] == ["lm_head"]
    assert np.array_equal(tensors["lm_head.weight"], tuned.model.values("head").T)
    assert error(logits(open_model(folder, tmp_path / "second")), logits(tuned)) < 1e-5


def test_an_earlier_adapters_whole_weights_are_in_the_graphs_layout(folder, tmp_path):
    (tensors, changes), head = three_layers(), normal(WIDTH, VOCABULARY, seed=5)
    adapter = write_peft(tmp_path / "a", tensors | {"head": head})
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2.0}))
    want = plus(decoder().with_weights({"head": head}), changes)
    assert error(logits(open_model(folder, adapter)), logits(want)) < 1e-5


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("llama", ["self_attn.q_proj", "self_attn.o_proj"]),
        ("phi", ["self_attn.q_proj", "self_attn.dense"]),
        ("phi3", ["self_attn.qkv_proj", "self_attn.o_proj"]),
    ],
)
def test_a_written_adapter_has_its_familys_names_and_names_its_base(tmp_path, family, modules):
    folder = folder_of(decoder(), tmp_path / "base", model_type=family, _name_or_path="owner/base")
    tuned = open_model(folder)
    tuned.fit(ROWS, epochs=2, lr=0.05, lora=claret.LoRA(["q_proj", "o_proj"]))
    tuned.save_adapter(tmp_path / "a")
    config = read_peft(tmp_path / "a")[1]
    assert config["target_modules"] == [f"{LAYER}.{module}" for module in modules]
    assert (config["task_type"], config["base_model_name_or_path"]) == ("CAUSAL_LM", "owner/base")
    assert error(logits(open_model(folder, tmp_path / "a")), logits(tuned)) < 1e-5

    claret.TrainSession(folder, device="cpu", lora=claret.LoRA(["q_proj", "o_proj"])).save_adapter(
        tmp_path / "b", "peft"
    )
    assert read_peft(tmp_path / "b")[1]["target_modules"] == config["target_modules"]


@pytest.mark.parametrize("weights", [None, "int4"])
def test_the_adapter_of_a_second_round_gives_the_tuned_model(tmp_path, weights):
    base = claret.load(claret.Session(decoder(), "cpu").export(weights=weights)) if weights else decoder()
    folder = folder_of(base, tmp_path / "base", _name_or_path="owner/base")
    first = open_model(folder)
    first.fit(ROWS, epochs=2, lr=0.02)
    first.save(tmp_path / "first")
    for at, (tuned, start) in enumerate([(first, folder), (open_model(tmp_path / "first"), tmp_path / "first")]):
        tuned.fit(ROWS, epochs=2, lr=0.02, lora=claret.LoRA("all-linear", 2, 6))
        tuned.save_adapter(adapter := tmp_path / f"adapter{at}")
        assert error(logits(open_model(start, adapter)), logits(tuned)) < 1e-4
        named = read_peft(adapter)[1]["base_model_name_or_path"]
        assert error(logits(open_model(folder if named == "owner/base" else named, adapter)), logits(tuned)) < 1e-4
    first.save(tmp_path / "second")
    assert any(".lora_" in name for name in claret.load(tmp_path / "second").weights) == bool(weights)
    assert error(logits(claret.load(tmp_path / "second")), logits(first)) < 1e-4


def test_no_adapter_keeps_what_was_learnt_without_one(folder):
    tuned = open_model(folder)
    tuned.fit(ROWS, epochs=1, lr=0.02, trainable="*")
    want = logits(tuned)
    tuned.fit(ROWS, epochs=1, lr=0.02)
    tuned.load_adapter(None)
    assert error(logits(tuned), want) == 0 < error(want, logits(decoder()))


def test_quantized_layers_that_are_to_train_get_adapters(tmp_path):
    base = claret.load(claret.Session(decoder(), "cpu").export(weights="int4"))
    tuned = open_model(folder_of(base, tmp_path / "base"))
    with pytest.warns(UserWarning, match="quantized"):
        tuned.fit(ROWS, epochs=1, trainable="*")
    trained = [name for name in tuned.model.weights if name.endswith("lora_B") and tuned.model.values(name).any()]
    assert len(trained) == 6


@pytest.mark.parametrize("problem", [KeyboardInterrupt, OSError])
def test_an_interrupted_fit_keeps_what_it_has_learnt(folder, problem):
    class Interrupt(callbacks.Callback):
        def on_step_end(self, progress):
            if progress.epoch == 2:
                raise problem

    whole, cut = open_model(folder), open_model(folder)
    whole.fit(ROWS, epochs=2, lr=0.02, callbacks=[])
    with pytest.raises(problem):
        cut.fit(ROWS, epochs=9, lr=0.02, callbacks=[Interrupt()])
    assert error(logits(cut), logits(whole)) == 0 < error(logits(cut), logits(decoder()))


@pytest.mark.parametrize("labels", [["glad", "sad", "calm"], [120.5, 3000.25, 47.1]])
def test_an_encoders_new_head_comes_and_goes_with_its_adapter(tmp_path, labels):
    proto, texts = language.encoder(), ["a good film", "a bad film", "my parcel"]
    proto.graph.node[1].name = "/encoder/query/MatMul"
    folder = write_folder(tmp_path / "base", proto, None)
    tuned, other = TextEncoder(folder, device="cpu"), TextEncoder(folder, device="cpu")
    embeddings = other.embed(texts)
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    tuned.fit(rows, label="label", epochs=3, lr=0.02, lora=claret.LoRA("all-linear"))
    tuned.save_adapter(tmp_path / "a")
    other.load_adapter(tmp_path / "a")
    assert other.classes == tuned.classes
    np.testing.assert_allclose(other.score(texts), tuned.score(texts), rtol=1e-4)
    other.load_adapter(None)
    assert error(other.embed(texts), embeddings) == 0


def nested(*names):
    text = "(float[N, 4] x) => (float[N, 4] y) { h = MatMul(x, w0)  a = Tanh(h)  y = MatMul(a, w1) }"
    proto = model(text, w0=(4, 4), w1=(4, 4))
    for node, name in zip(proto.graph.node[::2], names, strict=True):
        node.name = f"/{name}/MatMul"
    return claret.load(proto)


@pytest.mark.parametrize(
    ("names", "module", "weight"),
    [
        (("first/fc", "fc"), "fc", "w1"),
        (("first/fc", "fc"), "first.fc", "w0"),
        (("net/first/fc", "net/fc"), "fc", "w1"),
        (("first/fc", "fc"), "net.fc", "w1"),
        (("first/fc", "second/proj"), "fc", None),
        (("first/proj", "fc"), "first.fc", None),
    ],
)
def test_an_adapter_reaches_only_its_own_layer(tmp_path, names, module, weight):
    base, (tensors, change), x = nested(*names), matrices(module, 4, 4), normal(3, 4)
    session = claret.TrainSession(base, lora=claret.LoRA("*", 2), device="cpu")
    adapter = write_peft(tmp_path / "a", tensors)
    if not weight:
        with pytest.raises(claret.InputError, match=repr(module)):
            session.update_weights(adapter)
        return
    session.update_weights(adapter)
    assert error(session.run(x)["y"], serve(plus(base, {weight: change}).to_proto(), {"x": x})[0]) < 1e-5


def test_a_written_target_matches_no_other_layer(tmp_path):
    session = claret.TrainSession(nested("first/fc", "fc"), lora=claret.LoRA("w1"), device="cpu")
    session.save_adapter(tmp_path / "a", "peft")
    assert read_peft(tmp_path / "a")[1]["target_modules"] == "fc"  # as a string, it must match the whole name


def test_pefts_adapter_reaches_each_call_of_a_layer(tmp_path):
    proto, (tensors, change), x = nested("fc", "fc_1").to_proto(), matrices("fc", 4, 4), normal(3, 4)
    proto.graph.node[2].input[1] = "w0"
    session = claret.TrainSession(base := claret.load(proto), lora=claret.LoRA("w0", 2), device="cpu")
    session.update_weights(write_peft(tmp_path / "a", tensors))
    assert error(session.run(x)["y"], serve(plus(base, {"w0": change}).to_proto(), {"x": x})[0]) < 1e-5
    with pytest.warns(UserWarning, match="PEFT will not"):
        session.save_adapter(tmp_path / "b", "peft")


def test_a_repository_with_pytorchs_weights_is_the_base_whatever_its_config_says(tmp_path):
    folder = folder_of(decoder(), tmp_path / "models--owner--chat/snapshots" / ("a" * 40), _name_or_path="owner/base")
    (folder / "model.safetensors").touch()
    open_model(folder, write_peft(tmp_path / "a", three_layers()[0])).save_adapter(tmp_path / "b")
    config = read_peft(tmp_path / "b")[1]
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/chat", "a" * 40)
