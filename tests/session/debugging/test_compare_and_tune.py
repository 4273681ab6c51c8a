import pytest

import claret
from claret.cl_kernels.codegen import builder, source
from claret.runtime.execution.self_tests import backend_for
from claret.runtime.opencl import devices, tuning
from claret.session.debugging import tuning as tuner
from tests.support.models import mlp, model, normal

X = normal(3, 4, 6, 5)


def network():
    text = """(float[N, 4, 6, 5] x) => (float[N, 4] y) {
        scaled = Mul(x, gain)
        filtered = Conv<group = 4>(scaled, taps)
        bent = Tanh(filtered)
        y = ReduceMean<axes = [2, 3], keepdims = 0>(bent)
    }"""
    return model(text, gain=(4, 1, 1), taps=(4, 1, 3, 3))


@pytest.fixture
def sabotage(monkeypatch):
    def change(path, right, wrong):
        read = source.read
        assert right in read(path)
        monkeypatch.setattr(source, "read", lambda name: read(name).replace(right, wrong if name == path else right))
        monkeypatch.setattr(builder, "_instance", builder._instance.__wrapped__)

    return change


def test_a_sound_device_agrees_on_outputs_and_gradients():
    report = claret.compare(network(), X)
    assert report.first_failure is None
    assert {item.stage for item in report.differences} == {"output", "gradient", "fused output", "fused gradient"}


def test_a_broken_kernel_is_named_and_a_pin_gets_round_it(sabotage):
    sabotage("common/window.cl", "nx < TURNS(X)", "nx < TURNS(X) - 1")
    failures = [item for item in claret.compare(network(), X).differences if item.failed]
    assert [(item.node, item.stage) for item in failures] == [("filtered", "output")]
    assert claret.compare(network(), X, gradients=False, pin={"Conv": "cpu"}).first_failure is None


def test_a_broken_gradient_kernel_is_named(sabotage):
    sabotage("common/depthwise_weights.cl", "+= gradient *", "-= gradient *")
    first = claret.compare(network(), X).first_failure
    assert (first.node, first.stage, first.tensor) == ("filtered", "gradient", "taps")


def test_a_tile_that_wins_only_once_is_not_kept(monkeypatch, tmp_path):
    time, seen = tuner._Workload.time, set()
    monkeypatch.setattr(tuning.cache, "folder", lambda: tmp_path)

    def lucky_at_first(self, tuned):
        found = time(self, tuned)
        seconds = {key: 0.5 if tuned(key) and (key, tuned(key)) not in seen else 1 for key in found}
        seen.update((key, tuned(key)) for key in found)
        return {key: tuner._Timing(seconds[key], x.kernels) for key, x in found.items()}

    monkeypatch.setattr(tuner._Workload, "time", lucky_at_first)
    assert [item.tile for item in claret.tune(mlp(), normal(9, 5), kernels="cpu", repeats=1).shapes] == [None, None]


def test_tuned_tiles_are_checked_stored_and_used(monkeypatch, tmp_path, sabotage):
    time = tuner._Workload.time
    monkeypatch.setattr(tuning.cache, "folder", lambda: tmp_path)
    sabotage("cpu/gemm.cl", "sum += factor * line", "sum += factor * line * (TILE_VECTORS == 3 ? 2 : 1)")
    # Which tile wins must not hang on the clock: here the more vectors, the faster.
    monkeypatch.setattr(
        tuner._Workload,
        "time",
        lambda self, tuned: {
            key: tuner._Timing(1 / (tuned(key) or (0, 1))[1], x.kernels) for key, x in time(self, tuned).items()
        },
    )
    report = claret.tune(mlp(), normal(9, 5), kernels="cpu", repeats=1)
    assert [tile[1] for tile in report.rejected] == [3]
    assert [item.tile[1] in (2, 4) for item in report.shapes] == [True, True]
    backend = backend_for(devices.choose("opencl"), "cpu")
    assert [backend.tuned(item.shape) for item in report.shapes] == [item.tile for item in report.shapes]
