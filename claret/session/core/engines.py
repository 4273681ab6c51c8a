"""Checks a session's options for its engine, and opens that."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from claret.errors import DeviceError, InputError, suggest
from claret.runtime.execution.encoding import Constants
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.saved_plans import SavedPlans
from claret.runtime.execution.workspace import Workspace
from claret.runtime.opencl import devices
from claret.runtime.opencl.devices import Device
from claret.runtime.opencl.runtime import Runtime
from claret.runtime.plan import TOO_SMALL
from claret.session.core.options import check_choice

if TYPE_CHECKING:
    from claret.cl_kernels.backend import Backend
    from claret.runtime.compiler.passes.placement import Pins
    from claret.runtime.model.model import Model

_BY_CHOICE = "device='cpu' was requested"  # which is no fallback
_MOST_SMALL_BYTES = 1 << 18
_NEVER_SMALL = re.compile("Conv|Pool|LSTM|GRU|RNN|Attention|Loop|Scan|If")

NOT_YET = "\0not yet"  # in place of a device: numpy for graphs that are too small for one, and else DeviceNeededError


def may_wait_for_device(request: str | Device | None, model: Model) -> bool:
    """Whether a session would test a new driver, which takes a second, and then probably run on numpy."""
    if not _is_unasked(request, None) or any(map(_NEVER_SMALL.search, model.op_types)):
        return False
    return sum(raw.size for raw in model.payloads.values()) <= _MOST_SMALL_BYTES and bool(devices.untested(request))


def open_workspace(request: str | Device | None, kernels: str | None, needs_backend: bool = True) -> Workspace:
    """Unless it is needed now, the back end is imported when the first plan is compiled."""
    if request == NOT_YET:
        return Workspace(None, TOO_SMALL)
    if name := kernels or os.environ.get("CLARET_KERNELS") or None:
        from claret.cl_kernels.backends import BACKENDS

        name = check_choice("kernels", name, tuple(BACKENDS))
    if not isinstance(request, Device):
        request = devices.resolve(request)
    if not (device := request if isinstance(request, Device) else devices.choose(request)):
        return Workspace(None, _BY_CHOICE if request == "cpu" else devices.why_no_device())
    open_backend = functools.partial(_open_backend, device, name)
    is_unasked = _is_unasked(request, kernels)
    return Workspace(Runtime(device, open_backend() if needs_backend else open_backend), may_skip_device=is_unasked)


def _is_unasked(request: str | Device | None, kernels: str | None) -> bool:
    """Whether nobody has asked for a device or its kernels, so that numpy may serve in its place."""
    has_kernels = kernels or os.environ.get("CLARET_KERNELS") or os.environ.get("CLARET_SIMULATE")
    return not isinstance(request, Device) and devices.resolve(request) == "auto" and not has_kernels


def _open_backend(device: Device, name: str | None) -> Backend:
    from claret.runtime.execution.self_tests import backend_for

    return backend_for(device, name)


def plans_of(engine: Engine, digest: str, constants: Constants, options: tuple[Any, ...]) -> SavedPlans:
    """`options` are the session's precision, state, max_length, max_batch and kernels."""
    workspace = engine.workspace
    made_from = digest, options, engine.fallback, dict(engine.pins), workspace.no_device, workspace.may_skip_device
    return SavedPlans(made_from, constants, engine.runtime.device if engine.runtime else None)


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
