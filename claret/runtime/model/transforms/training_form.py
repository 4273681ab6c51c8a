"""The few edits that a file may need before it is trained. Most files need none, and are left as they are."""

from collections.abc import Mapping

import numpy as np
from onnx import helper

from claret.geometry import Array
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.dynamo_edits import restore_parameters
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.gradient_stops import mark_padding_rows
from claret.runtime.model.transforms.merged import Merge, Part, aliases_of, find_merges, names_for_copies, separate
from claret.runtime.model.transforms.transform import Transform
from claret.runtime.model.weights import Role, final_uses, is_statistic


class TrainingForm(Transform):
    """Makes the edits of `for_training`. An export keeps them, since weights that have trained apart stay apart."""

    def __init__(self, separate_merged: bool | None) -> None:
        self._separate_merged = separate_merged

    def apply(self, model: Model) -> Model:
        result = for_training(model, self._separate_merged)
        self.merges = find_merges(model)
        self._names = {name for name, weight in model.weights.items() if weight.role is not Role.CONSTANT}
        self._copies = {x.name: merge.name for merge in self.merges for x in merge.parts if x.name in result.weights}
        exponentials = (op for op in result.structure.ops if op.op_type == "Exp" and op.outputs[0] in self._names)
        self._logarithms = {op.outputs[0]: op.inputs[0] for op in exponentials}
        return result

    def from_file(self, weights: dict[str, Array], current: Mapping[str, Array]) -> dict[str, Array]:
        weights = dict(weights)
        if weights.keys() == self._names:  # as a Session on the file gives them, where one tensor serves every layer
            weights |= {copy: weights[name] for copy, name in self._copies.items() if name in weights}
        for name in self._logarithms.keys() & weights.keys():
            weights[self._logarithms[name]] = np.log(weights.pop(name))
        return weights


def for_training(model: Model, separate_merged: bool | None = None) -> Model:
    """The model in evaluation mode, which a training step overrides, with separate statistics for each BatchNorm.

    Unless `separate_merged` is False, it also has the parameters back that the exporter merged, repeated or dropped.
    """
    model = _leave_training_mode(model)
    model = separate(model, _aliased_statistics)
    model = separate(model, _shared_statistics)
    model = mark_padding_rows(model)
    if separate_merged is False:
        return model
    model = separate(model, lambda model: [x for x in find_merges(model) if separate_merged or x.is_accident])
    return restore_parameters(model)


def _leave_training_mode(model: Model) -> Model:
    if not _ops_in_training_mode(model):
        return model
    editor = Editor(model)
    dropped = set[str]()
    for op in _ops_in_training_mode(editor.model):
        node = op.proto
        if op.op_type == "Dropout":
            del node.input[2 if node.input[1] else 1 :]
            continue
        dropped.update(op.outputs[1:])
        del node.output[1:]
        for attribute in node.attribute:
            if attribute.name == "training_mode":
                attribute.CopyFrom(helper.make_attribute("training_mode", 0))
    keep_only(editor.graph.value_info, lambda value: value.name not in dropped)
    return editor.finish(prune=False)


def _ops_in_training_mode(model: Model) -> list[Op]:
    """The ops that were exported for training, except a BatchNorm whose new statistics are read."""
    structure = model.structure
    bodies = [structure.main, *(body for op in structure.ops for body in op.bodies.values())]
    needed = structure.uses.keys() | {name for body in bodies for name in body.outputs}

    def is_training(op: Op) -> bool:
        if op.op_type == "Dropout":
            return any(structure.stored[name].array for name in op.inputs[2:] if name in structure.stored)
        is_norm = op.op_type == "BatchNormalization"
        return is_norm and len(op.outputs) > 1 and needed.isdisjoint(filter(None, op.outputs[1:]))

    return list(filter(is_training, structure.ops))


def _aliased_statistics(model: Model) -> list[Merge]:
    """A statistic is always separated: a new layer's variance equals its scale, but they cannot train as one."""
    uses = model.structure.uses
    main = set(model.structure.main.ops)
    return [
        Merge(tensor.name, [Part(op.outputs[0]) for op in aliases], is_accident=True)
        for tensor in model.skeleton.graph.initializer
        if (aliases := aliases_of(tensor.name, uses, main)) and any(map(is_statistic, final_uses(tensor.name, uses)))
    ]


def _shared_statistics(model: Model) -> list[Merge]:
    """Other exporters use the one name everywhere. Only a layer that is applied twice really shares statistics."""
    uses = model.structure.uses
    initializers = {tensor.name for tensor in model.skeleton.graph.initializer}
    fresh = names_for_copies(model)
    return [
        Merge(name, [Part(fresh.take(name), [(op, position)])], is_accident=True)
        for op in model.structure.ops
        for position, name in enumerate(op.inputs)
        if is_statistic((op, position))
        and name == op.proto.input[position] in initializers
        and any(at != position or user.inputs[1:] != op.inputs[1:] for user, at in uses[name])
    ]
