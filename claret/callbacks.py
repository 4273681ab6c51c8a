"""Callbacks for `fit`."""

from claret.session.training.callbacks import Callback, Progress, ProgressBar

__all__ = ["Callback", "Progress", "ProgressBar"]
