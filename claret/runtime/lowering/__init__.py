"""Lowers ONNX ops onto the IR's primitives. Importing a family's module registers its ops."""

from claret.runtime.lowering import (
    activations,
    arithmetic,
    convolution,
    indexing,
    normalization,
    recurrent,
    reductions,
    resize,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "indexing",
    "normalization",
    "recurrent",
    "reductions",
    "resize",
    "shapes",
]
