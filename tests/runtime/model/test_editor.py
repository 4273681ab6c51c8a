"""Declarations, and edits of a graph. onnxruntime is the oracle."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import claret
from claret import nn
from claret.runtime.model import declarations
from claret.runtime.model.declarations import Role
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.weight_storage import with_storage
from claret.session.nn.heads import with_classes

X = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(32, 32)).astype(np.float32)


def parse(text, header='ir_version: 8, opset_import: ["" : 17]', **weights):
    proto = onnx.parser.parse_model(f"<{header}> graph {text}")
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return proto


def run(model, **inputs):
    onnx.checker.check_model(model.to_proto())
    return onnxruntime.InferenceSession(model.to_bytes()).run(None, inputs)[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: claret.load(model.to_bytes()),
        lambda model: claret.load(model.to_bytes("claret")),
        lambda model: with_storage(model, "float16"),
        lambda model: claret.optimize(model)[0],
    ],
)
@pytest.mark.parametrize("header", ['ir_version: 3, opset_import: ["" : 8]', 'ir_version: 10, opset_import: ["" : 21]'])
def test_declarations_outlast_files_and_edits(change, header):
    text = "(float[2, 32] x, float[32, 32] running_mean) => (float[2, 32] y) { y = MatMul(x, running_mean) }"
    proto = parse(text, header, running_mean=W)
    assert claret.load(proto).weights["running_mean"].role is Role.BUFFER
    declarations.declare_role(proto.graph.initializer[0], Role.PARAMETER)
    declarations.declare_module(proto.graph.node[0], "fc")
    declarations.declare_cache(proto.graph.input[0], "y")
    model = change(claret.load(proto))
    assert model.weights["running_mean"].role is Role.PARAMETER
    assert declarations.declared_module(model.structure.producers["y"].proto) == "fc"
    assert declarations.declared_caches(model.skeleton.graph.input) == {"x": "y"}
    np.testing.assert_allclose(run(model, x=X), X @ W, atol=0.02)


def test_an_unknown_role_is_refused():
    proto = parse("(float[2, 32] x) => (float[2, 32] y) { y = MatMul(x, w) }", w=W)
    proto.graph.initializer[0].metadata_props.add(key="claret.role", value="frozen")
    with pytest.raises(claret.ModelError, match="'w' must be one of parameter"):
        claret.load(proto)


def test_edits_reach_subgraphs_and_leave_the_original():
    text = """(float[2, 32] x, bool c) => (float[2, 32] y) {
        y = If(c) <then_branch = a () => (float[2, 32] t) { m = MatMul(x, w)  t = Relu(m) },
                   else_branch = b () => (float[2, 32] e) { e = Neg(x) }> }"""
    model = claret.load(parse(text, w=W))
    editor = Editor(model)
    relu = editor.producers["t"]
    editor.node("Add", [editor.node("Abs", ["m"], "m"), editor.weight("w", np.float32(1))], "t", exact=True)
    editor.put_after(relu)
    editor.remove(relu)
    editor.rename({"x": "input", "w": "matrix"})
    edited = editor.finish()
    assert list(edited.weights) == ["matrix", "w_2"]
    assert np.shares_memory(edited.values("matrix"), model.values("w"))
    np.testing.assert_allclose(run(edited, input=X, c=np.array(True)), abs(X @ W) + 1, atol=1e-5)
    np.testing.assert_allclose(run(model, x=X, c=np.array(True)), np.maximum(X @ W, 0), atol=1e-5)


@pytest.mark.parametrize(("joint", "role"), [("h = Identity(m)", Role.PARAMETER), ("h = Relu(m)", Role.CONSTANT)])
def test_constant_weights_stay_parameters_under_a_head_that_declares_nothing(joint, role):
    text = "(float[N, 2] x) => (float[N, 1] y) { w = Constant<value = float[2, 1] {1, 2}>()  m = MatMul(x, w) "
    model = claret.load(parse(f"{text} {joint} y = MatMul(h, last) }}", last=W[:1, :1]))
    assert model.weights["w"].role is role


def test_a_last_layer_is_replaced_behind_a_patch_embedding_and_not_before_a_layer_norm():
    layers = nn.Conv2d(8, 4, stride=4), nn.global_avg_pool, nn.Dense(10)
    images, rows = nn.Input("x", ("n", 3, "h", "w")), nn.Input("rows", ("n", 4))
    model, fresh = with_classes(nn.build(images, nn.Sequential(*layers)(images)), 10, 3, seed=0)
    assert len(fresh) == 2
    assert run(model, x=np.ones((1, 3, 8, 8), np.float32)).shape == (1, 3)
    with pytest.raises(claret.ModelError, match="last layer"):
        with_classes(nn.build(rows, nn.LayerNorm()(nn.Dense(10)(rows))), 10, 3, seed=0)


def test_four_bits_reach_a_weight_behind_a_cast():
    text = "(float[2, 32] x) => (float[2, 32] y) { c = Cast<to = 1>(w)  t = Transpose(c)  y = MatMul(x, t) }"
    model = with_storage(claret.load(parse(text, w=W.astype(np.float16))), "int4")
    assert [op.proto.op_type for op in model.structure.ops] == ["MatMulNBits"]
    assert np.linalg.norm(run(model, x=X) - X @ W.T) < 0.15 * np.linalg.norm(X @ W.T)
