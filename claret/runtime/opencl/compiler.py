"""Compiles programs to binaries, in helper processes where the device admits them."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence

from claret.errors import DeviceError
from claret.runtime.opencl import driver
from claret.runtime.opencl.devices import Device, context_of, devices
from claret.runtime.opencl.helpers import MOST_HELPERS, CrashError, JobError, helpers_for, in_background

_TICK_SECONDS = 1

_free_helpers = threading.Semaphore(MOST_HELPERS)


def compile_binaries(device: Device, texts: Sequence[str], options: str) -> list[bytes]:
    """A binary for each program; an empty one where no helper could be started or the driver gives none."""
    import pyopencl as cl

    try:
        with _showing_progress():
            try:
                return _in_helpers(device, texts, options)
            except driver.BusyError:
                return [_binary(device, text, options) for text in texts]
    except (JobError, cl.Error) as error:
        cause = f"its compiler crashed: {error}" if isinstance(error, CrashError) else error
        raise DeviceError(f"{device} could not compile a kernel: {cause}") from None


def start_compile(device: Device, text: str, options: str) -> Callable[[], bytes]:
    """It begins when a helper is free. The result waits for the binary, which is empty after any failure."""
    binaries = list[bytes]()

    def work() -> None:
        with _free_helpers:
            binaries.extend(_in_helpers(device, [text], options))

    thread = in_background(work)

    def wait() -> bytes:
        with _showing_progress():
            thread.join()
        return b"".join(binaries)

    return wait


def _in_helpers(device: Device, texts: Sequence[str], options: str) -> list[bytes]:
    calls = [(device.index, device.identity, text, options) for text in texts]
    return helpers_for(device.identity).run(_compile, calls) or [b""] * len(texts)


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


def _compile(index: int, identity: str, text: str, options: str) -> bytes:
    """A helper numbers the devices as its parent does, unless the environment has changed since that listed them."""
    alike = [device for device in devices() if device.identity == identity]
    return _binary(min(alike, key=lambda device: device.index != index), text, options) if alike else b""


def _binary(device: Device, text: str, options: str) -> bytes:
    import pyopencl as cl

    return bytes(driver.build(cl.Program(context_of(device).handle, text), options).binaries[0])
