"""Undoes optimizations of PyTorch's dynamo exporter that keep a model's results but change how it learns."""

import re

import numpy as np

from claret.geometry import Array
from claret.runtime.model.analysis.roles import is_from_pytorch
from claret.runtime.model.analysis.torch_record import TorchRecord, argument_of, note_sources
from claret.runtime.model.analysis.usage import is_initial_state
from claret.runtime.model.analysis.value_patterns import is_uniform, stored_values
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.declarations import declared_role
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import Role

_REPEATING = re.compile(r"(expand|repeat)(_\d+)?")
_EXPONENTIAL = re.compile(r"exp([_.]\d+)*")


def restore_parameters(model: Model) -> Model:
    record = TorchRecord(model.skeleton.graph)
    searches = _dropped_biases, _repeated_parameters, _exponentials
    if not is_from_pytorch(model.skeleton) or not any(find(model, record) for find in searches):
        return model
    editor = Editor(model)
    _restore_biases(editor, record)
    _store_once(editor, record)
    _store_logarithms(editor, record)
    editor.put_first()
    return editor.finish(prune=False)


def _dropped_biases(model: Model, record: TorchRecord) -> dict[Op, str]:
    """The exporter leaves out a bias that is still zero. For each such layer: the name that its bias had."""
    layers = [op for op in model.structure.main.ops if op.op_type in ("Conv", "ConvTranspose", "Gemm")]
    names = {op: record.names.get(argument_of(op, 2) or "", "") for op in layers if len(op.proto.input) == 2}
    return {
        op: name
        for op, name in names.items()
        if record.is_parameter(name) and op.proto.input[1] in model.weights and name not in model.weights
    }


def _restore_biases(editor: Editor, record: TorchRecord) -> None:
    biases = {}
    for op, name in _dropped_biases(editor.model, record).items():
        weight = editor.model.weights[op.inputs[1]]
        if op.op_type == "ConvTranspose":
            size = weight.shape[1] * op.attributes.get("group", 1)
        else:
            size = weight.shape[0 if op.op_type == "Conv" or op.attributes.get("transB") else 1]
        biases[name] = np.zeros(size, weight.dtype)
        op.proto.input.append(name)
    for name, zeros in biases.items():
        editor.weight(name, zeros, exact=True)


def _repeated_parameters(model: Model, record: TorchRecord) -> dict[str, Array]:
    """The exporter folds `token.expand(batch, -1, -1)`, whose rows would then learn apart. For each such: one row."""
    batch = next((spec.shape[0] for spec in model.inputs if spec.shape), None)
    uses = model.structure.uses
    repeated = {}
    for tensor in model.skeleton.graph.initializer:
        name = tensor.name
        is_parameter = name in model.weights and model.weights[name].role is Role.PARAMETER
        if not is_parameter or name in record.kinds or declared_role(tensor):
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


def _store_once(editor: Editor, record: TorchRecord) -> None:
    repeated = _repeated_parameters(editor.model, record)
    keep_only(editor.graph.value_info, lambda value: value.name not in repeated)
    for name, once in repeated.items():
        weight = editor.model.weights[name]
        shape = editor.weight(f"{name}.shape", np.array(weight.shape, np.int64))
        editor.set_weight(name, once)
        editor.redirect(editor.uses[name], editor.node("Expand", [name, shape], f"{name}.repeated"))
        if sources := record.sources(name):
            note_sources(editor.graph, weight.tensor, sources)


def _exponentials(model: Model, record: TorchRecord) -> dict[str, str]:
    """The exporter folds `logit_scale.exp()`. For each such result: the parameter's name."""
    found = {name: record.folded_from(name) for name in model.weights if _EXPONENTIAL.fullmatch(name)}
    return {
        name: steps[0]
        for name, steps in found.items()
        if len(steps) == 1 and record.is_parameter(steps[0]) and steps[0] not in model.weights
        if (model.values(name) > 0).all()
    }


def _store_logarithms(editor: Editor, record: TorchRecord) -> None:
    found = _exponentials(editor.model, record)
    for name, parameter in found.items():
        logarithm = np.log(editor.model.values(name)).astype(editor.model.weights[name].dtype)
        editor.weight(parameter, logarithm, exact=True)
        editor.node("Exp", [parameter], name, exact=True)
    editor.remove_weights(found)
