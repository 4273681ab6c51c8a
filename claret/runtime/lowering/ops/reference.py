"""The long tail that is not tensor arithmetic, served on the host by onnx's reference implementation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper

from claret.errors import ClaretError, ModelError
from claret.geometry import FLOAT32, OBJECT, Array, Shape
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.classifiers import CORRECTIONS
from claret.runtime.lowering.ops.maps import category_mapper
from claret.runtime.lowering.registry import lowers
from claret.runtime.model.structure import Op
from claret.runtime.model.tensors import working_dtype

REASON = "onnx's reference implementation serves it"

_DEFAULT = (
    "DequantizePacked", "ImageDecoder", "MelWeightMatrix", "RegexFullMatch", "StringConcat", "StringNormalizer",
    "StringSplit", "TfIdfVectorizer",
)  # fmt: skip
_OPTIMIZERS = ("Adagrad", "Adam", "Momentum")
_LINEAR = ("LinearClassifier", "LinearRegressor")
_ML = ("ArrayFeatureExtractor", "Binarizer", "Imputer", "TreeEnsemble")
# These give float32 by their schemas, where the reference follows its input.
_ML_IN_FLOAT32 = (
    "FeatureVectorizer", "OneHotEncoder", "SVMClassifier", "SVMRegressor", "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
)  # fmt: skip
_RARE_FORMS = (*_LINEAR, "Normalizer", "Scaler")  # so do these, whose usual forms have lowerings of their own


@lowers(
    *_DEFAULT,
    *(f"ai.onnx.preview.training.{name}" for name in _OPTIMIZERS),
    *(f"ai.onnx.ml.{name}" for name in _ML + _ML_IN_FLOAT32),
    route="reference",
    gradient=False,
)
def by_reference(context: Context, *inputs: Node | None, **_: Any) -> list[Node]:
    op = context.node
    return ir.host_results(functools.partial(_run, op), [x for x in inputs if x], context.value, REASON)


@lowers("ai.onnx.ml.LabelEncoder", route="reference", gradient=False)
def label_encoder(context: Context, x: Node, *, classes_strings: Sequence[str] = (), **others: Any) -> list[Node]:
    if not classes_strings:  # which only the first version has, and the reference lacks
        return by_reference(context, x)
    positions = range(len(classes_strings))
    return [category_mapper(context, x, cats_int64s=positions, cats_strings=classes_strings, **others)]


def _run(op: Op, *arrays: Array) -> list[Array]:
    try:
        results = [
            np.asarray(result)
            for result in _evaluator(op, arrays[0].shape[-1:] if op.proto.op_type in _LINEAR else ())(arrays)
        ]
    except ImportError as error:
        raise ModelError(f"{op} needs a package that is not installed: {error}") from error
    except Exception as error:  # the reference raises whatever numpy or its own checks do
        shapes = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
        raise ClaretError(f"{op} failed on {shapes}: {error.__cause__ or error}") from error
    narrow = op.proto.op_type in _ML_IN_FLOAT32 + _RARE_FORMS
    return [
        y.astype(
            OBJECT if y.dtype.kind == "U" else FLOAT32 if narrow and y.dtype.kind == "f" else working_dtype(y.dtype)
        )
        for y in results
    ]


@functools.lru_cache(64)  # building one takes long for a forest
def _evaluator(op: Op, features: Shape) -> Callable[[Sequence[Array]], Sequence[Any]]:
    from onnx.reference import ReferenceEvaluator  # slow to import

    node = op.standalone()
    for attribute in node.attribute if features else ():
        if attribute.name == "coefficients" and "intercepts" in op.attributes:  # onnxruntime ignores any surplus
            del attribute.floats[len(op.attributes["intercepts"]) * features[0] :]
    correct = CORRECTIONS[node.op_type](node, op.attributes) if node.op_type in CORRECTIONS else lambda *ys: list(ys)
    node.output[:] = [f"out{at}" for at in range(len(node.output))]
    names = [name for name in node.input if name]
    inputs, outputs = (list(map(helper.make_empty_tensor_value_info, group)) for group in (names, node.output))
    evaluator = ReferenceEvaluator(helper.make_graph([node], op.name, inputs, outputs), opsets={node.domain: op.opset})
    return lambda arrays: correct(*evaluator.run(None, dict(zip(names, arrays, strict=True))))
