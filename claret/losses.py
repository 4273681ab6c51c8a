"""Loss functions, with PyTorch's keywords, defaults and arithmetic."""

from claret.session.nn.tracing import reject
from claret.session.training.losses.composed import Custom, ModelOutput, WeightedSum
from claret.session.training.losses.pixelwise import Pixelwise
from claret.session.training.losses.standard import (
    L1,
    MSE,
    NLL,
    Batch,
    BCEWithLogits,
    BinaryCrossEntropy,
    Contrastive,
    CrossEntropy,
    Loss,
    SmoothL1,
    Terms,
)

__all__ = [
    "L1",
    "MSE",
    "NLL",
    "BCEWithLogits",
    "Batch",
    "BinaryCrossEntropy",
    "Contrastive",
    "CrossEntropy",
    "Custom",
    "Loss",
    "ModelOutput",
    "Pixelwise",
    "SmoothL1",
    "Terms",
    "WeightedSum",
    "reject",
]
