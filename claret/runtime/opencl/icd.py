"""Drivers that no ICD file names, and that claret therefore hands to the OpenCL loader itself."""

import contextlib
import os
import sys
from pathlib import Path

import platformdirs

# Container runtimes mount this library, but many leave out the nvidia.icd that names it.
_NVIDIA = "libnvidia-opencl.so.1"


def install_folder() -> Path:
    return platformdirs.user_data_path("claret", appauthor=False) / "driver"


def installed_icd() -> Path:
    """Holds the library's path. It is written last, so a driver that has one is whole."""
    return install_folder() / "pocl.icd"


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
    if sys.platform == "linux" and not os.environ.get("OCL_ICD_VENDORS"):
        libraries.append(_NVIDIA)
    if not hiding_variable():
        with contextlib.suppress(OSError):
            libraries.append(os.fsdecode(installed_icd().read_bytes()).strip())
    joined = os.pathsep.join(filter(None, libraries))
    return {"OCL_ICD_FILENAMES": joined} if joined else {}
