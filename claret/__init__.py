"""Run, fine-tune and export ONNX models on any OpenCL device, with numpy as the fallback."""

import importlib
from typing import TYPE_CHECKING

from claret import source_code  # noqa: F401 - it notes the time of this import

if TYPE_CHECKING:
    from claret import callbacks, data, limits, losses, metrics, nn, onnx_backend, optim, speech, text
    from claret.errors import ClaretError, DeviceError, InputError, ModelError, NonFiniteError
    from claret.runtime.model.model import Model, load
    from claret.runtime.model.tensors import TensorSpec
    from claret.runtime.opencl.allocator import MemoryUse
    from claret.runtime.opencl.devices import Device, devices
    from claret.runtime.opencl.resident import DeviceArray
    from claret.runtime.opencl.wrapper import DeviceBuffer, DeviceImage, DeviceKernel, DeviceLimits, OpenCLRuntime
    from claret.runtime.plan import Placement
    from claret.runtime.timeline import Span, Timeline
    from claret.session.core.dumps import Dump
    from claret.session.core.group import Group
    from claret.session.core.observing import Handle, NodeEvent
    from claret.session.core.session import Session
    from claret.session.debugging.comparison import Comparison, compare
    from claret.session.debugging.tuning import Tuning, tune
    from claret.session.nn.custom_ops import CustomKernel, register_op
    from claret.session.quantization.profile import Profile, calibrate
    from claret.session.quantization.quantizer import quantize
    from claret.session.serving.optimization import optimize
    from claret.session.serving.runner import Runner
    from claret.session.tasks.answering import run
    from claret.session.tasks.answers import Answers
    from claret.session.tasks.evaluation import evaluate
    from claret.session.tasks.job import train
    from claret.session.tasks.options import TrainOptions
    from claret.session.tasks.report import Report
    from claret.session.training.distributed import RankFailedError
    from claret.session.training.fit.batches import Samples
    from claret.session.training.fit.history import History
    from claret.session.training.lora import LoRA
    from claret.session.training.session import TrainSession

__version__ = "0.1.0"

__all__ = [
    "Answers", "ClaretError", "Comparison", "CustomKernel", "Device", "DeviceArray", "DeviceBuffer", "DeviceError",
    "DeviceImage", "DeviceKernel", "DeviceLimits", "Dump", "Group", "Handle", "History", "InputError", "LoRA",
    "MemoryUse", "Model", "ModelError", "NodeEvent", "NonFiniteError", "OpenCLRuntime", "Placement", "Profile",
    "RankFailedError", "Report", "Runner", "Samples", "Session", "Span", "TensorSpec", "Timeline", "TrainOptions",
    "TrainSession", "Tuning", "calibrate", "callbacks", "compare", "data", "devices", "evaluate", "limits", "load",
    "losses", "metrics", "nn", "onnx_backend", "optim", "optimize", "quantize", "register_op", "run", "speech",
    "text", "train", "tune",
]  # fmt: skip

# Names load on first use, because importing onnx alone takes a good part of a second.
_SUBMODULES = ("callbacks", "data", "limits", "losses", "metrics", "nn", "onnx_backend", "optim", "speech", "text")
_HOMES = {
    "errors": ("ClaretError", "DeviceError", "InputError", "ModelError", "NonFiniteError"),
    "runtime.model.model": ("Model", "load"),
    "runtime.model.tensors": ("TensorSpec",),
    "runtime.opencl.allocator": ("MemoryUse",),
    "runtime.opencl.devices": ("Device", "devices"),
    "runtime.opencl.resident": ("DeviceArray",),
    "runtime.opencl.wrapper": ("DeviceBuffer", "DeviceImage", "DeviceKernel", "DeviceLimits", "OpenCLRuntime"),
    "runtime.plan": ("Placement",),
    "runtime.timeline": ("Span", "Timeline"),
    "session.nn.custom_ops": ("CustomKernel", "register_op"),
    "session.core.dumps": ("Dump",),
    "session.core.group": ("Group",),
    "session.core.session": ("Session",),
    "session.core.observing": ("Handle", "NodeEvent"),
    "session.quantization.profile": ("Profile", "calibrate"),
    "session.quantization.quantizer": ("quantize",),
    "session.serving.runner": ("Runner",),
    "session.debugging.comparison": ("Comparison", "compare"),
    "session.serving.optimization": ("optimize",),
    "session.debugging.tuning": ("Tuning", "tune"),
    "session.tasks.answering": ("run",),
    "session.tasks.answers": ("Answers",),
    "session.tasks.evaluation": ("evaluate",),
    "session.tasks.job": ("train",),
    "session.tasks.report": ("Report",),
    "session.tasks.options": ("TrainOptions",),
    "session.training.fit.batches": ("Samples",),
    "session.training.fit.history": ("History",),
    "session.training.lora": ("LoRA",),
    "session.training.session": ("TrainSession",),
    "session.training.distributed": ("RankFailedError",),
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
