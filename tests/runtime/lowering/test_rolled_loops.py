"""Loop and Scan as one plan for any number of trips. onnxruntime and the unrolled loop are the oracles."""

import logging

import numpy as np
import pytest

import claret
from claret import losses
from claret.runtime.lowering.ops import control
from tests.support.models import TARGETS, model, normal, serve


def scan():
    """Its states trade places, and one goes through unchanged."""
    text = """(float[N, T, 3] x) => (float[N, T, 4] y) {
        total = ReduceSum<keepdims = 0>(x, time)
        start = MatMul(total, w)
        twice = Add(r, r)
        a, b, c, every = Scan<
            num_scan_inputs = 2, scan_input_axes = [1, 1], scan_input_directions = [0, 1], scan_output_axes = [1],
            body = step (float[N, 4] h, float[N, 4] old, float[4] bias, float[N, 3] now, float[N, 3] late)
                => (float[N, 4] next, float[N, 4] kept, float[4] same, float[N, 4] item) {
                both = Mul(now, late)  given = MatMul(both, w)  recalled = MatMul(h, r)  older = MatMul(old, twice)
                sums = Sum(given, recalled, older, bias)  next = Softmax(sums)
                kept = Identity(h)  same = Identity(bias)  item = Mul(next, gain)
            }>(start, start, shift, x, x)
        last = Sub(a, b)  wide = Unsqueeze(last, time)  y = Add(every, wide)
    }"""
    return model(text, w=(3, 4), r=(4, 4), shift=(4,), gain=(4,), time=np.int64([1]))


def counted(most="steps", going="more = Identity(on)"):
    text = f"""(float[N, T, 3] x) => (float[N, T, 3] y) {{
        shape = Shape(x)  steps = Gather(shape, one)  start = Gather<axis = 1>(x, zero)  yes = Less(zero, steps)
        last, count, every = Loop({most}, yes, start, zero) <body = step (int64 i, bool on, float[N, 3] h, int64 n)
            => (bool more, float[N, 3] next, int64 m, float[N, 3] item) {{
            now = Gather<axis = 1>(x, n)  recalled = MatMul(h, r)  sums = Add(now, recalled)  next = Tanh(sums)
            m = Add(n, one)  number = Cast<to = 1>(i)  item = Mul(next, number)  {going}
        }}>
        y = Transpose<perm = [1, 0, 2]>(every)
    }}"""
    return model(text, r=(3, 3), zero=np.int64(0), one=np.int64(1), endless=np.int64(2**63 - 1))


LOOPS = {
    "scan": scan,
    "for": counted,
    "while": lambda: counted("endless", "fits = Less(m, steps)  allowed = Less(i, endless)  more = And(fits, allowed)"),
}
RUNS = [*((name, "numpy") for name in LOOPS), ("scan", "cpu-backend"), ("while", "gpu-backend")]


@pytest.mark.parametrize(("name", "target"), RUNS)
def test_one_plan_serves_every_length(name, target, caplog):
    proto = LOOPS[name]()
    session = claret.Session(proto, **TARGETS[target])
    with caplog.at_level(logging.INFO, "claret"):
        for batch, steps in (3, 7), (2, 2), (5, 90):
            x = normal(batch, steps, 3)
            np.testing.assert_allclose(session.run(x)["y"], serve(proto, {"x": x})[0], 1e-4, 1e-4)
    assert not [message for message in caplog.messages if "plan" in message]


@pytest.mark.parametrize(("name", "target"), RUNS)
def test_gradients_match_those_of_the_unrolled_loop(name, target, monkeypatch, caplog):
    proto = LOOPS[name]()

    def gradients(**options):
        session = claret.TrainSession(proto, losses.MSE(), **options)
        for x in normal(3, 7, 3), normal(2, 5, 3):
            labels = normal(*serve(proto, {"x": x})[0].shape)
            yield session.gradients(x, labels) | session.input_gradients(x, labels)

    with caplog.at_level(logging.INFO, "claret"):
        rolled = list(gradients(**TARGETS[target]))
    assert not [message for message in caplog.messages if "plan" in message]
    monkeypatch.setattr(control, "roll", lambda *_: None)
    for got, want in zip(rolled, gradients(device="cpu"), strict=True):
        assert got.keys() == want.keys() >= {"x", "r"}
        for key in want:
            np.testing.assert_allclose(got[key], want[key], 1e-4, 1e-5, err_msg=key)


def scan_with(work, kind="float", carried="[2]"):
    text = f"""({kind}[T, 2] x, float[2] start) => (float{carried} y) {{
        y = Scan<num_scan_inputs = 1, body = step (float{carried} h, {kind}[2] now) => (float{carried} next) {{
            {work}
        }}>(start, x)
    }}"""
    return model(text, table=(5,), zero=np.float32(0))


@pytest.mark.parametrize("target", ["numpy", "cpu-backend"])
def test_a_check_in_the_body_names_the_first_bad_value(target):
    proto = scan_with("found = Gather(table, now)  next = Add(h, found)", "int64")
    session = claret.Session(proto, **TARGETS[target])
    with pytest.raises(claret.InputError, match="from -5 to 4, but one is 7"):
        session.run({"x": [[0, 1], [2, 7], [9, 0]], "start": [0, 0]})
    inputs = {"x": np.int64([[0, 1], [2, -1]]), "start": normal(2)}
    np.testing.assert_allclose(session.run(inputs)["y"], serve(proto, inputs)[0], 1e-6)


@pytest.mark.parametrize(
    "work",
    [
        "wide = Cast<to = 11>(now)  root = Exp(wide)  term = Cast<to = 1>(root)  next = Add(h, term)",
        """s = ReduceSum<keepdims = 0>(now)  up = Greater(s, zero)
        next = If(up) <then_branch = a () => (float[2] p) { p = Add(h, now) },
                       else_branch = b () => (float[2] q) { q = Neg(h) }>""",
    ],
    ids=["float64", "branch"],
)
def test_a_body_that_cannot_repeat_on_the_device_is_still_right(work):
    proto, inputs = scan_with(work), {"x": normal(4, 2), "start": normal(2)}
    np.testing.assert_allclose(claret.Session(proto, "opencl").run(inputs)["y"], serve(proto, inputs)[0], 1e-5)


def test_each_trip_draws_random_numbers_of_its_own():
    text = """(float[T, 2] x) => (float[T, 2] y) {
        y = Scan<num_scan_inputs = 1, body = step (float[2] now) => (float[2] item) { item = RandomNormalLike(now) }>(x)
    }"""
    assert len(np.unique(claret.Session(model(text), "cpu").run(normal(5, 2))["y"])) == 10
