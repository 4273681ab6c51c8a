// Attention's gradient by the queries. With OWNS_KEYS, one query head's part of those by the keys, by the values
// or by both.
//
// Takes:
//   ROW_MAX_data, TOTAL_data, G_data, OFFSET_data: pointers to two results of attention, to the gradient and to its offset
//   FOR_SCORES, FOR_VALUES: whether it makes the gradient by its own queries or keys, and that by the values
//   [BY_Q_data], [BY_K_data], [BY_V_data]: pointers to the results

#include "gpu/attention_tiles.cl"

#define MAKE_PROBABILITIES(X, Y) EACH_SCORE(X, Y, \
    GATHER(float, row_max, c, *ROW(ROW_MAX, head, place)) \
    GATHER(float, total, c, *ROW(TOTAL, head, place)) \
    WEIGHT(c) = total == 0 ? (float4)0 : exp(score - FINITE_MAX(row_max)) / total; \
)
// The probabilities make way for the gradient of the scores.
#define THROUGH_SOFTMAX(X, Y) \
    ROWS_TIMES_ROWS(products, X, Y, VALUE_SIZE) \
    EACH(c, OTHERS) { \
        GATHER(float, offset, c, *ROW(OFFSET, head, place)) \
        WEIGHT(c) *= products[c] - offset; \
    }

KERNEL {
    DECLARE_MEMORY
    BEGIN
    PLACE_WORKER(0)
    START_GROUP
    const float4 scale = SCALE, one = 1;
    DECLARE_SUMS(by_own, HEAD_SIZE)
#if OWNS_KEYS
    DECLARE_SUMS(by_values, VALUE_SIZE)
    EACH_ROUND {
        MAKE_PROBABILITIES(K, Q)
        if (FOR_VALUES) WEIGHTS_TIMES_ROWS(by_values, G, VALUE_SIZE)
        if (FOR_SCORES) {
            THROUGH_SOFTMAX(V, G)
            WEIGHTS_TIMES_ROWS(by_own, Q, HEAD_SIZE)
        }
    }
#if FOR_SCORES
    STORE_SUMS(BY_K, by_own, scale, HEAD_SIZE, head % SHARING * BY_K_part)
#endif
#if FOR_VALUES
    STORE_SUMS(BY_V, by_values, one, VALUE_SIZE, head % SHARING * BY_V_part)
#endif
#else
    EACH_ROUND {
        MAKE_PROBABILITIES(Q, K)
        THROUGH_SOFTMAX(G, V)
        WEIGHTS_TIMES_ROWS(by_own, K, HEAD_SIZE)
    }
    STORE_SUMS(BY_Q, by_own, scale, HEAD_SIZE, 0)
#endif
    END
}
