// Some steps of a recurrence. A work-group owns one row of one direction, so a barrier is all that parts its phases.
//
// The group is SLICES slices of COLUMNS work-items. Each slice adds up every SLICES-th step of k, and the first one
// then adds the slices in order, and runs the cell.
//
// Takes:
//   COLUMNS: the vectors of a gate that the group takes at once

#include "common/recurrence.cl"

#define SLICES (GROUP_SIZE / COLUMNS)
#define SUM(gate) sums[gate]
#define EACH_GATE UNROLL for (int gate = 0; gate < MAX_GATES; gate++) if (gate < GATES)

KERNEL {
    BEGIN
    __local FLOATS parts[MAX_GATES][GROUP_SIZE];
    const idx item = get_local_id(0), slice = item / COLUMNS, vectors = BLOCKS(col_count, W);
    idx row = first_group + GROUP;
    PEEL(direction, row, directions);
    if (row >= row_count) return;

    NO_UNROLL for (idx phase = first_step * STAGES; phase < LEAST(end_step, step_count) * STAGES; phase++) {
        START_PHASE
        __global const float *factor = FACTOR;
        NO_UNROLL for (idx first = 0; first < vectors; first += COLUMNS) {
            const idx vector = first + item % COLUMNS, col = vector * W;
            FLOATS sums[MAX_GATES];
            UNROLL for (int gate = 0; gate < MAX_GATES; gate++) sums[gate] = 0;
            if (vector < vectors) {
                __global const FLOATS *weights = (__global const FLOATS *)MATRIX + direction * GATES * k_count * vectors + vector;
                for (idx k = slice; k < k_count; k += SLICES) {
                    const float value = factor[k];
                    EACH_GATE sums[gate] += value * weights[(gate * k_count + k) * vectors];
                }
            }
            EACH_GATE parts[gate][item] = sums[gate];
            barrier(CLK_LOCAL_MEM_FENCE);
            if (slice == 0 && vector < vectors) {
                NO_UNROLL for (int other = 1; other < SLICES; other++) EACH_GATE sums[gate] += parts[gate][other * COLUMNS + item];
                const int lanes = CELL_LANES;
                CELL
            }
            barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        }
    }
    END
}
