import dataclasses
import os
import signal

import platformdirs
import pytest

import claret
from claret.cl_kernels.cpu.backend import CpuBackend
from claret.runtime.lowering.registry import CUSTOM_OPS, LOWERINGS
from claret.runtime.opencl import devices
from claret.runtime.opencl.allocator import Allocator
from tests.support.graphs import poisoned_allocate

pytest_plugins = ["tests.support.commands"]


def pytest_sessionstart(session):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore Ctrl-C
    # Tests patch the compiler and count its work, so only those of saved plans turn them on.
    os.environ["CLARET_MAX_PLAN_BYTES"] = "0"
    claret.limits.max_plan_bytes = 0
    # Tests that change HOME must still find a driver from `claret driver install`.
    os.environ.setdefault("XDG_DATA_HOME", platformdirs.user_data_dir())
    try:
        device = devices.choose("opencl")
    except claret.DeviceError as error:
        raise pytest.UsageError(f"the tests need an OpenCL device: {error}") from error
    if device.type == "cpu":  # PoCL takes ten times as long to optimize kernels with barriers as to compile them
        os.environ.setdefault("CLARET_GPU_BUILD_OPTIONS", "-cl-opt-disable")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    monkeypatch.delenv("CLARET_DEVICE", raising=False)
    monkeypatch.delenv("CLARET_KERNELS", raising=False)
    monkeypatch.delenv("CLARET_SIMULATE", raising=False)


@pytest.fixture(autouse=True)
def _no_leftover_custom_ops():
    yield
    for name in CUSTOM_OPS:
        del LOWERINGS[name]
    CUSTOM_OPS.clear()


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """Every fresh buffer reads as NaN, so that a kernel cannot get away with reading what nobody wrote."""
    monkeypatch.setattr(Allocator, "allocate", poisoned_allocate)


@pytest.fixture
def simulate(monkeypatch):
    """Makes sessions see the OpenCL device with other limits."""

    def change(**limits):
        device, choose = dataclasses.replace(devices.choose("opencl"), **limits), devices.choose
        monkeypatch.setattr(devices, "choose", lambda request: choose(request) and device)

    return change


@pytest.fixture
def vector_width(monkeypatch):
    """Gives the CPU back end vectors of another width, without the hint that needs a register to hold one."""

    def change(width):
        preamble = CpuBackend.preamble.fget
        hint = '__asm__ volatile("" : "+v"(vector))'
        monkeypatch.setattr(CpuBackend, "preamble", property(lambda backend: preamble(backend).replace(hint, "")))
        monkeypatch.setattr(CpuBackend, "vector_width", width)

    return change
