"""Lowers ONNX ops onto the IR's primitives. Importing a family's module registers its ops."""

import importlib

from claret.runtime.lowering.functions import register_function_ops

_FAMILIES = (
    "activations", "arithmetic", "attention", "blocks", "casts", "control", "convolution", "fused", "grouped_attention",
    "indexing", "linear_models", "maps", "matmul", "normalization", "pooling", "qoperators", "quantization", "random",
    "recurrent", "reductions", "reference", "resize", "sampling", "scatter", "selection", "sequences", "shapes",
    "signal",
)  # fmt: skip

for _family in _FAMILIES:
    importlib.import_module(f"{__name__}.ops.{_family}")
register_function_ops()
