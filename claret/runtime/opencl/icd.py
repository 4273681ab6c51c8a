"""Drivers that no ICD file names, and that claret therefore hands to the OpenCL loader itself."""

import contextlib
import os
import sys
from pathlib import Path

import platformdirs

SYSTEM: str = sys.platform

# Container runtimes mount this library, but many leave out the nvidia.icd that names it.
_NVIDIA = "libnvidia-opencl.so.1"


def install_folder() -> Path:
    return platformdirs.user_data_path("claret", appauthor=False) / "driver"


def installed_icd() -> Path:
    """Holds the library's path. It is written last, so a driver that has one is whole."""
    return install_folder() / "pocl.icd"


def library_folder(prefix: Path) -> Path:
    """Where conda puts PoCL's DLL on Windows, with those that it needs."""
    return prefix / "Library" / "bin"


def hiding_variable() -> str:
    """The setting that confines the loader to one driver, if there is one."""
    vendors = os.environ.get("OCL_ICD_VENDORS")
    return f"OCL_ICD_VENDORS={vendors}" if vendors and not os.path.isdir(vendors) else ""


def loader_settings() -> dict[str, str]:
    """The loader tries these libraries beside all its other drivers, and passes over those that are absent.

    A user's OCL_ICD_VENDORS replaces the system's drivers. If it names a folder, the bundled PoCL stays visible, and
    so does the one that takes its place.
    """
    libraries = [os.environ.get("OCL_ICD_FILENAMES")]
    if SYSTEM == "linux" and not os.environ.get("OCL_ICD_VENDORS"):
        libraries.append(_NVIDIA)
    if not hiding_variable():
        with contextlib.suppress(OSError):
            libraries.append(os.fsdecode(installed_icd().read_bytes()).strip())
    joined = os.pathsep.join(filter(None, libraries))
    settings = {"OCL_ICD_FILENAMES": joined} if joined else {}
    if SYSTEM == "win32" and installed_icd().exists():  # a DLL has no search path of its own
        settings["PATH"] = os.environ.get("PATH", "") + os.pathsep + str(library_folder(install_folder() / "pocl"))
    return settings
