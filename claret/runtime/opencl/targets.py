"""Asks a device what it can do."""

import functools
import platform
from typing import Any

from claret.cl_kernels.target import Target
from claret.runtime.opencl.devices import Device, handle_of

_X86_FEATURES = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16")
_ARM_FEATURES = ("asimddp", "bf16")


def target_of(device: Device) -> Target:
    import pyopencl as cl

    handle = handle_of(device)
    extensions = tuple(handle.extensions.split())
    architecture, subgroup_size = _architecture(handle, extensions)
    width = min(handle.native_vector_width_float, device.widest_vector)
    is_bundled = device.pocl_version == (3, 0) and "LLVM 14." in handle.platform.version
    return Target(
        type=device.type,
        vendor=f"{device.vendor} {device.name}",
        compute_units=device.compute_units,
        vector_width=width,
        largest_group=device.largest_group,
        local_memory=device.local_memory,
        largest_buffer=device.largest_buffer,
        exact_division=bool(handle.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        coherent_groups=device.type == "cpu" and bool(device.pocl_version),  # OpenCL itself does not promise it
        architecture=architecture,
        subgroup_size=subgroup_size,
        extensions=extensions + (_cpu_features() if device.type == "cpu" else ()),
        avx512=device.type == "cpu" and width == 16,
        parses_header=is_bundled and device.type == "cpu" and platform.machine() == "x86_64",
    )


@functools.cache
def _cpu_features() -> tuple[str, ...]:
    """Where the system does not list them, each that the processor might have is left to its self-test."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8") as file:
            listed = next((line.split() for line in file if line.startswith(("flags", "Features"))), [])
    except OSError:
        return _ARM_FEATURES if platform.machine().lower() in ("arm64", "aarch64") else _X86_FEATURES
    return tuple(feature for feature in _X86_FEATURES + _ARM_FEATURES if feature in listed)


def _architecture(handle: Any, extensions: tuple[str, ...]) -> tuple[str, int]:
    """The architecture's name and the size of a sub-group. Each vendor has its own queries."""
    import pyopencl as cl

    try:
        if "cl_nv_device_attribute_query" in extensions:
            return f"sm_{handle.compute_capability_major_nv}{handle.compute_capability_minor_nv}", handle.warp_size_nv
        if "cl_amd_device_attribute_query" in extensions and handle.name.startswith("gfx"):
            return handle.name.partition(":")[0], handle.wavefront_width_amd
    except cl.Error:
        pass
    if "cl_intel_required_subgroup_size" in extensions:
        # pyopencl cannot ask for the sizes. The GPUs that have no sub-groups of 8 are those that multiply TF32.
        return "", 16 if "cl_intel_subgroup_matrix_multiply_accumulate_tf32" in extensions else 8
    return "", 0
