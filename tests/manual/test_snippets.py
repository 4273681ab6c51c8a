"""Runs the manual's Python, and the docstrings' examples. The tutorials need downloads, so ci/tutorials runs them."""

import doctest
import inspect
import re
import sys
from pathlib import Path

import onnx
import pytest
import soundfile

import claret
from tests.support import language, speech

ROOT = Path(__file__).parents[2]


def snippets(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


# The architecture's are parts of source files.
PAGES = [x for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if snippets(x) and x.stem != "architecture"]


def public_objects():
    for name in claret.__all__:
        if inspect.ismodule(found := getattr(claret, name)):
            yield from ((f"{name}.{inner}", getattr(found, inner)) for inner in getattr(found, "__all__", ()))
        else:
            yield name, found


PUBLIC = dict(public_objects())


@pytest.fixture(autouse=True)
def _sample_files(tmp_path, monkeypatch, _clean_environment):
    """The manual's first page writes them. Each other page starts with only those."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLARET_DEVICE", "cpu")
    exec(snippets(ROOT / "docs/index.md")[0], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_python_runs(page, tmp_path):
    if page.stem in ("text", "adapters", "generating", "preferences", "encoders"):
        language.write_folder(tmp_path / "smollm2", language.fused_decoder())
        language.write_folder(tmp_path / "minilm", language.encoder(), None)
    if page.stem == "speech":
        speech.write_model(tmp_path / "whisper")
        soundfile.write("meeting.wav", speech.tone("low"), speech.RATE)
    exec("\n".join(snippets(page)), {})
    for written in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(written)


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if ">>>" in inspect.getsource(x)])
def test_a_docstrings_examples_run(name):
    names = {}
    exec(snippets(ROOT / "docs/reference/index.md")[0], names)
    for example in doctest.DocTestFinder().find(PUBLIC[name], name, sys.modules[PUBLIC[name].__module__], names):
        assert not doctest.DocTestRunner().run(example).failed


def test_every_public_name_has_a_docstring_and_a_place_in_the_reference():
    listed = re.findall(r"^::: claret\.(\S+)", "".join(x.read_text() for x in ROOT.glob("docs/reference/*.md")), re.M)
    for name, found in PUBLIC.items():
        assert '"""' in inspect.getsource(found), name
        assert not found.__doc__.startswith(f"{found.__name__}("), name  # a dataclass makes up one
        assert {name, name.partition(".")[0]} & set(listed), name
