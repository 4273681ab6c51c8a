// Attention with an online softmax. A work-item owns one block of queries, from all the heads that share its keys.

#include "cpu/attention_tiles.cl"

KERNEL {
    BEGIN
    idx batch = ITEM;
    PEEL(turn, batch, BLOCKS(row_count, BLOCK));
    PEEL(shared_head, batch, shared_heads);
    // Early and late blocks alternate, since under a causal mask the late ones take longest.
    const idx top = (turn % 2 ? turn / 2 : BLOCKS(row_count, BLOCK) - 1 - turn / 2) * BLOCK, live = LEAST(row_count - top, BLOCK);
    START_BLOCK(shared_head * SHARING + row % SHARING, row / SHARING)

    FLOATS values[PADDED(VALUE_SIZE, TILE)][VECTORS], peak[VECTORS], total[VECTORS], shrink[VECTORS];
    LOOP(d, PADDED(VALUE_SIZE, TILE), 1) EACH(v, VECTORS) values[d][v] = 0;
    EACH(v, VECTORS) peak[v] = -INFINITY, total[v] = 0;
    EACH_ROUND {
        MAKE_SCORES
        FLOATS highest[VECTORS], added[VECTORS];
        EACH(v, VECTORS) highest[v] = peak[v], added[v] = 0;
        LOOP(key, keys, 1) EACH(v, VECTORS) highest[v] = scores[key][v] > highest[v] ? scores[key][v] : highest[v];
        LOOP(key, keys, 1) EACH(v, VECTORS) added[v] += scores[key][v] = EXP(scores[key][v] - FINITE_PEAK(highest[v]));
        EACH(v, VECTORS) {
            shrink[v] = EXP(peak[v] - FINITE_PEAK(highest[v]));
            total[v] = total[v] * shrink[v] + added[v], peak[v] = highest[v];
        }
        OVER_KEYS(values, values[d + i][v] * shrink[v], V, scores, VALUE_SIZE)
    }

    EACH(v, VECTORS) shrink[v] = total[v] == 0 ? (FLOATS)(ZERO_IF_BLIND ? 0 : NAN) : 1 / total[v];
    STORE_COLUMNS(values[d][v] * shrink[v], OF_LANE(OUT), VALUE_SIZE)
    LOOP(lane, live, 1) *OF_LANE(PEAK) = LANES(peak)[lane], *OF_LANE(TOTAL) = LANES(total)[lane];
    END
}
