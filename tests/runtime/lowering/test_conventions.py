"""Where the specification leaves room, or onnx's reference differs, results are onnxruntime's."""

import itertools

import numpy as np
import pytest
from onnx import AttributeProto, helper

import claret
from tests.support.models import normal, serve


def one_node(op_type, inputs, outputs=1, opset=19, **attributes):
    """A model and its feeds. `op_type` may start with a domain. An input that is None is left out."""
    domain, _, name = op_type.rpartition(".")
    results = [f"y{at}" for at in range(outputs)]
    feeds = {f"x{at}": x for at, x in enumerate(inputs) if x is not None}
    operands = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(name, operands, results, domain=domain, **attributes)],
        name,
        [
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for key, x in feeds.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
    )
    opsets = [helper.make_opsetid(domain, 1 if domain else opset)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets), feeds


def assert_like_onnxruntime(op_type, inputs, outputs=1, opset=19, **attributes):
    proto, feeds = one_node(op_type, inputs, outputs, opset, **attributes)
    described = f"{[x if x.size < 9 else x.shape for x in feeds.values()]} {attributes}"
    for got, want in zip(claret.Session(proto, "cpu").run(feeds).values(), serve(proto, feeds), strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=described, strict=True)
        else:
            np.testing.assert_array_equal(got, want, err_msg=described, strict=True)


TRANSFORMATIONS = ["asymmetric", "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners"]
SCALES = [0.1, 0.2, 0.3, 1 / 3, 0.4, 0.6, 0.7, 0.8, 1.02, 1.1, 1.2, 1.6, 5 / 3, 2.2, 3]


def ramp(extent):
    return np.arange(extent, dtype=np.float32).reshape(1, 1, 1, extent)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_nearest_resize(transformation, rounding):
    options = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    for extent, scale in itertools.product([14, 30], SCALES):
        assert_like_onnxruntime("Resize", [ramp(extent), None, np.float32([1, 1, 1, scale])], **options)
    for extent, size in [(30, 9), (14, 46), (26, 22), (6, 74), (20, 6), (7, 1)]:
        assert_like_onnxruntime("Resize", [ramp(extent), None, None, np.int64([1, 1, 1, size])], **options)


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_nearest_resize_before_opset_11(op_type, opset):
    for scale in (x for x in SCALES if x > 1 or op_type == "Resize"):
        assert_like_onnxruntime(op_type, [ramp(30), np.float32([1, 1, 1, scale])], opset=opset)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_interpolating_resize(transformation, mode):
    for scale in (0.2, 0.7, 1.02, 1.6):
        inputs = [normal(1, 1, 5, 14), None, np.float32([1, 1, 1, scale])]
        assert_like_onnxruntime("Resize", inputs, mode=mode, coordinate_transformation_mode=transformation)


@pytest.mark.parametrize("past", [0, 2])
@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3), (4, 4), (1, 4)])
@pytest.mark.parametrize("padded", [False, True])
def test_unidirectional_attention(queries, keys, past, padded):
    operands = [normal(2, queries, 8), normal(2, keys, 8, seed=1), normal(2, keys, 8, seed=2)]
    mask = np.int32(np.arange(past + keys) < [[past + keys], [2]]) if padded else None
    caches = [normal(2, 2, past, 4, seed=at) for at in range(2 * bool(past))]
    inputs = [*operands, None, mask, None, *caches]
    assert_like_onnxruntime("com.microsoft.MultiHeadAttention", inputs, 1 + len(caches), num_heads=2, unidirectional=1)


@pytest.mark.parametrize("past", [0, 2])
def test_unidirectional_attention_with_projections(past):
    inputs = [normal(2, 3, 8), normal(8, 24) / 3, normal(24), None, normal(2, 2, 2, past, 4) if past else None]
    assert_like_onnxruntime("com.microsoft.Attention", inputs, 1 + bool(past), num_heads=2, unidirectional=1)


def test_packed_weights_that_are_not_prepacked():
    inputs = [normal(2, 16), np.arange(32, dtype=np.uint8).reshape(4, 1, 8), normal(4, 1)]
    sizes = {"K": 16, "N": 4, "block_size": 16}
    assert_like_onnxruntime("com.microsoft.MatMulNBits", inputs, **sizes, weight_prepacked=0)
    proto, feeds = one_node("com.microsoft.MatMulNBits", inputs, **sizes, weight_prepacked=1)
    with pytest.raises(claret.ModelError, match="weight_prepacked=1"):
        claret.Session(proto, "cpu").run(feeds)


def test_a_fused_activations_parameters_go_by_name():
    a, b = normal(3, 4), normal(4, 5)
    proto, feeds = one_node("com.microsoft.FusedGemm", [a, b], activation="HardSigmoid", activation_beta=0.1)
    np.testing.assert_allclose(claret.Session(proto, "cpu").run(feeds)["y0"], np.clip(a @ b / 5 + 0.1, 0, 1), atol=1e-6)


def test_mean_variance_normalization_with_no_axes_takes_all():
    proto, feeds = one_node("MeanVarianceNormalization", [x := normal(2, 3)])
    proto.graph.node[0].attribute.append(helper.make_attribute("axes", [], attr_type=AttributeProto.INTS))
    np.testing.assert_allclose(claret.Session(proto, "cpu").run(feeds)["y0"], (x - x.mean()) / x.std(), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_the_mean_of_scattered_integers_does_not_overflow(dtype):
    """The first target gets more updates than a byte can count."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, updates, indices = [high, low, 7], [high - 1] * 300 + [low + 1, low], [0] * 300 + [1, 1]
    inputs = [np.array(x, dtype), np.int64(indices), np.array(updates, dtype)]
    proto, feeds = one_node("ScatterElements", inputs, opset=29, reduction="mean")
    assert claret.Session(proto, "cpu").run(feeds)["y0"].tolist() == [high - 1, low, 7]


def test_the_mean_of_large_integers():
    assert_like_onnxruntime("ReduceMean", [np.int32([[2**30, 2**30 + 4, 2**30], [-7, 0, 0]]), np.int64([1])])


@pytest.mark.parametrize("device", ["cpu", "opencl"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_mean_of_64_bits_does_not_overflow(dtype, device):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high - 1, high], [low, low + 1, low], [5, 5, 5], *([[9, -1, -1], [-9, 1, 1]] if low else [])]
    proto, feeds = one_node("ReduceMean", [np.array(rows, dtype), np.int64([1])], keepdims=0)
    want = [abs(total) // 3 * (-1 if total < 0 else 1) for total in map(sum, rows)]
    assert claret.Session(proto, device).run(feeds)["y0"].tolist() == want


def class_labels(kind, count, ints="classlabels_ints"):
    choices = {"text": ["no", "yes", "maybe", "never"], "positions": [0, 1, 2, 3], "numbers": [-3, 7, 9, 20]}
    return {"classlabels_strings" if kind == "text" else ints: choices[kind][:count]}


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


every_kind_of_label = pytest.mark.parametrize("kind", ["text", "positions", "numbers"])
ROWS = normal(40, 3)


@every_kind_of_label
@pytest.mark.parametrize("classes", [2, 3, 4])
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("kernel", ["LINEAR", "RBF", "POLY", "SIGMOID"])
def test_svm(kind, classes, probabilities, kernel):
    pairs, vectors = classes * (classes - 1) // 2, 2 * classes
    calibration = {"prob_a": [-abs(x) - 1 for x in floats(pairs)], "prob_b": floats(pairs, 1)} if probabilities else {}
    assert_like_onnxruntime(
        "ai.onnx.ml.SVMClassifier", [ROWS], 2, kernel_type=kernel, kernel_params=[0.5, 0.1, 2.0],
        support_vectors=floats(3 * vectors), vectors_per_class=[2] * classes, rho=[x / 9 for x in floats(pairs, 2)],
        coefficients=floats(vectors * (classes - 1)), **calibration, **class_labels(kind, classes),
    )  # fmt: skip


@every_kind_of_label
@pytest.mark.parametrize("classes", [3, 4])
def test_svm_without_support_vectors(kind, classes):
    attributes = {"coefficients": floats(3 * classes), "rho": [0.1], "kernel_params": [0.0, 0.0, 0.0]}
    assert_like_onnxruntime("ai.onnx.ml.SVMClassifier", [ROWS], 2, **attributes, **class_labels(kind, classes))


@every_kind_of_label
@pytest.mark.parametrize(
    ("classes", "scores", "transform"), [(2, 1, "LOGISTIC"), (2, 2, "NONE"), (2, 2, "LOGISTIC"), (3, 3, "SOFTMAX")]
)
def test_linear_classifier(kind, classes, scores, transform):
    attributes = {"coefficients": floats(3 * scores), "intercepts": floats(scores), "post_transform": transform}
    assert_like_onnxruntime("ai.onnx.ml.LinearClassifier", [ROWS], 2, **attributes, **class_labels(kind, classes))


@every_kind_of_label
@pytest.mark.parametrize(
    ("classes", "leaves", "transform"),
    [
        (2, [[-0.7], [0.3]], "NONE"),
        (2, [[-0.7], [0.3]], "LOGISTIC"),
        (2, [[0.2], [0.9]], "NONE"),
        (3, [[0.2, -1.0, 0.5], [0.9, 2.0, 0.1]], "SOFTMAX"),
    ],
    ids=str,
)
def test_tree_classifier(kind, classes, leaves, transform):
    scores = len(leaves[0])
    assert_like_onnxruntime(
        "ai.onnx.ml.TreeEnsembleClassifier", [ROWS], 2, nodes_treeids=[0] * 3, nodes_nodeids=[0, 1, 2],
        nodes_featureids=[0] * 3, nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[0.0] * 3,
        nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], nodes_missing_value_tracks_true=[0] * 3,
        class_treeids=[0] * 2 * scores, class_nodeids=[1] * scores + [2] * scores, class_ids=[*range(scores)] * 2,
        class_weights=leaves[0] + leaves[1], post_transform=transform,
        **class_labels(kind, classes, "classlabels_int64s"),
    )  # fmt: skip


@pytest.mark.parametrize("x", [np.array(["b", "?", "a"], object), np.int64([1, 5, 0])], ids=["text", "positions"])
def test_the_first_label_encoder(x):
    default = {"default_int64": -1} if x.dtype.hasobject else {"default_string": "?"}
    assert_like_onnxruntime("ai.onnx.ml.LabelEncoder", [x], classes_strings=["a", "b"], **default)


@pytest.mark.parametrize("targets", [1, 2])
def test_linear_regressor(targets):
    attributes = {"coefficients": floats(3 * targets), "intercepts": floats(targets), "targets": targets}
    assert_like_onnxruntime("ai.onnx.ml.LinearRegressor", [ROWS], 1, **attributes)


@pytest.mark.parametrize("norm", ["L1", "L2"])
def test_normalizer_leaves_a_row_of_zeros(norm):
    assert_like_onnxruntime("ai.onnx.ml.Normalizer", [np.vstack([ROWS, 0 * ROWS[:1]])], 1, norm=norm)


@pytest.mark.parametrize("count", [1, 3])
def test_scaler(count):
    assert_like_onnxruntime("ai.onnx.ml.Scaler", [ROWS], 1, offset=floats(count), scale=floats(count))
