// Attention's gradients. A work-item owns one query head, and makes its scores again, block by block.

#include "cpu/attention_tiles.cl"

// Each lane's row of X, as vectors.
#define LOAD_ROWS(into, X, DEPTH, factor) \
    FLOATS into[BLOCK][PADDED(DEPTH, BLOCK) / W]; \
    LOOP(lane, live, 1) LOOP(d, PADDED(DEPTH, BLOCK), W) \
        into[lane][d / W] = d < DEPTH ? WIDE(load_float_)(OF_LANE(X) + d, 1, LEAST(DEPTH - d, W)) * factor : (FLOATS)0;

// Each key's row of X gains the sum over the lanes of weights[key][lane] times the lane's row.
#define ADD_TO_KEYS(X, weights, rows, DEPTH) \
    LOOP(key, keys, TILE) LOOP(d, DEPTH, BLOCK) { \
        START_TILE(0) \
        MULTIPLY(live, LANES(weights[key + i])[j], rows[j][d / W + v]) \
        EACH(i, TILE) if (key + i < keys) EACH(v, VECTORS) if (DEPTH % BLOCK == 0 || d + v * W < DEPTH) { \
            __global float *to = ROW(X, head, key0 + key + i) + d + v * W; \
            const int lanes = DEPTH % W ? LEAST(DEPTH - d - v * W, W) : W; \
            WIDE(store_float_)(to, 1, lanes, WIDE(load_float_)(to, 1, lanes) + sums[i][v]); \
        } \
    }
#define CLEAR(X, DEPTH) \
    LOOP(key, key_count, 1) LOOP(d, DEPTH, W) WIDE(store_float_)(ROW(X, head, key) + d, 1, LEAST(DEPTH - d, W), (FLOATS)0);

KERNEL {
    BEGIN
    idx batch = ITEM;
    PEEL(head, batch, shared_heads * SHARING);
    const idx shared_head = head / SHARING;
    CLEAR(BY_K, HEAD_SIZE)
    CLEAR(BY_V, VALUE_SIZE)
    LOOP(top, row_count, BLOCK) {
        const idx live = LEAST(row_count - top, BLOCK);
        START_BLOCK(head, row)
        FLOATS arriving[PADDED(VALUE_SIZE, W)][VECTORS], by_query[PADDED(HEAD_SIZE, TILE)][VECTORS], by_scores[KEYS][VECTORS];
        FLOATS peak[VECTORS], inverse[VECTORS], offset[VECTORS];
        LOAD_COLUMNS(arriving, OF_LANE(G), VALUE_SIZE, 1, 1)
        LOAD_ROWS(query_rows, Q, HEAD_SIZE, SCALE)
        LOAD_ROWS(arriving_rows, G, VALUE_SIZE, 1)
        LOOP(lane, BLOCK, 1) {
            LANES(peak)[lane] = *OF_LANE(PEAK), LANES(offset)[lane] = *OF_LANE(OFFSET);
            LANES(inverse)[lane] = *OF_LANE(TOTAL) == 0 ? 0 : 1 / *OF_LANE(TOTAL);
        }
        LOOP(d, PADDED(HEAD_SIZE, TILE), 1) EACH(v, VECTORS) by_query[d][v] = 0;
        EACH_ROUND {
            MAKE_SCORES
            TIMES_KEYS(by_scores, 0, V, arriving, VALUE_SIZE)
            LOOP(key, keys, 1) EACH(v, VECTORS) {
                scores[key][v] = EXP(scores[key][v] - FINITE_PEAK(peak[v])) * inverse[v];
                by_scores[key][v] = scores[key][v] * (by_scores[key][v] - offset[v]);
            }
            OVER_KEYS(by_query, by_query[d + i][v], K, by_scores, HEAD_SIZE)
            ADD_TO_KEYS(BY_K, by_scores, query_rows, HEAD_SIZE)
            ADD_TO_KEYS(BY_V, scores, arriving_rows, VALUE_SIZE)
        }
        STORE_COLUMNS(by_query[d][v] * SCALE, OF_LANE(BY_Q), HEAD_SIZE)
    }
    END
}
