"""Modules, weights, dynamic sizes, attention and raw ops, against numpy and onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from scipy import special

import claret
from claret import nn
from claret.runtime.model.declarations import Role, declared_module
from tests.support.models import cnn, normal, serve


def assert_gives(model, inputs, want):
    onnx.checker.check_model(model.to_proto(), full_check=True)
    for got in claret.Session(model, "cpu").run(inputs)["output"], serve(model.to_bytes(), inputs)[0]:
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


X = normal(2, 6, 4)
PICKS = np.array([[3, 0], [1, 1]])
FUNCTIONS = {
    "mean-by-size": (lambda x: nn.sum(x, 1) / x.shape[1], X.mean(1)),
    "half": (lambda x: x[:, : x.shape[1] // 2], X[:, :3]),
    "last": (lambda x: x[:, x.shape[1] - 1], X[:, -1]),
    "rows": (lambda x: nn.reshape(x, (x.shape[0] * x.shape[1], 4)), X.reshape(12, 4)),
    "positions": (lambda x: x + nn.arange(2, 2 + x.shape[1])[:, None], X + np.arange(2, 8)[:, None]),
    "root-of-size": (lambda x: x * x.shape[1] ** -0.5, X / 6**0.5),
    "expand": (lambda x: nn.expand([1.0, 2.0], (x.shape[0], 1)), [[1, 2]] * 2),
    "take": (lambda x: x[:, nn.constant(PICKS), 1:], X[:, PICKS, 1:]),
    "gather": (lambda x: nn.gather(x[:, 0], 1, nn.constant(PICKS)), np.take_along_axis(X[:, 0], PICKS, 1)),
    "op": (lambda x: nn.op("CumSum", x, 1, reverse=1), X[:, ::-1].cumsum(1)[:, ::-1]),
    "input-by-name": (lambda x: nn.op("Pad", x, pads=[0, 1, 0, 0, 0, 0]), np.pad(X, [(0, 0), (1, 0), (0, 0)])),
    "outputs": (lambda x: nn.op_outputs("TopK", 2, x, [2])[1], np.argsort(-X)[..., :2]),
    "later-opset": (lambda x: nn.mean(nn.op("Mish", x), 1), (X * np.tanh(np.logaddexp(0, X))).mean(1)),
    "log1p": (lambda x: nn.log1p(nn.expm1(x)), X),
    "rms": (nn.RMSNorm(offset=1), X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-6)),
    "nearest": (lambda x: nn.resize(x, [8], "nearest"), X.repeat(2, 2)),
}


@pytest.mark.parametrize(("function", "want"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions_take_dynamic_sizes(function, want):
    x = nn.Input("x", (None, None, 4))
    assert_gives(nn.build(x, function(x)), {"x": X}, want)


def test_a_convolution_in_one_dimension():
    x, weights = nn.Input("x", (None, 6, "time")), {"c.weight": normal(3, 6, 2), "c.bias": normal(3)}
    want = np.einsum("bctk,fck->bft", X.reshape(2, 6, 2, 2), weights["c.weight"]) + weights["c.bias"][:, None]
    assert_gives(nn.build(x, nn.Conv1d(3, 2, 2, name="c")(x), weights=weights), {"x": X}, want)


@pytest.mark.parametrize("opset", [11, 17, 23])
def test_later_ops_are_spelled_out_for_an_old_backbone(opset):
    def head(r):
        return nn.softmax(nn.gelu(nn.RMSNorm()(r), "tanh"), 1)

    (backbone := cnn()).opset_import[0].version = opset
    (features,) = serve(claret.load(cnn()).cut("r").to_bytes(), inputs := {"x": normal(2, 2, 6, 5)})
    x = features / np.sqrt((features**2).mean(-1, keepdims=True) + 1e-6)
    want = special.softmax(x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))), 1)
    assert_gives(nn.attach(backbone, head, at="r"), inputs, want)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "window": 3},
        {"window": 3},
        {"softcap": 1.0, "scale": 2.0},
        {"bias": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("past", [0, 2])
def test_attention(options, past):
    q, k, v, bias = normal(2, 4, 5, 8), normal(2, 2, 5, 8, seed=1), normal(2, 2, 5, 8, seed=2), normal(4, 5, 5, seed=3)
    mask = np.array([[1, 1, 1, 1, 0], [1, 0, 1, 1, 1]])
    distances = np.arange(5)[:, None] - np.arange(5)
    visible = mask[:, None, None] & (abs(distances) < options.get("window", 9))
    visible = visible & (distances >= 0) if options.get("causal") else visible
    scores = q @ k.repeat(2, 1).swapaxes(2, 3) * options.get("scale", 8**-0.5)
    scores = np.tanh(scores) if "softcap" in options else scores + bias if "bias" in options else scores
    want = special.softmax(np.where(visible, scores, -np.inf), -1) @ v.repeat(2, 1)

    feeds = {"q": q[:, :, past:], "k": k[:, :, past:], "v": v[:, :, past:]}
    heads = [nn.Input(name, (None, x.shape[1], "length", 8)) for name, x in feeds.items()]
    given, cache = nn.Input("mask", (None, "total"), np.int64), nn.KVCache(0) if past else None
    options = options | {"bias": nn.constant(bias[:, past:])} if "bias" in options else options
    result = nn.attention(*heads, mask=given, cache=cache, **options)
    feeds |= {"past_key_values.0.key": k[:, :, :past], "past_key_values.0.value": v[:, :, :past]} if past else {}
    model = nn.build([*heads, given], result, caches=[cache] if past else [])
    assert_gives(model, feeds | {"mask": mask}, want[:, :, past:])


def test_rotary_positions_may_be_interleaved_and_partial():
    x, values, frequencies = nn.Input("x", (None, 2, "length", 6)), normal(2, 2, 3, 6), np.array([1, 0.1])
    turned = (values[..., 0:4:2] + 1j * values[..., 1:4:2]) * np.exp(1j * np.arange(3)[:, None] * frequencies) * 2
    want = np.concatenate([np.stack([turned.real, turned.imag], -1).reshape(2, 2, 3, 4), values[..., 4:]], -1)
    assert_gives(nn.build(x, nn.Rotary(nn.arange(x.shape[2]), frequencies, 2, True)(x)), {"x": values}, want)


class Network(nn.Module):
    def __init__(self):
        self.mean = nn.parameter([4], 1.0)  # a guess would take these two for each other
        self.gain_weight = nn.parameter([4], 2.0, trainable=False)
        self.stages = []
        self.stages.append(nn.Sequential(nn.Dense(3, bias=False), nn.relu, nn.BatchNorm()))

    def forward(self, x):
        return self.stages[0]((x - self.mean) * self.gain_weight @ normal(4, 4))


ROWS = nn.Input("rows", (None, 4))


def test_a_built_model_declares_its_weights_and_modules():
    model = claret.load(nn.build(ROWS, Network()(ROWS)).to_bytes())
    trained = ["mean", "stages.0.0.weight", "stages.0.2.weight", "stages.0.2.bias"]
    assert claret.TrainSession(model, device="cpu").trainable == trained
    assert model.weights["gain_weight"].role is Role.BUFFER
    assert [declared_module(op.proto) for op in model.structure.ops if op.op_type == "MatMul"] == ["", "stages.0.0"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_mapped_weight_stays_mapped_and_as_narrow_as_it_came(dtype, tmp_path):
    normal(80, 4).astype(dtype).tofile(tmp_path / "weight")
    mapped = np.memmap(tmp_path / "weight", dtype, "r", shape=(80, 4))
    model = nn.build(ROWS, nn.Dense(80, bias=False, name="fc")(ROWS), weights={"fc.weight": mapped})
    (payload,) = model.payloads.values()
    assert np.shares_memory(payload, mapped)
    assert_gives(model, {"rows": X[0]}, X[0] @ mapped.astype(np.float32).T)


def test_weights_are_never_passed_over_in_silence():
    result, weights = nn.Dense(2, name="fc")(ROWS), {"fc.weight": normal(2, 4), "fc.biass": normal(2)}
    with pytest.raises(claret.ModelError, match=r"'fc\.bias' is missing; did you mean 'fc\.biass'"):
        nn.build(ROWS, result, weights=weights)
    with pytest.raises(claret.ModelError, match=r"'fc\.weight' must be floats of shape \[2, 4\], but is float32\[4, 2"):
        nn.build(ROWS, result, weights={"fc.weight": normal(4, 2)})
    with pytest.warns(UserWarning, match=r"does not use 1 of the weights: fc\.biass"):
        nn.build(ROWS, result, weights=weights | {"fc.bias": normal(2)})
    source = nn.Weights(weights, new="*.bias")
    np.testing.assert_array_equal(nn.build(ROWS, result, weights=source).values("fc.weight"), weights["fc.weight"])
    assert source.unused() == ["fc.biass"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: nn.op("Cumsum", ROWS, 1), "did you mean 'CumSum'"),
        (lambda: nn.op("Softmax", ROWS, dim=1), r"attributes \['axis'\]"),
        (lambda: nn.concat([ROWS, ROWS[:, None]]), "Concat cannot take"),
        (lambda: nn.reshape(ROWS, (0, 3)), "cannot reshape"),
        (lambda: nn.attention(ROWS, ROWS, ROWS), "attention needs heads"),
        (lambda: nn.build(ROWS, ROWS, caches=[nn.KVCache(0)]), "no attention uses the cache 0"),
        (lambda: claret.losses.MSE()(ROWS, ROWS), "only inside a loss"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(claret.InputError, match=message):
        function()
