"""From a session's device options to its engine."""

import os
from collections.abc import Mapping

from claret.errors import DeviceError, InputError, suggest
from claret.runtime.model.model import Model
from claret.runtime.opencl import devices
from claret.runtime.opencl.runtime import Runtime, target_for
from claret.runtime.passes.placement import Pins
from claret.runtime.plan.engine import Engine


def open_engine(request: str | None, kernels: str | None, fallback: bool, pins: Pins) -> Engine:
    family = kernels or os.environ.get("CLARET_KERNELS") or None
    if family not in (None, "cpu", "gpu"):
        raise InputError(f"kernels must be 'cpu' or 'gpu', but is {family!r}")
    request = devices.resolve(request)
    if device := devices.choose(request):
        return Engine(Runtime(device, target_for(device, family)), fallback, pins=pins)
    if request == "cpu":  # numpy by choice is no fallback
        return Engine(None, no_device="device='cpu' was requested", pins=pins)
    if not fallback:
        raise DeviceError(f"fallback=False, but every op would run on numpy: {devices.why_no_device()}")
    return Engine(None, no_device=devices.why_no_device(), pins=pins)


def checked_pins(pins: Pins | None, model: Model) -> Pins:
    if not pins:
        return {}
    if not isinstance(pins, Mapping):
        raise InputError(f"pin must be a dict from node names or op types to devices, but is {type(pins).__name__}")
    known = dict.fromkeys(name for op in model.structure.ops for name in (op.name, op.op_type))
    for name, device in pins.items():
        if name not in known:
            raise InputError(f"pin names {name!r}, but the model has no such node or op type; {suggest(name, known)}")
        if device not in ("opencl", "cpu"):
            raise InputError(f"{name!r} must be pinned to 'opencl' or 'cpu', not {device!r}")
    return dict(pins)
