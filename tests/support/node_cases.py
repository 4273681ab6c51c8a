"""ONNX's own node tests."""

import functools
import warnings

import onnx
from onnx.backend.test.loader import load_model_tests


@functools.cache
def node_cases():
    with warnings.catch_warnings():  # onnx overflows on purpose while it makes them
        warnings.simplefilter("ignore")
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]
