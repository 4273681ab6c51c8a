"""Compiles programs to binaries, in helper processes."""

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from claret.errors import DeviceError
from claret.runtime.opencl import driver
from claret.runtime.opencl.devices import Device, devices, handle_of
from claret.runtime.opencl.helpers import CrashError, JobError, helpers_for

_TICK_SECONDS = 1


def compile_binaries(device: Device, texts: Sequence[str], options: str) -> list[bytes]:
    """A binary for each program; an empty one where no helper could be started or the driver gives none."""
    try:
        with _showing_progress():
            binaries = helpers_for(device.identity).run(_compile, [(device.identity, text, options) for text in texts])
    except JobError as error:
        cause = f"its compiler crashed: {error}" if isinstance(error, CrashError) else error
        raise DeviceError(f"{device} could not compile a kernel: {cause}") from None
    return binaries or [b""] * len(texts)


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    """On a terminal, a long compile counts its seconds after the cursor, and then erases them."""
    terminal = sys.stderr
    if not (terminal and terminal.isatty()):
        yield
        return
    has_ended = threading.Event()

    def show(text: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            terminal.write(text + "\b" * len(text))
            terminal.flush()

    def count() -> None:
        text = ""
        for ticks in itertools.takewhile(lambda _: not has_ended.wait(_TICK_SECONDS), itertools.count(1)):
            show(text := f" compiling kernels, {ticks * _TICK_SECONDS:.0f} s")
        show(" " * len(text))

    (counter := threading.Thread(target=count, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        counter.join()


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
