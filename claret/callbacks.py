"""Callbacks for `fit`."""

from claret.session.training.callbacks.base import Callback, Progress, ProgressBar
from claret.session.training.callbacks.monitors import (
    AccuracyMonitor,
    Checkpoint,
    EarlyStopping,
    LossMonitor,
    TimeMonitor,
)
from claret.session.training.callbacks.schedules import CosineLR, LambdaLR, MultiplicativeLR, Schedule, StepLR
from claret.session.training.callbacks.tensorboard import TensorBoard

__all__ = [
    "AccuracyMonitor",
    "Callback",
    "Checkpoint",
    "CosineLR",
    "EarlyStopping",
    "LambdaLR",
    "LossMonitor",
    "MultiplicativeLR",
    "Progress",
    "ProgressBar",
    "Schedule",
    "StepLR",
    "TensorBoard",
    "TimeMonitor",
]
