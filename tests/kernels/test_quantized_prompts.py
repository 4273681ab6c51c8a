"""Many rows times a weight that is quantized in blocks, on simulated GPUs, against numpy in float64."""

import numpy as np
import pytest

from claret.runtime import ir
from claret.runtime.ir.matmuls import with_rounded_input
from claret.runtime.ir.quantized import dequantize_blocks, widen
from claret.storage import STORAGE_TYPES
from tests.support import graphs
from tests.support.models import normal
from tests.support.quantized import random_blocks, rounding_exactly

ROWS, COLS = 37, 70
GGML_TYPES = [name for name, storage in STORAGE_TYPES.items() if storage.is_quantized]


def slow_unless(quick, *row):
    return pytest.param(*row, marks=() if quick else pytest.mark.slow)


def ggml_layer(name):
    """The layer and its K."""
    storage = STORAGE_TYPES[name]
    k = 768 if storage.block_size == 256 else 160
    raw = random_blocks(storage, COLS, k)
    return lambda x: ir.matmul(x, ir.transpose(ir.cast(widen(ir.constant(raw), storage), x.dtype))), k


def onnx_layer(bits, block_size, has_zeros, may_round=True):
    k = 10 * block_size
    random = np.random.default_rng(0)
    packed = random.integers(0, 256, COLS * k * bits // 8, np.uint8)
    scales, zeros = np.float32(random.random(COLS * 10)), np.float32(random.integers(0, 2**bits, COLS * 10))

    def layer(x):
        zero = ir.constant(zeros) if has_zeros else 2 ** (bits - 1)
        flat = dequantize_blocks(ir.constant(packed), ir.constant(scales), bits, block_size, zero)
        product = ir.matmul(x, ir.transpose(ir.reshape(ir.cast(flat, x.dtype), (COLS, k))))
        return with_rounded_input(product) if may_round else product

    return layer, k


def compare(device, layer, x, tolerance, backward=False, precision="float32"):
    """The templates of the launches that multiply."""
    engine = graphs.open_engine("gpu", simulate=device)
    got = graphs.run(engine, layer, [x], backward, precision=precision)
    graphs.assert_same(got, graphs.run_once(None, layer, graphs.widened([x]), backward), tolerance)
    return [launch.name.rsplit("_", 2)[0] for launch in engine.launches() if launch.flops]


@pytest.mark.parametrize("name", [slow_unless(name in ("Q8_0", "Q2_K"), name) for name in GGML_TYPES])
def test_ggmls_types_by_dot_products(name):
    """RDNA 2 takes signed bytes on both sides."""
    layer, k = ggml_layer(name)
    assert compare("amd-rdna2-rocm", layer, rounding_exactly(ROWS, k), 1e-5) == ["gpu_gemm_bytes"]


@pytest.mark.parametrize(
    ("device", "bits", "block_size", "has_zeros"),
    [
        slow_unless(True, "intel-iris-xe", 4, 16, True),
        slow_unless(False, "nvidia-t4", 4, 128, False),
        slow_unless(False, "nvidia-t4", 8, 32, True),
        slow_unless(False, "amd-rdna2-rocm", 8, 64, False),
    ],
)
def test_onnxs_blocks_by_dot_products(device, bits, block_size, has_zeros):
    layer, k = onnx_layer(bits, block_size, has_zeros)
    x = rounding_exactly(ROWS, k)
    x[5, 40] = np.nan
    assert compare(device, layer, x, 1e-5) == ["gpu_gemm_bytes"]


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_in_float32_a_layer_takes_matrix_units_at_any_scale_and_its_gradient_does_not(size):
    layer, k = ggml_layer("Q4_0")
    engine = graphs.open_engine("gpu", simulate="amd-rdna3-rocm")
    x = normal(ROWS, k) * np.float32(size)
    got, want = graphs.run(engine, layer, [x], True), graphs.run_once(None, layer, graphs.widened([x]), True)
    graphs.assert_same(got[:1], want[:1], 5e-3, floor=0)
    graphs.assert_same(got[1:], want[1:])
    assert any("mma" in launch.name for launch in engine.launches())


@pytest.mark.parametrize("device", ["nvidia-h100", "intel-iris-xe"])
def test_onnxs_blocks_keep_float32_unless_the_model_allows_rounding(device):
    layer, k = onnx_layer(4, 32, False, may_round=False)
    launches = graphs.planned(graphs.open_engine("gpu", simulate=device), layer, [normal(ROWS, k)])
    assert [launch.name.rsplit("_", 2)[0] for launch in launches if launch.flops] == ["gpu_gemm"]


@pytest.mark.parametrize(
    ("device", "weight"),
    [
        slow_unless(True, "intel-arc-a580", "Q6_K"),
        slow_unless(False, "nvidia-h100", "Q5_1"),
        slow_unless(False, "amd-rdna3-rocm", "ONNX"),
    ],
)
def test_in_float16_both_passes_take_matrix_units(device, weight):
    layer, k = onnx_layer(4, 32, True, may_round=False) if weight == "ONNX" else ggml_layer(weight)

    def squared(x):
        return (y := layer(x)) * y

    assert compare(device, squared, normal(ROWS, k), 2e-3, True, "float16") == ["gpu_mma"] * 2
