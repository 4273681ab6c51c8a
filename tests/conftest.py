import numpy as np
import pytest

import claret
from claret.runtime.opencl import devices
from claret.runtime.opencl.allocator import Allocator


def pytest_sessionstart(session):
    if not any(not device.problem for device in claret.devices()):
        raise pytest.UsageError(f"the tests need an OpenCL device: {devices.why_no_device()}")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    monkeypatch.delenv("CLARET_DEVICE", raising=False)
    monkeypatch.delenv("CLARET_KERNELS", raising=False)


@pytest.fixture(autouse=True)
def _poisoned_buffers(monkeypatch):
    """Every fresh buffer reads as NaN, so that a kernel cannot get away with reading what nobody wrote."""
    allocate = Allocator.allocate

    def poisoned(self, nbytes):
        buffer = allocate(self, nbytes)
        with self.mapped(buffer, np.dtype(np.uint8), buffer.nbytes, write=True) as mapping:
            mapping.fill(0xFF)
        return buffer

    monkeypatch.setattr(Allocator, "allocate", poisoned)
