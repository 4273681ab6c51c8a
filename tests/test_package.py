import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from claret.session.building import custom_ops
from tests.support.models import cnn, normal
from tests.support.processes import python

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_pure_python_and_whole(tmp_path):
    result = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    assert result.returncode == 0, result.stderr
    (wheel,) = tmp_path.glob("claret-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    sources = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("claret/**/*.cl")}
    assert len(sources) > 5
    assert sources | {"claret/py.typed"} <= names
    assert "License-Expression: Apache-2.0" in metadata


def snippets(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if snippets(path) and path.stem != "architecture"
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    monkeypatch.setattr(custom_ops, "lower_directly", lambda **_: None)  # other tests count the ops
    data = {"x": normal(40, 2, 6, 5), "labels": np.arange(40) % 3}
    onnx.save(cnn(), "model.onnx")
    np.savez("data.npz", **data)
    exec("\n".join(snippets(page)), data)
    for written in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(written)
