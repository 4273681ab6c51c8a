// What attention and its gradient share. A work-item holds BLOCK queries at a time, one in each lane of VECTORS vectors.
// A softmax over the keys is then elementwise, and keys and values are read where they lie, as scalars.
//
// Each operand X has a pointer X_data and the strides X_batch, X_head and X_row. Its features are contiguous.

#define BLOCK (VECTORS * W)
#define KEYS 64  // in one round
#define PADDED(count, multiple) (((count) + (multiple) - 1) / (multiple) * (multiple))
#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define LOOP(name, count, step) NO_UNROLL for (idx name = 0; name < (count); name += (step))
#define ROW(X, head, row) (X##_data + X##_start + batch * X##_batch + (head) * X##_head + (row) * X##_row)
#define LANES(vectors) ((any_float *)(vectors))

// sums[i][v] += SCALAR * VECTOR, for each j below `count`.
#define MULTIPLY(count, SCALAR, VECTOR) \
    NO_UNROLL for (idx j = 0; j < (count); j++) { \
        FLOATS line[VECTORS]; \
        EACH(v, VECTORS) line[v] = VECTOR; \
        EACH(i, TILE) { \
            const float factor = SCALAR; \
            EACH(v, VECTORS) sums[i][v] += factor * line[v]; \
            EACH(v, VECTORS) KEEP_IN_ORDER(sums[i][v]); \
        } \
    }
#define START_TILE(VALUE) FLOATS sums[TILE][VECTORS]; FREE_REGISTERS; EACH(i, TILE) EACH(v, VECTORS) sums[i][v] = VALUE;

// into[key][lane] = START + the key's row of X, times the lane's column of `columns`.
#define TIMES_KEYS(into, START, X, columns, DEPTH) \
    LOOP(key, keys, TILE) { \
        __global const float *rows[TILE]; \
        EACH(i, TILE) rows[i] = ROW(X, shared_head, key0 + LEAST(key + i, keys - 1)); \
        START_TILE(START) \
        MULTIPLY(DEPTH, rows[i][j], columns[j][v]) \
        EACH(i, TILE) EACH(v, VECTORS) into[key + i][v] = sums[i][v]; \
    }

// into[d][lane] = START + the sum over the keys of weights[key][lane] times feature d of X.
#define OVER_KEYS(into, START, X, weights, DEPTH) \
    LOOP(d, DEPTH, TILE) { \
        __global const float *corner = ROW(X, shared_head, key0) + d; \
        START_TILE(START) \
        MULTIPLY(keys, corner[j * X##_row + (DEPTH % TILE ? LEAST(i, DEPTH - 1 - d) : i)], weights[j][v]) \
        EACH(i, TILE) EACH(v, VECTORS) into[d + i][v] = sums[i][v]; \
    }

// Between a row for each lane in global memory, and a vector of lanes for each of `count` columns.
#define LOAD_COLUMNS(into, ROW_OF_LANE, count, stride, factor) \
    LOOP(v, VECTORS, 1) LOOP(at, count, W) { \
        FLOATS square[W]; \
        EACH(i, W) { const idx lane = v * W + i; square[i] = WIDE(load_float_)(ROW_OF_LANE + at * stride, stride, LEAST(count - at, W)); } \
        WIDE(transpose_)(square); \
        EACH(i, W) into[at + i][v] = square[i] * factor; \
    }
#define STORE_COLUMNS(COLUMN, ROW_OF_LANE, count) \
    LOOP(v, VECTORS, 1) LOOP(at, count, W) { \
        FLOATS square[W]; \
        EACH(i, W) { const idx d = LEAST(at + i, count - 1); square[i] = COLUMN; } \
        WIDE(transpose_)(square); \
        NO_UNROLL for (idx lane = v * W; lane < LEAST(live, (v + 1) * W); lane++) \
            WIDE(store_float_)(ROW_OF_LANE + at, 1, LEAST(count - at, W), square[lane - v * W]); \
    }
#define OF_LANE(X) ROW(X, heads[lane], places[lane])

// Gives each lane its query, and the keys that it sees. Lanes past the last query repeat it.
#define START_BLOCK(HEAD, PLACE) \
    idx heads[BLOCK], places[BLOCK], least_first = key_count, most_first = 0, least_end = key_count, most_end = 0; \
    INTS firsts[VECTORS], ends[VECTORS]; \
    LOOP(lane, BLOCK, 1) { \
        const idx row = top + LEAST(lane, live - 1), place = PLACE; \
        const idx first = LARGER((idx)FIRST, 0), end = LEAST((idx)END_KEY, key_count); \
        heads[lane] = HEAD, places[lane] = place, ((any_int *)firsts)[lane] = first, ((any_int *)ends)[lane] = end; \
        least_first = LEAST(least_first, first), most_first = LARGER(most_first, first); \
        least_end = LEAST(least_end, end), most_end = LARGER(most_end, end); \
    } \
    FLOATS queries[PADDED(HEAD_SIZE, W)][VECTORS], scores[KEYS][VECTORS]; \
    LOAD_COLUMNS(queries, OF_LANE(Q), HEAD_SIZE, 1, SCALE)

#define EACH_ROUND NO_UNROLL for (idx key0 = least_first, keys; (keys = LEAST(most_end - key0, KEYS)) > 0; key0 += KEYS)

#if !HAS_BIAS
#define LOAD_BIAS
#elif BIAS_IS_BY_KEY
#define LOAD_BIAS LOOP(key, keys, 1) EACH(v, VECTORS) scores[key][v] += (OF_FIRST_LANE(BIAS))[(key0 + key) * BIAS_KEY];
#define OF_FIRST_LANE(X) ROW(X, heads[0], 0)
#else
#define LOAD_BIAS { \
        FLOATS bias[KEYS][VECTORS]; \
        LOAD_COLUMNS(bias, OF_LANE(BIAS) + key0 * BIAS_KEY, keys, BIAS_KEY, 1) \
        LOOP(key, keys, 1) EACH(v, VECTORS) scores[key][v] += bias[key][v]; \
    }
#endif

#define MAKE_SCORES \
    TIMES_KEYS(scores, 0, K, queries, HEAD_SIZE) \
    LOAD_BIAS \
    if (key0 < most_first || key0 + keys > least_end) LOOP(key, keys, 1) EACH(v, VECTORS) \
        scores[key][v] = (firsts[v] <= (int)(key0 + key)) & (ends[v] > (int)(key0 + key)) ? scores[key][v] : (FLOATS)-INFINITY;

// For x of at most 0. What is left out would only make denormals.
INLINE FLOATS JOIN(NAME, _exp)(FLOATS x) {
    INTS n;
    const FLOATS fraction = WIDE(split_exp_)(x, -60.0f, 0.0f, &n);
    return x < -60.0f ? (FLOATS)0 : fraction * AS_FLOAT((n + 127) << 23);
}
#define EXP JOIN(NAME, _exp)
#define FINITE_PEAK(peak) ((peak) == -INFINITY ? (FLOATS)0 : (peak))
