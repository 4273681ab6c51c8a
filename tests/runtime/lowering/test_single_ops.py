import numpy as np
import pytest
from scipy import special

import claret
from tests.runtime.lowering.single_ops import CASES
from tests.support.models import model, normal, on_every_target, serve
from tests.support.side_by_side import naming, run_side_by_side


def gelu(x):
    return x * (1 + special.erf(x / np.sqrt(2))) / 2


# onnxruntime has these only for CUDA.
BY_HAND = {
    "BiasAdd": lambda x, b, k: x + b + k,
    "BiasSplitGelu": lambda x, b: (x + b)[..., :4] * gelu((x + b)[..., 4:]).astype(np.float32),
}


def assert_matches(name, outputs):
    proto, inputs = CASES[name]
    formula = BY_HAND.get(proto.graph.node[-1].op_type)
    expected = [formula(**inputs)] if formula else serve(proto, inputs)
    for got, want in zip(outputs, expected, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_numpy_matches_onnxruntime(name):
    proto, inputs = CASES[name]
    assert_matches(name, claret.Session(proto, "cpu").run(inputs).values())


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_opencl_matches_onnxruntime(kernels):
    results = run_side_by_side(CASES, kernels=kernels)
    for name in CASES:
        with naming(name):
            assert_matches(name, results[name])


@pytest.mark.parametrize("transformation", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_pixels_at_varying_sizes(transformation, rounding):
    text = f"""(float[N, 1, H, W] x) => (float[N, 1, A, B] y) {{
        y = Resize<coordinate_transformation_mode = "{transformation}", nearest_mode = "{rounding}">(x, "", scales)
    }}"""
    proto = model(text, scales=np.float32([1, 1, 2, 3]))
    session = claret.Session(proto, "cpu")
    for x in normal(2, 1, 3, 5), normal(3, 1, 40, 7):
        np.testing.assert_array_equal(session.run(x)["y"], serve(proto, {"x": x})[0])


@on_every_target
def test_a_thin_transposed_convolution_whose_windows_tile_its_result(target):
    text = "(float[N, 5, H, W] x) => (float[N, 2, A, B] y) { y = ConvTranspose<strides = [2, 3]>(x, w, b) }"
    proto = model(text, w=(5, 2, 2, 3), b=(2,))
    session = claret.Session(proto, **target)
    for x in normal(2, 5, 3, 4), normal(3, 5, 7, 2):
        np.testing.assert_allclose(session.run(x)["y"], serve(proto, {"x": x})[0], atol=1e-5)
