"""OpenCLRuntime and custom ops."""

import runpy

import numpy as np
import pytest

import claret
from tests.support.differences import check_gradients
from tests.support.models import model, normal, on_every_target
from tests.support.processes import ROOT

SOURCE = """
__kernel void scale(__global float *x, float factor) { x[get_global_id(0)] = x[get_global_id(0)] * factor + SHIFT; }
"""
IMAGE_SOURCE = """
__constant sampler_t plain = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
__kernel void reverse(__read_only image2d_t from, __write_only image2d_t to) {
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(to, at, read_imagef(from, plain, at).wzyx);
}
"""


@pytest.fixture
def runtime():
    with claret.OpenCLRuntime() as opened:
        opened.load_source("example", SOURCE)
        yield opened
    assert opened.memory().live == 0


def test_a_kernel_runs_on_a_mapped_buffer(runtime):
    kernel, buffer = runtime.build_kernel("example", "scale", {"SHIFT": 1}), runtime.malloc(40)
    runtime.map_buffer(buffer, np.float32)[:] = np.arange(10)
    runtime.unmap_buffer(buffer)
    runtime.set_kernel_arg(kernel, 0, buffer)
    runtime.set_kernel_arg(kernel, 1, np.float32(2))
    runtime.run_kernel(kernel, [10], [5])
    runtime.sync()
    assert runtime.map_buffer(buffer, np.float32).tolist() == list(range(1, 20, 2))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_images_are_written_computed_on_and_read(runtime, dtype):
    assert runtime.limits.largest_image >= (5, 3)
    runtime.load_source("images", IMAGE_SOURCE)
    kernel, pixels = runtime.build_kernel("images", "reverse"), normal(3, 5, 4).astype(dtype)
    images = [runtime.malloc_image(5, 3, dtype) for _ in range(2)]
    runtime.write_image(images[0], pixels)
    for index, image in enumerate(images):
        runtime.set_kernel_arg(kernel, index, image)
    runtime.run_kernel(kernel, (5, 3))
    np.testing.assert_array_equal(runtime.read_image(images[1]), pixels[..., ::-1], strict=True)


def test_misuse_is_an_error_and_not_a_crash(runtime):
    kernel, buffer = runtime.build_kernel("example", "scale", {"SHIFT": 1}), runtime.malloc(40)
    runtime.set_kernel_arg(kernel, 0, buffer)
    with pytest.raises(claret.InputError, match="argument 1 of scale has not been set"):
        runtime.run_kernel(kernel, [10])
    with pytest.raises(claret.InputError, match="numpy scalar"):
        runtime.set_kernel_arg(kernel, 1, 2.0)
    runtime.free(buffer)
    with pytest.raises(claret.InputError, match="has been freed"):
        runtime.run_kernel(kernel, [10])
    with pytest.raises(claret.InputError, match="did you mean 'scale'"):
        runtime.build_kernel("example", "scales", {"SHIFT": 1})
    with pytest.raises(claret.DeviceError, match="SHIFT"):
        runtime.build_kernel("example", "scale")


@pytest.fixture
def example():
    names = runpy.run_path(str(ROOT / "examples" / "custom_op.py"))
    claret.register_op("Snake", names["snake"], domain="example")
    return names


@on_every_target
def test_a_custom_op_runs_and_trains_like_any_other(example, target):
    session, x = claret.TrainSession(example["network"](), claret.losses.MSE(), **target), normal(9, 1)
    weights = session.weights()
    hidden = x @ weights["first"] + weights["bias"]
    y = (hidden + np.sin(2 * hidden) ** 2 / 2) @ weights["last"]
    np.testing.assert_allclose(session.run(x)["y"], y, atol=1e-4)
    by_hidden = (2 * y / 9) @ weights["last"].T * (1 + np.sin(4 * hidden))
    np.testing.assert_allclose(session.gradients(x, 0 * x)["bias"], by_hidden.sum(0), atol=1e-4)
    assert {record.device for record in session.placement() if record.node == "bent"} == {target["device"]}


def test_the_examples_gradient_matches_finite_differences(example):
    assert check_gradients(model("(float[4] x) => (float[4] y) { y = example.Snake<frequency = 3.0>(x) }"), normal(4))


def test_a_custom_op_gets_row_major_inputs_and_may_lack_a_kernel_or_gradient(example):
    proto = model(
        "(float[2, 3] x) => (float[3, 2] y) { s = Mul(x, w)  t = Transpose(s)  y = example.Snake<frequency = 1.0>(t) }",
        w=np.ones(3, np.float32),
    )
    x = normal(2, 3)
    np.testing.assert_allclose(claret.Session(proto, "opencl").run(x)["y"], x.T + np.sin(x.T) ** 2, atol=1e-5)
    claret.register_op("Snake", claret.CustomKernel(lambda x, frequency: -x), domain="example")
    session = claret.TrainSession(proto, claret.losses.MSE(), device="opencl")
    np.testing.assert_array_equal(session.run(x)["y"], -x.T)
    assert "without an OpenCL kernel" in session.placement()[-1].reason
    with pytest.raises(claret.ModelError, match="node 'y' has no gradient"):
        session.step(x, x.T)
    with pytest.raises(claret.InputError, match="already has the op Relu"):
        claret.register_op("Relu", example["snake"])
