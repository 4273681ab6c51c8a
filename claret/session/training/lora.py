"""Low-rank adapters beside chosen layers, and merging them back into the layers' weights."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import FLOAT32, Array, DType, Shape
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.editing import Editor
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.structure import Op
from claret.runtime.model.tensors import dtype_of
from claret.runtime.model.weights import uses_by_name
from claret.session.core.options import check_real, check_whole
from claret.session.training.selection import matches

_METADATA = "claret.lora"
_LAYERS = ("MatMul", "Gemm", "Conv", "MatMulInteger")
_EXACT = ("Identity", "Cast", "Transpose")
_HANDS_ON = (*_EXACT, "DequantizeLinear", "QuantizeLinear", "Mul")


@dataclass(frozen=True)
class LoRA:
    """`targets` are glob patterns over the names of MatMul, Gemm and Conv nodes, or of their weights.

    An adapter adds `alpha / rank` times the product of two thin matrices to its layer; by default alpha is the rank.
    """

    targets: Sequence[str] | str
    rank: int = 8
    alpha: float | None = None


@dataclass(frozen=True)
class _Layer:
    op: Op
    weight: str
    shape: Shape  # as the op gets it
    dtype: DType
    path: list[Op]  # from the op back to the weight


def adapter_names(model: Model) -> list[str]:
    return [record[side] for record in _records(model) for side in ("down", "up")]


def adapt(model: Model, lora: LoRA, random: np.random.Generator) -> Model:
    """The adapters add nothing at first."""
    if not isinstance(lora, LoRA):
        raise InputError(f"lora must be a claret.LoRA, but is {lora!r}")
    rank, editor, records = check_whole("rank", lora.rank, 1), Editor(model), _records(model)
    scale = 1.0 if lora.alpha is None else check_real("alpha", lora.alpha) / rank
    makers, uses = {name: op for op in editor.ops for name in op.outputs}, uses_by_name(editor.model.structure)
    own = set(adapter_names(model))
    layers = [found for op in editor.ops if (found := _layer(op, makers, editor.model)) and found.weight not in own]
    names = list(dict.fromkeys(name for layer in layers for name in (layer.weight, layer.op.name)))
    chosen = set[str]().union(*matches("LoRA", lora.targets, names, "MatMul, Gemm or Conv with a weight").values())
    for layer in (layer for layer in layers if {layer.weight, layer.op.name} & chosen):
        op, last, x = layer.op, layer.op, layer.op.proto.input[0]
        if op.op_type == "MatMulInteger":  # between the quantizing of its input and the scaling of its result
            cast = uses[op.outputs[0]][0][0]
            last, x = uses[cast.outputs[0]][0][0], makers[op.inputs[0]].proto.input[0]
        stem = layer.weight if len(uses[layer.weight]) == 1 else op.name
        down_shape, up_shape = _shapes(layer, rank)
        bound = 1 / math.sqrt(math.prod(down_shape[1:]) if op.op_type == "Conv" else down_shape[0])
        down = editor.weight(f"{stem}.lora_A", random.uniform(-bound, bound, down_shape).astype(layer.dtype))
        up = editor.weight(f"{stem}.lora_B", np.zeros(up_shape, layer.dtype))
        result, base = last.proto.output[0], editor.name(f"{last.proto.output[0]}.base")
        last.proto.output[0] = base
        if op.attributes.get("transA"):
            x = editor.node("Transpose", [x], f"{stem}.lora_input")
        kind = "Conv" if op.op_type == "Conv" else "MatMul"
        thin = editor.node(kind, [x, down], f"{stem}.lora_down", **(op.attributes if kind == "Conv" else {}))
        if scale != 1:
            factor = editor.weight(f"{stem}.lora_constant", layer.dtype.type(scale))
            thin = editor.node("Mul", [thin, factor], f"{stem}.lora_scaled")
        groups = {"group": op.attributes.get("group", 1)} if kind == "Conv" else {}
        editor.node("Add", [base, editor.node(kind, [thin, up], f"{stem}.lora_up", **groups)], result, exact=True)
        editor.put_after(last)
        records.append({"base": base, "result": result, "down": down, "up": up, "scale": scale})
    return editor.finish().with_metadata({_METADATA: json.dumps(records)})


def merge(model: Model, values: Mapping[str, Array]) -> tuple[Model, Fetched]:
    """The model, and the weights that changed. An adapter stays beside a weight that is quantized or shared."""
    editor, merges, kept = Editor(model), {}, []
    makers, uses = {name: op for op in editor.ops for name in op.outputs}, uses_by_name(editor.model.structure)
    for record in _records(model):
        layer = _layer(makers[record["base"]], makers, editor.model)
        chain = [layer.op.inputs[1], *(step.inputs[0] for step in layer.path)] if layer else []
        is_plain = layer and layer.weight in values and all(step.op_type in _EXACT for step in layer.path)
        if not (layer and is_plain) or any(len(uses[name]) > 1 for name in chain):
            kept.append(record)
            continue
        merges[layer.weight] = functools.partial(_merged, layer, record, values)
        layer.op.proto.output[0] = record["result"]
        makers[record["result"]].proto.output[0] = editor.name("unused")
    keep_only(editor.model.skeleton.metadata_props, lambda entry: entry.key != _METADATA)
    result = editor.finish().with_weights(merged := Fetched(merges))
    return result.with_metadata({_METADATA: json.dumps(kept)}) if kept else result, merged


def _merged(layer: _Layer, record: dict[str, Any], values: Mapping[str, Array]) -> Array:
    change = _product(layer, values[record["down"]], values[record["up"]]) * record["scale"]
    for step in (step for step in layer.path if step.op_type == "Transpose"):
        change = change.transpose(np.argsort(_permutation(step, change.ndim)))
    return np.asarray(values[layer.weight] + change)


def _records(model: Model) -> list[dict[str, Any]]:
    made = {name for op in model.structure.main.walk() for name in op.outputs}
    return [record for record in json.loads(model.metadata.get(_METADATA, "[]")) if record["base"] in made]


def _layer(op: Op, makers: dict[str, Op], model: Model) -> _Layer | None:
    if op.op_type not in _LAYERS or (
        op.op_type == "MatMulInteger" and getattr(makers.get(op.inputs[0]), "op_type", "") != "DynamicQuantizeLinear"
    ):
        return None
    name, path, stored = op.inputs[1], [], model.structure.stored
    while name in makers and makers[name].op_type in _HANDS_ON:
        path.append(makers[name])
        name = makers[name].inputs[0]
    if name not in stored or (op.op_type != "Conv" and len(stored[name].tensor.dims) != 2):
        return None
    shape, dtype = tuple(stored[name].tensor.dims), dtype_of(stored[name].tensor.data_type)
    for step in reversed(path):
        shape = tuple(shape[at] for at in _permutation(step, len(shape))) if step.op_type == "Transpose" else shape
        dtype = dtype_of(step.attributes["to"]) if step.op_type == "Cast" else dtype
    return _Layer(op, name, shape, dtype if "float" in dtype.name else FLOAT32, path)


def _permutation(transpose: Op, rank: int) -> list[int]:
    return list(transpose.attributes.get("perm", range(rank)[::-1]))


def _shapes(layer: _Layer, rank: int) -> tuple[Shape, Shape]:
    if layer.op.op_type == "Conv":
        filters, *window = layer.shape
        return (rank * layer.op.attributes.get("group", 1), *window), (filters, rank, *[1] * len(window[1:]))
    depth, width = layer.shape[::-1] if layer.op.attributes.get("transB") else layer.shape
    return (depth, rank), (rank, width)


def _product(layer: _Layer, down: Array, up: Array) -> Array:
    attributes = layer.op.attributes
    if layer.op.op_type == "Conv":
        groups, rank = attributes.get("group", 1), up.shape[1]
        return np.asarray(up.reshape(groups, -1, rank) @ down.reshape(groups, rank, -1)).reshape(layer.shape)
    change = down @ up / attributes.get("alpha", 1)
    return np.asarray(change.T if attributes.get("transB") else change)
