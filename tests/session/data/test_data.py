"""claret.data, reading ahead, and `claret run` in batches."""

import json
import threading

import numpy as np
import pytest
from PIL import Image

import claret
from claret.session.serving import batching
from claret.session.training.fit.batches import Samples
from tests.support.models import folded_cnn, mlp, model, normal, serve


def write_class(folder, color, suffix=".png", count=4):
    folder.mkdir(parents=True)
    for at in range(count):
        Image.new("RGB", (8, 8), color).save(folder / f"{at}{suffix}", "PNG" if not suffix else None)


def everything(data):
    inputs, labels = data.take(np.arange(len(data)))
    return next(iter(inputs.values())), labels


def test_an_image_folder_trains_and_its_preparation_stays_with_the_model(tmp_path):
    for color in "red", "lime", "blue":
        write_class(tmp_path / color, color)
    data = claret.data.ImageFolder(tmp_path, folded_cnn(), mean=0.5, std=0.25, classes=["red", "lime", "blue"])
    pixels, labels = everything(data)
    np.testing.assert_array_equal(pixels[:, :, 0, 0], np.eye(3)[labels] * 4 - 2)
    session = claret.TrainSession(folded_cnn(), optimizer=claret.optim.Adam(0.02), device="cpu")
    session.fit(data, epochs=60)
    again = claret.data.ImageFolder(tmp_path, session.export())
    np.testing.assert_array_equal(everything(again)[0], pixels)
    assert again.classes == ["red", "lime", "blue"]
    assert serve(session.export(), {"r0": pixels})[0].argmax(1).tolist() == everything(again)[1].tolist()


def test_linked_classes_and_every_format_of_pillow_are_found(tmp_path):
    for suffix in ".ppm", ".TGA", ".pcx", "":
        write_class(tmp_path / "data" / f"as{suffix}", "red", suffix)
    write_class(tmp_path / "elsewhere", "blue")
    (tmp_path / "data" / "linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "data")
    data = claret.data.ImageFolder(tmp_path / "data", folded_cnn())
    assert (len(data.classes), np.bincount(data.labels).tolist()) == (5, [4] * 5)
    (tmp_path / "data" / "gone").symlink_to(tmp_path / "nowhere")
    with pytest.warns(UserWarning, match=r"no classes: \['gone'\]"):
        claret.data.ImageFolder(tmp_path / "data", folded_cnn())


@pytest.mark.parametrize(("channels", "last"), [(1, False), (3, False), (1, True), (3, True)])
def test_the_first_convolution_tells_the_channels(tmp_path, channels, last):
    write_class(tmp_path / "red", "red")
    first = "Transpose<perm = [0, 3, 1, 2]>(x)" if last else "Identity(x)"
    text = f"(float[A, B, C, D] x) => (float[A, 2, E, F] y) {{ t = {first} s = Mul(t, two) y = Conv(s, w) }}"
    network = model(text, two=np.float32(2), w=(2, channels, 3, 3))
    pixels, _ = everything(claret.data.ImageFolder(tmp_path, network, image_size=5))
    assert pixels.shape == ((4, 5, 5, channels) if last else (4, channels, 5, 5))


def test_a_table_is_read_by_the_columns_that_the_model_records(tmp_path):
    (tmp_path / "data.csv").write_text("ID;Kind;e;d;c;b;a\n7;no;5;4;3;2;1,5\n8;Yes;0;0;0;0;0\n")
    metadata = {"claret.columns": json.dumps(list("abcde")), "claret.classes": json.dumps(["yes", "no", "maybe"])}
    data = claret.data.Table(tmp_path / "data.csv", claret.load(mlp()).with_metadata(metadata), "kind")
    rows, labels = everything(data)
    assert (rows[0].tolist(), labels.tolist()) == ([1.5, 2, 3, 4, 5], [1, 0])


def test_batches_are_read_beside_the_step_and_an_error_comes_at_its_turn():
    class Slow(Samples):
        def __len__(self):
            return 4

        def is_thread_safe(self):
            return True

        def take(self, rows):
            if rows[0] == 1:
                second_begun.set()
            if rows[0] == 3:
                raise claret.InputError("damaged")
            return normal(1, 5), np.array([0])

    class Watcher(claret.callbacks.Callback):
        def on_step_begin(self, progress):
            steps.append(second_begun.wait(30))

    second_begun, steps = threading.Event(), []
    with pytest.raises(claret.InputError, match="damaged"):
        claret.TrainSession(mlp(), device="cpu").fit(Slow(), batch_size=1, shuffle=False, callbacks=[Watcher()])
    assert steps == [True] * 3


@pytest.mark.parametrize(
    ("node", "is_split"), [("Relu(x)", True), ("Softmax<axis = 0>(x)", False), ("CumSum(x, zero)", False)]
)
def test_rows_run_in_batches_only_where_they_are_independent(node, is_split):
    network, x = model(f"(float[N, 3] x) => (float[N, 3] y) {{ y = {node} }}", zero=np.int64(0)), normal(5000, 3)
    session = claret.Session(network, "cpu")
    parts = [session.run(batching.take({"x": x}, rows))["y"] for rows in batching.split(session, {"x": x})]
    np.testing.assert_allclose(np.concatenate(parts), serve(network, {"x": x})[0], atol=1e-3)
    assert len(parts[0]) == (1024 if is_split else 5000)


def test_a_row_with_a_nan_gets_no_class(command):
    claret.load(mlp()).with_metadata({"claret.classes": json.dumps(["cat", "dog", "emu"])}).save("model.onnx")
    np.save("x.npy", np.float32([[1] * 5, [np.nan] * 5]))
    _, printed = command("run model.onnx --input x.npy --device cpu")
    assert sum(printed.count(name) for name in ("cat", "dog", "emu")) == 1
    assert "NaN" in printed
