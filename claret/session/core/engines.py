"""Checks a session's options for its engine, and opens that."""

import os
from collections.abc import Mapping

from claret.cl_kernels.backends import BACKENDS
from claret.errors import DeviceError, InputError, suggest
from claret.runtime.compiler.passes.placement import Pins
from claret.runtime.execution.engine import Engine, Workspace
from claret.runtime.execution.self_tests import backend_for
from claret.runtime.model.model import Model
from claret.runtime.opencl import devices
from claret.runtime.opencl.devices import Device
from claret.runtime.opencl.runtime import Runtime
from claret.session.core.options import check_choice

_BY_CHOICE = "device='cpu' was requested"  # which is no fallback


def open_workspace(request: str | Device | None, kernels: str | None) -> Workspace:
    name = kernels or os.environ.get("CLARET_KERNELS") or None
    name = name and check_choice("kernels", name, tuple(BACKENDS))
    if not isinstance(request, Device):
        request = devices.resolve(request)
    if device := request if isinstance(request, Device) else devices.choose(request):
        return Workspace(Runtime(device, backend_for(device, name)))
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


def check_pairs(pairs: Mapping[str, str], model: Model, in_group: bool) -> None:
    """In a group a session may fill state that only another one reads, as prefill does for decode."""
    if not isinstance(pairs, Mapping):
        raise InputError(f"state must be a dict from input names to output names, but is {type(pairs).__name__}")
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (model.inputs, model.outputs))
    for name, output in pairs.items():
        if name not in inputs and not in_group:
            raise InputError(f"state names the input {name!r}, which the model lacks; {suggest(str(name), inputs)}")
        if output not in outputs:
            raise InputError(
                f"state names the output {output!r}, which the model lacks; {suggest(str(output), outputs)}"
            )
        taken = inputs.get(name, outputs[output])
        made = outputs[output]
        if {taken.kind, made.kind} != {"tensor"} or (taken.dtype != made.dtype and not made.dtype.hasobject):
            raise InputError(
                f"state needs tensors of one type, but {name!r} is {taken.type_text} and {output!r} {made.type_text}"
            )
