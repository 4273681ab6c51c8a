import re
import zipfile
from pathlib import Path

import numpy as np
import onnx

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


def test_the_readme_example_runs(tmp_path):
    onnx.save(cnn(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(40, 2, 6, 5), labels=np.arange(40) % 3)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    result = python("-c", example, cwd=tmp_path, CLARET_DEVICE="cpu")
    assert result.returncode == 0, result.stderr
    onnx.checker.check_model(tmp_path / "tuned.onnx")
