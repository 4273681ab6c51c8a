"""onnxruntime's GroupQueryAttention, with its norms, its rotary positions and its three kinds of KV cache."""

from claret.geometry import INT32
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.ir.attention import attention
from claret.runtime.ir.caches import continue_cache, take_positions
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.attention import join_heads, rotate, score_scale, split_heads
from claret.runtime.lowering.ops.normalization import rms_norm
from claret.runtime.lowering.ops.scatter import tensor_scatter
from claret.runtime.lowering.registry import UnsupportedError, lowers
from claret.runtime.lowering.values import tensor
from claret.symbolic import arange


@lowers("com.microsoft.GroupQueryAttention")
def group_query_attention(
    context: Context, query: Node, key: Node | None, value: Node | None, past_key: Node | None, past_value: Node | None,
    last_positions: Node, total_length: Node, cos: Node | None = None, sin: Node | None = None,
    position_ids: Node | None = None, attention_bias: Node | None = None, sinks: Node | None = None,
    key_scale: Node | None = None, value_scale: Node | None = None, query_norm: Node | None = None,
    key_norm: Node | None = None, query_lengths: Node | None = None, *, num_heads: int, kv_num_heads: int,
    scale: float | None = None, softcap: float = 0.0, causal: int = 1, local_window_size: int = -1,
    sliding_window_cache: int = 0, do_rotary: int = 0, rotary_interleaved: int = 0, smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6, q_norm_epsilon: float | None = None, k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE", v_quant_type: str = "NONE", kv_cache_bit_width: int = 0, qk_output: int = 0,
) -> list[Node]:  # fmt: skip
    if key_scale or value_scale or {k_quant_type.upper(), v_quant_type.upper()} != {"NONE"}:
        raise UnsupportedError("a quantized KV cache (k_quant_type, v_quant_type, k_scale, v_scale)")
    if not local_window_size:
        raise UnsupportedError("local_window_size=0, which hides every key")
    if key and value:
        query = split_heads(query, num_heads)
        key, value = (split_heads(x, kv_num_heads) for x in (key, value))
    else:
        heads = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = ir.split(heads, 1, [num_heads, kv_num_heads, kv_num_heads])
    if query_norm or key_norm:
        query = rms_norm(context, query, tensor(query_norm), epsilon=q_norm_epsilon or qk_norm_epsilon)[0]
        key = rms_norm(context, key, tensor(key_norm), epsilon=k_norm_epsilon or qk_norm_epsilon)[0]

    length = query.shape[2]
    total = context.number(total_length)
    has_new_keys = key.shape[2] == length  # a layer may only read another's cache
    if not has_new_keys and key.shape[2]:
        raise ir.ShapeError(f"it has {length} queries, but {key.shape[2]} new keys")
    ends = ir.merge_axes(ir.cast(last_positions, INT32), 0) + 1
    is_first_prompt = query_lengths is None and length == total  # which is padded on the right
    if query_lengths:
        counts = ir.merge_axes(ir.cast(query_lengths, INT32), 0)
        context.refuse_where(
            (counts < 0) | (counts > length), counts, lambda: f"query_seqlens must be from 0 to {length}"
        )
        starts = ends - counts
        is_wrong = (starts < 0) | (ends > total)
        context.refuse_where(is_wrong, last_positions, lambda: f"seqlens_k + 1 must be from query_seqlens to {total}")
    else:
        starts = ir.full(ends.shape, 0, INT32) if is_first_prompt else ends - length
        is_wrong = (starts < 0) | (starts > total - length)
        context.refuse_where(is_wrong, last_positions, lambda: f"seqlens_k must be from {length - 1} to {total - 1}")
    positions = ir.unsqueeze(starts, 1) + ir.positions(length, 1, 2)

    if do_rotary:
        if position_ids and is_first_prompt:  # only the very first is read
            position_ids = ir.cast(ir.take_ranges(position_ids, [range(1), range(1)]), INT32) + positions
        turn = position_ids or positions, tensor(cos), tensor(sin), rotary_interleaved
        query = rotate(context, query, *turn)
        key = rotate(context, key, *turn) if has_new_keys else key

    pairs = [(past or ir.take_range(new, 2, range(0)), new) for past, new in ((past_key, key), (past_value, value))]
    capacity = pairs[0][0].shape[2]
    grows = capacity + length == total and has_new_keys
    # A cache that the session writes in place need not evict, and one that is shorter than the window cannot.
    if sliding_window_cache and not (grows and context.probe.holds_caches) and 0 < local_window_size <= capacity:
        evicted, evicted_next = (_evicted_count(x, capacity, local_window_size) for x in (starts, ends))
        evicted = evicted if has_new_keys else evicted_next
        visible = [continue_cache(past, new, starts - evicted, 2) for past, new in pairs]
        kept = ir.along(evicted_next - evicted, 0, 3) + ir.positions(capacity, 2, 3)
        presents = [take_positions(x, kept, 2) for x in visible]
        positions = positions - ir.unsqueeze(evicted, 1)
        if attention_bias:
            columns = ir.along(evicted, 0, 4) + ir.positions(visible[0].shape[2], 3, 4)
            attention_bias = take_positions(attention_bias, columns, 3)
    else:
        if grows:
            safe_starts = ir.where(is_wrong, capacity, starts)
            if query_lengths:
                context.refuse_where(starts > capacity, starts, lambda: f"the past holds only {capacity} positions")
                safe_starts = ir.minimum(safe_starts, capacity)
            presents = [continue_cache(past, new, safe_starts, 2) for past, new in pairs]  # which checks the shapes
            presents = presents if capacity else [key, value]
        else:  # the past is a buffer that the present shares
            presents = [_write_cache(context, past, new, starts, total) for past, new in pairs]
        visible = [ir.take_range(x, 2, arange(total)) for x in presents]

    end = ir.unsqueeze(ir.unsqueeze(positions, 1), 3) + 1 if causal else ir.along(ends, 0, 4)
    first = end - local_window_size if causal and local_window_size > 0 else None
    keys, values = visible
    y, row_max, weight = attention(
        query, keys, values, score_scale(query, scale), attention_bias, first, end, softcap=max(softcap, 0)
    )
    if sinks or smooth_softmax == 1:  # a sink is one more score, whose value is zero
        logarithm = row_max + ir.log(weight)
        y = y * ir.sigmoid(logarithm - ir.along(sinks, 1, 4) if sinks else logarithm)
    return [join_heads(y), *presents]


def _evicted_count(lengths: Node, capacity: int, window: int) -> Node:
    """The positions that have left a full cache. As many go at once as the window can spare."""
    step = capacity - window + 1
    surplus = ir.maximum(lengths - capacity, 0)
    return surplus + ir.modulo(-surplus, step)


def _write_cache(context: Context, past: Node, new: Node, starts: Node, total: int) -> Node:
    buffer = ir.pad_axis(past, 2, 0, max(0, total - past.shape[2]))
    return tensor_scatter(context, buffer, new, starts, axis=2)
