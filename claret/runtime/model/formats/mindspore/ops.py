"""MindSpore Lite's ops in ONNX's. Each function gets the writer, the op's settings and its tensors' indices.

Images stay NHWC, as in the file; a convolution or pooling is wrapped in transposes, which cost a session nothing.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from claret.errors import ModelError
from claret.runtime.model.formats.flatbuffer import Table
from claret.runtime.model.formats.mindspore.tables import DTYPES
from claret.runtime.model.formats.mindspore.writer import TO_NCHW, TO_NHWC, Writer

Conversion = Callable[..., Any]
CONVERSIONS: dict[str, Conversion] = {}

_SAME, _VALID = 1, 2
_PLAIN_ACTIVATIONS = {
    1: "Relu",
    2: "Sigmoid",
    6: "Abs",
    8: "Softsign",
    9: "Softplus",
    10: "Tanh",
    11: "Selu",
    12: "HardSwish",
    17: "Sign",
}
_REDUCTIONS = ("Mean", "Max", "Min", "Prod", "Sum", "SumSquare", "L1", None, "L2")
_END = 2**62


def converts(*ops: str) -> Callable[[Conversion], Conversion]:
    def register(function: Conversion) -> Conversion:
        CONVERSIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def _unsupported(w: Writer, what: str) -> ModelError:
    assert w.current is not None
    return ModelError(f"claret does not support {what}, in the {w.current.op} node {w.current.name!r}")


def _direct(op_type: str, fused_field: int | None, w: Writer, settings: Table, *inputs: int) -> str:
    y = w.node(op_type, *map(w.name_of, inputs))
    return y if fused_field is None else _activate(w, y, settings.scalar(fused_field, "b"))  # type: ignore[no-any-return]


_SAME_NAME = "Abs Ceil Cos Equal Erf Floor Greater Less Log Neg Reciprocal Round Sin Sqrt Where"
_RENAMED = {
    "AddN": "Sum", "BiasAdd": "Add", "GreaterEqual": "GreaterOrEqual", "LessEqual": "LessOrEqual", "LogicalAnd": "And",
    "LogicalNot": "Not", "LogicalOr": "Or", "Maximum": "Max", "Minimum": "Min", "RealDiv": "Div", "Select": "Where",
    "PReLUFusion": "PRelu",
}  # fmt: skip
for _op, _op_type in ({name: name for name in _SAME_NAME.split()} | _RENAMED).items():
    CONVERSIONS[_op] = functools.partial(_direct, _op_type, None)
for _op_type in "Add", "Sub", "Mul", "Div":
    CONVERSIONS[f"{_op_type}Fusion"] = functools.partial(_direct, _op_type, 0)

CONVERSIONS |= {
    "Depend": lambda w, _, x, *__: w.name_of(x),
    "Square": lambda w, _, x: _square(w, w.name_of(x)),
    "SquaredDifference": lambda w, _, a, b: _square(w, w.node("Sub", w.name_of(a), w.name_of(b))),
    "Rsqrt": lambda w, _, x: w.node("Reciprocal", w.node("Sqrt", w.name_of(x))),
    "NotEqual": lambda w, _, a, b: w.node("Not", w.node("Equal", w.name_of(a), w.name_of(b))),
    "LeakyRelu": lambda w, s, x: w.node("LeakyRelu", w.name_of(x), alpha=s.scalar(0, "f", 0.0)),
    "Elu": lambda w, s, x: w.node("Elu", w.name_of(x), alpha=s.scalar(0, "f", 0.0)),
    "Eltwise": lambda w, s, *xs: w.node(("Mul", "Sum", "Max")[s.scalar(0, "b")], *map(w.name_of, xs)),
    "Softmax": lambda w, s, x: w.node("Softmax", w.name_of(x), axis=[*s.ints(0), -1][0]),
    "LogSoftmax": lambda w, s, x: w.node("LogSoftmax", w.name_of(x), axis=s.scalar(0, "q")),
    "Flatten": lambda w, s, x: w.node("Flatten", w.name_of(x), axis=s.scalar(0, "q", 1)),
    "Concat": lambda w, s, *xs: w.node("Concat", *map(w.name_of, xs), axis=s.scalar(0, "q")),
    "Reshape": lambda w, _, x, shape: w.node("Reshape", w.name_of(x), w.vector(shape)),
    "Transpose": lambda w, _, x, order: w.transpose(w.name_of(x), w.ints(order)),
    "ExpandDims": lambda w, _, x, axis: w.node("Unsqueeze", w.name_of(x), w.vector(axis)),
    "Unsqueeze": lambda w, s, x: w.node("Unsqueeze", w.name_of(x), w.constant(s.ints(0))),
    "Squeeze": lambda w, s, x: w.node("Squeeze", w.name_of(x), *([w.constant(s.ints(0))] if s.ints(0) else [])),
    "TileFusion": lambda w, _, x, counts: w.node("Tile", w.name_of(x), w.vector(counts)),
    "Gather": lambda w, _, x, at, axis: w.node("Gather", w.name_of(x), w.longs(at), axis=w.ints(axis)[0]),
    "GatherNd": lambda w, _, x, at: w.node("GatherND", w.name_of(x), w.longs(at)),
    "Shape": lambda w, _, x: w.node("Cast", w.node("Shape", w.name_of(x)), to=TensorProto.INT32),
    "Fill": lambda w, _, value, shape: w.node("Expand", w.name_of(value), w.vector(shape)),
    "BroadcastTo": lambda w, s, x, shape=None: w.node(
        "Expand", w.name_of(x), w.constant(np.abs(s.ints(0))) if shape is None else w.vector(shape)
    ),
    "OnesLike": lambda w, _, x: _filled_like(w, w.name_of(x), 1),
    "ZerosLike": lambda w, _, x: _filled_like(w, w.name_of(x), 0),
    "Range": lambda w, s, *xs: w.node(
        "Range",
        *(
            [_scalar(w, w.name_of(x)) for x in xs]
            if len(xs) == 3
            else [w.constant(s.scalar(at, "q", at == 3), np.int32) for at in (1, 2, 3)]
        ),
    ),
    "Dropout": lambda w, s, x: w.node("Dropout", w.name_of(x), w.real(1 - s.scalar(0, "f", 0.5))),
}


def _square(w: Writer, x: str) -> Any:
    return w.node("Mul", x, x)


def _scalar(w: Writer, x: str) -> Any:
    return w.node("Reshape", x, w.constant([]))


def _filled_like(w: Writer, x: str, value: float) -> Any:
    return w.node("Expand", w.node("CastLike", w.real(value), x), w.node("Shape", x))


def _activate(w: Writer, x: str, kind: int, settings: Table | None = None) -> Any:
    alpha, low, high = (settings.scalar(field, "f", 0.0) if settings else 0.0 for field in (1, 2, 3))
    if kind in (0, 15):
        return x
    if kind in _PLAIN_ACTIVATIONS:
        return w.node(_PLAIN_ACTIVATIONS[kind], x)
    if kind in (3, 7, 16):
        return w.node("Clip", x, *map(w.real, {3: (0, 6), 7: (-1, 1), 16: (low, high)}[kind]))
    if kind in (4, 5, 13):
        return w.node({4: "Elu", 5: "LeakyRelu", 13: "HardSigmoid"}[kind], x, alpha=1 / 6 if kind == 13 else alpha)
    if kind in (18, 20):  # Swish and the fast GELU
        return w.node("Mul", x, w.node("Sigmoid", x if kind == 18 else w.node("Mul", x, w.real(1.702))))
    if kind != 19:
        raise _unsupported(w, f"the activation number {kind}")
    if settings and settings.scalar(4, "?"):
        cubic = w.node("Add", x, w.node("Mul", w.node("Mul", _square(w, x), x), w.real(0.044715)))
        curve = w.node("Tanh", w.node("Mul", cubic, w.real(math.sqrt(2 / math.pi))))
    else:
        curve = w.node("Erf", w.node("Div", x, w.real(math.sqrt(2))))
    return w.node("Mul", w.node("Mul", x, w.node("Add", curve, w.real(1))), w.real(0.5))


@converts("Activation")
def activation(w: Writer, settings: Table, x: int) -> Any:
    return _activate(w, w.name_of(x), settings.scalar(0, "b"), settings)


@converts("Clip")
def clip(w: Writer, settings: Table, x: int, *bounds: int) -> Any:
    limits = [_scalar(w, w.name_of(bound)) for bound in bounds] or [
        w.real(settings.scalar(field, "f")) for field in (1, 0)
    ]
    return w.node("Clip", w.name_of(x), *limits)


@converts("ExpFusion")
def exp(w: Writer, settings: Table, x: int) -> Any:
    rate = 1 if (base := settings.scalar(0, "f", -1)) == -1 else math.log(base)
    return w.node("Exp", _affine(w, w.name_of(x), settings.scalar(1, "f", 1) * rate, settings.scalar(2, "f") * rate))


@converts("PowFusion")
def power(w: Writer, settings: Table, x: int, exponent: int) -> Any:
    return w.node(
        "Pow", _affine(w, w.name_of(x), settings.scalar(0, "f", 1), settings.scalar(1, "f")), w.name_of(exponent)
    )


def _affine(w: Writer, x: str, scale: float, shift: float) -> Any:
    x = x if scale == 1 else w.node("Mul", x, w.real(scale))
    return w.node("Add", x, w.real(shift)) if shift else x


@converts("Cast")
def cast(w: Writer, _: Table, x: int, to: int) -> Any:
    dtype = DTYPES[w.ints(to)[0]]
    return w.node(
        "Cast", w.name_of(x), to=TensorProto.FLOAT if dtype == np.float16 else helper.np_dtype_to_tensor_dtype(dtype)
    )


def _padding(mode: int, pads: list[int]) -> dict[str, Any]:
    if mode == _SAME:
        return {"auto_pad": "SAME_UPPER"}
    top, bottom, left, right = pads if pads and mode != _VALID else [0] * 4
    return {"pads": [top, left, bottom, right]}


@converts("Conv2DFusion")
def conv(w: Writer, settings: Table, x: int, weight: int, *bias: int) -> Any:
    window = {"strides": settings.ints(2)[-2:] or [1, 1], "dilations": settings.ints(3)[-2:] or [1, 1]}
    padding = _padding(settings.scalar(4, "b"), settings.ints(5))
    is_only_dilated = window["dilations"] != [1, 1] and window["strides"] == [1, 1]
    if "auto_pad" in padding and is_only_dilated:  # onnxruntime has only pads for this
        spans = [(size - 1) * gap for size, gap in zip(settings.ints(1)[-2:], window["dilations"], strict=True)]
        padding = {"pads": [span // 2 for span in spans] + [span - span // 2 for span in spans]}
    operands = [w.transpose(w.name_of(index), TO_NCHW) for index in (x, weight)]
    y = w.node("Conv", *operands, *map(w.name_of, bias), group=settings.scalar(7, "q") or 1, **window, **padding)
    return w.transpose(_activate(w, y, settings.scalar(10, "b")), TO_NHWC)


def _pool(kind: str, w: Writer, settings: Table, x: int) -> Any:
    image = w.transpose(w.name_of(x), TO_NCHW)
    if settings.scalar(6, "?"):
        y = w.node(f"Global{kind}Pool", image)
    else:
        padding = _padding(settings.scalar(3, "b"), settings.ints(2))
        rounding = {"ceil_mode": settings.scalar(4, "b")} if "pads" in padding else {}
        y = w.node(
            f"{kind}Pool",
            image,
            kernel_shape=settings.ints(0)[-2:],
            strides=settings.ints(1)[-2:],
            **padding,
            **rounding,
        )
    return w.transpose(_activate(w, y, settings.scalar(7, "b")), TO_NHWC)


CONVERSIONS |= {"MaxPoolFusion": functools.partial(_pool, "Max"), "AvgPoolFusion": functools.partial(_pool, "Average")}


@converts("FusedBatchNorm")
def batch_norm(w: Writer, settings: Table, x: int, *weights: int) -> Any:
    """Lite has it only for images, or rows."""
    is_image = len(w.file.tensors[x].shape) != 2
    options = {"epsilon": settings.scalar(0, "f", 1e-4), "momentum": 1 - settings.scalar(1, "f", 0.9)}
    y = w.node(
        "BatchNormalization",
        w.transpose(w.name_of(x), TO_NCHW) if is_image else w.name_of(x),
        *map(w.name_of, weights),
        **options,
    )
    return w.transpose(y, TO_NHWC) if is_image else y


@converts("BatchNorm")
def plain_batch_norm(w: Writer, settings: Table, x: int, mean: int, variance: int) -> Any:
    spread = np.sqrt(w.values_of(variance) + settings.scalar(0, "f"))
    return w.node(
        "Div", w.node("Sub", w.name_of(x), w.constant(w.values_of(mean), np.float32)), w.constant(spread, np.float32)
    )


@converts("ScaleFusion")
def scale(w: Writer, settings: Table, x: int, factor: int, *bias: int) -> Any:
    axis = settings.scalar(0, "q")
    rank = len(w.file.tensors[x].shape) or 4
    after = (rank - axis if axis >= 0 else -axis) - len(w.file.tensors[factor].shape)
    y = w.name_of(x)
    for op_type, operand in zip(("Mul", "Add"), map(w.name_of, (factor, *bias)), strict=False):
        y = w.node(op_type, y, w.node("Unsqueeze", operand, w.constant(range(-after, 0))) if after > 0 else operand)
    return _activate(w, y, settings.scalar(1, "b"))


@converts("LayerNormFusion")
def layer_norm(w: Writer, settings: Table, *inputs: int) -> Any:
    return w.node(
        "LayerNormalization",
        *map(w.name_of, inputs),
        axis=settings.scalar(0, "q"),
        epsilon=settings.scalar(1, "f", 1e-5),
    )


@converts("MatMulFusion")
def matmul(w: Writer, settings: Table, a: int, b: int, *bias: int) -> Any:
    flips = [settings.scalar(field, "?") for field in (0, 1)]
    names = [w.name_of(a), w.name_of(b)]
    for at, index in enumerate((a, b)):
        if flips[at] and (rank := len(w.file.tensors[index].shape)):
            names[at] = w.transpose(names[at], [*range(rank - 2), rank - 1, rank - 2])
        elif flips[at]:  # of unknown rank
            names[at] = w.node("Einsum", names[at], equation="...ij->...ji")
    y = w.node("MatMul", *names)
    return _activate(w, w.node("Add", y, w.name_of(bias[0])) if bias else y, settings.scalar(2, "b"))


@converts("FullConnection")
def full_connection(w: Writer, settings: Table, x: int, weight: int, *bias: int) -> Any:
    width = w.file.tensors[weight].shape[1]
    axis = settings.scalar(2, "q")
    shape = [0] * axis + [width] if settings.scalar(1, "?") and axis > 1 else [-1, width]
    y = w.node("MatMul", w.node("Reshape", w.name_of(x), w.constant(shape)), w.transpose(w.name_of(weight), [1, 0]))
    return _activate(w, w.node("Add", y, w.name_of(bias[0])) if bias else y, settings.scalar(3, "b"))


@converts("ReduceFusion")
def reduce(w: Writer, settings: Table, x: int, axes: int | None = None) -> Any:
    if not (kind := _REDUCTIONS[settings.scalar(1, "b")]):
        raise _unsupported(w, "ReduceAll")
    chosen = [] if axes is None or w.file.tensors[axes].values is None else w.ints(axes)
    if settings.scalar(2, "?"):
        chosen = list(range(chosen[0], len(w.file.tensors[x].shape) or 4))
    keep = {"keepdims": int(settings.scalar(0, "?"))}
    if kind == "Sum":
        y = w.node("ReduceSum", w.name_of(x), *([w.constant(chosen)] if chosen else []), **keep)
    else:
        y = w.node(f"Reduce{kind}", w.name_of(x), **keep, **({"axes": chosen} if chosen else {}))
    return _affine(w, y, settings.scalar(3, "f") or 1, 0) if settings.scalar(2, "?") else y


@converts("ArgMaxFusion")
def arg_max(w: Writer, settings: Table, x: int) -> Any:
    if settings.scalar(1, "q", 1) != 1 or settings.scalar(3, "?"):
        raise _unsupported(w, "top_k or out_max_value")
    found = w.node("ArgMax", w.name_of(x), axis=settings.scalar(0, "q"), keepdims=int(settings.scalar(2, "?")))
    return w.node("Cast", found, to=TensorProto.INT32)


@converts("OneHot")
def one_hot(w: Writer, settings: Table, indices: int, depth: int, *values: int) -> Any:
    off_and_on = np.concatenate([w.values_of(index).ravel() for index in reversed(values)])
    operands = w.longs(indices), w.constant(w.ints(depth)[0]), w.constant(off_and_on, off_and_on.dtype)
    return w.node("OneHot", *operands, axis=settings.scalar(0, "q"))


@converts("Stack")
def stack(w: Writer, settings: Table, *parts: int) -> Any:
    axis = settings.scalar(0, "q")
    return w.node("Concat", *(w.node("Unsqueeze", w.name_of(x), w.constant([axis])) for x in parts), axis=axis)


@converts("Split")
def split(w: Writer, settings: Table, x: int) -> Any:
    sizes = settings.ints(1)
    axis = settings.scalar(2, "q")
    count = settings.scalar(0, "q")
    assert w.current is not None
    if not any(sizes):
        return w.node("Split", w.name_of(x), axis=axis, outputs=min(count, len(w.current.outputs)))
    starts = [0, *np.cumsum(sizes[:-1]).tolist()]
    return [
        _slice(w, x, [start], [_END if size < 0 else start + size], [axis])
        for start, size in zip(starts, sizes, strict=True)
    ]


@converts("SliceFusion")
def slice_by_size(w: Writer, settings: Table, x: int, begin: int, size: int) -> Any:
    starts = w.ints(begin)
    ends = [_END if count < 0 else start + count for start, count in zip(starts, w.ints(size), strict=True)]
    return _slice(w, x, starts, ends, settings.ints(0) or list(range(len(starts))))


@converts("StridedSlice")
def strided_slice(w: Writer, settings: Table, x: int, begin: int, end: int, *more: int) -> Any:
    starts, ends, steps = w.ints(begin), w.ints(end), w.ints(more[-1])
    axes = w.ints(more[0]) if len(more) == 2 else list(range(len(starts)))
    open_start, open_end, ellipsis, new_axis, shrink = (settings.scalar(field, "q") for field in range(5))
    if ellipsis or new_axis:
        raise _unsupported(w, "an ellipsis or a new axis")
    for at, step in enumerate(steps):
        starts[at] = (0 if step > 0 else _END) if open_start >> at & 1 else starts[at]
        ends[at] = (_END if step > 0 else -_END) if open_end >> at & 1 else ends[at]
        ends[at] = (starts[at] + 1 or _END) if shrink >> at & 1 else ends[at]
    y = _slice(w, x, starts, ends, axes, steps)
    dropped = [axis for at, axis in enumerate(axes) if shrink >> at & 1]
    return w.node("Squeeze", y, w.constant(dropped)) if dropped else y


def _slice(w: Writer, x: int, *bounds: list[int]) -> Any:
    return w.node("Slice", w.name_of(x), *map(w.constant, bounds))


@converts("PadFusion")
def pad(w: Writer, settings: Table, x: int, sizes: int, value: int | None = None) -> Any:
    if (mode := settings.scalar(1, "b")) > 1:
        raise _unsupported(w, "symmetric padding")
    filler = w.real(settings.scalar(2, "f")) if value is None else _scalar(w, w.name_of(value))
    return w.node(
        "Pad",
        w.name_of(x),
        w.constant(np.reshape(w.ints(sizes), (-1, 2)).T.ravel()),
        filler,
        mode=("constant", "reflect")[mode],
    )


@converts("SoftmaxCrossEntropyWithLogits")
def cross_entropy(w: Writer, _: Table, logits: int, labels: int) -> Any:
    terms = w.node("Mul", w.node("LogSoftmax", w.name_of(logits), axis=-1), w.name_of(labels))
    return w.node("Neg", w.node("ReduceSum", terms, w.constant([-1]), keepdims=0))


@converts("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(w: Writer, _: Table, logits: int, labels: int) -> Any:
    return w.node("SoftmaxCrossEntropyLoss", w.name_of(logits), w.longs(labels))


@converts("SigmoidCrossEntropyWithLogits")
def sigmoid_cross_entropy(w: Writer, _: Table, logits: int, labels: int) -> Any:
    return w.node("Sub", w.node("Softplus", w.name_of(logits)), w.node("Mul", w.name_of(logits), w.name_of(labels)))


@converts("SmoothL1Loss")
def smooth_l1(w: Writer, settings: Table, a: int, b: int) -> Any:
    beta = settings.scalar(0, "f")
    error = w.node("Abs", w.node("Sub", w.name_of(a), w.name_of(b)))
    return w.node(
        "Where",
        w.node("Less", error, w.real(beta)),
        _affine(w, _square(w, error), 0.5 / beta, 0),
        _affine(w, error, 1, -beta / 2),
    )


@converts("BinaryCrossEntropy")
def binary_cross_entropy(w: Writer, settings: Table, output: int, labels: int, *weight: int) -> Any:
    def term(label: str, probability: str) -> Any:
        return w.node("Mul", label, w.node("Log", _affine(w, probability, 1, 1e-12)))

    yes = w.name_of(labels), w.name_of(output)
    y = w.node("Neg", w.node("Add", term(*yes), term(*(_affine(w, x, -1, 1) for x in yes))))
    if weight and not (w.is_stored(weight[0]) and (w.values_of(weight[0]) == 1).all()):
        y = w.node("Mul", y, w.name_of(weight[0]))
    reduction = ("ReduceSum", "ReduceMean", None)[settings.scalar(0, "b")]
    return w.node(reduction, y, keepdims=0) if reduction else y
