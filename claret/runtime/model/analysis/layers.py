"""Finds the layers that can take a LoRA adapter, with the names that PyTorch has for them."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from claret.geometry import FLOAT32, DType, Shape
from claret.runtime.model.declarations import declared_module, property_of
from claret.runtime.model.structure import Body, Op, Structure
from claret.runtime.model.tensors import dtype_of
from claret.runtime.model.weights import final_uses, walk_back

# PyTorch layers that an exporter may write as several, with their parts in order.
PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
EMBEDDINGS = ("Gather", "GatherBlockQuantized")
EXACT = ("Identity", "Cast", "Transpose")
ATTENTION = ("Attention", "QAttention")  # onnxruntime's, which multiply by their weight themselves
REQUANTIZING = ("QLinearMatMul", "QGemm")

_HANDS_ON = (*EXACT, "DequantizeLinear", "QuantizeLinear", "Mul")
_PACKED_MATMULS = ("MatMulNBits", "MatMulBnb4")
_OF_ROUNDED_INPUT = ("MatMulInteger", "MatMulIntegerToFloat", "QAttention")
_LAYERS = ("MatMul", "Gemm", "Conv", "DynamicQuantizeMatMul", *_PACKED_MATMULS, *_OF_ROUNDED_INPUT, *REQUANTIZING)
_BUILDERS_NAMES = {r"^(model\.layers\.\d+)\.attn\.": r"\1.self_attn."}  # onnxruntime-genai's, and transformers'


@dataclass(frozen=True)
class Part:
    module: str
    columns: tuple[int, ...] = ()  # the first and the end; empty for a whole layer


@dataclass(frozen=True)
class Layer:
    op: Op
    weight: str
    shape: Shape  # a convolution's weight's, a table's, or the numbers of inputs and outputs
    dtype: DType
    path: list[Op]  # from the op back to the weight
    parts: list[Part]
    identity: Hashable  # the same for one layer in both branches of an If
    is_named: bool  # the file tells PyTorch's name for it

    @property
    def kind(self) -> str:
        return self.op.proto.op_type

    @property
    def names(self) -> list[str]:
        return [self.weight, self.op.name]

    @property
    def is_quantized(self) -> bool:
        is_float_op = self.kind in ("MatMul", "Gemm", "Conv", "Attention", "Gather")
        return not is_float_op or any(step.op_type == "DequantizeLinear" for step in self.path)

    @property
    def is_conv1d(self) -> bool:
        """Whether it is GPT-2's kind of linear layer, whose weight has a row for each input."""
        is_turned = self.op.attributes.get("transB") or any(step.op_type == "Transpose" for step in self.path)
        return self.kind == "Gemm" and not is_turned and self.weight.endswith(".weight")

    @property
    def has_folded_norm(self) -> bool:
        """Whether it has the names that PyTorch's exporters give to a convolution with a folded BatchNorm."""
        return self.kind == "Conv" and (self.weight.startswith("onnx::") or self.op.inputs[-1].endswith("weight_bias"))

    def width_of(self, part: Part) -> int:
        return self.shape[0] if self.kind == "Conv" else len(range(*part.columns or self.shape[1:]))


class Finder:
    def __init__(self, structure: Structure) -> None:
        self.uses = structure.uses
        self._producers = structure.producers
        self._stored = structure.stored
        self._bodies: dict[Op, Body] = {}
        for body in [structure.main, *(x for op in structure.main.walk() for x in op.bodies.values())]:
            self._bodies |= dict.fromkeys(body.ops, body)

    def layers(self, ops: list[Op]) -> list[Layer]:
        """The layers among these ops, without the adapters' own."""
        found = []
        seen = Counter[tuple[str, Body]]()
        for op in ops:
            if (described := self._describe(op)) and ".lora_" not in op.outputs[0] + described[0]:
                weight, shape, dtype, path = described
                seen[place := (weight, self._bodies[op])] += 1
                identity: Hashable
                if module := declared_module(op.proto):
                    identity = (module, weight)
                    is_named = True
                else:
                    module = self._guess_module(op, weight) or op.name
                    identity = module if op.proto.name.count("/") > 1 else (weight, seen[place])
                    is_named = module != op.name and op.proto.op_type not in ATTENTION
                found.append(Layer(op, weight, shape, dtype, path, self._parts(op, module, shape), identity, is_named))
        return found

    def behind(self, name: str) -> tuple[str, list[Op]]:
        """The tensor that this one is made from, and the nodes on the way back to it."""
        return walk_back(name, self._producers, _HANDS_ON)

    def follow(self, start: str, end: str) -> Op:
        """The node after `start` that makes `end`. That name alone would not tell: an If's branches may both use it."""
        op = self.uses[start][0][0]
        while op.proto.output[0] != end:
            op = self.uses[op.outputs[0]][0][0]
        return op

    def _describe(self, op: Op) -> tuple[str, Shape, DType, list[Op]] | None:
        kind = op.proto.op_type
        if kind == "GatherBlockQuantized":
            return self._describe_packed_table(op)
        is_lookup = kind == "Gather" and not op.attributes.get("axis") and op.inputs[1] not in self._stored
        if kind not in _LAYERS and not is_lookup and op.op_type != "com.microsoft.Attention":
            return None
        rounding = self._producers.get(op.inputs[0])
        if kind in _OF_ROUNDED_INPUT and not (rounding and rounding.op_type == "DynamicQuantizeLinear"):
            return None
        name, path = self.behind(op.inputs[0 if is_lookup else 3 if kind in REQUANTIZING else 1])
        if name not in self._stored:
            return None
        shape = tuple(self._stored[name].tensor.dims)
        dtype = self._type_of(name)
        if kind in _PACKED_MATMULS:
            shape = (op.attributes["K"], op.attributes["N"])
            dtype = self._type_of(op.inputs[2])
            return name, shape if op.attributes.get("transB", 1) else shape[::-1], dtype, path
        if kind != "Conv" and len(shape) != 2:
            return None
        for step in reversed(path):
            shape = tuple(shape[at] for at in permutation(step, len(shape))) if step.op_type == "Transpose" else shape
            if to := step.attributes.get("to") or step.attributes.get("output_dtype"):
                dtype = dtype_of(to)
            elif step.op_type == "DequantizeLinear":
                dtype = self._type_of(step.inputs[1])
        if is_lookup and "float" not in dtype.name:
            return None
        shape = shape[::-1] if op.attributes.get("transB") else shape
        return name, shape, dtype if "float" in dtype.name else FLOAT32, path

    def _describe_packed_table(self, op: Op) -> tuple[str, Shape, DType, list[Op]] | None:
        """A table that is tied to a head is a Reshape of that layer's quantized values."""
        reshape = self._producers.get(op.inputs[0])
        names = reshape.inputs if reshape and reshape.op_type == "Reshape" else op.inputs[:1]
        if op.attributes.get("gather_axis") or not self._stored.keys() >= set(names):
            return None
        shape = self._stored[names[1]].array.tolist() if names[1:] else list(self._stored[names[0]].tensor.dims)
        per_element = 8 // op.attributes.get("bits", 4) if self._type_of(names[0]).name == "uint8" else 1
        dtype = self._type_of(self.behind(op.inputs[2])[0])
        return (names[0], (shape[0], shape[1] * per_element), dtype, []) if len(shape) == 2 else None

    def _type_of(self, name: str) -> DType:
        return dtype_of(self._stored[name].tensor.data_type) if name in self._stored else FLOAT32

    def _guess_module(self, op: Op, weight: str) -> str:
        scopes = property_of(op.proto, "pkg.torch.onnx.name_scopes")
        if op.proto.name.count("/") > 1:  # a Sequential repeats its name in its children's
            steps = [step.strip(".") for step in op.proto.name.split("/")[:-1] if step]
            name = ".".join(x for x, inner in itertools.pairwise([*steps, ""]) if not inner.startswith(f"{x}."))
        elif re.fullmatch(r"\[('[\w.]*', )+'[\w.]*'\]", scopes):
            name = ast.literal_eval(scopes)[-2]
        else:
            named = re.fullmatch(r"(.+)\.weight(_\w+)?", weight)
            name = named[1] if named and len(self.uses[weight]) == 1 else ""
        for pattern, replacement in _BUILDERS_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    def _parts(self, op: Op, module: str, shape: Shape) -> list[Part]:
        """Q, K and V each have their own, where an attention op takes them from this one layer."""
        parent, _, last = module.rpartition(".")
        if op.proto.op_type in EMBEDDINGS:
            return [Part(module)]
        if op.proto.op_type in ATTENTION:
            modules = [f"{module}.{part}" for part in ("query", "key", "value")]
            sizes = op.attributes.get("qkv_hidden_sizes") or [shape[1] // 3] * 3
        elif last == "qkv_proj" and (sizes := self._qkv_sizes(op, shape[-1])):
            modules = [f"{parent}.{part}" for part in PACKED[last]]
        else:
            return [Part(module)]
        return list(map(Part, modules, itertools.pairwise(itertools.accumulate(sizes, initial=0))))

    def _qkv_sizes(self, op: Op, width: int) -> list[int]:
        for reader, _ in final_uses(op.outputs[0], self.uses, {"Add", "Cast", "Identity"}):
            if heads := reader.attributes.get("num_heads"):
                shared = reader.attributes.get("kv_num_heads", heads)
                return [width * count // (heads + 2 * shared) for count in (heads, shared, shared)]
            if reader.op_type == "Split" and len(reader.outputs) == 3 and reader.inputs[-1] in self._stored:
                return list(self._stored[reader.inputs[-1]].array.tolist())
        return []


def permutation(transpose: Op, rank: int) -> list[int]:
    return list(transpose.attributes.get("perm", range(rank)[::-1]))
