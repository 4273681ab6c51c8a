"""claret.nn, transfer learning and LoRA."""

import numpy as np
import onnx
import pytest

import claret
from claret import losses, nn, optim
from tests.support.models import cnn, mlp, model, normal, on_numpy_and_opencl, serve


def assert_serves(session, inputs):
    onnx.checker.check_model(exported := session.export(), full_check=True)
    np.testing.assert_allclose(next(iter(session.run(inputs).values())), serve(exported, inputs)[0], atol=2e-5)


def test_every_layer_builds_trains_and_is_served():
    image, tokens = nn.Input("image", (None, 2, 8, 8)), nn.Input("tokens", (None, "length"), np.int64)
    seen = nn.Sequential(
        nn.Conv2d(4, 3, padding=1, name="first"), nn.BatchNorm(), nn.silu, nn.MaxPool2d(2), nn.AvgPool2d(2), nn.flatten
    )(image)
    shared = nn.Dense(6)
    read = nn.mean(shared(nn.gelu(shared(nn.LayerNorm()(nn.Embedding(9, 6)(tokens))))), 1)
    network = nn.build([image, tokens], {"logits": nn.Dense(3)(nn.Dropout(0.1)(nn.concat([seen, 2 * read - 1])))})
    assert (
        network.outputs[0].shape,
        network.weights["first.weight"].shape,
        len(claret.Session(network, "cpu").weights()),
    ) == (
        ("batch", 3),
        (4, 2, 3, 3),
        13,
    )
    inputs = {"image": normal(12, 2, 8, 8), "tokens": np.arange(48).reshape(12, 4) % 9}
    session = claret.TrainSession(network, optimizer=optim.Adam(0.03), device="cpu")
    assert session.fit(inputs, np.arange(12) % 3, 30)["loss"][-1] < 0.1
    assert_serves(session, inputs)


@pytest.mark.parametrize("opset", [9, 13, 18])
@pytest.mark.parametrize("as_model", [False, True])
def test_a_head_trains_on_a_frozen_backbone_of_any_opset(opset, as_model):
    backbone, x = cnn(), normal(8, 2, 6, 5)
    backbone.opset_import[0].version = opset
    head = nn.Sequential(nn.global_avg_pool, nn.LayerNorm(), nn.Dropout(0.1), nn.Dense(2))
    if as_model:
        head = nn.build(features := nn.Input("features", (None, 4, 6, 5)), nn.Dense(2)(nn.flatten(features)))
    session = claret.TrainSession(
        nn.attach(backbone, head, at="r"), optimizer=optim.Adam(0.1), trainable=["head.*"], device="cpu"
    )
    before = session.weights()
    with session.trace() as timeline:
        session.step(x, np.arange(8) % 2)
    assert {name for name, weight in session.weights().items() if not np.array_equal(weight, before[name])} == set(
        session.trainable
    )
    assert "fc.weight" not in before
    assert not any("gradient" in span.name for span in timeline.spans)
    assert not any(getattr(key, "weight", "") == "conv.weight" for key in session._core.engine.store.slots)
    assert_serves(session, {"x": x})


def layers():
    text = """(float[N, 4, 5, 5] x) => (float[N, 3] y) {
        c = Conv<group = 2, strides = [2, 2]>(x, conv__weight)
        f = Flatten(c)
        g = Gemm<transB = 1, alpha = 0.5>(f, gemm__weight, gemm__bias)
        t = Transpose(last__weight)
        y = MatMul(g, t)
    }"""
    return model(text, conv__weight=(6, 2, 3, 3), gemm__weight=(7, 24), gemm__bias=(7,), last__weight=(3, 7))


@on_numpy_and_opencl
def test_lora_trains_adapters_alone_and_merges_on_export(device, tmp_path):
    lora, inputs = claret.LoRA(["conv.*", "g", "last.weight"], rank=2, alpha=4), {"x": normal(9, 4, 5, 5)}
    session = claret.TrainSession(layers(), losses.MSE(), optim.Adam(0.02), lora=lora, device=device)
    np.testing.assert_allclose(session.run(inputs)["y"], serve(layers(), inputs)[0], atol=1e-5)
    unmerged, history = session.model, session.fit(inputs, normal(9, 3), 25)
    assert history["loss"][-1] < history["loss"][0] / 3
    assert len(session.trainable) == 6
    assert_serves(session, inputs)
    assert [node.op_type for node in onnx.load_from_string(session.export()).graph.node] == [
        x.op_type for x in layers().graph.node
    ]
    session.save_adapter(tmp_path / "adapter.safetensors")
    for base, weights in (unmerged, tmp_path / "adapter.safetensors"), (layers(), session.adapter(merged=True)):
        server = claret.Session(base, "cpu")
        server.update_weights(weights)
        np.testing.assert_allclose(server.run(inputs)["y"], session.run(inputs)["y"], atol=2e-5)


def test_mistakes_are_named():
    with pytest.raises(claret.InputError, match=r"LoRA pattern 'fc1\.bias' matches no MatMul"):
        claret.TrainSession(mlp(), lora=claret.LoRA("fc1.bias"))
    with pytest.raises(claret.InputError, match=r"gives float32\[N, 7\], but the head takes float32\[batch, 4\]"):
        nn.attach(mlp(), nn.build(x := nn.Input("x", (None, 4)), x * 2), at="a")
    with pytest.raises(claret.InputError, match="no tensor 'aa'"):
        claret.load(mlp()).cut("aa")
