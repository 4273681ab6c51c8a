"""Measures the statistics of restored BatchNorm layers, so that they are near the identity in a training step too."""

import functools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from claret.errors import NonFiniteError
from claret.geometry import Array
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import Probe
from claret.runtime.lowering.context import Context, Watcher
from claret.runtime.lowering.values import Value
from claret.runtime.model.transforms.batch_norm import Layer, RestoredBatchNorm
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


def calibrate(
    core: SessionCore,
    restored: RestoredBatchNorm,
    trainable: Container[str],
    batches: Iterable[Batch | None],
    ranks: ProcessGroup | None,
) -> None:
    """Give the statistics of these batches to the layers that train and have none yet."""
    layers = [layer for layer in restored.layers if layer.scale in trainable]
    with core.using():
        values = {name: core.weights.copy_of(name) for layer in layers for name in layer.added}
    sums = {layer: np.zeros((3, len(values[layer.mean]))) for layer in layers if not layer.is_calibrated(values)}
    for batch in batches if sums else ():
        if batch is not None:
            _add_moments(core, batch, sums)
    update = dict[str, Array]()
    for layer, own in sums.items():
        count, total, squares = ranks.total(own) if ranks else own
        if not np.isfinite(squares).all():
            raise NonFiniteError(f"{layer.unnormalized!r} is NaN or infinite; check the data for such values")
        mean = total / count
        update |= layer.calibrate(values, mean, np.maximum(squares / count - mean**2, 0))
    core.update_weights(update)
    restored.may_be_uncalibrated = False


def _add_moments(core: SessionCore, batch: Batch, sums: dict[Layer, Array]) -> None:
    """Add to the count, the sum and the sum of squares of each channel."""
    arrays = prepare_inputs(core.model, batch.inputs)
    names = frozenset(layer.unnormalized for layer in sums)
    results = core.replay(("moments", names), functools.partial(_trace, core, names, arrays), arrays)
    for layer, own in sums.items():
        mean, variance = (results[f"{layer.unnormalized}/{part}"].astype(float) for part in ("mean", "variance"))
        own += len(next(iter(arrays.values()))) * np.stack([np.ones_like(mean), mean, variance + mean**2])


def _trace(core: SessionCore, names: frozenset[str], arrays: Mapping[str, Array], probe: Probe) -> ir.Graph:
    collector = _Collector(names)
    context, _, _ = core.trace(probe, arrays, None, lambda: [collector])
    results = dict[str, Node]()
    for name, x in collector.tensors.items():
        mean, variance = ir.moments(x, (0, *range(2, x.ndim)))
        results[f"{name}/mean"] = ir.reshape(mean, x.shape[1:2])
        results[f"{name}/variance"] = ir.reshape(variance, x.shape[1:2])
    return context.graph(results, volatile=frozenset(core.weights.names))
