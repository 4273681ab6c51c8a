"""Metrics for `fit` and `evaluate`."""

from claret.session.training.metrics import Accuracy, Custom, Metric, TopKAccuracy

__all__ = ["Accuracy", "Custom", "Metric", "TopKAccuracy"]
