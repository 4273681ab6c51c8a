"""One context and one cache of built programs for each device, shared by all sessions of the process."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.launch import Launch, Target
from claret.errors import DeviceError
from claret.runtime.opencl.devices import Device

# Arithmetic on denormals is many times slower on CPUs, and most GPUs flush them anyway.
_BUILD_OPTIONS = ["-cl-std=CL1.2", "-cl-denorms-are-zero", "-w"]


class ProgramCache:
    def __init__(self, device: Device) -> None:
        import pyopencl as cl

        self._cl, self._device = cl, device
        self.context = cl.Context([device.handle])
        self.builds = 0
        self._programs: dict[tuple[str, str], Any] = {}  # by family and kernel name
        self._lock = threading.Lock()

    def build(self, target: Target, launches: Iterable[Launch]) -> None:
        """Compile the kernels that are new, as one program."""
        with self._lock:
            new = {
                launch.name: launch.source for launch in launches if (target.family, launch.name) not in self._programs
            }
            if not new:
                return
            # Sorted, so that the driver's disk cache recognises the program in the next process.
            text = source.program(target, (new[name] for name in sorted(new)))
            try:
                program = self._cl.Program(self.context, text).build(_BUILD_OPTIONS)
            except self._cl.Error as error:
                raise DeviceError(f"{self._device} could not compile claret's kernels: {error}") from error
            self._programs.update({(target.family, name): program for name in new})
            self.builds += 1

    def kernel(self, target: Target, name: str) -> Any:
        """A new kernel object: it holds its arguments, so launches and threads cannot share one."""
        with self._lock:
            return self._cl.Kernel(self._programs[target.family, name], name)


@functools.cache
def programs_for(device: Device) -> ProgramCache:
    return ProgramCache(device)
