"""A new driver's self-test. It runs in a process of its own, since a broken one aborts rather than fails."""

import contextlib
import shutil
from dataclasses import dataclass
from typing import Any

from claret.runtime.opencl import cache, driver
from claret.runtime.opencl.helpers import Job, JobError, helpers_for

INSTALL = "install your GPU's OpenCL driver, or run `claret driver install` for one for the CPU"
BUSY = "another process may be using it in exclusive mode, or its memory may be full"
_TIMEOUT = 120  # seconds

# A driver may report 16 lanes for a CPU that its compiler takes for an older one, as PoCL 3.0 does for a Zen 4.
# The functions are those that a driver takes from a library of its own, which it may be unable to link.
_KERNEL = """
__kernel void self_test(__global int *lanes) {
#if defined(__x86_64__) && !defined(__AVX512F__)
    *lanes = 8;
#else
    *lanes = 16;
#endif
    const float one = get_global_size(0);
    const float sum = fma(sin(one), cos(one), exp(one)) + log(one + 1) + sqrt(one + 1) + pow(one + 1, one + 2);
    if (!(fabs(sum - 13.28029f) < 0.01f)) *lanes = 0;
}
"""
_ASKING_FOR_AVX512 = """
static __attribute__((noinline, target("arch=skylake-avx512"), min_vector_width(512))) int count(int one) {
    int16 ones = one;
    __asm__("vpslld $4,%0,%0" : "+v"(ones));
    return ones.sf;
}
__kernel void self_test(__global int *lanes) { *lanes = count(get_global_size(0)); }
"""
_SMALLEST = "__kernel void self_test(__global int *result) { *result = 1; }", "-D_OPENCL_H_"  # it needs no header


@dataclass(frozen=True)
class SelfTestResult:
    problem: str = ""  # why the device cannot run kernels, with the cure
    widest_vector: int = 8  # floats, as far as the compiler is concerned
    is_busy: bool = False  # whether the problem is that it could not be opened, which may pass


def self_test_result(handle: Any, identity: str, job: Job, index: int, is_waited_for: bool = True) -> SelfTestResult:
    """Test a driver by `job`, which calls `run_kernel` there. Only success is cached, so a cure works at once.

    The other helpers start as soon as a core is free, which is now if the caller waits.
    """
    lanes = handle.native_vector_width_float
    if (answer := cache.read(entry := _entry(handle, identity))) is None:
        (helpers := helpers_for(identity)).dismiss()  # they have the environment of an earlier time
        if is_waited_for:
            warm_up(identity, job, index)
        try:
            answers = helpers.run(job, [(index, _KERNEL)], _TIMEOUT)
        except driver.BusyError:
            return _self_test_here(handle, entry)
        except TimeoutError:
            return SelfTestResult(f"its driver did not run a small kernel within {_TIMEOUT} seconds; {INSTALL}")
        except JobError as error:
            return SelfTestResult(_diagnosis(handle, str(error)))
        if not answers:
            return SelfTestResult()
        warm_up(identity, job, index)
        answer = answers[0]
        if lanes > int(answer):
            with contextlib.suppress(TimeoutError, JobError, driver.BusyError):
                answer = (helpers.run(job, [(index, _ASKING_FOR_AVX512)], _TIMEOUT) or answers)[0]
        cache.write(entry, answer)
    return SelfTestResult(widest_vector=int(answer))


def warm_up(identity: str, job: Job, index: int) -> None:
    """Get the other helpers' slow first compile out of the way."""
    helpers_for(identity).warm_up(job, (index, *_SMALLEST), spare=1)


def has_passed(handle: Any, identity: str) -> bool:
    return cache.read(_entry(handle, identity)) is not None


def _entry(handle: Any, identity: str) -> str:
    settings = handle.native_vector_width_float, shutil.which("ld"), driver.build_options(handle)
    return f"drivers/{cache.key_of(identity, *settings, _KERNEL, _ASKING_FOR_AVX512)}"


def _self_test_here(handle: Any, entry: str) -> SelfTestResult:
    """For a device that takes one process at a time."""
    import pyopencl as cl

    try:
        answer = run_kernel(handle, _KERNEL)
    except driver.BusyError as error:
        return SelfTestResult(f"it could not be opened ({error}); {BUSY}", is_busy=True)
    except (cl.Error, RuntimeError) as error:
        return SelfTestResult(_diagnosis(handle, str(error)))
    cache.write(entry, answer)
    return SelfTestResult(widest_vector=int(answer))


def _diagnosis(handle: Any, log: str) -> str:
    if "PoCL" in handle.platform.version:
        if handle.name.strip().endswith("-generic") or handle.version.endswith("-generic"):
            return f"this PoCL is too old to compile for the processor; {INSTALL}"
        if not shutil.which("ld"):
            return "PoCL needs the linker `ld` on the PATH; install binutils, or run `claret driver install`"
    lines = [line.strip() for line in log.splitlines() if line.strip() and not line.startswith("(")]  # not the options
    last_words = lines[-1] if lines else "it crashed"
    if handle.platform.name.startswith("rusticl") and "PROGRAM_FAILURE" in log:
        return f"rusticl could not build a small kernel ({last_words}); install the libclc that Mesa was built for"
    return f"its driver could not run a small kernel ({last_words}); {INSTALL}"


def run_kernel(handle: Any, source: str, options: str = "") -> bytes:
    """The number that the kernel `self_test` stores: 1 for a pass, or the lanes of a vector."""
    import numpy as np
    import pyopencl as cl

    context = driver.open_context(handle)  # held here: on Intel's driver, a queue does not keep its context usable
    queue = cl.CommandQueue(context)
    result = np.zeros(1, np.int32)
    buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4)
    program = driver.build(cl.Program(context, source), f"{driver.build_options(handle)} {options}")
    launch = cl.Kernel(program, "self_test")(queue, (1,), (1,), buffer)
    cl.enqueue_copy(queue, result, buffer)
    if launch.command_execution_status < 0 or result[0] not in (1, 8, 16):
        raise RuntimeError("it was built, but did not give the right result")
    return str(result[0]).encode()
