// Attention with an online softmax, on matrix units.
//
// Takes:
//   OUT_data, OUT_TYPE, ROW_MAX_data, TOTAL_data: pointers to the results, and the first one's element type
//   ZERO_IF_FULLY_MASKED: whether a fully masked query gives 0 rather than NaN
//   CHECK_OPERANDS: reports a `largest` operand that float16 cannot hold

#include "gpu/attention_fragments.cl"

ON_SUBGROUPS KERNEL {
    START_WARP(TILE_SIZE(ROWS) + TILE_SIZE(TURNED))
    __local ushort *keys = tiles, *values = tiles + TILE_SIZE(ROWS);
    LOAD_OWN(0, Q, HEAD_SIZE)
    FIND_VISIBLE
    DECLARE_SUMS(sums, FEATURES)
    float row_max[HELD], total[HELD];
    EACH(r, HELD) row_max[r] = -INFINITY, total[r] = 0;
    EACH_ROUND {
        STAGE_ROUND(ROWS, keys, K, HEAD_SIZE)
        STAGE_ROUND(TURNED, values, V, VALUE_SIZE)
        SYNC
        OWN_TIMES_ROWS(scores, 0, keys)
        MAKE_QUERIES_SCORES(scores)
        float highest[HELD], origin[HELD], shrink[HELD];
        EACH(r, HELD) highest[r] = row_max[r];
        EACH_SUM(ROUND, highest[r] = fmax(highest[r], SUM(scores, u, e));)
        ACROSS_THE_ROW(highest, fmax)
        EACH(r, HELD) {
            origin[r] = FINITE_MAX(highest[r]);
            shrink[r] = native_exp(row_max[r] - origin[r]);
            row_max[r] = highest[r];
            total[r] *= shrink[r];
        }
        EACH_SUM(ROUND, total[r] += SUM(scores, u, e) = native_exp(SUM(scores, u, e) - origin[r]);)
#if HELD == 1  // The maximum soon settles. Without the branch, Intel's compiler also copies the sums, and spills.
        if (shrink[0] != 1) EACH(u, UNITS(FEATURES)) sums[u] *= shrink[0];
#else
        EACH_SUM(FEATURES, SUM(sums, u, e) *= shrink[r];)
#endif
        WEIGHTS_TIMES_ROWS(sums, scores, values)
        SYNC
    }

    ACROSS_THE_ROW(total, PLUS)
    float inverse[HELD];
    EACH(r, HELD) {
        const idx place = top + warp * UNIT_SIDE(OWN) + OWN_AT(r);
        inverse[r] = total[r] == 0 ? (ZERO_IF_FULLY_MASKED ? 0 : NAN) : 1 / total[r];
        if (!OTHER_AT(0) && place < query_count) {
            *ROW(ROW_MAX, head, place) = row_max[r];
            *ROW(TOTAL, head, place) = total[r];
        }
    }
    STORE_SUMS(OUT, sums, inverse[r], VALUE_SIZE, 0)
    const int lanes = 1;
    const float largest = fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w));
    CHECK_OPERANDS
    END
}
