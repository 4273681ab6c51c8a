// Attention with an online softmax. A work-item owns one group of queries.
//
// Takes:
//   OUT_data, ROW_MAX_data, TOTAL_data: pointers to the results
//   ZERO_IF_FULLY_MASKED: whether a fully masked query gives 0 rather than NaN

#include "cpu/attention_tiles.cl"

#define HIGHER(a, b) ((a) > (b) ? (a) : (b))  // one instruction, since a NaN shows in its own weight

KERNEL {
    BEGIN
    const idx groups = BLOCKS(row_count, group);
    idx batch = ITEM;
    PEEL(turn, batch, groups);
    PEEL(shared_head, batch, shared_heads);
    // Early and late groups alternate, since under a causal mask the late ones take longest.
    const idx top = (turn % 2 ? turn / 2 : groups - 1 - turn / 2) * group;
    START_GROUP

    FLOATS values[MAX_GROUP + TALLEST][PITCH(VALUE_SIZE)], row_max[LANE_PITCH], total[LANE_PITCH], shrink[LANE_PITCH];
    LOOP(lane, live + TALLEST, 1) CLEAR_ROW(values[lane], VALUE_SIZE)
    LOOP(v, LANE_PITCH, 1) row_max[v] = -INFINITY, total[v] = 0, shrink[v] = 0;
    EACH_ROUND {
        LOAD_KEYS
        LOOP(column, columns, 1) {
            MAKE_SCORES
            FLOATS highest[VECTORS], origin[VECTORS], added[VECTORS];
            EACH(v, VECTORS) highest[v] = row_max[OWN(v)];
            LOOP(key, seen[column], 2) EACH(v, VECTORS)
                highest[v] = HIGHER(HIGHER(scores[key][OWN(v)], scores[key + 1][OWN(v)]), highest[v]);
            EACH(v, VECTORS) origin[v] = FINITE_MAX(highest[v]), added[v] = 0;
            EACH_WEIGHT(added[v] += weight; scores[key][OWN(v)] = DROPPED(weight))
            EACH(v, VECTORS) {
                shrink[OWN(v)] = EXP(row_max[OWN(v)] - origin[v]);
                total[OWN(v)] = total[OWN(v)] * shrink[OWN(v)] + added[v], row_max[OWN(v)] = highest[v];
            }
        }
        OVER_KEYS(values, LANES(shrink)[lane + i], scores, value_rows, VALUE_SIZE)
    }

    LOOP(v, columns * VECTORS, 1) shrink[v] = total[v] == 0 ? (FLOATS)(ZERO_IF_FULLY_MASKED ? 0 : NAN) : 1 / total[v];
    LOOP(lane, live, 1) {
        STORE_ROW(OF_LANE(OUT), values[lane], VALUE_SIZE, LANES(shrink)[lane])
        *OF_LANE(ROW_MAX) = LANES(row_max)[lane], *OF_LANE(TOTAL) = LANES(total)[lane];
    }
    END
}
