"""Small ONNX models written in ONNX's text syntax, and onnxruntime as their oracle."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared folder is absent")

TARGETS = {
    "numpy": {"device": "cpu"},
    "cpu-backend": {"device": "opencl", "kernels": "cpu", "fallback": False},
    "gpu-backend": {"device": "opencl", "kernels": "gpu", "fallback": False},
}
on_every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
on_numpy_and_opencl = pytest.mark.parametrize("device", ["cpu", "opencl"])


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), np.float32)


def model(text, opset=17, **weights):
    """A weight is an array, or a shape for random values. In its name, two underscores stand for a dot."""
    contrib = ', "com.microsoft": 1' * ("com.microsoft" in text)
    proto = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}{contrib}]> graph {text}')
    for seed, (name, value) in enumerate(weights.items()):
        array = normal(*value, seed=seed) * 0.4 if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(numpy_helper.from_array(array, name.replace("__", ".")))
    for node in proto.graph.node:
        node.input[:] = [name.replace("__", ".") for name in node.input]
    return proto


def mlp():
    text = """(float[N, 5] x) => (float[N, 3] y) {
        h = Gemm<transB = 1>(x, fc1__weight, fc1__bias)
        a = Tanh(h)
        y = Gemm<transB = 1>(a, fc2__weight, fc2__bias)
    }"""
    return model(text, fc1__weight=(7, 5), fc1__bias=(7,), fc2__weight=(3, 7), fc2__bias=(3,))


def cnn(batch="N"):
    text = f"""(float[{batch}, 2, 6, 5] x) => (float[{batch}, 3] y) {{
        c = Conv<pads = [1, 1, 1, 1]>(x, conv__weight)
        n = BatchNormalization<momentum = 0.8>(c, bn__scale, bn__bias, bn__mean, bn__var)
        r = Relu(n)
        p = GlobalAveragePool(r)
        f = Flatten(p)
        y = MatMul(f, fc__weight)
    }}"""
    statistics = {"bn__mean": (4,), "bn__var": np.float32([1, 2, 0.5, 1.5])}
    return model(text, conv__weight=(4, 2, 3, 3), bn__scale=(4,), bn__bias=(4,), **statistics, fc__weight=(4, 3))


def folded_cnn(depth=2, side=6):
    """As exporters write a network whose convolutions had a BatchNorm each."""
    convolutions = "".join(
        f"c{at} = Conv<pads = [1, 1, 1, 1]>(r{at}, conv{at}__weight, conv{at}__bias) r{at + 1} = Relu(c{at}) "
        for at in range(depth)
    )
    text = f"""(float[N, 3, {side}, {side}] r0) => (float[N, 3] y) {{
        {convolutions}
        p = GlobalAveragePool(r{depth})
        f = Flatten(p)
        y = Gemm<transB = 1>(f, fc__weight, fc__bias)
    }}"""
    weights = {}
    for at in range(depth):
        weights |= {f"conv{at}__weight": normal(4, 4 if at else 3, 3, 3, seed=at) / 4, f"conv{at}__bias": (4,)}
    return model(text, **weights, fc__weight=(3, 4), fc__bias=(3,))


def serve(source, inputs, optimized=True):
    """onnxruntime's outputs, as a list."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if not optimized:  # its fusions may round more than the graph says
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    contents = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(contents, options).run(None, inputs)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def assert_weights_equal(first, second):
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], strict=True, err_msg=name)
