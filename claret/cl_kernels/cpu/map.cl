// Runs BODY at every position of (outer, row, col). A work-item owns row_block x col_block positions.
//
// Takes:
//   SPLIT_OUTER, BODY: the work at each position

KERNEL {
    BEGIN
    idx outer = ITEM;
    if (outer >= items) return;
    PEEL(col_at, outer, BLOCKS(col_count, col_block));
    PEEL(row_at, outer, BLOCKS(row_count, row_block));
    SPLIT_OUTER
    const idx row_end = LEAST((row_at + 1) * row_block, row_count), col_end = LEAST((col_at + 1) * col_block, col_count);
    NO_UNROLL for (idx row = row_at * row_block; row < row_end; row++) EACH_VECTOR_OF(col_at * col_block, col_end, BODY)
    END
}
