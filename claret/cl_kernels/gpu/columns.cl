// Reductions that keep the axis that is innermost in memory.
// A work-group owns 2^across_bits neighbouring vectors, and deals one part of the rows among its work-items.
//
// Takes:
//   TOTALS: (X) calls X(type, name, identity, COMBINE) for each accumulator
//   SPLIT_OUTER, SPLIT_ROW, PASS_BODY, FINISH: the work at each position, and for each column

#include "gpu/butterfly.cl"

#define FOLD(T, name, identity, COMBINE) BUTTERFLY(T, name, COMBINE, across, GROUP_SIZE)

KERNEL {
    SCRATCH
    BEGIN
    const int worker = get_local_id(0), across = 1 << across_bits, down = GROUP_SIZE >> across_bits;
    idx outer = GROUP;
    PEEL(col_at, outer, col_blocks);
    PEEL(part, outer, parts);
    SPLIT_OUTER
    const idx col = ((col_at << across_bits) + (worker & (across - 1))) * W;
    const idx row_end = col < col_count ? LEAST((part + 1) * row_block, row_count) : 0;
    const int lanes = LEAST(col_count - col, W);

    TOTALS(DECLARE)
    NO_UNROLL for (idx row = part * row_block + (worker >> across_bits); row < row_end; row += down) {
        SPLIT_ROW
        PASS_BODY
    }
    TOTALS(FOLD)
    if (worker < across && col < col_count) FINISH
    END
}
