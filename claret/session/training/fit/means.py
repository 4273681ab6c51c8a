"""The loss and the metrics over the batches so far."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from claret.geometry import Array
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.batches import Batch
from claret.session.training.losses.labels import Convention
from claret.session.training.metrics.per_sample import Metric


@dataclass(frozen=True)
class BatchResult:
    loss: float
    weight: float  # of this loss in the mean over batches
    outputs: Mapping[str, Array]
    conventions: Mapping[str, Convention]  # by output


class Means:
    """`outputs` names the output that each metric looks at."""

    def __init__(self, metrics: Sequence[Metric], outputs: Sequence[str]) -> None:
        self._metrics = list(zip(metrics, outputs, strict=True))
        self._kept: list[list[tuple[Array, Array]]] = [[] for _ in metrics]
        self.sums = np.zeros((1 + len(metrics), 2))

    def clear(self) -> None:
        self.sums[:] = 0
        self._kept = [[] for _ in self._metrics]

    def measure(self, result: BatchResult, batch: Batch) -> Array:
        sums = np.zeros_like(self.sums)
        if result.weight:
            sums[0] = result.loss * result.weight, result.weight
        for at, (unbound, output) in enumerate(self._metrics):
            metric = unbound.under(result.conventions.get(output, Convention()))
            self._metrics[at] = metric, output
            labels = batch.labels.get(output, np.zeros(0)) if batch.references is None else batch.references
            given = result.outputs[output], labels
            sums[at + 1] = metric.measure(*given)
            if kept := metric.keep(*given, self._kept[at]):
                self._kept[at].append(kept)
        return sums

    def values(self) -> dict[str, float]:
        """The means so far, without the metrics that only the whole set can give."""
        names = ["loss", *(metric.name for metric, _ in self._metrics)]
        shown = zip(names, self.sums, [[], *self._kept], strict=True)
        return {
            name: float(total / count) if count else math.nan
            for name, (total, count), kept in shown
            if count or not kept
        }

    def by_class(self) -> dict[str, Array]:
        """The figures of each class, from the metrics that have such."""
        figures: dict[str, Array] = {}
        for (metric, _), kept in zip(self._metrics, self._kept, strict=True):
            if joined := _join(kept):
                figures |= metric.by_class(*joined)
        return figures

    def over_the_set(self, ranks: ProcessGroup | None) -> dict[str, float]:
        values = {}
        for (metric, _), kept in zip(self._metrics, self._kept, strict=True):
            parts = [part for own in ranks.gather_objects(kept) for part in own] if ranks else kept
            if joined := _join(parts):
                values[metric.name] = metric.compute(*joined)
        return values


def _join(parts: list[tuple[Array, Array]]) -> list[Array]:
    """What a metric has kept of all batches; nothing if their shapes differ."""
    is_even = len({(x.shape[1:], y.shape[1:]) for x, y in parts}) == 1
    return list(map(np.concatenate, zip(*parts, strict=True))) if is_even else []
