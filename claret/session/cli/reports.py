"""What the commands print."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from claret.geometry import Array
from claret.runtime.opencl import devices

if TYPE_CHECKING:
    from claret.session.inference import Session


def device_name(session: "Session") -> str:
    return str(session.device or "numpy")


def print_devices() -> None:
    found = devices.devices()
    default = devices.choose("auto") if any(not device.problem for device in found) else None
    for device in found:
        print(f"{device.id:9} {device.name}{'  (default)' if device == default else ''}")
        size = f"{device.compute_units} compute units, {device.memory / 2**30:.1f} GiB"
        print(f"{'':9} {device.type.upper()}, {size}, {device.platform} {device.driver}")
        if device.problem:
            print(f"{'':9} cannot be used: {device.problem}")
    print(f"{'cpu':9} numpy {np.__version__}{'' if default else '  (default)'}")
    if not found:
        print(f"There is no OpenCL device: {devices.why_no_device()}")


def print_outputs(outputs: Mapping[str, Array], with_values: bool) -> None:
    for name, array in outputs.items():
        print(f"{name!r}: {array.dtype}{list(array.shape)}")
        if with_values:
            print(np.array2string(array, precision=5, threshold=200))


def print_fallbacks(session: "Session") -> None:
    """On an OpenCL device, say what ran on numpy all the same."""
    reasons = Counter(record.reason for record in session.placement() if record.device == "cpu")
    for reason, count in reasons.items() if session.device else ():
        print(f"{count} node(s) ran on numpy: {reason}")
