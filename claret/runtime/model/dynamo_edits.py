"""Undoes two optimizations of PyTorch's dynamo exporter that keep a model's results but change how it learns."""

import re

import numpy as np
from onnx import helper, numpy_helper

from claret.geometry import Array
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.merged import FreshNames
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.torch_record import TorchRecord, argument_of, note_sources
from claret.runtime.model.value_patterns import is_uniform, stored_values
from claret.runtime.model.weights import Role, uses_by_name

_REPEATING = re.compile(r"(expand|repeat)(_\d+)?")


def with_parameters_restored(model: Model) -> Model:
    if not (record := TorchRecord(model.skeleton.graph)):
        return model
    if not _dropped_biases(model, record) and not _repeated_parameters(model, record):
        return model
    draft = model.draft()
    _restore_biases(draft, record)
    _store_once(draft, record)
    return draft.rebuilt()


def _dropped_biases(model: Model, record: TorchRecord) -> dict[Op, str]:
    """The exporter leaves out a bias that is still zero. For each such layer: the name that its bias had."""
    layers = [op for op in model.structure.main.ops if op.op_type in ("Conv", "ConvTranspose", "Gemm")]
    names = {op: record.names.get(argument_of(op, 2) or "", "") for op in layers if len(op.proto.input) == 2}
    return {
        op: name
        for op, name in names.items()
        if record.is_parameter(name) and op.proto.input[1] in model.weights and name not in model.weights
    }


def _restore_biases(draft: Model, record: TorchRecord) -> None:
    biases = {}
    for op, name in _dropped_biases(draft, record).items():
        weight = draft.weights[op.inputs[1]]
        if op.op_type == "ConvTranspose":
            size = weight.shape[1] * op.attributes.get("group", 1)
        else:
            size = weight.shape[0 if op.op_type == "Conv" or op.attributes.get("transB") else 1]
        biases[name] = numpy_helper.from_array(np.zeros(size, weight.dtype), name)
        op.proto.input.append(name)
    draft.skeleton.graph.initializer.extend(biases.values())


def _repeated_parameters(model: Model, record: TorchRecord) -> dict[str, Array]:
    """The exporter folds `token.expand(batch, -1, -1)`, whose rows would then learn apart. For each such: one row."""
    batch = next((spec.shape[0] for spec in model.inputs if spec.shape), None)
    repeated = {}
    for tensor in model.skeleton.graph.initializer:
        name = tensor.name
        if name in record.kinds or name not in model.weights or model.weights[name].role is not Role.PARAMETER:
            continue
        if not record.sources(name) or not any(map(_REPEATING.fullmatch, [name, *record.folded_from(name)])):
            continue
        values = stored_values(model.structure.stored[name])
        axes = [at for at, n in enumerate(values.shape[:-1]) if n > 1 and (values == values.take([0], at)).all()]
        if is_uniform(values):  # then the values do not show which axes are repeats
            axes = [at for at in axes if values.shape[at] == batch and values.ndim > 2][:1]
        if axes:
            repeated[name] = values[tuple(slice(1 if at in axes else None) for at in range(values.ndim))]
    return repeated


def _store_once(draft: Model, record: TorchRecord) -> None:
    graph, uses, fresh, nodes = draft.skeleton.graph, uses_by_name(draft.structure), FreshNames(draft), []
    repeated = _repeated_parameters(draft, record)
    for name, once in repeated.items():
        weight, shape, whole = draft.weights[name], fresh.take(f"{name}.shape"), fresh.take(f"{name}.repeated")
        graph.initializer.append(numpy_helper.from_array(np.array(weight.shape, np.int64), shape))
        weight.tensor.CopyFrom(numpy_helper.from_array(once, name))
        nodes.append(helper.make_node("Expand", [name, shape], [whole], whole))
        for op, position in uses[name]:
            op.proto.input[position] = whole
    keep_only(graph.input, lambda value: value.name not in repeated)
    keep_only(graph.value_info, lambda value: value.name not in repeated)
    for name in repeated:
        note_sources(graph, draft.weights[name].tensor, record.sources(name) or [])
    for node in nodes:
        graph.node.insert(0, node)
