"""Images that a table labels, as Kaggle and Hugging Face publish them."""

import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet
import pytest
from PIL import Image

import claret
from claret.session.tasks.job_data import JobData
from tests.support.models import model

NAMES = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    """The model's outputs are red, green and blue."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    text = "(float[N, 3, 8, 8] x) => (float[N, 3] y) { p = GlobalAveragePool(x)  f = Flatten(p)  y = Gemm(f, w, b) }"
    proto = model(text, w=np.eye(3, dtype="f"), b=np.zeros(3, "f"))
    onnx.helper.set_model_props(proto, {"claret.classes": json.dumps(NAMES)})
    onnx.save(proto, "m.onnx")


def picture(*colours):
    Image.new("RGB", (9, 7), tuple(255 * (at in colours) for at in range(3))).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write(path, contents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(contents if isinstance(contents, bytes) else contents.encode())


def publish(table, header, line, image="d/train/{}.png", count=6, shift=0):
    for at in range(count):
        write(image.format(at), picture((at + shift) % 3))
    write(
        table, "\n".join([header, *(line.format(at, NAMES[(at + shift) % 3], (at + shift) % 3) for at in range(count))])
    )


def train(data, **options):
    return claret.train("m.onnx", data, **{"output": "tuned.onnx", "progress": False, "epochs": 1} | options)


def classes():
    return json.loads(claret.load("tuned.onnx").metadata["claret.classes"])


@pytest.mark.parametrize(
    ("table", "header", "line", "image"),
    [
        ("d/train.csv", "image_id,label", "{0}.png,{1}", "d/train_images/{}.png"),
        ("d/trainLabels.csv", "ID;Breed", "{0};{1}", "d/train/train/00{}.PNG"),
        ("d/labels.csv", "diagnosis,id_code", "{2},x{0}", "d/train/X{}.jpg"),
        ("d/metadata.csv", "file_name,label,note", "sub\\{0}.png,{1},none", "d/sub/{}.png"),
        ("d/metadata.jsonl", "", '{{"file_name": "{0}.png", "label": {2}}}', "d/{}.png"),
    ],
)
def test_each_image_meets_its_label(table, header, line, image):
    publish(table, header, line, image)
    write("d/test/0.png", picture(2))
    write("d/test.csv", "id\n0")
    write("d/sample_submission.csv", "id,label\n0,red")
    for data in table, "d":
        report = claret.evaluate("m.onnx", data)
        assert (report["samples"], report["accuracy"]) == (6, 1)
    assert train("d", validation_share=0)["accuracy"] == [1]
    answers = claret.run("m.onnx", table)
    assert [row["label"] for row in answers] == NAMES * 2
    assert len(answers[0]) > 3


@pytest.mark.parametrize("form", ["metadata", "column", "paths", "parquet", "classes"])
def test_splits(form):
    counts = {"train": 6, "validation": 2, "test": 4}
    lines = []
    for split, count in counts.items():
        rows = [{"img": {"bytes": picture(at % 3), "path": None}, "label": at % 3} for at in range(count)]
        if form == "metadata":
            publish(f"d/{split}/metadata.csv", "file_name,label", "{0}.png,{1}", f"d/{split}/{{}}.png", count)
        elif form == "parquet":
            features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": NAMES}}}}
            Path("d/data").mkdir(parents=True, exist_ok=True)
            table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)})
            pyarrow.parquet.write_table(table, f"d/data/{split}-00000-of-00001.parquet")
        for at in range(count if form in ("column", "paths", "classes") else 0):
            name = {"column": f"{split}{at}", "paths": f"{split}/{at}", "classes": f"{split}/{NAMES[at % 3]}/{at}"}[
                form
            ]
            write(f"d/{name}.png", picture(at % 3))
            lines.append(f"{name}.png,{NAMES[at % 3]}" + (f",{split}" if form == "column" else ""))
    if form in ("column", "paths"):
        write("d/metadata.csv", "\n".join(["file_name,label" + (",split" if form == "column" else ""), *lines]))
    data = JobData("d", claret.load("m.onnx"), claret.TrainOptions())
    assert (len(data.samples), len(data.held_out_samples)) == (6, 2)
    assert train("d")["val_accuracy"] == [1]
    for split, count in (None, 4), ("val", 2), ("train", 6):
        assert claret.evaluate("m.onnx", "d", split=split)["samples"] == count
    assert [row["label"] for row in claret.run("m.onnx", "d", "out.jsonl", split="validation")] in (
        NAMES[:2],
        NAMES[1::-1],
    )


@pytest.mark.parametrize("form", ["columns", "lists", "spaces"])
def test_several_labels(form):
    lines = ["image,a,b,c" if form == "columns" else "image,tags"]
    for at, colours in enumerate([(0,), (1,), (2,), (0, 1), (1, 2), (0, 2)]):
        write(f"d/{at}.png", picture(*colours))
        names = ["abc"[x] for x in colours]
        cells = {"columns": ",".join(str(int(x in colours)) for x in range(3)), "lists": f'"{names}"'}
        lines.append(f"{at},{cells.get(form, ' '.join(names))}")
    write("d/train.csv", "\n".join(lines))
    if form == "spaces":
        with pytest.raises(claret.InputError, match="'a b', which may be one class or several"):
            train("d")
    train("d", replace_head=True, lr=0.3, epochs=20, loss="bce-with-logits" if form == "spaces" else None)
    assert classes() == ["a", "b", "c"]
    assert claret.evaluate("tuned.onnx", "d")["f1"] == 1


def test_numbers():
    publish("d/train.csv", "id,weight,age", "{0},{2}.5,7")
    with pytest.raises(claret.InputError, match="--label; the choices are 'weight', 'age'"):
        train("d")
    publish("e/train.csv", "scan,weight", "{0},{2}.5", "e/{}.png")
    assert train("e", column=["image=scan"], replace_head=True)["mae"]
    publish("e/train.csv", "id,weight", "{0},{2}.5", "e/{}.png")
    with pytest.raises(claret.InputError, match="one class"):
        claret.data.ImageFolder("e", "m.onnx")
    assert train("d", label="weight", replace_head=True, lr=0.05, epochs=40)["mae"][-1] < 0.2


def test_folders_of_classes_count_before_a_table_beside_them():
    for at, name in enumerate(NAMES):
        write(f"d/{name}/{at}.png", picture(at))
    write("d/train.csv", "image,label\n0.png,blue\n1.png,blue")
    assert claret.evaluate("m.onnx", "d")["accuracy"] == 1
    assert claret.evaluate("m.onnx", "d/train.csv")["accuracy"] == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("d/train/0.png").unlink(), "row 2 names the image '0' in 'id', but"),
        (lambda: write("d/train/more/1.png", picture(0)), "row 3 names the image '1', which may be"),
        (lambda: write("d/train/2.png", picture(0)[:50]), "cannot read the image .*2.png"),
        (lambda: write("d/train.csv", "scan,label\n0,red"), "no column of images; name it with --column"),
        (lambda: write("d/train.csv", "id,label\n0,red\n1,"), "row 3 has nothing in 'label'"),
        (lambda: write("d/train.csv", "id,label\n0,red\n,red"), "row 3 has no image in 'id'"),
    ],
)
def test_bad_rows_are_refused(spoil, message):
    publish("d/train.csv", "id,label", "{0},{1}")
    write("d/test/0.png", picture(2))
    spoil()
    with pytest.raises(claret.InputError, match=message):
        train("d")


def test_embedded_images_are_not_kept_in_memory():
    noise = np.random.default_rng(0).integers(256, size=(80, 80, 3), dtype=np.uint8)
    Image.fromarray(noise).save(buffer := io.BytesIO(), "BMP")
    rows = [{"image": {"bytes": buffer.getvalue()}, "label": "red"}] * 1000
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    data = JobData("rows.parquet", claret.load("m.onnx"), claret.TrainOptions())
    tracemalloc.start()
    count = len(data.samples)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < count * noise.size / 8


@pytest.mark.parametrize("way", ["save", "export", "bytes"])
def test_a_written_model_prepares_images_as_its_folder_says(way):
    write("hub/model.onnx", Path("m.onnx").read_bytes())
    settings = {"image_processor_type": "ViTImageProcessor", "image_mean": [0.1, 0.9, 0.3], "image_std": [0.7] * 3}
    write("hub/preprocessor_config.json", json.dumps(settings))
    write("x.png", picture(0))
    if way == "save":
        claret.load("hub").save("copy.onnx")
    elif way == "export":
        claret.TrainSession("hub").export("copy.onnx")
    else:
        write("copy.onnx", claret.Session("hub").export())
    own, copied, plain = (claret.run(x, "x.png")[0]["score"] for x in ("hub", "copy.onnx", "m.onnx"))
    assert own == copied != plain


def test_a_row_with_a_weight_is_refused_unless_that_is_its_label():
    publish("d/train.csv", "image,label,Weight", "{0}.png,{1},{2}")
    with pytest.raises(claret.InputError, match="row 2 has a `weight`"):
        train("d")
    with pytest.raises(claret.InputError, match="row 2 has a `weight`"):
        claret.evaluate("m.onnx", "d")
    assert len(claret.run("m.onnx", "d/train.csv")) == 6
    for options in {"ignore_column": "weight"}, {"label": "weight"}:
        assert len(train("d", **options)["loss"]) == 1
    for table in "image,red,green,weight\n0.png,1,0,0", "image,mask,weight\n0.png,1.png,2":
        write("d/train.csv", table)
        with pytest.raises(claret.InputError, match="row 2 has a `weight`"):
            train("d")
