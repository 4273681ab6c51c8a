"""The few edits that a file may need before it is trained. Most files need none, and are left as they are."""

import functools
import itertools
from collections import defaultdict

import onnx
from onnx import helper

from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.weights import STATISTIC_INPUTS, final_uses, is_statistic, uses_by_name


def for_training(model: Model, separate_merged: bool = False) -> Model:
    """The model in evaluation mode, which a training step overrides, with separate statistics for each BatchNorm."""
    kinds = {op.op_type for op in model.structure.ops}
    if not separate_merged and kinds.isdisjoint(("BatchNormalization", "Dropout")):
        return model
    draft = model.draft()
    for edit in _leave_training_mode, functools.partial(_unmerge, everything=separate_merged), _unshare_statistics:
        if edit(draft):
            model = draft = Model(draft.skeleton, draft.payloads)
    return model


def merged_weights(model: Model) -> dict[str, list[str]]:
    """PyTorch's exporter stores equal tensors once, behind Identity nodes. For each such tensor: its other names."""
    aliases = defaultdict(list)
    for op in _aliasing_ops(model):
        aliases[op.inputs[0]].append(op.outputs[0])
    return dict(aliases)


def _aliasing_ops(model: Model) -> list[Op]:
    """An Identity in front of a tensor's only use merges nothing."""
    uses, initializers = uses_by_name(model.structure), _initializers(model)
    return [
        op
        for op in model.structure.main.ops
        if op.op_type == op.proto.op_type == "Identity"
        and op.inputs[0] in initializers.keys() & model.weights.keys()
        and op.proto.output[:] == list(op.outputs)  # not inside a function
        and len(uses[op.inputs[0]]) > 1
    ]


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


def _unmerge(draft: Model, everything: bool) -> bool:
    """A statistic is always separated: a new layer's variance equals its scale, but they cannot train as one."""
    uses, initializers, nodes = uses_by_name(draft.structure), _initializers(draft), draft.skeleton.graph.node
    sources = {
        op.outputs[0]: op.inputs[0]
        for op in _aliasing_ops(draft)
        if everything or any(map(is_statistic, final_uses(op.inputs[0], uses)))
    }
    for alias, source in sources.items():
        _add_copy(draft.skeleton, initializers[source], alias)
    for position in reversed(range(len(nodes))):
        if not sources.keys().isdisjoint(nodes[position].output):
            del nodes[position]
    return bool(sources)


def _unshare_statistics(draft: Model) -> bool:
    """Other exporters use the one name everywhere. Only a layer that is applied twice really shares statistics."""
    uses, initializers = uses_by_name(draft.structure), _initializers(draft)
    taken = uses.keys() | draft.structure.stored.keys() | {name for op in draft.structure.ops for name in op.outputs}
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
        node.input[position] = next(name for n in itertools.count(1) if (name := f"{shared}.{n}") not in taken)
        taken.add(node.input[position])
        _add_copy(draft.skeleton, initializers[shared], node.input[position])
    return bool(renames)


def _add_copy(proto: onnx.ModelProto, tensor: onnx.TensorProto, name: str) -> None:
    proto.graph.initializer.append(tensor)
    proto.graph.initializer[-1].name = name
    if proto.ir_version < 4:  # until then, every initializer had to be an input too
        proto.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, list(tensor.dims)))
