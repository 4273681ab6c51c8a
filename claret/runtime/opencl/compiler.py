"""Compiles programs to binaries in helper processes.

A driver compiles on one core, cannot be interrupted, and aborts on some faults. Helpers work side by side, end at
Ctrl-C, and take only themselves down. They also keep the compiler's memory out of the user's process.
"""

import atexit
import contextlib
import os
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any

from claret.errors import DeviceError
from claret.runtime.opencl import driver
from claret.runtime.opencl.devices import Device, devices

# Arithmetic on denormals is many times slower on CPUs, and most GPUs flush them anyway.
BUILD_OPTIONS = "-cl-std=CL1.2 -cl-denorms-are-zero -w"
MOST_HELPERS = min(4, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)

_IDLE_SECONDS = 20
_LENGTH = struct.Struct("<Q")
_BINARY, _FAILURE = b"B", b"F"


class _Helper:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._process, self._log = process, log

    def send(self, text: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # `receive` reports it
            _send(self._process.stdin, text.encode())

    def receive(self) -> bytes:
        assert self._process.stdout is not None
        if reply := _receive(self._process.stdout):
            return reply
        self._process.wait()
        self._log.seek(0)
        return _FAILURE + b"its compiler crashed: " + self._log.read().strip()[-500:]

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._log, self._process:
            pass


class Compiler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._helpers: list[_Helper] = []
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        atexit.register(self._stop_when_free)

    def compile(self, texts: Sequence[str], options: str) -> list[bytes]:
        """A binary for each program; an empty one where no helper could be started or the driver gives none."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            try:
                while len(self._helpers) < len(texts):
                    if not (helper := self._start()):
                        return [b""] * len(texts)
                    self._helpers.append(helper)
                for helper, text in zip(self._helpers, texts, strict=False):
                    helper.send(f"{options}\0{text}")
                return [self._unwrapped(helper.receive()) for helper in self._helpers[: len(texts)]]
            except BaseException:
                self._stop()
                raise
            finally:
                self._timer = threading.Timer(_IDLE_SECONDS, self._stop_when_free)
                self._timer.daemon = True
                self._timer.start()

    def _unwrapped(self, reply: bytes) -> bytes:
        if reply[:1] == _FAILURE:
            raise DeviceError(f"{self._device} could not compile a kernel: {reply[1:].decode(errors='replace')}")
        return reply[1:]

    def _start(self) -> _Helper | None:
        try:
            log = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError:
            return None
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        if process := driver.start_helper(__name__, self._device.identity, **pipes):
            return _Helper(process, log)
        log.close()
        return None

    def _stop_when_free(self) -> None:
        if not driver.is_forked() and self._lock.acquire(blocking=False):
            self._stop()
            self._lock.release()

    def _stop(self) -> None:
        while self._helpers:
            self._helpers.pop().stop()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    """Empty once the other side has gone."""
    header = pipe.read(_LENGTH.size)
    length = _LENGTH.unpack(header)[0] if len(header) == _LENGTH.size else 0
    return message if len(message := pipe.read(length)) == length else b""


def _serve(identity: str) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    handle = next((device.handle for device in devices() if device.identity == identity), None)
    import pyopencl as cl

    context = handle and cl.Context([handle])
    while request := _receive(sys.stdin.buffer):
        options, _, text = request.decode().partition("\0")
        try:
            program: Any = context and driver.build(cl.Program(context, text), options)
            _send(replies, _BINARY + (bytes(program.binaries[0]) if program else b""))
        except cl.Error as error:
            _send(replies, _FAILURE + str(error).encode())


if __name__ == "__main__":
    _serve(sys.argv[1])
