"""The one fold of BatchNorm, against onnxruntime."""

import numpy as np
import onnx
import pytest

import claret
from claret.runtime.model.transforms.batch_norm import fold_batch_norm
from tests.support.models import model, normal, serve

NORM = {"scale": (4,), "shift": (4,), "mean": (4,), "variance": np.float32([1, 2, 0.5, 3])}


@pytest.mark.parametrize(
    ("layer", "shape", "weights", "is_folded"),
    [
        ("h = Conv(x, w)", (2, 2, 3, 3), {"w": (4, 2, 2, 2)}, True),
        ("alias = Identity(b) h = Conv<group = 2>(x, w, alias)", (2, 2, 3, 3), {"w": (4, 1, 2, 2), "b": (4,)}, True),
        ("h = ConvTranspose<group = 2>(x, w, b)", (2, 6, 3, 3), {"w": (6, 2, 2, 2), "b": (4,)}, True),
        ("h = Gemm<transB = 1, alpha = 2.0>(x, w, b)", (2, 3), {"w": (4, 3), "b": (1, 4)}, True),
        ("g = Gemm(x, w, shift) h = Gemm(g, w, shift)", (2, 4), {"w": (4, 4)}, True),
        ("h = Gemm<beta = 2.0>(x, w, b)", (2, 3), {"w": (3, 4), "b": (4,)}, False),
    ],
)
def test_a_folded_model_gives_the_same_results(layer, shape, weights, is_folded):
    text = f"""(float{list(shape)} x) => (float[{", ".join("?" * len(shape))}] y) {{
        {layer}
        y = BatchNormalization<epsilon = 0.1>(h, scale, shift, mean, variance)
    }}"""
    proto = model(text, **weights, **NORM)
    folded = fold_batch_norm(claret.load(proto)).to_proto()
    onnx.checker.check_model(folded, full_check=True)
    assert all(node.op_type != "BatchNormalization" for node in folded.graph.node) == is_folded
    inputs = {"x": normal(*shape)}
    np.testing.assert_allclose(serve(folded, inputs, False)[0], serve(proto, inputs, False)[0], atol=1e-5)
