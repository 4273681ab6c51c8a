"""Weights that are held narrower than float32. The `gguf` package and onnxruntime are the oracles."""

import sys

import gguf
import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import claret
from claret import losses, nn, optim
from claret.runtime.model import files
from claret.storage import STORAGE_TYPES, Quantized
from tests.support.models import normal
from tests.support.quantized import random_blocks

WORDS, WIDTH, INNER = 72, 256, 512
SHAPES = {"table.weight": (WORDS, WIDTH), "up.weight": (INNER, WIDTH), "down.weight": (WIDTH, INNER)}
FLOATS = {name: normal(*shape, seed=at) / 16 for at, (name, shape) in enumerate(SHAPES.items())}
IDS = np.arange(10).reshape(2, 5) * 7
LABELS = IDS[::-1].copy()
QUANTIZED = [name for name, storage in STORAGE_TYPES.items() if storage.is_quantized]


def network(weights):
    ids = nn.Input("ids", ("batch", "length"), np.int64)
    table = nn.Embedding(WORDS, WIDTH, name="table")
    hidden = nn.Dense(WIDTH, False, name="down")(nn.tanh(nn.Dense(INNER, False, name="up")(table(ids))))
    return nn.build(ids, {"logits": nn.Dense(WORDS, False, weight=table.weight)(hidden)}, weights=weights)


def logits(weights, ids=IDS):
    table, up, down = (np.asarray(weights[name], np.float64) for name in SHAPES)
    return np.tanh(table[ids] @ up.T) @ down.T @ table.T


def held_in(name):
    return {key: STORAGE_TYPES[name].encode(x) for key, x in FLOATS.items()}


def assert_near(got, want, tolerance):
    assert got.dtype == np.float32
    assert np.linalg.norm(got - want) <= tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_weight_has_the_values_that_gguf_gives(name):
    storage, kind = STORAGE_TYPES[name], gguf.GGMLQuantizationType[name]
    assert (storage.block_size, storage.block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    raw = {key: random_blocks(storage, *shape) for key, shape in SHAPES.items()}
    want = {key: gguf.quants.dequantize(x, kind) for key, x in raw.items()}
    model = network({key: Quantized(storage, x) for key, x in raw.items()})
    assert np.shares_memory(model.stored_values("up.weight").raw, raw["up.weight"])
    np.testing.assert_array_equal(model.values("up.weight"), want["up.weight"])
    assert_near(claret.Session(model, "cpu").run(IDS)["logits"], logits(want), 1e-4)


@pytest.mark.parametrize(("name", "tolerance"), [("bfloat16", 1e-5), ("Q4_0", 0.03)])
@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_frozen_weight_is_held_as_narrow_as_it_came(name, tolerance, kernels):
    weights = held_in(name)
    nbytes = sum(getattr(x, "raw", x).nbytes for x in weights.values())
    with claret.Session(network(weights), "opencl", kernels, fallback=False) as session:
        for ids in IDS, IDS[:1, :1]:
            assert_near(session.run(ids)["logits"], logits(weights, ids), tolerance)
        assert session.memory().peak < nbytes + 200_000
        assert session.model.weights["up.weight"].storage == name
        np.testing.assert_array_equal(session.weights()["up.weight"], np.asarray(weights["up.weight"], np.float32))


@pytest.mark.parametrize("name", ["bfloat16", "Q4_0"])
def test_lora_trains_as_over_float32_and_its_checkpoint_stays_narrow(name, tmp_path):
    weights = held_in(name)
    wide = {key: np.asarray(x, np.float32) for key, x in weights.items()}
    options = {"loss": losses.CrossEntropy(axis=-1), "optimizer": optim.SGD(0.1), "lora": claret.LoRA(["up*", "down*"])}
    with claret.TrainSession(network(weights), device="opencl", **options) as trainer:
        want = claret.TrainSession(network(wide), device="cpu", **options).gradients(IDS, LABELS)
        for key, gradient in trainer.gradients(IDS, LABELS).items():
            assert_near(gradient, want[key], 0.03)
        trainer.step(IDS, LABELS)
        trainer.save(tmp_path / "run.claret")
        trainer.export(tmp_path / "tuned.onnx")
        tuned = trainer.run(IDS)["logits"]
    resumed = claret.TrainSession.load(tmp_path / "run.claret", "cpu")
    assert resumed.model.weights["up.weight"].storage == name
    (exported,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"ids": IDS})
    assert_near(resumed.run(IDS)["logits"], exported, 1e-5)
    assert_near(tuned, exported, 0.03)


@pytest.mark.parametrize("weights", [None, "float32", "int4"])
def test_a_quantized_model_exports_its_values_to_onnxruntime(weights):
    held = held_in("Q4_0")
    session = claret.Session(network(held), "cpu")
    (got,) = onnxruntime.InferenceSession(session.export(weights=weights)).run(None, {"ids": IDS})
    assert_near(got, logits(held), 0.03 if weights == "int4" else 1e-5)  # it rounds the inputs of 4-bit layers
    saved = claret.load(session.export(format="claret", weights=weights))
    assert ("Q4_0" in {x.storage for x in saved.weights.values()}) == (weights is None)


def test_a_checkpoint_takes_narrow_weights_from_its_base(tmp_path):
    network(held_in("Q8_0")).save(base := tmp_path / "base.claret")
    trainer = claret.TrainSession(base, trainable="down*", device="cpu")
    trainer.save(tmp_path / "run.claret", base)
    resumed = claret.TrainSession.load(tmp_path / "run.claret", "cpu")
    np.testing.assert_array_equal(resumed.run(IDS)["logits"], trainer.run(IDS)["logits"])


@pytest.mark.parametrize("name", ["bfloat16", "Q8_0"])
def test_a_weight_that_trains_gets_a_float32_master(name):
    weights = held_in(name)
    trainer = claret.TrainSession(network(weights), losses.CrossEntropy(axis=-1), optim.SGD(1e-4), "up*", device="cpu")
    want = np.asarray(weights["up.weight"], np.float32) - 1e-4 * trainer.gradients(IDS, LABELS)["up.weight"]
    trainer.step(IDS, LABELS)
    model = trainer.model
    np.testing.assert_allclose(model.values("up.weight"), want, 1e-6, 1e-9)
    assert [(x.storage, x.source_storage) for x in map(model.weights.get, ["up.weight", "down.weight"])] == [
        ("float32", name),
        (name, name),
    ]


@pytest.mark.parametrize("name", ["bfloat16", "Q4_0"])
def test_an_update_keeps_its_exact_values_and_leaves_the_rest_narrow(name):
    weights = held_in(name)
    with claret.Session(network(weights), "opencl") as session:
        session.run(IDS)
        update = {"up.weight": FLOATS["up.weight"] * 2}
        session.update_weights(session.weights() | update)
        assert_near(session.run(IDS)["logits"], logits(weights | update), 0.03)
        np.testing.assert_array_equal(session.model.values("up.weight"), update["up.weight"])
        assert session.model.weights["down.weight"].storage == name


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_an_onnx_file_of_16_bit_weights_stays_narrow_however_often_it_is_opened(name, tmp_path):
    weights = held_in(name)
    proto = network(FLOATS).to_proto()
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(weights[key := tensor.name], f"{key}.narrow"))
        proto.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [key], to=onnx.TensorProto.FLOAT))
    onnx.save(proto, path := tmp_path / "narrow.onnx")
    for _ in range(2):
        with claret.Session(path, "opencl") as session:
            assert_near(session.run(IDS)["logits"], logits(weights), 1e-5)
            assert session.memory().peak < sum(x.nbytes for x in weights.values()) + 200_000
            assert onnx.load_from_string(session.export()).graph.initializer == proto.graph.initializer
            session.update_weights({"up.weight.narrow": FLOATS["up.weight"]})
            assert_near(session.run(IDS)["logits"], logits(weights | {"up.weight": FLOATS["up.weight"]}), 1e-5)


def test_weights_are_quantized_along_the_axis_that_is_summed():
    rows = nn.Input("rows", ("batch", 64))
    weight = normal(64, 40)
    model = nn.build(rows, rows @ nn.parameter((64, 40), name="w"), weights={"w": weight})
    kind = gguf.GGMLQuantizationType.Q4_0
    want = gguf.quants.dequantize(gguf.quants.quantize(weight.T, kind), kind).T
    session = claret.Session(claret.Session(model, "cpu", weights="INT4").model.to_bytes("claret"), "cpu")
    np.testing.assert_array_equal(session.weights()["w"], want)
    assert_near(session.run(normal(3, 64))["output"], normal(3, 64) @ want, 1e-5)


def test_int4_spares_embeddings_and_what_trains():
    model = claret.TrainSession(network(held_in("bfloat16")), trainable="up*", device="cpu", weights="int4").model
    assert [model.weights[name].storage for name in SHAPES] == ["Q8_0", "float32", "Q4_0"]
    assert {model.weights[name].source_storage for name in SHAPES} == {"bfloat16"}


def test_what_cannot_be_quantized_is_named():
    with pytest.raises(claret.InputError, match=r"must be one of 'int4'.* but is 'int3'"):
        claret.Session(network(FLOATS), "cpu", weights="int3")
    with pytest.raises(claret.InputError, match="cannot quantize to it"):
        claret.Session(network(FLOATS), "cpu", weights="q4_k")
    with pytest.warns(UserWarning, match="has no effect"):
        claret.TrainSession(network(FLOATS), device="cpu", weights="int4")
    for bad in np.nan, np.inf, 1e9:
        with pytest.raises(claret.ModelError, match=r"'up\.weight' holds NaN, infinity or a value that is too large"):
            claret.Session(network(FLOATS | {"up.weight": FLOATS["up.weight"] + bad}), "cpu", weights="int8")


def resident_kilobytes(path):
    with open("/proc/self/smaps") as file:
        mapping = file.read().partition(str(path))[2]
    return int(mapping.partition("Rss:")[2].split()[0])


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="reads /proc")
@pytest.mark.parametrize("weights", [None, "int4"])
def test_mapped_pages_are_given_back_once_a_copy_is_made(weights, tmp_path):
    normal(1024, 1024).astype(ml_dtypes.bfloat16).tofile(path := tmp_path / "weight")
    mapped = np.frombuffer(files.map_file(path), ml_dtypes.bfloat16).reshape(1024, 1024)
    rows = nn.Input("rows", ("batch", 1024))
    model = nn.build(rows, nn.Dense(1024, False, name="fc")(rows), weights={"fc.weight": mapped})
    with claret.Session(model, "opencl", "cpu", weights=weights) as session:
        session.run(normal(2, 1024))
        assert resident_kilobytes(path) < 200
