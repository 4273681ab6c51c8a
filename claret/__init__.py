"""Run, fine-tune and export ONNX models on any OpenCL device, with numpy as the fallback."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from claret import callbacks, losses, metrics, onnx_backend, optim
    from claret.errors import ClaretError, DeviceError, InputError, ModelError, NonFiniteError
    from claret.runtime.model.model import Model, load
    from claret.runtime.model.tensors import TensorSpec
    from claret.runtime.opencl.allocator import MemoryUse
    from claret.runtime.opencl.devices import Device, devices
    from claret.runtime.opencl.wrapper import DeviceBuffer, DeviceImage, DeviceKernel, DeviceLimits, OpenCLRuntime
    from claret.runtime.passes.placement import Placement
    from claret.session.custom_ops import CustomKernel, register_op
    from claret.session.inference import Session
    from claret.session.tools.comparison import Comparison, compare
    from claret.session.tools.tuning import Tuning, tune
    from claret.session.training.fit import History
    from claret.session.training.session import TrainSession

__version__ = "0.1.0"

__all__ = [
    "ClaretError", "Comparison", "CustomKernel", "Device", "DeviceBuffer", "DeviceError", "DeviceImage", "DeviceKernel",
    "DeviceLimits", "History", "InputError", "MemoryUse", "Model", "ModelError", "NonFiniteError", "OpenCLRuntime",
    "Placement", "Session", "TensorSpec", "TrainSession", "Tuning", "callbacks", "compare", "devices", "load", "losses",
    "metrics", "onnx_backend", "optim", "register_op", "tune",
]  # fmt: skip

# Names load on first use, because importing onnx alone takes a good part of a second.
_SUBMODULES = ("callbacks", "losses", "metrics", "onnx_backend", "optim")
_HOMES = {
    "errors": ("ClaretError", "DeviceError", "InputError", "ModelError", "NonFiniteError"),
    "runtime.model.model": ("Model", "load"),
    "runtime.model.tensors": ("TensorSpec",),
    "runtime.opencl.allocator": ("MemoryUse",),
    "runtime.opencl.devices": ("Device", "devices"),
    "runtime.opencl.wrapper": ("DeviceBuffer", "DeviceImage", "DeviceKernel", "DeviceLimits", "OpenCLRuntime"),
    "runtime.passes.placement": ("Placement",),
    "session.custom_ops": ("CustomKernel", "register_op"),
    "session.inference": ("Session",),
    "session.tools.comparison": ("Comparison", "compare"),
    "session.tools.tuning": ("Tuning", "tune"),
    "session.training.fit": ("History",),
    "session.training.session": ("TrainSession",),
}

if not TYPE_CHECKING:  # hidden, so that a type checker still reports a misspelt name

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"claret.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"claret.{home}"), name)
        raise AttributeError(f"module 'claret' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
