"""From a session's device options to its engine."""

import os
from collections.abc import Mapping

from claret.errors import DeviceError, InputError, suggest
from claret.runtime.model.model import Model
from claret.runtime.opencl import devices
from claret.runtime.opencl.devices import Device
from claret.runtime.opencl.runtime import Runtime, target_for
from claret.runtime.passes.placement import Pins
from claret.runtime.plan.engine import Engine, Workspace
from claret.session.options import check_choice

_BY_CHOICE = "device='cpu' was requested"  # which is no fallback


def open_workspace(request: str | Device | None, kernels: str | None) -> Workspace:
    family = kernels or os.environ.get("CLARET_KERNELS") or None
    family = family and check_choice("kernels", family, ("cpu", "gpu"))
    if not isinstance(request, Device):
        request = devices.resolve(request)
    if device := request if isinstance(request, Device) else devices.choose(request):
        return Workspace(Runtime(device, target_for(device, family)))
    return Workspace(None, _BY_CHOICE if request == "cpu" else devices.why_no_device())


def open_engine(workspace: Workspace, fallback: bool, pins: Pins) -> Engine:
    if not fallback and not workspace.runtime and workspace.no_device != _BY_CHOICE:
        raise DeviceError(f"fallback=False, but every op would run on numpy: {workspace.no_device}")
    return Engine(workspace, fallback or not workspace.runtime, pins)


def checked_pins(pins: Pins | None, model: Model) -> Pins:
    if not pins:
        return {}
    if not isinstance(pins, Mapping):
        raise InputError(f"pin must be a dict from node names or op types to devices, but is {type(pins).__name__}")
    known = dict.fromkeys(name for op in model.structure.ops for name in (op.name, op.op_type))
    for name, device in pins.items():
        if name not in known:
            raise InputError(f"pin names {name!r}, but the model has no such node or op type; {suggest(name, known)}")
        if str(device).lower() not in ("opencl", "cpu"):
            raise InputError(f"{name!r} must be pinned to 'opencl' or 'cpu', not {device!r}")
    return {name: device.lower() for name, device in pins.items()}
