"""Which stored tensors train. The recorded outputs are PyTorch's, after the three steps of `after_steps`."""

import re
import time

import numpy as np
import onnx
import pytest

import claret
from claret import losses, nn, optim
from claret.runtime.model.formats import safetensors_file
from tests.support.exports import dynamo, sinusoids, traced, without_record
from tests.support.models import model, normal, on_numpy_and_opencl, serve

ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)
MASK = np.triu(np.full((3, 3), -np.inf, np.float32), 1)
X, TOKENS = normal(2, 3, 4), np.array([[1, 2, 2], [0, 4, 1]])


def trainer(proto, device="cpu", **options):
    return claret.TrainSession(proto, losses.MSE(), optim.SGD(0.1, weight_decay=0.1), device=device, **options)


def after_steps(session, x):
    """The first row of the export's output in onnxruntime."""
    labels = normal(*session.run(x)["y"].shape, seed=9)
    for _ in range(3):
        session.step(x, labels)
    return serve(session.export(), {"x": x})[0][0, -1]


def warned(proto, **options):
    with pytest.warns(UserWarning, match="does not show") as heard:
        session = trainer(proto, **options)
    assert len(heard) == 1
    return session, str(heard[0].message)


ATTENTION = """(float[N, 3, 4] x) => (float[N, 3, 4] y) {
    placed = Add(x, pe)  q = MatMul(placed, q__weight)  k = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(q, k)  scaled = Mul(scores, val_7)  masked = Add(scaled, mask)
    p = Softmax(masked)  y = MatMul(p, x)
}"""
ATTENTION_WEIGHTS = {"pe": sinusoids(3, 4), "q__weight": (4, 4), "val_7": np.float32([0.5]), "mask": MASK}


@on_numpy_and_opencl
@pytest.mark.parametrize(
    "proto",
    [
        dynamo(ATTENTION, "q.weight", "pe mask", {"val_7": "val_5 val_6"}, **ATTENTION_WEIGHTS),
        traced(ATTENTION, **ATTENTION_WEIGHTS),
        model(ATTENTION, **ATTENTION_WEIGHTS),
    ],
    ids=["dynamo", "traced", "unnamed"],
)
def test_a_mask_a_scale_and_a_position_table_stay_fixed(proto, device):
    np.testing.assert_allclose(
        after_steps(trainer(proto, device), X), [-0.577973, -0.163136, 0.229425, 0.397272], atol=1e-5
    )


def beside_a_layer(make, nodes, **tensors):
    return make(f"(float[N, 3, 4] x) => (float[N, 3, 4] y) {{ h = MatMul(x, w)  {nodes} }}", w=(4, 4), **tensors)


SCORES = "k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(h, k)  m = {}(s, t)  p = Softmax(m)  y = MatMul(p, x)"
FIXED = {
    "a finite mask": (SCORES.format("Add"), np.maximum(MASK, -1e4)),
    "a subtracted mask": (SCORES.format("Sub"), np.minimum(-MASK, 1e4)),
    "a mask of ones": (SCORES.format("Mul"), np.tril(np.ones((3, 3), np.float32))),
    "frequencies": (
        "a = Mul(x, t)  c = Cos(a)  s = Sin(a)  m = Mul(h, c)  y = Add(m, s)",
        np.float32([1, 0.1, 0.01, 0.001]),
    ),
    "a table of cosines": (
        "a = Constant<value_ints = [0, 1, 2]>()  c = Gather(t, a)  y = Mul(h, c)",
        np.cos(np.arange(16)[:, None] * [1, 0.1, 1, 0.1]).astype(np.float32),
    ),
    "the range of a pixel": ("a = Div(x, t)  y = Add(h, a)", np.float32([255])),
    "a quantization scale": ("q = QuantizeLinear(h, t)  y = DequantizeLinear(q, t)", np.float32(0.1)),
    "a scale of an integer product": (
        "q, s, z = DynamicQuantizeLinear(h)  i = Constant<value = int8[4, 1] {1, 2, 3, 4}>()"
        "p = MatMulInteger(q, i, z)  c = Cast<to = 1>(p)  both = Mul(s, t)  m = Mul(c, both)  y = Add(h, m)",
        np.float32([0.1]),
    ),
}


@pytest.mark.parametrize("make", [model, traced])
@pytest.mark.parametrize(("nodes", "values"), FIXED.values(), ids=FIXED)
@pytest.mark.filterwarnings("ignore:(?s).*stored as integers")
def test_use_and_values_show_what_is_fixed(nodes, values, make):
    proto = beside_a_layer(make, nodes, t=values)
    assert trainer(proto).trainable == ["w"]
    assert trainer(proto, trainable=["*", "t"]).trainable == ["w", "t"]


def test_a_models_own_pixel_statistics_stay_fixed():
    text = "(float[N, 3, 2, 2] x) => (float[N, 2, 2, 2] y) { c = Sub(x, mean)  s = Div(c, std)  y = Conv(s, w) }"
    assert trainer(traced(text, mean=(3, 1, 1), std=(3, 1, 1), w=(2, 3, 1, 1))).trainable == ["w"]


def test_the_record_outweighs_names_and_values():
    text = "(float[N, 3, 4] x) => (float[N, 3, 4] y) { h = MatMul(x, val_0)  m = Mul(h, weight)  y = Mul(m, mean) }"
    proto = dynamo(text, "mean", "filter weight", {"val_0": "filter"}, val_0=(4, 4), weight=(4,), mean=(1,))
    assert trainer(proto).trainable == ["mean"]
    assert trainer(claret.Session(proto, "cpu").export(weights="float16")).trainable == ["mean"]


def test_the_record_outlasts_a_new_shape():
    text = "(float[N, 4] x) => (float[N, 3] y) { h = MatMul(x, val_0)  y = MatMul(h, val_1) }"
    proto = dynamo(text, "fc.weight", "filter", {"val_0": "filter", "val_1": "fc.weight"}, val_0=(4, 4), val_1=(4, 3))
    session = claret.Session(proto, "cpu")
    session.update_weights({"val_1": normal(4, 5)})
    onnx.checker.check_model(session.export(), full_check=True)
    assert trainer(session.model).trainable == ["val_1"]


def doubtful():
    nodes = "a = Mul(h, enc__gate)  y = Add(a, enc__grid)"
    return beside_a_layer(traced, nodes, enc__gate=(4,), enc__grid=np.float32([0, 1, 2, 3]))


def test_one_warning_names_every_guess_and_its_option():
    session, message = warned(doubtful())
    assert session.trainable == ["w", "enc.gate"]
    assert re.search(r"but train: enc\.gate\..*`frozen`.*\n.*stay fixed: enc\.grid\..*`trainable`", message)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"trainable": ["*"]}, ["w", "enc.gate"]),
        ({"trainable": ["*", "enc.grid"]}, ["w", "enc.gate", "enc.grid"]),
        ({"trainable": ["w"]}, ["w"]),
        ({"frozen": ["enc.*"]}, ["w"]),
    ],
)
def test_an_option_ends_the_warning(options, names):
    assert trainer(doubtful(), **options).trainable == names


def test_a_wide_pattern_does_not_end_the_warning():
    assert "enc.gate" in warned(doubtful(), trainable=["[we]*"])[1]


def test_arithmetic_folded_into_a_parameter_is_named():
    text = "(float[N, 4] x) => (float[N, 4] y) { y = Mul(x, add_4) }"
    _, message = warned(dynamo(text, "norm.weight", folded={"add_4": "norm.weight val_6"}, add_4=(4,)))
    assert re.search("in their place: add_4.*optimize=False", message)


NORMS = """(float[N, 3, 4] x) => (float[N, 3, 4] y) {{
    {}  n = LayerNormalization(x, a__weight, a__bias)  h = MatMul(n, fc__weight)
    y = LayerNormalization(h, {})
}}"""
NORM_WEIGHTS = {"a__weight": ONES, "a__bias": ZEROS, "fc__weight": (4, 4)}
APART = [1.307113, -0.552585, -0.042694, -0.95775]


def norms(second="b"):
    calls = {"n": "layer_norm(%x, [4], %p_a_weight, %p_a_bias)"}
    calls["y"] = f"layer_norm(%h, [4], %p_{second}_weight, %p_{second}_bias)"
    parameters = f"a.weight a.bias fc.weight {second}.weight {second}.bias"
    return dynamo(NORMS.format("", "a__weight, a__bias"), parameters, calls=calls, **NORM_WEIGHTS)


def traced_norms():
    aliases = "b__weight = Identity(a__weight)  b__bias = Identity(a__bias)"
    return traced(NORMS.format(aliases, "b__weight, b__bias"), **NORM_WEIGHTS)


@on_numpy_and_opencl
@pytest.mark.parametrize("make", [norms, traced_norms])
def test_weights_merged_by_accident_train_apart(make, device):
    session = trainer(make(), device)
    assert set(session.trainable) == {"a.weight", "a.bias", "fc.weight", "b.weight", "b.bias"}
    np.testing.assert_allclose(after_steps(session, X), APART, atol=1e-5)


def test_a_merge_without_a_record_is_undone_with_a_warning():
    session, message = warned(without_record(norms()))
    assert re.search("train apart: a.weight = a.weight.1.*separate_merged", message)
    np.testing.assert_allclose(after_steps(session, X), APART, atol=1e-5)


@pytest.mark.parametrize(("proto", "options"), [(norms("a"), {}), (norms(), {"separate_merged": False})])
def test_a_layer_that_is_applied_twice_stays_one(proto, options):
    np.testing.assert_allclose(
        after_steps(trainer(proto, **options), X), [1.20755, -0.496147, 0.173589, -1.076563], atol=1e-5
    )


def test_a_parameter_is_separated_from_an_equal_buffer_and_in_fused_nodes():
    text = """(float[N, 4] x) => (float[N, 4] y) {
        n = RMSNormalization(x, a__weight)  m = RMSNormalization(n, a__weight)  y = Mul(m, a__weight)
    }"""
    calls = {"n": "a: mul(%p_a_weight, %mul)", "m": "b: mul(%p_b_weight, %mul_2)", "y": "mul(%m, %b_keep)"}
    session = trainer(dynamo(text, "a.weight b.weight", "keep", calls=calls, opset=23, a__weight=ONES))
    session.step(X[0], X[1])
    assert session.trainable == ["a.weight", "b.weight"]
    np.testing.assert_array_equal(session.weights()["keep"], ONES)


def test_the_files_own_weights_reach_every_copy():
    old, session = trainer(norms(), separate_merged=False), trainer(norms())
    old.step(X, -X)
    session.update_weights(old.export(format="safetensors"))
    np.testing.assert_allclose(session.run(X)["y"], serve(old.export(), {"x": X})[0], atol=1e-5)


def folded_away():
    """cat([token.expand(2, 1, 4), x]) * scale.exp(), summed, under a Linear whose bias is zero."""
    text = """(float[2, 3, 4] x) => (float[2, 1, 4] y) <int64[1] axis = {1}> {
        c = Concat<axis = 1>(expand, x)  m = Mul(c, exp)  s = ReduceSum<keepdims = 0>(m, axis)
        g = Gemm<transB = 1>(s, fc__weight)  y = Unsqueeze(g, axis)
    }"""
    folded, calls = {"expand": "token val_1", "exp": "scale"}, {"g": "linear(%s, %p_fc_weight, %p_fc_bias)"}
    weights = {"expand": np.tile(normal(1, 1, 4), (2, 1, 1)), "exp": np.float32(0.5), "fc__weight": (4, 4)}
    return dynamo(text, "token scale fc.weight fc.bias", "", folded, calls, **weights)


def test_a_repeated_token_an_exponential_and_a_zero_bias_train_as_parameters():
    session = trainer(folded_away())
    np.testing.assert_allclose(after_steps(session, X), [0.13665, -0.095397, 0.037873, 0.040089], atol=1e-5)
    session.update_weights(claret.Session(folded_away(), "cpu").weights() | {"fc.bias": ZEROS})
    np.testing.assert_allclose(session.run(X)["y"], serve(folded_away(), {"x": X})[0], atol=1e-5)


TIED = """(int64[N, 3] x) => (float[N, 3, 5] y) {{
    e = Gather(e__weight, x)  t = Tanh(e)  h = Add(t, bias)  y = MatMul(h, {})
}}"""
TABLE = normal(5, 4)


def tied(source="e.weight"):
    weights = {"e__weight": TABLE, "bias": (4,), "val_1": TABLE.T}
    return dynamo(TIED.format("val_1"), f"e.weight bias {source}", folded={"val_1": source}, **weights)


AS_ONE = [-0.35693, -0.39997, 1.192256, -0.337976, -1.156319]


@on_numpy_and_opencl
def test_a_weight_stored_twice_trains_as_one(device):
    session = trainer(tied(), device)
    np.testing.assert_allclose(after_steps(session, TOKENS), AS_ONE, atol=1e-5)
    assert onnx.load_from_string(session.export()).graph.node == tied().graph.node
    np.testing.assert_array_equal(session.weights()["val_1"], session.weights()["e.weight"].T)


def test_a_tie_without_a_record_is_made_with_a_warning():
    proto = traced(TIED.format("onnx_MatMul_7"), e__weight=TABLE, bias=(4,), onnx_MatMul_7=TABLE.T)
    session, message = warned(proto)
    assert re.search("e.weight = onnx::MatMul_7.*tie_weights", message)
    np.testing.assert_allclose(after_steps(session, TOKENS), AS_ONE, atol=1e-5)
    assert trainer(proto, tie_weights=True).trainable == session.trainable


@pytest.mark.parametrize(("proto", "options"), [(tied("head.weight"), {}), (tied(), {"tie_weights": False})])
def test_equal_weights_of_two_parameters_stay_apart(proto, options):
    np.testing.assert_allclose(
        after_steps(trainer(proto, **options), TOKENS),
        [-0.419156, -0.430171, 1.407591, -0.334626, -1.239787],
        atol=1e-5,
    )


@pytest.mark.parametrize("name", ["e.weight", "val_1"])
def test_either_name_stands_for_a_tied_weight(name):
    assert trainer(tied(), frozen=[name]).trainable == ["bias"]
    session = trainer(tied(), trainable=[name, "bias"])
    np.testing.assert_allclose(after_steps(session, TOKENS), AS_ONE, atol=1e-5)
    session.update_weights({name: np.ones_like(session.weights()[name])})
    assert all((session.weights()[x] == 1).all() for x in ("e.weight", "val_1"))


def test_tied_weights_refuse_different_values():
    session = trainer(tied())
    with pytest.raises(claret.InputError, match=r"are tied.*tie_weights=False"):
        session.update_weights({"e.weight": -TABLE, "val_1": TABLE.T})
    np.testing.assert_array_equal(session.weights()["e.weight"], TABLE)


@pytest.mark.parametrize(("proto", "x"), [(tied(), TOKENS), (norms(), X)])
def test_a_session_in_the_trainers_group_follows_it(proto, x):
    group = claret.Group(device="cpu")
    with pytest.warns(UserWarning, match="In a group.*separate_merged and tie_weights"):
        session = trainer(proto, None, group=group)
    server, trained = claret.Session(proto, group=group), after_steps(session, x)
    np.testing.assert_allclose(server.run(x)["y"][0, -1], trained, atol=1e-5)


def test_an_adapter_holds_both_copies_of_a_tied_weight():
    session = trainer(tied(), lora=claret.LoRA("val_1", rank=2), trainable=["e.weight"])
    server, trained = claret.Session(tied(), "cpu"), after_steps(session, TOKENS)
    server.update_weights(session.adapter(merged=True))
    np.testing.assert_allclose(server.run(TOKENS)["y"][0, -1], trained, atol=1e-5)


def test_an_adapter_that_trained_one_copy_alone_is_not_tied_unnoticed():
    options = {"lora": claret.LoRA("val_1", rank=2), "trainable": ["e.weight"]}
    apart = trainer(tied(), tie_weights=False, **options)
    after_steps(apart, TOKENS)
    with pytest.raises(claret.InputError, match="tie_weights=False"):
        trainer(tied(), **options).update_weights(safetensors_file.to_bytes(apart.adapter()))


def test_a_tied_table_can_grow():
    session = trainer(tied())
    session.update_weights({"e.weight": normal(7, 4)})
    np.testing.assert_allclose(session.run(TOKENS)["y"], serve(session.export(), {"x": TOKENS})[0], atol=1e-5)
    assert session.weights()["val_1"].shape == (4, 7)


@pytest.mark.parametrize(
    ("proto", "x", "options"),
    [
        (tied(), TOKENS, {}),
        (tied(), TOKENS, {"tie_weights": False}),
        (norms(), X, {}),
        (norms(), X, {"separate_merged": False}),
        (folded_away(), X, {}),
        (doubtful(), X, {"trainable": ["enc.grid", "enc.gate"]}),
    ],
)
def test_a_checkpoint_resumes_with_the_weights_that_it_was_training(proto, x, options):
    session = trainer(proto, **options)
    resumed = claret.TrainSession.load(session.save(), "cpu")
    assert resumed.trainable == session.trainable
    np.testing.assert_array_equal(after_steps(resumed, x), after_steps(session, x))


def test_loading_a_checkpoint_is_linear_in_its_weights():
    def seconds(count):
        nodes = " ".join(f'x{at + 1} = MatMul(x{at}, "w[{at}]")' for at in range(count))
        weights = {f"w[{at}]": np.eye(2, dtype=np.float32) for at in range(count)}
        saved = trainer(model(f"(float[N, 2] x0) => (float[N, 2] x{count}) {{ {nodes} }}", **weights)).save()
        start = time.process_time()
        assert len(claret.TrainSession.load(saved, "cpu").trainable) == count
        return time.process_time() - start

    assert seconds(4000) < 20 * seconds(500)  # 8 times as many; quadratic would be 64


def test_a_head_and_adapters_are_parameters_and_change_no_role():
    proto = dynamo(ATTENTION, "q.weight", "pe mask", **ATTENTION_WEIGHTS)
    names = trainer(nn.attach(proto, nn.Sequential(nn.LayerNorm(), nn.Dense(1)))).trainable
    assert (names[0], len(names)) == ("q.weight", 5)
    adapted = trainer(proto, lora=claret.LoRA("q.*", alpha=2)).model
    assert trainer(adapted, trainable=["*"]).trainable == ["q.weight", "q.weight.lora_A", "q.weight.lora_B"]


def test_weights_in_constant_nodes_still_train_under_a_head():
    proto = model("(float[N, 2] x) => (float[N, 1] y) { w = Constant<value = float[2, 1] {1, 2}>()  y = MatMul(x, w) }")
    assert "w" in trainer(nn.attach(proto, nn.Dense(3))).trainable


def test_inspect_gives_roles_and_reasons(command):
    onnx.save(traced(ATTENTION, **ATTENTION_WEIGHTS), "attention.onnx")
    onnx.save(tied(), "tied.onnx")
    printed = command("inspect attention.onnx --device cpu")[1] + command("inspect tied.onnx --device cpu")[1]
    assert re.search(r"mask +float32\[3, 3\] +buffer +Add masked +a mask\n", printed)
    assert re.search(r"val_1 .* trainable .* from the parameter e.weight\n +24 values in 2 tensors", printed)
    assert re.search("e.weight +will train as one +stored again as val_1", printed)


@pytest.mark.parametrize(("flag", "count"), [("", 2), ("--no-tie-weights", 3)])
def test_the_command_line_decides_ties(command, flag, count):
    onnx.save(tied(), "tied.onnx")
    np.savez("data.npz", x=np.tile(TOKENS, (10, 1)), labels=normal(20, 3, 5))
    printed = command(f"train tied.onnx --data data.npz --loss mse --epochs 1 --output out.onnx --device cpu {flag}")[1]
    assert f"training {count} weight tensors" in printed
