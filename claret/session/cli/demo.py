"""`claret demo`: the whole job on data that ships with scikit-learn."""

import math
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from claret.errors import ClaretError
from claret.geometry import Array
from claret.runtime.model.files import check_writable, format_for
from claret.session.cli.reports import device_name
from claret.session.core.session import Session
from claret.session.training.callbacks.base import ProgressBar
from claret.session.training.losses.standard import CrossEntropy
from claret.session.training.metrics.per_sample import Accuracy
from claret.session.training.optimizers.standard import Adam
from claret.session.training.session import TrainSession

_TRAINING_DIGITS = 1440  # of 1,797


def run_demo(output: Path | None, epochs: int, device: str | None) -> None:
    if output is not None:
        format_for(output, None)
        check_writable(output)
    random = np.random.default_rng(0)
    images, labels = _digits(random)
    learn, test = slice(_TRAINING_DIGITS), slice(_TRAINING_DIGITS, None)
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        path = output or Path(folder, "digits.onnx")
        with TrainSession(_small_cnn(random), CrossEntropy(), Adam(lr=3e-3), device=device) as trainer:
            print(f"training a small CNN on {_TRAINING_DIGITS} handwritten digits", flush=True)
            trainer.fit(images[learn], labels[learn], epochs, metrics=[Accuracy()], callbacks=[ProgressBar()])
            trainer.export(path)
        with Session(path, device=device) as session:
            accuracy = (session.run(images[test])["logits"].argmax(1) == labels[test]).mean()
        print(f"exported and reloaded {output or path.name} ({path.stat().st_size / 1000:.0f} kB)")
    print(f"held-out accuracy: {accuracy:.1%} of {len(labels[test])} digits")
    print(f"device: {device_name(session)}")
    print(f"time: {time.perf_counter() - began:.1f} s, with any compiling of kernels")


def _digits(random: np.random.Generator) -> tuple[Array, Array]:
    """The UCI optical digits of Alpaydin and Kaynak, shuffled."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise ClaretError("the demo needs scikit-learn's digits: run `pip install scikit-learn`") from error
    pixels, labels = load_digits(return_X_y=True)
    order = random.permutation(len(labels))
    return (pixels[order] / 16).astype(np.float32).reshape(-1, 1, 8, 8), labels[order]


def _small_cnn(random: np.random.Generator) -> onnx.ModelProto:
    def initial(*shape: int) -> Array:
        return random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)

    weights = {"conv1.weight": initial(16, 1, 3, 3), "conv1.bias": np.zeros(16), "conv2.weight": initial(32, 16, 3, 3)}
    statistics = {"bn.scale": np.ones(32), "bn.bias": np.zeros(32), "bn.mean": np.zeros(32), "bn.variance": np.ones(32)}
    weights |= statistics | {"fc.weight": initial(10, 512), "fc.bias": np.zeros(10)}
    nodes = [
        helper.make_node("Conv", ["image", "conv1.weight", "conv1.bias"], ["conv1"], pads=[1] * 4),
        helper.make_node("Relu", ["conv1"], ["relu1"]),
        helper.make_node("Conv", ["relu1", "conv2.weight"], ["conv2"], pads=[1] * 4),
        helper.make_node("BatchNormalization", ["conv2", *statistics], ["bn"]),
        helper.make_node("Relu", ["bn"], ["relu2"]),
        helper.make_node("MaxPool", ["relu2"], ["pool"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["pool"], ["flat"]),
        helper.make_node("Dropout", ["flat"], ["dropped"]),
        helper.make_node("Gemm", ["dropped", "fc.weight", "fc.bias"], ["logits"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 1, 8, 8])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
