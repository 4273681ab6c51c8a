"""The few edits that a file may need before it is trained. Most files need none, and are left as they are."""

import functools
from collections.abc import Callable

import onnx
from onnx import helper

from claret.runtime.model.model import Model
from claret.runtime.model.transforms import gradient_stops, merged
from claret.runtime.model.transforms.dynamo_edits import with_parameters_restored
from claret.runtime.model.weights import STATISTIC_INPUTS, final_uses, is_statistic, uses_by_name


def for_training(model: Model, separate_merged: bool | None = None) -> Model:
    """The model in evaluation mode, which a training step overrides, with separate statistics for each BatchNorm.

    Unless `separate_merged` is False, it also has the parameters back that the exporter merged, repeated or dropped.
    """
    if not {op.op_type for op in model.structure.ops}.isdisjoint(("BatchNormalization", "Dropout")):
        model = _edited(model, _leave_training_mode, _unmerge_statistics, _unshare_statistics)
    if gradient_stops.unrecorded_padding_rows(model):
        model = _edited(model, gradient_stops.mark_padding_rows)
    if separate_merged is False:
        return model
    if any(separate_merged or merge.is_accident for merge in merged.find_merges(model)):
        model = _edited(model, functools.partial(_unmerge, everything=bool(separate_merged)))
    return with_parameters_restored(model)


def _edited(model: Model, *edits: Callable[[Model], bool]) -> Model:
    """An edit changes a draft, and says whether there was anything to change."""
    draft = model.draft()
    for edit in edits:
        if edit(draft):
            model = draft = Model(draft.skeleton, draft.payloads)
    return model


def _initializers(model: Model) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for tensor in model.skeleton.graph.initializer}


def _leave_training_mode(draft: Model) -> bool:
    structure = draft.structure
    bodies = [structure.main, *(body for op in structure.ops for body in op.bodies.values())]
    needed = uses_by_name(structure).keys() | {name for body in bodies for name in body.outputs}
    changed, dropped = False, set[str]()
    for op in structure.ops:
        node = op.proto
        if op.op_type == "BatchNormalization" and op.outputs[1:] and needed.isdisjoint(filter(None, op.outputs[1:])):
            dropped.update(op.outputs[1:])
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.CopyFrom(helper.make_attribute("training_mode", 0))
            changed = True
        elif op.op_type == "Dropout" and any(structure.stored[x].array for x in op.inputs[2:] if x in structure.stored):
            del node.input[2 if node.input[1] else 1 :]
            changed = True
    described = draft.skeleton.graph.value_info
    for position in reversed(range(len(described))):
        if described[position].name in dropped:
            del described[position]
    return changed


def _unmerge_statistics(draft: Model) -> bool:
    """A statistic is always separated: a new layer's variance equals its scale, but they cannot train as one."""
    uses, main = uses_by_name(draft.structure), set(draft.structure.main.ops)
    merges = [
        merged.Merge(name, [merged.Part(op.outputs[0]) for op in aliases], is_accident=True)
        for name in _initializers(draft)
        if (aliases := merged.aliases_of(name, uses, main)) and any(map(is_statistic, final_uses(name, uses)))
    ]
    return merged.separate(draft, merges)


def _unshare_statistics(draft: Model) -> bool:
    """Other exporters use the one name everywhere. Only a layer that is applied twice really shares statistics."""
    uses, initializers, fresh = uses_by_name(draft.structure), _initializers(draft), merged.FreshNames(draft)
    renames = [
        (op.proto, position)
        for op in draft.structure.ops
        for position in STATISTIC_INPUTS
        if is_statistic((op, position))
        and position < len(op.inputs)
        and op.inputs[position] == op.proto.input[position] in initializers
        and any(at != position or user.inputs[1:] != op.inputs[1:] for user, at in uses[op.inputs[position]])
    ]
    for node, position in renames:
        shared = node.input[position]
        node.input[position] = fresh.take(shared)
        merged.add_copy(draft.skeleton, initializers[shared], node.input[position])
    return bool(renames)


def _unmerge(draft: Model, everything: bool) -> bool:
    return merged.separate(draft, [merge for merge in merged.find_merges(draft) if everything or merge.is_accident])
