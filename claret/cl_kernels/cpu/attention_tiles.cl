// What attention and its gradient share. A work-item holds a group of queries, from all the heads that share its keys,
// and meets the keys in rounds. Scores have a query in each lane, so that a softmax over the keys is elementwise. A column
// is BLOCK of those lanes. Whatever is multiplied is first copied to private memory, with zeros for padding, so that
// every stride is a constant.
//
// Takes:
//   Q_data, K_data, V_data: pointers to the queries, keys and values
//   HEAD_SIZE, VALUE_SIZE, SHARING: the features of a key and of a value, and the query heads for each head of keys
//   SCALE, FIRST, END_KEY: the scores' factor, and the visible keys of the query at (batch, place)
//   HAS_BIAS, [BIAS_data], [BIAS_KEY]: whether there is a bias, its pointer, and its stride along the keys
//   BIAS_MASKS: whether a bias of -inf replaces its score
//   BIAS_IS_BY_KEY: whether all of a group's queries have the same bias
//   [RANDOM_KEY_data], [LEAST_DRAW], [KEPT_SCALE]: for dropout, the queries' keys, and what keeps and scales a weight
//   SUMS, VECTORS, MAX_GROUP: the vectors of sums in registers, those in a column, and the most queries in a group

#define BLOCK (VECTORS * W)
#define COLUMNS (MAX_GROUP / BLOCK)
#define KEYS 48  // in one round
#define AT_ONCE (48 / SUMS)  // steps of a matmul
#define PADDED(count, multiple) (((count) + (multiple) - 1) / (multiple) * (multiple))
#define PITCH(DIM) PADDED(BLOCKS(DIM, W), 2)
// A tile's vectors of features. A wider tile loads less for each product, but needs 32 registers.
#define SPAN(DIM) (SUMS < 24 ? 2 : PITCH(DIM) % 4 == 0 ? 4 : PITCH(DIM) % 3 == 0 ? 3 : 2)
#define TALLEST (SUMS / 2)  // the rows in a tile of two vectors
#define TILE_ROWS(DIM) (SUMS / SPAN(DIM))
#define SCORE_ROWS (VECTORS == 1 ? TALLEST : SUMS / VECTORS)
// Odd numbers of spans and of lines, so that rows spread over the cache's sets. The lanes have room for a last tile.
#define ODD_PITCH(DIM) ((PITCH(DIM) / SPAN(DIM) | 1) * SPAN(DIM))
#define LANE_PITCH (((BLOCKS(MAX_GROUP, 16) + 1) | 1) * 16 / W)
#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define LOOP(name, count, step) NO_UNROLL for (idx name = 0; name < (count); name += (step))
#define ROW(X, head, row) (X##_data + X##_start + batch * X##_batch + (head) * X##_head + (row) * X##_row)
#define OF_LANE(X) ROW(X, heads[lane], places[lane])
#define OF_KEY(X) ROW(X, shared_head, key0 + key)
#define LANES(vectors) ((any_float *)(vectors))
#define OWN(v) (column * VECTORS + (v))

#define MULTIPLY_ROWS(first, ROWS, by_i, by_j, pitch, WIDTH) { \
    OPAQUE(factors); \
    OPAQUE(lines); \
    EACH(n, AT_ONCE) { \
        FLOATS line[WIDTH]; \
        EACH(v, WIDTH) line[v] = lines[n * (pitch) + v]; \
        EACH(i, ROWS) { \
            const float factor = factors[(first + i) * (by_i) + n * (by_j)]; \
            EACH(v, WIDTH) sums[first + i][v] += factor * line[v]; \
            EACH(v, WIDTH) KEEP_IN_ORDER(sums[first + i][v]); \
        } \
    } \
}
// Runs USE on each sums[i][v]: the sum over j of scalars[i * by_i + j * by_j] * vectors[j * pitch + v].
// `count` is positive. The last steps go by pairs of rows, so that one pair is stored while the next is multiplied.
#define MULTIPLY(count, scalars, by_i, by_j, vectors, pitch, ROWS, WIDTH, USE) { \
    FLOATS sums[ROWS][WIDTH]; \
    const any_float *factors = scalars; \
    const FLOATS *lines = vectors; \
    FREE_REGISTERS; \
    EACH(i, ROWS) EACH(v, WIDTH) sums[i][v] = 0; \
    LOOP(j, count - AT_ONCE, AT_ONCE) { \
        MULTIPLY_ROWS(0, ROWS, by_i, by_j, pitch, WIDTH) \
        factors += AT_ONCE * (by_j), lines += AT_ONCE * (pitch); \
    } \
    EACH(pair, ROWS / 2) { \
        MULTIPLY_ROWS(2 * pair, 2, by_i, by_j, pitch, WIDTH) \
        UNROLL for (int i = 2 * pair; i < 2 * pair + 2; i++) EACH(v, WIDTH) USE; \
    } \
}

// into[key][lane] = the key's row times the lane's features, for one column. FETCH runs before each tile.
#define TIMES_KEYS(into, rows, features, DIM, FETCH) \
    LOOP(key, seen[column], SCORE_ROWS) { \
        FLOATS (*to)[LANE_PITCH] = (FLOATS (*)[LANE_PITCH])&into[key][OWN(0)]; \
        OPAQUE(to); \
        FETCH \
        MULTIPLY(DIM, LANES(rows[key]), PITCH(DIM) * W, 1, features[column][0], VECTORS, SCORE_ROWS, VECTORS, to[i][v] = sums[i][v]) \
    }

// into[lane] = into[lane] * KEEP + the sum over the keys of weights[key][lane] times the key's row.
#define OVER_KEYS(into, KEEP, weights, rows, DIM) \
    LOOP(lane, live, TILE_ROWS(DIM)) { \
        const idx count = LARGER(seen[(uint)lane / BLOCK], seen[(uint)LEAST(lane + TILE_ROWS(DIM) - 1, live - 1) / BLOCK]); \
        if (count) LOOP(at, BLOCKS(DIM, W), SPAN(DIM)) { \
            FLOATS (*to)[PITCH(DIM)] = (FLOATS (*)[PITCH(DIM)])&into[lane][at]; \
            OPAQUE(to); \
            MULTIPLY(count, LANES(weights) + lane, 1, LANE_PITCH * W, rows[0] + at, PITCH(DIM), TILE_ROWS(DIM), SPAN(DIM), \
                to[i][v] = to[i][v] * (KEEP) + sums[i][v]) \
        } \
    }

#define LANES_OF(DIM, d) (DIM % W ? LEAST(DIM - (d), W) : W)
#define EACH_VECTOR(DIM) _Pragma("unroll 8") for (int d = 0; d < DIM; d += W)
#define LOAD_ROW(into, from, DIM, factor) { \
    EACH_VECTOR(DIM) { \
        const int lanes = LANES_OF(DIM, d); \
        into[d / W] = ACTIVE ? WIDE(load_float_)(from + d, 1, lanes) * (factor) : (FLOATS)0; \
    } \
    if (BLOCKS(DIM, W) % 2) into[BLOCKS(DIM, W)] = 0; \
}
#define CLEAR_ROW(into, DIM) EACH_VECTOR(PITCH(DIM) * W) into[d / W] = 0;
#define STORE_ROW(to, from, DIM, factor) EACH_VECTOR(DIM) WIDE(store_float_)(to + d, 1, LANES_OF(DIM, d), from[d / W] * (factor));
#define FETCH_ROW(from, DIM) _Pragma("unroll 8") for (int d = 0; d < DIM; d += 16) PREFETCH(from + d);

// Turns a square of the lanes' rows into into[feature][v].
#define TURN(into, at, v, ROW_OF_LANE) { \
    FLOATS square[W]; \
    EACH(i, W) { const idx lane = OWN(v) * W + i; square[i] = ROW_OF_LANE; } \
    WIDE(transpose_)(square); \
    EACH(i, W) into[at + i][v] = square[i]; \
}
// Declares the lanes' rows of X, times `factor`, both as they lie and with the lanes along the vectors.
#define LOAD_LANES(rows, features, X, DIM, factor) \
    FLOATS rows[MAX_GROUP + TALLEST][ODD_PITCH(DIM)], features[COLUMNS][PADDED(DIM, W)][VECTORS]; \
    LOOP(lane, columns * BLOCK, 1) if (lane < live) LOAD_ROW(rows[lane], OF_LANE(X), DIM, factor) else CLEAR_ROW(rows[lane], DIM) \
    LOOP(column, columns, 1) LOOP(v, VECTORS, 1) LOOP(d, DIM, W) TURN(features[column], d, v, rows[lane][d / W])

#ifdef LEAST_DRAW
#define LOAD_RANDOM_KEYS INTS random_keys[MAX_GROUP / W]; LOOP(lane, columns * BLOCK, 1) ((any_int *)random_keys)[lane] = *OF_LANE(RANDOM_KEY);
#define DROPPED(x) (WIDE(mix_bits_)((INTS)(int)(key0 + key), random_keys[OWN(v)]) < (int)LEAST_DRAW ? (FLOATS)0 : (x) * KEPT_SCALE)
#else
#define LOAD_RANDOM_KEYS
#define DROPPED(x) (x)
#endif

// Gives each lane its query and the keys that it sees. Lanes past the last query have its place.
#define START_GROUP \
    const idx live = LEAST(row_count - top, group), columns = BLOCKS(live, BLOCK), fetched = BLOCKS(SCORE_ROWS, columns); \
    idx heads[MAX_GROUP], places[MAX_GROUP], group_first = key_count, group_end = 0; \
    idx least_first[COLUMNS], most_first[COLUMNS], least_end[COLUMNS], most_end[COLUMNS], seen[COLUMNS]; \
    INTS firsts[MAX_GROUP / W], ends[MAX_GROUP / W]; \
    LOOP(column, columns, 1) { \
        idx low_first = key_count, high_first = 0, low_end = key_count, high_end = 0; \
        NO_UNROLL for (idx lane = column * BLOCK; lane < (column + 1) * BLOCK; lane++) { \
            const uint row = top + LEAST(lane, live - 1); \
            const idx place = row / SHARING, first = LARGER((idx)FIRST, 0), end = LEAST((idx)END_KEY, key_count); \
            heads[lane] = shared_head * SHARING + row % SHARING, places[lane] = place; \
            ((any_int *)firsts)[lane] = first, ((any_int *)ends)[lane] = end; \
            low_first = LEAST(low_first, first), high_first = LARGER(high_first, first); \
            low_end = LEAST(low_end, end), high_end = LARGER(high_end, end); \
            FETCH_ROW(OF_LANE(Q), HEAD_SIZE) \
        } \
        least_first[column] = low_first, most_first[column] = high_first, least_end[column] = low_end, most_end[column] = high_end; \
        group_first = LEAST(group_first, low_first), group_end = LARGER(group_end, high_end); \
    } \
    FLOATS scores[KEYS][LANE_PITCH], key_rows[KEYS][PITCH(HEAD_SIZE)], value_rows[KEYS][PITCH(VALUE_SIZE)]; \
    CLEAR_MARGIN(scores) \
    LOAD_RANDOM_KEYS \
    LOAD_LANES(query_rows, queries, Q, HEAD_SIZE, SCALE)

// The last tile of lanes may reach past the last column.
#define CLEAR_MARGIN(weights) LOOP(key, KEYS, 1) EACH(v, BLOCKS(TALLEST, W)) weights[key][columns * VECTORS + v] = 0;

#define EACH_ROUND NO_UNROLL for (idx key0 = group_first, keys; (keys = LEAST(group_end - key0, KEYS)) > 0; key0 += KEYS)
#define LOAD_KEYS \
    const idx padded_keys = LEAST(keys + TALLEST, KEYS), next_end = LEAST(key0 + 2 * KEYS, group_end); \
    idx next = key0 + KEYS; \
    LOOP(key, padded_keys, 1) if (key < keys) { \
        LOAD_ROW(key_rows[key], OF_KEY(K), HEAD_SIZE, 1) \
        LOAD_ROW(value_rows[key], OF_KEY(V), VALUE_SIZE, 1) \
    } else { \
        CLEAR_ROW(key_rows[key], HEAD_SIZE) \
        CLEAR_ROW(value_rows[key], VALUE_SIZE) \
    }

#if BIAS_MASKS
#define ADD_TO(score, bias) score = (FLOATS)(bias) == -INFINITY ? (FLOATS)-INFINITY : score + (bias);
#else
#define ADD_TO(score, bias) score += bias;
#endif
#if !HAS_BIAS
#define ADD_BIAS
#elif BIAS_IS_BY_KEY
#define ADD_BIAS EACH_SCORE ADD_TO(scores[key][OWN(v)], ROW(BIAS, heads[0], 0)[(key0 + key) * BIAS_KEY])
#else
#define ADD_BIAS { \
    FLOATS bias[KEYS][VECTORS]; \
    LOOP(v, VECTORS, 1) LOOP(key, seen[column], W) \
        TURN(bias, key, v, WIDE(load_float_)(OF_LANE(BIAS) + (key0 + key) * BIAS_KEY, BIAS_KEY, LEAST(keys - key, W))) \
    EACH_SCORE ADD_TO(scores[key][OWN(v)], bias[key][v]) \
}
#endif

// A column's scores, for the first `seen` keys of the round. It sees none of the others, whose weights are zero.
#define EACH_SCORE LOOP(key, seen[column], 1) EACH(v, VECTORS)
#define CLEAR_UNSEEN(weights) NO_UNROLL for (idx key = seen[column]; key < padded_keys; key++) EACH(v, VECTORS) weights[key][OWN(v)] = 0;
#define MAKE_SCORES \
    seen[column] = least_first[column] < key0 + keys ? LARGER(LEAST(most_end[column] - key0, keys), 0) : 0; \
    TIMES_KEYS(scores, key_rows, queries, HEAD_SIZE, FETCH_NEXT_ROUND) \
    ADD_BIAS \
    CLEAR_UNSEEN(scores) \
    if (seen[column] % 2) EACH(v, VECTORS) scores[seen[column]][OWN(v)] = -INFINITY;  /* they are read in pairs */ \
    if (key0 < most_first[column] || key0 + seen[column] > least_end[column]) EACH_SCORE { \
        const INTS is_visible = (firsts[OWN(v)] <= (int)(key0 + key)) & (ends[OWN(v)] > (int)(key0 + key)); \
        scores[key][OWN(v)] = is_visible ? scores[key][OWN(v)] : (FLOATS)-INFINITY; \
    }

// Each tile of scores fetches a share of the next round's rows.
#define FETCH_NEXT_ROUND NO_UNROLL for (const idx end = LEAST(next + fetched, next_end); next < end; next++) { \
    FETCH_ROW(ROW(K, shared_head, next), HEAD_SIZE) \
    FETCH_ROW(ROW(V, shared_head, next), VALUE_SIZE) \
}

// For x of at most 0, as 2^n * 2^r. What is left out would only make denormals.
INLINE FLOATS JOIN(NAME, _exp)(FLOATS x) {
    const float rounder = 12582912.0f + 127;  // adding it leaves n, as a float's exponent, in the low bits
    const FLOATS shifted = x * 1.442695041f + rounder, r = x * 1.442695041f - (shifted - rounder);
    const FLOATS tail = ((1.326472708e-3f * r + 9.671512862e-3f) * r + 5.550733746e-2f) * r + 2.402224208e-1f;
    return shifted < rounder - 86 ? (FLOATS)0 : ((tail * r + 6.931469776e-1f) * r + 1) * AS_FLOAT(AS_INT(shifted) << 23);
}
#define EXP JOIN(NAME, _exp)
#define FINITE_MAX(row_max) ((row_max) == -INFINITY ? (FLOATS)0 : (row_max))

// Runs USE on the `weight` of each of a column's scores. An exponential's steps wait for each other, so two keys go at once.
#define EACH_WEIGHT(USE) LOOP(first, seen[column], 2) { \
    FLOATS weights[2][VECTORS]; \
    EACH(i, 2) EACH(v, VECTORS) weights[i][v] = EXP(scores[first + i][OWN(v)] - origin[v]); \
    EACH(i, 2) EACH(v, VECTORS) { const idx key = first + i; const FLOATS weight = weights[i][v]; USE; } \
}
