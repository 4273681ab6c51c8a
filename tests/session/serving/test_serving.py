"""Live updates, shared weights, the Runner, recurrent state and groups."""

import threading

import numpy as np
import pytest

import claret
from claret.runtime.execution.engine import MOST_PLANS
from claret.runtime.opencl import devices
from tests.support.models import assert_weights_equal, mlp, model, normal, on_every_target, on_numpy_and_opencl, serve

X = normal(3, 5)


def wide():
    return model(
        "(float[N, 300] x) => (float[N, 300] y) { h = MatMul(x, a)  y = MatMul(h, b) }", a=(300, 300), b=(300, 300)
    )


def test_sessions_share_weights_until_one_changes_them():
    first, second, x = claret.Session(wide(), "opencl"), claret.Session(wide(), "opencl"), normal(2, 300)
    want = first.run(x)["y"]
    second.run(x)
    assert first.memory().shared > 0.95 * first.memory().live
    with second.trace() as timeline:
        second.update_weights({"b": 2 * second.weights()["b"]})
        np.testing.assert_allclose(second.run(x)["y"], 2 * want, 1e-5)
    assert "compile" not in {span.activity for span in timeline.spans}
    assert 0.45 < first.memory().shared / first.memory().live < 0.55
    second.close()
    np.testing.assert_array_equal(first.run(x)["y"], want)
    assert (first.memory().shared, second.memory().live) == (0, 0)


def test_packed_weights_follow_a_group_from_shared_to_trained_in_place():
    group, x = claret.Group("opencl"), normal(2, 300)
    server = claret.Session(wide(), group=group)
    with claret.TrainSession(wide(), optimizer=claret.optim.SGD(0.01), group=group) as trainer:
        for change in [lambda: None, lambda: trainer.step(x, [0, 1])] * 2 + [
            lambda: server.update_weights({"a": normal(300, 300) / 20})
        ] * 2:
            change()
            np.testing.assert_allclose(server.run(x)["y"], serve(trainer.export(), {"x": x})[0], 1e-4, 1e-3)


@on_numpy_and_opencl
def test_a_weight_may_change_shape_if_the_graph_holds(device):
    session = claret.TrainSession(mlp(), device=device)
    session.step(X, [0, 1, 2])
    before = session.weights()
    with pytest.raises(claret.InputError, match="does not hold together"):
        session.update_weights({"fc2.weight": normal(6, 7)})
    assert_weights_equal(session.weights(), before)
    session.update_weights({"fc2.weight": normal(6, 7), "fc2.bias": normal(6)})
    session.step(X, [5, 1, 2])
    assert session.outputs[0].shape == ("N", 6)
    np.testing.assert_allclose(session.run(X)["y"], serve(session.export(), {"x": X})[0], atol=1e-5)


@on_numpy_and_opencl
def test_a_request_sees_the_weights_wholly_before_or_after(device):
    proto = model(
        "(float[N, 5] x) => (float[N, 5] y) { h = MatMul(x, a)  y = Sub(h, b) }",
        a=np.zeros((5, 5), np.float32),
        b=np.zeros(5, np.float32),
    )
    with claret.Runner(proto, 3, device) as runner:
        futures = []
        for number in range(40):
            futures += [runner.submit(np.ones((2, 5))) for _ in range(3)]
            runner.update_weights({"a": np.eye(5) * number, "b": np.full(5, number)})
        with pytest.raises(claret.InputError):
            runner.submit(np.ones(4)).result()
    assert not any(future.result()["y"].any() for future in futures)
    with pytest.raises(claret.ClaretError, match="closed"):
        runner.run(X)


def test_submit_blocks_while_the_queue_is_full():
    gate = threading.Event()
    with claret.Runner(mlp(), 1, "cpu", queue_size=1) as runner:
        runner._sessions[0].add_node_callback(lambda _: gate.wait())
        runner.submit(X), runner.submit(X)
        (third := threading.Thread(target=runner.submit, args=[X])).start()
        third.join(0.2)
        blocked = third.is_alive()
        gate.set()
        third.join()
    assert blocked


class Tensor:
    """As other libraries' tensors are: numpy gets a view of its memory."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize("wrap", [Tensor, memoryview, list, tuple, np.ndarray.tolist, lambda x: {"x": Tensor(x)}])
def test_submit_copies_every_kind_of_input(wrap):
    gate, x = threading.Event(), X.copy()
    with claret.Runner(mlp(), 1, "cpu") as runner:
        runner._sessions[0].add_node_callback(lambda _: gate.wait())
        runner.submit(X)
        future = runner.submit(given := wrap(x))
        x[...] = 9
        if isinstance(given, list):
            given[0][0] = 9
        gate.set()
        np.testing.assert_allclose(future.result()["y"], serve(mlp(), {"x": X})[0], atol=1e-5)


def test_submit_copies_sequences_and_strings():
    text = "(seq(float[2]) s, string[1] t) => (float[N] y, string[1] u) { y = ConcatFromSequence<axis = 0>(s) "
    gate, items, words = threading.Event(), [np.ones(2, np.float32)], np.array(["a"], object)
    with claret.Runner(model(text + "u = Identity(t) }"), 1, "cpu") as runner:
        runner._sessions[0].add_node_callback(lambda _: gate.wait())
        *_, future = (runner.submit({"s": items, "t": words}) for _ in range(2))
        items[0][:], words[0] = 9, "b"
        items.append(items[0])
        gate.set()
        assert [x.tolist() for x in future.result().values()] == [[1, 1], ["a"]]


def test_each_memory_node_gets_its_own_copy(monkeypatch):
    device = devices.choose("opencl")
    if device.type != "cpu" or devices.handle_of(device).partition_max_sub_devices < 2:
        pytest.skip("the device cannot be divided")
    monkeypatch.setattr(devices, "_numa_partition", lambda: [0x1086, device.compute_units // 2])  # equally
    monkeypatch.setattr(devices, "_numa_parts", devices._numa_parts.__wrapped__)
    with claret.Runner(mlp(), 3, "opencl") as runner:
        for session in runner._sessions:
            np.testing.assert_allclose(session.run(X)["y"], serve(mlp(), {"x": X})[0], atol=1e-5)
        assert [bool(use.shared) for use in runner.memory()][1] is False


def test_outputs_can_stay_on_the_device():
    session, x = claret.Session(wide(), "opencl"), normal(2, 300)
    kept, want = session.run(x, on_device=True)["y"], session.run(session.run(x)["y"])["y"]
    with claret.Session(wide(), "opencl") as other, other.trace() as timeline:
        np.testing.assert_array_equal(other.run(kept)["y"], want)
    assert [span.name for span in timeline.spans if span.name.startswith(("copy", "upload"))].count(
        "upload"
    ) == 1  # sizes
    assert "copy on the device" in {span.name for span in timeline.spans}


def decoder(summary="y = MatMul(p, cache)"):
    """Attention over a cache, with a mask that grows with it and a position from its length."""
    text = f"""(float[B, T, 4] x, float[B, P, 4] past, float[B, L] mask, float[B, 4] carry)
            => (float[B, T, 4] out, float[B, L, 4] cache, float[B, 4] next) {{
        shape = Shape(past)
        before = Gather(shape, one)
        place = Gather(places, before)
        moved = Add(x, place)
        cache = Concat<axis = 1>(past, moved)
        keys = Transpose<perm = [0, 2, 1]>(cache)
        scores = MatMul(moved, keys)
        bias = Unsqueeze(mask, one)
        masked = Add(scores, bias)
        p = Softmax(masked)
        {summary}
        out = Mul(y, gain)
        last = ReduceMax<axes = [1], keepdims = 0>(out)
        next = Add(carry, last)
    }}"""
    return model(text, places=(400, 4), one=np.array([1]), gain=(4,))


STATE = {"past": "cache", "carry": "next"}


def decode(sessions, proto, lengths):
    state = {"past": np.zeros((2, 0, 4), np.float32), "carry": np.zeros((2, 4), np.float32)}
    for at, length in enumerate(lengths):
        inputs = {"x": normal(2, length, 4, seed=at), "mask": normal(2, state["past"].shape[1] + length)}
        want, state["past"], state["carry"] = serve(proto, inputs | state)
        (got,) = sessions[at % len(sessions)].run(inputs).values()
        np.testing.assert_allclose(got, want, atol=2e-5)
    for name, value in sessions[0].state().items():
        np.testing.assert_allclose(value, state[name], 1e-5, 2e-5, strict=True)


@on_every_target
def test_a_cache_grows_in_place_without_a_trace_for_each_token(target):
    session = claret.Session(decoder(), state=STATE, **target)
    with session.trace() as timeline:
        decode([session], decoder(), [3, *[1] * 40, 200, *[1] * 30])
    assert sum(span.activity == "compile" for span in timeline.spans) < 14
    session.reset_state()
    decode([session], decoder(), [1, 1, 2, 1])


@pytest.mark.parametrize("limits", [{}, {"max_length": 300}], ids=str)
def test_a_later_text_is_not_traced_again(monkeypatch, limits):
    session, lengths = claret.Session(decoder(), "opencl", state=STATE, **limits), [100, 1, 1, 40, 1, 1]
    decode([session], decoder(), lengths)
    session.reset_state()
    monkeypatch.setattr(session._core, "trace", lambda *_: pytest.fail("the model was traced again"))
    decode([session], decoder(), lengths)


@on_numpy_and_opencl
def test_a_deep_model_keeps_its_plans_for_a_new_prompt(device):
    layers = range(MOST_PLANS + 1)
    pasts, presents = (", ".join(f"float[B, {axis}, 4] {axis}{at}" for at in layers) for axis in "PL")
    body = " ".join(f"L{at} = Concat<axis = 1>(P{at}, x{at}) x{at + 1} = Add(x{at}, step)" for at in layers)
    proto = model(f"(float[B, T, 4] x0, {pasts}) => (float[B, T, 4] x1, {presents}) {{ {body} }}", step=np.float32(1))
    session = claret.Session(proto, device, state={f"P{at}": f"L{at}" for at in layers})

    def plans_for(prompt):
        session.reset_state()
        x = normal(2, prompt + 2, 4, seed=prompt)
        with session.trace() as timeline:
            for chunk in np.split(x, [prompt, prompt + 1], 1):
                session.run({"x0": chunk})
        plans = sum(span.name == "plan and compile" for span in timeline.spans)
        np.testing.assert_allclose(list(session.state().values()), [x + at for at in layers], atol=1e-5)
        return plans

    assert [plans_for(prompt) for prompt in (3, 3, 5, 3)] == [2, 0, 0, 0]


@on_numpy_and_opencl
def test_a_cache_that_no_one_plan_can_follow_is_still_right(device):
    proto = decoder("mean = ReduceMean<axes = [1]>(cache)  y = Add(moved, mean)")
    decode([claret.Session(proto, device, state=STATE)], proto, [2, 1, 1, 1])


def test_the_limit_of_a_cache_is_an_error_that_loses_nothing():
    session = claret.Session(decoder(), "opencl", state=STATE, max_length=5, max_batch=4)
    decode([session], decoder(), [3, 1, 1])
    before = session.state()
    with pytest.raises(claret.InputError, match="6 positions, past max_length=5"):
        session.run({"x": normal(2, 1, 4), "mask": normal(2, 6)})
    assert_weights_equal(session.state(), before)
    session.run({"x": normal(2, 1, 4), "mask": normal(2, 2), "past": normal(2, 1, 4)})
    assert session.state()["past"].shape == (2, 2, 4)


@on_numpy_and_opencl
@pytest.mark.parametrize("limit", [{"max_length": 2}, {"max_batch": 1}], ids=str)
def test_a_groups_state_that_is_past_one_sessions_limit_is_refused(device, limit):
    group = claret.Group(device)
    free, limited = (claret.Session(decoder(), state=STATE, group=group, **x) for x in ({}, limit))
    decode([free], decoder(), [3])
    before = free.state()
    with pytest.raises(claret.InputError, match=f"past {next(iter(limit))}"):
        limited.run({"x": normal(2, 1, 4), "mask": normal(2, 4)})
    assert_weights_equal(free.state(), before)


@on_numpy_and_opencl
def test_a_group_shares_state_and_weights(device):
    group = claret.Group(device)
    decode([claret.Session(decoder(), state=STATE, group=group) for _ in range(2)], decoder(), [3, 1, 1, 1, 1])
    server = claret.Session(mlp(), group=group)
    with claret.TrainSession(mlp(), group=group) as trainer:
        for _ in range(2):
            before = server.run(X)["y"]
            trainer.step(X, [0, 1, 2])
            np.testing.assert_allclose(server.run(X)["y"], serve(trainer.export(), {"x": X})[0], atol=1e-5)
    assert np.abs(server.run(X)["y"] - before).max() > 1e-4
    with pytest.raises(claret.ModelError, match="other values"):
        claret.Session(claret.load(mlp()).with_weights({"fc2.bias": normal(3)}), group=group)
