"""Evaluator: a Session with a loss, in which nothing trains."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from claret.geometry import Array
from claret.runtime.model.model import ModelSource
from claret.session.core.core import SessionCore
from claret.session.core.session import Session
from claret.session.training.fit.batches import Batch, Reader, Samples, Source
from claret.session.training.fit.means import BatchResult, Means
from claret.session.training.losses.standard import Loss
from claret.session.training.metrics.per_sample import Metric
from claret.session.training.optimizers.standard import SGD
from claret.session.training.session import parts_by_output
from claret.session.training.step.learner import Learner

Watch = Callable[[Iterable[Batch | None], int | None], Iterable[Batch | None]]  # of the batches, and their number
Run = Callable[[Mapping[str, Array]], dict[str, Any]]
Recall = Callable[[Run, Mapping[str, Array]], dict[str, Any]]  # runs a batch, unless it has the results already

_LOSS = "\0loss"


class Evaluator(Session):
    """It holds the weights as a `Session` does, and takes its options."""

    def __init__(self, model: ModelSource, loss: Loss, **options: Any) -> None:
        self._core = SessionCore(model, **options)
        try:
            parts = parts_by_output(loss, self._core.model)
            with self._core.using():
                self._learner = Learner(self._core, parts, SGD(), [], 1, None, None)
        except BaseException:
            self.close()
            raise
        self._learner.evaluation_precision = self._core.operands
        labelled = [key for name, (part, _) in parts.items() for key in part.label_names(name)]
        self._reader = Reader(self._core.model, labelled)
        self._first_output = next(iter(parts))

    def evaluate(
        self,
        samples: Samples,
        metrics: Sequence[Metric],
        batch_size: int,
        watch: Watch = lambda batches, _: batches,
        recall: Recall = lambda run, arrays: run(arrays),
    ) -> tuple[dict[str, float], dict[str, Array]]:
        """The loss and the metrics, and the figures of each class."""
        source = Source(self._reader, samples, None, batch_size)
        outputs = tuple(metric.output or self._first_output for metric in metrics)
        means = Means(metrics, outputs)
        result = None
        for batch in watch(source.epoch(), source.steps):
            if batch is not None:
                if result:
                    result = self._recall(recall, batch, outputs, result)
                else:  # only its trace tells how the loss reads the outputs
                    result = self._learner.evaluate(batch, outputs)
                means.sums += means.measure(result, batch)
        return means.values() | means.over_the_set(None), means.by_class()

    def _recall(self, recall: Recall, batch: Batch, outputs: tuple[str, ...], earlier: BatchResult) -> BatchResult:
        def run(_: Mapping[str, Array]) -> dict[str, Any]:
            result = self._learner.evaluate(batch, outputs)
            return {_LOSS: np.array([result.loss, result.weight]), **result.outputs}

        arrays = recall(run, batch.inputs | {f"{name} labels": x for name, x in batch.labels.items()})
        loss, weight = arrays.pop(_LOSS).tolist()
        return BatchResult(loss, weight, arrays, earlier.conventions)
