import os

import numpy as np
import onnx
import pytest

import claret
from tests.support.models import mlp, model, normal


def test_loads_paths_bytes_and_protos(tmp_path):
    proto, path = mlp(), tmp_path / "model.onnx"
    proto.graph.input.append(onnx.helper.make_tensor_value_info("fc1.bias", onnx.TensorProto.FLOAT, [7]))
    claret.load(proto).save(path)
    for source in path, str(path), path.read_bytes(), proto:
        loaded = claret.load(source)
        assert loaded.inputs == [claret.TensorSpec("x", ("N", 5), np.dtype(np.float32))]
        assert [spec.name for spec in loaded.outputs] == ["y"]
        assert loaded.to_proto() == proto


def test_external_data_is_read_from_beside_the_file(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(mlp(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    want = claret.Session(mlp(), "cpu").weights()["fc1.weight"]
    np.testing.assert_array_equal(
        claret.Session(claret.Session(path, "cpu").export(), "cpu").weights()["fc1.weight"], want
    )
    with pytest.raises(claret.ModelError, match="load it by its path"):
        claret.load(path.read_bytes())
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(claret.ModelError, match=r"weights\.bin"):
        claret.load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04 a checkpoint", "PyTorch"),
        (mlp().SerializeToString()[:200], "cut short"),
        (b"hello", "not an ONNX model|not a whole ONNX model"),
    ],
    ids=["empty", "lfs", "zip", "truncated", "text"],
)
def test_a_bad_file_names_its_cause(tmp_path, contents, message):
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(claret.ModelError, match=rf"bad\.onnx.*({message})"):
        claret.load(tmp_path / "bad.onnx")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(claret.ModelError, match=r"absent\.onnx: No such file"):
        claret.load(tmp_path / "absent.onnx")


def test_unsupported_ops_are_listed_together():
    proto = model("(float[2] x) => (float[2] y) { a = acme.Warp(x)\ny = Frobnicate(a) }")
    with pytest.raises(claret.ModelError, match=r"acme\.Warp \('a'\); Frobnicate \('y'\)"):
        claret.Session(proto, "cpu")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMul(x, w)", r"MatMul node 'y': cannot multiply .*\[2\] and .*\[3, 3\]"),
        ("y = Add(x, nowhere)", "reads 'nowhere'"),
        ("a = Relu(y)\ny = Add(x, a)", "cycle through Relu node"),
        ("y = Relu<colour = 1>(x)", "Relu node 'y'.*colour"),
    ],
)
def test_an_inconsistent_graph_names_its_node(body, message):
    with pytest.raises(claret.ModelError, match=message):
        claret.Session(model(f"(float[2] x) => (float[2] y) {{ {body} }}", w=(3, 3)), "cpu").run(normal(2))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(claret.InputError, match="No space left"):
        claret.load(mlp()).save(path)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("model.onnx", b"old")]


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(claret.InputError, match=r"end it in \.onnx"):
        claret.Session(mlp(), "cpu").export(tmp_path / "model.pt")
