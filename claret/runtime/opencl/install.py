"""Installs conda-forge's PoCL for one user. The bundled PoCL is too old for the newest processors."""

import asyncio
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock

from claret.errors import DeviceError
from claret.runtime.model.files import replacing
from claret.runtime.opencl import devices, icd
from claret.runtime.opencl.helpers import Helpers, JobError

_PACKAGE = "pocl-cpu >=7.1"
_INSTEAD = (
    "install PoCL with your system's package manager instead (Debian, Ubuntu: pocl-opencl-icd; Fedora: pocl; "
    "Homebrew: pocl), or pass --channel with a mirror of conda-forge"
)

Report = Callable[[str], None]


def install(channel: str, report: Report) -> str:
    """Returns the name of the device that a new process then picks. After a failure, it can simply be run again."""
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
                file.write((prefix / "etc" / "OpenCL" / "vendors" / "pocl.icd").read_bytes())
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
        raise DeviceError(f"could not get PoCL from {channel} ({cause}). Try again, or {_INSTEAD}") from error
    finally:
        helpers.dismiss()


def _solve_and_link(channel: str, prefix: str, staging: str, downloads: str) -> bytes:
    import rattler

    packages = [_PACKAGE]
    platform = rattler.Platform.current()
    if platform.is_linux and not shutil.which("ld"):  # PoCL links every kernel, and slim containers have no linker
        packages.append(f"ld_impl_{platform}")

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
        raise DeviceError(f"PoCL was installed, but does not work here ({error}); {_INSTEAD}") from None
    finally:
        helpers.dismiss()
    return os.fsdecode(answers[0]) if answers else "a device that could not be tried"


def _default_device() -> bytes:
    return os.fsencode(str(devices.choose("opencl")))
