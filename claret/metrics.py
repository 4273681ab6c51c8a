"""Metrics for `fit` and `evaluate`."""

from claret.session.training.metrics import Accuracy, Metric

__all__ = ["Accuracy", "Metric"]
