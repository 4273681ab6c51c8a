"""Makes a device's back end, whose special paths are each proved in a helper process before they are used."""

import functools
import json
import os
from dataclasses import asdict, replace

from claret.cl_kernels import backends
from claret.cl_kernels.backend import Backend, SpecialPath
from claret.cl_kernels.codegen import source
from claret.cl_kernels.target import Target
from claret.errors import InputError, suggest
from claret.runtime.execution.trials import run_trial
from claret.runtime.opencl import cache, tuning
from claret.runtime.opencl.devices import Device, devices
from claret.runtime.opencl.helpers import CrashError, JobError, helpers_for
from claret.runtime.opencl.runtime import Runtime
from claret.runtime.opencl.targets import target_of

_PATIENCE = 120  # seconds
_LONGEST_FAULT = 200  # characters

_faults: dict[tuple[str, Backend, SpecialPath], str] = {}


def backend_for(device: Device, name: str | None) -> Backend:
    simulate = os.environ.get("CLARET_SIMULATE", "").lower()
    if simulate and simulate not in (known := backends.SIMULATED_DEVICES):
        raise InputError(
            f"CLARET_SIMULATE names no device that can be simulated: {simulate!r}; {suggest(simulate, known)}"
        )
    plain = backends.create(target_of(device), name, simulate=simulate)
    return replace(plain, tuned=tuning.stored_tiles(device).get, fault_of=functools.partial(_fault_of, device, plain))


def _fault_of(device: Device, backend: Backend, path: SpecialPath) -> str:
    if (key := (device.identity, backend, path)) not in _faults:
        _faults[key] = _verdict(device, backend, path)
    return _faults[key]


def _verdict(device: Device, backend: Backend, path: SpecialPath) -> str:
    key = cache.key_of(type(backend), backend.target, backend.build_options, path, source.digest())
    if (known := cache.read(entry := f"proofs/{device.identity}/{key}")) is not None:
        return known.decode()
    fault = _try_in_helper(device, backend, path, special=True)
    # Where the portable kernels fail too, as on a GPU that is full just now, the path may not be to blame.
    if not fault or not _try_in_helper(device, backend, path, special=False):
        cache.write(entry, fault.encode())
    return fault


def _try_in_helper(device: Device, backend: Backend, path: SpecialPath, special: bool) -> str:
    call = (
        device.index,
        type(backend).name,
        json.dumps(asdict(backend.target)),
        backend.user_options,
        path.name,
        special,
    )
    try:
        return "" if helpers_for(device.identity).run(_try, [call], _PATIENCE) else "no helper process could try it"
    except TimeoutError:
        return f"its trial did not end within {_PATIENCE} seconds"
    except CrashError as error:
        return f"it crashed the driver ({' '.join(str(error).splitlines()[-1:])[:_LONGEST_FAULT] or 'no message'})"
    except JobError as error:
        lines = str(error).splitlines() or ["it failed"]
        return next((line for line in lines if "error" in line), lines[0]).strip()[-_LONGEST_FAULT:]


def _try(index: int, kind: str, target: str, options: str, name: str, special: bool) -> bytes:
    fields = json.loads(target)
    described = Target(**fields | {"extensions": tuple(fields["extensions"])})
    backend = backends.BACKENDS[kind](described, user_options=options)
    path = next(path for path in backend.special_paths() if path.name == name)
    backend = replace(backend, fault_of=lambda other: "" if special and other == path else "it is not on trial")
    run_trial(Runtime(devices()[index], backend), path)
    return b"proved"
