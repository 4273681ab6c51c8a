"""What the commands print."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from claret.runtime.opencl import devices

if TYPE_CHECKING:
    from claret.session.inference import Session

_WIDEST_COLUMN = 60


def device_name(session: "Session") -> str:
    return str(session.device or "numpy")


def print_devices() -> None:
    found = devices.devices()
    default = devices.choose("auto") if any(not (device.is_simulator or device.problem) for device in found) else None
    for device in found:
        print(f"{device.id:9} {device.name}{'  (default)' if device == default else ''}")
        size = f"{device.compute_units} compute units, {device.memory / 2**30:.1f} GiB"
        print(f"{'':9} {device.type.upper()}, {size}, {device.platform} {device.driver}")
        if device.problem:
            print(f"{'':9} cannot be used: {device.problem}")
    print(f"{'cpu':9} numpy {np.__version__}{'' if default else '  (default)'}")
    if not found:
        print(f"There is no OpenCL device: {devices.why_no_device()}")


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


def print_fallbacks(session: "Session") -> None:
    """On an OpenCL device, say what ran on numpy all the same."""
    reasons = Counter(record.reason for record in session.placement() if record.device == "cpu")
    for reason, count in reasons.items() if session.device else ():
        print(f"{count} node(s) ran on numpy: {reason}")
