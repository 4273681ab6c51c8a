"""Processes that do a driver's risky work: trying it, and compiling.

A driver compiles on one core, cannot be interrupted, and aborts on some faults. Helpers work side by side, end at
Ctrl-C, and take only themselves down. They also keep the compiler's memory out of the user's process.

`concurrent.futures` and `multiprocessing` do not serve. Their spawned workers import the user's main script again,
which reruns a script that has no main guard, and they hide what a worker printed before it aborted.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from claret.runtime.opencl import driver

MOST_HELPERS = min(4, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)

_IDLE_SECONDS = 20
_LENGTH = struct.Struct("<Q")
_RESULT, _FAILURE, _BUSY = b"R", b"F", b"B"

Job = Callable[..., bytes]  # a module's function, whose arguments JSON can carry


class JobError(Exception):
    """A helper's job has failed. The message is the driver's."""


class CrashError(JobError):
    """A helper has crashed. The message is the end of what it printed."""


class _Helper:
    def __init__(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self._process = process
        self._log = log
        self.is_warming_up = False  # whether its next reply is one that nobody wants

    def send(self, job: Job, arguments: Sequence[object]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # `receive` reports it
            _send(self._process.stdin, json.dumps([job.__module__, job.__name__, *arguments]).encode())

    def receive(self) -> bytes:
        assert self._process.stdout is not None
        if self.is_warming_up:
            self.is_warming_up = False
            _receive(self._process.stdout)
        if not (reply := _receive(self._process.stdout)):
            self._process.wait()
            self._log.seek(0)
            raise CrashError(self._log.read().strip()[-500:].decode(errors="replace"))
        if reply[:1] == _FAILURE:
            raise JobError(reply[1:].decode(errors="replace"))
        if reply[:1] == _BUSY:
            raise driver.BusyError(reply[1:].decode(errors="replace"))
        return reply[1:]

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def stop(self) -> None:
        self.kill()
        with contextlib.suppress(OSError), self._log, self._process:
            pass


class Helpers:
    """They stay for a while after a job, since a driver's first compile in a process is much the slowest."""

    def __init__(self, quiet: bool = True) -> None:
        """Unless they are `quiet`, what they print goes to this process's standard error."""
        self._quiet = quiet
        self._idle: list[_Helper] = []
        self._at_work = set[_Helper]()
        self._is_closed = False
        self._lock = threading.RLock()  # not held during a job
        self._timer: threading.Timer | None = None
        self._refusal: str | None = None  # the driver's words, if a helper could not open the device
        atexit.register(self._close)

    def run(self, job: Job, calls: Sequence[Sequence[object]], patience: float | None = None) -> list[bytes] | None:
        """Each call in a helper of its own; None if they cannot be started. `patience` is in seconds.

        Raises:
            BusyError: The device takes no further process, now or at an earlier job. The caller must do the work.
        """
        with self._taking(len(calls)) as busy:
            if len(busy) < len(calls):
                return None
            with _killing_after(patience, busy):
                for helper, arguments in zip(busy, calls, strict=True):
                    helper.send(job, arguments)
                return [helper.receive() for helper in busy]

    def warm_up(self, job: Job, arguments: Sequence[object], spare: int = 0) -> None:
        """Start the helpers that are missing, but for `spare`, on a job whose result does not matter."""
        with self._lock:
            missing = MOST_HELPERS - max(spare, len(self._at_work) + len(self._idle))
            for helper in self._new(missing if self._refusal is None else 0):
                helper.send(job, arguments)
                helper.is_warming_up = True
                self._idle.append(helper)
            self._dismiss_later()

    def dismiss(self) -> None:
        """Unless they are at work."""
        if not driver.is_forked():
            with self._lock:
                while self._idle:
                    self._idle.pop().stop()

    def _close(self) -> None:
        """At exit. One that works for a background thread would go on, and write to the scratch folder."""
        if not driver.is_forked():
            with self._lock:
                self._is_closed = True
                for helper in self._at_work:
                    helper.kill()
                self.dismiss()

    def _new(self, count: int) -> Iterator[_Helper]:
        return filter(None, (_start(self._quiet) for _ in range(0 if self._is_closed else count)))

    @contextlib.contextmanager
    def _taking(self, count: int) -> Iterator[list[_Helper]]:
        """Fewer, if no more can be started. After a failure, none is kept."""
        with self._lock:
            if self._refusal is not None:
                raise driver.BusyError(self._refusal)
            self._idle.extend(self._new(count - len(self._idle)))
            self._idle.sort(key=lambda helper: helper.is_warming_up)
            taken, self._idle = self._idle[:count], self._idle[count:]
            self._at_work.update(taken)
        failure = None
        try:
            yield taken
        except BaseException as error:
            failure = error
            raise
        finally:
            with self._lock:
                self._at_work.difference_update(taken)
                self._idle += taken
                if isinstance(failure, driver.BusyError):
                    self._refusal = str(failure)
                if failure:
                    self.dismiss()
                self._dismiss_later()

    def _dismiss_later(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._idle:  # no thread can start once the interpreter is ending
            self._timer = _after(_IDLE_SECONDS, self.dismiss)


@functools.cache
def helpers_for(identity: str) -> Helpers:
    """Each kind of device has its own, so that one driver's crash is not laid on another."""
    return Helpers()


def in_background(work: Callable[[], object]) -> threading.Thread:
    """For work whose result is kept. Whoever needs that does the work again if it has failed, and gets the error."""

    def attempt() -> None:
        with contextlib.suppress(Exception):
            work()

    (thread := threading.Thread(target=attempt, daemon=True)).start()
    return thread


def _start(quiet: bool) -> _Helper | None:
    try:
        log = tempfile.TemporaryFile()  # noqa: SIM115
    except OSError:
        return None
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log if quiet else None}
    if process := driver.start_helper(__name__, **pipes):
        return _Helper(process, log)
    log.close()
    return None


def _after(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


@contextlib.contextmanager
def _killing_after(patience: float | None, helpers: list[_Helper]) -> Iterator[None]:
    expired = threading.Event()

    def give_up() -> None:
        expired.set()
        for helper in helpers:
            helper.kill()

    timer = None if patience is None else _after(patience, give_up)
    try:
        yield
    except CrashError:
        if expired.is_set():
            raise TimeoutError from None
        raise
    finally:
        if timer:
            timer.cancel()


def _send(pipe: IO[bytes], message: bytes) -> None:
    pipe.write(_LENGTH.pack(len(message)) + message)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    """The next message; empty once the other side has gone."""
    header = pipe.read(_LENGTH.size)
    length = _LENGTH.unpack(header)[0] if len(header) == _LENGTH.size else 0
    return message if len(message := pipe.read(length)) == length else b""


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    while request := _receive(sys.stdin.buffer):
        module, name, *arguments = json.loads(request)
        job: Any = getattr(importlib.import_module(module), name)
        try:
            _send(replies, _RESULT + job(*arguments))
        except Exception as error:
            _send(replies, (_BUSY if isinstance(error, driver.BusyError) else _FAILURE) + str(error).encode())


if __name__ == "__main__":
    _serve()
