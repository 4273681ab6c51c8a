"""A session's restored BatchNorm layers: measuring their statistics, and keeping them behind the file's names."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from claret.errors import NonFiniteError
from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import Probe
from claret.runtime.lowering.context import Context, Watcher
from claret.runtime.lowering.values import Value
from claret.runtime.model.transforms import batch_norm
from claret.runtime.model.transforms.batch_norm import Layer
from claret.session.core.arrays import prepare_inputs
from claret.session.core.core import SessionCore
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.batches import Batch

CALIBRATION_SAMPLES = 128


@dataclass
class _Collector(Watcher):
    wanted: frozenset[str]
    tensors: dict[str, Node] = field(default_factory=dict)

    def after(self, context: Context, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        if (name := context.node.outputs[0]) in self.wanted and isinstance(outputs[0], Node):
            self.tensors[name] = outputs[0]
        return outputs


class RestoredLayers:
    def __init__(
        self, core: SessionCore, layers: list[Layer], trainable: Iterable[str], ranks: ProcessGroup | None
    ) -> None:
        self.layers, self._core, self._ranks = layers, core, ranks
        names = set(trainable)
        self._training = [layer for layer in layers if layer.scale in names]
        self.may_be_uncalibrated = bool(self._training)

    def calibrate(self, batches: Iterable[Batch | None]) -> None:
        """Give the new layers these batches' statistics, so that they are near the identity in a training step too."""
        if not self.may_be_uncalibrated:
            return
        values = self._values(name for layer in self._training for name in layer.added)
        if new := [layer for layer in self._training if not layer.is_calibrated(values)]:
            sums = {layer: np.zeros((3, len(values[layer.mean]))) for layer in new}
            for batch in (batch for batch in batches if batch is not None):
                self._add_moments(batch, sums)
            calibrated = dict[str, Array]()
            for layer, own in sums.items():
                count, total, squares = self._ranks.total(own) if self._ranks else own
                if not np.isfinite(squares).all():
                    raise NonFiniteError(f"{layer.unnormalized!r} is NaN or infinite; check the data for such values")
                mean = total / count
                calibrated |= layer.calibrated(values, mean, np.maximum(squares / count - mean**2, 0))
            self._core.update_weights(calibrated)
        self.may_be_uncalibrated = False

    def unfolded(self, weights: Mapping[str, Array]) -> dict[str, Array]:
        """The update that makes these the folded weights: each layer concerned starts again as the identity."""
        update = dict[str, Array]()
        for layer in self.layers:
            if layer.weight in weights or layer.bias in weights:
                values = self._values([layer.weight, layer.bias, *layer.added])
                update |= dict(batch_norm.fold_weights([layer], values)) | layer.identity(len(values[layer.bias]))
                self.may_be_uncalibrated = True
        return update | dict(weights)

    def _values(self, names: Iterable[str]) -> dict[str, Array]:
        with self._core.using():
            return {name: self._core.weights.copy_of(name) for name in names}

    def _add_moments(self, batch: Batch, sums: dict[Layer, Array]) -> None:
        """The count, the sum and the sum of squares of each channel."""
        arrays, names = prepare_inputs(self._core.model, batch.inputs), frozenset(x.unnormalized for x in sums)
        results = self._core.replay(("moments", names), functools.partial(self._trace, names, arrays), arrays)
        for layer, own in sums.items():
            mean, variance = (results[f"{layer.unnormalized}/{part}"].astype(float) for part in ("mean", "variance"))
            own += len(next(iter(arrays.values()))) * np.stack([np.ones_like(mean), mean, variance + mean**2])

    def _trace(self, names: frozenset[str], arrays: Mapping[str, Array], probe: Probe) -> ir.Graph:
        collector, results = _Collector(names), dict[str, Node]()
        context, _, _ = self._core.trace(probe, arrays, None, lambda: [collector])
        for name, x in collector.tensors.items():
            mean, variance = ir.moments(x, (0, *range(2, x.ndim)))
            results |= {f"{name}/mean": ir.reshape(mean, x.shape[1:2])}
            results |= {f"{name}/variance": ir.reshape(variance, x.shape[1:2])}
        return context.graph(results, volatile=frozenset(self._core.weights.names))
