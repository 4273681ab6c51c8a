"""What the commands print."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from claret.runtime.opencl import devices, hardware

if TYPE_CHECKING:
    from claret.cl_kernels.backend import Backend
    from claret.session.core.session import Session

_WIDEST_COLUMN = 60


def device_name(session: "Session") -> str:
    return str(session.device or "numpy")


def print_devices() -> None:
    from claret.runtime.execution.self_tests import backend_for

    found = devices.devices()
    default = devices.best()
    for device in found:
        print(f"{device.id:9} {device.name}{'  (default)' if device == default else ''}")
        size = f"{device.compute_units} compute units, {device.memory / 2**30:.1f} GiB"
        print(f"{'':9} {device.type.upper()}, {size}, {device.platform} {device.driver}")
        if device.problem:
            print(f"{'':9} cannot be used: {device.problem}")
        elif not device.is_simulator:
            for line in _intrinsics(backend_for(device, None)):
                print(f"{'':9} {line}", flush=True)
    print(f"{'cpu':9} numpy {np.__version__}{'' if default else '  (default)'}")
    if all(device.is_simulator for device in found):
        print(f"There is no OpenCL device: {devices.why_no_device()}")
    print_gpus_without_a_driver()


def _intrinsics(backend: "Backend") -> Iterator[str]:
    """A line for each intrinsic. A self-test that is still due runs now."""
    if backend.target.simulated:
        yield f"simulating {os.environ['CLARET_SIMULATE']}"
    served = set()
    for intrinsic in backend.intrinsics():
        if (purpose := (intrinsic.self_test, intrinsic.operands)) in served:
            continue
        if failure := backend.self_test_failure(intrinsic):
            yield f"does not use {intrinsic.name}: {printable(failure)}"
        else:
            served.add(purpose)
            yield f"uses {intrinsic.name}: it passed its self-test"


def print_gpus_without_a_driver() -> None:
    for note in hardware.gpus_without_a_driver(devices.devices()):
        print(note)


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    cells = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    print(f"\n{printable(title)}")
    for row in cells or [["none"]]:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths or [0], strict=True)).rstrip())


def print_outputs(outputs: Mapping[str, Any], with_values: bool) -> None:
    for name, value in outputs.items():
        if isinstance(value, np.ndarray):
            print(f"{name!r}: {'string' if value.dtype.hasobject else value.dtype}{list(value.shape)}")
        else:
            print(f"{name!r}: {'empty' if value is None else f'{len(value)} items'}")
        if with_values and value is not None:
            with np.printoptions(precision=5, threshold=200):
                print(value)
