// Reductions along the axis that is innermost in memory.
// A row, or one part of a long row, belongs to 2^worker_bits work-items, which read neighbouring vectors.
//
// Takes:
//   PASSES: calls PASS(n) for each pass
//   TOTALS_n: (X) calls X(type, name, identity, COMBINE) for each accumulator of pass n
//   SPLIT_ROW, SPLIT_OUTER, PASS_BODY_n, FINISH_n: its work at each position, and for the row
//   HAS_OUTER: whether a row spans more than one run of columns

#include "gpu/butterfly.cl"

#if W == 1
#define FOLD(T, name, identity, COMBINE) BUTTERFLY(T, name, COMBINE, 1, workers)
#else
#define LANE_OF_float4 float
#define LANE_OF_int4 int
#define FOLD(T, name, identity, COMBINE) { \
        const LANE_OF_##T low = COMBINE(name.x, name.y), high = COMBINE(name.z, name.w); \
        LANE_OF_##T all_lanes = COMBINE(low, high); \
        BUTTERFLY(LANE_OF_##T, all_lanes, COMBINE, 1, workers) \
        name = (T)all_lanes; \
    }
#endif

#define PASS(n) \
    TOTALS_##n(DECLARE) \
    NO_UNROLL for (idx at = place; at < outers * vectors; at += workers) { \
        const idx passed = HAS_OUTER ? QUOTIENT(at, vectors) : 0; \
        const idx outer = outer_first + passed, col = col_first + (at - passed * vectors) * W; \
        const int lanes = LEAST(col_end - col, W); \
        SPLIT_OUTER \
        PASS_BODY_##n \
    } \
    TOTALS_##n(FOLD) \
    if (exists && place == 0) { const int lanes = 1; const idx col = 0; FINISH_##n }

KERNEL {
    SCRATCH
    BEGIN
    const int worker = get_local_id(0), workers = 1 << worker_bits, place = worker & (workers - 1);
    const idx piece = GROUP * (GROUP_SIZE >> worker_bits) + (worker >> worker_bits);
    const idx row = DIVIDED(piece, row_parts), part = piece - row * parts;
    const idx outer_at = DIVIDED(part, line_parts), col_at = part - outer_at * col_parts;
    const bool exists = row < row_count;
    const idx outer_first = outer_at * outer_block, outers = exists ? LEAST(outer_block, outer_count - outer_first) : 0;
    const idx col_first = col_at * col_block, col_end = LEAST(col_first + col_block, col_count);
    const idx vectors = (col_end - col_first + W - 1) / W;
    SPLIT_ROW
    PASSES
    END
}
