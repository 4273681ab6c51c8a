"""Compiles programs to binaries, in helper processes."""

import functools
from collections.abc import Sequence
from typing import Any

from claret.errors import DeviceError
from claret.runtime.opencl import driver
from claret.runtime.opencl.devices import Device, devices, handle_of
from claret.runtime.opencl.helpers import CrashError, JobError, helpers_for


def compile_binaries(device: Device, texts: Sequence[str], options: str) -> list[bytes]:
    """A binary for each program; an empty one where no helper could be started or the driver gives none."""
    try:
        binaries = helpers_for(device.identity).run(_compile, [(device.identity, text, options) for text in texts])
    except JobError as error:
        cause = f"its compiler crashed: {error}" if isinstance(error, CrashError) else error
        raise DeviceError(f"{device} could not compile a kernel: {cause}") from None
    return binaries or [b""] * len(texts)


def _compile(identity: str, text: str, options: str) -> bytes:
    if not (context := _context(identity)):
        return b""
    import pyopencl as cl

    return bytes(driver.build(cl.Program(context, text), options).binaries[0])


@functools.cache
def _context(identity: str) -> Any:
    handle = next((handle_of(device) for device in devices() if device.identity == identity), None)
    import pyopencl as cl  # only now: `devices` imports it with the right settings

    return handle and cl.Context([handle])
