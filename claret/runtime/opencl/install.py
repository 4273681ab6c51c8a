"""Installs conda-forge's PoCL for one user. The bundled PoCL is too old for the newest processors."""

import asyncio
import ctypes
import importlib.util
import os
import platform
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from claret.errors import DeviceError
from claret.runtime.model.files import replacing
from claret.runtime.opencl import devices, icd
from claret.runtime.opencl.helpers import Helpers, JobError

_PACKAGE = "pocl-cpu >=7.1"
_IN_CONDA = "in a conda environment, run `conda install -c conda-forge pyopencl pocl` and install claret there"
_ON_WINDOWS = "install your GPU's driver, which includes OpenCL, or Intel's CPU Runtime for OpenCL Applications"
_ON_LINUX = (
    "install PoCL with your system's package manager instead (Debian, Ubuntu: pocl-opencl-icd; Fedora: pocl), or pass "
    "--channel with a mirror of conda-forge"
)

Report = Callable[[str], None]


def unsupported_reason() -> str:
    """Why an installed driver could not be used here, with what can; empty if it could."""
    if variable := icd.hiding_variable():
        return f"{variable} hides every other driver; unset it, and run this again if none works then"
    if icd.SYSTEM == "darwin" and _is_linked_to_apples_opencl():
        return (
            f"pip's pyopencl for macOS uses Apple's OpenCL alone, and can load no other driver. For PoCL, {_IN_CONDA}"
        )
    if icd.SYSTEM == "win32" and platform.machine().lower() not in ("amd64", "x86_64"):
        return "conda-forge has no PoCL for Windows on Arm; install your GPU's OpenCL driver"
    if icd.SYSTEM == "win32" and _is_administrator():
        return (
            "in an administrator's terminal, OpenCL loads only the drivers of Windows's registry. Use an ordinary "
            f"terminal, or {_ON_WINDOWS}"
        )
    return ""


def _is_linked_to_apples_opencl() -> bool:
    """The wheel is, but conda-forge's build has a loader for other drivers."""
    spec = importlib.util.find_spec("pyopencl")
    modules = Path(spec.origin).parent.glob("_cl.*so") if spec and spec.origin else ()
    return any(b"OpenCL.framework" in module.read_bytes() for module in modules)


def _is_administrator() -> bool:
    return bool(getattr(ctypes, "windll").shell32.IsUserAnAdmin())  # noqa: B009


def _alternative() -> str:
    return {"darwin": _IN_CONDA, "win32": _ON_WINDOWS}.get(icd.SYSTEM, _ON_LINUX)


def _library_of(prefix: Path) -> bytes:
    """The path that the loader is given."""
    if icd.SYSTEM == "win32":
        return os.fsencode((icd.library_folder(prefix) / "pocl.dll").resolve(strict=True))
    return (prefix / "etc" / "OpenCL" / "vendors" / "pocl.icd").read_bytes()


def install(channel: str, report: Report) -> str:
    """Returns the name of the device that a new process then picks. After a failure, it can simply be run again."""
    if reason := unsupported_reason():
        raise DeviceError(reason)
    folder = icd.install_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            prefix = folder / "pocl"
            staging = folder / "staging"
            downloads = folder / "downloads"
            shutil.rmtree(staging, ignore_errors=True)  # an interrupted run's; its whole downloads serve again
            report(f"looking up PoCL in {channel}")
            _download(channel, prefix, staging, downloads)
            icd.installed_icd().unlink(missing_ok=True)
            shutil.rmtree(prefix, ignore_errors=True)
            staging.rename(prefix)
            with replacing(icd.installed_icd()) as file:
                file.write(_library_of(prefix))
            shutil.rmtree(downloads, ignore_errors=True)
    except OSError as error:
        raise DeviceError(f"cannot install a driver in {folder}: {error}") from error
    report("trying the driver")
    return _device_in_a_new_process()


def _download(channel: str, *folders: Path) -> None:
    """Download PoCL in a helper process, since rattler's threads can crash an interpreter that is exiting."""
    helpers = Helpers(quiet=False)
    try:
        if not helpers.run(_solve_and_link, [(channel, *map(str, folders))]):
            raise JobError("no Python process could be started")
    except JobError as error:
        cause = " ".join(str(error).split()) or "the download crashed"
        raise DeviceError(f"could not get PoCL from {channel} ({cause}). Try again, or {_alternative()}") from error
    finally:
        helpers.dismiss()


def _solve_and_link(channel: str, prefix: str, staging: str, downloads: str) -> bytes:
    import rattler

    packages = [_PACKAGE]
    system = rattler.Platform.current()
    if system.is_linux and not shutil.which("ld"):  # PoCL links every kernel, and slim containers have no linker
        packages.append(f"ld_impl_{system}")

    async def run() -> None:
        gateway = rattler.Gateway(Path(downloads, "index"), show_progress=True)
        virtual = rattler.VirtualPackage.detect()
        records = await rattler.solve([channel], packages, gateway=gateway, virtual_packages=virtual)
        size = sum(record.size or 0 for record in records)
        print(f"downloading {len(records)} package(s), {size / 1e6:.0f} MB, into {prefix}", flush=True)
        await rattler.install(records, staging, Path(downloads, "packages"), alternative_target_prefix=Path(prefix))

    asyncio.run(run())
    return b""


def _device_in_a_new_process() -> str:
    """The loader lists its drivers only once in a process."""
    helpers = Helpers()
    try:
        answers = helpers.run(_default_device, [()])
    except JobError as error:
        raise DeviceError(f"PoCL was installed, but does not work here ({error}); {_alternative()}") from None
    finally:
        helpers.dismiss()
    return os.fsdecode(answers[0]) if answers else "a device that could not be tried"


def _default_device() -> bytes:
    return os.fsencode(str(devices.choose("opencl")))
