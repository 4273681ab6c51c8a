// What the recurrence kernels share. A phase is one stage of one step.
//
// Takes:
//   STAGES, GATES, MAX_GATES: the stages of a step, the parts of this stage's sums, and the most that any stage has
//   MATRIX, FACTOR, K_COUNT: this stage's packed matrix, the state of `row` that it multiplies, and that state's width
//   CELL, WHOLE_VECTORS: the work on SUM(gate) at (row, col), and whether W divides the columns

#define START_PHASE \
    const idx step = (uint)phase / STAGES, stage = (uint)phase % STAGES, k_count = K_COUNT; \
    const bool is_reversed = reversed_directions >> direction & 1; \
    const idx now = is_reversed ? step_count - 1 - step : step, earlier = step ? now + (is_reversed ? 1 : -1) : now;
#define CELL_LANES (WHOLE_VECTORS ? W : LEAST(col_count - col, W))
