"""What did not train in a model's source does not train here: padding rows, first states, values behind `detach`."""

import numpy as np
import pytest

import claret
from claret import losses, optim
from tests.support.exports import dynamo, traced
from tests.support.models import model, normal, on_numpy_and_opencl

X, TOKENS = 4 * normal(5, 3), np.array([[3, 0, 0], [4, 2, 0]])
FIRST, LAST = normal(3, 3, seed=1), normal(3, 3, seed=2)
LOOKUP = "(int64[N, 3] x) => (float[N, 3, 3] y) { y = Gather(table__weight, x) }"


def trainer(proto, device="cpu"):
    """Its loss is the sum of the output."""
    return claret.TrainSession(proto, losses.ModelOutput(reduction="sum"), optim.SGD(0.1), device=device)


def between_layers(nodes):
    """`nodes` make h from z."""
    return f"""(float[N, 3] x) => (float[N, 3] y) {{
        z = MatMul(x, first__weight)  {nodes}  y = MatMul(h, last__weight)
    }}"""


def recorded(nodes, **calls):
    calls = {"z": "matmul(%x, %p_first_weight)", "y": "matmul(%h, %p_last_weight)", **calls}
    parameters = "first.weight last.weight"
    return dynamo(between_layers(nodes), parameters, calls=calls, first__weight=FIRST, last__weight=LAST)


def unrecorded(nodes, **weights):
    return traced(between_layers(nodes), first__weight=FIRST, last__weight=LAST, **weights)


def first_gradient(slope):
    """Where h has this slope by z."""
    return X.T @ (np.ones((5, 3)) @ LAST.T * slope)


@on_numpy_and_opencl
@pytest.mark.parametrize(
    ("arguments", "counts"), [(", 0", [0, 0, 1, 1, 1]), (", 3", [3, 0, 1, 0, 1]), ("", [3, 0, 1, 1, 1])]
)
def test_a_recorded_padding_row_gets_no_gradient(arguments, counts, device):
    table = normal(5, 3) * np.float32([[0], [1], [1], [1], [1]])
    proto = dynamo(
        LOOKUP, "table.weight", calls={"y": f"embedding(%p_table_weight, %x{arguments})"}, table__weight=table
    )
    session = trainer(proto, device)
    session.step(TOKENS)
    np.testing.assert_allclose(session.weights()["table.weight"], table - 0.1 * np.c_[counts], atol=1e-6)


def test_without_a_record_the_only_row_of_zeros_is_for_padding_also_after_it_has_moved():
    table = normal(5, 3) * np.float32([[0], [1], [1], [1], [1]])
    session = trainer(traced(LOOKUP, table__weight=table))
    session.update_weights({"table.weight": table + 1})
    for each in session, claret.TrainSession.load(session.save(), "cpu"):
        assert each.gradients(TOKENS)["table.weight"][:, 0].tolist() == [0, 0, 1, 1, 1]
    assert trainer(traced(LOOKUP, table__weight=0 * table)).gradients(TOKENS)["table.weight"][0, 0] == 3


def test_the_padding_row_stays_fixed_after_the_table_has_grown():
    table = normal(5, 3) * np.float32([[0], [1], [1], [1], [1]])
    session = trainer(traced(LOOKUP, table__weight=table))
    session.update_weights({"table.weight": np.concatenate([table, normal(1, 3)])})
    assert session.gradients(TOKENS)["table.weight"][:, 0].tolist() == [0, 0, 1, 1, 1, 0]


@on_numpy_and_opencl
@pytest.mark.parametrize(
    ("nodes", "calls"),
    [
        ("h = Mul(z, z)", {"h": "mul(%z, %detach)"}),
        ("detach = Identity(z)  h = Mul(detach, z)", {"detach": "detach(%z)", "h": "mul(%detach, %z)"}),
        ("c = Max(z, z)  h = Mul(c, z)", {"c": "clamp(%detach)", "h": "mul(%c, %z)"}),
        ("c = Max(z, z)  h = Mul(c, z)", {"c": "maximum(%clone, %clone)", "h": "mul(%c, %detach)"}),
        ('h = Einsum<equation = "ij,ij->ij">(z, z)', {"h": "einsum(ij,ij->ij, [%detach, %clone])"}),
    ],
    ids=["optimized", "as-written", "only-operand", "behind-a-copy", "by-order"],
)
def test_a_detached_operand_passes_no_gradient(nodes, calls, device):
    got = trainer(recorded(nodes, **calls), device).gradients(X)["first.weight"]
    np.testing.assert_allclose(got, first_gradient(X @ FIRST), rtol=1e-4)


@pytest.mark.parametrize(
    "proto", [recorded("h = Tanh(z)", h="tanh(%detach_1)"), unrecorded("h = Round(z)")], ids=["detach", "round"]
)
def test_a_layer_that_gets_no_gradient_is_named(proto):
    with pytest.warns(UserWarning, match=r"no gradient reaches .*first\.weight"):
        assert list(trainer(proto).gradients(X)) == ["last.weight"]


ROUNDING = "q = Round(z)  d = Sub(q, z)  h = Add(z, d)"
NEAREST_CODE = """scores = MatMul(z, last__weight)  at = ArgMax<axis = 1, keepdims = 0>(scores)
    q = Gather(last__weight, at)  d = Sub(q, z)  h = Add(z, d)"""
STRAIGHT_THROUGH = {
    "recorded": recorded(ROUNDING, q="round(%z)", d="sub(%q, %z)", h="add(%z, %detach)"),
    "round": unrecorded(ROUNDING),
    "difference-first": unrecorded("q = Floor(z)  d = Sub(z, z)  h = Add(q, d)"),
    "sum-last": unrecorded("q = Sign(z)  d = Sub(q, z)  h = Add(d, z)"),
    "scaled": unrecorded("s = ReduceMax(z)  u = Div(z, s)  r = Round(u)  q = Mul(r, s)  d = Sub(z, q)  h = Sub(z, d)"),
    "nearest-code": unrecorded(NEAREST_CODE),
}


@pytest.mark.parametrize("proto", STRAIGHT_THROUGH.values(), ids=STRAIGHT_THROUGH)
def test_a_straight_through_rounding_passes_the_gradient(proto):
    np.testing.assert_allclose(trainer(proto).gradients(X)["first.weight"], first_gradient(1), rtol=1e-4)


def test_any_other_sum_that_cancels_keeps_its_own_gradient_and_is_named_if_it_may_have_had_a_detach():
    nodes, want = "q = Sin(z)  d = Sub(q, z)  h = Add(z, d)", first_gradient(np.cos(X @ FIRST))
    known = recorded(nodes, q="sin(%z)", d="sub(%q, %z)", h="add(%z, %d)")
    np.testing.assert_allclose(trainer(known).gradients(X)["first.weight"], want, rtol=1e-3)
    with pytest.warns(UserWarning, match="gradient cancels.*detach"):
        np.testing.assert_allclose(trainer(unrecorded(nodes)).gradients(X)["first.weight"], want, rtol=1e-3)


def test_a_call_that_was_merged_with_a_detached_one_is_named():
    nodes = "tanh = Tanh(z)  a = Mul(tanh, z)  h = Add(a, tanh)"
    with pytest.warns(UserWarning, match="what `detach` applies to.*node_tanh"):
        trainer(recorded(nodes, tanh="tanh(%detach)", a="mul(%tanh, %z)", h="add(%a, %tanh_1)"))


def test_the_operands_of_a_call_that_became_several_nodes_are_told_apart_or_named():
    nodes = "s = Sin(z)  twice = Add(z, z)  h = Add(s, twice)"

    def with_call(call):
        proto = recorded(nodes, s="sin(%z)", h=call)
        proto.graph.node[2].metadata_props.extend(proto.graph.node[3].metadata_props)
        return trainer(proto)

    got = with_call("lerp(%s, %detach)").gradients(X)["first.weight"]
    np.testing.assert_allclose(got, first_gradient(np.cos(X @ FIRST)), rtol=1e-3)
    with pytest.warns(UserWarning, match="what `detach` applies to.*node_h"):
        with_call("lerp(%clone, %detach)")


LOOP = """(float[2, 3] x) => (float[2, 3] y) {{
    {start}
    y, same = Loop(steps, "", first, w) <body = step (int64 at, bool going, float[2, 3] state, float[3, 3] matrix)
        => (bool still, float[2, 3] next, float[3, 3] kept) {{
        still = Identity(going)  kept = Identity(matrix)
        m = MatMul(state, matrix)  s = Add(m, x)  next = Tanh(s)
    }}>
}}"""


@pytest.mark.parametrize(
    ("start", "value"),
    [
        ("first = Expand(start, shape)", np.float32(0)),
        ("first = Expand(start, shape)  unused = MatMul(first, w)", np.float32(0)),
        ("first = Identity(start)", np.ones((2, 3), np.float32)),
    ],
)
def test_a_loops_first_state_stays_and_a_weight_that_it_carries_trains(start, value):
    proto = model(LOOP.format(start=start), start=value, shape=np.array([2, 3]), steps=np.int64(2), w=(3, 3))
    assert list(trainer(proto).gradients(X[:2])) == ["w"]


def test_a_layer_of_integers_is_named_unless_an_option_says_what_trains():
    text = "(float[N, 3] x) => (float[N, 3] y) { w = DequantizeLinear(q, scale)  y = Gemm(x, w, bias) }"
    proto = model(text, q=np.eye(3, dtype=np.int8), scale=np.float32(0.5), bias=(3,))
    with pytest.warns(UserWarning, match="stored as integers, so their layers do not train: q"):
        trainer(proto)
    assert claret.TrainSession(proto, trainable=["*"], device="cpu").trainable == ["bias"]
