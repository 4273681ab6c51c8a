"""What a model's folder and graph state about images and classes; splits; and Parquet files."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

import claret
from claret.session.data.classes import class_names, class_numbers, known_classes, order_classes
from claret.session.data.rows import read_rows
from claret.session.data.splits import find_class_folder
from tests.support.models import model

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 31, 3), np.uint8))
BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC


def classifier(first="t = Identity(x)", sides="H, W", **weights):
    body = f"{first} p = GlobalAveragePool(t) f = Flatten(p) y = MatMul(f, w)"
    return model(f"(float[N, 3, {sides}] x) => (float[N, 3] y) {{ {body} }}", w=(3, 3), **weights)


def publish(folder, network=None, **files):
    (folder / "onnx").mkdir(parents=True)
    claret.load(network or classifier()).save(folder / "onnx" / "model.onnx")
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder


def photos(root, *folders):
    for folder in folders or ["a"]:
        (root / folder).mkdir(parents=True, exist_ok=True)
        PHOTO.save(root / folder / "0.png")
    return root


def pixels(tmp_path, network, **options):
    data = claret.data.ImageFolder(photos(tmp_path / "photos"), network, **options)
    return data.take(np.arange(1))[0]["x"][0].transpose(1, 2, 0)


def resized(width, height, resample, box=None):
    return np.asarray(PHOTO.resize((width, height), resample).crop(box)) / 255


CONVNEXT = {"image_processor_type": "ConvNextImageProcessor", "size": 8, "crop_pct": 0.8, "image_std": [0.25] * 3}
MOBILEVIT = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 10, "crop_size": 8}
TIMM = {"input_size": [3, 8, 8], "crop_pct": 0.8, "mean": [0, 0, 0], "std": [1, 1, 1]}


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({"preprocessor_config": {"size": 8}, "config": {"model_type": "swin"}}, resized(8, 8, BILINEAR) * 2 - 1),
        ({"preprocessor_config": CONVNEXT}, resized(15, 10, BICUBIC, (3, 1, 11, 9)) * 4 - 2),
        ({"processor_config": {"image_processor": MOBILEVIT}}, resized(15, 10, BICUBIC, (3, 1, 11, 9))[..., ::-1]),
        ({"preprocessor_config": dict.fromkeys(["do_resize", "do_rescale", "do_normalize"], False)}, np.array(PHOTO)),
        ({"config": {"pretrained_cfg": TIMM}}, resized(15, 10, BICUBIC, (4, 1, 12, 9))),
        ({"config": {"pretrained_cfg": TIMM | {"crop_mode": "squash"}}}, resized(10, 10, BICUBIC, (1, 1, 9, 9))),
    ],
)
def test_images_are_prepared_as_the_folder_says_and_a_tuned_model_records_it(tmp_path, files, want):
    folder = publish(tmp_path / "model", **files)
    np.testing.assert_allclose(pixels(tmp_path, folder), want, atol=1e-4)
    session = claret.TrainSession(folder, device="cpu")
    session.fit(claret.data.ImageFolder(tmp_path / "photos", session), epochs=1)
    np.testing.assert_allclose(pixels(tmp_path, session.export()), want, atol=1e-4)


def test_options_and_fixed_sides_count_before_the_folder(tmp_path):
    folder = publish(tmp_path / "free", preprocessor_config=CONVNEXT)
    larger = resized(31, 20, BICUBIC, (7, 2, 23, 18))
    np.testing.assert_allclose(pixels(tmp_path, folder, image_size=16, mean=0), larger * 4, atol=1e-5)
    np.testing.assert_allclose(pixels(tmp_path, folder, image_size=8, mean=0, std=1), resized(8, 8, BILINEAR), 1e-6)
    fixed = publish(tmp_path / "fixed", classifier(sides="16, 16"), preprocessor_config=CONVNEXT)
    np.testing.assert_allclose(pixels(tmp_path, fixed), larger * 4 - 2, atol=1e-5)


def test_what_a_release_recorded_counts_before_the_folder(tmp_path):
    image = {"height": 4, "width": 5, "channels": 3, "layout": "NCHW", "mean": [0], "std": [1]}
    network = claret.load(classifier()).with_metadata({"claret.image": json.dumps(image), "claret.classes": '["b"]'})
    folder = publish(tmp_path / "model", network, preprocessor_config=CONVNEXT, config={"label_names": list("xyz")})
    np.testing.assert_allclose(pixels(tmp_path, folder), resized(5, 4, BILINEAR), 1e-6)
    assert known_classes(claret.load(folder)) == ["b"]


@pytest.mark.parametrize(
    "settings",
    [
        {"do_pad": True},
        {"crop_pct": "n/a"},
        {"size": {"longest_edge": 9}},
        {"size": "8"},
        {"image_std": [1, 2]},
        {"image_std": 0},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, settings):
    with pytest.raises(claret.ModelError, match=f"preprocessor_config.json.*{next(iter(settings))}"):
        pixels(tmp_path, publish(tmp_path / "model", preprocessor_config=settings))


def test_an_unknown_setting_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="do_blur"):
        pixels(tmp_path, publish(tmp_path / "model", preprocessor_config={"do_blur": True}))


@pytest.mark.parametrize("files", [{}, {"preprocessor_config": {"image_mean": 0.5, "image_std": 0.5}}])
@pytest.mark.parametrize(
    ("first", "a", "b", "white"),
    [
        ("s = Mul(a, x) t = Add(s, b)", 1 / 255, 0, 255),
        ("s = Div(x, a) t = Sub(s, b)", 127.5, 1, 255),
        ("s = Sub(x, a) t = Mul(s, b)", [[[104]], [[117]], [[123]]], 1, 255),
        ("s = Sub(x, a) t = Div(s, b)", [[[0.48]], [[0.45]], [[0.4]]], 0.22, 1),
    ],
)
def test_a_model_that_scales_its_own_pixels_gets_plain_ones(tmp_path, files, first, a, b, white):
    network = classifier(first, "8, 8", a=np.float32(a), b=np.float32(b))
    got = pixels(tmp_path, publish(tmp_path / "model", network, **files))
    np.testing.assert_allclose(got, resized(8, 8, BILINEAR) * white, 1e-5)


def test_id2label_is_read_where_the_model_is_a_link_as_in_the_hubs_cache(tmp_path):
    folder = publish(tmp_path / "snapshot", config={"id2label": {"2": "blue", "0": "red", "1": "Green"}})
    file = folder / "onnx" / "model.onnx"
    file.symlink_to(file.rename(tmp_path / "blob"))
    data = claret.data.ImageFolder(photos(tmp_path / "photos", "blue", "green"), folder)
    assert (data.classes, data.labels.tolist()) == (["red", "Green", "blue"], [2, 1])


@pytest.mark.parametrize("names", [["LABEL_0", "LABEL_1", "LABEL_2"], ["of", "another", "model's", "head"]])
def test_id2label_that_names_no_outputs_is_passed_over(tmp_path, names):
    assert known_classes(claret.load(publish(tmp_path, config={"id2label": dict(enumerate(names))}))) == []


@pytest.mark.parametrize(
    ("names", "known", "outputs", "want"),
    [
        ("b c", "c,a,B", 3, "c,a,B"),
        ("a b c", "c,b", 2, "c,b,a"),
        ("a c d", "d,c,b", 3, "d,c,b,a"),
        ("a x", "x,y,class 2,class 3", 4, "x,y,a"),
        ("a b x", "x,y,z", 3, "x,a,b"),
        ("2 01", "", 3, "0,01,2"),
        ("1 2", "x,y,z", 3, "x,y,z"),
        ("0 4", "0,1,class 2,class 3,class 4", 5, "0,1,2,3,4"),
        ("10 2 1", "", 3, "1,2,10"),
        ("0 1", "1,2", 2, "1,2,0"),
    ],
)
def test_each_output_keeps_its_meaning(names, known, outputs, want):
    known = known.split(",") if known else []
    assert order_classes(class_names(names.split()), known, outputs) == want.split(",")


def test_a_class_is_found_by_its_name_or_its_number_but_not_guessed():
    classes = ["crane", "Cardigan", "cardigan", "crane"]
    assert class_numbers(["cardigan", "3"], classes) == {"cardigan": 2, "3": 3}
    with pytest.raises(claret.InputError, match="output 0 or 3"):
        class_numbers(["crane"], classes)


@pytest.mark.parametrize(
    ("folders", "want"),
    [
        ("Train/a Train/b VALID/a test/a", ("Train", "VALID")),
        ("train/a test/A", ("train", "test")),
        ("train/a", ("train", None)),
        ("train/steam car/red", ("", None)),
        ("valid invalid", ("", None)),
    ],
)
def test_splits_are_told_from_classes(tmp_path, folders, want):
    root = photos(tmp_path, *folders.split())
    found = [find_class_folder(root, kinds) for kinds in (["train"], ["validation", "test"])]
    assert found == [x if x is None else tmp_path / x for x in want]


@pytest.mark.parametrize("folders", ["train val", "val/a test/a", "train/a val/a cat", "train/a val/a valid/a"])
def test_folders_that_could_be_splits_or_classes_are_refused(tmp_path, folders):
    with pytest.raises(claret.InputError, match="val/"):
        claret.data.ImageFolder(photos(tmp_path, *folders.split()), classifier())


def test_a_test_folder_without_classes_is_left_out(tmp_path):
    with pytest.warns(UserWarning, match="not used"):
        assert find_class_folder(photos(tmp_path, "train/cat", "train/dog", "test"), ["test"]) is None
    data = claret.data.ImageFolder(tmp_path, classifier())
    assert (data.classes, len(data)) == (["cat", "dog"], 2)


def test_the_command_trains_on_splits_and_a_new_class_comes_last(command, tmp_path):
    publish(tmp_path / "model", preprocessor_config=CONVNEXT, config={"id2label": dict(enumerate("zyx"))})
    photos(tmp_path / "pets", *(f"{split}/{name}" for split in ("Train", "VALID") for name in "axz"))
    command("train model --data pets --replace-head --max-steps 1 --device cpu")
    tuned = claret.load(tmp_path / "tuned.onnx")
    assert known_classes(tuned) == list("zyxa")
    np.testing.assert_array_equal(pixels(tmp_path, tuned), pixels(tmp_path, tmp_path / "model"))


@pytest.mark.parametrize(("folder", "has_accuracy"), [("x", True), ("unknown", False)])
def test_quantize_measures_accuracy_only_on_classes_that_the_model_knows(command, tmp_path, folder, has_accuracy):
    publish(tmp_path / "model", classifier(sides="8, 8"), config={"id2label": dict(enumerate("zyx"))})
    photos(tmp_path / "pets", folder)
    status, output = command("quantize model --data pets --output small.onnx --device cpu")
    assert (status, "accuracy: " in output) == (0, has_accuracy)


def test_rows_of_parquet_are_those_of_json(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "é"}, {"role": "assistant", "content": "a"}], "label": 1}] * 2
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    for name in "rows.parquet", "rows.json":
        assert [row.fields for row in read_rows(tmp_path / name)] == rows
    with pytest.raises(claret.InputError, match="as Parquet"):
        read_rows((tmp_path / "rows.json").rename(tmp_path / "rows.parquet"))


def test_a_parquet_table_with_several_columns_of_labels(tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 4), np.float32)
    columns = {**dict(zip("abcd", x.T, strict=True)), "hot": [True, False], "wet": [1, 1], "tags": [[1], None]}
    pyarrow.parquet.write_table(pa.table(columns | {"__index_level_0__": [7, 9]}), path := tmp_path / "t.parquet")
    network = model("(float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=(4, 2))
    inputs, labels = claret.data.Table(path, network, ["wet", "Hot"], ignore_columns="tags").take(np.arange(2))
    np.testing.assert_array_equal(inputs["x"].astype(np.float32), x)
    assert labels.tolist() == [[1, 1], [1, 0]]
    with pytest.raises(claret.InputError, match=r"row 2, column 7 \('tags'\) is empty"):
        claret.data.Table(path, network, "tags")


def test_python_orders_classes_that_are_numbers_as_the_command_does(tmp_path):
    folder = photos(tmp_path / "photos", "10.0", "2.5", "-1")
    output = tmp_path / "tuned.onnx"
    claret.train(classifier(), folder, loss="cross-entropy", output=output, epochs=1, device="cpu", progress=False)
    assert claret.data.ImageFolder(folder, classifier()).classes == known_classes(claret.load(output))
    assert known_classes(claret.load(output)) == ["-1", "2.5", "10"]
