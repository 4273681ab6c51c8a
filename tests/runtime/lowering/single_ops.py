"""Forms of ops that ONNX's node tests lack: older opsets, onnxruntime's own ops, and a few float cases.

onnxruntime is their oracle.
"""

import numpy as np
from onnx import helper, parser

from tests.support.models import normal

CASES = {}


def case(text, opset=17, **inputs):
    """One or more nodes. The last one's results are the outputs. An input is an array, or a shape for random values."""
    arrays = {
        name: normal(*x, seed=at) if isinstance(x, tuple) else np.asarray(x)
        for at, (name, x) in enumerate(inputs.items())
    }
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3]>'
    proto = parser.parse_model(f"{header} graph () => () {{ {text.replace('ms.', 'com.microsoft.')} }}")
    for name, x in arrays.items():
        element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
        proto.graph.input.append(helper.make_tensor_value_info(name, element_type, x.shape))
    proto.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in proto.graph.node[-1].output if name)
    CASES[f"{proto.graph.node[-1].op_type}-{opset}-{len(CASES)}"] = proto, arrays


def ints(*values):
    return np.array(values, np.int32)


def octets(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 100, shape).astype(dtype)


IMAGE, TOKENS = (2, 3, 5, 4), (2, 3, 8)

# Older meanings
case("y = Softmax<axis = 1>(x)", 11, x=IMAGE)
case("y = LogSoftmax(x)", 7, x=IMAGE)
case("y = Hardmax<axis = 2>(x)", 11, x=IMAGE)
case("y = Slice<starts = [1, -3], ends = [9, -1], axes = [1, 2]>(x)", 9, x=IMAGE)
case("y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)", 7, x=IMAGE)
case('y = Upsample<mode = "linear">(x, s)', 9, x=IMAGE, s=np.float32([1, 1, 2, 1.5]))
case('y = Resize<mode = "linear">(x, s)', 10, x=IMAGE, s=np.float32([1, 1, 0.6, 2]))
case("y = Resize(x, s)", 10, x=IMAGE, s=np.float32([1, 1, 0.6, 1.7]))
case("y = Clip<min = -0.5, max = 0.3>(x)", 10, x=IMAGE)
case('y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect">(x)', 10, x=IMAGE)
case("y = Pad<pads = [0, 0, -1, 2, 0, 1, 2, 1], value = 3.0>(x)", 10, x=IMAGE)
case("y, z = Split<axis = 2, split = [2, 3]>(x)", 11, x=IMAGE)
case("u = Unsqueeze<axes = [0, -1]>(x)\ny = Squeeze<axes = [0]>(u)", 11, x=IMAGE)
case("y = ReduceSum<axes = [1, -1], keepdims = 0>(x)", 11, x=IMAGE)
case("y, i = TopK<k = 2, axis = 2>(x)", 9, x=IMAGE)
case("y = Dropout<ratio = 0.3>(x)", 7, x=IMAGE)
case("y = Scatter<axis = 1>(x, i, u)", 9, x=(2, 4), i=np.array([[3, 0], [1, 2]]), u=(2, 2))
case(
    "y = BatchNormalization<spatial = 0>(x, s, b, m, v)",
    7,
    x=(2, 3, 2),
    s=(3, 2),
    b=(3, 2),
    m=(3, 2),
    v=normal(3, 2) ** 2,
)
case('y = GridSample<mode = "bicubic", padding_mode = "reflection">(x, g)', 16, x=IMAGE, g=(2, 3, 3, 2))
case("y = RoiAlign<output_height = 2, output_width = 2>(x, r, b)", 10, x=IMAGE, r=np.float32([[0, 1, 3, 4]]), b=[1])

# Float cases
case("y = Trilu<upper = 0>(x, k)", x=IMAGE, k=1)
case("o = Optional(x)\ny = OptionalGetElement(o)", x=(3,))
case(
    """s = SequenceConstruct(a, b, a)
    t = SequenceErase(s, at)
    y = ConcatFromSequence<axis = 1, new_axis = 1>(t)""",
    a=(2, 3),
    b=(2, 3),
    at=0,
)
case("y = MaxRoiPool<pooled_shape = [2, 2]>(x, r)", x=IMAGE, r=np.float32([[1, 0, 1, 3, 4], [0, 1, 1, 2, 2]]))
case("y = SimplifiedLayerNormalization<epsilon = 0.001>(x, s)", x=TOKENS, s=(8,))

# com.microsoft
for name in "Gelu", "FastGelu", "QuickGelu":
    case(f"y = ms.{name}(x)", x=TOKENS)
for name in "BiasGelu", "FastGelu":
    case(f"y = ms.{name}(x, b)", x=TOKENS, b=(8,))
case("y, , , t = ms.SkipLayerNormalization(x, k, s, b, c)", x=TOKENS, k=TOKENS, s=(8,), b=(8,), c=(8,))
case("y, , , t = ms.SkipSimplifiedLayerNormalization<epsilon = 0.001>(x, k, s)", x=TOKENS, k=TOKENS, s=(8,))
case(
    "y, n = ms.EmbedLayerNormalization(ids, types, words, places, kinds, s, b, mask)",
    ids=ints([1, 4, 2], [0, 4, 4]),
    types=ints([0, 0, 1], [0, 1, 1]),
    words=(5, 8),
    places=(6, 8),
    kinds=(2, 8),
    s=(8,),
    b=(8,),
    mask=ints([1, 1, 1], [1, 1, 0]),
)
case("y = ms.FusedMatMul<alpha = 0.5, transB = 1>(a, b)", a=TOKENS, b=(2, 5, 8))
case("y = ms.FusedMatMul<transA = 1, transBatchA = 1>(a, b)", a=(3, 2, 4), b=(2, 3, 5))
case("y = ms.TransposeMatMul<transA = 1>(a, b)", a=(3, 4), b=(3, 5))
case('y = ms.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.2>(a, b, c)', a=(3, 4), b=(4, 5), c=(5,))
case('y = ms.FusedConv<activation = "Clip", activation_params = [0.0, 2.0]>(x, w, b)', x=IMAGE, w=(4, 3, 2, 2), b=(4,))
for mask in ints(3, 2), ints(3, 2, 1, 0), ints([1, 0, 1], [1, 1, 0]):
    case("y = ms.Attention<num_heads = 2>(x, w, b, mask)", x=TOKENS, w=(8, 24), b=(24,), mask=mask)
case(
    "y, now = ms.Attention<num_heads = 2, unidirectional = 1>(x, w, b, , past)",
    x=TOKENS,
    w=(8, 24),
    b=(24,),
    past=(2, 2, 2, 5, 4),
)
case(
    "y = ms.MultiHeadAttention<num_heads = 2>(q, k, v, b, mask)",
    q=TOKENS,
    k=(2, 2, 8),
    v=(2, 2, 6),
    b=(22,),
    mask=ints([1, 0], [1, 1]),
)
case(
    "y, a, b = ms.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, v, , , , pk, pv)",
    q=TOKENS,
    k=TOKENS,
    v=TOKENS,
    pk=(2, 2, 4, 4),
    pv=(2, 2, 4, 4),
)
for length, before in (3, 0), (1, 4):
    case(
        "y, a, b = ms.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>"
        "(q, k, v, pk, pv, last, n, c, s)",
        q=(2, length, 64),
        k=(2, length, 32),
        v=(2, length, 32),
        pk=(2, 2, before, 16),
        pv=(2, 2, before, 16),
        last=ints(*[before + length - 1] * 2),
        n=np.int32(before + length),
        c=(9, 8),
        s=(9, 8),
    )
case("y = ms.RotaryEmbedding<interleaved = 1>(x, at, c, s)", x=TOKENS, at=[[0, 1, 2], [4, 5, 6]], c=(7, 2), s=(7, 2))
case("y = ms.DequantizeLinear(x, s, z)", x=octets(3, 4), s=np.float32(0.1), z=np.uint8(7))
case("y = ms.DynamicQuantizeMatMul(x, w, s)", x=TOKENS, w=octets(8, 5), s=np.float32([0.01]))
case("y = ms.MatMulIntegerToFloat(a, b, s, t)", a=octets(3, 8), b=octets(8, 5), s=np.float32([0.1]), t=(5,))
case("y = ms.MatMulNBits<K = 32, N = 3, block_size = 16, bits = 4>(x, w, s)", x=(2, 32), w=octets(3, 2, 8), s=(6,))
case("y = ms.MatMulBnb4<K = 32, N = 3, block_size = 16, quant_type = 1>(x, w, s)", x=(2, 32), w=octets(48), s=(6,))
STEP, ZERO = np.float32(0.02), np.uint8(50)
case("y = ms.QGemm<transB = 1>(a, s, z, b, s, z)", a=octets(3, 8), b=octets(5, 8), s=STEP, z=ZERO)
case(
    'y = ms.QAttention<num_heads = 2>(x, w, b, s, s, "", z, z)',
    x=octets(2, 3, 8),
    w=octets(8, 24),
    b=(24,),
    s=STEP,
    z=ZERO,
)
case(
    'y, n = ms.QEmbedLayerNormalization(ids, ids, words, places, kinds, g, g, "", s, s, s, s, s, z, z, z, z, z)',
    ids=ints([1, 0, 1]),
    words=octets(5, 8),
    places=octets(4, 8),
    kinds=octets(2, 8),
    g=octets(8),
    s=STEP,
    z=ZERO,
)
case("y = ms.BiasSplitGelu(x, b)", x=TOKENS, b=(8,))
case("y = ms.GridSample(x, g)", x=IMAGE, g=(2, 3, 3, 2))
case("y = ms.BiasAdd(x, b, k)", x=TOKENS, b=(8,), k=TOKENS)

# ai.onnx.ml
case(
    """y, p = ai.onnx.ml.LinearClassifier<classlabels_ints = [4, 5], intercepts = [0.1, 0.2],
        coefficients = [1.0, -1.0, 0.5, 2.0, 9.0, 9.0]>(x)""",
    x=(3, 2),
)
case('y = ai.onnx.ml.CategoryMapper<cats_int64s = [1, 2], cats_strings = ["a", "b"]>(x)', x=[2, 7, 1])
case("y = ai.onnx.ml.LinearRegressor<intercepts = [0.3], coefficients = [1.0, -2.0]>(x)", x=(3, 2))
case('y = ai.onnx.ml.Normalizer<norm = "L2">(x)', x=(3, 2))
case("y = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [0.5, 3.0]>(x)", x=(3, 2))
