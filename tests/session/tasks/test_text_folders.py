"""Saving a text model's folder over another."""

import json
import os

import numpy as np
import onnx
import pytest

import claret
from claret.runtime.model.formats import onnx_file
from claret.text import TextEncoder
from tests.support import language


def contents(folder):
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def encoder(tmp_path):
    return TextEncoder(language.write_folder(tmp_path / "base", language.encoder(), None), device="cpu")


@pytest.fixture
def earlier(tmp_path):
    folder = language.write_folder(tmp_path / "earlier", language.encoder())
    onnx.save(language.encoder(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    modules = [{"type": "Transformer", "path": ""}, {"type": "Dense", "path": "dense"}]
    settings = ["generation_config.json", "dense/config.json", "dense/model.safetensors", "chat_template.jinja"]
    write_files(folder, {"modules.json": modules, "additional_chat_templates/tools.jinja": "{}"})
    write_files(folder, dict.fromkeys([*settings, "notes.txt", "results.json", "dense/notes.txt"], "{}"))
    return folder


def test_an_earlier_model_goes_whole_and_other_files_stay(encoder, earlier, tmp_path):
    encoder.save(tmp_path / "clean")
    encoder.save(earlier)
    others = dict.fromkeys(["notes.txt", "results.json", "dense/notes.txt"], b"{}")
    assert contents(earlier) == contents(tmp_path / "clean") | others


@pytest.mark.parametrize("problem", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_at_any_move_leaves_the_earlier_model(encoder, earlier, monkeypatch, problem):
    before, replace, left = contents(earlier), os.replace, 0

    def fail_once(*paths):
        nonlocal left
        left -= 1
        if left == 0:
            raise problem
        replace(*paths)

    monkeypatch.setattr(os, "replace", fail_once)
    for at in range(1, 19):
        left = at
        with pytest.raises((claret.InputError, KeyboardInterrupt)):
            encoder.save(earlier)
        assert contents(earlier) == before


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "onnx/model_int8.onnx"])
def test_a_folder_with_anothers_files_is_refused(encoder, tmp_path, name):
    write_files(tmp_path / "mine", {name: "{}"})
    with pytest.raises(claret.InputError, match=name.rpartition("/")[2]):
        encoder.save(tmp_path / "mine")
    assert contents(tmp_path / "mine") == {name: b"{}"}


def test_the_untuned_weights_stay_behind(encoder, tmp_path):
    before = set(contents(tmp_path / "base"))
    write_files(tmp_path / "base", dict.fromkeys(["model.safetensors", "pytorch_model.bin", "onnx/model_O2.onnx"], ""))
    encoder.save(tmp_path / "tuned")
    assert set(contents(tmp_path / "tuned")) == before


@pytest.mark.parametrize("is_large", [False, True])
def test_the_config_names_the_data_files_that_are_there(encoder, tmp_path, monkeypatch, is_large):
    named = {"use_external_data_format": {"model.onnx": 2, "model_q4.onnx": 1}, "dtype": "fp32"}
    write_files(tmp_path / "base", {"config.json": {"transformers.js_config": named}})
    if is_large:
        monkeypatch.setattr(onnx_file, "LARGEST_FILE", 100)
    encoder.save(tuned := tmp_path / "tuned")
    named = json.loads((tuned / "config.json").read_text())["transformers.js_config"]
    assert named == {"dtype": "fp32"} | ({"use_external_data_format": {"model.onnx": 1}} if is_large else {})
    assert (tuned / "model.onnx_data").exists() == is_large
    np.testing.assert_array_equal(TextEncoder(tuned, device="cpu").embed(["a film"]), encoder.embed(["a film"]))
