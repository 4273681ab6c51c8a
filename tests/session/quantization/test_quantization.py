import numpy as np
import onnx
import pytest

import claret
from claret import losses, nn, optim
from claret.session.quantization.ranges import Histogram
from tests.support.models import SHARED, error, model, needs_shared, normal, on_every_target, serve

X = normal(40, 3, 8, 8)


@pytest.fixture(scope="module")
def calibrated():
    x = nn.Input("x", (None, 3, 8, 8))
    network = nn.build(x, nn.Sequential(nn.Conv2d(8, 3), nn.relu, nn.flatten, nn.Dense(64), nn.tanh, nn.Dense(3))(x))
    return network, claret.calibrate(network, ({"x": part} for part in np.split(X, 4)), "cpu")


def test_a_profile_has_the_ranges_and_belongs_to_one_model(calibrated, tmp_path):
    network, profile = calibrated
    profile.save(tmp_path / "profile.yaml")
    seen, hidden = (
        claret.Profile.load(tmp_path / "profile.yaml").tensors["relu1"],
        serve(network.cut("relu1").to_bytes(), {"x": X})[0],
    )
    assert (seen.low, seen.high, seen.counts.sum()) == (0, pytest.approx(hidden.max()), np.count_nonzero(hidden))
    assert claret.quantize(network).to_bytes() == claret.quantize(network, tmp_path / "profile.yaml").to_bytes()
    other = network.with_weights({"dense2.bias": normal(3)})
    refusals = [
        (other, tmp_path / "profile.yaml", r"profile\.yaml.*other weights"),
        (network.cut("relu1"), profile, "another graph"),
        (other, None, "no profile"),
    ]
    for wrong, given, message in refusals:
        with pytest.raises(claret.InputError, match=message):
            claret.quantize(wrong, given)


def test_percentile_and_kl_ignore_an_outlier():
    histogram = Histogram()
    for part in normal(50000) / 8, normal(50000), np.float32([40]):
        histogram.add(part)
    assert histogram.range("min-max", 0)[1] == 40
    assert histogram.range("percentile", 99)[1] == pytest.approx(2.05, abs=0.1)
    assert 3 < histogram.range("kl", 0)[1] < 15


@pytest.mark.parametrize("schema", ["symmetric", "asymmetric", "power-of-two"])
def test_the_result_is_standard_qdq_that_onnxruntime_runs(calibrated, schema):
    small, want = (
        claret.quantize(*calibrated, schema, keep_float=["gemm2"]),
        serve(calibrated[0].to_bytes(), {"x": X})[0],
    )
    onnx.checker.check_model(small.to_proto(), full_check=True)
    assert error(serve(small.to_bytes(), {"x": X})[0], want) < 0.05
    assert error(claret.Session(small, "cpu").run(X)["output"], want) < 0.05
    assert (small.values("dense1.bias.int32").dtype, small.values("dense1.weight.scale").shape) == (np.int32, (64,))
    assert (np.log2(small.values("x.scale")) % 1 == 0) == (schema == "power-of-two")
    assert "dense2.weight" in small.weights


def embedding():
    text = "(int64[N] ids) => (float[N, 16] y) { e = Gather(table, ids)  h = MatMul(e, w)  y = MatMul(h, v) }"
    return model(text, table=(9000, 64), w=(64, 300), v=(300, 16))


@on_every_target
@pytest.mark.parametrize(("storage", "share", "most"), [("int8", 0.35, 0.03), ("float16", 0.58, 0.003)])
def test_narrow_weights_stay_narrow_on_the_device(target, storage, share, most):
    ids, whole = {"ids": np.array([5, 8999, 0])}, claret.Session(embedding(), **target)
    narrow = (
        claret.Session(whole.export(weights="int8"), **target)
        if storage == "int8"
        else claret.Session(embedding(), precision=storage, **target)
    )
    assert 0 < error(narrow.run(ids)["y"], whole.run(ids)["y"]) < most
    assert narrow.memory().live <= share * whole.memory().live


def test_the_gradient_passes_straight_through_rounding_but_not_clipping():
    text = "(float[4] x) => (float[4] y) { h = Mul(x, w)  q = QuantizeLinear(h, s, z)  y = DequantizeLinear(q, s, z) }"
    session = claret.TrainSession(
        model(text, w=np.ones(4, np.float32), s=np.float32(0.5), z=np.int8(0)), losses.L1(reduction="sum"), device="cpu"
    )
    assert session.gradients([1.3, -2.1, 100, 7], [-200] * 4)["w"] == pytest.approx([1.3, -2.1, 0, 7])


def test_quantization_aware_training_and_lora_over_int8(calibrated):
    labels = np.arange(40) % 3
    aware = claret.TrainSession(
        claret.quantize(*calibrated, for_training=True), optimizer=optim.Adam(1e-3), device="cpu"
    )
    adapted = claret.TrainSession(
        claret.quantize(*calibrated),
        optimizer=optim.Adam(0.01),
        lora=claret.LoRA(["conv*", "dense1*"], 4),
        device="cpu",
    )
    for session in aware, adapted:
        history = session.fit(X, labels, 20, 40)["loss"]
        assert history[-1] < 0.8 * history[0]
        exported = session.export(weights="int8" if session is aware else None)
        assert len(exported) < 0.5 * len(calibrated[0].to_bytes())
        assert error(serve(exported, {"x": X})[0], session.run(X)["output"]) < 0.02


@needs_shared
def test_real_digits_lose_at_most_half_a_point(command, tmp_path):
    source = SHARED / "models" / "mnist_torch_bn.onnx"
    with np.load(SHARED / "data" / "mnist_5k.npz") as data:
        x, labels = ((data["images"][:1000] / 255 - 0.1307) / 0.3081).astype(np.float32), data["labels"][:1000]
    np.savez(tmp_path / "data.npz", x=x, labels=labels)
    code, printed = command(f"quantize {source} --data data.npz --samples 256 --device cpu")
    assert code == 0
    before, after = (float(text.strip(" %")) for text in printed.split("accuracy:")[1].split("\n")[0].split("->"))
    assert (before - after <= 0.5, "The layers that lose most" in printed) == (True, True)
    assert (tmp_path / "quantized.onnx").stat().st_size < 0.3 * source.stat().st_size
