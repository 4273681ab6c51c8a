"""Tries a new driver in a process of its own, since a broken one aborts rather than fails."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from claret.runtime.opencl import cache, driver

INSTALL = "install your GPU's OpenCL driver, or PoCL for the CPU (Debian: pocl-opencl-icd; conda-forge: pocl)"
_PATIENCE = 120  # seconds

# A driver may report 16 lanes for a CPU that its compiler takes for an older one, and then abort on wide built-ins.
_KERNEL = """
__kernel void widest_vector(__global int *lanes) {
#if defined(__x86_64__) && !defined(__AVX512F__)
    *lanes = 8;
#else
    *lanes = 16;
#endif
}
"""


@dataclass(frozen=True)
class Verdict:
    problem: str = ""  # why the device cannot run kernels, with the cure
    widest_vector: int = 8  # floats, as far as the compiler is concerned


def verdict_on(handle: Any, identity: str, index: int) -> Verdict:
    """Only success is remembered, so that a cure takes effect at once."""
    entry = f"drivers/{cache.key_of(identity, shutil.which('ld'), _KERNEL)}"
    if (answer := cache.read(entry)) is None:
        if not (helper := driver.start_helper(__name__, index, stdout=subprocess.PIPE, stderr=subprocess.PIPE)):
            return Verdict()
        with helper:
            try:
                printed, log = helper.communicate(timeout=_PATIENCE)
            except subprocess.TimeoutExpired:
                return Verdict(f"its driver did not run a small kernel within {_PATIENCE} seconds; {INSTALL}")
            finally:
                helper.kill()
        answer = printed.rpartition(b"=")[2].strip()
        if helper.returncode or not answer.isdigit():
            return Verdict(_diagnosis(handle, log.decode(errors="replace")))
        cache.write(entry, answer)
    return Verdict(widest_vector=int(answer))


def _diagnosis(handle: Any, log: str) -> str:
    if "PoCL" in handle.platform.version:
        if handle.name.strip().endswith("-generic") or handle.version.endswith("-generic"):
            return f"this PoCL is too old to compile for the processor; {INSTALL}"
        if not shutil.which("ld"):
            return "PoCL needs the linker `ld` on the PATH; install binutils"
    last_words = " ".join(log.strip().splitlines()[-1:]) or "it crashed"
    return f"its driver could not run a small kernel ({last_words}); {INSTALL}"


def _try_device(index: int) -> int:
    from claret.runtime.opencl.devices import devices

    handle = devices()[index].handle  # which imports pyopencl with the right settings
    import numpy as np
    import pyopencl as cl

    context = cl.Context([handle])  # held here: on Intel's driver, a queue does not keep its context usable
    queue, lanes, buffer = (
        cl.CommandQueue(context),
        np.zeros(1, np.int32),
        cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4),
    )
    cl.Kernel(driver.build(cl.Program(context, _KERNEL)), "widest_vector")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, lanes, buffer)
    return int(lanes[0])


if __name__ == "__main__":
    print(f"lanes={_try_device(int(sys.argv[1]))}")
