"""What `claret train` chooses for a network where no option says, and what it says of a run that learned nothing."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.runtime.model.transforms import batch_norm
from claret.runtime.model.weights import final_uses, uses_by_name

USUAL_RATE = 1e-3

_RESTORED_RATE, _FOLDED_RATE, _TRANSFORMER_RATE = 3e-4, 1e-4, 2e-5
_DEEP = 8  # layers with a matrix or filters
_FEWEST_FOLDED = 5  # convolutions, as in AlexNet
_LARGE = 1_000_000  # parameters
_HEAD_MATRICES = 2
_SMALLEST_NORMALIZED_BATCH = 8
_FEW_UPDATES = 30
_FEWEST_HELD_OUT = 20


@dataclass(frozen=True)
class Choice:
    """The usual settings serve any network that has no `kind`."""

    kind: str = ""
    restore_batch_norm: bool = False
    lr: float = USUAL_RATE  # for Adam
    can_restore: bool = False


def choose(model: Model, trainable: Collection[str], batch_size: int, restore: bool | None) -> Choice:
    """Adam at the usual rate wrecks a deep network that has no BatchNorm. `batch_size` is that of one rank."""
    trained_matrices = [name for name in trainable if len(model.weights[name].shape) > 1]
    if len(trained_matrices) <= _HEAD_MATRICES:
        return Choice(restore_batch_norm=bool(restore))
    is_folded = _is_folded(model) and bool(batch_norm.restorable(model, set(trainable)))
    if restore is None:
        restore = is_folded and batch_size >= _SMALLEST_NORMALIZED_BATCH
    if _is_pretrained_transformer(model):
        return Choice("a pretrained network with attention or LayerNorm", restore, _TRANSFORMER_RATE, is_folded)
    if is_folded:
        rate = _RESTORED_RATE if restore else _FOLDED_RATE
        return Choice("a deep convolutional network without BatchNorm", restore, rate, True)
    return Choice(restore_batch_norm=restore)


def _is_folded(model: Model) -> bool:
    kinds = [op.op_type for op in model.structure.main.ops]
    folded = len(batch_norm.restorable(model, model.weights))
    is_deep = sum(kind in ("Conv", "ConvTranspose", "Gemm", "MatMul") for kind in kinds) >= _DEEP
    return is_deep and folded >= max(_FEWEST_FOLDED, 2 * kinds.count("BatchNormalization"))


def _is_pretrained_transformer(model: Model) -> bool:
    if sum(math.prod(weight.shape) for weight in model.weights.values()) < _LARGE:
        return False
    ops, uses = list(model.structure.main.walk()), uses_by_name(model.structure)
    has_attention = any(
        op.op_type.endswith("Attention")
        or (op.op_type == "Softmax" and any(user.op_type == "MatMul" for user, _ in final_uses(op.outputs[0], uses)))
        for op in ops
    )
    # Decomposed, a LayerNorm or an RMSNorm shows by the root of a mean of squares.
    norms = sum(op.op_type.endswith(("LayerNormalization", "RMSNormalization")) or op.op_type == "Sqrt" for op in ops)
    vectors = (model.values(name) for name, x in model.weights.items() if len(x.shape) == 1 and x.shape[0] > _DEEP)
    is_new = any((vector == 1).all() for vector in vectors)  # a normalization's scale, as it starts
    return (has_attention or norms >= _DEEP) and not is_new


@dataclass(frozen=True)
class Outcome:
    """The end of a classifier's run. Labels are class numbers, of which negative ones do not count."""

    figures: Mapping[str, float]
    labels: Array
    held_out_labels: Array | None
    updates: int
    lr: float

    def complaint(self, choice: Choice) -> str:
        """Empty unless the accuracy is about that of always answering the commonest class."""
        accuracy, labels, what = self.figures["accuracy"], self.labels, "training"
        if self.held_out_labels is not None and self.held_out_labels.size >= _FEWEST_HELD_OUT:
            accuracy, labels, what = self.figures["val_accuracy"], self.held_out_labels, "held-out"
        if not _is_chance(accuracy, labels):
            return ""
        return (
            f"the model is no better than chance: its {what} accuracy is {accuracy:.1%}, and always answering the "
            f"commonest class gives {_commonest_share(labels):.1%}. {self._likely_cause(choice)}"
        )

    def _likely_cause(self, choice: Choice) -> str:
        if not _is_chance(self.figures["accuracy"], self.labels):
            return "It does better on the training data, so that may be too small, or unlike the held-out data"
        if choice.can_restore and not choice.restore_batch_norm:
            rate = f", or --lr {choice.lr:g}" * (self.lr > choice.lr)
            return f"Its BatchNorm layers were probably folded away on export; try --restore-batch-norm{rate}"
        if self.lr > choice.lr:
            return f"The learning rate is probably too high; try --lr {choice.lr:g}"
        if self.lr < choice.lr / 10:
            return f"The learning rate is probably too low; try --lr {choice.lr:g}"
        if self.updates < _FEW_UPDATES:
            return f"It had only {self.updates} update(s); try more --epochs or a smaller --batch-size"
        return f"Check that the labels fit the data and that the inputs are scaled, or try --lr {self.lr / 10:g}"


def _commonest_share(labels: Array) -> float:
    counted = labels[labels >= 0]
    return float(np.unique(counted, return_counts=True)[1].max(initial=0) / max(1, counted.size))


def _is_chance(accuracy: float, labels: Array) -> bool:
    """Within two standard errors, and not a quarter of the way to all right."""
    share = _commonest_share(labels)
    margin = min(2 * math.sqrt(share * (1 - share) / max(1, int((labels >= 0).sum()))), (1 - share) / 4)
    return share < 1 and accuracy <= share + margin
