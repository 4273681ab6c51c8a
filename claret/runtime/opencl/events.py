"""Waits for a device's commands, and turns their failures into DeviceErrors.

A command can fail after it was enqueued. Only its own event says so: `finish` succeeds, and so may later commands.
"""

import contextlib
import operator
import time
from collections.abc import Iterator, Sequence
from typing import Any

from claret.errors import DeviceError
from claret.runtime.opencl import driver
from claret.runtime.opencl.devices import Device, handle_of

_LONGEST_NAP = 0.02  # seconds
_OUT_OF_MEMORY = (-4, -5, -6)  # MEM_OBJECT_ALLOCATION_FAILURE, OUT_OF_RESOURCES and OUT_OF_HOST_MEMORY
_AFTER_A_RESET = (-36, -9999)  # INVALID_COMMAND_QUEUE, and NVIDIA's own code for a fault in a kernel

status_of = operator.attrgetter("command_execution_status")  # negative after a failure


def wait_interruptibly(event: Any) -> None:
    """A driver's own wait puts off Ctrl-C until the work ends. Naps grow with the wait, so they add 1% to it."""
    began = time.perf_counter()
    while status_of(event) > 0:
        time.sleep(min(_LONGEST_NAP, (time.perf_counter() - began) / 100))


def first_failed(events: Sequence[Any]) -> int | None:
    """Its position among events that have ended."""
    if min(map(status_of, events), default=0) >= 0:
        return None
    return next(at for at, event in enumerate(events) if status_of(event) < 0)


def failure(device: Device | str, what: str, event: Any) -> DeviceError:
    code = status_of(event)
    return explain(device, f"{what} failed on {device} with status {code}", code)


def complete(device: Device | str, what: str, event: Any) -> None:
    """Wait for one command, which must succeed."""
    import pyopencl as cl

    try:
        event.wait()
    except cl.Error:
        if status_of(event) >= 0:
            raise
    if status_of(event) < 0:
        raise failure(device, what, event)


@contextlib.contextmanager
def reporting(device: Device | str) -> Iterator[None]:
    """Report as claret's the errors that the driver's calls return at once."""
    import pyopencl as cl

    try:
        yield
    except cl.Error as error:
        raise driver_error(device, error) from error


def driver_error(device: Device | str, error: Any) -> DeviceError:
    code = getattr(error.args[0], "code", None) if error.args else None
    return explain(device, f"{device} failed: {error}", code() if callable(code) else 0)


def explain(device: Device | str, symptom: str, code: int = 0) -> DeviceError:
    """Drivers give one code for a lack of memory and for a reset, but after a reset nothing else runs either."""
    context = driver.current_context(handle_of(device)) if isinstance(device, Device) and device.type != "cpu" else None
    if not context or (code not in _AFTER_A_RESET and context.responds()):
        return DeviceError(symptom + _advice(device, code))
    context.give_up(
        f"{device} was reset, and all that it held is lost ({symptom}). A system resets a GPU when a kernel faults, "
        "or outlasts its watchdog, which on Windows is 2 seconds. Open a new session, and go on with any training "
        "from a checkpoint; some drivers need a new process"
    )
    return DeviceError(context.reset_message)


def _advice(device: Device | str, code: int) -> str:
    if code in _OUT_OF_MEMORY:
        return "; it may be out of memory, so try a smaller batch"
    if (
        isinstance(device, Device) and device.pocl_version and code == -1
    ):  # its one code for a command that it could not start
        return f"; the disk may be full, since PoCL unpacks each kernel into {driver.scratch() or 'its cache'}"
    return ""
