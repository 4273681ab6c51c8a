"""Files as exporters write them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import claret
from claret import losses, optim
from tests.support.models import SHARED, mlp, model, needs_shared, normal, on_numpy_and_opencl, serve


def row_by_row(proto, x):
    return np.concatenate([serve(proto, {"x": row[None]})[0] for row in x])


@on_numpy_and_opencl
@pytest.mark.parametrize("declared", ["1", "N"])
@pytest.mark.parametrize("shape", [[1, 6], [1, -1]])
def test_a_batch_of_one_baked_into_a_reshape_is_freed(shape, declared, device):
    text = (
        f"(float[{declared}, 2, 3] x) => (float[{declared}, 4] y) {{ flat = Reshape(x, shape)  y = MatMul(flat, w) }}"
    )
    proto, x = model(text, shape=np.array(shape), w=(6, 4)), normal(5, 2, 3)
    session = claret.TrainSession(proto, device=device)
    np.testing.assert_allclose(session.run(x)["y"], row_by_row(proto, x), atol=1e-5)
    assert session.step(x, [0, 1, 2, 3, 0]) > session.step(x, [0, 1, 2, 3, 0])


def test_a_graph_that_would_mix_the_samples_runs_them_one_by_one():
    proto = model("(float[1, 3] x) => (float[1, 3] y) { mean = ReduceMean(x)  y = Sub(x, mean) }")
    with pytest.warns(UserWarning, match="in parts"):
        y = claret.Session(proto, "cpu").run(normal(4, 3))["y"]
    np.testing.assert_allclose(y, row_by_row(proto, normal(4, 3)), atol=1e-6)


@pytest.mark.parametrize("size", [1, 5])
def test_a_batch_that_is_baked_into_a_constant_runs_in_parts(size):
    proto = model("(float[2, 3] x) => (float[2, 3] y) { y = Div(x, rows) }", rows=np.float32([[1, 2, 3]] * 2))
    with pytest.warns(UserWarning, match="in parts"):
        y = claret.Session(proto, "cpu").run(normal(size, 3))["y"]
    np.testing.assert_allclose(y, normal(size, 3) / np.float32([1, 2, 3]), strict=True)


def test_a_batch_that_cannot_be_confirmed_is_refused():
    proto = model("(float[2, 3] x) => (float[2, 3] y) { y = Softmax<axis = 0>(x) }")
    with pytest.raises(claret.InputError, match=r"'x' of shape \[4, 3\] \(declared \[2, 3\]\).*dynamic batch axis"):
        claret.Session(proto, "cpu").run(normal(4, 3))


def merged():
    text = "(float[N, 3] x) => (float[N, 3] y) { b = Identity(a)  h = Add(x, a)  t = Tanh(h)  y = Add(t, b) }"
    return model(text, a=np.zeros(3, np.float32))


def test_merged_weights_are_named_in_a_warning():
    with pytest.warns(UserWarning, match="train as one: a = b"):
        assert claret.TrainSession(merged(), device="cpu").trainable == ["a"]


def test_merged_weights_can_be_separated():
    session, x = (
        claret.TrainSession(merged(), losses.MSE(), optim.SGD(0.1), separate_merged=True, device="cpu"),
        normal(4, 3),
    )
    session.step(x, x + 1)
    assert not np.allclose(*session.weights().values())
    np.testing.assert_allclose(session.run(x)["y"], serve(session.export(), {"x": x})[0], atol=1e-6)


def as_constants(proto):
    nodes = [helper.make_node("Constant", [], [x.name], value=x) for x in proto.graph.initializer] + list(
        proto.graph.node
    )
    proto.graph.CopyFrom(helper.make_graph(nodes, "graph", proto.graph.input, proto.graph.output))


def as_inputs_too(proto):
    proto.graph.input.extend(
        helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in proto.graph.initializer
    )


def with_odd_dimensions(proto):
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "?"


def with_spare_opsets(proto):
    proto.opset_import.extend([helper.make_opsetid("ai.onnx.ml", 2), helper.make_opsetid("", 17)])


def in_float16(proto):
    for x in proto.graph.initializer:
        x.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(x).astype(np.float16), x.name))
    for value in *proto.graph.input, *proto.graph.output:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16


@pytest.mark.parametrize("habit", [as_constants, as_inputs_too, with_odd_dimensions, with_spare_opsets, in_float16])
def test_a_file_trains_and_keeps_its_form(habit):
    habit(proto := mlp())
    session = claret.TrainSession(proto, optimizer=optim.Adam(0.05), device="cpu")
    (spec,) = session.model.inputs
    x = normal(60, 5).astype(spec.dtype)
    session.fit(x, x[:, :3].argmax(1), epochs=15)
    assert len(session.trainable) == 4
    assert (serve(session.export(), {"x": x})[0].argmax(1) == x[:, :3].argmax(1)).mean() > 0.9
    exported = onnx.load_from_string(session.export()).graph
    assert (exported.input, len(exported.node)) == (proto.graph.input, len(proto.graph.node))


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("models/*.onnx")), ids=lambda path: path.stem)
def test_real_models_match_onnxruntime(path):
    inputs = dict(np.load(path.with_suffix(".npz")))
    for got, want in zip(claret.Session(path, "cpu").run(inputs).values(), serve(path, inputs), strict=True):
        if isinstance(want, list):
            assert got == [pytest.approx(row, rel=1e-4) for row in want]
        else:
            share = 3e-2 if want.dtype == np.float16 else 1e-4
            np.testing.assert_allclose(got, want, 0, share * np.abs(want).max(), strict=True)
