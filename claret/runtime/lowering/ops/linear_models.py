"""The linear models and scalers of ai.onnx.ml. Their rare forms go to onnx's reference implementation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from claret.geometry import FLOAT32, INT64, OBJECT
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.reductions import first_extremum
from claret.runtime.lowering.ops.reference import by_reference
from claret.runtime.lowering.registry import lowers

_SMALLEST_NORM = 1e-30  # a row of zeros stays one


@lowers("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    context: Context,
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **_: Any,
) -> list[Node]:
    labels = np.array(classlabels_strings, OBJECT) if classlabels_strings else np.array(classlabels_ints, INT64)
    is_usual = len(intercepts) == len(labels) > 1 and post_transform in ("NONE", "LOGISTIC", "SOFTMAX")
    if not (is_usual and (scores := _scores(x, coefficients, intercepts))):
        return by_reference(context, x)
    best = ir.squeeze(ir.cast(first_extremum(ir.reduce_max, scores, 1, False), INT64), [1])
    if labels.tolist() != list(range(len(labels))):
        best = ir.gather(ir.constant(labels), best, 0)
    if post_transform == "NONE":
        return [best, scores]
    return [best, ir.sigmoid(scores) if post_transform == "LOGISTIC" else ir.softmax(scores, [1])]


@lowers("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    context: Context,
    x: Node,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> list[Node]:
    if len(intercepts) == targets and post_transform == "NONE" and (scores := _scores(x, coefficients, intercepts)):
        return [scores]
    return by_reference(context, x)


@lowers("ai.onnx.ml.Normalizer")
def normalizer(context: Context, x: Node, *, norm: str = "MAX") -> list[Node]:
    if x.dtype != FLOAT32 or x.ndim != 2 or norm not in ("L1", "L2"):
        return by_reference(context, x)
    norms = ir.reduce_sum(abs(x), [1]) if norm == "L1" else ir.sqrt(ir.reduce_sum(x * x, [1]))
    return [x / ir.maximum(norms, _SMALLEST_NORM)]


@lowers("ai.onnx.ml.Scaler")
def scaler(context: Context, x: Node, *, offset: Sequence[float] = (), scale: Sequence[float] = ()) -> list[Node]:
    if x.dtype != FLOAT32 or not (x.ndim and len(offset) and len(scale)):
        return by_reference(context, x)
    return [(x - ir.constant(offset, FLOAT32)) * ir.constant(scale, FLOAT32)]


def _scores(x: Node, coefficients: Sequence[float], intercepts: Sequence[float]) -> Node | None:
    """None unless `x` is rows of float32 that the coefficients cover. onnxruntime ignores any surplus of those."""
    if x.dtype != FLOAT32 or x.ndim != 2 or len(coefficients) < (count := len(intercepts) * int(x.shape[1])):
        return None
    weights = np.array(coefficients[:count], FLOAT32).reshape(len(intercepts), int(x.shape[1]))
    return ir.matmul(x, ir.constant(weights.T)) + ir.constant(intercepts, FLOAT32)
