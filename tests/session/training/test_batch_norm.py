"""BatchNorm layers that are put back for training, and folded away on export."""

import numpy as np
import onnx
import pytest

import claret
from claret.runtime.model.transforms import batch_norm
from tests.support.models import assert_weights_equal, cnn, folded_cnn, model, normal, on_numpy_and_opencl, serve

X, LABELS = normal(24, 3, 6, 6) * 2 + 1, np.arange(24) % 3


def restored(source=None, device="cpu", **options):
    options.setdefault("optimizer", claret.optim.Adam(0.01))
    return claret.TrainSession(source or folded_cnn(), restore_batch_norm=True, device=device, **options)


def cross_entropy(scores):
    return np.mean(np.log(np.exp(scores).sum(1)) - scores[np.arange(len(scores)), LABELS])


@on_numpy_and_opencl
def test_the_layers_start_as_the_identity_and_the_export_keeps_the_graph(device):
    session, original = restored(device=device), folded_cnn()
    assert session.step(X, LABELS) == pytest.approx(cross_entropy(serve(original, {"r0": X})[0]), rel=1e-4)
    session.fit(X, LABELS, 3, 24)
    exported = onnx.load_from_string(session.export())
    assert (exported.graph.node, exported.metadata_props) == (original.graph.node, original.metadata_props)
    assert [x.name for x in exported.graph.initializer] == [x.name for x in original.graph.initializer]
    np.testing.assert_allclose(serve(exported, {"r0": X})[0], session.run(X)["y"], atol=1e-5)
    assert_weights_equal(session.weights(), claret.Session(exported, "cpu").weights())
    assert not np.allclose(serve(exported, {"r0": X})[0], serve(original, {"r0": X})[0], atol=0.01)


def test_a_restored_layer_trains_as_one_that_was_written_by_hand():
    original = folded_cnn(1)
    weights = claret.Session(original, "cpu").weights()
    probe = model(
        "(float[N, 3, 6, 6] x) => (float[N, 4, 6, 6] c) { c = Conv<pads = [1, 1, 1, 1]>(x, w, b) }",
        w=weights["conv0.weight"],
        b=weights["conv0.bias"],
    )
    (convolved,) = serve(probe, {"x": X})
    mean, variance = convolved.mean((0, 2, 3)), convolved.var((0, 2, 3))
    text = """(float[N, 3, 6, 6] r0) => (float[N, 3] y) {
        c = Conv<pads = [1, 1, 1, 1]>(r0, conv0__weight, conv0__bias)
        n = BatchNormalization(c, scale, shift, mean, variance)
        r = Relu(n)
        p = GlobalAveragePool(r)
        f = Flatten(p)
        y = Gemm<transB = 1>(f, fc__weight, fc__bias)
    }"""
    named = {name.replace(".", "__"): x for name, x in weights.items()}
    by_hand = model(text, **named, scale=np.sqrt(variance + 1e-5), shift=mean, mean=mean, variance=variance)
    sessions = (
        restored(original, optimizer=claret.optim.SGD(0.1)),
        claret.TrainSession(by_hand, optimizer=claret.optim.SGD(0.1), device="cpu"),
    )
    np.testing.assert_allclose(*([session.step(X, LABELS) for _ in range(4)] for session in sessions), rtol=1e-5)
    np.testing.assert_allclose(*(serve(session.export(), {"r0": X})[0] for session in sessions), atol=1e-5)


def test_a_transposed_convolution_is_folded_along_its_own_axis():
    text = """(float[N, 3, 6, 6] x) => (float[N, 3] y) {
        c = ConvTranspose(x, w, b)
        r = Relu(c)
        d = Conv(r, last)
        p = GlobalAveragePool(d)
        y = Flatten(p)
    }"""
    session = restored(model(text, w=(3, 5, 2, 2), b=(5,), last=(3, 5, 1, 1)))
    session.fit(X, LABELS, 2, 8)
    assert "w.bn.weight" in session.trainable
    np.testing.assert_allclose(serve(session.export(), {"x": X})[0], session.run(X)["y"], atol=1e-5)


def test_a_frozen_convolution_keeps_its_bits():
    before, session = claret.Session(folded_cnn(), "cpu").weights(), restored(frozen="conv0.*")
    session.fit(X, LABELS, 2, 8)
    changed = {name for name, x in session.weights().items() if not np.array_equal(x, before[name])}
    assert changed == {"conv1.weight", "conv1.bias", "fc.weight", "fc.bias"}


def test_a_checkpoint_goes_on_to_the_same_bits():
    whole, first = restored(), restored()
    whole.fit(X, LABELS, 3, 8)
    first.fit(X, LABELS, 1, 8)
    second = claret.TrainSession.load(first.save(), "cpu")
    second.fit(X, LABELS, 2, 8)
    assert second.trainable == whole.trainable
    assert_weights_equal(second.weights(), whole.weights())
    assert onnx.load_from_string(second.export()).graph.node == folded_cnn().graph.node


def test_weights_that_are_put_back_give_the_same_network():
    session = restored()
    session.fit(X, LABELS, 1, 8)
    weights, outputs = session.weights(), session.run(X)["y"]
    session.fit(X, LABELS, 2, 8)
    session.update_weights(weights)
    np.testing.assert_allclose(session.run(X)["y"], outputs, atol=1e-5)
    assert session.step(X, LABELS) == pytest.approx(cross_entropy(outputs), rel=1e-4)


def test_a_network_with_nothing_to_restore_gets_a_warning():
    with pytest.warns(UserWarning, match="restore_batch_norm has no effect"):
        session = restored(cnn())
    assert batch_norm.layers_of(session.model) == []


def test_lora_beside_restored_layers_is_refused():
    checkpoint = restored().save()
    with pytest.raises(claret.InputError, match="cannot train beside LoRA"):
        claret.TrainSession(checkpoint, lora=claret.LoRA("fc.weight", 2), device="cpu")


def test_nan_in_the_first_samples_leaves_the_session_usable():
    session = restored()
    with pytest.raises(claret.NonFiniteError, match="NaN"):
        session.step(X * np.nan, LABELS)
    assert session.step(X, LABELS) == restored().step(X, LABELS)
