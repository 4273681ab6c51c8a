"""Writes MindSpore Lite files with the flatbuffers library. It shares nothing with claret's reader.

A table is a dict from a field's position in the schema to its value. Arrays and numbers have numpy's types.
"""

import flatbuffers
import numpy as np

# Each op's number in the schema's union, and its table's fields in order.
_POOL = "kernel_size strides pad pad_mode round_mode format is_global activation"
_OPS = {
    "Abs": (1, ""),
    "Activation": (2, "activation alpha min_val max_val approximate"),
    "Adam": (4, "use_locking use_nesterov"),
    "AddFusion": (5, "activation"),
    "ApplyMomentum": (10, "use_nesterov"),
    "AvgPoolFusion": (17, _POOL),
    "BiasAdd": (23, ""),
    "BiasAddGrad": (26, ""),
    "Concat": (31, "axis"),
    "Conv2DFusion": (35, "format kernel_size stride dilation pad_mode pad_list mode group inputs outputs activation"),
    "Flatten": (61, ""),
    "FullConnection": (67, "has_bias use_axis axis activation"),
    "FusedBatchNorm": (68, "epsilon momentum"),
    "Gather": (69, ""),
    "LayerNormFusion": (75, "begin_norm_axis epsilon"),
    "LRN": (85, ""),
    "MatMulFusion": (89, "transpose_a transpose_b activation"),
    "MaxPoolFusion": (92, _POOL),
    "PadFusion": (107, "paddings padding_mode constant_value"),
    "ReduceFusion": (118, "keep_dims mode"),
    "Reshape": (119, ""),
    "SGD": (129, "nesterov dampening weight_decay"),
    "Softmax": (138, "axis"),
    "SoftmaxCrossEntropyWithLogits": (139, ""),
    "SparseSoftmaxCrossEntropyWithLogits": (143, ""),
    "StridedSlice": (151, "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"),
    "SubFusion": (152, "activation"),
    "Transpose": (162, ""),
}
_BYTE_ENUMS = ("activation", "pad_mode", "round_mode", "padding_mode", "mode")
_TYPES = {"int8": 32, "int32": 34, "float16": 42, "float32": 43}

RELU, RELU6, LEAKY_RELU, TANH, HSWISH, GELU = 1, 3, 5, 10, 12, 19
SAME, VALID = 1, 2


class Graph:
    """Its methods return the index of a new tensor."""

    def __init__(self):
        self.tensors, self.nodes, self.inputs = [], [], []

    def input(self, name, shape, dtype="float32"):
        self.inputs.append(self._tensor(name, shape, dtype))
        return self.inputs[-1]

    def stored(self, values, name="", scales=()):
        """With `scales`, each with its zero point, the values are quantized."""
        index = self._tensor(name, values.shape, values.dtype.name)
        self.tensors[index][6] = np.frombuffer(values.tobytes(), np.uint8)
        self.tensors[index][7] = [{0: np.float64(scale), 1: np.int32(zero), 6: np.True_} for scale, zero in scales]
        return index

    def node(self, op, *inputs, name=None, shape=(), **settings):
        """An input is a tensor's index, or values to store."""
        number, fields = _OPS[op]
        table = {fields.split().index(key): _typed(key, value) for key, value in settings.items()}
        indices = [x if type(x) is int else self.stored(x) for x in inputs]
        name = name or f"Default/{op}-op{len(self.nodes)}"
        output = self._tensor(name, shape, "float32")
        self.nodes.append({0: name, 2: {0: np.uint8(number), 1: table}, 3: np.uint32(indices), 4: np.uint32([output])})
        return output

    def to_bytes(self, *outputs):
        root = {0: "net", 1: "2.3.0", 3: np.uint32(self.inputs), 4: np.uint32(outputs), 6: self.nodes, 7: self.tensors}
        builder = flatbuffers.Builder()
        builder.Finish(_write(builder, root), b"MSL2")
        return bytes(builder.Output())

    def _tensor(self, name, shape, dtype):
        self.tensors.append({1: np.int32(_TYPES[dtype]), 2: np.int32(shape), 9: name})
        return len(self.tensors) - 1


def _typed(key, value):
    if key in _BYTE_ENUMS:
        return np.int8(value)
    return (
        np.float32(value)
        if isinstance(value, float)
        else np.bool_(value)
        if isinstance(value, bool)
        else np.int64(value)
    )


def _write(builder, value):
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_write(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    offsets = {slot: _write(builder, item) for slot, item in value.items() if not isinstance(item, np.generic)}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, item in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            getattr(builder, f"Prepend{item.dtype.name.capitalize()}Slot")(slot, item.item(), None)
    return builder.EndObject()
