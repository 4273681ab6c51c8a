import concurrent.futures

import numpy as np
import onnx
import pytest

import claret
from tests.support.models import (
    assert_weights_equal,
    cnn,
    mlp,
    model,
    normal,
    on_every_target,
    on_numpy_and_opencl,
    serve,
)


@on_every_target
def test_runs_as_onnxruntime_at_any_batch_size(target):
    session = claret.Session(cnn(batch=1), **target)
    for batch in 1, 5, 0:
        x = normal(batch, 2, 6, 5)
        want = serve(cnn(), {"x": x})[0] if batch else np.zeros((0, 3), np.float32)
        np.testing.assert_allclose(session.run({"x": x})["y"], want, atol=1e-5, strict=True)


@on_numpy_and_opencl
def test_outputs_are_fresh_and_in_the_models_order(device):
    text = """(float[3] x) => (float[3] z, float[3] same, float[3] w, float[3] again) {
        z = Add(x, w)
        same = Identity(x)
        again = Identity(z)
    }"""
    session, x = claret.Session(model(text, w=np.float32([1, 2, 3])), device), np.float32([1, 1, 1])
    outputs = session.run(x)
    assert list(outputs) == ["z", "same", "w", "again"]
    for array in [*outputs.values(), session.weights()["w"]]:
        array += 100
    assert [array.tolist() for array in session.run(x).values()] == [[2, 3, 4], [1, 1, 1], [1, 2, 3], [2, 3, 4]]
    assert outputs["z"].tolist() == [102, 103, 104]


@on_numpy_and_opencl
def test_takes_arrays_as_people_have_them(device):
    session, x = claret.Session(mlp(), device), normal(4, 5)
    want = session.run({"x": x})["y"]
    for form in x.tolist(), x.astype(np.float64), np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2]:
        np.testing.assert_allclose(session.run(form)["y"], want, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"X ": normal(1, 2, 6, 5)}, "no input 'X '"),
        ({}, r"'x', float32\[N, 2, 6, 5\], is missing"),
        (normal(2, 6, 5), "add a batch axis"),
        (normal(1, 6, 5, 2), "NHWC"),
        (normal(1, 2, 6, 4), r"\[N, 2, 6, 5\], but has \[1, 2, 6, 4\]"),
        (np.full((1, 2, 6, 5), 1e300), "cannot hold its value 1e"),
        ("photo.png", "array of numbers"),
        ([[1], [2, 3]], "array of numbers"),
    ],
)
def test_bad_inputs_are_named(inputs, message):
    with pytest.raises(claret.InputError, match=message):
        claret.Session(cnn(), "cpu").run(inputs)


@on_every_target
def test_a_bad_index_is_an_error_and_the_session_lives_on(target):
    session = claret.Session(model("(int64[N] i) => (float[N, 3] y) { y = Gather(table, i) }", table=(5, 3)), **target)
    for index in 5, -6, 2**40:
        with pytest.raises(claret.InputError, match=f"Gather node 'y'.* from -5 to 4, but one is {index}"):
            session.run([0, index])
    with pytest.raises(claret.InputError, match=r"cannot hold its value 1\.5"):
        session.run([0, 1.5])
    np.testing.assert_array_equal(session.run([4, -5])["y"], session.weights()["table"][[4, 0]])


@on_every_target
def test_new_weights_reach_every_derived_copy(target):
    session, x = claret.Session(cnn(), **target), normal(5, 2, 6, 5)
    before = session.run(x)["y"]
    for name, weight in session.weights().items():
        session.update_weights({name: weight + 0.25})
        np.testing.assert_array_equal(session.weights()[name], weight + 0.25)
        np.testing.assert_allclose(session.run(x)["y"], serve(session.export(), {"x": x})[0], atol=1e-5)
    assert np.abs(session.run(x)["y"] - before).max() > 0.1


@pytest.mark.parametrize(
    ("bad", "message"),
    [({"fc2.weigth": normal(3, 7)}, r"did you mean 'fc2\.weight'"), ({"fc2.bias": normal(4)}, r"\[3\]")],
)
def test_an_update_is_all_or_nothing(bad, message):
    session = claret.Session(mlp(), "cpu")
    before = session.weights()
    with pytest.raises(claret.InputError, match=message):
        session.update_weights({"fc1.bias": np.zeros(7), **bad})
    assert_weights_equal(session.weights(), before)


def test_export_changes_nothing_but_weights(tmp_path):
    proto = cnn()
    onnx.helper.set_model_props(proto, {"classes": "a,b,c"})
    session = claret.TrainSession(proto, device="opencl")
    session.step(normal(4, 2, 6, 5), [0, 1, 2, 0])
    session.export(tmp_path / "tuned.onnx")
    tuned = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tuned, full_check=True)
    for new, old in zip(tuned.graph.initializer, proto.graph.initializer, strict=True):
        assert new.raw_data != old.raw_data
        new.raw_data = old.raw_data
    assert tuned == proto


def test_float16_models_compute_in_float32_and_export_as_they_came():
    proto = model("(float16[N, 5] x) => (float16[N, 3] y) { y = MatMul(x, w) }", w=normal(5, 3).astype(np.float16))
    session, x = claret.TrainSession(proto, device="opencl", fallback=False), normal(4, 5).astype(np.float16)
    session.step(x, [0, 1, 2, 0])
    np.testing.assert_allclose(session.run(x)["y"], serve(session.export(), {"x": x})[0], atol=1e-2, strict=True)
    session.update_weights({"w": np.full((5, 3), 1e6)})
    with pytest.raises(claret.ModelError, match="outgrown float16"):
        session.export()


def test_threads_may_share_a_session():
    session, batches = claret.Session(mlp(), "opencl"), [normal(2 + seed % 3, 5, seed=seed) for seed in range(60)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(session.run, batches))
    np.testing.assert_allclose(
        np.concatenate([r["y"] for r in results]), serve(mlp(), {"x": np.concatenate(batches)})[0], atol=1e-5
    )
