"""The attention ops of ONNX and of onnxruntime.

Heads have the axes (batch, head, position, feature).
"""

import math
from collections.abc import Sequence
from typing import Any

import onnx

from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.attention import attention, by_group
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.functions import through_body
from claret.runtime.lowering.ops.random import check_ratio
from claret.runtime.lowering.registry import UnsupportedError, lowers
from claret.runtime.lowering.tracer import Subgraph
from claret.runtime.lowering.values import Value, tensor
from claret.runtime.model.declarations import DROPOUT, declared_number


def split_heads(x: Node, count: int) -> Node:
    batch, length, width = x.shape
    return ir.move_axis(ir.reshape(x, (batch, length, count, width // count)), 2, 1)


def join_heads(heads: Node) -> Node:
    return ir.merge_axes(ir.move_axis(heads, 1, 2), 2)


def score_scale(query: Node, given: float | None) -> float:
    return given or 1 / math.sqrt(query.shape[-1])


def _scores(query: Node, key: Node, scale: float | None) -> Node:
    return by_group(query, ir.transpose(key)) * score_scale(query, scale)


@lowers("Attention")
def standard_attention(
    context: Context, query: Node, key: Node, value: Node, mask: Node | None = None, past_key: Node | None = None,
    past_value: Node | None = None, lengths: Node | None = None, *, is_causal: int = 0, scale: float | None = None,
    q_num_heads: int = 0, kv_num_heads: int = 0, left_window_size: int = -1, right_window_size: int = -1,
    softcap: float = 0.0, softmax_precision: int | None = None, qk_matmul_output_mode: int = 0,
) -> list[Value]:  # fmt: skip
    """Its function body would make a mask of every query by every key. That serves only where scores are needed."""
    needs_scores = any(context.node.outputs[3:]) or softmax_precision == onnx.TensorProto.DOUBLE
    if needs_scores or (mask and mask.dtype.kind not in "bf"):
        given = [query, key, value, mask, past_key, past_value, lengths]
        return through_body(context, *given[: len(context.node.inputs)])
    is_flat = query.ndim == 3
    if is_flat:
        query = split_heads(query, q_num_heads)
        key, value = (split_heads(x, kv_num_heads) for x in (key, value))
    places = ir.positions(query.shape[2], 2, 4)
    counts = lengths and ir.reshape(ir.cast(lengths, INT32), (lengths.size, 1, 1, 1))
    if past_key and past_value:
        key, value = ir.concat([past_key, key], 2), ir.concat([past_value, value], 2)
        places = places + past_key.shape[2]
    elif counts:
        places = places + (counts - query.shape[2])
    first, end = places - left_window_size if left_window_size >= 0 else None, counts
    if (reach := 0 if is_causal else right_window_size) >= 0:
        end = ir.minimum(end, places + (reach + 1)) if end else places + (reach + 1)
    if mask:
        mask = mask if mask.dtype.kind == "f" else ir.where(mask, 0, ir.constant(-math.inf, query.dtype))
        broadcasts = not mask.ndim or (context.opset < 24 and mask.shape[-1] == 1)
        if not broadcasts and mask.shape[-1] < key.shape[2]:  # the other keys are hidden
            hidden = ir.full((*mask.shape[:-1], key.shape[2] - mask.shape[-1]), -math.inf, mask.dtype)
            mask = ir.concat([mask, hidden], mask.ndim - 1)
    scale = score_scale(query, scale)
    rate = context.training and context.training.drops and declared_number(context.node.proto, DROPOUT)
    heads = attention(
        query, key, value, scale, mask, first, end, zero_if_fully_masked=True, softcap=softcap,
        dropout=check_ratio(rate or 0.0), random_key=context.random_key(0) if rate else None,
    ).values  # fmt: skip
    return [join_heads(heads) if is_flat else heads, key, value]


@lowers("ai.onnx.preview.FlexAttention")
def flex_attention(
    _: Context,
    query: Node,
    key: Node,
    value: Node,
    *,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Node:
    scores = _scores(query, key, scale)
    probabilities = ir.softmax(tensor(*score_mod(scores)) if score_mod else scores, [3])
    return by_group(ir.cast(tensor(*prob_mod(probabilities)) if prob_mod else probabilities, value.dtype), value)


def _attend(
    query: Node, key: Node, value: Node, mask: Node | None, bias: Node | None, past_length: int, *,
    scale: float | None = None, unidirectional: int = 0, mask_filter_value: float = -10000.0,
) -> Node:  # fmt: skip
    batch, _, length, _ = query.shape
    keys = ir.positions(key.shape[2], 3, 4)
    end = None
    if mask is not None:
        filtered = ir.where(_key_mask(mask, batch, keys), 0, ir.constant(mask_filter_value, query.dtype))
        bias = bias + filtered if bias else filtered
    if unidirectional:  # as in onnxruntime, the last query sees every key, even if there are more keys than queries
        queries = ir.positions(length, 2, 4)
        end = ir.where(ir.equal(queries, length - 1), key.shape[2], queries + (past_length + 1))
    return join_heads(attention(query, key, value, score_scale(query, scale), bias, end=end).values)


def _key_mask(mask: Node, batch: int, keys: Node) -> Node:
    """The keys to attend to, from each sample's length, its end and start, or a flag for each key or each score."""
    if mask.ndim in (2, 3):
        return ir.unsqueeze(mask if mask.ndim == 3 else ir.unsqueeze(mask, 1), 1) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"a mask of shape {list(mask.shape)}")
    end, *start = (ir.along(part, 0, 4) for part in ir.split(ir.cast(mask, INT32), 0, [batch] * (mask.size // batch)))
    return (keys < end) & (keys >= start[0]) if start else keys < end


@lowers("com.microsoft.Attention")
def projected_attention(
    _: Context, x: Node, weight: Node, bias: Node | None = None, mask: Node | None = None, past: Node | None = None,
    attention_bias: Node | None = None, past_length: Node | None = None, **attributes: Any,
) -> list[Node]:  # fmt: skip
    projected = ir.matmul(x, weight) if bias is None else ir.matmul(x, weight) + bias
    return attention_of_projection(projected, mask, past, attention_bias, **attributes)


def attention_of_projection(
    projected: Node, mask: Node | None, past: Node | None, attention_bias: Node | None, *, num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (), do_rotary: int = 0, rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0, **options: float,
) -> list[Node]:  # fmt: skip
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("do_rotary or past_present_share_buffer")
    parts = ir.split(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    query, key, value = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        key, value = ir.concat([ir.select(past, 0, 0), key], 2), ir.concat([ir.select(past, 0, 1), value], 2)
    earlier = past.shape[3] if past else 0
    y = _attend(query, key, value, mask, attention_bias, earlier, **options)  # type: ignore[arg-type]
    return [y, ir.stack([key, value], 0)] if key.shape == value.shape else [y]


@lowers("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    _: Context, query: Node, key: Node | None = None, value: Node | None = None, bias: Node | None = None,
    mask: Node | None = None, attention_bias: Node | None = None, past_key: Node | None = None,
    past_value: Node | None = None, *shared_buffer: Node | None, num_heads: int, **options: float,
) -> list[Node]:  # fmt: skip
    if shared_buffer:
        raise UnsupportedError("the inputs past_sequence_length and cache_indirection")
    # A tensor of rank 5 packs several operands: (batch, position, head, operand, feature).
    given = [x for x in (query, key, value) if x]
    parts = [
        part
        for x in given
        for part in ([ir.merge_axes(ir.select(x, 3, at), 2) for at in range(x.shape[3])] if x.ndim == 5 else [x])
    ]
    if bias is not None:  # keys and values that come as heads have theirs already
        biases = ir.split(bias, 0, [parts[0].shape[2]] * 2 + [bias.size - 2 * parts[0].shape[2]])
        parts = [part + shift if part.ndim == 3 else part for part, shift in zip(parts, biases, strict=True)]
    query, key, value = (split_heads(part, num_heads) if part.ndim == 3 else part for part in parts)
    if past_key and past_value:
        key, value = ir.concat([past_key, key], 2), ir.concat([past_value, value], 2)
    past_length = past_key.shape[2] if past_key else 0
    y = _attend(query, key, value, mask, attention_bias, past_length, **options)  # type: ignore[arg-type]
    return [y, key, value]


@lowers("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    context: Context, x: Node, positions: Node, cos: Node, sin: Node, *, interleaved: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0, scale: float = 1.0, is_packed_batching: int = 0,
) -> Node:  # fmt: skip
    """onnxruntime's kernels read `scale`, and never apply it."""
    if is_packed_batching:
        raise UnsupportedError("is_packed_batching")
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.ndim < 2:  # only the first is given
        positions = ir.cast(positions, INT32) + ir.positions(heads.shape[2], 1, 2)
    if rotary_embedding_dim:
        cos, sin = (ir.take_range(table, 1, range(rotary_embedding_dim // 2)) for table in (cos, sin))
    turned = rotate(context, heads, positions, cos, sin, interleaved)
    return turned if x.ndim == 4 else join_heads(turned)


def rotate(context: Context, heads: Node, positions: Node, cos: Node, sin: Node, interleaved: int) -> Node:
    rows = context.checked_indices(positions, cos.shape[0])
    pairs = cos.shape[1]
    cos, sin = (ir.unsqueeze(ir.gather(table, rows, 0), 1) for table in (cos, sin))
    halves = (
        (range(0, 2 * pairs, 2), range(1, 2 * pairs, 2)) if interleaved else (range(pairs), range(pairs, 2 * pairs))
    )
    first, second = (ir.take_range(heads, 3, half) for half in halves)
    turned = ir.merge_axes(
        ir.stack([first * cos - second * sin, second * cos + first * sin], 4 if interleaved else 3), 3
    )
    rest = ir.take_range(heads, 3, range(2 * pairs, heads.shape[3]))
    return ir.concat([turned, rest], 3) if rest.shape[3] else turned
