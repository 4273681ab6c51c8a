"""Encodings, YAML and JSON files, and the letter case of options."""

import json
import random
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import claret
from claret.runtime.model.formats.text_files import read_text
from tests.support import TRIALS
from tests.support.models import mlp, model, normal

WESTERN = ["café", "Ærø", "25°C", "µm", "€", "½", "“q”", "ñ", "É", "dog"]


def table(labels):
    rows = (",".join([*(f"{x:.2f}" for x in row), labels[at % len(labels)]]) for at, row in enumerate(normal(12, 5)))
    return "\n".join(["a,b,c,d,e,label", *rows])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_small_files_are_read_in_their_encoding(tmp_path, encoding):
    words = WESTERN + ["Ã£", "кошка", "上下不三", "🙂"] * (encoding != "cp1252")
    for seed in range(TRIALS * 5):
        choose = random.Random(seed)
        rows = [["a", choose.choice(words)], *([str(at), choose.choice(words)] for at in range(choose.randint(1, 4)))]
        text = choose.choice(["\n", "\r\n"]).join(map(choose.choice(",;\t").join, rows))
        (tmp_path / "data.csv").write_bytes(text.encode(encoding))
        with warnings.catch_warnings(record=True, action="always") as said:
            assert read_text(tmp_path / "data.csv") == text, seed
        assert len(said) == (encoding == "cp1252" and not text.isascii()), seed


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [("cp1251", ["кот", "пёс", "чиж"]), ("GBK", ["羊", "岩", "树"]), ("Shift_JIS", ["犬", "猫", "表"])],
)
def test_a_legacy_encoding_is_named_and_can_be_chosen(command, tmp_path, encoding, labels):
    onnx.save(mlp(), tmp_path / "model.onnx")
    (tmp_path / "data.csv").write_bytes(table(labels).encode(encoding))
    with pytest.warns(UserWarning, match=r"data\.csv is not UTF-8, and was read in the encoding cp1252.*--encoding"):
        command("run model.onnx --input data.csv --device cpu")
    with warnings.catch_warnings(record=True, action="always") as said:
        assert command(f"train model.onnx --data data.csv --device cpu --encoding {encoding}")[0] == 0
        assert claret.data.Table(tmp_path / "data.csv", mlp(), encoding=encoding).classes == sorted(labels)
    assert not [x for x in said if "encoding" in str(x.message)]
    assert json.loads(claret.load(tmp_path / "tuned.onnx").metadata["claret.classes"]) == sorted(labels)


@pytest.mark.parametrize(
    "line",
    [
        *(f"{name} model.onnx --input" for name in ("run", "bench", "inspect", "compare", "tune")),
        "convert model.onnx out.claret --compile --input",
        "quantize model.onnx --data",
        "train model.onnx --data",
    ],
)
def test_every_command_that_reads_a_table_takes_its_encoding(command, tmp_path, line):
    onnx.save(mlp(), tmp_path / "model.onnx")
    (tmp_path / "data.csv").write_bytes(table(["dog", "café"]).encode("cp1252"))
    assert "line 3 is not text in the encoding ascii" in command(f"{line} data.csv --encoding ascii")[0]


@pytest.mark.parametrize("contents", ["a,b\n1,2".encode("utf-16-le"), b"PK\x03\x04\0\0\xe9", b"\x81\x8d"])
def test_what_is_no_text_is_refused(tmp_path, contents):
    (tmp_path / "data.csv").write_bytes(contents)
    with pytest.raises(claret.InputError, match=r"data\.csv is not text in UTF-8"):
        read_text(tmp_path / "data.csv")


def test_an_unknown_encoding_is_refused(tmp_path):
    (tmp_path / "data.csv").write_text("a\n1\n")
    for name in "klingon", "hex":
        with pytest.raises(claret.InputError, match=f"the encoding '{name}' is unknown"):
            read_text(tmp_path / "data.csv", name)


@pytest.fixture
def profile(tmp_path):
    claret.calibrate(mlp(), [{"x": normal(9, 5)}], "cpu").save(tmp_path / "profile.yaml")
    return tmp_path / "profile.yaml"


def test_a_profile_reads_the_same_after_an_editor(profile):
    want, text = claret.quantize(mlp(), profile).to_bytes(), profile.read_text()
    for key in "version:", "tensors:", "min:":
        text = text.replace(key, key.title())
    profile.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert claret.quantize(mlp(), profile).to_bytes() == want


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    min:", "\tmin:", "line 6, column 1 is not YAML: .*tab"),
        ("min: ", "min: about ", "line 6: 'min' must be a number, but is 'about "),
        ("reach:", "range:", "line 5: 'x' lacks 'reach'"),
        ("max:", "min:", "line 7: 'min' is given twice"),
        ("histogram: 0 ", "histogram: ", "line 9: 'histogram' must"),
    ],
)
def test_a_fault_in_a_profile_is_named_by_its_line(profile, old, new, message):
    profile.write_text(profile.read_text().replace(old, new, 1))
    with pytest.raises(claret.InputError, match=message):
        claret.Profile.load(profile)


def test_dump_settings_read_the_same_after_an_editor(tmp_path):
    settings = {"Dump_Mode": "1", "PATH": "é", "net_name": " net ", "Kernels": ["Conv"], "input_output": 2}
    (tmp_path / "dump.json").write_text(json.dumps({"Common_Dump_Settings": settings}, ensure_ascii=False), "utf-16")
    dump = claret.Dump.from_json(tmp_path / "dump.json")
    assert dump == claret.Dump(Path("é/net"), ["Conv"], inputs=False)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("", "line 4, column 1 is not JSON|line 2, .* is not JSON"),
        ('"dump_mode": 3', "line 3: 'dump_mode' must be 0 or 1"),
    ],
)
def test_a_fault_in_dump_settings_is_named_by_its_line(tmp_path, last, message):
    (tmp_path / "dump.json").write_text(f'{{"common_dump_settings": {{\n"path": "dumps",\n{last}\n}}}}')
    with pytest.raises(claret.InputError, match=message):
        claret.Dump.from_json(tmp_path / "dump.json")


def test_dump_settings_that_are_not_followed_are_named(tmp_path):
    common = {"path": "dumps", "iteration": "0|5-8", "saved_data": "tensor", "support_device": [0], "kernel": []}
    (tmp_path / "dump.json").write_text(
        json.dumps({"common_dump_settings": common, "e2e_dump_settings": {"enable": 0}})
    )
    with pytest.warns(UserWarning, match="ignored") as said:
        claret.Dump.from_json(tmp_path / "dump.json")
    assert [str(x.message).split("'")[1] for x in said] == ["iteration", "kernel", "enable"]


def test_options_mean_the_same_in_any_letter_case():
    proto, x = model("(float[N, 300] x) => (float[N, 300] y) { y = MatMul(x, w) }", w=(300, 300)), normal(2, 300)
    lower = claret.Session(proto, "opencl", "cpu", precision="float16", pin={"MatMul": "opencl"})
    upper = claret.Session(proto, "OpenCL", "CPU", precision="Float16", pin={"MatMul": "OpenCL"})
    np.testing.assert_array_equal(upper.run(x)["y"], lower.run(x)["y"])
    assert (upper.precision, upper.memory().live) == ("float16", lower.memory().live)
    assert upper.export(format="ONNX", weights="INT8") == lower.export(format="onnx", weights="int8")


def test_so_do_those_of_the_command_line(command, tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    (tmp_path / "data.csv").write_text(table("012"))
    options = "--loss cross-entropy --optimizer adamw --schedule cosine --device cpu"
    for name, case in ("lower", str.lower), ("upper", str.upper):
        assert command(f"train model.onnx --data data.csv --output {name}{case('.onnx')} {case(options)}")[0] == 0
    assert (tmp_path / "upper.ONNX").read_bytes() == (tmp_path / "lower.onnx").read_bytes()
