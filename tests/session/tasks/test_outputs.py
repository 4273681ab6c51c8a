"""No output of a job replaces a file that the job reads from inside a folder."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import claret
from claret.session.tasks.partial_answers import PartialAnswers
from tests.support import language
from tests.support.models import model, normal

_TEXTS = "prompt,completion\nmy parcel,desk one\nmy screen,desk two\n"
_NUMBERS = "a,b,c,label\n1,0,0,0\n0,1,0,1\n"
_IMAGES = "file_name,label\na.png,0\nb.png,1\n"
_READERS = {
    _NUMBERS: "(float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }",
    _IMAGES: "(float[N, 3, 4, 4] x) => (float[N, 2] y) { p = GlobalAveragePool(x)  f = Flatten(p)  y = MatMul(f, w) }",
}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    Path("data").mkdir()


@pytest.mark.parametrize("rows", [_TEXTS, _NUMBERS, _IMAGES], ids=["texts", "numbers", "images"])
def test_a_split_is_never_replaced(rows):
    if rows is _TEXTS:
        source = language.write_folder(Path("chat"), language.fused_decoder())
    else:
        onnx.save(model(_READERS[rows], w=normal(3, 2)), source := "m.onnx")
    for name in ("a.png", "b.png") if rows is _IMAGES else ():
        Image.fromarray(np.zeros((4, 4, 3), np.uint8)).save(Path("data", name))
    for file in (files := [Path("data/train.csv"), Path("data/validation.csv")]):
        file.write_text(rows)
    for file in files:
        with pytest.raises(claret.InputError, match="is read by the same command"):
            claret.train(source, "data", history=file, max_steps=1)
    with pytest.raises(claret.InputError, match="is read by the same command"):
        claret.evaluate(source, "data", files[1])
    assert [file.read_text() for file in files] == [rows, rows]


def test_the_answers_of_a_run_that_was_stopped_are_no_data(monkeypatch):
    language.write_folder(Path("chat"), language.fused_decoder())
    Path("data/rows.jsonl").write_text('{"prompt": "my parcel"}\n{"prompt": "my screen"}\n')
    with monkeypatch.context() as patch:
        patch.setattr(PartialAnswers, "remove", lambda _: None)
        want = list(claret.run("chat", "data", "data/out.jsonl", max_new_tokens=1))
    Path("data/out.jsonl").unlink()
    assert Path("data/out.jsonl.partial.jsonl").exists()
    assert list(claret.run("chat", "data", "data/out.jsonl", resume=True, max_new_tokens=1)) == want
