"""ONNX files whose tensors lie in other files, also behind links."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import claret
from tests.support.models import model, normal, serve

X = normal(2, 40)


def network():
    proto = model("(float[N, 40] x) => (float[N, 40] y) { h = MatMul(x, w)  y = Sum(h, b, c) }", w=(40, 40), b=(40,))
    proto.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(normal(40), "c")))
    return proto


def save(path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"location": "model.onnx_data", "size_threshold": 0, "convert_attribute": True} | options
    onnx.save(network(), path, save_as_external_data=True, **options)


def move_behind_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(target)


def assert_runs(path):
    np.testing.assert_allclose(claret.Session(path, "cpu").run(X)["y"], serve(network(), {"x": X})[0], atol=1e-5)


@pytest.mark.parametrize("folder", ["", "onnx/fp32"])
@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("blobs", ["models--a--b/blobs", "blobs/ab"], ids=["own", "shared"])
def test_a_snapshot_in_the_hugging_face_cache_loads(tmp_path, folder, one_file, blobs):
    save(path := tmp_path / "models--a--b/snapshots/abc" / folder / "model.onnx", all_tensors_to_one_file=one_file)
    for at, file in enumerate(list(path.parent.iterdir())):
        move_behind_link(file, tmp_path / f"{blobs}{at if blobs == 'blobs/ab' else ''}" / str(at))
    if blobs == "blobs/ab":
        (tmp_path / "blobs/.huggingface-shared-blobs").touch()
    assert_runs(path)


def test_data_is_found_through_a_link_to_the_model_or_its_folder(tmp_path):
    save(tmp_path / "real/model.onnx")
    (tmp_path / "folder").symlink_to(tmp_path / "real")
    (tmp_path / "latest.onnx").symlink_to(tmp_path / "real/model.onnx")
    (tmp_path / "backup").hardlink_to(tmp_path / "real/model.onnx_data")
    assert_runs(tmp_path / "folder/model.onnx")
    assert_runs(tmp_path / "latest.onnx")


def test_a_link_that_leaves_the_folder_is_refused(tmp_path):
    save(path := tmp_path / "models--a--b/snapshots/abc/model.onnx")
    move_behind_link(path.with_name("model.onnx_data"), tmp_path / "elsewhere")
    with pytest.raises(claret.ModelError, match=r"links to .*elsewhere, outside the model's folder; copy it"):
        claret.load(path)


def test_a_short_or_missing_blob_is_named(tmp_path):
    save(path := tmp_path / "snapshots/abc/model.onnx")
    move_behind_link(path.with_name("model.onnx_data"), blob := tmp_path / "blobs/aa")
    blob.write_bytes(blob.read_bytes()[:100])
    with pytest.raises(claret.ModelError, match=r"'w' is at bytes 0 to 6,400 of .*aa, which has 100"):
        claret.load(path)
    blob.unlink()
    with pytest.raises(claret.ModelError, match=r"model\.onnx_data is missing"):
        claret.load(path)
