"""Segmentation, from folders as they are published to masks and overlays."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet
import pytest
from PIL import Image
from scipy import ndimage, special

import claret
from claret import losses, nn
from claret.session.tasks.job_data import JobData
from claret.session.tasks.kinds.table import choose_task
from claret.session.tasks.pipelines.network import Network
from claret.session.training.metrics.pixels import classify_pixels
from tests.support.commands import command  # noqa: F401
from tests.support.families import write_checkpoint
from tests.support.models import model, normal, serve

COLOURS = np.uint8([[20, 200, 20], [200, 20, 20], [20, 20, 200]])
PAINTS = np.uint8([[0, 0, 0], [0, 90, 255], [255, 90, 0]])
ORIENTATION = 274


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")


def truth(at, size=(12, 16), classes=3):
    blocks = np.random.default_rng(at).permutation(12).reshape(3, 4) % classes
    return np.asarray(Image.fromarray(np.uint8(blocks)).resize(size[::-1], Image.Resampling.NEAREST))


def save(path, image, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **settings)


def publish(paint=lambda mask: mask, image="data/images/{}.png", mask="data/masks/{}.png", count=3, **shape):
    for at in range(count):
        save(image.format(at), COLOURS[truth(at, **shape)])
        save(mask.format(at), paint(truth(at, **shape)))


def with_palette(mask, colours=PAINTS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def save_reader(path="m.onnx", sides="12, 16"):
    """It gives the class whose colour a pixel has, at half the resolution."""
    text = f"""(float[N, 3, {sides}] x) => (float[N, 3, ?, ?] y) {{
        p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)  y = Conv(p, w)
    }}"""
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(model(text, w=np.eye(3, dtype="f")[[1, 0, 2], :, None, None]), path)


def prepared(data="data", source="m.onnx", **options):
    if not Path(source).exists():
        save_reader(source)
    network = Network(claret.load(source))
    options = claret.TrainOptions(**{"replace_head": True} | options)
    return choose_task(network, JobData(data, network.model, options)).prepare(None)


def masks_of(samples):
    return samples.take(np.arange(len(samples)))[1]


def train(source="m.onnx", data="data", **options):
    options = {"lr": 0.1, "epochs": 12, "validation_share": 0, "progress": False, "output": "tuned.onnx"} | options
    return claret.train(source, data, **options)


def resize(scores, size):
    zoom = [1, *np.divide(size, scores.shape[1:])]
    return ndimage.zoom(scores, zoom, order=1, mode="nearest", grid_mode=True)


@pytest.mark.parametrize("size", [(5, 7), (20, 28), (13, 31), (3, 4)])
def test_classes_are_those_of_the_resized_scores(size):
    scores = normal(4, 5, 7)
    np.testing.assert_array_equal(classify_pixels(scores, size, 1, None), resize(scores, size).argmax(0))
    np.testing.assert_array_equal(classify_pixels(scores[0], size, None, 0.5), resize(scores, size)[0] > 0.5)


@pytest.mark.parametrize("form", ["first", "last", "softmax", "binary", "sigmoid", "no-channel"])
def test_the_loss_is_that_of_the_resized_logits(form):
    is_binary = form in ("binary", "sigmoid", "no-channel")
    x = nn.Input("x", (None, 1 if is_binary else 3, 3, 4))
    y = x * nn.parameter([1], 1.0, name="gain")
    ends = {"last": nn.transpose(y, (0, 2, 3, 1)), "softmax": nn.softmax(y, 1), "sigmoid": nn.sigmoid(y)}
    network = nn.build(x, (ends | {"no-channel": y[:, 0]}).get(form, y))
    inner = losses.BCEWithLogits() if is_binary else losses.CrossEntropy()
    trainer = claret.TrainSession(network, losses.Pixelwise(inner, axis=-1 if form == "last" else 1))
    inputs = normal(2, *x.shape[1:])
    masks = np.stack([truth(at, classes=2 if is_binary else 3) for at in range(2)])
    masks[0, :5] = 255
    logits = np.stack([resize(each, (12, 16)) for each in inputs])
    logits = np.concatenate([0 * logits, logits], 1) if is_binary else logits
    picked = np.take_along_axis(special.log_softmax(logits, 1), masks[:, None] % 255, 1)[:, 0]
    figures = trainer.evaluate(inputs, masks, [claret.metrics.PixelAccuracy()])
    assert figures["loss"] == pytest.approx(-picked[masks < 255].mean(), 1e-5)
    if form not in ("softmax", "sigmoid"):  # whose probabilities are what is resized for an answer
        assert figures["accuracy"] == pytest.approx((logits.argmax(1) == masks)[masks < 255].mean())


@pytest.mark.parametrize(
    ("paint", "suffix", "names"),
    [
        (lambda x: x, "PNG", "0 1 2"),
        (with_palette, "gif", "0 1 2"),
        (np.uint16, "png", "0 1 2"),
        (np.float32, "tif", "0 1 2"),
        (lambda x: np.dstack([x] * 3), "bmp", "0 1 2"),
        (lambda x: x * 100, "png", "0 100 200"),
        (lambda x: np.uint16(x) * 1000, "png", "0 1000 2000"),
        (lambda x: PAINTS[x], "png", "#000000 #005aff #ff5a00"),
        (lambda x: np.uint8([[9, 9, 9, 0], [0, 90, 255, 255], [255, 90, 0, 255]])[x], "png", "#000000 #005aff #ff5a00"),
        (lambda x: np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0]])[x], "png", "#000000 #800000 #008000"),
        (lambda x: with_palette((x + x[0, 0]) % 3, np.roll(PAINTS, x[0, 0], 0)), "png", "#000000 #005aff #ff5a00"),
        (lambda x: x.repeat(2, 0).repeat(2, 1), "png", "0 1 2"),
    ],
)
def test_each_form_of_mask_gives_the_same_classes(paint, suffix, names):
    publish(paint, mask="data/masks/{}." + suffix, count=5)
    training = prepared()
    assert training.classes == names.split()
    np.testing.assert_array_equal(masks_of(training.data), [truth(at) for at in range(5)])


@pytest.mark.parametrize(
    ("paint", "suffix"),
    [
        (lambda x: x * 255, "png"),
        (lambda x: x * 255, "jpg"),
        (lambda x: x > 0, "png"),
        (lambda x: np.uint16(x) * 65535, "png"),
        (lambda x: with_palette(1 - x, np.uint8([255] * 3 + [0] * 3)), "png"),
        (lambda x: np.uint8(ndimage.gaussian_filter(x * 255.0, 0.5) + 0.5), "png"),
    ],
)
def test_white_is_the_object_of_black_and_white_masks(paint, suffix):
    publish(paint, mask="data/masks/{}." + suffix, size=(96, 128), classes=2)
    training = prepared()
    assert training.classes == ["background", "foreground"]
    np.testing.assert_array_equal(masks_of(training.data), [truth(at, classes=2) for at in range(3)])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("Train/Images/Scan_{}.JPG", "Train/Masks/scan_{}_mask.png"),
        ("images/training/{}.jpg", "annotations/training/{}.jpg.png"),
        ("train_images/a/img{}.jpg", "train_masks/a/mask{}.png"),
        ("train/x{}.png", "train_labels/x{}_L.png"),
    ],
)
def test_layouts_with_splits(image, mask):
    publish(image=f"data/{image}", mask=f"data/{mask}")
    to_validation = (f"data/{x}".replace("training", "val").replace("rain", "est") for x in (image, mask))
    publish(lambda x: x * 0 + 3, *to_validation, count=2)
    training = prepared()
    np.testing.assert_array_equal(masks_of(training.data), [truth(at) for at in range(3)])
    assert (len(training.held_out), len(training.classes)) == (2, 4)


@pytest.mark.parametrize(
    ("name", "text", "paint"),
    [
        ("classes.txt", "background\r\ncat\r\n\r\ndog\r\n", np.uint8),
        ("Labels.TXT", "cat\ndog", np.uint8),
        ("classes.txt", "0 background\n255 dog\n128 cat", lambda x: np.uint8([0, 128, 255])[x]),
        ("id2label.json", '{"2": "dog", "1": "cat", "0": "background", "255": "void"}', np.uint8),
        ("classes.json", '{"background": [0, 0, 0], "cat": "#005aff", "dog": [255, 90, 0]}', lambda x: PAINTS[x]),
        ("masks/_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog", np.uint8),
        ("class_dict.csv", "Name;R;G;B\ncat;0;90;255\ndog;255;90;0", lambda x: PAINTS[x]),
        (
            "labelmap.txt",
            "# label:color\ncat:0,90,255::\ndog:255,90,0::",
            lambda x: with_palette(x * 2 % 3, PAINTS[[0, 2, 1]]),
        ),
    ],
)
def test_a_file_names_the_classes(name, text, paint):
    publish(paint)
    Path("data", name).write_text(text)
    training = prepared()
    assert training.classes == ["background", "cat", "dog"]
    np.testing.assert_array_equal(masks_of(training.data), [truth(at) for at in range(3)])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("data/masks/1.png").unlink(), r"images.1.png has no mask"),
        (lambda: save("data/masks/9.png", truth(0)), r"masks.9.png has no image"),
        (lambda: save("data/masks/1.bmp", truth(0)), "1.bmp and .*1.png have one name"),
        (lambda: save("data/masks/1.png", truth(0, (16, 12))), "1.png has 12 x 16 pixels, but its image"),
        (lambda: Path("data/images/1.png").write_bytes(Path("data/images/0.png").read_bytes()[:60]), "read the image"),
        (lambda: save("data/masks/1.png", truth(0), format="JPEG"), "1.png is a JPEG"),
        (lambda: save("data/masks/1.png", np.uint8([0, 128, 255])[truth(0)]), "may be a class.*classes.txt"),
        (lambda: Path("data/classes.txt").write_text("0 sky\n1 road"), "value 2, which .*classes.txt does not name"),
        (lambda: publish(lambda x: x * 0), "no class beside 0"),
        (lambda: publish(lambda x: Image.fromarray(PAINTS[x]).resize((40, 30))), "smoothed"),
    ],
)
def test_bad_data_is_refused_by_file(spoil, message):
    publish()
    spoil()
    with pytest.raises(claret.InputError, match=message):
        prepared()


@pytest.mark.parametrize("form", ["upright", "as-stored", "tagged"])
def test_a_mask_turns_with_its_image(form):
    """The second image is upside down, so only the first shows how the masks were drawn."""
    for at, (orientation, turns) in enumerate([(6, 1), (3, 2)]):
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        save(f"data/images/{at}.jpg", np.rot90(COLOURS[truth(at)], turns).copy(), exif=exif)
        mask = truth(at) if form == "upright" else np.rot90(truth(at), turns).copy()
        save(f"data/masks/{at}.png", mask, **({"exif": exif} if form == "tagged" else {}))
    np.testing.assert_array_equal(masks_of(prepared().data), [truth(0), truth(1)])


def test_a_mask_follows_its_image_through_augmentation_and_nothing_is_cropped():
    publish(size=(90, 160), count=6)
    save_reader("hub/model.onnx", "H, W")
    processor = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 64}, "crop_size": 48}
    Path("hub/preprocessor_config.json").write_text(json.dumps(processor))
    samples = prepared(source="hub/model.onnx", augment=True, flip=True).data
    plain = masks_of(samples)
    np.testing.assert_array_equal(plain, [truth(at, (48, 48)) for at in range(6)])
    inputs, masks = samples.for_epoch(1).take(np.arange(6))
    assert np.mean(inputs["x"][:, [1, 0, 2]].argmax(1) == masks) > 0.97 > 0.8 > np.mean(masks == plain)


@pytest.mark.parametrize("sides", ["12, 16", "H, W"])
def test_iou_is_counted_over_the_whole_set_at_each_masks_size(sides):
    save_reader(sides=sides)
    counts = np.zeros((3, 3))
    for at, size in enumerate([(12, 16), (31, 20), (50, 70)]):
        mask = np.where(np.eye(*size), 255, np.roll(truth(at, size), 2, 1)).astype(np.uint8)
        save(f"data/images/{at}.png", COLOURS[truth(at, size)])
        save(f"data/masks/{at}.png", mask)
        image = Image.fromarray(COLOURS[truth(at, size)])
        pixels = np.float32(image if "H" in sides else image.resize((16, 12), Image.Resampling.BILINEAR)) / 255
        scores = serve(Path("m.onnx"), {"x": (pixels.transpose(2, 0, 1)[None] - 0.5) / np.float32(0.25)})[0][0]
        found = resize(scores, size).argmax(0)
        np.add.at(counts, (mask[mask < 255], found[mask < 255]), 1)
    want = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    report = claret.evaluate("m.onnx", "data", mean=0.5, std=0.25)
    assert (report["iou"], report["accuracy"]) == pytest.approx((want.mean(), counts.trace() / counts.sum()), abs=5e-3)
    assert [x["iou"] for x in report["classes"].values()] == pytest.approx(want, abs=5e-3)


def test_a_processor_may_reduce_the_labels():
    publish(lambda x: np.where(np.eye(12, 16), 0, x + 1).astype(np.uint8))
    save_reader("hub/model.onnx")
    processor = {"image_processor_type": "SegformerImageProcessor", "do_reduce_labels": True}
    Path("hub/preprocessor_config.json").write_text(json.dumps(processor))
    want = [np.where(np.eye(12, 16), 255, truth(at)) for at in range(3)]
    for replaces in None, True:
        np.testing.assert_array_equal(masks_of(prepared(source="hub", replace_head=replaces).data), want)
    train("hub", epochs=1, lr=0)
    assert claret.evaluate("tuned.onnx", "data")["iou"] == claret.evaluate("hub", "data")["iou"] > 0.9
    Path("data/classes.txt").write_text("background\na\nb\nc")
    assert len(prepared(source="hub").classes) == 4


HEADS = {
    "sizes": ("y", "s = Conv<strides = [2, 2]>(x, w, b)  y = Resize<mode = \"linear\">(s, , , sizes)", "5, 12, 16"),
    "sum": ("y", "s = Conv(x, w, b)  t = Conv(x, v)  u = Add(s, t)  y = Resize(u, , , sizes)", "5, 12, 16"),
    "transposed": ("y", "s = Conv<strides = [2, 2]>(x, w, b)  y = ConvTranspose<strides = [2, 2]>(s, up)", "5, 12, 16"),
    "last": ("y", "s = Conv(x, w, b)  t = Transpose<perm = [0, 2, 3, 1]>(s)  y = Softmax(t)", "12, 16, 5"),
    "auxiliary": ("aux y", "y = Conv(x, w, b)  aux = Conv(x, v)", "5, 12, 16"),
}  # fmt: skip


@pytest.mark.parametrize("head", HEADS)
def test_a_new_head_learns_and_is_served(head):
    names, body, shape = HEADS[head]
    outputs = ", ".join(f"float[1, {shape}] {name}" for name in names.split())
    weights = {"w": (5, 3, 1, 1), "b": (5,), "v": (5, 3, 1, 1), "up": (5, 5, 2, 2), "sizes": np.array([1, 5, 12, 16])}
    used = {name: x for name, x in weights.items() if f" {name}," in body or f" {name})" in body}
    onnx.save(model(f"(float[1, 3, 12, 16] x) => ({outputs}) {{ {body} }}", **used), "m.onnx")
    publish(count=4)
    train(replace_head=True, mean=0, std=0.25, epochs=20)
    (scores,) = serve(Path("tuned.onnx"), {"x": np.float32(COLOURS[truth(9)].transpose(2, 0, 1)[None] / 64)})
    scores = np.moveaxis(scores[0], 2, 0) if head == "last" else scores[0]
    assert len(scores) == 3
    assert np.mean(scores.argmax(0) == truth(9)) > 0.9


def test_one_channel_behind_a_sigmoid_and_a_resize():
    x = nn.Input("x", (None, 12, 16, 3))
    y = nn.resize(nn.sigmoid(nn.Conv2d(1, 2, 2)(nn.transpose(x, (0, 3, 1, 2)))), (12, 16))
    nn.build(x, nn.transpose(y, (0, 2, 3, 1))).save("m.onnx")
    publish(lambda mask: mask * 255, classes=2)
    train()
    assert claret.evaluate("tuned.onnx", "data")["iou"] > 0.9
    assert claret.run("tuned.onnx", "data/images/0.png")[0]["classes"]["foreground"] == pytest.approx(0.5, abs=0.05)


def test_a_run_resumes_and_keeps_the_meaning_of_colours():
    save_reader()
    publish(lambda x: PAINTS[x])
    whole = train(replace_head=True, epochs=2, output="whole.onnx")
    train(replace_head=True, epochs=1, checkpoint="run.claret")
    assert train(resume="run.claret", epochs=2)["loss"] == pytest.approx(whole["loss"])
    publish(lambda x: PAINTS[x // 2 * 2], "other/images/{}.png", "other/masks/{}.png")
    assert set(np.unique(masks_of(prepared("other", "tuned.onnx", replace_head=None).data))) == {0, 2}
    save("other/masks/1.png", COLOURS[truth(1)])
    with pytest.raises(claret.InputError, match=r"1.png has the value #1414c8"):
        claret.evaluate("tuned.onnx", "other")


def test_run_writes_masks_at_each_images_size_and_spares_the_inputs(command):  # noqa: F811
    save_reader()
    publish()
    Path("data/classes.txt").write_text("grass\nbrick\nwater")
    train(epochs=1, lr=0)
    save("new/a/x.jpg", COLOURS[truth(5, (150, 210))])
    save("new/b/x.png", COLOURS[truth(6, (33, 20))])
    for _ in range(2):
        code, said = command("run tuned.onnx --input new --output out")
        assert not code
    assert "water (3" in said
    for name, want in ("a/x", truth(5, (150, 210))), ("b/x", truth(6, (33, 20))):
        assert np.mean(np.asarray(Image.open(f"out/masks/{name}.png")) == want) > 0.9
        assert np.asarray(Image.open(f"out/overlays/{name}.jpg")).shape == (*want.shape, 3)
    assert "is in it" in command("run tuned.onnx --input out/overlays --output out")[0]
    assert "no earlier answers" in command("run tuned.onnx --input new --output data")[0]
    assert not command("run tuned.onnx --input data --output scores.npz")[0]
    assert np.load("scores.npz")["y"].shape == (3, 3, 6, 8)


@pytest.mark.parametrize("output", ["new/out", "."])
def test_a_run_that_was_stopped_segments_only_the_other_images(output, monkeypatch, tmp_path):
    save_reader()
    publish()
    run = functools.partial(claret.run, tmp_path / "m.onnx", tmp_path / "data", task="segmentation")
    want = list(run("whole"))
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    calls = []

    def classify(*given):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return classify_pixels(*given)

    monkeypatch.setattr("claret.session.tasks.kinds.segmentation.classify_pixels", classify)
    with pytest.raises(KeyboardInterrupt), pytest.warns(match="--resume"):
        run(output)
    with pytest.raises(claret.InputError, match="pass --resume"):
        run(output)
    with pytest.raises(claret.InputError, match="without --mean"):
        run(output, resume=True, mean=0.25, std=0.5)
    image = Path(want[0]["file"])
    image.write_bytes((contents := image.read_bytes()) + b" ")
    with pytest.raises(claret.InputError, match="line 2 is for other input"):
        run(output, resume=True)
    image.write_bytes(contents)
    assert (list(run(output, resume=True)), len(calls)) == (want, 4)
    got, whole = (
        {x.relative_to(y): x.read_bytes() for x in y.rglob("*.*")} for y in (Path(output), tmp_path / "whole")
    )
    assert got == whole


def test_a_data_set_with_a_file_of_answers_keeps_its_masks():
    save_reader()
    publish()
    shutil.copytree("data/images", "photos")
    claret.run("m.onnx", "data", "data/answers.jsonl", task="segmentation")
    with pytest.raises(claret.InputError, match="holds images beside"):
        claret.run("m.onnx", "photos", "data", task="segmentation")


def test_run_takes_a_split_without_masks():
    save_reader()
    publish(image="data/images/train/{}.png", mask="data/GroundTruth/train/{}.png")
    save("data/images/test/x.png", COLOURS[truth(0)])
    assert [len(claret.run("m.onnx", "data", task="segmentation", split=x)) for x in (None, "test")] == [4, 1]


def test_many_classes_beside_a_void_are_no_soft_edges():
    publish(lambda x: np.where(x == 2, 255, x).astype(np.uint8), count=9)
    save("data/masks/0.png", np.uint8(np.arange(12 * 16).reshape(12, 16) % 150))
    assert len(prepared().classes) == 150


def test_a_u_net_gets_sides_that_it_can_halve():
    x = nn.Input("x", (None, 3, "height", "width"))
    coarse = nn.op("Resize", nn.MaxPool2d(4, 4)(x), None, np.float32([1, 1, 4, 4]), shape=x.shape, dtype=x.dtype)
    nn.build(x, nn.Conv2d(3, 1)(nn.concat([x, coarse]))).save("m.onnx")
    publish(size=(21, 31))
    assert masks_of(prepared().data).shape == (3, 20, 32)


def test_parquet_with_images_and_masks():
    publish()
    rows = [
        {part: {"bytes": Path(f"data/{part}s/{at}.png").read_bytes()} for part in ("mask", "image")} for at in range(3)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    shutil.rmtree("data")
    np.testing.assert_array_equal(masks_of(prepared("rows.parquet").data), [truth(at) for at in range(3)])


@pytest.mark.parametrize("encoder", ["SegformerForImageClassification", "SegformerModel"])
def test_segformers_encoder_gets_a_head_and_is_written_as_a_checkpoint(encoder):
    write_checkpoint(Path("mit"), "segformer", architectures=[encoder])
    publish(lambda x: PAINTS[x], size=(24, 32))
    history = train("mit", output="tuned", epochs=2, validation_data="data")
    config = json.loads(Path("tuned/config.json").read_text())
    assert config["architectures"] == ["SegformerForSemanticSegmentation"]
    assert list(config["label2id"]) == ["#000000", "#005aff", "#ff5a00"]
    assert json.loads(Path("tuned/preprocessor_config.json").read_text())["size"] == {"height": 24, "width": 32}
    claret.load("tuned").save("alone.onnx")
    for source in "tuned", "alone.onnx":
        assert claret.evaluate(source, "data")["loss"] == pytest.approx(history["val_loss"][-1], 1e-4)
        assert "classes" in claret.run(source, "data")[0]
