"""Finds the likeliest tokens on the device, so that a GPU need not send a whole vocabulary's logits for each token.

The device sends runs of logits, each after the number of its first token. The host takes all others for -inf.
"""

import math
from typing import Any

import numpy as np

from claret.geometry import FLOAT32, INT32, Array, ceil_div
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.caches import take_positions

MOST_TOKENS = 64

_VOCABULARY = "\0vocabulary"
_SMALLEST_VOCABULARY = 8192  # a smaller one takes less time to download than to search
_LARGEST_VOCABULARY = 2**24  # float32 holds its tokens' numbers
_MOST_BLOCKS, _MOST_ROWS = 1280, 16  # each of a row's blocks is compared with every other


def keep_likeliest(name: str, logits: Node, count: int) -> dict[str, Node]:
    """The outputs that stand for one position's logits. They hold the `count` largest of each row, or any NaN."""
    if logits.ndim not in (2, 3) or logits.dtype != FLOAT32:
        return {name: logits}
    rows = math.prod(logits.shape[:-1])
    vocabulary = int(logits.shape[-1])
    if not (_SMALLEST_VOCABULARY <= vocabulary <= _LARGEST_VOCABULARY and 0 < rows <= _MOST_ROWS):
        return {name: logits}
    size = 1 << (ceil_div(vocabulary, _MOST_BLOCKS) - 1).bit_length()
    tokens = ir.iota((ceil_div(vocabulary, size), size))
    flat = ir.reshape(logits, (rows, vocabulary))
    # A gather fills the last block with the last token.
    blocks = ir.gather(flat, tokens, 1) if vocabulary % size else ir.reshape(flat, (rows, *tokens.shape))
    starts, runs = _largest(blocks, tokens) if count == 1 else _best_blocks(blocks, count)
    return {name: ir.concat([starts, runs], 2), _VOCABULARY: ir.constant(vocabulary)}


def restore_logits(name: str, results: dict[str, Any]) -> None:
    """Turn what `keep_likeliest` has left in a run's results into logits of shape (row, 1, token)."""
    if _VOCABULARY not in results:
        return
    vocabulary = int(results.pop(_VOCABULARY))
    sent: Array = results[name]
    tokens = sent[..., :1].astype(np.intp) + np.arange(sent.shape[2] - 1)
    logits = np.full((len(sent), 1, vocabulary), -np.inf, FLOAT32)
    logits[np.arange(len(sent))[:, None, None], 0, np.minimum(tokens, vocabulary - 1)] = sent[..., 1:]
    results[name] = logits


def _largest(blocks: Node, tokens: Node) -> tuple[Node, Node]:
    """The first token with the largest logit, and that logit."""
    numbers = ir.cast(ir.broadcast(tokens, blocks.shape), FLOAT32)
    for axis in 2, 1:
        largest = ir.reduce_max(blocks, [axis])
        numbers = ir.reduce_min(ir.where(ir.equal(blocks, largest), numbers, _LARGEST_VOCABULARY), [axis])
        blocks = largest
    return numbers, blocks


def _best_blocks(blocks: Node, count: int) -> tuple[Node, Node]:
    """The blocks with the largest maxima, which hold the largest logits. Ranking takes fewer launches than a sort."""
    _, total, size = blocks.shape
    maxima = ir.reduce_max(blocks, [2])
    own = ir.where(ir.equal(maxima, maxima), maxima, math.inf)
    others = ir.transpose(own)
    is_ahead = (others > own) | (ir.equal(others, own) & (ir.positions(total, 2, 3) < ir.positions(total, 1, 3)))
    ranks = ir.transpose(ir.reduce_sum(ir.cast(is_ahead, INT32), [2]))
    chosen = ir.reduce_max(ir.where(ir.equal(ranks, ir.positions(count, 1, 3)), ir.positions(total, 2, 3), 0), [2])
    return ir.cast(chosen * size, FLOAT32), take_positions(blocks, ir.squeeze(chosen, [2]), 1)
