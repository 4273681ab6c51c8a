"""What `fit` chooses where no argument says. Adam at its usual rate wrecks some pretrained networks."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.batch_norm import layers_of, restorable
from claret.runtime.model.weights import final_uses

USUAL_RATE = 1e-3

_RESTORED_RATE = 3e-4
_FOLDED_RATE = 1e-4
_TRANSFORMER_RATE = 2e-5
_DEEP = 8  # layers with a matrix or filters
_FEWEST_FOLDED = 5  # convolutions, as in AlexNet
_LARGE = 1_000_000  # parameters
_HEAD_MATRICES = 2
_SMALLEST_NORMALIZED_BATCH = 8


@dataclass(frozen=True)
class Choice:
    """The usual settings serve any network that has no `kind`."""

    kind: str = ""
    restore_batch_norm: bool = False
    lr: float = USUAL_RATE  # for Adam
    can_restore: bool = False


def choose(
    model: Model, values: Mapping[str, Array], trainable: Collection[str], batch_size: int, restore: bool | None
) -> Choice:
    """`batch_size` is that of one rank. `restore` says whether `model` has restored layers; None leaves that open."""
    if sum(len(model.weights[name].shape) > 1 for name in trainable) <= _HEAD_MATRICES:
        return Choice(restore_batch_norm=bool(restore))
    can_restore = is_folded(model) and bool(restore or restorable(model, trainable))
    if restore is None:
        restore = can_restore and batch_size >= _SMALLEST_NORMALIZED_BATCH
    if _is_pretrained_transformer(model, values):
        return Choice("a pretrained network with attention or LayerNorm", restore, _TRANSFORMER_RATE, can_restore)
    if can_restore:
        rate = _RESTORED_RATE if restore else _FOLDED_RATE
        return Choice("a deep convolutional network without BatchNorm", restore, rate, can_restore)
    return Choice(restore_batch_norm=restore)


def is_folded(model: Model) -> bool:
    """Whether the model is a deep network whose file has lost most of its BatchNorm layers."""
    kinds = [op.op_type for op in model.structure.main.ops]
    if sum(kind in ("Conv", "ConvTranspose", "Gemm", "MatMul") for kind in kinds) < _DEEP:
        return False
    restored = len(layers_of(model))
    folded = restored + len(restorable(model, model.weights))
    return folded >= max(_FEWEST_FOLDED, 2 * (kinds.count("BatchNormalization") - restored))


def _is_pretrained_transformer(model: Model, values: Mapping[str, Array]) -> bool:
    if sum(math.prod(weight.shape) for weight in model.weights.values()) < _LARGE:
        return False
    ops = list(model.structure.main.walk())
    softmax_uses = (final_uses(op.outputs[0], model.structure.uses) for op in ops if op.op_type == "Softmax")
    has_attention = any(op.op_type.endswith("Attention") for op in ops)
    has_attention |= any(user.op_type == "MatMul" for uses in softmax_uses for user, _ in uses)
    # Decomposed, a LayerNorm or an RMSNorm shows by the root of a mean of squares.
    norms = sum(op.op_type.endswith(("LayerNormalization", "RMSNormalization")) or op.op_type == "Sqrt" for op in ops)
    if not has_attention and norms < _DEEP:
        return False
    vectors = (values[name] for name in values if len(shape := model.weights[name].shape) == 1 and shape[0] > _DEEP)
    return not any((vector == 1).all() for vector in vectors)  # a normalization's scale, as it starts
