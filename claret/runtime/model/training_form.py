"""The few edits that a file may need before it is trained. Most files need none, and are left as they are."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from claret.runtime.model.model import Model
from claret.runtime.model.weights import STATISTIC_INPUTS, final_uses, is_statistic, stored_tensors, uses_by_name


def for_training(model: Model) -> Model:
    """The model in evaluation mode, which a training step overrides, with separate statistics for each BatchNorm."""
    if not any(node.op_type in ("BatchNormalization", "Dropout") for node in model.proto.graph.node):
        return model
    proto = model.copy_proto()
    edits = [_leave_training_mode(proto.graph), _unmerge_statistics(proto), _unshare_statistics(proto)]
    return Model(proto) if any(edits) else model


def _leave_training_mode(graph: onnx.GraphProto) -> bool:
    needed = uses_by_name(graph).keys() | {value.name for value in graph.output}
    switches = {name: tensor for name, tensor, _ in stored_tensors(graph)}
    changed, dropped = False, set[str]()
    for node in graph.node:
        if (
            node.op_type == "BatchNormalization"
            and len(node.output) > 1
            and needed.isdisjoint(filter(None, node.output[1:]))
        ):
            dropped.update(node.output[1:])
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0
            changed = True
        elif node.op_type == "Dropout" and any(
            numpy_helper.to_array(switches[name]) for name in node.input[2:] if name in switches
        ):
            del node.input[2 if node.input[1] else 1 :]
            changed = True
    for position in reversed(range(len(graph.value_info))):
        if graph.value_info[position].name in dropped:
            del graph.value_info[position]
    return changed


def _unmerge_statistics(proto: onnx.ModelProto) -> bool:
    """PyTorch's exporter stores equal tensors once, behind Identity nodes: a new layer's scale and variance, say."""
    graph = proto.graph
    uses, initializers = uses_by_name(graph), {tensor.name: tensor for tensor in graph.initializer}
    merged = [
        position
        for position, node in enumerate(graph.node)
        if node.op_type == "Identity"
        and node.input[0] in initializers
        and any(map(is_statistic, final_uses(node.input[0], uses)))
    ]
    for position in reversed(merged):
        _add_copy(proto, initializers[graph.node[position].input[0]], graph.node[position].output[0])
        del graph.node[position]
    return bool(merged)


def _unshare_statistics(proto: onnx.ModelProto) -> bool:
    """Other exporters use the one name everywhere. Only a layer that is applied twice really shares statistics."""
    graph = proto.graph
    uses, initializers = uses_by_name(graph), {tensor.name: tensor for tensor in graph.initializer}
    taken = uses.keys() | initializers.keys() | {name for node in graph.node for name in node.output}
    renames = [
        (node, position)
        for node in graph.node
        for position in STATISTIC_INPUTS
        if is_statistic((node, position))
        and position < len(node.input)
        and node.input[position] in initializers
        and any(at != position or user.input[1:] != node.input[1:] for user, at in uses[node.input[position]])
    ]
    for node, position in renames:
        shared = node.input[position]
        node.input[position] = next(name for n in itertools.count(1) if (name := f"{shared}.{n}") not in taken)
        taken.add(node.input[position])
        _add_copy(proto, initializers[shared], node.input[position])
    return bool(renames)


def _add_copy(proto: onnx.ModelProto, tensor: onnx.TensorProto, name: str) -> None:
    proto.graph.initializer.append(numpy_helper.from_array(np.array(numpy_helper.to_array(tensor)), name))
    if proto.ir_version < 4:  # until then, every initializer had to be an input too
        proto.graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, list(tensor.dims)))
