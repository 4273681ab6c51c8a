// Attention's gradients, with the scores made again. The groups of one head of keys are dealt out to `parts` work-items.
// Each adds up its own part of the gradients by the keys and the values.
//
// Takes:
//   ROW_MAX_data, TOTAL_data, G_data, OFFSET_data: pointers to two results of attention, to the gradient and to its offset
//   BY_Q_data, BY_K_data, BY_V_data: pointers to the results

#include "cpu/attention_tiles.cl"

#define OF_PART(X, key) (ROW(X, shared_head, key) + part * X##_part)

// Each key's row of X gains the sum over the lanes of weights[key][lane] times the lane's row.
#define ADD_TO_KEYS(X, weights, rows, DIM) \
    LOOP(at, BLOCKS(DIM, W), SPAN(DIM)) LOOP(key, keys, TILE_ROWS(DIM)) { \
        idx first = 0; \
        while (first < live && seen[(uint)first / BLOCK] <= key) first += BLOCK; \
        if (first >= live) break; \
        __global float *to = OF_PART(X, key0 + key) + at * W; \
        OPAQUE(to); \
        EACH(i, TILE_ROWS(DIM)) EACH(v, BLOCKS(SPAN(DIM) * W, 16)) PREFETCH_TO_L1(to + i * X##_row + v * 16); \
        MULTIPLY(live - first, LANES(weights[key]) + first, LANE_PITCH * W, 1, rows[first] + at, ODD_PITCH(DIM), \
            TILE_ROWS(DIM), SPAN(DIM), \
        if (key + i < keys && (DIM % (2 * W) == 0 || (at + v) * W < DIM)) { \
            const int lanes = LANES_OF(DIM, (at + v) * W); \
            __global float *own = to + i * X##_row + v * W; \
            WIDE(store_float_)(own, 1, lanes, WIDE(load_float_)(own, 1, lanes) + sums[i][v]); \
        }) \
    }
#define CLEAR(X, DIM) LOOP(key, key_count, 1) EACH_VECTOR(DIM) WIDE(store_float_)(OF_PART(X, key) + d, 1, LANES_OF(DIM, d), (FLOATS)0);

KERNEL {
    BEGIN
    idx batch = ITEM;
    PEEL(part, batch, parts);
    PEEL(shared_head, batch, shared_heads);
    CLEAR(BY_K, HEAD_SIZE)
    CLEAR(BY_V, VALUE_SIZE)
    NO_UNROLL for (idx top = part * group; top < row_count; top += parts * group) {
        START_GROUP
        FLOATS by_query[MAX_GROUP + TALLEST][PITCH(HEAD_SIZE)], by_scores[KEYS][LANE_PITCH];
        FLOATS row_max[LANE_PITCH], inverse[LANE_PITCH], offset[LANE_PITCH];
        LOOP(lane, columns * BLOCK, 1) {
            // A lane past the last query gets no weight.
            LANES(row_max)[lane] = lane < live ? *OF_LANE(ROW_MAX) : INFINITY, LANES(offset)[lane] = *OF_LANE(OFFSET);
            LANES(inverse)[lane] = *OF_LANE(TOTAL) == 0 ? 0 : 1 / *OF_LANE(TOTAL);
            FETCH_ROW(OF_LANE(G), VALUE_SIZE)
        }
        // The division by the total moves onto the arriving gradient, which is smaller than the scores.
        LOAD_LANES(arriving_rows, arriving, G, VALUE_SIZE, LANES(inverse)[lane])
        LOOP(lane, live + TALLEST, 1) CLEAR_ROW(by_query[lane], HEAD_SIZE)
        CLEAR_MARGIN(by_scores)
        EACH_ROUND {
            LOAD_KEYS
            LOOP(column, columns, 1) {
                MAKE_SCORES
                TIMES_KEYS(by_scores, value_rows, arriving, VALUE_SIZE, )
                CLEAR_UNSEEN(by_scores)
                FLOATS origin[VECTORS], mean[VECTORS];
                EACH(v, VECTORS) origin[v] = FINITE_MAX(row_max[OWN(v)]), mean[v] = offset[OWN(v)] * inverse[OWN(v)];
                EACH_WEIGHT(scores[key][OWN(v)] = DROPPED(weight);
                            by_scores[key][OWN(v)] = weight * (DROPPED(by_scores[key][OWN(v)]) - mean[v]))
            }
            if (wants_queries) OVER_KEYS(by_query, 1, by_scores, key_rows, HEAD_SIZE)
            if (wants_keys) ADD_TO_KEYS(BY_K, by_scores, query_rows, HEAD_SIZE)
            if (wants_values) ADD_TO_KEYS(BY_V, scores, arriving_rows, VALUE_SIZE)
        }
        LOOP(lane, live, 1) STORE_ROW(OF_LANE(BY_Q), by_query[lane], HEAD_SIZE, SCALE)
    }
    END
}
