"""Python's operators on an nn.Tensor, against the same expression on numpy arrays."""

import numpy as np
import pytest

import claret
from claret import nn
from tests.support.models import cnn, normal, serve

A, B = np.float32([[-3.5, 0, 2, np.nan]]), np.float32([[2, 0, -1.5, 1]])
COUNTS = np.array([[-7, 0, 2, 5]])
EXPRESSIONS = {
    "equal": lambda a, b, n: a == b,
    "unequal": lambda a, b, n: a != b,
    "number-first": lambda a, b, n: 1 - (0 == a),  # noqa: SIM300
    "array-first": lambda a, b, n: B != a,  # noqa: SIM300
    "at-most": lambda a, b, n: a <= b,
    "at-least": lambda a, b, n: a >= b,
    "logic": lambda a, b, n: ((a > 0) & (b < 0)) | (~(n == 0) ^ (b > 1)),
    "product-of-masks": lambda a, b, n: (a > 0) * (n != 0) * b,
    "fraction": lambda a, b, n: n == 2.5,
    "true-division": lambda a, b, n: n / 2,
    "floor-division": lambda a, b, n: n // 2 + b // 0.75,
    "remainder": lambda a, b, n: n % 3 + b % -0.75,
    "powers": lambda a, b, n: 2**b + n**2,
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_operators_go_element_by_element(expression):
    arrays = {"a": A, "b": B, "n": COUNTS}
    inputs = [nn.Input(name, (None, 4), x.dtype) for name, x in arrays.items()]
    network = nn.build(inputs, {"y": expression(*inputs)})
    for got in claret.Session(network, "cpu").run(arrays)["y"], serve(network.to_bytes("onnx"), arrays)[0]:
        np.testing.assert_allclose(got.astype(float), expression(*arrays.values()).astype(float), rtol=1e-6)


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_comparisons_are_written_for_the_opset_of_a_backbone(opset):
    backbone, x = cnn(), normal(2, 2, 6, 5)
    backbone.opset_import[0].version = opset

    def head(r):
        return 1.0 * (r == 0) + 2.0 * (r >= 0.5) + 4.0 * (r <= 0.25)

    (features,) = serve(claret.load(backbone).cut("r").to_bytes("onnx"), {"x": x})
    np.testing.assert_array_equal(
        serve(nn.attach(backbone, head, at="r").to_bytes("onnx"), {"x": x})[0], head(features)
    )


@pytest.mark.parametrize("use", [bool, lambda x: 0 < x < 1, lambda x: max(x, 0), lambda x: 0 in x, np.asarray])
def test_a_tensor_has_no_value_for_python_to_branch_on(use):
    with pytest.raises(claret.InputError, match="has no value while a model is built"):
        use(nn.Input("x", (None, 4)))
