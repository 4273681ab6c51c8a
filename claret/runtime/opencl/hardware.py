"""Finds the GPUs that Linux can see, to say which of them lack an OpenCL driver."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from claret.runtime.opencl.devices import Device

_DISPLAY_CLASS = "0x03"


@dataclass(frozen=True)
class _Maker:
    name: str
    vendor_words: tuple[str, ...]  # in a device's vendor, in lower case
    cure: str
    cure_on_wsl: str


_NVIDIA = _Maker(
    "NVIDIA",
    ("nvidia",),
    "install NVIDIA's driver with its OpenCL library, libnvidia-opencl.so.1 (Debian: nvidia-opencl-icd; Ubuntu: "
    "libnvidia-compute). Start a container with --gpus all and `compute` in NVIDIA_DRIVER_CAPABILITIES",
    "NVIDIA has no OpenCL driver for WSL2, so run claret in Windows itself. conda-forge's pocl-cuda may serve, but "
    "has not been tried",
)
_AMD = _Maker(
    "AMD",
    ("amd", "advanced micro"),
    "install rocm-opencl-runtime, or mesa-opencl-icd with RUSTICL_ENABLE=radeonsi, and join the group `render`. Start "
    "a container with --device /dev/kfd --device /dev/dri",
    "install ROCm for WSL, or run claret in Windows itself",
)
_INTEL = _Maker(
    "Intel",
    ("intel",),
    "install intel-opencl-icd, and join the group `render`. Start a container with --device /dev/dri",
    "install intel-opencl-icd",
)
_BY_PCI_ID = {"0x10de": _NVIDIA, "0x1002": _AMD, "0x8086": _INTEL}


def gpus_without_a_driver(devices: Iterable[Device], root: Path = Path("/")) -> list[str]:
    """A sentence for each, with the cure."""
    vendors = " ".join(device.vendor.lower() for device in devices if device.type == "gpu")
    on_wsl = (root / "dev/dxg").exists()
    makers = dict.fromkeys(_makers(root))
    if on_wsl and not makers and not vendors:  # WSL2 hides the maker
        cures = "; ".join(f"for {maker.name}, {maker.cure_on_wsl}" for maker in (_INTEL, _AMD))
        return [f"WSL2 offers a GPU, but it has no OpenCL driver: {cures}."]
    notes = []
    for maker in makers:
        if not any(word in vendors for word in maker.vendor_words):
            cure = maker.cure_on_wsl if on_wsl else maker.cure
            if chosen := os.environ.get("OCL_ICD_VENDORS"):
                cure = f"OCL_ICD_VENDORS={chosen} may hide it. Otherwise, {cure}"
            notes.append(f"An {maker.name} GPU is present, but has no OpenCL driver: {cure}.")
    return notes


def _makers(root: Path) -> Iterator[_Maker]:
    # WSL2 and some sandboxes show no PCI device for a GPU.
    if (root / "dev/nvidiactl").exists() or (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        yield _NVIDIA
    for folder in sorted(root.glob("sys/bus/pci/devices/*")):
        with contextlib.suppress(OSError):
            kind, vendor = ((folder / name).read_text(encoding="ascii").strip() for name in ("class", "vendor"))
            if kind.startswith(_DISPLAY_CLASS) and vendor in _BY_PCI_ID:
                yield _BY_PCI_ID[vendor]
