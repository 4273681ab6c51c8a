"""Metrics for `fit` and `evaluate`."""

from claret.session.training.metrics.per_sample import Accuracy, Custom, Metric, TopKAccuracy
from claret.session.training.metrics.pixels import IoU, PixelAccuracy
from claret.session.training.metrics.whole_set import AUC, F1, Precision, Recall

__all__ = ["AUC", "F1", "Accuracy", "Custom", "IoU", "Metric", "PixelAccuracy", "Precision", "Recall", "TopKAccuracy"]
