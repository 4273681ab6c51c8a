"""Undoes optimizations of PyTorch's dynamo exporter that keep a model's results but change how it learns."""

import re

import numpy as np
from onnx import helper, numpy_helper

from claret.geometry import Array
from claret.runtime.model.analysis.roles import is_from_pytorch
from claret.runtime.model.analysis.torch_record import TorchRecord, argument_of, note_sources
from claret.runtime.model.analysis.usage import is_initial_state
from claret.runtime.model.analysis.value_patterns import is_uniform, stored_values
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.merged import FreshNames
from claret.runtime.model.weights import Role, uses_by_name

_REPEATING = re.compile(r"(expand|repeat)(_\d+)?")
_EXPONENTIAL = re.compile(r"exp([_.]\d+)*")


def with_parameters_restored(model: Model) -> Model:
    record = TorchRecord(model.skeleton.graph)
    searches = _dropped_biases, _repeated_parameters, _exponentials
    if not is_from_pytorch(model.skeleton) or not any(find(model, record) for find in searches):
        return model
    draft = model.draft()
    _restore_biases(draft, record)
    _store_once(draft, record)
    _store_logarithms(draft, record)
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
    repeated, uses = {}, uses_by_name(model.structure)
    for tensor in model.skeleton.graph.initializer:
        name = tensor.name
        if name in record.kinds or name not in model.weights or model.weights[name].role is not Role.PARAMETER:
            continue
        is_state = record.sources(name) and uses[name] and all(map(is_initial_state, uses[name]))
        if not is_state and not any(map(_REPEATING.fullmatch, [name, *record.folded_from(name)])):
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
        if sources := record.sources(name):
            note_sources(graph, draft.weights[name].tensor, sources)
    for node in nodes:
        graph.node.insert(0, node)


def _exponentials(model: Model, record: TorchRecord) -> dict[str, str]:
    """The exporter folds `logit_scale.exp()`. For each such result: the parameter's name."""
    found = {name: record.folded_from(name) for name in model.weights if _EXPONENTIAL.fullmatch(name)}
    return {
        name: steps[0]
        for name, steps in found.items()
        if len(steps) == 1 and record.is_parameter(steps[0]) and steps[0] not in model.weights
        if (model.values(name) > 0).all()
    }


def _store_logarithms(draft: Model, record: TorchRecord) -> None:
    graph, found = draft.skeleton.graph, _exponentials(draft, record)
    logarithms = {own: np.log(draft.values(name)).astype(draft.weights[name].dtype) for name, own in found.items()}
    keep_only(graph.initializer, lambda tensor: tensor.name not in found)
    keep_only(graph.input, lambda value: value.name not in found)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in logarithms.items())
    for name, parameter in found.items():
        graph.node.insert(0, helper.make_node("Exp", [parameter], [name], name))
