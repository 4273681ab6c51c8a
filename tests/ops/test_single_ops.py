import numpy as np
import pytest
from scipy import special

import claret
from tests.ops.single_ops import CASES
from tests.support.models import serve


def gelu(x):
    return x * (1 + special.erf(x / np.sqrt(2))) / 2


# onnxruntime has these only for CUDA.
BY_HAND = {
    "BiasAdd": lambda x, b, k: x + b + k,
    "BiasSplitGelu": lambda x, b: (x + b)[..., :4] * gelu((x + b)[..., 4:]).astype(np.float32),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    proto, inputs = CASES[name]
    formula = BY_HAND.get(proto.graph.node[-1].op_type)
    expected = [formula(**inputs)] if formula else serve(proto, inputs)
    for got, want in zip(claret.Session(proto, "cpu").run(inputs).values(), expected, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
