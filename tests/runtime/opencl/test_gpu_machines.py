"""What GPUs do and a CPU's driver does not: take one process only, get reset, and find memory late."""

import dataclasses
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import claret
from claret.runtime import ir
from claret.runtime.ir.attention import attention
from claret.runtime.opencl import compiler, devices, driver, probe, programs, runtime
from claret.runtime.opencl.allocator import Allocator
from claret.runtime.opencl.devices import handle_of
from tests.runtime.opencl.test_failed_commands import Faults
from tests.support import graphs
from tests.support.models import assert_weights_equal, mlp, normal, serve
from tests.support.processes import ROOT, python

X, LABELS = normal(3, 5), [0, 1, 2]

# Every Python that starts with this can open a context only if no other has had one.
ONE_PROCESS = """
import fcntl, os
from claret.runtime.opencl import driver

lock, open_context = open(os.path.join(os.path.dirname(__file__), "lock"), "a"), driver.open_context

def open_alone(handle):
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        raise driver.BusyError("clCreateContext failed: INVALID_DEVICE") from None
    return open_context(handle)

driver.open_context = open_alone
"""
RUN_ALONE = """
import claret, numpy as np
from claret.cl_kernels.gpu.intrinsics import JoinedUpdates
from claret.runtime.execution import self_test_graphs
from tests.support.models import mlp, normal, serve
self_test_graphs._GRAPHS["updates"] = self_test_graphs._GRAPHS["updates"][0], [(5,), (9,)]
session, x = claret.Session(mlp(), "opencl", kernels="gpu"), normal(3, 5)
np.testing.assert_allclose(session.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)
runtime = session._core.engine.runtime
print(bool(runtime.backend.usable_intrinsic(JoinedUpdates)), bool(runtime.programs.builds))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no flock")
def test_a_device_that_takes_one_process_proves_its_intrinsics_and_caches_its_kernels(tmp_path):
    import fcntl

    (tmp_path / "sitecustomize.py").write_text(ONE_PROCESS)
    environment = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "CLARET_CACHE_DIR": str(tmp_path / "cache")}
    for printed in "True True", "True False":
        result = python("-c", RUN_ALONE, cwd=ROOT, **environment)
        assert result.stdout.strip() == printed, result.stderr
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another process may be using it" in python("-c", RUN_ALONE, cwd=ROOT, **environment).stderr


def like_gpus(monkeypatch, count):
    real = devices.choose("opencl")
    found = [dataclasses.replace(real, index=at, type="gpu", name="A100", discrete=True) for at in range(count)]
    for device in found:
        device.__dict__["_self_test"] = probe.SelfTestResult()
    monkeypatch.setattr(devices, "devices", lambda: found)
    monkeypatch.setattr(compiler, "devices", lambda: found)
    return found


def test_the_default_is_a_gpu_that_no_other_process_holds_but_ranks_keep_theirs(monkeypatch):
    def context_of(device):
        opened.append(device.index)
        if device.index < 2:
            raise driver.BusyError("it is taken")
        return "a context"

    opened = []
    like_gpus(monkeypatch, 4)
    monkeypatch.setattr(devices, "context_of", context_of)
    assert [devices.for_local_rank("auto", rank) for rank in (1, 3)] == ["opencl:1", "opencl:3"]
    assert (devices.choose("auto").index, opened) == (2, [0, 1, 2])


def test_a_helper_compiles_on_the_chosen_one_of_like_devices(monkeypatch):
    chosen = like_gpus(monkeypatch, 3)[2]
    in_this_process = SimpleNamespace(run=lambda job, calls: [job(*call) for call in calls])
    monkeypatch.setattr(compiler, "helpers_for", lambda _: in_this_process)
    monkeypatch.setattr(compiler, "_binary", lambda device, *_: device.id.encode())
    assert compiler.compile_binaries(chosen, ["a program"], "") == [b"opencl:2"]


@pytest.mark.parametrize("function", ["fma", "sin", "cos"])
def test_a_driver_that_cannot_link_its_library_fails_the_self_test(monkeypatch, tmp_path, function):
    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    missing = f"#undef {function}\nfloat missing(float x);\n#define {function}(...) missing(one)\n"
    monkeypatch.setattr(probe, "_KERNEL", missing + probe._KERNEL)
    device = devices.choose("opencl")
    result = probe.self_test_result(handle_of(device), device.identity, devices.run_self_test, device.index)
    assert "a small kernel" in result.problem


def causal_attention(query, key, value):
    return attention(query, key, value, 0.25, end=ir.positions(query.shape[2], 2, 4) + 1).values


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    ("build", "shapes"), [(ir.matmul, [(300, 40), (40, 200)]), (causal_attention, [(2, 3, 70, 16)] * 3)]
)
def test_a_long_launch_comes_in_parts_that_give_the_same_bits(simulate, monkeypatch, build, shapes, is_traced):
    def run():
        engine = graphs.open_engine("gpu", compute_units=1, subgroup_size=0)  # PoCL 7 links no unoptimized shuffle
        engine.timeline = runtime.Timeline() if is_traced else None
        launches = faults.count(lambda: results.append(graphs.run(engine, build, arrays, backward=True)))
        return launches, sum(span.flops for span in engine.timeline.spans) if is_traced else 0

    simulate(type="gpu", compute_units=1)
    faults, arrays, results = Faults(monkeypatch, "enqueue_nd_range_kernel"), [normal(*x) for x in shapes], []
    whole, flops = run()
    monkeypatch.setattr(runtime, "_MOST_FLOPS_FOR_A_LANE", 10**4)
    in_parts, flops_of_parts = run()
    assert in_parts >= whole + 10
    assert flops_of_parts == pytest.approx(flops, rel=1e-3)
    for got, want in zip(*results, strict=True):
        np.testing.assert_array_equal(got, want)


def test_no_gpu_kernel_finds_its_group_in_a_way_that_parts_would_break():
    kernels = Path(claret.__file__).parent / "cl_kernels"
    files = [*kernels.glob("gpu/**/*.cl"), *kernels.glob("common/**/*.cl")]
    users = {file.name for file in files if re.search("get_(group_id|num_groups|global_size)", file.read_text())}
    assert users <= {"joined.cl"}  # updates, which are never cut


@pytest.fixture
def gpu(simulate, monkeypatch):
    """Its contexts are the test's own, and its launches and fills can be made to fail."""
    simulate(type="gpu")
    for module, name in (driver, "_contexts"), (driver, "_lost"), (programs, "_caches"):
        monkeypatch.setattr(module, name, {})
    return lambda at_once: [Faults(monkeypatch, x, at_once) for x in ("enqueue_nd_range_kernel", "enqueue_fill_buffer")]


@pytest.mark.parametrize("at_once", [False, True], ids=["later", "at-once"])
def test_a_reset_is_named_and_ends_the_old_sessions_only(gpu, at_once):
    commands = gpu(at_once)
    trainer, bystander = claret.TrainSession(mlp(), device="opencl"), claret.Session(mlp(), "opencl")
    trainer.step(X, LABELS)
    kept = bystander.run(X, on_device=True)["y"]
    for faults in commands:
        faults.arm(lambda _: True)
    with pytest.raises(claret.DeviceError, match=r"was reset.*watchdog") as raised:
        trainer.step(X, LABELS)
    assert "smaller batch" not in str(raised.value)
    for faults in commands:
        faults.arm(lambda _: False)
    for use in trainer.weights, lambda: trainer.step(X, LABELS), lambda: bystander.run(X), kept.numpy:
        with pytest.raises(claret.DeviceError, match="was reset"):
            use()
    with claret.Session(mlp(), "opencl") as session:
        np.testing.assert_allclose(session.run(X)["y"], serve(mlp(), {"x": X})[0], atol=1e-5)
    trainer.close(), bystander.close()


def test_a_lack_of_memory_is_no_reset(gpu):
    launches, _ = gpu(False)
    trainer = claret.TrainSession(mlp(), device="opencl")
    before = trainer.weights()
    launches.arm(lambda _: True)
    with pytest.raises(claret.DeviceError, match="out of memory"):
        trainer.step(X, LABELS)
    assert_weights_equal(trainer.weights(), before)


def test_the_pool_makes_room_where_a_driver_finds_memory_at_the_first_use(monkeypatch):
    import pyopencl as cl

    device = dataclasses.replace(devices.choose("opencl"), discrete=True)
    allocator = Allocator(device, cl.CommandQueue(devices.context_of(device).handle))
    allocator.free(allocator.allocate(4096))
    Faults(monkeypatch, "enqueue_fill_buffer").arm(lambda _: allocator.use.pooled > 0)
    allocator.allocate(8192)
    assert (allocator.use.live, allocator.use.pooled) == (8192, 0)
