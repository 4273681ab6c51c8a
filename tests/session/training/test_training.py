import numpy as np
import onnx
import pytest
from scipy import special

import claret
from claret import losses, optim
from tests.support.models import (
    TARGETS,
    assert_weights_equal,
    cnn,
    mlp,
    model,
    normal,
    on_every_target,
    on_numpy_and_opencl,
    serve,
)

X, LABELS = normal(4, 2, 6, 5), np.array([0, 1, 2, 0])


def changed(before, session):
    return {name for name, weight in session.weights().items() if not np.array_equal(weight, before[name])}


def batch_norm(outputs="y", attributes="", scale="scale"):
    text = f"""(float[N, 3, 4] x) => (float[N, 3, 4] y) {{
        {"alias = Identity(var)" if scale == "alias" else ""}
        {outputs} = BatchNormalization<momentum = 0.8{attributes}>(x, {scale}, bias, mean, var)
    }}"""
    return model(text, scale=(3,), bias=(3,), mean=(3,), var=np.float32([1, 2, 3]))


@on_every_target
@pytest.mark.parametrize("form", [(), ("y, m, v", ", training_mode = 1")], ids=["for-inference", "for-training"])
def test_batch_norm_learns_from_the_batch_and_serves_from_its_statistics(form, target):
    session = claret.TrainSession(batch_norm(*form), losses.MSE(), optim.SGD(lr=0), frozen=["scale"], **target)
    old, x = session.weights(), normal(5, 3, 4) * 2 + 1

    def normalized(mean, variance):
        return (x - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5) * old["scale"][:, None] + old["bias"][:, None]

    assert session.step(x, 0 * x) == pytest.approx((normalized(x.mean((0, 2)), x.var((0, 2))) ** 2).mean(), rel=1e-5)
    new = session.weights()
    np.testing.assert_allclose(new["mean"], 0.8 * old["mean"] + 0.2 * x.mean((0, 2)), rtol=1e-5)
    np.testing.assert_allclose(new["var"], 0.8 * old["var"] + 0.2 * x.var((0, 2), ddof=1), rtol=1e-5)
    for served in session.run(x)["y"], serve(session.export(), {"x": x})[0]:
        np.testing.assert_allclose(served, normalized(new["mean"], new["var"]), atol=1e-5)


@pytest.mark.parametrize("scale", ["alias", "var"])
def test_a_statistic_that_an_exporter_merged_with_a_parameter_is_separated(scale):
    with pytest.warns(UserWarning, match="no gradient reaches.*'scale'"):
        session = claret.TrainSession(batch_norm(scale=scale), losses.MSE(), optim.SGD(lr=0), device="cpu")
    assert scale in session.trainable
    x = normal(5, 3, 4)
    session.step(x, 0 * x)
    assert session.weights()[scale].tolist() == [1, 2, 3]
    onnx.checker.check_model(session.export())
    np.testing.assert_allclose(session.run(x)["y"], serve(session.export(), {"x": x})[0], atol=1e-5)


def test_batch_norm_refuses_one_value_for_each_channel():
    text = "(float[N, 3] x) => (float[N, 3] y) { y = BatchNormalization(x, s, b, m, v) }"
    session = claret.TrainSession(model(text, s=(3,), b=(3,), m=(3,), v=np.ones(3, np.float32)), device="cpu")
    with pytest.raises(claret.InputError, match="at least 2 values"):
        session.step(normal(1, 3), [0])
    assert len(session.fit(normal(9, 3), np.arange(9) % 3, epochs=2, batch_size=4)["loss"]) == 2


def dropout(arguments):
    text = f"(float[N, 500] x) => (float[N, 500] y) {{ a = Mul(x, w)\ny = Dropout({arguments}) }}"
    return model(text, w=np.full((8, 500), 0.75, np.float32), ratio=np.float32(0.25), on=np.array(True))


def dropout_mask(session):
    ones = np.ones((8, 500))
    return session.gradients(ones, -ones)["w"]


@pytest.mark.parametrize("arguments", ["a, ratio", "a, ratio, on"])
def test_dropout_drops_in_a_step_and_nowhere_else(arguments):
    options = {"loss": losses.L1(reduction="sum"), "optimizer": optim.SGD(lr=0)}
    sessions = [claret.TrainSession(dropout(arguments), **options, **target) for target in TARGETS.values()]
    first, ones = dropout_mask(sessions[0]), np.ones((8, 500), np.float32)
    assert np.unique(first).tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.03)
    for session in sessions:
        np.testing.assert_array_equal(dropout_mask(session), first)
        assert session.step(ones, -ones) == np.count_nonzero(first) + first.size
        assert (dropout_mask(session) != first).mean() == pytest.approx(2 * 0.25 * 0.75, abs=0.04)
        np.testing.assert_array_equal(session.run(ones)["y"], 0.75 * ones)
        np.testing.assert_array_equal(serve(session.export(), {"x": ones})[0], 0.75 * ones)
    assert (dropout_mask(claret.TrainSession(dropout(arguments), **options, seed=1, device="cpu")) != first).any()


@on_every_target
def test_gradients_match_finite_differences_of_onnxruntime(target):
    x, session = normal(4, 5), claret.TrainSession(mlp(), **target)
    weights, probe = session.weights(), claret.Session(mlp(), "cpu")

    def loss_at(change):
        probe.update_weights(weights | change)
        return -special.log_softmax(serve(probe.export(), {"x": x})[0].astype(np.float64), 1)[range(4), LABELS].mean()

    for name, gradient in session.gradients(x, LABELS).items():
        nudge = 3e-3 * normal(*gradient.shape, seed=5)
        change = loss_at({name: weights[name] + nudge}) - loss_at({name: weights[name] - nudge})
        assert change / 2 == pytest.approx((gradient * nudge).sum(), rel=5e-3)


@on_numpy_and_opencl
def test_failed_steps_and_queries_leave_no_trace(device):
    disturbed, calm = (claret.TrainSession(cnn(), device=device) for _ in range(2))
    for _ in range(2):
        with pytest.raises(claret.NonFiniteError, match="the loss is NaN or infinite; nothing was changed"):
            disturbed.step(X * np.inf, LABELS)
        with pytest.raises(claret.InputError, match="but one is 3"):
            disturbed.step(X, LABELS + 1)
        disturbed.gradients(X, LABELS)
        disturbed.evaluate(X, LABELS)
        disturbed.export()
        assert disturbed.step(X, LABELS) == calm.step(X, LABELS)
    assert_weights_equal(disturbed.weights(), calm.weights())


@on_every_target
def test_a_non_finite_gradient_is_named(target):
    proto = model("(float[N, 3] x) => (float[N, 3] y) { r = Sqrt(w)\ny = Add(x, r) }", w=np.float32([1, 0, 4]))
    session = claret.TrainSession(proto, **target)
    with pytest.raises(claret.NonFiniteError, match="the gradient of 'w'"):
        session.step(normal(4, 3), LABELS)
    assert session.weights()["w"].tolist() == [1, 0, 4]


@on_numpy_and_opencl
def test_run_sees_each_step_and_a_step_sees_new_weights(device):
    session = claret.TrainSession(cnn(), optimizer=optim.Adam(0.1), frozen=["conv.*"], device=device)
    for _ in range(2):
        session.step(X, LABELS)
        np.testing.assert_allclose(session.run(X)["y"], serve(session.export(), {"x": X})[0], atol=1e-5)
    session.update_weights({"conv.weight": normal(4, 2, 3, 3, seed=8)})
    want = claret.TrainSession(session.export(), device="cpu").step(X, LABELS)
    assert session.step(X, LABELS) == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"conv.weight", "bn.scale", "bn.bias", "bn.mean", "bn.var", "fc.weight"}),
        ({"frozen": ["bn.*"]}, {"conv.weight", "fc.weight"}),
        ({"trainable": ["bn.*"]}, {"bn.scale", "bn.bias", "bn.mean", "bn.var"}),
        ({"trainable": "*.weight", "frozen": ["conv.weight"]}, {"fc.weight"}),
    ],
)
def test_only_the_chosen_weights_move(options, expected):
    session = claret.TrainSession(cnn(), device="cpu", **options)
    before = session.weights()
    session.step(X, LABELS)
    assert changed(before, session) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["fc.wieght"]}, r"matches no weight; did you mean 'fc\.weight'"),
        ({"frozen": ["*"]}, "no weight is left"),
        ({"trainable": ["bn.mean"]}, "only BatchNorm statistics"),
        ({"loss": losses.MSE}, "loss must be an object"),
        ({"loss": losses.MSE(output="z")}, "no output 'z'"),
        ({"optimizer": "adam"}, "optimizer must be an object"),
        ({"device": "cuda"}, "device must be"),
        ({"kernels": "fast"}, "kernels must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(claret.InputError, match=message):
        claret.TrainSession(cnn(), **options)


def test_settings_do_not_train():
    text = """(float[N, 3] x) => (float[N, 3] y) {
        half = Constant<value = float[3] {0.5, 0.5, 0.5}>()
        a = Mul(x, temperature)
        b = Pow(a, exponent)
        c = Add(b, epsilon)
        d = Sqrt(c)
        e = Clip(d, low, high)
        f = Mul(e, val_7)
        y = Mul(f, half)
    }"""
    scalars = {"temperature": 1, "exponent": 2, "epsilon": 1e-5, "low": 0, "high": 6, "val_7": 3}
    proto = model(text, **{name: np.float32(value) for name, value in scalars.items()})
    assert claret.TrainSession(proto, device="cpu").trainable == ["temperature"]
    assert claret.TrainSession(proto, trainable=["half", "high"], device="cpu").trainable == ["high", "half"]


def test_weights_in_constant_nodes_train_and_are_written_back():
    text = """(float[N, 3] x) => (float[N, 3] y) {
        w = Constant<value = float[3] {1, 2, 3}>()
        two = Constant<value = float {2}>()
        a = Mul(x, w)
        y = Mul(a, two)
    }"""
    session, x = claret.TrainSession(model(text), optimizer=optim.SGD(0.5), device="cpu"), normal(4, 3)
    before = session.weights()
    session.step(x, LABELS)
    assert changed(before, session) == set(before) == {"w"}
    np.testing.assert_allclose(serve(session.export(), {"x": x})[0], 2 * x * session.weights()["w"], rtol=1e-6)
