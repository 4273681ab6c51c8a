"""Finds OpenCL devices, and picks one from a `device` argument."""

import contextlib
import functools
import logging
import operator
import os
import re
import threading
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from claret.errors import DeviceError, InputError
from claret.runtime.opencl import affinity, cache, driver, probe
from claret.runtime.opencl.helpers import helpers_for, in_background
from claret.runtime.opencl.probe import BUSY, INSTALL, SelfTestResult, has_passed

NUMPY_COST = "numpy takes 4 to 6 times as long as OpenCL on the same CPU"

_EMULATORS = re.compile("emulat|llvmpipe|swiftshader|basic render", re.IGNORECASE)
_LANES = {"nvidia": 128, "apple": 128, "amd": 64, "advanced micro": 64}  # of a GPU's compute unit
_OTHER_LANES = 8  # as Intel counts
_discovering = threading.Lock()
_testing = threading.Lock()


@dataclass(frozen=True)
class Device:
    """An OpenCL device, as `devices` lists it.

    Attributes:
        name: As its driver gives it.
        type: "gpu", "cpu" or "accelerator".
        platform: The driver's name.
        driver: The driver's version.
        compute_units: How many it has.
        memory: In bytes.
        largest_buffer: In bytes.
        discrete: Whether its memory is apart from the host's.
    """

    index: int  # the N of "opencl:N"
    name: str
    type: Literal["gpu", "cpu", "accelerator"]
    platform: str
    driver: str
    compute_units: int
    memory: int  # bytes
    largest_buffer: int  # bytes
    vendor: str
    largest_group: int  # work-items
    local_memory: int  # bytes
    discrete: bool  # whether it has memory of its own
    _handle: Any = field(repr=False, compare=False)
    is_part: bool = field(default=False, repr=False)  # whether it is one NUMA node of a CPU

    @property
    def id(self) -> str:
        """What a session takes as `device`, such as "opencl:0"."""
        return f"opencl:{self.index}"

    @property
    def is_simulator(self) -> bool:
        """It is far slower than numpy, so it is used only when named by its number."""
        return self.platform == "Oclgrind"

    @property
    def is_last_resort(self) -> bool:
        """An emulator or an FPGA, on which the GPU kernels crawl. "auto" takes numpy instead."""
        return self.type == "accelerator" or (self.type == "gpu" and bool(_EMULATORS.search(self.name)))

    @property
    def pocl_version(self) -> tuple[int, ...]:
        """PoCL's major and minor version; empty for any other driver."""
        is_pocl = self.platform == "Portable Computing Language"
        return tuple(map(int, re.findall(r"\d+", self.driver)[:2])) if is_pocl else ()

    @property
    def is_coherent(self) -> bool:
        """Whether a buffer is plain memory of this process, which the host can use in place, as on PoCL's CPU."""
        return self.type == "cpu" and bool(self.pocl_version) and not (self.is_part or self.discrete)

    @functools.cached_property
    def identity(self) -> str:
        """A key that is equal where binaries and tuning carry over. PoCL's version names the CPU it compiles for."""
        return cache.key_of(
            self._handle.platform.version, self.name, self._handle.version, self.driver, _cpu_flags(self)
        )

    @property
    def _self_test(self) -> SelfTestResult:
        return _tested(self)

    @property
    def problem(self) -> str:
        """Why it cannot run kernels, with the cure; empty if it can."""
        return self._self_test.problem

    @property
    def widest_vector(self) -> int:
        """The most floats in a SIMD register that its driver can compile for."""
        return self._self_test.widest_vector

    def __str__(self) -> str:
        return f"{self.id} ({self.name})"


def devices() -> list[Device]:
    """Every OpenCL device; none where there is no driver.

    Example:
        >>> claret.devices()[0].id
        'opencl:0'
    """
    return list(_discover()[0])


def handle_of(device: Device) -> Any:
    """pyopencl's object for a device."""
    return device._handle  # noqa: SLF001


def lanes_of(device: Device) -> int:
    """About how many multiply-adds a GPU does in a cycle."""
    is_wide = "cl_intel_subgroup_matrix_multiply_accumulate_tf32" in handle_of(device).extensions  # Arc B and its kin
    other = 2 * _OTHER_LANES if is_wide else _OTHER_LANES
    return device.compute_units * next((n for word, n in _LANES.items() if word in device.vendor.lower()), other)


def context_of(device: Device) -> driver.Context:
    """The process's context on a device."""
    try:
        return driver.shared_context(handle_of(device))
    except driver.BusyError:
        helpers_for(device.identity).dismiss()  # one of them may be what holds it
    try:
        return driver.shared_context(handle_of(device))
    except driver.BusyError as error:
        raise driver.BusyError(f"{device} could not be opened ({error}); {BUSY}") from error


def why_no_device() -> str:
    found, reason = _discover()
    problems = (f"{x}: {x.problem or f'it is no real GPU or CPU; {INSTALL}'}" for x in found if not x.is_simulator)
    return "; ".join(problems) or reason


def best(last_resort: bool = False) -> Device | None:
    """The first that works. A driver is tried only if all better ones have failed."""
    return next((device for device in _ranking(last_resort) if not device.problem), None)


def resolve(request: str | None) -> str:
    """A `device` argument with its default filled in."""
    request = request or os.environ.get("CLARET_DEVICE") or "auto"
    if not isinstance(request, str) or not re.fullmatch(r"auto|cpu|opencl(:\d+)?", request.lower()):
        raise InputError(f"device must be 'auto', 'cpu', 'opencl' or 'opencl:N', but is {request!r}")
    return request.lower()


def choose(request: str) -> Device | None:
    """The device that a resolved request names, or None for numpy."""
    if request == "cpu":
        return None
    driver.check_not_forked()
    found = devices()
    if ":" in request:
        index = int(request.partition(":")[2])
        if index >= len(found):
            known = f"the devices are {', '.join(map(str, found))}" if found else why_no_device()
            raise DeviceError(f"there is no device {request}: {known}")
        if found[index].problem:
            raise DeviceError(f"{found[index]} cannot be used: {found[index].problem}")
        return found[index]
    if chosen := best(last_resort=request == "opencl"):
        if chosen.type != "gpu" and (first := _ranking(True)[0]).type == "gpu" and first.problem:
            _announce(f"claret is running on {chosen}, because {first} cannot be used: {first.problem}")
        return _first_free(chosen)
    if request == "opencl":
        raise DeviceError(f"device 'opencl' was requested, but {why_no_device()}")
    _announce(f"claret is running on numpy, because {why_no_device()}. Without a driver, {NUMPY_COST}")
    return None


def untested(request: str | Device | None) -> Device | None:
    """The device that a request would try first, if its driver has yet to pass its self-test, which takes a second."""
    if isinstance(request, Device) or (request := resolve(request)) not in ("auto", "opencl") or driver.is_forked():
        return None
    first = next(iter(_ranking(request == "opencl")), None)
    is_known = not first or "_self_test" in vars(first) or has_passed(handle_of(first), first.identity)
    return None if is_known else first


def start_self_test(request: str | Device | None) -> None:
    """Have it run while the caller reads a model."""
    if device := untested(request):
        in_background(lambda: _tested(device, is_waited_for=False))


def by_memory_node(request: str, most: int) -> list[Device | str]:
    """A CPU device as one part for each NUMA node, so that each gets its own copy of the weights; else the request."""
    device = choose(request)
    parts = _numa_parts(device) if device and device.type == "cpu" else ()
    return list(parts) if 1 < len(parts) <= most else [request]


def for_local_rank(request: str, rank: int) -> str:
    """The processes on one machine take the devices that are like the best one in turn."""
    if ":" in request or request == "cpu":
        return request
    driver.check_not_forked()
    if not (first := next(filter(_is_sound, _ranking(request == "opencl")), None)):
        return request
    usable = list(filter(_is_sound, _alike(first)))
    return usable[rank % len(usable)].id


def _is_sound(device: Device) -> bool:
    """A busy one counts, since another rank may be what holds it."""
    result = device._self_test  # noqa: SLF001
    return result.is_busy or not result.problem


def _alike(first: Device) -> list[Device]:
    kind = operator.attrgetter("type", "discrete", "platform", "driver")
    return [device for device in devices() if kind(device) == kind(first)]


def _first_free(best: Device) -> Device:
    """Of several like GPUs in exclusive-process mode, other processes may hold some."""
    if best.type == "gpu" and len(alike := _alike(best)) > 1:
        for device in sorted(alike, key=_merit, reverse=True):
            with contextlib.suppress(driver.BusyError):
                if not device.problem and context_of(device):
                    return device
    return best


@functools.cache
def _numa_parts(device: Device) -> tuple[Device, ...]:
    import pyopencl as cl

    try:
        handles = handle_of(device).create_sub_devices(_numa_partition())
    except cl.Error:  # one node, or a driver that cannot tell
        return ()
    return tuple(
        replace(device, _handle=handle, compute_units=handle.max_compute_units, is_part=True) for handle in handles
    )


def _numa_partition() -> list[int]:
    import pyopencl as cl

    return [cl.device_partition_property.BY_AFFINITY_DOMAIN, cl.device_affinity_domain.NUMA]


@functools.cache
def _announce(message: str) -> None:
    logging.getLogger("claret").warning("%s", message)


def run_self_test(index: int, source: str, options: str = "") -> bytes:
    """A helper's job."""
    if (device := devices()[index]).type == "cpu":
        context_of(device)  # PoCL loads its library again, once a process has had no context
    return probe.run_kernel(handle_of(device), source, options)


def _tested(device: Device, is_waited_for: bool = True) -> SelfTestResult:
    """The result is kept, unless the device was busy."""
    known = vars(device)
    if is_waited_for and _testing.locked() and not has_passed(handle_of(device), device.identity):
        probe.warm_up(device.identity, run_self_test, device.index)
    with _testing:
        if not (result := known.get("_self_test")) or result.is_busy:
            test = handle_of(device), device.identity, run_self_test, device.index, is_waited_for
            result = known["_self_test"] = probe.self_test_result(*test)
    return result


def _ranking(last_resort: bool) -> list[Device]:
    real = (device for device in devices() if not device.is_simulator and (last_resort or not device.is_last_resort))
    return sorted(real, key=_merit, reverse=True)


def _merit(device: Device) -> tuple[int, ...]:
    """Discrete GPUs, other GPUs, then the CPU. Its kernels are tuned for PoCL, whose newer versions know more CPUs."""
    if device.is_last_resort:
        return (0,)
    if device.type == "cpu":
        return 1, *device.pocl_version
    return 2, device.discrete, lanes_of(device)


def _cpu_flags(device: Device) -> str:
    """Machines that share a home folder may have processors with one name and different instructions."""
    if device.type != "cpu":
        return ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""


def _discover() -> tuple[tuple[Device, ...], str]:
    with _discovering:
        return _discover_once()


@functools.cache
@driver.loading()
def _discover_once() -> tuple[tuple[Device, ...], str]:
    try:
        import pyopencl as cl
    except (ImportError, OSError) as error:
        return (), f"pyopencl could not be loaded ({error})"
    threads = affinity.native_threads()
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return (), f"no OpenCL driver was found; {INSTALL}"
    found: list[Device] = []
    for platform in {x.int_ptr: x for x in platforms}.values():  # a library that is named twice is listed twice
        try:
            handles = platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
        for handle in handles:
            is_cpu = bool(handle.type & cl.device_type.CPU) and not handle.type & cl.device_type.GPU
            device = Device(
                index=len(found),
                name=handle.name.strip(),
                type="cpu" if is_cpu else "gpu" if handle.type & cl.device_type.GPU else "accelerator",
                platform=platform.name.strip(),
                driver=handle.driver_version.strip(),
                compute_units=handle.max_compute_units,
                memory=handle.global_mem_size,
                largest_buffer=handle.max_mem_alloc_size,
                vendor=handle.vendor.strip(),
                largest_group=min(handle.max_work_group_size, handle.max_work_item_sizes[0]),
                local_memory=handle.local_mem_size,
                discrete=not is_cpu and not handle.host_unified_memory,
                _handle=handle,
            )
            found.append(device)
    real = [device for device in found if not device.is_simulator]
    if all(device.type == "cpu" and device.pocl_version for device in real):
        affinity.pin(affinity.native_threads() - threads, [device.compute_units for device in real])
    found.sort(key=lambda device: device.is_simulator)  # installing a simulator must not renumber the rest
    numbered = tuple(replace(device, index=index) for index, device in enumerate(found))
    return numbered, f"the OpenCL drivers offer no device (PoCL needs a writable folder in POCL_CACHE_DIR); {INSTALL}"
