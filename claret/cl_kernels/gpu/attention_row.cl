// Attention with one query. A work-group takes one part of the visible keys, of at most GROUP_SIZE, for HEADS query
// heads that share them. It leaves each head's largest score, its total and its sum of values, for a second kernel.
//
// Takes:
//   HEADS, SHARING, HEAD_VECTORS, VALUE_VECTORS, SCRATCH_BYTES: SHARING query heads have one head of keys
//   QUERY, KEY, VALUE: the vector at `col`, of `batch` and `head`, or of `shared` and `key`
//   FIRST, END_KEY, BIAS: the bounds of the visible keys, and the bias of `head` and `key`
//   SCALE, SOFTCAP, HAS_SOFTCAP, BIAS_MASKS: how products become scores
//   STORE_MAX, STORE_TOTAL, STORE_SUM: store `top`, `total` and `sum` for `part`

#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define SEATS 16  // work-items for a head's softmax
#define SLICES (GROUP_SIZE / VALUE_VECTORS)

KERNEL {
    LOCAL_MEMORY(SCRATCH_BYTES)
    __local float4 *parts = (__local float4 *)scratch, *queries = parts + HEADS * GROUP_SIZE;
    __local float *weights = (__local float *)(queries + HEADS * HEAD_VECTORS), *by_seat = weights + HEADS * GROUP_SIZE;
    BEGIN
    const int worker = get_local_id(0), lanes = 4;
    idx batch = GROUP;
    PEEL(part, batch, part_count);
    PEEL(team, batch, teams);
    const idx first_head = team * HEADS, shared = first_head / SHARING;
    const idx end = clamp(END_KEY, 0, key_count), first = clamp(FIRST, 0, end);
    const idx share = BLOCKS(end - first, part_count), start = first + part * share, count = LEAST(end - start, share);

    NO_UNROLL for (int at = worker; at < HEADS * HEAD_VECTORS; at += GROUP_SIZE) {
        const idx head = first_head + at / HEAD_VECTORS, col = at % HEAD_VECTORS * 4;
        queries[at] = QUERY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // Four neighbours share a key, and each leaves a part of its product.
    NO_UNROLL for (int at = worker; at < 4 * count; at += GROUP_SIZE) {
        const idx key = start + at / 4;
        float sums[HEADS];
        EACH(h, HEADS) sums[h] = 0;
        _Pragma("unroll 4") for (int n = 0; n < (HEAD_VECTORS + 3) / 4; n++) {
            const idx vector = 4 * n + at % 4, col = 4 * vector;
            if (HEAD_VECTORS % 4 && vector >= HEAD_VECTORS) break;
            const float4 k = KEY;
            EACH(h, HEADS) {
                const float4 q = queries[h * HEAD_VECTORS + vector];
                sums[h] = q.w * k.w + (q.z * k.z + (q.y * k.y + (q.x * k.x + sums[h])));
            }
        }
        EACH(h, HEADS) ((__local float *)(parts + h * GROUP_SIZE))[at] = sums[h];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int own = worker / SEATS, seat = worker % SEATS;
    const idx head = first_head + own;
    float top = -INFINITY;
    if (own < HEADS) {
        NO_UNROLL for (int at = seat; at < count; at += SEATS) {
            const idx key = start + at;
            const float4 four = parts[own * GROUP_SIZE + at];
            const float product = ((four.x + four.y) + (four.z + four.w)) * SCALE, bias = BIAS;
            const float capped = HAS_SOFTCAP ? tanh_1(product / SOFTCAP) * SOFTCAP : product;
            const float score = BIAS_MASKS && bias == -INFINITY ? bias : capped + bias;
            weights[own * GROUP_SIZE + at] = score;
            top = LARGER(top, score);
        }
        by_seat[worker] = top;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float total = 0;
    if (own < HEADS) {
        EACH(other, SEATS) top = LARGER(top, by_seat[own * SEATS + other]);
        NO_UNROLL for (int at = seat; at < count; at += SEATS)
            total += weights[own * GROUP_SIZE + at] = exp_1(weights[own * GROUP_SIZE + at] - (top == -INFINITY ? 0 : top));
        by_seat[HEADS * SEATS + worker] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (own < HEADS && seat == 0) {
        EACH(other, SEATS - 1) total += by_seat[HEADS * SEATS + worker + 1 + other];
        STORE_MAX
        STORE_TOTAL
    }

    // Neighbours read one value together, and the slices take turns at the keys.
    if (worker < SLICES * VALUE_VECTORS) {
        const idx col = worker % VALUE_VECTORS * 4;
        float4 sums[HEADS];
        EACH(h, HEADS) sums[h] = 0;
        _Pragma("unroll 4") for (int at = worker / VALUE_VECTORS; at < count; at += SLICES) {
            const idx key = start + at;
            const float4 value = VALUE;
            EACH(h, HEADS) sums[h] += weights[h * GROUP_SIZE + at] * value;
        }
        EACH(h, HEADS) parts[h * GROUP_SIZE + worker] = sums[h];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    NO_UNROLL for (int at = worker; at < HEADS * VALUE_VECTORS; at += GROUP_SIZE) {
        const idx head = first_head + at / VALUE_VECTORS, col = at % VALUE_VECTORS * 4;
        float4 sum = 0;
        for (int slice = 0; slice < SLICES; slice++) sum += parts[at / VALUE_VECTORS * GROUP_SIZE + slice * VALUE_VECTORS + col / 4];
        STORE_SUM
    }
    END
}
