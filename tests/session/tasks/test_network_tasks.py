"""A network's head, loss, scaling and answers follow from what it states and from its labels."""

import csv
import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy import special

import claret
from claret import nn
from claret.session.tasks.kinds import table
from claret.session.tasks.kinds.elementwise import Elementwise
from claret.session.tasks.kinds.prediction import Prediction
from tests.support.models import model, normal, serve

X = normal(200, 4)
COLOURS = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


def save_network(shape, *layers, output="y"):
    x = nn.Input("x", (None, *shape))
    nn.build(x, {output: nn.Sequential(*layers)(x)}).save("m.onnx")


def save_mlp(inputs, outputs, *ending):
    save_network((inputs,), nn.Dense(16), nn.relu, nn.Dense(outputs), *ending)


def save_colour_classifier(**config):
    """Its outputs are red, green and blue."""
    text = "(float[N, 3, 8, 8] x) => (float[N, 3] y) { p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm(f, w, b) }"
    Path("hub").mkdir()
    onnx.save(model(text, w=np.eye(3, dtype="f") * 2, b=np.zeros(3, "f")), "hub/model.onnx")
    Path("hub/config.json").write_text(json.dumps(config))


def save_images(colour_by_class, root="photos"):
    for name, colour in colour_by_class.items():
        Path(root, name).mkdir(parents=True)
        for at in range(2):
            Image.new("RGB", (8, 8), colour).save(Path(root, name, f"{at}.png"))


def save_table(header, *columns):
    np.savetxt("d.csv", np.column_stack(columns), "%s", ",", header=header, comments="")


def train(data, source="m.onnx", **options):
    return claret.train(source, data, progress=False, validation_share=0, **options)


def served(x, path="tuned.onnx"):
    return serve(Path(path), {"x": np.float32(x)})[0]


def classes():
    return json.loads(claret.load("tuned.onnx").metadata["claret.classes"])


def test_python_and_the_command_write_the_same_file(command):
    save_mlp(4, 3)
    np.savez("d.npz", x=X, labels=X[:, :3].argmax(1))
    assert not command("train m.onnx --data d.npz --schedule cosine --max-steps 9 --output theirs.onnx")[0]
    claret.train("m.onnx", "d.npz", claret.TrainOptions(schedule="cosine"), max_steps=9)
    assert Path("tuned.onnx").read_bytes() == Path("theirs.onnx").read_bytes()


@pytest.mark.parametrize(
    ("options", "words"), [({"epoch": 1}, "'epochs'"), ({"epochs": 0}, "at least 1"), ({"loss": "hinge"}, "'mse'")]
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(claret.InputError, match=words):
        claret.train("m.onnx", "d.npz", **options)


@pytest.mark.parametrize("folders", [dict(zip(COLOURS, COLOURS, strict=True)), {"1": "green", "2": "blue"}])
def test_more_training_keeps_and_states_each_outputs_meaning(command, folders):
    save_colour_classifier(id2label=dict(enumerate(COLOURS)))
    save_images(folders)
    assert ": blue (" in command("run hub --input photos")[1]
    assert train("photos", "hub", replace_head=False, max_steps=1)["accuracy"] == [1]
    assert classes() == COLOURS


def test_a_new_class_follows_the_known_ones_whose_weights_stay():
    save_colour_classifier(id2label=dict(enumerate(COLOURS)))
    save_images({name: name for name in ("black", "blue", "red")})
    with pytest.raises(claret.InputError, match="--replace-head"):
        train("photos", "hub")
    train("photos", "hub", replace_head=True, lr=1e-9)
    x = normal(2, 3, 8, 8)
    np.testing.assert_allclose(served(x)[:, :3], served(x, "hub/model.onnx"), atol=1e-5)
    assert classes() == [*COLOURS, "black"]


def test_numbered_folders_may_be_outputs_or_classes_of_their_own():
    save_colour_classifier(id2label=dict(enumerate(COLOURS)))
    save_images({"1": "green", "2": "blue"})
    with pytest.raises(claret.InputError, match="--no-replace-head"):
        train("photos", "hub")
    train("photos", "hub", replace_head=True)
    assert classes() == ["1", "2"]


def test_a_folders_own_split_is_held_out():
    save_colour_classifier()
    for split in "train", "val":
        save_images({name: name for name in COLOURS}, f"photos/{split}")
    assert "val_accuracy" in train("photos", "hub")
    assert classes() == sorted(COLOURS)


@pytest.mark.parametrize(
    ("labels", "each"),
    [
        (X[:, :3].argmax(1), lambda y, to: -special.log_softmax(y, 1)[range(len(y)), to]),
        (np.eye(3)[X[:, :3].argmax(1)], lambda y, to: -(special.log_softmax(y, 1) * to).sum(1)),
        (X[:, :3] > 0, lambda y, to: np.logaddexp(0, y) - to * y),
        (X[:, 0] > 0, lambda y, to: np.logaddexp(0, y[:, 0]) - to * y[:, 0]),
        (X[:, :3], lambda y, to: (y - to) ** 2),
    ],
)
def test_the_loss_follows_from_the_labels(labels, each):
    save_mlp(4, 1 if labels.shape == (200,) and labels.dtype == bool else 3)
    np.savez("d.npz", x=X, labels=labels)
    loss = train("d.npz", epochs=1, batch_size=200)["loss"][0]
    assert loss == pytest.approx(each(served(X, "m.onnx"), labels).mean(), rel=1e-4)


@pytest.mark.parametrize(("outputs", "labels"), [(1, np.arange(200) % 5), (3, 1900 + np.arange(200))])
def test_whole_numbers_that_could_mean_two_things_stop_the_job(outputs, labels):
    save_mlp(4, outputs)
    np.savez("d.npz", x=X, labels=labels)
    with pytest.raises(claret.InputError, match=r"cross-entropy.*mse"):
        train("d.npz")


def test_several_labels_lose_the_softmax_and_are_answered_by_name(command):
    save_mlp(4, 3, nn.softmax)
    save_table("a,b,c,d,p,q,r", X, X[:, :3] > 0)
    with pytest.raises(claret.InputError, match="--replace-head"):
        train("d.csv", label=["p", "q", "r"])
    train("d.csv", label="p,q,r", replace_head=True, lr=0.05, epochs=6)
    assert np.mean((served(X) > 0) == (X[:, :3] > 0)) > 0.9
    assert not command("run tuned.onnx --input d.csv --output answers.csv")[0]
    with Path("answers.csv").open() as file:
        scores = [[float(row[f"score_{name}"]) for name in "pqr"] for row in csv.DictReader(file)]
    np.testing.assert_allclose(scores, special.expit(served(X)), atol=1e-5)


@pytest.mark.parametrize("ending", [[], [nn.sigmoid]])
def test_one_output_serves_two_names(command, ending):
    save_mlp(4, 1, *ending)
    save_table("a,b,c,d,label", X, np.where(X[:, 0] > 0, "yes", "no"))
    train("d.csv", lr=0.05)
    yes = served(X[:1]).item() if ending else special.expit(served(X[:1]).item())
    want = f"yes ({yes:.1%})" if X[0, 0] > 0 else f"no ({1 - yes:.1%})"
    assert command("run tuned.onnx --input d.csv")[1].startswith(f"row 1: {want}")


def test_raw_columns_and_targets_are_scaled_inside_the_model():
    x = X * [50, 20, 0.001, 0] + [150, 1990, 0, 7]
    price = x @ [2000, 1000, -1e7, 0]
    save_mlp(4, 1)
    save_table("a,b,c,d,price", x, price)
    train("d.csv", label="price", lr=0.02, epochs=10)
    assert np.mean((served(x)[:, 0] - price) ** 2) < price.var() / 20
    train("d.csv", "tuned.onnx", label="price", output="again.onnx", max_steps=1)
    first, second = (claret.load(name) for name in ("tuned.onnx", "again.onnx"))
    assert len(first.structure.ops) == len(second.structure.ops)
    np.testing.assert_allclose(second.values("claret.input_mean"), x.mean(0), rtol=1e-5)
    save_table("a,b,c,d,label", x, np.where(X[:, 0] > 0, "large", "small"))
    assert train("d.csv", "again.onnx", replace_head=True, lr=0.02, epochs=5)["accuracy"][-1] > 0.9


def test_pixels_that_are_nearly_always_0_are_not_taken_for_a_raw_column():
    save_mlp(4, 3)
    np.savez("d.npz", x=X * [1, 1, 1, 0] + np.eye(200, 4, 3) / 255, labels=X[:, :3].argmax(1))
    train("d.npz", max_steps=1)
    assert onnx.load("tuned.onnx").graph.node == onnx.load("m.onnx").graph.node


def test_scattered_class_numbers_get_an_output_each():
    save_mlp(4, 3)
    np.savez("d.npz", x=X, labels=np.where(X[:, 0] > 0, 10**9, 7))
    train("d.npz", replace_head=True, max_steps=1)
    assert (classes(), served(X).shape) == (["7", "1000000000"], (200, 2))


def test_a_model_that_knows_its_raw_columns_is_not_scaled():
    x = X * 50 + 150
    save_mlp(4, 1)
    np.savez("d.npz", x=x, labels=served(x, "m.onnx") + normal(200, 1))
    train("d.npz", lr=1e-9)
    np.testing.assert_allclose(served(x), served(x, "m.onnx"), atol=1e-2)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(8, 4, stride=4), nn.relu, nn.global_avg_pool, nn.Dense(10)],
        [nn.global_avg_pool, nn.Dense(16), lambda x: x + nn.Dense(16)(x), nn.LayerNorm()],
        [nn.Conv2d(8, 4, stride=2), nn.relu],
    ],
    ids=["patches", "residual", "feature map"],
)
def test_a_backbone_with_named_sides_gets_a_head(layers):
    save_network((3, None, None), *layers)
    save_images({name: name for name in COLOURS})
    train("photos", replace_head=True, image_size=8, max_steps=1)
    assert served(normal(2, 3, 8, 8)).shape == (2, 3)


@pytest.mark.parametrize("as_labels", [lambda x: x.argmax(1), lambda x: x > 0, lambda x: x])
def test_a_head_for_each_pixel_is_replaced(as_labels):
    x = normal(8, 3, 4, 4)
    save_network((3, 4, 4), nn.Conv2d(8, 1), nn.relu, nn.Conv2d(10, 1))
    np.savez("d.npz", x=x, labels=as_labels(x))
    train("d.npz", replace_head=True, max_steps=1)
    assert served(x).shape == x.shape


def test_an_output_for_each_time_step_keeps_its_free_length():
    onnx.save(model("(float[N, T, 4] x) => (float[N, T, 1] y) { y = MatMul(x, w) }", w=(4, 1)), "m.onnx")
    np.savez("d.npz", x=normal(8, 6, 4), labels=normal(8, 6) * 100)
    train("d.npz", max_steps=1)
    assert served(normal(2, 9, 4)).shape == (2, 9, 1)


def test_the_loss_skips_a_first_output_that_is_the_label():
    text = """(float[N, 4] x) => (int64[N] label, float[N, 3] p) {
        z = MatMul(x, w)  p = Softmax(z)  label = ArgMax<axis = 1, keepdims = 0>(p)
    }"""
    onnx.save(model(text, w=(4, 3)), "m.onnx")
    np.savez("d.npz", x=X, labels=X[:, :3].argmax(1))
    train("d.npz", lr=0.2, epochs=5)
    assert np.mean(served(X) == X[:, :3].argmax(1)) > 0.8


def test_run_gives_a_regressors_number_and_writes_a_table(command):
    save_network((3, 8, 8), nn.flatten, nn.Dense(1), lambda y: y * 0 + 42.5)
    save_images({"red": "red"})
    assert command("run m.onnx --input photos --output a.csv")[1].startswith("photos/red/0.png: 42.5\n")
    assert Path("a.csv").read_text().splitlines()[:2] == ["file,score", "photos/red/0.png,42.5"]
    assert "end it in" in command("run m.onnx --input photos --output a.json")[0]


def test_a_task_in_the_table_serves_the_command(command, monkeypatch):
    class Doubling(Elementwise):
        def is_suitable(self):
            return True

        def prepare(self, loss):
            self.data.samples.labels = 2 * X
            return super().prepare(loss)

    monkeypatch.setattr(table, "TASKS", [Doubling, *table.TASKS])
    save_network((4,), nn.Dense(4))
    np.savez("d.npz", x=X, labels=np.zeros(200))
    assert not command("train m.onnx --data d.npz --lr 0.1 --epochs 20")[0]
    np.testing.assert_allclose(served(X), 2 * X, atol=0.1)


@pytest.mark.parametrize(
    "line",
    [
        "train hub --data d.npz --lr 1e-9 --validation-share 0 --output new.onnx",
        "convert hub new.onnx",
        "quantize hub --weights-only --output new.onnx",
    ],
)
def test_a_published_models_settings_follow_it_out_of_its_folder(command, line):
    save_colour_classifier(id2label=dict(enumerate(COLOURS)))
    Path("hub/preprocessor_config.json").write_text(json.dumps({"image_mean": [2, 0.5, 0], "image_std": [1, 1, 1]}))
    save_images({"red": "red"})
    np.savez("d.npz", x=normal(3, 3, 8, 8), labels=[0, 1, 2])
    assert not command(line)[0]
    answer = command("run hub --input photos/red/0.png")[1]
    assert "blue" in answer
    assert command("run new.onnx --input photos/red/0.png")[1] == answer


def test_classes_that_count_from_one_can_keep_their_layer():
    save_mlp(4, 3)
    np.savez("d.npz", x=X, labels=X[:, :3].argmax(1) + 1)
    with pytest.raises(claret.InputError, match=r"count from 1 to 3.*--no-replace-head"):
        train("d.npz")
    train("d.npz", replace_head=False, lr=0.05)
    assert classes() == ["1", "2", "3"]
    assert np.mean(served(X).argmax(1) == X[:, :3].argmax(1)) > 0.85


@pytest.mark.parametrize("pair", [(-1, 1), (1, 2)])
def test_a_binary_loss_takes_any_two_numbers_as_classes(pair):
    save_mlp(4, 1)
    np.savez("d.npz", x=X, labels=np.where(X[:, 0] > 0, pair[1], pair[0]))
    assert train("d.npz", loss="bce-with-logits", lr=0.05)["accuracy"][-1] > 0.9
    assert classes() == list(map(str, pair))
    np.savez("d.npz", x=X, labels=X[:, 0])
    with pytest.raises(claret.InputError, match="needs 0 to 1"):
        train("d.npz", loss="bce-with-logits")


@pytest.mark.parametrize(
    ("ending", "labels", "loss"),
    [
        (nn.sigmoid, X[:, :1] * 50, None),
        (nn.softmax, X[:, :2] * 50, "mse"),
        (nn.softmax, X[:, :2] > 0, "bce-with-logits"),
    ],
)
def test_labels_that_the_last_activation_cannot_give(ending, labels, loss):
    save_mlp(4, labels.shape[1], ending)
    np.savez("d.npz", x=X, labels=labels)
    with pytest.raises(claret.InputError, match=r"after a S\w+; pass --replace-head"):
        train("d.npz", loss=loss)
    train("d.npz", loss=loss, replace_head=True, lr=0.05)
    assert np.mean((served(X) > 0) == (labels > 0)) > 0.85


@pytest.mark.parametrize(
    ("shape", "first"),
    [((4,), [nn.Dropout(0.01)]), ((2, 2), [nn.flatten]), ((2, None), [nn.Conv1d(8, 1), lambda x: nn.mean(x, 2)])],
    ids=["dropout", "window", "any-length"],
)
def test_raw_inputs_are_scaled_with_their_targets(shape, first):
    save_network(shape, *first, nn.Dense(16), nn.relu, nn.Dense(1))
    x = (X * 50 + 900).reshape(200, shape[0], -1).squeeze()
    labels = x.reshape(200, -1)[:, :2].mean(1)
    np.savez("d.npz", x=x, labels=labels)
    train("d.npz", lr=0.02, epochs=5)
    assert np.mean((served(x).ravel() - labels) ** 2) < labels.var() / 5


@pytest.mark.parametrize("form", ["void", "channel", "white", "white-of-two"])
def test_masks_as_image_files_hold_them(form):
    x = normal(32, 3, 4, 4)
    channels = {"white": 1, "white-of-two": 2}.get(form, 3)
    save_network((3, 4, 4), nn.Conv2d(channels, 1))
    want = x.argmax(1) if channels == 3 else x[:, 0] > 0
    masks = {"void": np.where(x[:, 0] > 1.5, 255, want), "channel": want[:, None]}.get(form, want * 255)
    np.savez("d.npz", x=x, labels=np.uint8(masks))
    train("d.npz", validation_data="d.npz", lr=0.2, epochs=15)
    scores = served(x)
    assert scores.shape[1] == channels
    assert np.mean((scores.argmax(1) if channels > 1 else scores[:, 0] > 0) == want) > 0.85


def test_a_loss_that_predicts_numbers_gets_their_metric_and_scaling(tmp_path):
    class Squares(claret.losses.Loss):
        predicts = "number"

        def terms(self, output, labels):
            return claret.losses.Terms(claret.nn.sum((output - labels) ** 2), output.size)

    x = claret.nn.Input("x", (None, 2))
    network = claret.nn.build(x, claret.nn.Dense(1)(x))
    columns = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    np.savez(data := tmp_path / "prices.npz", x=columns, labels=5000 + 100 * columns[:, 0])
    options = {"output": tmp_path / "tuned.onnx", "epochs": 1, "device": "cpu", "progress": False}
    own, usual = (claret.train(network, data, loss=loss, **options) for loss in (Squares(), "MSE"))
    assert own["mae"] == pytest.approx(usual["mae"])
    assert own["mae"][0] < 500


def test_a_task_prepares_with_its_own_defaults(tmp_path, monkeypatch):
    class Probe(Prediction):
        DEFAULTS: ClassVar = {"batch_size": 7}

        def prepare(self, loss):
            raise claret.InputError(f"batches of {self.options.batch_size}")

    monkeypatch.setattr(table, "TASKS", [Probe])
    x = claret.nn.Input("x", (None, 2))
    with pytest.raises(claret.InputError, match="batches of 7"):
        claret.train(claret.nn.build(x, claret.nn.Dense(1)(x)), "unread.npz", output=tmp_path / "tuned.onnx")


@pytest.mark.parametrize("names", [np.array(["Zed", "apple", "bee"], object), np.array([3, 5, 7])])
def test_a_scikit_learn_classifier_keeps_the_classes_in_its_graph(names):
    text = f"""(float[N, 4] x) => ({"string" if names.dtype == object else "int64"}[1, N] label, float[N, 3] p) {{
        z = MatMul(x, w)  p = Softmax(z)  best = ArgMax<axis = 1>(p)
        label = ai.onnx.ml.ArrayFeatureExtractor(names, best)
    }}"""
    proto = model(text, w=(4, 3))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(names, "names"))
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(proto, "m.onnx")
    labels = names[X[:, :3].argmax(1)]
    save_table("a,b,c,d,label", X, labels)
    train("d.csv", lr=0.2, epochs=5)
    assert np.mean(served(X) == labels) > 0.9


def test_a_scaled_float16_model_stays_valid():
    text = "(float16[N, 4] x) => (float16[N, 1] y) { y = Gemm(x, w, b) }"
    onnx.save(model(text, w=np.float16(normal(4, 1)), b=np.float16([0])), "m.onnx")
    np.savez("d.npz", x=X * 50 + 200, labels=X[:, 0] * 100)
    train("d.npz", lr=0.1, epochs=8)
    assert abs(serve(Path("tuned.onnx"), {"x": np.float16(X * 50 + 200)})[0][:, 0] - X[:, 0] * 100).mean() < 15


def test_another_column_of_numbers_needs_a_new_head():
    save_mlp(4, 1)
    save_table("a,b,c,d,price,share", X, X[:, 0] * 1e5 + 1e6, X[:, 1] / 10)
    train("d.csv", label="price", ignore_column="share", output="price.onnx")
    with pytest.raises(claret.InputError, match=r"predicts \['price'\]; pass --replace-head"):
        train("d.csv", "price.onnx", label="share")
    assert train("d.csv", "price.onnx", label="share", replace_head=True, lr=0.03)["mae"][-1] < 0.04


def test_raw_sequences_to_predict_are_scaled():
    save_network((None, 2), nn.Dense(8), nn.relu, nn.Dense(2))
    x = normal(100, 6, 2) * 50 + 900
    np.savez("d.npz", x=x, labels=x[..., ::-1])
    train("d.npz", lr=0.05, epochs=8)
    assert abs(served(x[:, :3]) - x[:, :3, ::-1]).mean() < 15


def test_a_split_that_lacks_a_class_is_matched_by_name():
    save_network((3, 8, 8), nn.global_avg_pool, nn.Dense(3))
    save_images({name: name for name in COLOURS}, "all")
    save_images({"red": "red", "green": "green"}, "some")
    trainer = claret.TrainSession("m.onnx", optimizer=claret.optim.Adam(0.2))
    whole, part = (claret.data.ImageFolder(name, trainer) for name in ("all", "some"))
    scoring = {"metrics": [claret.metrics.Accuracy()]}
    assert trainer.fit(whole, epochs=15, validation=part, **scoring)["val_accuracy"][-1] == 1
    assert trainer.evaluate(part, **scoring)["accuracy"] == 1
    assert trainer.fit(part, epochs=1, **scoring)["accuracy"] == [1]
    trainer.export("tuned.onnx")
    assert classes() == sorted(COLOURS)
