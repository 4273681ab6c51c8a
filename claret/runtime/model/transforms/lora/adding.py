"""Puts low-rank adapters beside chosen layers."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper, numpy_helper

from claret.errors import InputError
from claret.geometry import Shape
from claret.runtime.model.analysis.layers import ATTENTION, EMBEDDINGS, REQUANTIZING, Finder, Layer, Part
from claret.runtime.model.declarations import Role
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora.record import Adapter, adapters_of, record_adapters

Place = tuple[Hashable, Shape]  # a layer's identity, and the columns of one of its parts


@dataclass(frozen=True)
class Request:
    """Which layers get adapters, and of what kind. `random` draws their first matrices."""

    choose: Callable[[list[Layer], Finder], Collection[Place]]
    rank: int
    scale: float
    dropout: float
    random: np.random.Generator


def add_adapters(model: Model, request: Request) -> Model:
    """The adapters add nothing at first."""
    editor = Editor(model)
    finder = Finder(editor.model.structure)
    writer = _Writer(editor, request)
    layers = finder.layers(editor.ops)
    chosen = request.choose(layers, finder)
    adapters = adapters_of(model)
    for layer in layers:
        if parts := [part for part in layer.parts if (layer.identity, part.columns) in chosen]:
            adapters += writer.add(layer, parts)
    record_adapters(editor, adapters)
    return editor.finish()


class _Writer:
    def __init__(self, editor: Editor, request: Request) -> None:
        self._editor = editor
        self._request = request
        self._made: dict[Hashable, Adapter] = {}

    def add(self, layer: Layer, parts: list[Part]) -> list[Adapter]:
        stem = layer.weight if len(self._editor.uses[layer.weight]) == 1 else layer.op.name
        adapters = [self._weights(layer, part, stem) for part in parts]
        down, up = self._join(layer, adapters, stem)
        place = self._in_the_weight if layer.kind in ATTENTION else self._beside
        base, result = place(layer, down, up, stem)
        return [replace(adapter, base=base, result=result) for adapter in adapters]

    def _weights(self, layer: Layer, part: Part, stem: str) -> Adapter:
        if (key := (layer.identity, part.columns)) in self._made:
            return self._made[key]
        rank = self._request.rank
        if layer.kind == "Conv":
            filters, *window = layer.shape
            inputs = math.prod(window)
            down_shape = (rank * layer.op.attributes.get("group", 1), *window)
            up_shape = (filters, rank, *[1] * len(window[1:]))
        else:
            inputs = 1 if layer.kind in EMBEDDINGS else layer.shape[0]
            down_shape = (layer.shape[0], rank)
            up_shape = (rank, layer.width_of(part))
        own = f"{stem}.{part.module.rpartition('.')[2]}" if part.columns else stem
        bound = 1 / math.sqrt(inputs)
        start = self._request.random.uniform(-bound, bound, down_shape).astype(layer.dtype)
        down = self._editor.weight(f"{own}.lora_A", start, role=Role.PARAMETER)
        up = self._editor.weight(f"{own}.lora_B", np.zeros(up_shape, layer.dtype), role=Role.PARAMETER)
        whole = stem if part.columns else ""
        self._made[key] = Adapter(
            "", "", down, up, self._request.scale, part.module, part.columns, whole, self._request.dropout
        )
        return self._made[key]

    def _join(self, layer: Layer, adapters: list[Adapter], stem: str) -> tuple[str, str]:
        """The parts of a packed layer share two matmuls. Zeros keep each to its own columns."""
        if not adapters[0].columns:
            return adapters[0].down, adapters[0].up
        editor = self._editor
        rows = []
        for adapter in adapters:
            before, _, after = (b - a for a, b in itertools.pairwise([0, *adapter.columns, layer.shape[1]]))
            pieces = [*self._zeros(before, layer, stem), adapter.up, *self._zeros(after, layer, stem)]
            rows.append(editor.node("Concat", pieces, f"{stem}.lora_rows", axis=1))
        down = editor.node("Concat", [adapter.down for adapter in adapters], f"{stem}.lora_downs", axis=1)
        return down, editor.node("Concat", rows, f"{stem}.lora_ups", axis=0)

    def _zeros(self, width: int, layer: Layer, stem: str) -> list[str]:
        if not width:
            return []
        shape = self._editor.weight(f"{stem}.lora_shape", np.array([self._request.rank, width], np.int64))
        zero = numpy_helper.from_array(np.zeros(1, layer.dtype))
        return [self._editor.node("ConstantOfShape", [shape], f"{stem}.lora_zeros", value=zero)]

    def _apply_scale(self, x: str, layer: Layer, stem: str) -> str:
        if self._request.scale == 1:
            return x
        factor = self._editor.weight(f"{stem}.lora_constant", layer.dtype.type(self._request.scale), role=Role.SETTING)
        return self._editor.node("Mul", [x, factor], f"{stem}.lora_scaled")

    def _apply_dropout(self, x: str, stem: str) -> str:
        editor = self._editor
        if not self._request.dropout:
            return x
        if editor.opset < 12:
            return editor.node("Dropout", [x], f"{stem}.lora_kept", ratio=self._request.dropout)
        ratio = editor.weight(f"{stem}.lora_ratio", np.float32(self._request.dropout), role=Role.SETTING)
        return editor.node("Dropout", [x, ratio], f"{stem}.lora_kept")

    def _beside(self, layer: Layer, down: str, up: str, stem: str) -> tuple[str, str]:
        editor = self._editor
        op = last = layer.op
        x = op.proto.input[0]
        grid = list[str]()
        if layer.kind in ("MatMulInteger", "MatMulIntegerToFloat"):
            x = editor.producers[op.inputs[0]].proto.input[0]
        if layer.kind == "MatMulInteger":  # after the Cast and the Mul that scale its result
            last = editor.uses[editor.uses[op.outputs[0]][0][0].outputs[0]][0][0]
        elif layer.kind in REQUANTIZING:
            x = editor.node("DequantizeLinear", op.proto.input[:3], f"{stem}.lora_input")
            grid = list(filter(None, op.proto.input[7 if layer.kind == "QGemm" else 6 :]))
        if op.attributes.get("transA"):
            x = editor.node("Transpose", [x], f"{stem}.lora_input")
        result = last.proto.output[0]
        base = editor.name(f"{result}.base")
        last.proto.output[0] = base
        kind, settings = ("Conv", op.attributes) if layer.kind == "Conv" else ("MatMul", {})
        if layer.kind in EMBEDDINGS:
            thin = editor.node("Gather", [down, op.proto.input[1]], f"{stem}.lora_down")
        else:
            thin = editor.node(kind, [self._apply_dropout(x, stem), down], f"{stem}.lora_down", **settings)
        groups = {"group": settings.get("group", 1)} if kind == "Conv" else {}
        change = editor.node(kind, [self._apply_scale(thin, layer, stem), up], f"{stem}.lora_up", **groups)
        if grid:
            floats = editor.node("DequantizeLinear", [base, *grid], f"{stem}.lora_base")
            editor.node(
                "QuantizeLinear", [editor.node("Add", [floats, change], f"{stem}.lora_sum"), *grid], result, exact=True
            )
        else:
            editor.node("Add", [base, change], result, exact=True)
        editor.put_after(last)
        return base, result

    def _in_the_weight(self, layer: Layer, down: str, up: str, stem: str) -> tuple[str, str]:
        """A fused attention shows no projection to add to. One on bytes becomes one on floats."""
        editor = self._editor
        node = layer.op.proto
        if self._request.dropout:
            raise InputError(f"{layer.op} has its projection fused in, so its adapter cannot have dropout")
        if layer.kind == "QAttention":
            _, weight, bias, _, scale, mask, _, zero, past = [*node.input, *[""] * 9][:9]
            floats = helper.np_dtype_to_tensor_dtype(layer.dtype)
            quantized = editor.node("Cast", [weight], f"{stem}.lora_levels", to=floats)
            if zero:
                shift = editor.node("Cast", [zero], f"{stem}.lora_shift", to=floats)
                quantized = editor.node("Sub", [quantized, shift], f"{stem}.lora_centered")
            base = editor.node("Mul", [quantized, scale], f"{stem}.base")
            node.op_type = "Attention"
            node.input[:] = [editor.producers[layer.op.inputs[0]].proto.input[0], base, bias, mask, past]
        else:
            base = editor.node("Identity", [node.input[1]], f"{stem}.base")
        change = editor.node("MatMul", [self._apply_scale(down, layer, stem), up], f"{stem}.lora_up")
        node.input[1] = editor.node("Add", [base, change], f"{stem}.adapted")
        editor.put_before(layer.op)
        return base, node.input[1]
