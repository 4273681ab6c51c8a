"""Real GPUs as data, for CLARET_SIMULATE. The figures were read from published reports, and gaps filled from kin."""

from dataclasses import replace
from typing import NamedTuple

from claret.cl_kernels.target import Target

_NVIDIA = "NVIDIA Corporation"
_AMD = "Advanced Micro Devices, Inc."
_INTEL = "Intel(R) Corporation"
_SUBGROUPS = ("cl_intel_subgroups",)
_DOTS = (*_SUBGROUPS, "cl_khr_integer_dot_product")
_MATRICES = (*_DOTS, "cl_intel_subgroup_matrix_multiply_accumulate")


class _Gpu(NamedTuple):
    vendor: str
    compute_units: int
    largest_group: int
    local_kib: int
    architecture: str = ""
    subgroup_size: int = 0  # the narrowest that its compiler may pick
    extensions: tuple[str, ...] = ()


GPUS = {
    "nvidia-h100": _Gpu(_NVIDIA, 132, 1024, 48, "sm_90", 32),
    "nvidia-a100": _Gpu(_NVIDIA, 108, 1024, 48, "sm_80", 32),
    "nvidia-rtx-3090": _Gpu(_NVIDIA, 82, 1024, 48, "sm_86", 32),
    "nvidia-rtx-3050-windows": _Gpu(_NVIDIA, 16, 1024, 48, "sm_86", 32),
    "nvidia-t4": _Gpu(_NVIDIA, 40, 1024, 48, "sm_75", 32),
    "amd-rdna2-rocm": _Gpu(_AMD, 36, 256, 64, "gfx1030", 32),
    "amd-rdna3-rocm": _Gpu(_AMD, 48, 256, 64, "gfx1100", 32),
    "amd-rdna3-windows": _Gpu(_AMD, 48, 256, 32, "gfx1100", 32),
    "amd-rdna4": _Gpu(_AMD, 32, 256, 64, "gfx1201", 32),
    "amd-mi100": _Gpu(_AMD, 120, 256, 64, "gfx908", 64),
    "amd-mi250x": _Gpu(_AMD, 110, 256, 64, "gfx90a", 64),
    "amd-mi300x": _Gpu(_AMD, 304, 256, 64, "gfx942", 64),
    "intel-arc-a580": _Gpu(_INTEL, 384, 1024, 64, "", 8, _MATRICES),
    "intel-arc-b580": _Gpu(_INTEL, 160, 1024, 128, "", 16, _MATRICES),
    "intel-hd-630": _Gpu(_INTEL, 24, 256, 64, "", 8, _SUBGROUPS),
    "intel-uhd-770": _Gpu(_INTEL, 32, 512, 64, "", 8, _DOTS),
    "intel-iris-xe": _Gpu(_INTEL, 96, 512, 64, "", 8, _DOTS),
    "apple-m1": _Gpu("Apple", 8, 256, 32),
    "apple-m4": _Gpu("Apple", 8, 256, 32),
    "adreno-650": _Gpu("QUALCOMM Adreno", 3, 1024, 32),
    "adreno-750": _Gpu("QUALCOMM Adreno", 6, 1024, 32),
    "mali-g610": _Gpu("ARM Mali", 4, 1024, 32),
    "rusticl-radeonsi-igpu": _Gpu("AMD", 2, 256, 32),  # rusticl has none of AMD's built-ins
    "rusticl-rdna3": _Gpu("AMD", 96, 256, 32),
}


def simulate(real: Target, name: str) -> Target:
    """The real device keeps its own arithmetic and its largest buffer."""
    described = GPUS[name]._asdict()
    described["local_memory"] = 1024 * described.pop("local_kib")
    return replace(real, type="gpu", simulated=True, simulated_lanes=GPUS[name].subgroup_size, **described)
