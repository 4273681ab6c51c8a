"""Adds LoRA adapters into their layers' weights."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx

from claret.geometry import Array
from claret.runtime.model.analysis.layers import EXACT, Finder, permutation
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora.record import Adapter, adapters_of, record_adapters

# The last hands a fused attention its weight.
_OPERAND = {"MatMul": 1, "Gemm": 1, "Conv": 1, "Gather": 0, "Identity": 0}


def merge(model: Model, values: Mapping[str, Array]) -> tuple[Model, Fetched]:
    """The model, and the weights that changed. An adapter stays beside a weight that is quantized or shared."""
    editor = Editor(model)
    merges = {}
    kept = []
    finder = Finder(editor.model.structure)
    by_op = defaultdict[Op, list[Adapter]](list)
    by_adapters = defaultdict(list)
    for adapter in adapters_of(model):
        by_op[editor.producers[adapter.base]].append(adapter)
    for op, adapters in by_op.items():  # the branches of an If share theirs
        by_adapters[tuple(adapter.up for adapter in adapters)].append(op)
    for ops in by_adapters.values():
        found = [finder.behind(op.inputs[_OPERAND[op.op_type]]) for op in ops if op.op_type in _OPERAND]
        steps = {step for _, path in found for step in path}
        readers = {
            user for name, path in found for x in (name, *(y.outputs[0] for y in path)) for user, _ in editor.uses[x]
        }
        is_plain = len(found) == len(ops) and all(step.op_type in EXACT for step in steps)
        if not is_plain or any(name not in values for name, _ in found) or not readers <= {*ops, *steps}:
            kept += [adapter for op in ops for adapter in by_op[op]]
            for step in steps:
                _widen_exactly(editor, step)
            continue
        for op, (weight, path) in zip(ops, found, strict=True):
            merges[weight] = functools.partial(_merge_weight, op, weight, path, by_op[op], values)
            adapter = by_op[op][0]
            editor.remove(finder.follow(adapter.base, adapter.result))
            op.proto.output[0] = adapter.result
    record_adapters(editor, kept)
    merged = Fetched(merges)
    result = editor.finish().with_weights(merged)
    if {x.base for x in kept}.isdisjoint(x.result for x in adapters_of(model) if x not in kept):
        return result, merged
    # An adapter from an earlier round of training now stands next to its layer.
    result, more = merge(result, Fetched.by(values.__getitem__, values) | merged)
    return result, merged | more


def _widen_exactly(editor: Editor, op: Op) -> None:
    """Spells out the widening of int8 to float16, as `with_storage` does.

    Given a DequantizeLinear, onnxruntime would round the layer's input to int8 too, which the adapter has not seen.
    """
    stored = editor.model.structure.stored
    if op.proto.op_type != "DequantizeLinear" or not stored.keys() >= set(op.inputs):
        return
    quantized, scale, *zero = (stored[name].array for name in op.inputs)
    is_half = stored[op.inputs[1]].tensor.data_type == onnx.TensorProto.FLOAT16
    if quantized.dtype == np.int8 and is_half and scale.ndim < 2 and not np.any(zero):
        along = [-1 if at == op.attributes.get("axis", 1) % quantized.ndim else 1 for at in range(quantized.ndim)]
        floats = editor.node("Cast", op.proto.input[:1], f"{op.inputs[0]}.levels", to=onnx.TensorProto.FLOAT16)
        editor.put_before(op)
        editor.replace(
            op, "Mul", [floats, editor.weight(f"{op.inputs[1]}.along", scale.reshape(along).astype(np.float16))]
        )


def _merge_weight(op: Op, weight: str, path: list[Op], adapters: list[Adapter], values: Mapping[str, Array]) -> Array:
    merged = seen = np.array(values[weight])
    for step in (step for step in reversed(path) if step.op_type == "Transpose"):
        seen = seen.transpose(permutation(step, seen.ndim))
    seen = seen.T if op.attributes.get("transB") else seen
    for adapter in adapters:
        down, up = values[adapter.down], values[adapter.up]
        if op.op_type == "Conv":
            groups = op.attributes.get("group", 1)
            rank = up.shape[1]
            seen += (up.reshape(groups, -1, rank) @ down.reshape(groups, rank, -1)).reshape(seen.shape) * adapter.scale
        else:
            columns = slice(*adapter.columns) if adapter.columns else slice(None)
            seen[:, columns] += down @ up / op.attributes.get("alpha", 1) * adapter.scale
    return merged
