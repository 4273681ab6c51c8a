"""Folds BatchNorm into the convolution before it, which would otherwise have to leave its integers."""

import numpy as np

from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.weights import uses_by_name


def with_folded_batch_norm(model: Model) -> Model:
    """Nodes and the remaining tensors keep their names, so a profile of the model still serves."""
    editor = Editor(model)
    uses, returned = uses_by_name(editor.model.structure), {spec.name for spec in model.outputs}
    copies = {op.outputs[0]: op.inputs[0] for op in editor.ops if op.op_type == "Identity"}  # of merged weights
    for conv in (op for op in editor.ops if op.op_type == "Conv" and op.outputs[0] not in returned):
        readers = [op for op, _ in uses[conv.outputs[0]]]
        if len(readers) != 1 or (norm := readers[0]).op_type != "BatchNormalization" or len(norm.outputs) != 1:
            continue
        names = [copies.get(name, name) for name in (*norm.inputs[1:], *conv.inputs[1:]) if name]
        if not all(name in model.weights and model.weights[name].dtype == np.float32 for name in names):
            continue
        scale, shift, mean, variance, weight, *bias = map(model.values, names)
        factor = scale / np.sqrt(variance + np.float32(norm.attributes.get("epsilon", 1e-5)))
        conv.proto.input[1:] = [
            editor.weight(f"{conv.inputs[1]}.folded", (weight.T * factor).T),
            editor.weight(f"{norm.inputs[2]}.folded", (sum(bias) - mean) * factor + shift),
        ]
        conv.proto.output[0], norm.proto.output[0] = norm.proto.output[0], editor.name("unused")
        norm.proto.input[0] = conv.proto.output[0]
    return editor.finish()
