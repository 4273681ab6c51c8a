"""The loss of segmentation."""

from dataclasses import dataclass, field, replace

from claret.errors import InputError
from claret.runtime.ir.probabilities import log_probabilities, logits_of_sigmoid, softmax_axes
from claret.session.nn import functions as nn
from claret.session.nn import tracing
from claret.session.nn.tensor import Tensor
from claret.session.training.losses.labels import Convention
from claret.session.training.losses.standard import NLL, BCEWithLogits, BinaryCrossEntropy, CrossEntropy, Loss, Terms

_CERTAIN = 1e4  # a logit whose loss and gradient are exactly 0
_LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True, eq=False)
class Pixelwise(Loss):
    """A loss for masks of class numbers. Logits of another size are first resized to the mask, bilinearly.

    Args:
        loss: `CrossEntropy`, a binary loss for an output of one channel, or one of your own. It gets the logits with
            their channels first.
        axis: That of the output's channels: 1 or -1. An output of one channel may have none.
        ignore_index: The label of pixels that do not count.

    Example:
        >>> loss = losses.Pixelwise(losses.CrossEntropy(weight=[1.0, 5.0]))
    """

    predicts = "class"

    loss: Loss = field(default_factory=CrossEntropy)
    axis: int = field(default=1, kw_only=True)
    ignore_index: int = field(default=255, kw_only=True)

    def terms(self, output: Tensor, labels: Tensor) -> Terms:
        if labels.ndim < 2 or output.ndim - labels.ndim not in (0, 1):
            raise InputError(f"labels of shape {list(labels.shape)} are no masks for the output {list(output.shape)}")
        axis = self.axis % output.ndim if output.ndim > labels.ndim else None
        logits, threshold = self._find_logits(output, axis)
        if axis is None:
            logits = nn.unsqueeze(logits, 1)
        elif axis != 1:
            logits = nn.transpose(logits, [0, axis, *(at for at in range(1, output.ndim) if at != axis)])
        logits = nn.resize(logits, labels.shape[1:])
        convention = Convention(axis, self.ignore_index, threshold if logits.shape[1] == 1 else None)
        return replace(self._compare(logits, labels), convention=convention)

    def _find_logits(self, output: Tensor, axis: int | None) -> tuple[Tensor, float]:
        """Those behind a final activation, and the output's value between no and yes."""
        node = tracing.node_of(output)
        if logits_of_sigmoid(node):
            return tracing.apply(lambda x: logits_of_sigmoid(x) or x, output), 0.5
        if isinstance(self.loss, BinaryCrossEntropy):
            yes, no = (nn.maximum(x, _LEAST_PROBABILITY) for x in (output, 1 - output))
            return nn.log(yes) - nn.log(no), 0.5
        if axis is not None and axis in softmax_axes(node):
            return tracing.apply(lambda x: log_probabilities(x, axis), output), 0
        return output, 0

    def _compare(self, logits: Tensor, labels: Tensor) -> Terms:
        loss = self.loss
        counted = labels != self.ignore_index
        if isinstance(loss, NLL):
            return replace(loss, axis=1).terms(logits, nn.where(counted, labels, loss.ignore_index))
        if isinstance(loss, BinaryCrossEntropy):
            loss = BCEWithLogits(loss.weight)
        if not isinstance(loss, BCEWithLogits):
            return loss.terms(logits, labels)
        if logits.shape[1] != 1:
            raise InputError(f"a binary loss needs an output of one channel, but this one has {logits.shape[1]}")
        tracing.reject(counted & (labels != 0) & (labels != 1), labels, "a binary mask must hold 0 and 1")
        terms = loss.terms(nn.where(counted, logits[:, 0], -_CERTAIN), nn.where(counted, labels, 0))
        return Terms(terms.total, nn.sum(counted.astype(logits.dtype)))
