"""Each rewrite fires, keeps the results, and leaves alone a tensor with other readers and a quantized node."""

import numpy as np
import pytest
from onnx import helper

import claret
from tests.support.models import mlp, model, normal, serve
from tests.support.processes import python

STORED = {
    "w": (4, 4), "b": (4,), "table": (9, 4), "var": np.full(4, 2, np.float32), "mean": (4,), "gain": (4,),
    "shift": (4,),
    "one": np.array([1]), "flat": np.array([-1]), "cube": np.array([3, 4, 4]), "wide": np.array([2, 6]),
}  # fmt: skip
# The nodes that make `t` from `source`, those that make `y` from `t`, and the change.
REWRITES = {
    "unsqueeze": ("t = Unsqueeze(source, one)", "y = Squeeze(t, one)", "Squeeze + Unsqueeze"),
    "reshape": ("t = Unsqueeze(source, one)", "y = Reshape(t, wide)", "Unsqueeze + Reshape"),
    "gather": (
        "at = Cast<to = 7>(source)  line = Reshape(at, flat)  t = Gather(table, line)",
        "y = Reshape(t, cube)",
        "Reshape-Gather",
    ),
    "bias": ("t = MatMul(source, w)", "y = Add(t, b)", "MatMul + bias"),
    "activation": ("t = MatMul(source, w)", "y = Relu(t)", "MatMul + activation"),
    "batch-norm": ("t = Gemm(source, w, b)", "y = BatchNormalization(t, gain, shift, mean, var)", "BatchNorm"),
}
X = {"x": normal(3, 4)}


def optimized(body, outputs=("z",), **options):
    proto = model(f"(float[3, 4] x) => () {{ {body} }}", **STORED, scale=np.float32(0.05), zero=np.int8(0))
    proto.graph.output.extend(helper.make_tensor_value_info(name, 1, None) for name in outputs)
    result, changes = claret.optimize(proto, **options)
    for got, want in zip(serve(result.to_bytes(), X), serve(proto, X), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert [spec.name for spec in result.outputs] == list(outputs)
    return " ".join(changes), [op.op_type for op in result.structure.main.ops]


@pytest.mark.parametrize("name", REWRITES)
@pytest.mark.parametrize("case", ["fires", "other-reader", "output", "quantized"])
def test_rewrite(name, case):
    first, second, change = REWRITES[name]
    last = (
        "q = QuantizeLinear(y, scale, zero)  z = DequantizeLinear(q, scale, zero)"
        if case == "quantized"
        else "z = Neg(y)"
    )
    outputs = {"other-reader": ("z", "other"), "output": ("z", "t")}.get(case, ("z",))
    body = f"source = Abs(x)  {first}  {second}  {last}  other = Neg(t)"
    assert (change in optimized(body, outputs, fold_batch_norm=True, fuse_activations=True)[0]) == (case == "fires")


def test_tidying():
    body = """a = Identity(x)  d = Dropout(a)  dead = Exp(d)  two = Constant<value = float {2}>()
        again = Constant<value = float {2}>()  root = Sqrt(two)  m = Mul(d, root)  n = Mul(m, again)  z = Pow(n, two)"""
    changes, ops = optimized(body)
    assert ops == ["Mul", "Mul", "Pow"]
    assert all(word in changes for word in ("Dropout", "identity", "dead", "folded", "shared", "named"))


def test_what_must_stay_stays():
    assert "Cast" in optimized("z, mask = Dropout(x)  other = Cast<to = 1>(mask)", ("z", "other"))[1]
    assert "BatchNormalization" in optimized("t = Gemm(x, w, b)  z = BatchNormalization(t, gain, shift, mean, var)")[1]
    assert "DequantizeLinear" in optimized("v = DequantizeLinear(zero, scale)  z = Add(x, v)")[1]
    equal = model(
        "(float[3, 4] x) => (float[3, 4] y) { t = Add(x, a)  y = Mul(t, b) }",
        a=np.ones(4, np.float32),
        b=np.ones(4, np.float32),
    )
    assert list(claret.optimize(equal)[0].weights) == ["a", "b"]


def test_convert_prints_its_changes_and_can_store_kernels(command, tmp_path, monkeypatch):
    claret.load(mlp()).save(tmp_path / "in.onnx")
    code, printed = command("convert in.onnx out.claret --compile --shape N=3")
    assert (code, "3 nodes named" in printed) == (0, True)
    script = """import claret, sys
session = claret.Session("out.claret", "opencl", use_binaries=bool(sys.argv[1]))
session.run([[0] * 5] * 3)
print(session._core.engine.runtime.programs.builds)"""
    assert [
        python("-c", script, use, cwd=tmp_path, CLARET_CACHE_DIR=str(tmp_path / "cache")).stdout for use in ("yes", "")
    ] == ["0\n", "1\n"]
