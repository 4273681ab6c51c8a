"""What someone who comes from Keras or PyTorch expects of a session."""

import struct
import sys
from unittest import mock

import numpy as np
import onnx
import pytest
from scipy import special
from sklearn import metrics as sklearn_metrics
from tensorboardX.proto import event_pb2

import claret
from claret import callbacks, losses, metrics, nn, optim
from tests.support.models import SHARED, cnn, mlp, model, needs_shared, normal, on_numpy_and_opencl, serve

X, LABELS = normal(50, 5), np.random.default_rng(0).choice(3, 50, p=[0.6, 0.3, 0.1])


def trainer(**options):
    return claret.TrainSession(mlp(), **{"device": "cpu"} | options)


def test_predict_joins_its_batches():
    np.testing.assert_allclose(trainer().predict(X, batch_size=16)["y"], serve(mlp(), {"x": X})[0], atol=1e-6)
    total = claret.Session(model("(float[N, 5] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"), "cpu")
    with pytest.raises(claret.InputError, match="'y' has no row for each sample"):
        total.predict(X, batch_size=16)


@pytest.mark.parametrize(("options", "steps"), [({}, 23), ({"epochs": 2}, 10)])
def test_max_steps_ends_the_run(options, steps):
    seen = []

    class Count(callbacks.Callback):
        def on_step_end(self, progress):
            seen.append(progress.total_steps)

    trainer().fit(X, LABELS, batch_size=10, max_steps=23, callbacks=[Count()], **options)
    assert seen == list(range(1, steps + 1))


@on_numpy_and_opencl
def test_each_group_has_its_own_rate_and_decay(device):
    groups = {"*.bias": {"weight_decay": 0}, "fc2.*": {"lr": 0.5}}
    session = trainer(optimizer=optim.SGD(0.1, weight_decay=0.2, groups=groups), device=device)
    before, gradients = session.weights(), session.gradients(X, LABELS)
    session.step(X, LABELS)
    settings = {"fc1.weight": (0.1, 0.2), "fc1.bias": (0.1, 0), "fc2.weight": (0.5, 0.2), "fc2.bias": (0.1, 0)}
    for name, (lr, decay) in settings.items():
        np.testing.assert_allclose(
            session.weights()[name], before[name] - lr * (gradients[name] + decay * before[name]), atol=1e-6
        )


def test_groups_survive_a_checkpoint():
    session = trainer(optimizer=optim.AdamW(groups={"fc2.*": {"lr": 0.1, "betas": (0.5, 0.6)}}))
    session.step(X, LABELS)
    resumed = claret.TrainSession.load(session.save(), device="cpu")
    assert [resumed.step(X, LABELS) for _ in range(3)] == [session.step(X, LABELS) for _ in range(3)]


@pytest.mark.parametrize(("groups", "message"), [({"head.*": {"lr": 1}}, r"head\.\*"), ({"*": {"rate": 1}}, "'rate'")])
def test_a_group_that_would_do_nothing_is_an_error(groups, message):
    with pytest.raises(claret.InputError, match=message):
        trainer(optimizer=optim.Adam(groups=groups)).step(X, LABELS)


def test_tensorboard_gets_each_step_and_epoch(tmp_path):
    history = trainer().fit(X, LABELS, epochs=2, batch_size=25, callbacks=[callbacks.TensorBoard(tmp_path)])
    (log,), found = tmp_path.iterdir(), {}
    records = log.read_bytes()
    while records:
        (size,) = struct.unpack_from("<Q", records)
        for value in event_pb2.Event.FromString(records[12 : 12 + size]).summary.value:
            found.setdefault(value.tag, []).append(value.simple_value)
        records = records[16 + size :]
    assert len(found["step/loss"]) == 4
    assert found["epoch/loss"] == pytest.approx(history["loss"])


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_metrics_over_the_whole_set_are_scikit_learns(average):
    logits = serve(mlp(), {"x": X})[0]
    settings = {"average": average, "zero_division": 0}
    precision, recall, f1, _ = sklearn_metrics.precision_recall_fscore_support(LABELS, logits.argmax(1), **settings)
    auc = sklearn_metrics.roc_auc_score(LABELS, special.softmax(logits, 1), multi_class="ovr")
    own = metrics.Custom(lambda output, labels: sklearn_metrics.f1_score(labels, output.argmax(1), **settings), "own")
    chosen = [metrics.F1(average), metrics.Precision(average), metrics.Recall(average), metrics.AUC(), own]
    got = trainer().evaluate(X, LABELS, metrics=chosen, batch_size=7)
    assert got == pytest.approx(
        {"loss": got["loss"], "f1": f1, "precision": precision, "recall": recall, "auc": auc, "own": f1}
    )


def test_metrics_of_one_column_are_binary():
    proto = model("(float[N, 5] x) => (float[N, 1] y) { z = MatMul(x, w)  y = Sigmoid(z) }", w=(5, 1))
    scores, truth = serve(proto, {"x": X})[0], (LABELS[:, None] > 0).astype(np.float32)
    session = claret.TrainSession(proto, losses.BinaryCrossEntropy(), device="cpu")
    got = session.evaluate(X, truth, metrics=[metrics.F1(), metrics.AUC()], batch_size=7)
    want = sklearn_metrics.f1_score(truth, scores > 0.5), sklearn_metrics.roc_auc_score(truth, scores)
    assert (got["f1"], got["auc"]) == pytest.approx(want)


@pytest.mark.parametrize("option", ["keep_best", "monitor"])
def test_keep_best_watches_what_it_names(tmp_path, option):
    values = iter([0.2, 0.9, 0.5])

    class Rigged(callbacks.Callback):
        def on_epoch_end(self, progress):
            progress.logs["val_accuracy"] = next(values)
            seen.append(progress.session.weights()["fc1.bias"])

    seen, keeper = [], callbacks.Checkpoint(tmp_path / "best.claret", **{option: "val_accuracy"})
    trainer().fit(X, LABELS, validation=(X, LABELS), metrics=[metrics.Accuracy()], callbacks=[Rigged(), keeper])
    np.testing.assert_array_equal(claret.load(tmp_path / "best.claret").values("fc1.bias"), seen[1])


def test_a_misspelt_event_gets_a_warning():
    class Logger(callbacks.Callback):
        def on_batch_end(self, progress): ...

    with pytest.warns(UserWarning, match=r"Logger\.on_batch_end is no event"):
        trainer().fit(X, LABELS, epochs=1, callbacks=[Logger()])


@pytest.mark.parametrize(
    "pick", [lambda x: x[:, 1:4], lambda x: x[..., ::-2], lambda x: x[:, None, -1], lambda x: x[1].T, lambda x: x.T]
)
def test_tensors_take_slices_as_numpy_does(pick):
    x, values = nn.Input("x", (None, 5, 6)), normal(3, 5, 6)
    np.testing.assert_array_equal(serve(nn.build(x, pick(x)).to_bytes(), {"x": values})[0], pick(values), strict=True)


def test_a_custom_loss_may_call_others():
    own = losses.Custom(lambda output, labels: losses.MSE()(output, labels) + losses.L1()(output[:, :1], labels[:, :1]))
    wanted, y = normal(50, 3), serve(mlp(), {"x": X})[0]
    assert trainer(loss=own).step(X, wanted) == pytest.approx(np.mean((y - wanted) ** 2) + abs(y - wanted)[:, 0].mean())


def test_the_contrastive_loss_is_cross_entropy_over_a_batchs_pairs():
    y = serve(mlp(), {"x": X})[0]
    first, second = np.split(y / np.linalg.norm(y, axis=1, keepdims=True), 2)
    want = -special.log_softmax(first @ second.T * 20, 1).diagonal().mean()
    assert trainer(loss=losses.Contrastive()).step(X) == pytest.approx(want, 1e-5)


@on_numpy_and_opencl
def test_an_optimizer_needs_only_public_names(device):
    class RMSprop(optim.Optimizer):
        def __init__(self, lr, alpha):
            self.lr, self.alpha = lr, alpha

        def moment_names(self):
            return ["square"]

        def update(self, weight, gradient, moments, settings, step):
            square = moments["square"] * settings["alpha"] + gradient**2 * (1 - settings["alpha"])
            return weight - settings["lr"] * gradient / (nn.sqrt(square) + 1e-3), {"square": square}

    session, square = trainer(optimizer=RMSprop(0.01, 0.9), device=device), 0
    for _ in range(2):
        before, gradient = session.weights()["fc1.weight"], session.gradients(X, LABELS)["fc1.weight"]
        square = 0.9 * square + 0.1 * gradient**2
        session.step(X, LABELS)
        np.testing.assert_allclose(
            session.weights()["fc1.weight"], before - 0.01 * gradient / (square**0.5 + 1e-3), atol=1e-6
        )


@pytest.mark.parametrize("data", [X, [X[:25], X[25:]], [{"x": X[:25]}, {"x": X[25:]}]], ids=["array", "list", "dicts"])
def test_fit_takes_batches_without_labels(data):
    session = trainer(loss=losses.Custom(lambda output: nn.mean(output**2)), optimizer=optim.Adam(0.05))
    history = session.fit(data, epochs=5)
    assert history["loss"][-1] < history["loss"][0] / 2


class Foreign:
    """An array of another library, which offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_dlpack_goes_in_and_out():
    session = trainer(device="opencl")
    np.testing.assert_allclose(
        np.from_dlpack(session.run(Foreign(X), on_device=True)["y"]), serve(mlp(), {"x": X})[0], atol=1e-6
    )
    assert session.step({"x": Foreign(X)}, Foreign(LABELS)) == pytest.approx(trainer().step(X, LABELS))
    session.fit(Foreign(X), Foreign(LABELS), epochs=1)


def test_reprs_say_what_an_object_is():
    assert repr(claret.load(mlp())) == "<Model x[N, 5] -> y[N, 3], 66 parameters>"
    session = trainer()
    assert repr(session) == "<TrainSession on numpy, float32: x[N, 5] -> y[N, 3], 66 parameters>"
    history = session.fit(X, LABELS, epochs=2)
    assert repr(history).split()[:2] == ["epoch", "loss"]
    assert f"{history['loss'][-1]:.4g}" in repr(history)


def test_a_notebook_gets_one_bar_that_is_updated_in_place(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "IPython.display", display := mock.Mock(HTML=str))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    trainer().fit(X, LABELS, epochs=1, batch_size=10, progress=True)
    assert display.display.call_count == 1
    assert '<progress value="1" max="5">' in display.display.call_args.args[0]
    printed = capsys.readouterr()
    assert printed.out.startswith("epoch 1/1  loss")
    assert not printed.err


def test_external_data_may_come_from_memory(tmp_path):
    weights = claret.Session(mlp(), "cpu").weights()
    onnx.save(mlp(), tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    contents = (tmp_path / "model.onnx").read_bytes()
    session = claret.Session(claret.load(contents, weights=weights), "cpu")
    np.testing.assert_allclose(session.run(X)["y"], serve(mlp(), {"x": X})[0], atol=1e-6)
    with pytest.raises(claret.ClaretError, match=r"fc2\.bias"):
        claret.load(contents, weights={name: x for name, x in weights.items() if name != "fc2.bias"})
    with pytest.raises(claret.ClaretError, match=r"fc2\.bias"):
        claret.load(contents, weights=weights | {"fc2.bias": normal(4)})


def reshaping():
    text = """(float[1, 2, 3] x) => (float[1, 3, 3] y) {
        r = Reshape(x, flat)  h = MatMul(r, w)  s = Reshape(h, rows)  y = Concat<axis = 1>(token, s)
    }"""
    return model(text, flat=np.int64([1, 6]), w=(6, 6), rows=np.int64([1, 2, 3]), token=(1, 1, 3))


def recurrent():
    text = """(float[1, 2, 3] x) => (float[1, 4] y) {
        t = Transpose<perm = [1, 0, 2]>(x)  all, last = GRU<hidden_size = 4>(t, w, r, , , first)  y = Reshape(last, row)
    }"""
    return model(text, w=(1, 12, 3), r=(1, 12, 4), first=(1, 1, 4), row=np.int64([1, -1]))


@pytest.mark.parametrize(
    ("proto", "x"), [(cnn(1), normal(4, 2, 6, 5)), (reshaping(), normal(4, 2, 3)), (recurrent(), normal(4, 2, 3))]
)
def test_an_export_may_free_the_batch_axis(proto, x):
    free = claret.Session(proto, "cpu").export(dynamic_batch=True)
    onnx.checker.check_model(free, full_check=True)
    want = np.concatenate([serve(proto, {"x": row[None]})[0] for row in x])
    np.testing.assert_allclose(serve(free, {"x": x})[0], want, atol=1e-6, strict=True)


@needs_shared
def test_a_mindspore_file_gets_its_trained_weights_back(tmp_path):
    session = claret.TrainSession.load(source := SHARED / "ms/lenet_train.ms", device="cpu")
    assert session.export(format="ms") == source.read_bytes()
    x = normal(*session.inputs[0].shape)
    session.step(x, np.eye(10, dtype=np.float32)[: len(x)])
    session.export(tmp_path / "tuned.ms")
    (got,), (want,) = (x.values() for x in (claret.Session(tmp_path / "tuned.ms", "cpu").run(x), session.run(x)))
    np.testing.assert_allclose(got, want, atol=1e-6)
    assert (tmp_path / "tuned.ms").read_bytes() != source.read_bytes()
