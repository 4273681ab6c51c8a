"""MindSpore Lite files, built here from the schema and checked against numpy, and then the makers' own."""

import contextlib
import math
import random

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, softmax

import claret
from claret.session.core.samples import sample_inputs
from tests.support import TRIALS
from tests.support import mindspore as ms
from tests.support.models import SHARED, needs_shared, normal, serve

FOLDER = SHARED / "ms"
X, WEIGHT, BIAS, CLASSES = normal(6, 5), normal(3, 5), normal(3), np.int32([0, 1, 2, 2, 1, 0])
LR, MOMENTUM, STEPS_MADE = 0.05, 0.9, 4


def windows(x, size, stride, pads=((0, 0), (0, 0))):
    """Of NHWC images, with the window's two axes last."""
    return sliding_window_view(np.pad(x, [(0, 0), *pads, (0, 0)]), size, (1, 2))[:, ::stride, ::stride]


def image_network():
    """The file, its inputs, and its outputs by numpy. So are the networks below."""
    graph, x = ms.Graph(), normal(2, 10, 8, 3)
    full, bias, depthwise, dense = normal(4, 3, 3, 3), normal(4), normal(4, 3, 2, 1), normal(5, 24) / 9
    scale, shift, mean, variance = (normal(4, seed=seed) ** 2 + 0.5 for seed in range(4))
    y = graph.input("x", x.shape)
    y = graph.node(
        "Conv2DFusion", y, full, bias, kernel_size=[3, 3], stride=[2, 2], pad_mode=ms.SAME, activation=ms.RELU6
    )
    want = (np.einsum("nhwcij,oijc->nhwo", windows(x, (3, 3), 2, [(0, 1), (0, 1)]), full) + bias).clip(0, 6)
    y = graph.node("Conv2DFusion", y, depthwise, kernel_size=[3, 2], pad_list=[2, 1, 0, 1], group=4)
    want = np.einsum("nhwcij,cij->nhwc", windows(want, (3, 2), 1, [(2, 1), (0, 1)]), depthwise[..., 0])
    y = graph.node("FusedBatchNorm", y, scale, shift, mean, variance, epsilon=0.1)
    want = (want - mean) / np.sqrt(variance + 0.1) * scale + shift
    y = graph.node("Activation", y, activation=ms.HSWISH)
    want = want * (want + 3).clip(0, 6) / 6
    pooled, want_pooled = graph.node("AvgPoolFusion", y, is_global=True), want.mean((1, 2), keepdims=True)
    y = graph.node("MaxPoolFusion", y, kernel_size=[2, 2], strides=[2, 2], pad_mode=ms.VALID)
    y = graph.node("Flatten", graph.node("Transpose", y, np.int32([0, 3, 1, 2])))
    want = windows(want, (2, 2), 2).max((4, 5)).transpose(0, 3, 1, 2).reshape(2, -1)
    y = graph.node("Softmax", graph.node("FullConnection", y, dense), axis=[1])
    return graph.to_bytes(y, pooled), {"x": x}, [softmax(want @ dense.T, 1), want_pooled]


def token_network():
    graph, ids = ms.Graph(), np.int32([[3, 0, 6], [1, 1, 5]])
    table, places, gain, shift = normal(7, 4).astype("f2"), normal(3, 4), normal(4), normal(4, seed=1)
    y = graph.node("Gather", table, graph.input("ids", ids.shape, "int32"), np.int32([0]))
    y = graph.node("AddFusion", y, places, activation=ms.TANH)
    want = np.tanh(table[ids] + places)
    y = graph.node("LayerNormFusion", y, gain, shift, begin_norm_axis=-1, epsilon=0.01)
    want = (want - want.mean(2, keepdims=True)) / np.sqrt(want.var(2, keepdims=True) + 0.01) * gain + shift
    y = graph.node("Activation", graph.node("MatMulFusion", y, y, transpose_b=True), activation=ms.GELU)
    want = want @ want.swapaxes(1, 2)
    want = want * (1 + erf(want / math.sqrt(2))) / 2
    y = graph.node("PadFusion", y, np.int32([[0, 0], [1, 0], [0, 2]]), constant_value=0.5)
    want = np.pad(want, [(0, 0), (1, 0), (0, 2)], constant_values=0.5)
    y = graph.node(
        "StridedSlice", y, *np.int32([[1, 2, 1], [0, 3, 5], [1, 1, 2]]), begin_mask=1, end_mask=1, shrink_axis_mask=2
    )
    y = graph.node("Concat", y, graph.node("ReduceFusion", y, np.int32([1]), keep_dims=True, mode=1), axis=1)
    want = np.concatenate([want[:, 2, 1::2], want[:, 2, 1::2].max(1, keepdims=True)], 1)
    return graph.to_bytes(graph.node("Reshape", y, np.int32([-1]))), {"ids": ids}, [want.ravel()]


def quantized_network():
    graph, values, scales = ms.Graph(), np.int8(WEIGHT * 30), [(0.01, 0), (0.02, 5), (0.04, -7)]
    y = graph.node("FullConnection", graph.input("x", X.shape), graph.stored(values, "w", scales), BIAS, has_bias=True)
    y = graph.node("Activation", y, activation=ms.LEAKY_RELU, alpha=0.25)
    want = (
        X @ np.array([(row.astype(float) - zero) * scale for row, (scale, zero) in zip(values, scales, strict=True)]).T
        + BIAS
    )
    return graph.to_bytes(y), {"x": X}, [np.maximum(want, want / 4)]


def training_file(loss, optimizer):
    """A dense layer whose weight has had some steps, and whose bias has no optimizer."""
    graph, one_hot, loss_name = ms.Graph(), (6, 3), "Default/_loss_fn/"
    weight = graph.stored(WEIGHT, "fc.weight")
    y = graph.node("MatMulFusion", graph.input("x", X.shape), weight, transpose_b=True)
    y = graph.node("BiasAdd", y, graph.stored(BIAS, "fc.bias"), name="scores", shape=one_hot)
    if loss == "sparse":
        end = graph.node("SparseSoftmaxCrossEntropyWithLogits", y, graph.input("labels", [6], "int32"), name=loss_name)
    elif loss == "one-hot":
        each = graph.node("SoftmaxCrossEntropyWithLogits", y, graph.input("labels", one_hot), name=loss_name)
        end = graph.node("ReduceFusion", each, np.int32([0]))
    else:
        each = graph.node("Abs", graph.node("SubFusion", y, graph.input("labels", one_hot), name=loss_name))
        end = graph.node("ReduceFusion", each, np.int32([0, 1]))
    gradient = graph.node("BiasAddGrad", y, name="Gradients/unused")
    lr, momentum, first, second = np.float32(LR), np.float32(MOMENTUM), WEIGHT / 3, WEIGHT**2
    if optimizer == "Adam":
        powers = np.float32([MOMENTUM, 0.99]) ** (STEPS_MADE + 1)
        graph.node("Adam", weight, first, second, *powers, lr, momentum, np.float32(0.99), np.float32(0.01), gradient)
    elif optimizer == "ApplyMomentum":
        graph.node("ApplyMomentum", weight, first, lr, gradient, momentum)
    else:
        graph.node("SGD", weight, gradient, lr, first, momentum, np.float32(0), weight_decay=0.1)
    return graph.to_bytes(end)


def weight_after_a_step(optimizer, gradient):
    first, second, step = WEIGHT / 3, WEIGHT**2, STEPS_MADE + 1
    if optimizer != "Adam":
        return WEIGHT - LR * (MOMENTUM * first + gradient + (0.1 * WEIGHT if optimizer == "SGD" else 0))
    first, second = MOMENTUM * first + (1 - MOMENTUM) * gradient, 0.99 * second + 0.01 * gradient**2
    return WEIGHT - LR * math.sqrt(1 - 0.99**step) / (1 - MOMENTUM**step) * first / (np.sqrt(second) + 0.01)


@pytest.mark.parametrize("network", [image_network, token_network, quantized_network])
def test_a_file_runs_and_converts_to_what_numpy_computes(network, command, tmp_path):
    contents, inputs, outputs = network()
    (tmp_path / "net.ms").write_bytes(contents)
    assert command("convert net.ms out.onnx")[0] == 0
    onnx.checker.check_model("out.onnx")
    for results in claret.Session(contents, "cpu").run(inputs).values(), serve("out.onnx", inputs):
        for got, want in zip(results, outputs, strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, 1e-4, 1e-5)


@pytest.mark.parametrize("loss", ["sparse", "one-hot", "l1"])
@pytest.mark.parametrize("optimizer", ["Adam", "ApplyMomentum", "SGD"])
def test_a_training_file_goes_on_with_its_loss_and_moments(loss, optimizer):
    session, one_hot = claret.TrainSession.load(training_file(loss, optimizer), "cpu"), np.eye(3)[CLASSES]
    scores, labels = X @ WEIGHT.T + BIAS, CLASSES if loss == "sparse" else one_hot
    if loss == "l1":
        value, slopes = np.abs(scores - one_hot).mean(), np.sign(scores - one_hot) / scores.size
    else:
        value, slopes = -np.log(softmax(scores, 1)[one_hot == 1]).mean(), (softmax(scores, 1) - one_hot) / len(X)
    assert session.step(X, labels) == pytest.approx(value, rel=1e-5)
    weight = weight_after_a_step(optimizer, slopes.T @ X)
    for tuned in session, claret.Session(session.export(format="ms"), "cpu"):
        np.testing.assert_allclose(tuned.run(X)["scores"], X @ weight.T + BIAS, 1e-5, 1e-5)
    assert claret.TrainSession.load(session.save(), "cpu").step(X, labels) == session.step(X, labels)


def test_what_cannot_be_taken_over_is_named():
    with pytest.raises(claret.ModelError, match="no loss node"):
        claret.TrainSession.load(training_file("l1", "Adam"), loss_names=["nothing"])
    with pytest.raises(claret.ModelError, match="is for inference"):
        claret.TrainSession.load(quantized_network()[0])
    graph = ms.Graph()
    with pytest.raises(claret.ModelError, match=r"does not support: LRN \('norm'\)"):
        claret.load(graph.to_bytes(graph.node("LRN", graph.input("x", [1, 2, 2, 3]), name="norm")))


def test_damage_is_a_model_error_or_a_load():
    files, choose, refused = [image_network()[0], training_file("l1", "Adam")], random.Random(0), 4 * TRIALS
    for trial in range(4 * TRIALS):
        whole = choose.choice(files)
        damaged = bytearray(whole[: choose.randrange(1, len(whole))] if trial % 8 == 0 else whole)
        damaged[choose.randrange(len(damaged))] ^= 1 << choose.randrange(8)
        with contextlib.suppress(claret.ModelError):
            claret.load(damaged)
            refused -= 1
    assert 50 < refused < 4 * TRIALS


@needs_shared
@pytest.mark.parametrize("name", ["lenet_tod", "mix_lenet_tod", "conv_train_model", "xiaoyi_train_codegen"])
def test_a_published_file_converts_and_lowers_its_loss(name, command):
    session = claret.TrainSession.load(FOLDER / f"{name}.ms", "cpu")
    inputs = sample_inputs(session.model)
    (got,) = claret.Session(FOLDER / f"{name}.ms", "cpu").run(inputs).values()
    assert command(f"convert {FOLDER / name}.ms out.onnx")[0] == 0
    np.testing.assert_allclose(got, *serve("out.onnx", inputs), 1e-4, 1e-5)
    labels = np.arange(len(got)) % 10 if "tod" in name else np.eye(*got.shape).clip(0 if "conv" in name else 0.3)
    history = [session.step(inputs, labels) for _ in range(12)]
    assert history[-1] < history[0]


@needs_shared
def test_the_published_results_hold():
    data = np.load(FOLDER / "ml_face_isface.npz")
    np.testing.assert_allclose(
        *claret.Session(FOLDER / "ml_face_isface.ms").run(data["x"]).values(), data["output"], 0, 1e-6
    )
    data, session = np.load(FOLDER / "lenet_train.npz"), claret.TrainSession.load(FOLDER / "lenet_train.ms", "cpu")
    session.step(data["train_x"], data["train_labels"])
    np.testing.assert_allclose(*session.run(data["x"]).values(), data["output_after_one_step"], 0, 2e-6)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"\x18\0\0\0MSL1", "1.1 and older"),
        (b"\xd8\x5e\x3a\x7f", "encrypted"),
        (b"\x18\0\0\0TFL3", "TFLite"),
        (b"\xff\0\0\0MSL2", "cut short"),
    ],
)
def test_other_files_say_what_they_are(start, message):
    with pytest.raises(claret.ModelError, match=message):
        claret.load(start + bytes(40))
