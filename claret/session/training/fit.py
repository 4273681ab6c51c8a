"""The loops over a data set: batching, running means, and the epochs of `fit`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.session.training.callbacks import Callback, Progress
from claret.session.training.metrics import Metric


class History(dict[str, list[float]]):
    """One value for each epoch, under "loss", each metric's name, and those names with "val_" in front."""


@dataclass(frozen=True)
class Dataset:
    inputs: dict[str, Array]
    labels: Array

    def __post_init__(self) -> None:
        if not self.labels.ndim or not len(self.labels):
            raise InputError(f"labels must hold at least one sample, but have the shape {list(self.labels.shape)}")
        for name, array in self.inputs.items():
            if array.ndim and len(array) != len(self.labels):
                raise InputError(
                    f"the input {name!r} has {len(array)} samples, but there are {len(self.labels)} labels"
                )

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array) -> "Dataset":
        """A scalar input is not a sample, and goes whole into every batch."""
        return Dataset({name: x[rows] if x.ndim else x for name, x in self.inputs.items()}, self.labels[rows])


@dataclass(frozen=True)
class BatchResult:
    loss: float
    weight: float  # of this loss in the mean over batches
    output: Array | None


RunBatch = Callable[[Dataset], BatchResult]


def batch_rows(order: Array, batch_size: int, lone_sample_ok: bool = True) -> list[Array]:
    starts = range(batch_size, len(order) - (not lone_sample_ok and batch_size > 1), batch_size)
    return np.split(order, starts)


class Means:
    """The loss and the metrics over the batches so far."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        names = ["loss"]
        for metric in metrics:
            if not isinstance(metric, Metric) or metric.name in names:
                raise InputError(f"metrics must be claret.metrics objects with distinct names, but one is {metric!r}")
            names.append(metric.name)
        self._metrics = metrics
        self._sums = {name: np.zeros(2) for name in names}

    def add(self, result: BatchResult, labels: Array) -> None:
        if result.weight:
            self._sums["loss"] += (result.loss * result.weight, result.weight)
        for metric in self._metrics:
            assert result.output is not None
            self._sums[metric.name] += metric.measure(result.output, labels)

    def values(self) -> dict[str, float]:
        return {name: float(total / count) if count else math.nan for name, (total, count) in self._sums.items()}


def run_epochs(
    step: RunBatch,
    data: Dataset,
    epochs: Iterator[list[Array]],
    progress: Progress,
    metrics: Sequence[Metric],
    callbacks: Sequence[Callback],
    validate: Callable[[], dict[str, float]],
) -> History:
    """`epochs` gives the rows of each batch of each epoch."""

    def tell(event: str) -> bool:
        for callback in callbacks:
            getattr(callback, event)(progress)
        return not progress.stop

    history = History()
    try:
        tell("on_train_begin")
        while progress.epoch < progress.epochs and not progress.stop:
            progress.epoch, progress.step, progress.logs, means = progress.epoch + 1, 0, {}, Means(metrics)
            tell("on_epoch_begin")
            for progress.step, rows in enumerate(next(epochs), 1):
                if progress.stop or not tell("on_step_begin"):
                    break
                batch = data.take(rows)
                means.add(step(batch), batch.labels)
                progress.logs = means.values()
                if not tell("on_step_end"):
                    break
            if progress.logs:
                progress.logs |= {f"val_{name}": value for name, value in validate().items()}
                for name, value in progress.logs.items():
                    history.setdefault(name, []).append(value)
                tell("on_epoch_end")
    finally:
        tell("on_train_end")
    return history
