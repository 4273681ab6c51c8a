"""`claret demo`: the whole job on data that ships with scikit-learn."""

import tempfile
import time
from pathlib import Path

import numpy as np

from claret.errors import ClaretError
from claret.geometry import Array
from claret.runtime.model.files import check_writable, format_for
from claret.runtime.model.model import Model
from claret.session.cli.reports import device_name
from claret.session.core.session import Session
from claret.session.nn.functions import flatten, relu
from claret.session.nn.graph import Input, build
from claret.session.nn.layers import BatchNorm, Conv2d, Dense, Dropout, MaxPool2d, Sequential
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
    images, labels = _digits()
    learn, test = slice(_TRAINING_DIGITS), slice(_TRAINING_DIGITS, None)
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        path = output or Path(folder, "digits.onnx")
        with TrainSession(_small_cnn(), CrossEntropy(), Adam(lr=3e-3), device=device) as trainer:
            print(f"training a small CNN on {_TRAINING_DIGITS} handwritten digits", flush=True)
            trainer.fit(images[learn], labels[learn], epochs, metrics=[Accuracy()], callbacks=[ProgressBar()])
            trainer.export(path)
        with Session(path, device=device) as session:
            accuracy = (session.run(images[test])["logits"].argmax(1) == labels[test]).mean()
        print(f"exported and reloaded {output or path.name} ({path.stat().st_size / 1000:.0f} kB)")
    print(f"held-out accuracy: {accuracy:.1%} of {len(labels[test])} digits")
    print(f"device: {device_name(session)}")
    print(f"time: {time.perf_counter() - began:.1f} s, with any compiling of kernels")


def _digits() -> tuple[Array, Array]:
    """The UCI optical digits of Alpaydin and Kaynak, shuffled."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise ClaretError("the demo needs scikit-learn's digits: run `pip install scikit-learn`") from error
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return (pixels[order] / 16).astype(np.float32).reshape(-1, 1, 8, 8), labels[order]


def _small_cnn() -> Model:
    image = Input("image", (None, 1, 8, 8))
    network = Sequential(
        Conv2d(16, 3, padding=1),
        relu,
        Conv2d(32, 3, padding=1, bias=False),
        BatchNorm(),
        relu,
        MaxPool2d(2),
        flatten,
        Dropout(0.5),
        Dense(10),
    )
    return build(image, {"logits": network(image)})
