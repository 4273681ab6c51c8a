"""How labels line up with an output, in losses and in the metrics beside them."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sklearn_metrics

import claret
from claret import losses, metrics, nn
from tests.support.models import model, normal, serve


def trainer(proto, loss=None):
    return claret.TrainSession(proto, loss, device="cpu")


def linear(columns, end="Identity"):
    return model(f"(float[N, 4] x) => (float[N, {columns}] y) {{ z = MatMul(x, w)  y = {end}(z) }}", w=(4, columns))


def cross_entropy(logits, labels, axis):
    return -np.take_along_axis(special.log_softmax(logits, axis), np.expand_dims(labels, axis), axis).mean()


SQUARE = {  # every axis of the output but the first has 4 elements
    "tokens": (model("(float[N, T, 4] x) => (float[N, T, 4] y) { y = MatMul(x, w) }", w=(4, 4)), -1),
    "fixed-tokens": (
        model("(float[2, 4, 4] x) => (float[2, 4, 4] y) { z = MatMul(x, w)  y = Add(z, b) }", w=(4, 4), b=(4,)),
        -1,
    ),
    "transposed": (
        model(
            "(float[N, 4, 4] x) => (float[N, 4, 4] y) { z = MatMul(x, w)  y = Transpose<perm = [0, 2, 1]>(z) }",
            w=(4, 4),
        ),
        1,
    ),
    "convolution": (model("(float[N, 4, T] x) => (float[N, 4, T] y) { y = Conv(x, w) }", w=(4, 4, 1)), 1),
    "channels-last": (
        model(
            """(float[N, 4, 2, 2] x) => (float[N, 4, 4, 4] y) {
                c = Conv(x, w)  r = Resize<mode = "linear">(c, "", scales)  y = Transpose<perm = [0, 2, 3, 1]>(r)
            }""",
            w=(4, 4, 1, 1),
            scales=np.float32([1, 1, 2, 2]),
        ),
        -1,
    ),
}


@pytest.mark.parametrize("is_one_hot", [False, True])
@pytest.mark.parametrize(("proto", "axis"), SQUARE.values(), ids=SQUARE)
def test_the_model_shows_the_class_axis_where_two_fit_the_labels(proto, axis, is_one_hot):
    x = normal(2, *(extent.dim_value or 4 for extent in proto.graph.input[0].type.tensor_type.shape.dim[1:]))
    (logits,) = serve(proto, {"x": x})
    labels = np.random.default_rng(0).integers(4, size=logits.shape[:-1])
    given = np.moveaxis(np.eye(4)[labels], -1, axis) if is_one_hot else labels
    want = {"loss": cross_entropy(logits, labels, axis), "accuracy": (logits.argmax(axis) == labels).mean()}
    assert trainer(proto).evaluate(x, given, [metrics.Accuracy()]) == pytest.approx(want, rel=1e-5)
    inside = trainer(proto, losses.Custom(lambda y, labels: losses.CrossEntropy()(y, labels)))
    assert inside.evaluate(x, given, [metrics.Accuracy()]) == pytest.approx(want, rel=1e-5)


def test_an_earlier_batch_shows_the_class_axis_and_with_nothing_to_show_it_the_batch_is_refused():
    session = trainer(model("(float[N, A, B] x) => (float[N, A, B] y) { y = Mul(x, w) }", w=np.ones(1, np.float32) * 1))
    x, labels = normal(2, 4, 4), np.arange(8).reshape(2, 4) % 3
    with pytest.raises(claret.InputError, match="pass axis=1 or axis=-1"):
        session.evaluate(x, labels)
    session.evaluate(x[:, :3], labels[:, :3])
    assert session.evaluate(x, labels)["loss"] == pytest.approx(cross_entropy(x, labels, -1), rel=1e-5)


X, VALUES = normal(8, 4), normal(8, seed=1)
(COLUMN,) = serve(linear(1), {"x": X})


@pytest.mark.parametrize("labels", [VALUES, VALUES[:, None]], ids=["flat", "column"])
@pytest.mark.parametrize("pick", [lambda y: y, lambda y: y[:, 0]], ids=["whole", "indexed"])
def test_a_custom_loss_and_metric_take_a_label_for_each_sample_in_either_shape(pick, labels):
    def squares(y, labels):
        return (pick(y) - labels) ** 2

    got = trainer(linear(1), losses.Custom(squares)).evaluate(X, labels, [metrics.Custom(squares)])
    assert list(got.values()) == pytest.approx([np.mean((COLUMN[:, 0] - VALUES) ** 2)] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("columns", "labels", "function"),
    [
        (8, VALUES, lambda y, labels: nn.mean(abs(y - labels))),
        (3, VALUES[:, None], lambda y, labels: y - 2 * labels),
        (1, normal(8, 2), lambda y, labels: nn.mean(y - labels[:, 0])),
    ],
)
def test_a_custom_loss_does_not_broadcast_its_labels(columns, labels, function):
    with pytest.raises(claret.InputError, match="would broadcast the labels"):
        trainer(linear(columns), losses.Custom(function)).step(X, labels)


def test_a_custom_loss_may_give_its_labels_axes_and_mask_them():
    labels, (y,) = np.where(VALUES > 0, VALUES, -999), serve(linear(3), {"x": X})

    def masked(y, labels):
        return (y - labels[:, None]) ** 2 * (labels[:, None] != -999)

    assert trainer(linear(3), losses.Custom(masked)).step(X, labels) == pytest.approx(
        masked(y, labels).mean(), rel=1e-5
    )


@pytest.mark.parametrize("end", ["Identity", "Sigmoid"])
@pytest.mark.parametrize("columns", [1, 3])
def test_metrics_know_where_a_binary_loss_has_its_threshold(columns, end):
    x, truth = normal(40, 4), normal(40, columns, seed=3) > 0
    answers = serve(linear(columns), {"x": x})[0] > 0
    got = trainer(linear(columns, end), losses.BCEWithLogits()).evaluate(x, truth, [metrics.Accuracy(), metrics.F1()])
    f1 = sklearn_metrics.f1_score(truth, answers, average="binary" if columns == 1 else "macro")
    assert (got["accuracy"], got["f1"]) == pytest.approx(((answers == truth).mean(), f1))


def test_a_column_with_no_label_and_no_answer_does_not_lower_a_score():
    x = np.float32([[1, -1, -1], [-1, 1, -1]])
    session = trainer(
        model("(float[N, 3] x) => (float[N, 3] y) { y = Mul(x, w) }", w=np.float32([1, 2, 3])), losses.BCEWithLogits()
    )
    assert session.evaluate(x, x > 0, [metrics.F1()])["f1"] == 1


@pytest.mark.parametrize("ignored", [-100, 0, 255])
def test_metrics_leave_out_the_labels_that_the_loss_ignores(ignored):
    x, labels = normal(40, 4), np.random.default_rng(0).choice([ignored, 1, 2], 40)
    chosen = [metrics.Accuracy(), metrics.TopKAccuracy(2), metrics.F1(), metrics.Recall(), metrics.AUC()]
    got = trainer(linear(3), losses.CrossEntropy(ignore_index=ignored)).evaluate(x, labels, chosen)
    kept = labels != ignored
    assert got == pytest.approx(trainer(linear(3)).evaluate(x[kept], labels[kept], chosen), rel=1e-5)
