// Attention with an online softmax.
//
// Takes:
//   OUT_data, ROW_MAX_data, TOTAL_data: pointers to the results
//   ZERO_IF_FULLY_MASKED: whether a fully masked query gives 0 rather than NaN

#include "gpu/attention_tiles.cl"

// Combines the values of the work-items that have the same queries.
#define ACROSS_THE_ROW(value, COMBINE) \
    passed[worker] = value; \
    SYNC \
    value = passed[down * ACROSS]; \
    NO_UNROLL for (int n = 1; n < ACROSS; n++) value = COMBINE(value, passed[down * ACROSS + n]);

KERNEL {
    DECLARE_MEMORY
    __local float4 passed[GROUP_SIZE];
    BEGIN
    PLACE_WORKER(0)
    START_GROUP
    DECLARE_SUMS(values, VALUE_SIZE)
    float4 row_max = -INFINITY, total = 0;
    EACH_ROUND {
        float4 highest = row_max;
        EACH_SCORE(Q, K, WEIGHT(c) = score; highest = HIGHER(highest, score);)
        ACROSS_THE_ROW(highest, HIGHER)
        const float4 origin = FINITE_MAX(highest), shrink = exp(row_max - origin);
        row_max = highest, total *= shrink;
        NO_UNROLL for (uint c = 0; c < OTHERS; c++) total += WEIGHT(c) = exp(WEIGHT(c) - origin);
        EACH(c, 4 * FEATURE_VECTORS(VALUE_SIZE)) values[c] *= shrink;
        WEIGHTS_TIMES_ROWS(values, V, VALUE_SIZE)
    }

    ACROSS_THE_ROW(total, PLUS)
    const float4 inverse = total == 0 ? (float4)(ZERO_IF_FULLY_MASKED ? 0 : NAN) : 1 / total;
    STORE_SUMS(OUT, values, inverse, VALUE_SIZE, 0)
    if (!across) EACH(i, 4) if (top + 4 * down + i < query_count) {
        *ROW(ROW_MAX, head, top + 4 * down + i) = LANE(row_max, i);
        *ROW(TOTAL, head, top + 4 * down + i) = LANE(total, i);
    }
    END
}
