"""CSV files, image folders, odd arrays and limits."""

import csv
import io
import json
import random
import signal

import numpy as np
import onnx
import pytest
from PIL import Image

import claret
from claret import nn
from claret.session.data import csv_table
from claret.session.data.csv_table import read_table
from claret.session.data.images import Preparation
from tests.support import TRIALS
from tests.support.models import mlp, model, normal, serve
from tests.support.processes import ROOT, python


def table_of(tmp_path, contents):
    (tmp_path / "data.csv").write_bytes(contents)
    return read_table(tmp_path / "data.csv")


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_a_table_reads_the_same_however_it_is_saved(tmp_path):
    for seed in range(TRIALS):
        choose, values = random.Random(seed), np.round(normal(6, 3, seed=seed).astype(float) * 50, 2)
        delimiter, mark = choose.choice([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", ".")])
        rows = [[*(f"{x:.2f}".replace(".", mark) for x in row), "café"] for row in values]
        rows.insert(0, list(map(choose.choice([str.upper, str.lower]), ["a", "b", "c", "kind"])))
        rows.insert(choose.randrange(1, 8), [""] * choose.choice([1, 4]))
        rows[:0] = choose.choice([[], [["My data"]], [["My data", "", "", ""], [""] * 4]])
        text = choose.choice(["\n", "\r\n", "\r"]).join(delimiter.join(row) for row in rows)
        table = table_of(tmp_path, text.encode(choose.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
        assert (table.numbers([0, 1, 2]).tolist(), table.texts(table.column("Kind"))) == (
            values.tolist(),
            ["café"] * 6,
        ), seed


def rows_of(table):
    return [table.header, *([record.split("\0")[at] for at in table.places] for record in table.records)]


TEXTS = [
    "SELECT {} FROM t;",
    "ls | head {}",
    "a={};b=2",
    "{}|y|z",
    "good, {} film",
    "x\t{}",
    "    return {}",
    "{} \n\tb; c\n",
    'say "{}"',
]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", "My chats\n", "Export, May; v2\nBy me, at home\n\n"])
@pytest.mark.parametrize("header", [["text"], ["Prompt", "Completion"], ["question", "context", "answer"]])
def test_texts_come_back_as_they_were_written(tmp_path, delimiter, title, header):
    for pattern in TEXTS:
        rows = [header, *([pattern.format(name + letter) for name in header] for letter in "abcdefg")]
        csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([*([x] for x in title.splitlines()), *rows])
        assert rows_of(table_of(tmp_path, file.getvalue().encode())) == rows, pattern


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("command\nls | head\ncat | wc\n", [["command"], ["ls | head"], ["cat | wc"]]),
        ("review\ngood; fun\nbad\nlong\n", [["review"], ["good; fun"], ["bad"], ["long"]]),
        ("x\n1,5\n2,5\n", [["x"], ["1,5"], ["2,5"]]),
        ("Chats\nq;a\nhi;yes\nho;no\n", [["q", "a"], ["hi", "yes"], ["ho", "no"]]),
        ('a, b\nx , "  y, z"\n', [["a", "b"], ["x", "  y, z"]]),
        ('a\tb\n"Up" is good\t5" tall\n', [["a", "b"], ['"Up" is good', '5" tall']]),
        ("a,b (x|y)\nu,x|y\nv,x\nw,y|x|z\n", [["a", "b (x|y)"], ["u", "x|y"], ["v", "x"], ["w", "y|x|z"]]),
        ('a  "b c"\n1  2.5\n-3 4 \n', [["a", "b c"], ["1", "2.5"], ["-3", "4"]]),
        ("# a b\n1 2\n3 4\n", [["a", "b"], ["1", "2"], ["3", "4"]]),
        ("x kind\n 1.5 cat\n12.0 dog\n", [["x", "kind"], ["1.5", "cat"], ["12.0", "dog"]]),
        ("sep= \nq a\nhi yes\n", [["q", "a"], ["hi", "yes"]]),
        ("1e3 2\n3 4\n", [[], ["1e3", "2"], ["3", "4"]]),
        ("my note\ngood film\nbad film\n", [["my note"], ["good film"], ["bad film"]]),
        ("sep=:\na:b\nx,y:z\n", [["a", "b"], ["x,y", "z"]]),
    ],
)
def test_tables_as_people_type_them(tmp_path, text, rows):
    assert rows_of(table_of(tmp_path, text.encode())) == rows


@pytest.mark.parametrize("word", ["word ", "word,\n"])
def test_a_cell_may_be_long(tmp_path, word):
    rows, limit = [["text", "label"], [word * 30_000, "long"], ["a", "short"]], csv.field_size_limit()
    csv.writer(file := io.StringIO()).writerows(rows)
    assert rows_of(table_of(tmp_path, file.getvalue().encode())) == rows
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("day;a\n01.02.2024;1,5\n02.02.2024;1.200,5\n", [1.5, 1200.5]),
        ('version,a\n1.2.3,1.5\n1.2.4,"1,200.5"\n', [1.5, 1200.5]),
        ("id;a\nx;1,200\ny;12%\n", [1.2, 0.12]),
        ("id;a\nx, y;1.200\nz;3.125\n", [1.2, 3.125]),
        ("id,a\nx, 1.200\ny,TRUE\n", [1.2, 1]),
    ],
)
def test_numbers_as_spreadsheets_spell_them(tmp_path, text, values):
    assert table_of(tmp_path, text.encode()).numbers([1])[:, 0].tolist() == values


def test_words_between_spaces_are_not_taken_for_a_table_unasked(tmp_path):
    (tmp_path / "data.csv").write_text("town kind label\nOslo flat yes\n")
    with pytest.raises(claret.InputError, match="has one column; if spaces part its cells"):
        claret.data.Table(tmp_path / "data.csv", mlp())


def test_columns_are_not_taken_in_an_order_that_their_names_deny(tmp_path):
    known = claret.load(mlp()).with_metadata({"claret.columns": json.dumps(list("abcde"))})
    (tmp_path / "data.csv").write_text("e_,d,c,b,a,label\n1,2,3,4,5,0\n")
    with pytest.raises(claret.InputError, match=r"column 'e'.*another order"):
        claret.data.Table(tmp_path / "data.csv", known)
    (tmp_path / "data.csv").write_text("a,b,c,d,e_,label\n1,2,3,4,5,0\n")
    with pytest.warns(UserWarning, match="taken in order"):
        claret.data.Table(tmp_path / "data.csv", known)


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_a_damaged_table_is_an_input_error_or_a_table(tmp_path):
    outcomes = set()
    for seed in range(TRIALS * 5):
        choose, contents = random.Random(seed), bytearray(b"a,b,c\n1.5,2,3\n4,5e3,6\n7,8,9\n")
        for _ in range(choose.randint(1, 6)):
            contents[(at := choose.randrange(len(contents))) : at + choose.randrange(3)] = bytes(
                [choose.choice(b',;"\n\0.e-\xff1\t ')]
            )
        try:
            outcomes.add((table := table_of(tmp_path, contents)).numbers(list(range(table.width))).ndim)
        except claret.InputError:
            outcomes.add("refused")
    assert outcomes == {2, "refused"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n\n1,2\n3,\n", r"row 4, column 2 \('b'\) is empty"),
        ('a,b\n1,"1,234"\n', "row 2, column 2.*decimal comma or a thousands"),
        ("a;b\n1,5;2.5\n", "row 2, column 2.*does not fit the decimal comma"),
        ("a,b\n1,n/a\n", "row 2, column 2.*not a number"),
        (",a,,b\n,1,,2\n,3,,x\n", r"row 3, column 4 \('b'\) holds 'x'"),
        ("a;b\n1,5;1.200\n", "'1.200'.*without thousands separators"),
        ("a,b\n1,2\n3,inf\n", "row 3, column 2.*not a finite one"),
        ("a b\n1 2\n3 4 5\n6 7\n", "row 3 has a value past column 2"),
        ("a,b\n1,2\n3,4,5\n", "row 3 has a value past column 2"),
        ('a,b\n1,2\n3,"4\n5,6\n', "row 3 opens a quote that is never closed"),
        ("a,b\n1.5,2.5\n3.5,4\0\n", "line 3 holds a zero byte"),
        ('a,b\n1,"2\n3,"4"\n', "row 2 opens a quote"),
    ],
)
def test_a_doubtful_cell_is_named(tmp_path, text, message):
    with pytest.raises(claret.InputError, match=message):
        table_of(tmp_path, text.encode()).numbers([0, 1])


@pytest.mark.parametrize(("row", "message"), [("1,x", "holds 'x'"), ("1", "is empty"), ("1,2,3", "past column 2")])
def test_a_fault_far_down_a_table_is_named_by_its_row(tmp_path, monkeypatch, row, message):
    monkeypatch.setattr(csv_table, "_BLOCK_CELLS", 1000)
    with pytest.raises(claret.InputError, match=f"row 3003.*{message}"):
        table_of(tmp_path, ("a,b\n\n" + "1,2\n" * 3000 + f"{row}\n1,2\n").encode()).numbers([0, 1])


def test_labels_are_text_unless_all_are_numbers(tmp_path):
    assert table_of(tmp_path, b"a,b\n1,2\n3,4\n").labels(1).tolist() == [2, 4]
    assert table_of(tmp_path, b"1,NA\n2,EU\n3,EU\n4,007\n").labels(1).tolist() == ["NA", "EU", "EU", "007"]
    with pytest.warns(UserWarning, match=r"row 3, column 2 \('b'\) holds '\(4\)'.*names of classes"):
        assert table_of(tmp_path, b"a,b\n1,2\n3,(4)\n5,6\n").labels(1).tolist() == ["2", "(4)", "6"]
    with pytest.raises(claret.InputError, match=r"row 3, column 2.*'2\.5 kg'"):
        table_of(tmp_path, b"a,b\n1,1.5\n3,2.5 kg\n5,6\n").labels(1)
    with pytest.raises(claret.InputError, match=r"row 3, column 2.*'NaN'"):
        table_of(tmp_path, b"a,b\n1,2\n3,NaN\n").labels(1)


def test_a_long_table_takes_a_small_multiple_of_its_size(tmp_path):
    rows = np.round(normal(1000, 20).astype(float), 4)
    (tmp_path / "data.csv").write_text("".join(",".join(f"{x:.4f}" for x in row) + "\n" for row in rows) * 200)
    script = """
import pathlib, sys, tracemalloc, numpy
from claret.session.data.csv_table import read_table
tracemalloc.start()
values = read_table(pathlib.Path(sys.argv[1])).numbers(list(range(20)))
print(tracemalloc.get_traced_memory()[1])
numpy.save(sys.argv[2], values)
"""
    result = python("-c", script, tmp_path / "data.csv", tmp_path / "values.npy", cwd=ROOT)
    np.testing.assert_array_equal(np.load(tmp_path / "values.npy"), np.tile(rows, (200, 1)))
    assert int(result.stdout) < 6 * (tmp_path / "data.csv").stat().st_size


def test_a_table_with_text_labels_trains_and_names_its_classes(command, tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    rows = [",".join([*map(str, x), "yes" if x[0] > 0 else "no"]) for x in normal(90, 5)]
    (tmp_path / "data.csv").write_text("\n".join(["a,b,c,d,e,answer", *rows]))
    line = "train model.onnx --data data.csv --label Answer --device cpu --lr 0.05 --epochs 15"
    assert "2 classes ('no', 'yes'), but the model has 3; pass --replace-head" in command(line)[0]
    code, printed = command(f"{line} --replace-head --plot curves.png --freeze fc1.bias")
    assert (code, "81 samples, 9 held out" in printed, (tmp_path / "curves.png").exists()) == (0, True, True)
    (tmp_path / "new.csv").write_text("e;d;c;b;A\n0;0;0;0;2,5\n0;0;0;0;-2,5")
    assert [text.split()[2] for text in command("run tuned.onnx --input new.csv --device cpu")[1].splitlines()] == [
        "yes",
        "no",
    ]


def test_a_column_can_be_left_out(command, tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    x = normal(6, 5)
    rows = [",".join([f"id{at}", *map(str, values), str(at % 3)]) for at, values in enumerate(x)]
    (tmp_path / "data.csv").write_text("\n".join(["name,a,b,c,d,e,label", *rows]))
    line = "train model.onnx --data data.csv --device cpu"
    assert "leave some out with --ignore-column" in command(line)[0]
    assert command(f"{line} --ignore-column Name")[0] == 0
    for name, option in ("model", "--ignore-column name"), ("tuned", ""):  # the tuned one knows its columns
        assert command(f"run {name}.onnx --input data.csv --output out.npz --device cpu {option}")[0] == 0
        with np.load(tmp_path / "out.npz") as outputs:
            expected = serve(onnx.load(tmp_path / f"{name}.onnx"), {"x": x})[0]
            np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16", "turned"])
def test_every_kind_of_image_gives_the_same_pixels(tmp_path, mode):
    grey = np.uint8([[0, 51, 102], [153, 204, 255]])
    image, exif = (
        Image.fromarray(grey.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(grey),
        Image.Exif(),
    )
    if mode == "turned":
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    (image.convert(mode) if mode in ("P", "RGB", "RGBA") else image).save(tmp_path / "image.png", exif=exif)
    np.testing.assert_allclose(
        Preparation(2, 3, 3, "NCHW", [0.5], [2]).apply(tmp_path / "image.png"), [(grey / 255 - 0.5) / 2] * 3, atol=1e-6
    )


GREY = np.uint8([[0, 51, 102], [153, 204, 255]])
WIDE = {
    "8 bits": GREY,
    "16 bits": GREY.astype("<u2") * 257,
    "big-endian": (GREY.astype("u2") * 257).astype(">u2"),
    "32 bits": GREY.astype("i4"),
    "floats to 1": GREY.astype("f4") / 255,
    "floats to 255": GREY.astype("f4"),
    "colour": np.stack([GREY] * 3, -1),
    "with alpha": np.stack([GREY] * 3 + [np.full_like(GREY, 255)], -1),
}
# By EXIF's orientation: how a camera stores an upright picture.
STORED = {
    1: np.copy,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
}
STORED |= {7: lambda x: np.rot90(x, 2).swapaxes(0, 1), 8: lambda x: np.rot90(x, -1)}


def grey_of(path, mean=0, std=1):
    return Preparation(2, 3, 1, "NHW", [mean], [std]).apply(path)


@pytest.mark.parametrize("kind", WIDE)
@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_tiff_of_any_depth_stands_upright(tmp_path, kind, compression):
    for orientation, store in STORED.items():
        Image.fromarray(store(WIDE[kind])).save(
            tmp_path / "a.tif", tiffinfo={274: orientation}, compression=compression
        )
        np.testing.assert_allclose(grey_of(tmp_path / "a.tif"), GREY / 255, atol=1e-6, err_msg=orientation)


def test_other_depths_and_formats(tmp_path):
    (tmp_path / "10.pgm").write_bytes(b"P5 3 2 1020\n" + (GREY.astype("u2") * 4).astype(">u2").tobytes())
    Image.fromarray(~WIDE["16 bits"]).save(tmp_path / "white_is_0.tif", tiffinfo={262: 0})
    Image.fromarray(np.where(GREY == 255, 7, WIDE["16 bits"])).save(tmp_path / "clear.png", transparency=7)
    tiff = io.BytesIO()
    Image.fromarray(WIDE["16 bits"]).save(tiff, "TIFF")
    packed = bytes.fromhex("".join("".join(f"{x * 4095 // 255:03x}" for x in row) + "0" for row in GREY.tolist()))
    twelve = tiff.getvalue().replace(b"\2\1\3\0\1\0\0\0\x10", b"\2\1\3\0\1\0\0\0\x0c")  # BitsPerSample
    (tmp_path / "12.tif").write_bytes(twelve.replace(WIDE["16 bits"].tobytes(), packed.ljust(12)))
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(grey_of(path), GREY / 255, atol=1e-4, err_msg=path.name)


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_an_image_of_unknown_range_needs_its_statistics(tmp_path, dtype):
    Image.fromarray(GREY.astype(dtype) * 10 - 1000).save(tmp_path / "scan.tif")
    with pytest.raises(claret.InputError, match=r"scan\.tif has values from -1000 to 1550.*--mean -1000 --std 2550"):
        grey_of(tmp_path / "scan.tif")
    np.testing.assert_allclose(grey_of(tmp_path / "scan.tif", -1000, 2550), GREY / 255, atol=1e-6)


def test_a_folder_of_images_trains_and_a_photo_gets_its_class(command, tmp_path):
    x = nn.Input("x", (None, 3, 8, 8))
    nn.build(x, nn.Sequential(nn.Conv2d(4, 3), nn.global_avg_pool, nn.Dense(10), nn.softmax)(x)).save(
        tmp_path / "model.onnx"
    )
    for colour in "red", "blue":
        (tmp_path / "data" / colour).mkdir(parents=True)
        (tmp_path / "data" / colour / ".DS_Store").touch()
        for size in range(9, 15):
            Image.new("RGB", (size, 20), colour).save(tmp_path / "data" / colour / f"{size}.JPG")
    code, printed = command(
        "train model.onnx --data data --replace-head --device cpu --lr 0.05 --epochs 9 --lora conv*"
    )
    assert (code, "skipped 2 file" in printed) == (0, True)
    assert json.loads(claret.load(tmp_path / "tuned.onnx").metadata["claret.classes"]) == ["blue", "red"]
    assert command("run tuned.onnx --input data/red/9.JPG --device cpu")[1].startswith("data/red/9.JPG: red (")
    (tmp_path / "data" / "red" / "bad.png").write_bytes(b"nothing")
    assert "bad.png" in command("train tuned.onnx --data data")[0]


def test_ctrl_c_saves_a_checkpoint_that_resumes_to_the_same_file(command, tmp_path, monkeypatch):
    onnx.save(mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(50, 5), labels=np.arange(50) % 3)
    line = "train model.onnx --data data.npz --device cpu --batch-size 8"
    command(f"{line} --output whole.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(
            claret.callbacks.ProgressBar,
            "on_step_begin",
            lambda _, at: at.total_steps == 8 and signal.raise_signal(signal.SIGINT),
        )
        assert command(line)[0] == 130
    assert command(f"{line} --resume tuned.checkpoint.claret")[0] == 0
    assert (tmp_path / "tuned.onnx").read_bytes() == (tmp_path / "whole.onnx").read_bytes()


@pytest.mark.parametrize(
    "form",
    [np.float64, np.ndarray.tolist, np.asfortranarray, lambda x: x.astype(">f4"), lambda x: np.repeat(x, 2, 1)[:, ::2]],
)
def test_arrays_as_people_hand_them_over(form):
    x = normal(3, 5)
    np.testing.assert_allclose(claret.Session(mlp(), "opencl").run(form(x))["y"], serve(mlp(), {"x": x})[0], atol=1e-5)


def test_external_data_cannot_come_from_outside_the_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "secret").write_bytes(bytes(140))
    tensor = (proto := mlp()).graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, "../secret")
    tensor.ClearField("raw_data")
    (tmp_path / "inner" / "model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(claret.ModelError, match=r"external data.*secret"):
        claret.load(tmp_path / "inner" / "model.onnx")


def test_limits_are_refusals_that_say_how_to_raise_them(monkeypatch):
    body = "<body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) { d = Identity(c)  w = Neg(v) }>"
    endless = model(f"(float[1] x) => (float[1] y) {{ y = Loop(most, , x) {body} }}", most=np.array(10**12))
    for name, value in ("max_loop_trips", 50), ("max_nodes", 20), ("max_nesting", 0):
        monkeypatch.setattr(claret.limits, name, value)
        with pytest.raises(claret.ModelError, match=rf"raise claret\.limits\.{name}"):
            claret.Session(endless, "cpu").run([1])


def test_past_a_cap_on_memory_the_answer_is_a_refusal():
    script = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
import claret, numpy as np
from tests.support.models import model
proto = model("(float[1] x, int64[1] size) => (float[N] y) { y = Expand(x, size) }")
for device in "cpu", "opencl":
    session = claret.Session(proto, device)
    for size in 10**13, 800_000_000, 2:
        try:
            print(len(session.run({"x": [1], "size": [size]})["y"]))
        except claret.ClaretError as error:
            print("max_tensor_bytes" in str(error) or "memory" in str(error))
"""
    result = python("-c", script, cwd=ROOT, MALLOC_ARENA_MAX="1", POCL_MAX_PTHREAD_COUNT="2")
    assert result.stdout.split() == ["True", "True", "2"] * 2, result.stderr
