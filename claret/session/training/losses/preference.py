"""The loss of direct preference optimization, and its labels."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from claret.errors import InputError
from claret.geometry import Array, ceil_div
from claret.session.core.options import check_real
from claret.session.nn import functions as nn
from claret.session.nn import tracing
from claret.session.training.losses.packing import logits_at, pack_tokens
from claret.session.training.losses.standard import Batch, Loss, Terms

# The loss gives each answer's log-probability under this name, and the labels hold the reference's under it.
LOGPROBS = "answer_logprobs"
# For each token of an answer: its id, the place of its logits, and its sequence.
_TARGETS, _PLACES, _OWNERS = "targets", "places", "owners"
_KEPT, _SOURCES = "kept", "sources"  # as `pack_tokens` takes them


@dataclass(frozen=True, eq=False)
class DPO(Loss):
    """A batch holds the sequences with the chosen answers, and then those with the rejected ones in the same order.

    Args:
        packs_tokens: Whether padding, and the prefix that a pair shares, are left out of the linear layers. It needs a
            causal model without an encoder.
    """

    extra_outputs: ClassVar = (LOGPROBS,)
    uses_dropout: ClassVar = False  # its noise would swamp the differences from the reference

    beta: float = 0.1
    packs_tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not check_real("beta", self.beta):
            raise InputError("beta must be above 0")

    def label_names(self, output: str) -> list[str]:
        return [LOGPROBS, _TARGETS, _PLACES, _OWNERS, *((_KEPT, _SOURCES) if self.packs_tokens else ())]

    def make_labels(self, ids: Array, mask: Array, targets: Array, reference: Array) -> dict[str, Array]:
        """The labels of a batch that is padded on the right.

        Args:
            targets: The token to write at each place; negative outside the answers.
            reference: Each answer's log-probability under the reference model.
        """
        rows = len(ids)
        places = np.flatnonzero(targets >= 0)
        labels = {
            LOGPROBS: reference.astype(np.float32),
            _TARGETS: _fold(targets.ravel()[places], rows, -1),
            _OWNERS: _fold(places // ids.shape[1], rows, -1),
        }
        if self.packs_tokens:
            half = rows // 2
            is_shared = np.logical_and.accumulate((ids[:half] == ids[half:]) & (mask[:half] > 0), axis=1)
            is_kept = (mask > 0) & ~np.vstack([np.zeros_like(is_shared), is_shared])
            sources = (is_kept.cumsum() - 1).reshape(ids.shape)
            sources[half:][is_shared] = sources[:half][is_shared]
            labels |= {_KEPT: _fold(np.flatnonzero(is_kept), rows, 0), _SOURCES: sources}
            places = sources.ravel()[places]
        return labels | {_PLACES: _fold(places, rows, 0)}

    def batch_terms(self, batch: Batch) -> Terms:
        labels = batch.labels
        rows = batch.output.shape[0]
        logits = batch.output
        if self.packs_tokens:
            logits = tracing.apply(pack_tokens, logits, labels[_KEPT], labels[_SOURCES])
        logits = tracing.apply(logits_at, logits, labels[_PLACES])
        targets = nn.reshape(labels[_TARGETS], (1, logits.shape[1], 1))
        classes = logits.shape[2]
        tracing.reject(targets >= classes, targets, f"the answers' tokens must be below the model's {classes:,}")
        logarithms = nn.log_softmax(logits, 2)
        by_token = nn.sum(nn.where(tracing.positions(logarithms, 2) == targets, logarithms, 0), 2)

        is_own = nn.arange(rows, dtype=np.int32)[:, None] == nn.reshape(labels[_OWNERS], by_token.shape)
        logprobs = nn.sum(nn.where(is_own, by_token, 0), 1)
        rewards = (logprobs - labels[LOGPROBS].astype(logprobs.dtype)) * self.beta
        half = rows // 2
        has_answer = nn.max(is_own.astype(rewards.dtype), 1)[:half]
        losses = nn.softplus(rewards[half:] - rewards[:half])
        return Terms(nn.sum(losses * has_answer), nn.sum(has_answer), outputs={LOGPROBS: logprobs})


def _fold(values: Array, rows: int, fill: int) -> Array:
    """A list of any length as an array with the batch's rows, which all labels must have."""
    folded = np.full((rows, max(ceil_div(len(values), rows), 2)), fill, np.int32)  # an extent of 1 needs its own plan
    folded.ravel()[: len(values)] = values
    return folded
