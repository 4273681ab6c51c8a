"""What onnxruntime's quantizers write, against onnxruntime, on numpy and on both back ends."""

import functools
import logging

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import matmul_bnb4_quantizer, matmul_nbits_quantizer

import claret
from claret.cl_kernels.cpu.backend import CpuBackend
from claret.runtime.opencl import devices
from tests.support.models import cnn, error, folded_cnn, model, normal, on_every_target, serve
from tests.support.quantized import PLAIN_DOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGES, TOKENS = normal(3, 3, 9, 8), np.random.default_rng(0).integers(0, 40, (2, 7))


@pytest.fixture(autouse=True)
def _quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def levels(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def network():
    text = """(float[N, 3, 9, 8] x) => (float[N, 5] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
        r = LeakyRelu(a)
        d = Conv<group = 8, pads = [1, 1, 1, 1]>(r, w2)
        s = Sigmoid(d)
        m = Mul(s, r)
        t = Add(m, a)
        c = Concat<axis = 1>(t, s)
        p = AveragePool<kernel_shape = [2, 2]>(c)
        q = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(p)
        g = GlobalAveragePool(q)
        f = Flatten(g)
        h = Gemm<transB = 1>(f, w3, b3)
        z = MatMul(h, w4)
        y = Softmax(z)
    }"""
    return model(text, w1=(8, 3, 3, 3), b1=(8,), w2=(8, 1, 3, 3), w3=normal(12, 16) / 8, b3=(12,), w4=normal(12, 5) / 4)


def transformer_like():
    text = """(int64[N, T] ids) => (float[N, T, 37] y) {
        e = Gather(table, ids)
        t = Tanh(e)
        h = MatMul(t, w)
        r = Relu(h)
        y = MatMul(r, v)
    }"""
    proto = model(text, 21, table=(40, 64), w=(64, 80), v=(80, 37))
    proto.ir_version = 10
    for at, node in enumerate(proto.graph.node):
        node.name = f"layer{at}"
    return proto


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.get_next = functools.partial(next, iter([{"x": IMAGES}]), None)

    def get_next(self): ...


@on_every_target
@pytest.mark.parametrize(("form", "activations"), [("QOperator", "QUInt8"), ("QDQ", "QInt8")])
def test_statically_quantized_networks(form, activations, target, tmp_path):
    onnx.save(network(), tmp_path / "float.onnx")
    settings = {"activation_type": quantization.QuantType[activations], "per_channel": True, "reduce_range": True}
    path = tmp_path / "small.onnx"
    quantization.quantize_static(tmp_path / "float.onnx", path, Reader(), quantization.QuantFormat[form], **settings)
    if form == "QOperator":
        assert {"QGemm", "QLinearAdd", "QLinearConcat", "QLinearSoftmax"} <= {
            x.op_type for x in onnx.load(path).graph.node
        }
    got = claret.Session(path, **target).run(IMAGES)["y"]
    np.testing.assert_allclose(got, serve(path, {"x": IMAGES})[0], atol=2.5 / 255)  # a tie may round either way


@on_every_target
def test_a_dynamically_quantized_network(target, tmp_path):
    small = dynamically_quantized(tmp_path)
    assert error(claret.Session(small, **target).run(TOKENS)["y"], serve(small, {"ids": TOKENS})[0]) < 1e-3


def exact_product(a, b, a_zero, b_zero):
    return (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)


def integer_product(a_type, b_type, most=None):
    """A row and a column of extremes, whose pairs would saturate in 16 bits."""
    a, b = levels(a_type, 21, 72), levels(b_type, 72, 35)
    a[0], b[:, 0] = np.iinfo(a_type).max, np.iinfo(b_type).min or 255
    b = b.clip(-most, most) if most else b
    text = f"({a.dtype}[N, 72] a) => (int32[N, 35] y) {{ y = MatMulInteger(a, b, a_zero, b_zero) }}"
    zeros = {"a_zero": a_type(3), "b_zero": levels(b_type, 35)}
    return model(text, b=b, **zeros), a, exact_product(a, b, **zeros)


@on_every_target
@pytest.mark.parametrize(
    "types", [(np.uint8, np.int8), (np.int8, np.uint8), (np.uint8, np.int8, 64), (np.int8, np.int8, 65)], ids=str
)
def test_an_integer_product_is_exact(types, target):
    proto, a, want = integer_product(*types)
    session = claret.Session(proto, **target)
    for rows in 21, 1:
        np.testing.assert_array_equal(session.run(a[:rows])["y"], want[:rows])


def test_an_integer_product_is_exact_with_a_gpus_dot_instruction(monkeypatch):
    monkeypatch.setenv("CLARET_SIMULATE", "nvidia-h100")
    proto, a, want = integer_product(np.uint8, np.int8)
    np.testing.assert_array_equal(claret.Session(proto, "opencl", fallback=False).run(a)["y"], want)


def test_an_integer_product_is_exact_on_a_cpu_without_dot_instructions(monkeypatch):
    monkeypatch.setattr("claret.cl_kernels.cpu.intrinsics.candidates", lambda *_: [])
    proto, a, want = integer_product(np.uint8, np.int8)
    np.testing.assert_array_equal(claret.Session(proto, devices.choose("opencl"), "cpu").run(a)["y"], want)


@on_every_target
def test_an_integer_convolution_pads_with_its_zero_point(target):
    text = """(uint8[N, 5, 7, 6] x) => (int32[N, 9, 4, 3] y) {
        y = ConvInteger<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, x_zero, w_zero)
    }"""
    proto = model(text, w=levels(np.uint8, 9, 5, 3, 3), x_zero=np.uint8(77), w_zero=np.uint8(140))
    x = levels(np.uint8, 2, 5, 7, 6)
    np.testing.assert_array_equal(claret.Session(proto, **target).run(x)["y"], serve(proto, {"x": x})[0])


@on_every_target
@pytest.mark.parametrize(("colours", "most"), [(3, 64), (7, 127)])
def test_odd_channels_and_a_depthwise_layer_after_them_are_exact(colours, most, target):
    """The scales are powers of two, so that every order of the arithmetic rounds alike."""
    text = f"""(uint8[N, {colours}, H, W] x) => (uint8[N, 20, A, B] y) {{
        wide = QLinearConv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, one, zero, w, one, none, coarse, zero)
        y = QLinearConv<pads = [1, 1, 1, 1], group = 20>(wide, one, zero, d, one, none, coarse, zero)
    }}"""
    random = np.random.default_rng(0)
    w, d = (random.integers(-most, most, (20, channels, 3, 3), np.int8) for channels in (colours, 1))
    settings = {"one": np.float32(1), "coarse": np.float32(512), "zero": np.uint8(77), "none": np.int8(0)}
    proto = model(text, w=w, d=d, **settings)
    session = claret.Session(proto, **target)
    for shape in (2, colours, 9, 14), (3, colours, 30, 5):
        x = levels(np.uint8, *shape) // 2  # onnxruntime's sums of pairs saturate on some processors
        np.testing.assert_array_equal(session.run(x)["y"], serve(proto, {"x": x})[0])


def in_blocks(**settings):
    settings = {"block_size": 32, "op_types_to_quantize": ("MatMul", "Gather")} | settings
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(transformer_like(), **settings)
    quantizer.process()
    return quantizer.model.model


def as_bnb4(kind):
    quantizer = matmul_bnb4_quantizer.MatMulBnb4Quantizer(transformer_like(), kind, 64)
    quantizer.process()
    return quantizer.model.model


BLOCK_FORMS = {
    "symmetric": lambda: in_blocks(is_symmetric=True),
    "zero-points": lambda: in_blocks(block_size=16),
    "eight-bits": lambda: in_blocks(bits=8, op_types_to_quantize=("MatMul",)),
    "qdq": lambda: in_blocks(quant_format=quantization.QuantFormat.QDQ, op_types_to_quantize=("MatMul",)),
    "fp4": lambda: as_bnb4(0),
    "nf4": lambda: as_bnb4(1),
}


@on_every_target
@pytest.mark.parametrize("form", BLOCK_FORMS)
def test_block_weights(form, target):
    session = claret.Session(proto := BLOCK_FORMS[form](), **target)
    for ids in TOKENS, TOKENS[:1, :1]:
        assert error(session.run(ids)["y"], serve(proto, {"ids": ids}, optimized=False)[0]) < 1e-5


@on_every_target
def test_block_weights_with_a_rounded_input(target):
    session = claret.Session(in_blocks(is_symmetric=True, accuracy_level=4), **target)
    for ids in TOKENS, TOKENS[:1, :1]:
        assert error(session.run(ids)["y"], serve(in_blocks(is_symmetric=True), {"ids": ids})[0]) < 0.015


@on_every_target
def test_the_gradient_passes_through_block_weights(target):
    text = "(float[N, 80] x) => (float[N, 37] y) { y = MatMul(x, w) }"
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(model(text, w=(80, 37)), block_size=32)
    quantizer.process()
    weight = serve(quantizer.model.model, {"x": np.eye(80, dtype=np.float32)})[0]
    x, wanted = normal(9, 80), normal(9, 37)
    session = claret.TrainSession(
        quantizer.model.model, claret.losses.MSE(reduction="sum"), lora=claret.LoRA("*"), **target
    )
    assert error(session.input_gradients(x, wanted)["x"], 2 * (x @ weight - wanted) @ weight.T) < 1e-5


def test_block_weights_stay_packed_on_the_device():
    text = "(float[N, 1024] x) => (float[N, 1024] y) { y = MatMul(x, w) }"
    with claret.Session(claret.quantize(model(text, w=(1024, 1024)), weight_bits=4), "opencl") as session:
        for rows in 1, 16:
            session.run(normal(rows, 1024))
        assert session.memory().peak < 1.5 * 2**20  # as floats, the weight alone has 4 MiB


def fused_ops(small, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(small, options)
    return {node.op_type for node in onnx.load(folder / "fused.onnx").graph.node}


@pytest.mark.parametrize(
    ("proto", "x"), [(folded_cnn(3), {"r0": normal(8, 3, 6, 6)}), (cnn(), {"x": normal(8, 2, 6, 5)})]
)
def test_onnxruntime_runs_what_we_quantize_in_integers(proto, x, tmp_path):
    small = claret.quantize(proto, claret.calibrate(proto, [x], "cpu")).to_bytes()
    found = fused_ops(small, tmp_path)
    assert "QLinearConv" in found
    assert found.isdisjoint({"Conv", "FusedConv", "Gemm", "MatMul", "BatchNormalization"})
    assert error(serve(small, x)[0], serve(proto, x)[0]) < 0.03
    assert error(claret.Session(small, "opencl").run(x)["y"], serve(small, x)[0]) < 0.01


@pytest.mark.parametrize(("weights", "most_error"), [("int8", 0.03), ("int4", 0.2)])
def test_onnxruntime_runs_exported_weights_in_integers(weights, most_error, tmp_path):
    small = claret.Session(transformer_like(), "cpu").export(weights=weights)
    assert "MatMulNBits" in fused_ops(small, tmp_path)
    assert len(small) < transformer_like().ByteSize() * {"int8": 0.3, "int4": 0.2}[weights]
    assert error(serve(small, {"ids": TOKENS})[0], serve(transformer_like(), {"ids": TOKENS})[0]) < most_error


def dynamically_quantized(folder):
    onnx.save(transformer_like(), folder / "float.onnx")
    quantization.quantize_dynamic(folder / "float.onnx", folder / "small.onnx", reduce_range=True)
    return onnx.load(folder / "small.onnx")


@pytest.mark.parametrize("form", [*BLOCK_FORMS, "dynamic"])
def test_lora_over_each_base_learns_and_exports_a_small_valid_file(form, tmp_path):
    base = BLOCK_FORMS[form]() if form in BLOCK_FORMS else dynamically_quantized(tmp_path)
    lora, labels = claret.LoRA("layer*", rank=2), TOKENS % 37
    trainer = claret.TrainSession(
        base, claret.losses.CrossEntropy(axis=-1), claret.optim.Adam(0.02), lora=lora, device="cpu"
    )
    losses = [trainer.step(TOKENS, labels) for _ in range(15)]
    assert len(trainer.trainable) == 4
    assert losses[-1] < losses[0] / 2
    assert len(tuned := trainer.export()) < base.ByteSize() + 6000
    assert error(serve(tuned, {"ids": TOKENS}, optimized=False)[0], trainer.run(TOKENS)["y"]) < 2e-3


def test_lora_over_int8_weights_of_a_float16_model_is_served_as_it_was_trained():
    text = "(float16[N, 64] x) => (float16[N, 32] y) { w = DequantizeLinear(q, scale)  y = MatMul(x, w) }"
    base, x = model(text, 19, q=levels(np.int8, 64, 32), scale=np.float16(0.002)), normal(4, 64).astype(np.float16)
    trainer = claret.TrainSession(base, claret.losses.MSE(), lora=claret.LoRA("q"), device="cpu")
    trainer.step(x, normal(4, 32))
    np.testing.assert_allclose(serve(trainer.export(), {"x": x})[0], trainer.run(x)["y"], atol=0.005)


@pytest.mark.parametrize("width", [4, 16])
@pytest.mark.parametrize(
    "settings", [{"is_symmetric": True}, {"block_size": 128}, {"bits": 8, "block_size": 16}], ids=str
)
def test_the_integer_kernels_for_blocks_suit_other_vector_widths(width, settings, vector_width, monkeypatch):
    monkeypatch.setattr(CpuBackend, "integer_dot", lambda _: PLAIN_DOT)
    vector_width(width)
    proto = model("(float[N, 1152] x) => (float[N, 37] y) { y = MatMul(x, w) }", w=(1152, 37))
    settings = {"block_size": 32, "accuracy_level": 4} | settings
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(proto, **settings)
    quantizer.process()
    session = claret.Session(quantizer.model.model, "opencl", "cpu")
    for x in normal(1, 1152), normal(7, 1152):
        with session.trace() as timeline:
            assert error(session.run(x)["y"], claret.Session(quantizer.model.model, "cpu").run(x)["y"]) < 0.01
        assert any(span.name.startswith(("cpu_blocks", "cpu_quantized_row")) for span in timeline.spans)
