"""Puts back the BatchNorm layers that an exporter folded into convolutions, and folds them away again.

Without them a deep network diverges at the usual learning rates. A restored layer starts as the identity.
"""

import json
from collections.abc import Container, Iterable, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched, copied
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import uses_by_name

_METADATA = "claret.batch_norm"
_EPSILON = 1e-5  # the op's default, and PyTorch's
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_LAYERS = (*_CONVOLUTIONS, "Gemm", "MatMul")
_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean")
_REARRANGEMENTS = ("Cast", "Flatten", "Identity", "Reshape", "Transpose")


@dataclass(frozen=True)
class Layer:
    """A convolution with a restored BatchNorm, as the names of their tensors."""

    weight: str
    bias: str
    axis: int  # of the weight's output channels
    unnormalized: str  # between the two
    scale: str
    shift: str
    mean: str
    variance: str

    @property
    def added(self) -> tuple[str, ...]:
        return self.scale, self.shift, self.mean, self.variance

    def identity(self, channels: int) -> dict[str, Array]:
        """The values that it has until it is calibrated."""
        values = np.sqrt(1 + _EPSILON), 0, 0, 1
        return {name: np.full(channels, value) for name, value in zip(self.added, values, strict=True)}

    def is_calibrated(self, values: Mapping[str, Array]) -> bool:
        return bool(values[self.mean].any() or (values[self.variance] != 1).any())

    def calibrated(self, values: Mapping[str, Array], mean: Array, variance: Array) -> dict[str, Array]:
        """Values with these statistics, and a scale and a shift that keep the layer's function."""
        factor = self._factor(values)
        shift = values[self.shift] + factor * (mean - values[self.mean])
        return dict(zip(self.added, (factor * np.sqrt(variance + _EPSILON), shift, mean, variance), strict=True))

    def folded(self, values: Mapping[str, Array]) -> dict[str, Array]:
        factor, weight = self._factor(values).astype(values[self.weight].dtype), values[self.weight]
        others = [axis for axis in range(weight.ndim) if axis != self.axis]
        bias = (values[self.bias].astype(float) - values[self.mean]) * factor + values[self.shift]
        return {self.weight: weight * np.expand_dims(factor, others), self.bias: bias.astype(values[self.bias].dtype)}

    def _factor(self, values: Mapping[str, Array]) -> Array:
        return np.asarray(values[self.scale] / np.sqrt(values[self.variance].astype(float) + _EPSILON))


def layers_of(model: Model) -> list[Layer]:
    try:
        layers = [Layer(**fields) for fields in json.loads(model.metadata.get(_METADATA, '{"layers": []}'))["layers"]]
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"the model's metadata {_METADATA!r} is damaged: {error}") from error
    return [layer for layer in layers if model.weights.keys() >= {layer.weight, layer.bias, *layer.added}]


def restorable(model: Model, trainable: Container[str]) -> list[Op]:
    """The convolutions that may have had a BatchNorm, and into whose own weight and bias one can be folded.

    That leaves out the last layer, those after a global pool, and those before a normalization.
    """
    ops, uses = model.structure.main.ops, uses_by_name(model.structure)
    own_nodes = {name for node in model.skeleton.graph.node if node.op_type in _CONVOLUTIONS for name in node.output}
    pooled, feeding = _pooled(ops, model), _feeding_a_layer(ops)

    def is_normalized(name: str) -> bool:
        return any(
            is_normalized(op.outputs[0]) if op.op_type in _REARRANGEMENTS else "Normalization" in op.op_type
            for op, _ in uses[name]
        )

    return [
        op
        for op in ops
        if op.op_type in _CONVOLUTIONS
        and op.outputs[0] in own_nodes & feeding
        and op.outputs[0] not in pooled
        and len(op.inputs) == 3
        and all(name in trainable and len(uses[name]) == 1 for name in op.inputs[1:])
        and (op.op_type == "Conv" or op.attributes.get("group", 1) == 1)
        and not is_normalized(op.outputs[0])
    ]


def restore(model: Model, trainable: Container[str]) -> Model:
    editor, layers = Editor(model), layers_of(model)
    for op in restorable(editor.model, trainable):
        _, weight, bias = op.inputs
        result, stem, stored = op.outputs[0], weight.removesuffix(".weight"), model.weights[bias]
        names = (editor.name(f"{stem}.bn.{part}") for part in ("weight", "bias", "running_mean", "running_var"))
        layer = Layer(weight, bias, int(op.op_type == "ConvTranspose"), editor.name(f"{result}.unnormalized"), *names)
        for name, value in layer.identity(stored.shape[0]).items():
            editor.weight(name, value.astype(stored.dtype), exact=True)
        op.proto.output[0] = layer.unnormalized
        editor.node("BatchNormalization", [layer.unnormalized, *layer.added], result, exact=True)
        editor.put_after(op)
        layers.append(layer)
    if layers == layers_of(model):
        return model
    record = {"layers": list(map(asdict, layers)), "ir_version": model.skeleton.ir_version}
    return editor.finish(prune=False).with_metadata({_METADATA: json.dumps(record)})


def with_parameters(trainable: Iterable[str], layers: list[Layer]) -> list[str]:
    """A restored layer trains if and only if its convolution does, since folding it changes that one's weights."""
    added = {name for layer in layers for name in layer.added}
    names = dict.fromkeys(name for name in trainable if name not in added)
    return [*names, *(x for y in layers if {y.weight, y.bias} <= names.keys() for x in (y.scale, y.shift))]


def fold_weights(layers: list[Layer], values: Mapping[str, Array]) -> Fetched:
    """The weights of the model without the layers."""
    owners = {name: layer for layer in layers for name in (layer.weight, layer.bias)}
    added = {name for layer in layers for name in layer.added}

    def folded(name: str) -> Array:
        return owners[name].folded(values)[name] if name in owners else values[name]

    return Fetched.by(folded, (name for name in values if name not in added))


def fold(model: Model, values: Mapping[str, Array]) -> tuple[Model, Fetched]:
    """The graph that `restore` was given, and its weights."""
    layers, skeleton = layers_of(model), copied(model.skeleton)
    graph, added = skeleton.graph, {name for layer in layers for name in layer.added}
    results = {node.input[0]: node.output[0] for node in graph.node if not added.isdisjoint(node.input)}
    keep_only(graph.node, lambda node: added.isdisjoint(node.input))
    for node in graph.node:
        node.output[:] = [results.get(name, name) for name in node.output]
    keep_only(graph.initializer, lambda tensor: tensor.name not in added)
    keep_only(skeleton.metadata_props, lambda entry: entry.key != _METADATA)
    skeleton.ir_version = json.loads(model.metadata[_METADATA])["ir_version"]
    folded = fold_weights(layers, values)
    changed = Fetched.by(folded.__getitem__, (name for layer in layers for name in (layer.weight, layer.bias)))
    return Model(skeleton, model.payloads).with_weights(changed), folded


def _pooled(ops: Iterable[Op], model: Model) -> set[str]:
    """The tensors with one value for each sample and channel, as in a squeeze-and-excitation block."""
    pooled = set[str]()
    for op in ops:
        sources = [name for name in op.reads if name not in model.structure.stored]
        if op.op_type in _POOLS or (sources and pooled.issuperset(sources)):
            pooled.update(op.outputs)
    return pooled


def _feeding_a_layer(ops: tuple[Op, ...]) -> set[str]:
    feeding = set[str]()
    for op in reversed(ops):
        if op.op_type in _LAYERS or not feeding.isdisjoint(op.outputs):
            feeding.update(op.reads)
    return feeding
