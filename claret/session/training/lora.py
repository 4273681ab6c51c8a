"""Puts low-rank adapters beside chosen layers."""

import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper, numpy_helper

from claret.errors import InputError
from claret.geometry import Shape
from claret.runtime.model.analysis.layers import ATTENTION, EMBEDDINGS, REQUANTIZING, Finder, Layer, Part
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.lora.record import Adapter, adapters_of, metadata_for
from claret.session.core.options import check_real, check_whole
from claret.session.training.selection import matches

ALL_LINEAR = "all-linear"

_Place = tuple[Hashable, Shape]  # a layer's identity, and the columns of one of its parts


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters, for the `lora` argument of a TrainSession.

    An adapter adds `alpha / rank` times the product of two thin matrices to its layer.

    Args:
        targets: Glob patterns over the names of matmul, convolution and fused attention nodes, of their weights, or of
            their PyTorch modules. A module's last name, such as "q_proj", serves too, and "all-linear" stands for
            every matmul but the one that makes the logits. An embedding is chosen only by a name without wildcards.
        rank: The width of the thin matrices.
        alpha: By default the rank.
        dropout: The share of an adapter's inputs that a training step drops.

    Example:
        >>> lora = claret.LoRA("dense1*", rank=2, alpha=4)
        >>> claret.TrainSession("model.onnx", lora=lora).trainable
        ['dense1.weight.lora_A', 'dense1.weight.lora_B']
    """

    targets: Sequence[str] | str
    rank: int = 8
    alpha: float | None = None
    dropout: float = 0.0


def adapter_names(model: Model) -> list[str]:
    return list(dict.fromkeys(name for adapter in adapters_of(model) for name in (adapter.down, adapter.up)))


def quantized_layers(model: Model) -> list[Layer]:
    """Those that only an adapter can change."""
    finder = Finder(model.structure)
    return [x for x in finder.layers(list(model.structure.main.walk())) if x.is_quantized and x.kind not in EMBEDDINGS]


def adapt(model: Model, lora: LoRA, random: np.random.Generator) -> Model:
    """The adapters add nothing at first."""
    if not isinstance(lora, LoRA):
        raise InputError(f"lora must be a claret.LoRA, but is {lora!r}")
    writer = _Writer(Editor(model), lora, random)
    return writer.finish(_choose(writer.layers, lora.targets, writer.finder))


def adapt_modules(model: Model, modules: Collection[str], lora: LoRA) -> Model:
    """As `adapt`, for the modules of exactly these names."""
    writer = _Writer(Editor(model), lora, np.random.default_rng(0))
    return writer.finish(
        {(x.identity, part.columns) for x in writer.layers for part in x.parts if part.module in modules}
    )


def _choose(layers: list[Layer], targets: Sequence[str] | str, finder: Finder) -> set[_Place]:
    def names_of(layer: Layer, part: Part) -> list[str]:
        names = [*layer.names, part.module, part.module.rpartition(".")[2]]
        if layer.kind in EMBEDDINGS:
            return [name for name in names if name in patterns]
        is_inner = layer.kind != "Conv" and finder.uses[layer.op.outputs[0]] and not part.module.endswith("lm_head")
        return [*names, ALL_LINEAR] if is_inner else names

    places = [((x.identity, part.columns), x, part) for x in layers for part in x.parts]
    patterns, chosen = [targets] if isinstance(targets, str) else list(targets), set[_Place]()
    known = list(dict.fromkeys(name for _, layer, part in places for name in names_of(layer, part)))
    for pattern, found in matches("LoRA", patterns, known, "MatMul, Gemm or Conv with a weight").items():
        names = set(found) - {ALL_LINEAR} if pattern != ALL_LINEAR else {pattern}
        chosen |= {place for place, layer, part in places if not names.isdisjoint(names_of(layer, part))}
    return chosen


class _Writer:
    def __init__(self, editor: Editor, lora: LoRA, random: np.random.Generator) -> None:
        self.finder, self._editor, self._random = Finder(editor.model.structure), editor, random
        self._rank, self._dropout = check_whole("rank", lora.rank, 1), check_real("dropout", lora.dropout, below=1)
        self._scale = 1.0 if lora.alpha is None else check_real("alpha", lora.alpha) / self._rank
        self._made: dict[Hashable, Adapter] = {}
        self.layers = self.finder.layers(editor.ops)

    def finish(self, chosen: set[_Place]) -> Model:
        adapters = adapters_of(self._editor.model)
        for layer in self.layers:
            if parts := [part for part in layer.parts if (layer.identity, part.columns) in chosen]:
                adapters += self._add(layer, parts)
        return self._editor.finish().with_metadata(metadata_for(adapters))

    def _add(self, layer: Layer, parts: list[Part]) -> list[Adapter]:
        stem = layer.weight if len(self.finder.uses[layer.weight]) == 1 else layer.op.name
        adapters = [self._weights(layer, part, stem) for part in parts]
        down, up = self._joined(layer, adapters, stem)
        place = self._in_the_weight if layer.kind in ATTENTION else self._beside
        base, result = place(layer, down, up, stem)
        return [replace(adapter, base=base, result=result) for adapter in adapters]

    def _weights(self, layer: Layer, part: Part, stem: str) -> Adapter:
        if (key := (layer.identity, part.columns)) not in self._made:
            if layer.kind == "Conv":
                filters, *window = layer.shape
                down_shape = (self._rank * layer.op.attributes.get("group", 1), *window)
                up_shape, inputs = (filters, self._rank, *[1] * len(window[1:])), math.prod(window)
            else:
                inputs = 1 if layer.kind in EMBEDDINGS else layer.shape[0]
                down_shape, up_shape = (layer.shape[0], self._rank), (self._rank, layer.width_of(part))
            own, bound = f"{stem}.{part.module.rpartition('.')[2]}" if part.columns else stem, 1 / math.sqrt(inputs)
            down = self._editor.weight(
                f"{own}.lora_A", self._random.uniform(-bound, bound, down_shape).astype(layer.dtype)
            )
            up = self._editor.weight(f"{own}.lora_B", np.zeros(up_shape, layer.dtype))
            whole = stem * bool(part.columns)
            self._made[key] = Adapter("", "", down, up, self._scale, part.module, part.columns, whole, self._dropout)
        return self._made[key]

    def _joined(self, layer: Layer, adapters: list[Adapter], stem: str) -> tuple[str, str]:
        """The parts of a packed layer share two matmuls. Zeros keep each to its own columns."""
        if not adapters[0].columns:
            return adapters[0].down, adapters[0].up
        editor, rows = self._editor, []
        for adapter in adapters:
            before, _, after = (b - a for a, b in itertools.pairwise([0, *adapter.columns, layer.shape[1]]))
            pieces = [*self._zeros(before, layer, stem), adapter.up, *self._zeros(after, layer, stem)]
            rows.append(editor.node("Concat", pieces, f"{stem}.lora_rows", axis=1))
        down = editor.node("Concat", [adapter.down for adapter in adapters], f"{stem}.lora_downs", axis=1)
        return down, editor.node("Concat", rows, f"{stem}.lora_ups", axis=0)

    def _zeros(self, width: int, layer: Layer, stem: str) -> list[str]:
        if not width:
            return []
        shape = self._editor.weight(f"{stem}.lora_shape", np.array([self._rank, width], np.int64))
        zero = numpy_helper.from_array(np.zeros(1, layer.dtype))
        return [self._editor.node("ConstantOfShape", [shape], f"{stem}.lora_zeros", value=zero)]

    def _scaled(self, x: str, layer: Layer, stem: str) -> str:
        if self._scale == 1:
            return x
        factor = self._editor.weight(f"{stem}.lora_constant", layer.dtype.type(self._scale))
        return self._editor.node("Mul", [x, factor], f"{stem}.lora_scaled")

    def _dropped(self, x: str, stem: str) -> str:
        editor = self._editor
        if not self._dropout:
            return x
        if editor.opset < 12:
            return editor.node("Dropout", [x], f"{stem}.lora_kept", ratio=self._dropout)
        return editor.node(
            "Dropout", [x, editor.weight(f"{stem}.lora_ratio", np.float32(self._dropout))], f"{stem}.lora_kept"
        )

    def _beside(self, layer: Layer, down: str, up: str, stem: str) -> tuple[str, str]:
        editor, op, uses = self._editor, layer.op, self.finder.uses
        last, x, grid = op, op.proto.input[0], list[str]()
        if layer.kind in ("MatMulInteger", "MatMulIntegerToFloat"):
            x = self.finder.makers[op.inputs[0]].proto.input[0]
        if layer.kind == "MatMulInteger":  # after the Cast and the Mul that scale its result
            last = uses[uses[op.outputs[0]][0][0].outputs[0]][0][0]
        elif layer.kind in REQUANTIZING:
            x = editor.node("DequantizeLinear", op.proto.input[:3], f"{stem}.lora_input")
            grid = list(filter(None, op.proto.input[7 if layer.kind == "QGemm" else 6 :]))
        if op.attributes.get("transA"):
            x = editor.node("Transpose", [x], f"{stem}.lora_input")
        result, base = last.proto.output[0], editor.name(f"{last.proto.output[0]}.base")
        last.proto.output[0] = base
        kind, settings = ("Conv", op.attributes) if layer.kind == "Conv" else ("MatMul", {})
        if layer.kind in EMBEDDINGS:
            thin = editor.node("Gather", [down, op.proto.input[1]], f"{stem}.lora_down")
        else:
            thin = editor.node(kind, [self._dropped(x, stem), down], f"{stem}.lora_down", **settings)
        groups = {"group": settings.get("group", 1)} if kind == "Conv" else {}
        change = editor.node(kind, [self._scaled(thin, layer, stem), up], f"{stem}.lora_up", **groups)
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
        editor, node = self._editor, layer.op.proto
        if self._dropout:
            raise InputError(f"{layer.op} has its projection fused in, so its adapter cannot have dropout")
        if layer.kind == "QAttention":
            _, weight, bias, _, scale, mask, _, zero, past = [*node.input, *[""] * 9][:9]
            levels = editor.node(
                "Cast", [weight], f"{stem}.lora_levels", to=helper.np_dtype_to_tensor_dtype(layer.dtype)
            )
            if zero:
                shift = editor.node(
                    "Cast", [zero], f"{stem}.lora_shift", to=helper.np_dtype_to_tensor_dtype(layer.dtype)
                )
                levels = editor.node("Sub", [levels, shift], f"{stem}.lora_centered")
            base, node.op_type = editor.node("Mul", [levels, scale], f"{stem}.base"), "Attention"
            node.input[:] = [self.finder.makers[layer.op.inputs[0]].proto.input[0], base, bias, mask, past]
        else:
            base = editor.node("Identity", [node.input[1]], f"{stem}.base")
        change = editor.node("MatMul", [self._scaled(down, layer, stem), up], f"{stem}.lora_up")
        node.input[1] = editor.node("Add", [base, change], f"{stem}.adapted")
        editor.put_before(layer.op)
        return base, node.input[1]
