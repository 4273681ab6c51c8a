import zipfile
from pathlib import Path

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
