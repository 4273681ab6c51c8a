"""Makes a device's back end, whose intrinsics each pass a self-test before they are used, if possible in a helper."""

import contextvars
import functools
import json
import os
import threading
from collections.abc import Sequence
from dataclasses import asdict, replace

from claret.cl_kernels import backends
from claret.cl_kernels.backend import Backend, Intrinsic
from claret.cl_kernels.codegen import source
from claret.cl_kernels.target import Target
from claret.errors import InputError, suggest
from claret.runtime.execution import self_test_graphs
from claret.runtime.opencl import cache, driver, tuning
from claret.runtime.opencl.devices import Device, devices, run_self_test
from claret.runtime.opencl.helpers import CrashError, Job, JobError, helpers_for
from claret.runtime.opencl.runtime import Runtime
from claret.runtime.opencl.targets import target_of

_TIMEOUT = 120  # seconds
_LONGEST_MESSAGE = 200  # characters
_UNFINISHED = b"its self-test crashed or hung an earlier process"

_testing = threading.RLock()
_failures: dict[tuple[str, Backend, Intrinsic], str] = {}


def backend_for(device: Device, name: str | None) -> Backend:
    simulate = os.environ.get("CLARET_SIMULATE", "").lower()
    if simulate and simulate not in (known := backends.SIMULATED_DEVICES):
        raise InputError(
            f"CLARET_SIMULATE names no device that can be simulated: {simulate!r}; {suggest(simulate, known)}"
        )
    plain = backends.create(target_of(device), name, simulate=simulate)
    return replace(
        plain, tuned=tuning.stored_tiles(device).get, self_test_failure=functools.partial(_failure_of, device, plain)
    )


def _failure_of(device: Device, backend: Backend, intrinsic: Intrinsic) -> str:
    if (key := (device.identity, backend, intrinsic)) not in _failures:
        with _testing:
            if key not in _failures:
                _failures[key] = _self_test(device, backend, intrinsic)
    return _failures[key]


def _self_test(device: Device, backend: Backend, intrinsic: Intrinsic) -> str:
    key = cache.key_of(type(backend), backend.target, backend.build_options, intrinsic, source.digest())
    if (known := cache.read(entry := f"self_tests/{device.identity}/{key}")) is not None:
        return known.decode()
    failure = _attempt(device, backend, intrinsic, entry, enabled=True)
    # Where the portable kernels fail too, as on a GPU that is full just now, the intrinsic may not be to blame.
    if not failure or not _attempt(device, backend, intrinsic, entry, enabled=False):
        cache.write(entry, failure.encode())
    return failure


def _attempt(device: Device, backend: Backend, intrinsic: Intrinsic, entry: str, enabled: bool) -> str:
    job: Job = _test
    target = json.dumps(asdict(backend.target))
    call: Sequence[object] = device.index, type(backend).name, target, backend.user_options, intrinsic.name, enabled
    if enabled and (program := backend.self_test_program(intrinsic)):
        job, call = run_self_test, (device.index, program, backend.build_options)
    try:
        return "" if helpers_for(device.identity).run(job, [call], _TIMEOUT) else "no helper process could try it"
    except TimeoutError:
        return f"its self-test did not end within {_TIMEOUT} seconds"
    except CrashError as error:
        return f"it crashed the driver ({' '.join(str(error).splitlines()[-1:])[:_LONGEST_MESSAGE] or 'no message'})"
    except JobError as error:
        return _gist(error)
    except driver.BusyError:
        return _test_here(job, call, entry)


def _test_here(job: Job, call: Sequence[object], entry: str) -> str:
    """For a device that takes one process at a time. If the test ends this one, the next finds the mark."""
    cache.write(entry, _UNFINISHED)
    try:
        contextvars.Context().run(job, *call)  # apart from the plan that is being made
    except Exception as error:  # as a helper reports it
        return _gist(error)
    finally:
        cache.remove(entry)
    return ""


def _gist(error: Exception) -> str:
    lines = str(error).splitlines() or ["it failed"]
    return next((line for line in lines if "error" in line), lines[0]).strip()[-_LONGEST_MESSAGE:]


def _test(index: int, kind: str, target: str, options: str, name: str, enabled: bool) -> bytes:
    fields = json.loads(target)
    device_target = Target(**fields | {"extensions": tuple(fields["extensions"])})
    backend = backends.BACKENDS[kind](device_target, user_options=options)
    intrinsic = next(intrinsic for intrinsic in backend.intrinsics() if intrinsic.name == name)
    backend = replace(
        backend, self_test_failure=lambda other: "" if enabled and other == intrinsic else "it is not under test"
    )
    self_test_graphs.run_self_test(Runtime(devices()[index], backend), intrinsic)
    return b"passed"
