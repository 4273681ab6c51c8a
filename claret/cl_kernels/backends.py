"""The back ends by name, and the choice of one for a device."""

import os
from collections.abc import Callable

from claret.cl_kernels.backend import Backend, Tile
from claret.cl_kernels.cpu.backend import CpuBackend
from claret.cl_kernels.gpu.backend import GpuBackend
from claret.cl_kernels.target import Target

BACKENDS: dict[str, type[Backend]] = {backend.name: backend for backend in (CpuBackend, GpuBackend)}


def create(target: Target, name: str | None, tuned: Callable[[str], Tile | None]) -> Backend:
    """Without a name, the device's type decides."""
    kind = BACKENDS[name] if name else CpuBackend if target.type == "cpu" else GpuBackend
    return kind(target, tuned, os.environ.get(f"CLARET_{kind.name.upper()}_BUILD_OPTIONS", ""))
