"""Callbacks for `fit`."""

from claret.session.training.callbacks import Callback, Progress, ProgressBar
from claret.session.training.monitors import AccuracyMonitor, Checkpoint, EarlyStopping, LossMonitor, TimeMonitor
from claret.session.training.schedules import CosineLR, LambdaLR, MultiplicativeLR, Schedule, StepLR
from claret.session.training.tensorboard import TensorBoard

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
