"""What a graph does with a stored tensor. Each question looks only at the nodes near it."""

from collections.abc import Container, Iterator

from claret.runtime.model.structure import Op, Structure, Use
from claret.runtime.model.tensors import dtype_of
from claret.runtime.model.weights import PASS_THROUGH, final_uses

_SETTING_INPUTS = {
    "Attention": (3,),
    "Clip": (1, 2),
    "DequantizeLinear": (1,),
    "Dropout": (1,),
    "NegativeLogLikelihoodLoss": (2,),
    "NonMaxSuppression": (3, 4),
    "OneHot": (1, 2),
    "Pad": (2,),
    "Pow": (1,),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "QuantizeLinear": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
    "RotaryEmbedding": (1, 2),
    "STFT": (2,),
    "SoftmaxCrossEntropyLoss": (2,),
    "Upsample": (1,),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.MatMulNBits": (2, 3),
    "com.microsoft.RotaryEmbedding": (2, 3),
}
# By the op's name without its domain. Every float input of a QLinear op is a scale too.
_SCALE_INPUTS = {
    "DequantizeLinear": (1,),
    "DynamicQuantizeLSTM": (8, 10),
    "DynamicQuantizeMatMul": (2,),
    "GatherBlockQuantized": (2,),
    "MatMulBnb4": (2,),
    "MatMulIntegerToFloat": (2, 3),
    "MatMulNBits": (2, 3),
    "QAttention": (3, 4),
    "QEmbedLayerNormalization": (8, 9, 10, 11, 12),
    "QGemm": (1, 4, 7),
    "QuantizeLinear": (1,),
}
_STATE_INPUTS = {"LSTM": (5, 6), "DynamicQuantizeLSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
_LINEAR_OPS = {
    "Conv",
    "ConvTranspose",
    "DeformConv",
    "Einsum",
    "FusedConv",
    "FusedGemm",
    "FusedMatMul",
    "Gemm",
    "MatMul",
}
_INTEGER_OPS = {"MatMulInteger", "ConvInteger", "DynamicQuantizeLinear"}
REARRANGING = PASS_THROUGH | {"Flatten", "Slice", "Split", "Tile", "Transpose"}
_ROUNDING = {"DequantizeLinear", "QuantizeLinear"}
_RESCALING = {"Add", "Div", "Mul", "Sub"}
_PREPROCESSING = _RESCALING | {"Cast", "Identity", "Transpose"}
_NEARBY = 8  # nodes


def kind_of(op: Op) -> str:
    return op.op_type.rpartition(".")[2]


def is_linear(use: Use) -> bool:
    return kind_of(use[0]) in _LINEAR_OPS


def is_layer_weight(use: Use) -> bool:
    """An input that holds a parameter wherever the op is used."""
    kind = kind_of(use[0])
    if kind in _STATE_INPUTS:
        return use[1] in (1, 2, 3, 7)
    return use[1] > 0 and (kind.endswith("Normalization") or kind == "PRelu")


def is_initial_state(use: Use) -> bool:
    """A recurrent layer's first state, or the first value of something that a loop changes."""
    op, position = use
    if op.op_type in ("Loop", "Scan"):
        return _carried_name(use) is not None and not _is_invariant(use)
    return position in _STATE_INPUTS.get(kind_of(op), ())


def _carried_name(use: Use) -> str | None:
    """The name that a loop's body has for this input, if each trip hands it on to the next."""
    op, position = use
    if op.op_type not in ("Loop", "Scan") or "body" not in op.bodies:
        return None
    names = op.bodies["body"].inputs
    if op.op_type == "Loop":
        return names[position] if 2 <= position < len(names) else None
    return names[position] if position < len(names) - op.attributes.get("num_scan_inputs", 0) else None


def _is_invariant(use: Use) -> bool:
    """Whether a loop hands this input on as it is. That is how a weight enters a loop from TensorFlow."""
    op, position = use
    if (name := _carried_name(use)) is None:
        return False
    body = op.bodies["body"]
    copies = {name}
    for inner in body.ops:
        if inner.op_type == "Identity" and not copies.isdisjoint(inner.inputs):
            copies.update(inner.outputs)
    at = position - 1 if op.op_type == "Loop" else position
    return not copies.isdisjoint(body.outputs[at : at + 1])


class Usage:
    def __init__(self, structure: Structure) -> None:
        self.uses = structure.uses
        self._producers = structure.producers
        self._stored = structure.stored
        self._inputs = set(structure.main.inputs)

    def readers(self, name: str) -> list[Use]:
        """The nodes that compute with a tensor's values."""
        found = final_uses(name, self.uses, REARRANGING | _ROUNDING)
        found += [use for use in final_uses(name, self.uses, REARRANGING) if use[0].op_type in _ROUNDING and use[1]]
        readers = []
        for use in found:
            if _is_invariant(use):
                readers += self.readers(_carried_name(use) or "")
            elif use[0].op_type not in ("Shape", "Size"):
                readers.append(use)
        return readers

    def is_repeated(self, name: str) -> bool:
        """Whether a node fills a larger tensor with it."""
        uses = final_uses(name, self.uses, PASS_THROUGH - {"Concat", "Expand"})
        return any(op.op_type in ("Expand", "Tile") and position == 0 for op, position in uses)

    def is_layer_input(self, use: Use) -> bool:
        """Whether a stored matrix is applied to it, as to the first state of a recurrence that was unrolled."""
        op, position = use
        if op.op_type not in ("Gemm", "MatMul") or position != 0:
            return False
        return self._origin(op.inputs[1], REARRANGING) in self._stored

    def is_setting(self, use: Use, is_single: bool) -> bool:
        return use[1] in _SETTING_INPUTS.get(use[0].op_type, ()) or (is_single and self._adds_epsilon(use[0]))

    def is_quantization_scale(self, use: Use) -> bool:
        op, position = use
        if op.op_type != "Mul":
            return position in _SCALE_INPUTS.get(kind_of(op), ()) or kind_of(op).startswith("QLinear")
        origin = self._origin(_other_operand(use), REARRANGING | {"Gather", "Sub"})
        if origin in self._stored:
            return dtype_of(self._stored[origin].tensor.data_type).name.removeprefix("u") in ("int8", "int4")
        return origin in self._producers and self._producers[origin].op_type in _INTEGER_OPS

    def follows_layer(self, use: Use) -> bool:
        """Whether it is the bias of a linear layer, or the scale or bias of a normalization."""
        through = REARRANGING | {"Mul"} if use[0].op_type == "Add" else REARRANGING
        if use[0].op_type not in ("Add", "Mul") or not (layer := self._producer(_other_operand(use), through)):
            return False
        if layer.op_type == "InstanceNormalization":  # as GroupNorm is written
            return True
        return use[0].op_type == "Add" and kind_of(layer) in _LINEAR_OPS and not self._multiplies_activations(layer)

    def scales_attention(self, use: Use) -> bool:
        if use[0].op_type not in ("Mul", "Div"):
            return False
        around = [self._producer(_other_operand(use), REARRANGING), *(op for op, _ in self._later(use[0]))]
        return any(op and self._multiplies_activations(op) for op in around)

    def makes_angles(self, use: Use) -> bool:
        """Whether only sines and cosines are taken of its product."""
        if use[0].op_type not in ("Mul", "Div", "MatMul", "Einsum"):
            return False
        later = [op for op, _ in self._later(use[0])]
        later = [x for op in later for x in ([y for y, _ in self._later(op)] if op.op_type == "Mul" else [op])]
        return {op.op_type for op in later} == {"Sin", "Cos"}

    def rescales_input(self, use: Use) -> bool:
        """Whether it shifts or scales an input of the model, on which only such steps have been taken."""
        op, position = use
        if op.op_type not in _RESCALING or (position == 0 and op.op_type in ("Sub", "Div")):
            return False
        *steps, origin = self._path(_other_operand(use), _PREPROCESSING)
        operands = (name for step in steps for name in self._producers[step].inputs[1:])
        return origin in self._inputs and all(self._origin(name, REARRANGING) in self._stored for name in operands)

    def standardizes_input(self, use: Use) -> bool:
        """Whether it is the mean or the deviation in (x - mean) / deviation."""
        if use[0].op_type == "Add" or not self.rescales_input(use):
            return False
        steps = [use[0], *map(self._producers.get, self._path(_other_operand(use), _PREPROCESSING))]
        return any(step and step.op_type == "Sub" for step in steps)

    def _adds_epsilon(self, op: Op) -> bool:
        """Whether the node keeps a value away from zero, before a root, a logarithm or a division."""
        if op.op_type not in ("Add", "Max") or not op.outputs:
            return False
        later = final_uses(op.outputs[0], self.uses)
        guarded = {("Sqrt", 0), ("Log", 0), ("Reciprocal", 0), ("Pow", 0), ("Div", 1)}
        return bool(later) and all((user.op_type, position) in guarded for user, position in later)

    def _multiplies_activations(self, op: Op) -> bool:
        origins = (self._origin(name, REARRANGING | _ROUNDING) for name in op.inputs)
        return op.op_type in ("MatMul", "Einsum") and not any(name in self._stored for name in origins)

    def _later(self, op: Op) -> list[Use]:
        return [use for name in op.outputs for use in self.readers(name)]

    def _producer(self, name: str, through: Container[str]) -> Op | None:
        return self._producers.get(self._origin(name, through))

    def _origin(self, name: str, through: Container[str]) -> str:
        return list(self._path(name, through))[-1]

    def _path(self, name: str, through: Container[str]) -> Iterator[str]:
        """A tensor, and those before it along the first inputs of such ops."""
        for _ in range(_NEARBY):
            yield name
            if not (op := self._producers.get(name)) or op.op_type not in through or not op.inputs:
                return
            name = op.inputs[0]


def _other_operand(use: Use) -> str:
    return use[0].inputs[-1 if use[1] == 0 else 0]
