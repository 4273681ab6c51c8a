"""A launch or a transfer that fails is an error, and changes nothing."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import claret
from claret.runtime.execution import replay
from claret.runtime.opencl import devices
from claret.runtime.opencl.runtime import Runtime
from tests.support.models import assert_weights_equal, cnn, mlp, model, normal, serve
from tests.support.processes import ROOT, python

X, LABELS = normal(4, 2, 6, 5), [0, 1, 2, 0]
FAILED = SimpleNamespace(command_execution_status=-4, wait=lambda: None)


class Faults:
    """Drops the driver's commands for which `fails(number)` holds. Their events, or the calls themselves, say so."""

    def __init__(self, monkeypatch, name, at_once=False):
        devices.choose("opencl")  # which imports pyopencl with claret's settings
        import pyopencl as cl

        def enqueue(*arguments, **options):
            self.arguments = arguments
            if not self.fails(next(self.numbers)):
                return real(*arguments, **options)
            if at_once:
                raise cl.MemoryError("MEM_OBJECT_ALLOCATION_FAILURE")
            if name == "enqueue_map_buffer":
                return real(*arguments, **options)[0], FAILED
            return FAILED

        if name == "enqueue_copy":  # or the host would copy by itself
            monkeypatch.setattr(devices.Device, "is_coherent", False)
        real = getattr(cl, name)
        self.arm(lambda _: False)
        monkeypatch.setattr(cl, name, enqueue)

    def arm(self, fails):
        self.numbers, self.fails = itertools.count(), fails

    def count(self, work):
        self.arm(lambda _: False)
        work()
        return next(self.numbers)


@pytest.mark.parametrize("at_once", [False, True], ids=["later", "at-once"])
@pytest.mark.parametrize("command", ["enqueue_nd_range_kernel", "enqueue_copy"])
def test_whichever_command_of_a_step_fails_the_run_goes_on_to_the_same_bits(monkeypatch, command, at_once):
    faults = Faults(monkeypatch, command, at_once)
    trainer, twin = (claret.TrainSession(cnn(), device="opencl") for _ in range(2))
    trainer.step(X, LABELS), twin.step(X, LABELS)
    commands, refused = faults.count(lambda: trainer.step(X, LABELS)), 0
    twin.step(X, LABELS)
    for failing in range(commands):
        faults.arm(failing.__eq__)
        try:
            loss = trainer.step(X, LABELS)
        except claret.DeviceError:
            refused += 1
            assert_weights_equal(trainer.weights(), twin.weights())
            loss = trainer.step(X, LABELS)
        faults.arm(lambda _: False)
        assert loss == twin.step(X, LABELS)
        assert_weights_equal(trainer.weights(), twin.weights())
    assert refused > commands / 2


def on_a_gpu(simulate, monkeypatch):
    simulate(type="gpu")
    monkeypatch.setattr(replay, "_SLOW_SECONDS", float("inf"))
    trainer = claret.TrainSession(cnn(), device="opencl")
    trainer.step(X, LABELS)
    return trainer


def test_a_gpu_waits_once_in_a_step_and_a_failed_check_changes_nothing(simulate, monkeypatch):
    trainer, twin = on_a_gpu(simulate, monkeypatch), claret.TrainSession(cnn(), device="cpu")
    waits, finish = [], Runtime.finish
    monkeypatch.setattr(Runtime, "finish", lambda runtime: waits.append(finish(runtime)))
    twin.step(X, LABELS)
    assert trainer.step(X, LABELS) == pytest.approx(twin.step(X, LABELS), rel=1e-4)
    assert len(waits) == 1
    before = trainer.weights()
    with pytest.raises(claret.NonFiniteError):
        trainer.step(X * np.nan, LABELS)
    assert_weights_equal(trainer.weights(), before)
    assert trainer.step(X, LABELS) == pytest.approx(twin.step(X, LABELS), rel=1e-4)


@pytest.mark.parametrize("at_once", [False, True], ids=["later", "at-once"])
def test_a_gpu_never_goes_on_from_an_update_that_followed_a_failure(simulate, monkeypatch, at_once):
    faults = Faults(monkeypatch, "enqueue_nd_range_kernel", at_once)
    trainer = on_a_gpu(simulate, monkeypatch)
    before = trainer.weights()
    faults.arm((3).__eq__)
    with pytest.raises(claret.DeviceError):
        trainer.step(X, LABELS)
    if at_once:
        assert_weights_equal(trainer.weights(), before)
    else:
        with pytest.raises(claret.DeviceError, match="load a checkpoint"):
            trainer.weights()


def test_a_kernel_that_can_never_run_is_found_before_the_first_update(monkeypatch):
    faults = Faults(monkeypatch, "enqueue_nd_range_kernel")
    trainer, other = (claret.TrainSession(cnn(), device="opencl") for _ in range(2))
    other.step(X, LABELS)
    before, last = trainer.weights(), faults.arguments[1].function_name
    faults.arm(lambda _: faults.arguments[1].function_name == last)
    with pytest.raises(claret.DeviceError, match="out of memory"):
        trainer.step(X, LABELS)
    assert_weights_equal(trainer.weights(), before)


def test_a_device_that_dies_inside_an_update_gives_no_half_updated_weights(monkeypatch):
    faults = Faults(monkeypatch, "enqueue_nd_range_kernel")
    with claret.TrainSession(cnn(), device="opencl") as trainer:
        trainer.step(X, LABELS)
        launches = faults.count(lambda: trainer.step(X, LABELS))
        faults.arm(lambda number: number >= launches - 1)
        for use in lambda: trainer.step(X, LABELS), trainer.weights, trainer.save, lambda: trainer.run(X):
            with pytest.raises(claret.DeviceError, match=r"middle of an update.*load a checkpoint"):
                use()


@pytest.mark.parametrize("command", ["enqueue_nd_range_kernel", "enqueue_copy", "enqueue_map_buffer"])
def test_a_first_run_that_fails_leaves_no_bad_packed_weight_behind(monkeypatch, command):
    faults, want = Faults(monkeypatch, command), serve(cnn(), {"x": X})[0]
    with claret.Session(cnn(), "opencl") as session:
        commands = faults.count(lambda: session.run(X))
    for failing in range(commands):
        with claret.Session(cnn(), "opencl") as session:
            faults.arm(failing.__eq__)
            with pytest.raises(claret.DeviceError):
                session.run(X)
            np.testing.assert_allclose(session.run(X)["y"], want, atol=1e-5)


def test_a_failed_run_keeps_the_recurrent_state(monkeypatch):
    faults = Faults(monkeypatch, "enqueue_nd_range_kernel")
    adder = model("(float[3] x, float[3] s) => (float[3] y, float[3] t) { t = Add(x, s)  y = Neg(t) }")
    session = claret.Session(adder, "opencl", state={"s": "t"})
    session.run([1, 2, 3])
    faults.arm(lambda _: True)
    with pytest.raises(claret.DeviceError, match="Add node"):
        session.run([10, 10, 10])
    faults.arm(lambda _: False)
    assert session.run([1, 1, 1])["y"].tolist() == [-2, -3, -4]


def test_new_weights_whose_upload_fails_arrive_with_the_next_run(monkeypatch):
    faults, x = Faults(monkeypatch, "enqueue_map_buffer"), normal(3, 5)
    trainer = claret.TrainSession(mlp(), device="opencl")
    original = trainer.weights()
    trainer.step(x, [0, 1, 2])
    faults.arm(lambda number: number == 1)
    trainer.update_weights(original)
    np.testing.assert_allclose(trainer.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)


def test_failures_outside_a_run_are_reported_too(monkeypatch):
    launches, copies = Faults(monkeypatch, "enqueue_nd_range_kernel"), Faults(monkeypatch, "enqueue_copy")
    kept = claret.Session(mlp(), "opencl").run(normal(3, 5), on_device=True)["y"]
    launches.arm(lambda _: True), copies.arm(lambda _: True)
    with pytest.raises(claret.DeviceError, match="download"):
        kept.numpy()
    with claret.OpenCLRuntime() as runtime:
        runtime.load_source("example", "__kernel void set(__global int *x) { *x = 2; }")
        kernel, buffer = runtime.build_kernel("example", "set"), runtime.malloc(4)
        runtime.set_kernel_arg(kernel, 0, buffer)
        runtime.run_kernel(kernel, [1])
        with pytest.raises(claret.DeviceError, match="the kernel set failed"):
            runtime.map_buffer(buffer)


FULL_DISK = """
import resource, claret, numpy as np
from tests.support.models import mlp, normal, serve
x, unlimited = normal(3, 5), resource.getrlimit(resource.RLIMIT_FSIZE)
session = claret.Session(mlp(), "opencl")
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, unlimited[1]))
try:
    np.testing.assert_allclose(session.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)
    assert not session.device.pocl_version
except claret.DeviceError as error:
    assert "Free some space" in str(error), error
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
np.testing.assert_allclose(session.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)
"""


def test_a_full_disk_is_an_error_until_there_is_room_again():
    claret.Session(mlp(), "opencl").run(normal(3, 5))  # so that the other process need not compile
    result = python("-c", FULL_DISK, cwd=ROOT)
    assert result.returncode == 0, result.stderr
