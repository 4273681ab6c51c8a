"""What drivers do not survive by themselves. Each case has a process of its own."""

import io
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import onnx
import pytest

import claret
from claret.runtime.execution.self_tests import backend_for
from claret.runtime.opencl import cache, compiler, devices, probe
from claret.runtime.opencl.devices import handle_of
from claret.runtime.opencl.helpers import MOST_HELPERS, helpers_for
from claret.runtime.opencl.programs import ProgramCache
from tests.support.models import mlp
from tests.support.processes import ROOT, python

RUN = """
import claret, numpy as np
from tests.support.models import mlp, normal, serve
session, x = claret.Session(mlp(), "opencl"), normal(3, 5)
np.testing.assert_allclose(session.run(x)["y"], serve(mlp(), {"x": x})[0], atol=1e-5)
print(session._core.engine.runtime.programs.builds)
"""


def builds(**environment):
    result = python("-c", RUN, cwd=ROOT, **{name: str(value) for name, value in environment.items()})
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def test_a_second_process_compiles_nothing_and_a_damaged_cache_is_rebuilt(tmp_path):
    caches = {"CLARET_CACHE_DIR": tmp_path, "POCL_CACHE_DIR": tmp_path / "pocl"}
    assert (builds(**caches), builds(**caches)) == (1, 0)
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert builds(**caches) == 1


def test_a_full_cache_drops_the_programs_that_were_used_longest_ago(tmp_path, monkeypatch):
    def compiles(*numbers):
        programs = ProgramCache(devices.choose("opencl"))
        for number in numbers:
            programs.standalone(f"__kernel void set(__global int *x) {{ *x = {number}; }}")
        return programs.builds

    def size():
        return sum(max(path.stat().st_size, 4096) for path in (tmp_path / "programs").glob("*/*"))

    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    cache.write("tuning/device/tiles", b"{}")
    assert compiles(1, 2) == 2
    monkeypatch.setattr(claret.limits, "max_cache_bytes", size() * 5 // 4)
    assert compiles(1, 3) == 1
    assert size() <= claret.limits.max_cache_bytes
    assert (compiles(1, 3), compiles(2), cache.read("tuning/device/tiles")) == (0, 1, b"{}")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_sees_a_compile_go_on(is_terminal, tmp_path, monkeypatch):
    device, stream = devices.choose("opencl"), io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(compiler, "_TICK_SECONDS", 0.001)
    ProgramCache(device).standalone("__kernel void set(__global int *x) { *x = 3; }")
    shown = stream.getvalue()
    assert ("compiling kernels" in shown, shown.rstrip("\b").endswith("  ")) == (is_terminal, is_terminal)
    assert 2 * shown.count("\b") == len(shown)


def test_no_cache_need_be_writable(tmp_path):
    (blocked := tmp_path / "file").touch()
    assert builds(HOME=blocked, XDG_CACHE_HOME=blocked, CLARET_CACHE_DIR=blocked, POCL_CACHE_DIR=blocked) == 1


def test_a_driver_that_fails_its_self_test_is_reported_with_the_cure(monkeypatch, tmp_path):
    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    crash = [
        sys.executable,
        "-c",
        "import os, sys; print('unknown target CPU', file=sys.stderr, flush=True); os.abort()",
    ]
    monkeypatch.setattr(probe.driver, "start_helper", lambda *_, **streams: subprocess.Popen(crash, **streams))
    device = claret.devices()[0]
    assert (
        "claret driver install"
        in probe.self_test_result(handle_of(device), device.identity, devices.run_self_test, 0).problem
    )


def test_a_driver_that_hangs_in_its_self_test_is_given_up(monkeypatch, tmp_path):
    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probe, "_TIMEOUT", 0.1)
    hang = [sys.executable, "-c", "import time; time.sleep(600)"]
    monkeypatch.setattr(probe.driver, "start_helper", lambda *_, **streams: subprocess.Popen(hang, **streams))
    device = claret.devices()[0]
    assert (
        "did not run a small kernel within 0.1"
        in probe.self_test_result(handle_of(device), device.identity, devices.run_self_test, 0).problem
    )


def test_the_helpers_of_the_self_test_go_on_to_compile(monkeypatch, tmp_path):
    def start_and_count(*arguments, **streams):
        started.append(start(*arguments, **streams))
        return started[-1]

    device, started, start = devices.choose("opencl"), [], probe.driver.start_helper
    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probe.driver, "start_helper", start_and_count)
    assert (
        probe.self_test_result(handle_of(device), device.identity, devices.run_self_test, device.index)
        == device._self_test
    )
    (programs := ProgramCache(device)).standalone("__kernel void set(__global int *x) { *x = 2; }")
    assert (programs.builds, len(started)) == (1, MOST_HELPERS)


ENDS_DURING_A_JOB = """
import atexit, threading, time
atexit.register(lambda: print(pool.run(time.sleep, [[0]])))  # as a compile does that has waited for its turn
from claret.runtime.opencl import helpers
pool, send, sent = helpers.Helpers(), helpers._Helper.send, threading.Event()
helpers._Helper.send = lambda helper, *job: (send(helper, *job), print(helper._process.pid), sent.set())
helpers.in_background(lambda: pool.run(time.sleep, [[20]]))
sent.wait()
"""


def test_no_helper_outlives_a_process_that_ends_during_a_job():
    result = python("-c", ENDS_DURING_A_JOB, cwd=ROOT)
    pid, *later = result.stdout.split()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), signal.SIGTERM)
    assert (later, result.stderr) == (["None"], "")


def test_a_kernel_that_is_compiling_in_the_background_is_not_compiled_again(monkeypatch, tmp_path):
    device, compiled, in_helpers = devices.choose("opencl"), [], compiler._in_helpers
    backend, programs = backend_for(device, None), ProgramCache(device)
    monkeypatch.setenv("CLARET_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_in_helpers", lambda *given: compiled.append(given) or in_helpers(*given))
    launch = SimpleNamespace(source="__kernel void set(__global int *x) { *x = 3; }", standalone=False)
    programs.start_build(backend, [launch])  # for a plan that is never used
    programs.build(backend, [launch])
    assert programs.kernel(programs.key(backend, launch), "set")
    assert len(compiled) == 1


def test_the_self_test_holds_its_context_to_the_end(monkeypatch):
    import pyopencl as cl

    class Context(cl.Context):
        def __del__(self):
            events.append("released")

    events, copy = [], cl.enqueue_copy
    monkeypatch.setattr(cl, "Context", Context)
    monkeypatch.setattr(cl, "enqueue_copy", lambda *arguments: (events.append("read"), copy(*arguments)))
    assert probe.run_kernel(handle_of(devices.choose("opencl")), probe._KERNEL) in (b"8", b"16")
    assert events == ["read", "released"]


@pytest.mark.parametrize("with_helpers", [True, False])
def test_a_driver_that_logs_its_successes_causes_no_warning(monkeypatch, recwarn, with_helpers):
    import pyopencl as cl

    def build_and_log(program, *arguments):
        logs.append(cl.compiler_output("Device build done"))
        return build(program, *arguments)

    logs, build, programs = [], cl.Program.build, ProgramCache(devices.choose("opencl"))
    monkeypatch.setattr(cl.Program, "build", build_and_log)
    if not with_helpers:
        helpers_for(devices.choose("opencl").identity).dismiss()
        monkeypatch.setattr(probe.driver, "start_helper", lambda *_, **streams: None)
    programs.standalone(f"__kernel void set(__global int *x) {{ *x = {with_helpers:d}; }}")
    assert (len(logs), len(recwarn)) == (1, 0)


def test_use_after_fork_is_an_error(tmp_path):
    # Without the tests' helpers, which import onnxruntime: that hangs at the exit of a forked child.
    script = """
import claret, os, sys
session, x = claret.Session("model.onnx", "opencl"), [[1, 2, 3, 4, 5]]
session.run(x)
if not (child := os.fork()):
    for use in lambda: session.run(x), session.weights, lambda: claret.Session("model.onnx"), claret.OpenCLRuntime:
        try:
            use()
        except claret.DeviceError as error:
            print("spawn" in str(error))
    session.close()
    claret.Session("model.onnx", "cpu").run(x)
    sys.exit()
print(os.waitpid(child, 0)[1], len(session.run(x)))
"""
    onnx.save(mlp(), tmp_path / "model.onnx")
    result = python("-u", "-W", "ignore", "-c", script, cwd=tmp_path)
    assert result.stdout.split() == ["True"] * 4 + ["0", "1"], result.stderr


LONG_RUN = """
import claret, numpy as np
from tests.support.models import model
chain = " ".join(f"t{at + 1} = MatMul(t{at}, t{at})" for at in range(300))
with claret.Session(model(f"(float[N, N] t0) => (float[N, N] t300) {{ {chain} }}"), "opencl") as session:
    session.run(np.eye(40))
    print("ready", flush=True)
    session.run(np.eye(3000))
"""


def test_ctrl_c_does_not_wait_for_the_device():
    if claret.Session(mlp()).device.type != "cpu":
        pytest.skip("the run would end by itself")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LONG_RUN], cwd=ROOT, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            time.sleep(1.5)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=20)[1]  # the run needs minutes
        finally:
            process.kill()
