"""Writes a model in ONNX's QDQ form: int8 weights, int32 biases, and uint8 activations around each layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import version_converter

from claret.errors import InputError, ModelError
from claret.geometry import FLOAT32, Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.structure import Op
from claret.runtime.model.transforms.batch_norm import fold_batch_norm
from claret.runtime.model.transforms.block_storage import quantize_to_four_bits
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.weight_storage import (
    FIRST_OPSET_WITH_CHANNEL_SCALES,
    can_hold,
    channel_axis,
    quantize_symmetric,
)
from claret.runtime.model.weights import Role, walk_back
from claret.session.core.options import check_choice, check_real
from claret.session.quantization.profile import Profile, profile_for
from claret.session.quantization.ranges import METHODS
from claret.session.training.selection import matches

SCHEMAS = ("symmetric", "asymmetric", "power-of-two")
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")

_REARRANGING = ("Identity", "Transpose", "Reshape")
_CLIPPING = ("Relu", "Clip")
_SMALLEST_TABLE = 1024
_LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class _Settings:
    profile: Profile
    schema: str
    ranges: str
    percentile: float
    largest_weight: int
    for_training: bool


def quantize(
    model: ModelSource,
    profile: Profile | FilePath | None = None,
    schema: str = "symmetric",
    ranges: str = "min-max",
    percentile: float = 99.99,
    keep_float: Sequence[str] | str = (),
    weight_bits: int = 7,
    for_training: bool = False,
) -> Model:
    """A model that claret and onnxruntime run in integers.

    Args:
        model: As for `Session`.
        profile: A `Profile` or its file. By default the one that `calibrate` left in the cache. 4 bits need none.
        schema: "symmetric", "asymmetric" or "power-of-two", for the activations.
        ranges: "min-max", "percentile" or "kl".
        percentile: For `ranges="percentile"`.
        keep_float: Patterns over the names and op types of nodes to leave alone.
        weight_bits: 7, which AVX2 multiplies without overflow; 8; or 4, in blocks of 32.
        for_training: Keeps float weights that the graph rounds, for quantization-aware training.

    Raises:
        InputError: The profile is missing, or belongs to another model.
        ModelError: The model has no layer to quantize.

    Example:
        >>> claret.quantize("model.onnx", claret.calibrate("model.onnx", [{"x": x}])).save("int8.onnx")
    """
    loaded = load(model)
    if weight_bits not in (4, 7, 8) or (weight_bits == 4 and for_training):
        raise InputError(f"weight_bits must be 7 or 8, or without for_training 4, but is {weight_bits!r}")
    names = list(dict.fromkeys(name for op in loaded.structure.ops for name in (op.name, op.op_type)))
    kept = frozenset[str]().union(*matches("keep_float", keep_float, names, "node or op type").values())
    if weight_bits == 4:
        return quantize_to_four_bits(loaded, kept)
    if not check_real("percentile", percentile, at_most=100) > 50:
        raise InputError(f"percentile must be above 50, such as 99.99, but is {percentile!r}")
    choices = (
        check_choice("schema", schema.replace("_", "-") if isinstance(schema, str) else schema, SCHEMAS),
        check_choice("ranges", ranges, METHODS),
    )
    settings = _Settings(profile_for(loaded, profile), *choices, percentile, 2 ** (weight_bits - 1) - 1, for_training)
    loaded = _with_channel_scales(loaded)
    quantizer = _Quantizer(Editor(loaded if for_training else fold_batch_norm(loaded)), settings)
    ops = [op for op in quantizer.editor.ops if kept.isdisjoint((op.name, op.op_type))]
    if not (done := [op for op in ops if quantizer.add(op)]):
        raise ModelError("the model has no Conv, Gemm or MatMul with float32 weights to quantize")
    quantizer.round_results(ops, done)
    return quantizer.editor.finish()


def _with_channel_scales(model: Model) -> Model:
    if model.opsets.get("", 0) >= FIRST_OPSET_WITH_CHANNEL_SCALES:
        return model
    try:
        proto = version_converter.convert_version(model.to_proto(), FIRST_OPSET_WITH_CHANNEL_SCALES)
    except (RuntimeError, version_converter.ConvertError, onnx.checker.ValidationError) as error:
        raise ModelError(
            f"a scale for each channel needs opset 13, and the model cannot be converted to it: {error}"
        ) from error
    proto.ir_version = max(proto.ir_version, 7)
    return load(proto)


def _nonzero_scale(step: float) -> Array:
    return np.array(step if 1e-30 < step < math.inf else 1, FLOAT32)


class _Quantizer:
    def __init__(self, editor: Editor, settings: _Settings) -> None:
        self.editor = editor
        self._settings = settings
        self._model = editor.model
        self._producers = editor.producers
        self._main = set(self._model.structure.main.ops)
        self._activations: dict[str, tuple[str, float]] = {}
        self._weights: dict[tuple[str, int, bytes], str] = {}

    def add(self, op: Op) -> bool:
        position = 0 if op.op_type == "Gather" else 1
        values = self._values(op.inputs[position]) if op.op_type in (*LAYERS, "Gather") else None
        if values is None or values.ndim < 2:
            return False
        axis = channel_axis(op, position, values.ndim)
        name = op.inputs[position]
        if op.op_type == "Gather":
            if values.size < _SMALLEST_TABLE:
                return False
            op.proto.input[0] = self._weight(op, name, values, axis, quantize_symmetric(name, values, axis)[1])
            self.editor.put_before(op)
            return True
        if op.inputs[0] not in self._settings.profile.tensors:  # in a branch that the sample data did not take
            return False
        op.proto.input[0], input_scale = self._activation(op)
        # onnxruntime has no scale for each channel of a stack of matrices.
        is_stack = op.op_type == "MatMul" and values.ndim > 2
        _, scales = quantize_symmetric(name, values, None if is_stack else axis, self._settings.largest_weight)
        bias = self._values(op.inputs[2]) if op.inputs[2:] and not self._settings.for_training else None
        bias = bias if bias is not None and bias.shape == (scales.size,) else None
        if bias is not None:  # a channel with tiny weights must leave its bias room
            scales = np.maximum(scales, (np.abs(bias) / (input_scale * _LARGEST_BIAS)).reshape(scales.shape))
        scales = self._fit_schema(scales)
        op.proto.input[1] = self._weight(op, name, values, axis, scales)
        if bias is not None:
            steps = (scales.ravel() * FLOAT32.type(input_scale)).astype(FLOAT32)
            stored = [
                self.editor.weight(f"{op.inputs[2]}.{part}", x)
                for part, x in [("int32", np.rint(bias / steps.astype(float)).astype(np.int32)), ("scale", steps)]
            ]
            op.proto.input[2] = self.editor.node("DequantizeLinear", stored, f"{op.inputs[2]}.float", axis=0)
        self.editor.put_before(op)
        return True

    def _values(self, name: str) -> Array | None:
        """The values of a float32 parameter that is no mask, seen through the nodes that only rearrange it."""
        if weight := self._model.weights.get(name):
            if weight.dtype != FLOAT32 or weight.role is Role.STATISTIC:
                return None
            floats = self._model.values(name)
            return floats if can_hold("int8", floats) else None
        op = self._producers.get(name)
        stored = self._model.structure.stored
        if not op or op.op_type not in _REARRANGING or (values := self._values(op.inputs[0])) is None:
            return None
        if op.op_type == "Reshape":
            shape = stored.get(op.inputs[1])
            return values.reshape(shape.array) if shape and shape.array.all() else None
        return values.transpose(op.attributes.get("perm")) if op.op_type == "Transpose" else values

    def _weight(self, op: Op, name: str, values: Array, axis: int, scales: Array) -> str:
        editor = self.editor
        key = name, axis, scales.tobytes()
        if op in self._main and key in self._weights:
            return self._weights[key]
        flat = scales.ravel() if scales.size > 1 else scales.reshape(())
        grid = [editor.weight(f"{name}.scale", flat), editor.weight(f"{name}.zero", np.zeros(flat.shape, np.int8))]
        if self._settings.for_training:
            quantized = editor.node(
                "QuantizeLinear", [op.proto.input[op.inputs.index(name)], *grid], f"{name}.int8", axis=axis
            )
        else:
            quantized = editor.weight(f"{name}.int8", np.rint(values / scales).astype(np.int8))
        result = editor.node("DequantizeLinear", [quantized, *grid], f"{name}.float", axis=axis)
        if op in self._main:
            self._weights[key] = result
        return result

    def round_results(self, ops: list[Op], layers: list[Op]) -> None:
        """onnxruntime runs a convolution in integers only if its result is rounded too. So are sums of those."""
        uses = self.editor.uses
        returned = {spec.name for spec in self._model.outputs}
        convolutions = {op for op in layers if op.op_type == "Conv"}
        rounded = set[str]()
        for op in (op for op in ops if op in self._main):
            follows = op.op_type in ("Add", "MaxPool") and rounded.issuperset(op.inputs)
            if op not in convolutions and not follows:
                continue
            last = op
            if len(readers := uses[op.outputs[0]]) == 1 and readers[0][0].op_type in _CLIPPING:
                last = readers[0][0]
            name = last.outputs[0]
            if name in returned or op.outputs[0] in returned or name not in self._settings.profile.tensors:
                continue
            rounded.add(name)
            for reader, position in uses[name]:
                if reader.proto.input[position] == name and reader in self._main:
                    reader.proto.input[position] = self._round_once(name)[0]
                    self.editor.put_after(last)

    def _activation(self, op: Op) -> tuple[str, float]:
        name = op.inputs[0]
        if op not in self._main:
            return self._round(name, op.proto.input[0])
        result = self._round_once(name)
        if name in self._producers and self._producers[name] in self._main:  # ahead of every reader
            self.editor.put_after(self._producers[name])
        return result

    def _round_once(self, name: str) -> tuple[str, float]:
        if name not in self._activations:
            self._activations[name] = self._round(name, name)
        return self._activations[name]

    def _round(self, name: str, source: str) -> tuple[str, float]:
        """Round a tensor to uint8, which onnxruntime's kernels for x86 take. A symmetric range has its zero at 128."""
        editor = self.editor
        settings = self._settings
        measured, _ = walk_back(name, self._producers, ["MaxPool"])  # which keeps its input's grid
        low, high = settings.profile.tensors[measured].range(settings.ranges, settings.percentile)
        is_clipped = measured in self._producers and self._producers[measured].op_type in _CLIPPING and low >= 0
        if settings.schema == "asymmetric" or is_clipped:
            scale = self._fit_schema(_nonzero_scale((high - low) / 255))
            zero = int(np.clip(np.rint(-low / scale), 0, 255))
        else:
            scale = self._fit_schema(_nonzero_scale(max(-low, high) / 127))
            zero = 128
        grid = [editor.weight(f"{name}.scale", scale), editor.weight(f"{name}.zero", np.uint8(zero))]
        quantized = editor.node("QuantizeLinear", [source, *grid], f"{name}.uint8")
        return editor.node("DequantizeLinear", [quantized, *grid], f"{name}.float"), float(scale)

    def _fit_schema(self, scales: Array) -> Array:
        return np.asarray(2 ** np.ceil(np.log2(scales)) if self._settings.schema == "power-of-two" else scales, FLOAT32)
