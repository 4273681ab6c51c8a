"""Names on the Hugging Face hub, whose two functions for downloads are replaced by a folder."""

import io
import json
import shutil
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import huggingface_hub
import onnx
import pytest

import claret
from claret.runtime.model.formats.hub import Snapshot
from claret.runtime.model.sources import locate
from tests.support import language


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote, cache, revisions = tmp_path / "remote", tmp_path / ("1" * 40), []

    def names(folder):
        return {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}

    def download(name, repo_type, revision, allow_patterns, tqdm_class):
        assert (name, repo_type) == ("owner/repo", "model")
        revisions.append(revision)
        for file in huggingface_hub.utils.filter_repo_objects(names(remote), allow_patterns=allow_patterns):
            (cache / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / file, cache / file)
        return str(cache)

    def publish(files):
        for name, content in files.items():
            (remote / name).parent.mkdir(parents=True, exist_ok=True)
            (remote / name).write_text(json.dumps(content))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(
        huggingface_hub, "get_cached_repo_tree", lambda *_, **__: [SimpleNamespace(path=x) for x in names(remote)]
    )
    return SimpleNamespace(publish=publish, folder=remote, revisions=revisions, downloaded=lambda: names(cache))


@pytest.mark.parametrize("kind", [str, PurePosixPath, PureWindowsPath])
@pytest.mark.parametrize(
    ("name", "revision"),
    [("models/owner/repo", None), ("owner/repo@refs/pr/1", "refs/pr/1"), ("owner/repo@a%2Fb", "a/b")],
)
def test_a_name_gives_its_revision_and_file(hub, kind, name, revision):
    hub.publish({"onnx/model.onnx": 0, "onnx/model[q4].onnx": 0})
    assert locate(kind(f"hf://{name}/onnx/model[q4].onnx")).name == "model[q4].onnx"
    assert hub.downloaded() == {"onnx/model[q4].onnx"}
    assert hub.revisions == [revision, "1" * 40]  # a later commit must not mix in


MODULES = [{"type": "Transformer", "path": "0_Transformer"}, {"type": "Dense", "path": "head"}]


@pytest.mark.parametrize(
    ("path", "needed", "unneeded"),
    [
        ("", {"decoder_model_merged.onnx": 0, "encoder_model.onnx": 0}, ["decoder_model.onnx", "encoder_model.onnx.1"]),
        ("", {"onnx/only.onnx": 0, "onnx/tokenizer.json": 0, "additional_chat_templates/a.jinja": 0}, ["b/c.onnx"]),
        (
            "cpu",
            {"cpu/genai_config.json": {"model": {"decoder": {"filename": "phi.onnx"}}}, "cpu/phi.onnx": 0},
            ["cpu/model.onnx", "cuda/phi.onnx", "cuda/genai_config.json"],
        ),
        (
            "",
            {"modules.json": MODULES, "head/config.json": 0, "head/model.safetensors": 0}
            | {"0_Transformer/tokenizer.json": 0, "0_Transformer/onnx/model.onnx": 0},
            ["0_Transformer/model.safetensors", "head/pytorch_model.bin"],
        ),
    ],
)
def test_a_folder_brings_what_is_read_and_no_more(hub, path, needed, unneeded):
    hub.publish(needed | dict.fromkeys([*unneeded, "model.safetensors", "README.md"], 0))
    assert locate(f"hf://owner/repo/{path}").name == locate(hub.folder / path).name
    assert hub.downloaded() == set(needed)


def test_external_data_comes_under_any_name(hub):
    hub.publish({"model.onnx_data": 0})
    onnx.save(language.encoder(), hub.folder / "model.onnx", save_as_external_data=True, location="weights.pb")
    assert claret.load("hf://owner/repo").values("table").shape == (language.VOCABULARY, language.WIDTH)
    assert hub.downloaded() == {"model.onnx", "weights.pb"}


@pytest.mark.parametrize(
    ("name", "message"),
    [("repo", "not a name like"), ("owner/repo/c.onnx", "no such file"), ("owner/repo", "its files: a.onnx, b.onnx")],
)
def test_a_wrong_name_is_explained(hub, name, message):
    hub.publish({"a.onnx": 0, "b.onnx": 0})
    with pytest.raises(claret.ModelError, match=message):
        claret.load(f"hf://{name}")


INDEX = {"model.safetensors.index.json": {"weight_map": {"a": "model-1.safetensors"}}, "model-1.safetensors": 0}
OTHERS = {"consolidated.safetensors": 0, "pytorch_model.bin": 0, "modeling.py": 0}


def test_safetensors_count_before_onnx_and_only_their_shards_are_fetched(hub):
    hub.publish({"config.json": {"model_type": "llama"}, "onnx/model.onnx": 0} | INDEX | OTHERS)
    assert locate("hf://owner/repo").name == "model.safetensors.index.json"
    assert hub.downloaded() == {"config.json", *INDEX}
    assert locate("hf://owner/repo/onnx").name == locate("hf://owner/repo", prefers_onnx=True).name == "model.onnx"


def test_another_family_is_refused_before_its_weights_are_fetched_unless_it_has_onnx(hub):
    hub.publish({"config.json": {"model_type": "mamba"}} | INDEX)
    with pytest.raises(claret.ModelError, match="'mamba'"):
        locate("hf://owner/repo")
    assert hub.downloaded() == {"config.json"}
    hub.publish({"onnx/model.onnx": 0})
    assert locate("hf://owner/repo").name == "model.onnx"


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("is_cached", [False, True])
def test_progress_shows_only_for_a_download_on_a_terminal(tmp_path, monkeypatch, is_terminal, is_cached):
    """The hub's own `snapshot_download` runs, with its three requests replaced."""
    commit = "1" * 40

    def download_file(*_, filename, tqdm_class, **__):
        if not is_cached:
            with tqdm_class(total=5000) as bar:
                bar.update(5000)
        return filename

    listed = [huggingface_hub.hf_api.RepoFile(path="config.json", size=5000, oid=commit)]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", lambda *_, **__: SimpleNamespace(sha=commit))
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", lambda *_, **__: listed)
    monkeypatch.setattr("huggingface_hub._snapshot_download.hf_hub_download", download_file)
    monkeypatch.setattr("sys.stderr", stderr := io.StringIO())
    stderr.isatty = lambda: is_terminal
    assert Snapshot("hf://owner/repo", ["*.json"]).root.name == commit
    assert "5.00k" in stderr.getvalue() if is_terminal and not is_cached else not stderr.getvalue()
