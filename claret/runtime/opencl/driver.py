"""Loads pyopencl and the drivers, and guards against what they do not survive: a damaged cache, a reset, fork."""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from claret.errors import DeviceError
from claret.runtime.opencl import cache, icd

_STALE_AFTER = 30 * 86400  # seconds; a process that was killed leaves its scratch folder behind
_SCRATCH_VARIABLE = "CLARET_PARENT_SCRATCH"
_GENERATOR = "_generate_enqueue_and_set_args_module"

_loaded_in: int | None = None  # the process
_making_kernel = threading.Lock()  # pyopencl's generator is not safe on two threads at once
_holders: weakref.WeakSet[Any] = weakref.WeakSet()
_opening = threading.Lock()
_contexts: dict[int, "Context"] = {}  # by device
_lost: dict[int, "Context"] = {}  # by context; they are kept, since releasing one can hang


class BusyError(DeviceError):
    """A device has refused a context. One in exclusive-process mode does so while another process has one."""


class Context:
    """A device's context, which all sessions of the process share until the device is reset."""

    def __init__(self, device_handle: Any) -> None:
        self.handle = open_context(device_handle)
        self.reset_message = ""  # once it is lost
        self._device = device_handle.int_ptr
        self._canary: tuple[Any, Any] | None = None  # a queue and a buffer
        never_release_in_a_fork(self)

    def watch(self) -> None:
        """Set aside now what `responds` needs, so that a lack of memory does not pass for a reset."""
        import pyopencl as cl

        if not self._canary:
            self._canary = cl.CommandQueue(self.handle), cl.Buffer(self.handle, cl.mem_flags.READ_WRITE, 4)
            self.responds()

    def responds(self) -> bool:
        """Whether it still runs the smallest of commands."""
        import pyopencl as cl

        if not self._canary:
            return True
        try:
            (event := cl.enqueue_fill_buffer(*self._canary, bytes(4), 0, 4)).wait()
            return bool(event.command_execution_status >= 0)
        except cl.Error:
            return False

    def give_up(self, message: str) -> None:
        """Its users get this error from now on, and the next session gets a new context."""
        with _opening:
            self.reset_message = message
            _lost[self.handle.int_ptr] = self
            if _contexts.get(self._device) is self:
                del _contexts[self._device]


def open_context(device_handle: Any) -> Any:
    import pyopencl as cl

    try:
        return cl.Context([device_handle])
    except cl.Error as error:
        raise BusyError(str(error)) from error


def shared_context(device_handle: Any) -> Context:
    with _opening:
        if device_handle.int_ptr not in _contexts:
            _contexts[device_handle.int_ptr] = Context(device_handle)
        return _contexts[device_handle.int_ptr]


def current_context(device_handle: Any) -> Context | None:
    return _contexts.get(device_handle.int_ptr)


def check_usable(member: Any) -> None:
    """Refuse a queue or a buffer after a fork or a reset. Some drivers would give a lost buffer's bytes as good."""
    check_not_forked()
    if _lost and (context := _lost.get(member.context.int_ptr)):
        raise DeviceError(context.reset_message)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """The environment in which to import pyopencl and list the devices, which is when both read their settings.

    PoCL aborts on a damaged file in its cache, so it gets an empty one. claret keeps checksummed binaries instead.
    """
    global _loaded_in
    _loaded_in = os.getpid()
    settings = {"PYOPENCL_NO_CACHE": "1"} | icd.loader_settings()
    if folder := scratch():
        settings["POCL_CACHE_DIR"] = folder
    # Read at each launch. Otherwise PoCL compiles every kernel of a binary again, for its group size.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def build_options(handle: Any, standalone: bool = False) -> str:
    import pyopencl as cl

    return options_for(bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT), standalone)


def options_for(exact_division: bool, standalone: bool = False) -> str:
    """claret's own kernels are held to OpenCL C 1.2. A user's are not, since PoCL 7.1 then hides image functions."""
    # Arithmetic on denormals is many times slower on CPUs, and most GPUs flush them anyway.
    options = ["-cl-denorms-are-zero", "-w"] if standalone else ["-cl-std=CL1.2", "-cl-denorms-are-zero", "-w"]
    if exact_division:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")  # else a GPU may quantize to another integer
    return " ".join(options)


def build(program: Any, options: str = "") -> Any:
    """Build a program without pyopencl's warning about the log, in which some drivers report every success."""
    import pyopencl as cl

    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        return program.build(options)


def check_room(nbytes: int) -> None:
    """PoCL unpacks each program into files, and version 3 aborts at the first launch if one could not be written."""
    try:
        with tempfile.TemporaryFile(dir=scratch() or None) as file:
            file.write(bytes(nbytes))
    except OSError as error:
        raise DeviceError(
            f"PoCL cannot unpack its kernels in {scratch()}: {error.strerror}. Free some space there, or point "
            "CLARET_CACHE_DIR at another disk"
        ) from error


def new_kernel(program: Any, name: str) -> Any:
    with _making_kernel:
        return _kernel_class()(program, name)


def is_forked() -> bool:
    return _loaded_in not in (None, os.getpid())


def check_not_forked() -> None:
    if is_forked():
        raise DeviceError(
            "OpenCL was loaded before this process was forked, and does not survive that; use multiprocessing's "
            "'spawn' start method, or device='cpu'"
        )


def never_release_in_a_fork(holder: object) -> None:
    """Releasing a driver's object in a forked child can wait for threads that the child does not have."""
    _holders.add(holder)


def start_helper(module: str, **streams: Any) -> subprocess.Popen[bytes] | None:
    """Run one of claret's modules in a new Python, which sees the same devices. None if there is none to start."""
    if not sys.executable or getattr(sys, "frozen", False) or _SCRATCH_VARIABLE in os.environ:  # as in a helper
        return None
    command = [sys.executable, "-P", "-m", module]
    environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    environment[_SCRATCH_VARIABLE] = scratch()
    try:  # in a session of its own, so that Ctrl-C reaches only this process
        return subprocess.Popen(command, env=os.environ | environment, start_new_session=True, **streams)
    except OSError:
        return None


@functools.cache
def _kernel_class() -> Any:
    """pyopencl generates Python for every kernel object, and keeps it for good under a name that it finds by counting.

    That leaks, and takes quadratic time. Equal kernels can share the code.
    """
    import pyopencl as cl
    from pyopencl import invoker

    if generate := getattr(invoker, _GENERATOR, None):
        setattr(invoker, _GENERATOR, functools.cache(generate))
    return cl.Kernel


@functools.cache
def scratch() -> str:
    """A folder that lasts as long as this process; empty if none can be made."""
    homes = [os.environ.get(_SCRATCH_VARIABLE), os.environ.get("POCL_CACHE_DIR"), cache.folder() / "scratch"]
    for home in [*filter(None, homes), None]:
        with contextlib.suppress(OSError):
            if home:
                Path(home).mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix="claret-", dir=home)
            atexit.register(remove_scratch)
            return folder
    return ""


def remove_scratch() -> None:
    if not is_forked():
        shutil.rmtree(scratch(), ignore_errors=True)
        with contextlib.suppress(OSError):
            for other in (cache.folder() / "scratch").iterdir():
                if other.stat().st_mtime < time.time() - _STALE_AFTER:
                    shutil.rmtree(other, ignore_errors=True)


def _leak_holders() -> None:
    for holder in _holders:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_holders)
