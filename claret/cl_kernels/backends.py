"""The back ends by name, and the choice of one for a device."""

import os
from collections.abc import Callable

from claret.cl_kernels.backend import Backend, Intrinsic, Tile
from claret.cl_kernels.cpu.backend import CpuBackend
from claret.cl_kernels.gpu import known_devices
from claret.cl_kernels.gpu.backend import GpuBackend
from claret.cl_kernels.target import Target

BACKENDS: dict[str, type[Backend]] = {backend.name: backend for backend in (CpuBackend, GpuBackend)}
SIMULATED_DEVICES = tuple(known_devices.GPUS)


def create(
    target: Target,
    name: str | None,
    tuned: Callable[[str], Tile | None] = Backend.tuned,
    self_test_failure: Callable[[Intrinsic], str] = Backend.self_test_failure,
    simulate: str | None = None,
) -> Backend:
    """The named back end, or the one for the device's type. The GPU back end can `simulate` another device."""
    kind = BACKENDS[name] if name else CpuBackend if target.type == "cpu" and not simulate else GpuBackend
    options = ""
    if simulate and issubclass(kind, GpuBackend):
        options = "-cl-opt-disable" if target.type == "cpu" else ""  # PoCL can take minutes to optimize such a kernel
        target = known_devices.simulate(target, simulate)
    return kind(
        target,
        tuned,
        os.environ.get(f"CLARET_{kind.name.upper()}_BUILD_OPTIONS", options),
        self_test_failure=self_test_failure,
    )
