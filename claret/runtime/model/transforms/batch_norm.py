"""Folds BatchNorm into the layer before it, and puts back the ones that an exporter folded.

Without them a deep network diverges at the usual learning rates. A restored layer starts as the identity.
"""

import functools
import json
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from claret.errors import ModelError
from claret.geometry import Array
from claret.runtime.model.declarations import Role
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.transform import Snapshot, Transform
from claret.runtime.model.weights import walk_back

_METADATA = "claret.batch_norm"
_EPSILON = 1e-5  # the op's default, and PyTorch's
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_LAYERS = (*_CONVOLUTIONS, "Gemm", "MatMul")
_POOLS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean")
_REARRANGEMENTS = ("Cast", "Flatten", "Identity", "Reshape", "Transpose")


@dataclass(frozen=True)
class Layer:
    """A convolution or a Gemm with the BatchNorm after it, as the names of their tensors."""

    weight: str
    bias: str  # empty if there is none
    axis: int  # of the weight's output channels
    unnormalized: str  # between the two
    scale: str
    shift: str
    mean: str
    variance: str
    epsilon: float = _EPSILON

    @property
    def added(self) -> tuple[str, ...]:
        return self.scale, self.shift, self.mean, self.variance

    def identity(self, channels: int) -> dict[str, Array]:
        """The values that a restored BatchNorm has until it is calibrated."""
        values = np.sqrt(1 + self.epsilon), 0, 0, 1
        return {name: np.full(channels, value) for name, value in zip(self.added, values, strict=True)}

    def is_calibrated(self, values: Mapping[str, Array]) -> bool:
        return bool(values[self.mean].any() or (values[self.variance] != 1).any())

    def calibrate(self, values: Mapping[str, Array], mean: Array, variance: Array) -> dict[str, Array]:
        """Values with these statistics, and a scale and a shift that keep the layer's function."""
        factor = self._factor(values)
        shift = values[self.shift] + factor * (mean - values[self.mean])
        return dict(zip(self.added, (factor * np.sqrt(variance + self.epsilon), shift, mean, variance), strict=True))

    def fold_weight(self, values: Mapping[str, Array]) -> Array:
        weight = values[self.weight]
        factor = self._factor(values).astype(weight.dtype)
        groups = len(factor) // weight.shape[self.axis]  # only a ConvTranspose's weight shows them
        along = [-1 if axis == self.axis else 1 for axis in range(weight.ndim)]
        return (weight.reshape(groups, -1, *weight.shape[1:]) * factor.reshape(groups, *along)).reshape(weight.shape)

    def fold_bias(self, values: Mapping[str, Array]) -> Array:
        shift = values[self.shift]
        bias = values[self.bias] if self.bias else np.zeros_like(shift)
        factor = self._factor(values).astype(bias.dtype)
        return np.asarray((bias.astype(float) - values[self.mean]) * factor + shift, bias.dtype)

    def _factor(self, values: Mapping[str, Array]) -> Array:
        return np.asarray(values[self.scale] / np.sqrt(values[self.variance].astype(float) + self.epsilon))


class RestoredBatchNorm(Transform):
    """Restores a layer after each convolution whose weight and bias are among the names in `targets`."""

    def __init__(self, targets: Container[str]) -> None:
        self.targets = targets
        self.layers: list[Layer] = []
        self.may_be_uncalibrated = False

    def apply(self, model: Model) -> Model:
        self.layers = layers_of(model)
        if self.targets and restorable(model, self.targets):
            editor = Editor(model)
            self.layers += [_restore(editor, op) for op in restorable(editor.model, self.targets)]
            record = {"layers": list(map(asdict, self.layers)), "ir_version": model.skeleton.ir_version}
            editor.set_metadata(_METADATA, json.dumps(record))
            model = editor.finish(prune=False)
        self.may_be_uncalibrated = bool(self.layers)
        return model

    def to_file(self, snapshot: Snapshot) -> Snapshot:
        if not self.layers:
            return snapshot
        added = {name for layer in self.layers for name in layer.added}
        weights = {layer.weight: functools.partial(layer.fold_weight, snapshot.values) for layer in self.layers}
        biases = {layer.bias: functools.partial(layer.fold_bias, snapshot.values) for layer in self.layers}

        def remove_layers(model: Model) -> Model:
            editor = Editor(model)
            for layer in self.layers:
                _remove_norm(editor, layer)
            editor.remove_weights(added)
            editor.set_metadata(_METADATA, None)
            editor.model.skeleton.ir_version = json.loads(model.metadata[_METADATA])["ir_version"]
            return editor.finish(prune=False)

        return snapshot.edit(remove_layers, Fetched(weights | biases), added)

    def from_file(self, weights: dict[str, Array], current: Mapping[str, Array]) -> dict[str, Array]:
        """A layer whose convolution gets new weights starts again as the identity."""
        update = dict[str, Array]()
        for layer in self.layers:
            if layer.weight in weights or layer.bias in weights:
                update |= {layer.weight: layer.fold_weight(current), layer.bias: layer.fold_bias(current)}
                update |= layer.identity(len(update[layer.bias]))
                self.may_be_uncalibrated = True
        return update | weights

    def with_parameters(self, trainable: Iterable[str]) -> list[str]:
        """A restored layer trains if and only if its convolution does, since folding it changes that one's weights."""
        added = {name for layer in self.layers for name in layer.added}
        names = dict.fromkeys(name for name in trainable if name not in added)
        training = (layer for layer in self.layers if layer.weight in names and layer.bias in names)
        return [*names, *(name for layer in training for name in (layer.scale, layer.shift))]


def fold_batch_norm(model: Model, keep: Container[str] = ()) -> Model:
    """Fold each BatchNorm that is the only reader of a convolution or a Gemm. What remains keeps its name.

    `keep` has the outputs of layers to leave alone.
    """
    editor = Editor(model)
    values = Fetched.by(model.values, model.weights)
    for layer in _foldable_layers(editor):
        if layer.unnormalized in keep:
            continue
        op = editor.producers[layer.unnormalized]
        inputs = [*op.proto.input, ""][:3]
        folded = [(1, layer.weight, layer.fold_weight(values)), (2, layer.bias, layer.fold_bias(values))]
        for position, name, array in folded:
            array = array.astype(model.weights[layer.weight].dtype)
            if name and editor.uses[name] == [(op, position)]:
                editor.set_weight(name, array)
            else:
                inputs[position] = editor.weight(f"{inputs[position] or layer.shift}.folded", array)
        op.proto.input[:] = inputs
        _remove_norm(editor, layer)
    return editor.finish()


def layers_of(model: Model) -> list[Layer]:
    """The restored layers that a model records."""
    try:
        layers = [Layer(**fields) for fields in json.loads(model.metadata.get(_METADATA, '{"layers": []}'))["layers"]]
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"the model's metadata {_METADATA!r} is damaged: {error}") from error
    return [layer for layer in layers if model.weights.keys() >= {layer.weight, layer.bias, *layer.added}]


def restorable(model: Model, trainable: Container[str]) -> list[Op]:
    """The convolutions that may have had a BatchNorm, and into whose own weight and bias one can be folded.

    That leaves out the last layer, those after a global pool, and those before a normalization.
    """
    ops = model.structure.main.ops
    uses = model.structure.uses
    own_nodes = {name for node in model.skeleton.graph.node if node.op_type in _CONVOLUTIONS for name in node.output}
    hidden = (own_nodes & _before_a_layer(ops)) - _after_global_pool(ops, model)

    def is_normalized(name: str) -> bool:
        return any(
            is_normalized(op.outputs[0]) if op.op_type in _REARRANGEMENTS else "Normalization" in op.op_type
            for op, _ in uses[name]
        )

    return [
        op
        for op in ops
        if op.op_type in _CONVOLUTIONS
        and op.outputs[0] in hidden
        and len(op.inputs) == 3
        and all(name in trainable and len(uses[name]) == 1 for name in op.inputs[1:])
        and (op.op_type == "Conv" or op.attributes.get("group", 1) == 1)
        and not is_normalized(op.outputs[0])
    ]


def _restore(editor: Editor, op: Op) -> Layer:
    _, weight, bias = op.inputs
    stem = weight.removesuffix(".weight")
    names = [editor.name(f"{stem}.bn.{part}") for part in ("weight", "bias", "running_mean", "running_var")]
    unnormalized = editor.name(f"{op.outputs[0]}.unnormalized")
    layer = Layer(weight, bias, _channel_axis(op), unnormalized, names[0], names[1], names[2], names[3])
    stored = editor.model.weights[bias]
    for name, value in layer.identity(stored.shape[0]).items():
        role = Role.PARAMETER if name in (layer.scale, layer.shift) else Role.STATISTIC
        editor.weight(name, value.astype(stored.dtype), exact=True, role=role)
    op.proto.output[0] = unnormalized
    editor.node("BatchNormalization", [unnormalized, *layer.added], op.outputs[0], exact=True)
    editor.put_after(op)
    return layer


def _remove_norm(editor: Editor, layer: Layer) -> None:
    norm, _ = editor.uses[layer.unnormalized][0]
    editor.producers[layer.unnormalized].proto.output[0] = norm.proto.output[0]
    editor.remove(norm)


def _foldable_layers(editor: Editor) -> Iterator[Layer]:
    def source(name: str) -> str:
        """An exporter gives a merged weight its other names by Identity nodes."""
        return walk_back(name, editor.producers, ["Identity"])[0]

    editable = set(editor.ops)
    bodies = [editor.model.structure.main, *(body for op in editor.ops for body in op.bodies.values())]
    returned = {name for body in bodies for name in body.outputs}
    for op in editor.ops:
        if op.op_type not in (*_CONVOLUTIONS, "Gemm") or op.attributes.get("beta", 1) != 1:
            continue
        uses = editor.uses[op.outputs[0]]
        if len(uses) != 1 or op.outputs[0] in returned:
            continue
        norm, _ = uses[0]
        if norm.op_type != "BatchNormalization" or norm not in editable or any(norm.outputs[1:]):
            continue
        if norm.attributes.get("training_mode") or not norm.attributes.get("spatial", 1):
            continue
        weight, bias = map(source, [*op.inputs, ""][1:3])
        scale, shift, mean, variance = map(source, norm.inputs[1:])
        names = set(filter(None, [weight, bias, scale, shift, mean, variance]))
        if names <= editor.model.weights.keys() and returned.isdisjoint(names):
            epsilon = norm.attributes.get("epsilon", _EPSILON)
            yield Layer(weight, bias, _channel_axis(op), op.outputs[0], scale, shift, mean, variance, epsilon)


def _channel_axis(op: Op) -> int:
    return 0 if op.op_type == "Conv" or op.attributes.get("transB") else 1


def _after_global_pool(ops: Iterable[Op], model: Model) -> set[str]:
    """The tensors with one value for each sample and channel, as in a squeeze-and-excitation block."""
    pooled = set[str]()
    for op in ops:
        sources = [name for name in op.reads if name not in model.structure.stored]
        if op.op_type in _POOLS or (sources and pooled.issuperset(sources)):
            pooled.update(op.outputs)
    return pooled


def _before_a_layer(ops: tuple[Op, ...]) -> set[str]:
    feeding = set[str]()
    for op in reversed(ops):
        if op.op_type in _LAYERS or not feeding.isdisjoint(op.outputs):
            feeding.update(op.reads)
    return feeding
