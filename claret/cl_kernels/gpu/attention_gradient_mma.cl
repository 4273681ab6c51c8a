// Attention's gradient by the queries, on matrix units. With OWNS_KEYS, one query head's part of those by the keys,
// by the values or by both.
//
// Takes:
//   ROW_MAX_data, TOTAL_data, G_data, OFFSET_data: pointers to two results of attention, to the gradient and to its offset
//   G_BYTES: of an element of the gradient
//   FOR_SCORES, FOR_VALUES: whether it makes the gradient by its own queries or keys, and that by the values
//   [BY_Q_data], [BY_K_data], [BY_V_data], [BY_Q_TYPE], [BY_K_TYPE], [BY_V_TYPE]: pointers to the results, and their types

#include "gpu/attention_fragments.cl"

// The round's factors of the scores, and those of the probabilities' gradient. ldmatrix reads a tile either way.
#define ROWS_TILES (HAS_LDMATRIX || FOR_SCORES ? 2 : 1)
#define TURNED_TILES (HAS_LDMATRIX ? 0 : FOR_SCORES + FOR_VALUES)
#define STAGE_BOTH(X, Y) \
    STAGE_ROUND(ROWS, scoring, X, HEAD_SIZE) \
    if (ROWS_TILES == 2) STAGE_ROUND(ROWS, weighing, Y, VALUE_SIZE) \
    if (TURNED_TILES && FOR_SCORES) STAGE_ROUND(TURNED, turned_scoring, X, HEAD_SIZE) \
    if (TURNED_TILES && FOR_VALUES) STAGE_ROUND(TURNED, turned_weighing, Y, VALUE_SIZE)

// Of the query at `place`: what a score exceeds, what turns its exponential into a probability, and the offset.
#define STATISTICS (float4)( \
    FINITE_MAX(*ROW(ROW_MAX, head, place)), *ROW(TOTAL, head, place) == 0 ? 0 : 1 / *ROW(TOTAL, head, place), \
    *ROW(OFFSET, head, place), 0)
#define PROBABILITY(score, known) (native_exp((score) - (known).x) * (known).y)

ON_SUBGROUPS KERNEL {
#if OWNS_KEYS
    __local uint4 queries[ROUND];  // the statistics, with the first own key that each sees and how many
#endif
    START_WARP(ROWS_TILES * TILE_SIZE(ROWS) + TURNED_TILES * TILE_SIZE(TURNED))
    __local ushort *scoring = tiles, *weighing = tiles + TILE_SIZE(ROWS);
    __local ushort *turned_scoring = HAS_LDMATRIX ? scoring : tiles + ROWS_TILES * TILE_SIZE(ROWS);
    __local ushort *turned_weighing = HAS_LDMATRIX ? weighing : turned_scoring + FOR_SCORES * TILE_SIZE(TURNED);
    DECLARE_SUMS(by_own, FEATURES)
#if OWNS_KEYS
    DECLARE_SUMS(by_values, FEATURES)
    LOAD_OWN(0, K, HEAD_SIZE)
#if FOR_SCORES
    LOAD_OWN(1, V, VALUE_SIZE)
#endif
    EACH_ROUND {
        STAGE_BOTH(Q, G)
        if (worker < ROUND) {
            const idx place = LEAST(other0 + worker, span.y - 1);
            const idx first = clamp((idx)FIRST, top, top + SIDE), end = clamp((idx)END_KEY, first, top + SIDE);
            const uint count = place == other0 + worker ? end - first : 0;
            queries[worker] = (uint4)(as_uint4(STATISTICS).xyz, first - top | count << 16);
        }
        SYNC
        OWN_TIMES_ROWS(scores, 0, scoring)
        EACH_SUM(ROUND,
            MAKE_SCORE(scores)
            const uint4 known = queries[other];
            const int is_visible = own_rows[r] - top - (known.w & 0xffff) < known.w >> 16;
            SUM(scores, u, e) = PROBABILITY(is_visible ? SUM(scores, u, e) : -INFINITY, as_float4(known));)
        if (FOR_VALUES) WEIGHTS_TIMES_ROWS(by_values, scores, turned_weighing)
#if FOR_SCORES
        OWN_TIMES_ROWS(products, 1, weighing)
        EACH_SUM(ROUND, SUM(scores, u, e) *= SUM(products, u, e) - as_float(queries[other].z);)
        WEIGHTS_TIMES_ROWS(by_own, scores, turned_scoring)
#endif
        SYNC
    }
#if FOR_SCORES
    STORE_SUMS(BY_K, by_own, SCALE, HEAD_SIZE, head % SHARING * BY_K_part)
#endif
#if FOR_VALUES
    STORE_SUMS(BY_V, by_values, 1, VALUE_SIZE, head % SHARING * BY_V_part)
#endif
#else
    LOAD_OWN(0, Q, HEAD_SIZE)
    LOAD_OWN(1, G, VALUE_SIZE)
    FIND_VISIBLE
    float4 known[HELD];
    EACH(r, HELD) {
        const idx place = own_rows[r];
        known[r] = STATISTICS;
    }
    EACH_ROUND {
        STAGE_BOTH(K, V)
        SYNC
        OWN_TIMES_ROWS(scores, 0, scoring)
        MAKE_QUERIES_SCORES(scores)
        OWN_TIMES_ROWS(products, 1, weighing)
        EACH_SUM(ROUND, SUM(scores, u, e) = PROBABILITY(SUM(scores, u, e), known[r]) * (SUM(products, u, e) - known[r].z);)
        WEIGHTS_TIMES_ROWS(by_own, scores, turned_scoring)
        SYNC
    }
    STORE_SUMS(BY_Q, by_own, SCALE, HEAD_SIZE, 0)
#endif
    END
}
