"""Launches that are joined into one give the same bits as they do singly, whatever the driver does with the workers."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import claret
from claret import nn
from claret.cl_kernels.cpu import persistent
from claret.runtime.opencl import devices
from claret.runtime.opencl.targets import target_of
from tests.support.models import assert_weights_equal, model, normal, serve


@pytest.fixture(autouse=True)
def _needs_coherent_groups():
    if not target_of(devices.choose("opencl")).coherent_groups:
        pytest.skip("only PoCL's CPU device runs persistent kernels")


@pytest.fixture(scope="module")
def deep():
    x = nn.Input("x", (None, 48))
    return nn.build(x, nn.Sequential(*(layer for _ in range(40) for layer in (nn.Dense(48), nn.tanh)))(x))


def launches(session):
    return [launch for launch in session._core.engine.launches() if launch.steps]


def result(session, x):
    return next(iter(session.run(x).values()))


@pytest.mark.parametrize("workers", [1, 2, 37])
def test_any_number_of_workers_gives_onnxruntimes_result(deep, workers):
    x = normal(700, 48)
    with claret.Session(deep, "opencl") as session:
        runtime = session._core.engine.runtime
        target = dataclasses.replace(runtime.backend.target, compute_units=workers)
        runtime.backend = dataclasses.replace(runtime.backend, target=target)
        results = [result(session, x) for _ in range(3)]
        assert [launch.groups for launch in launches(session)] == [workers]
        np.testing.assert_allclose(results[0], serve(session.export(), {"x": x})[0], 1e-3, 1e-6)
    np.testing.assert_array_equal(results[0], results[2])


def test_a_persistent_kernel_follows_new_weights_and_sizes_and_shows_its_steps_in_a_trace(deep):
    with claret.Session(deep, "opencl") as session:
        session.run(normal(5, 48))
        builds, weights = session._core.engine.runtime.programs.builds, session.weights()
        session.update_weights({name: weight + 0.01 for name, weight in weights.items()})
        x = normal(9, 48)
        want, first = serve(session.export(), {"x": x})[0], result(session, x)
        with session.trace() as timeline:
            traced = result(session, x)
        assert sum(span.activity == "kernel" for span in timeline.spans) == 40
        assert session._core.engine.runtime.programs.builds == builds
        for got in first, traced, result(session, x), result(session, x[:1]):  # one row has a kernel of its own
            np.testing.assert_allclose(got, want[: len(got)], 1e-3, 1e-5)


def test_a_later_plan_with_other_kernels_is_joined_too(deep):
    with claret.Session(deep, "opencl") as session:
        for rows in 5, 1, 9:
            result(session, normal(rows, 48))
        assert [len(launch.steps) for launch in launches(session)] == [40] * 2
        assert len({launch.name for launch in launches(session)}) == 2


def test_a_small_input_that_is_read_late_leaves_the_launches_joined():
    layers = " ".join(f"t{at + 1} = MatMul(t{at}, w)" for at in range(20))
    layers += " p = Softmax(t20)"
    text = f"(float[N, 200] t0, float[200] late) => (float[N, 200] y) {{ {layers} y = Max(p, late) }}"
    proto, inputs = model(text, w=normal(200, 200) / 14), {"t0": normal(4, 200), "late": normal(200) / 100}
    with claret.Session(proto, "opencl") as session:
        np.testing.assert_allclose(result(session, inputs), serve(proto, inputs)[0], 1e-3, 1e-3)
        assert [len(launch.steps) for launch in launches(session)] == [21]


@pytest.mark.parametrize(("repeats", "programs"), [(1, 2), (2, 1)])
def test_halves_with_kernels_of_their_own_are_compiled_apart(repeats, programs):
    ops = ["Relu", "Tanh", "Sigmoid", "Abs", "Neg", "Softsign", "Elu", "Selu", "LeakyRelu", "HardSigmoid", "Softplus"]
    ops += ["Erf", "Sin", "Cos", "HardSwish", "Mish"]
    layers = " ".join(f"m{at} = MatMul(t{at}, w) t{at + 1} = {op}(m{at})" for at, op in enumerate(ops * repeats))
    proto = model(
        f"(float[N, 200] t0) => (float[N, 200] t{len(ops) * repeats}) {{ {layers} }}", 18, w=normal(200, 200) / 14
    )
    with claret.Session(proto, "opencl") as session:
        np.testing.assert_allclose(result(session, x := normal(4, 200)), serve(proto, {"t0": x})[0], 1e-3, 1e-4)
        assert len({launch.name for launch in launches(session)}) == programs
        assert sum(len(launch.steps) for launch in launches(session)) >= len(ops) * repeats


def test_sessions_that_compete_for_the_cores_stay_right(deep):
    def results(seed):
        with claret.Session(deep, "opencl") as session:
            return [result(session, normal(90, 48, seed=seed)) for _ in range(30)]

    with ThreadPoolExecutor(4) as pool:
        for seed, found in enumerate(pool.map(results, range(4))):
            want = result(claret.Session(deep, "cpu"), normal(90, 48, seed=seed))
            np.testing.assert_allclose(found[0], want, 1e-3, 1e-6)
            assert all(np.array_equal(found[0], other) for other in found)


def test_joined_steps_have_the_bits_of_single_launches_and_commit_nothing_after_an_error(deep, monkeypatch):
    def trained():
        with claret.TrainSession(deep, claret.losses.CrossEntropy(), claret.optim.SGD(0.1), device="opencl") as session:
            for step in range(3):
                session.step(normal(7, 48, seed=step), np.arange(7))
            with pytest.raises(claret.ClaretError, match="finite"):
                session.step(normal(7, 48) * np.nan, np.arange(7))
            return session.weights(), launches(session)

    weights, joined = trained()
    monkeypatch.setenv("CLARET_CHAINS", "0")
    single_weights, none = trained()
    assert max(len(launch.steps) for launch in joined) > persistent._FEWEST_LAUNCHES
    assert not none
    assert_weights_equal(weights, single_weights)
