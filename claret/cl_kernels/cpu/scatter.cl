// Combines each update with the row that its index names.
// A work-item owns a block of the result's rows and columns, and reads every index in order. That needs no atomics
// and gives the same bits on every run.
//
// Takes:
//   VALUE, IDENTITY, COMBINE: the element type, the value of a row without updates, and how two values join
//   SPLIT_OUTER, SPLIT_ENTRY, UPDATE, STORE: load an update, and store a (value) in the result
//   INDEX, TOTAL: load the entry's index, and the result so far

KERNEL {
    BEGIN
    idx outer = ITEM;
    if (outer >= items) return;
    PEEL(col_at, outer, BLOCKS(col_count, col_block));
    PEEL(row_at, outer, BLOCKS(row_count, row_block));
    SPLIT_OUTER
    const idx row_first = row_at * row_block, row_end = LEAST(row_first + row_block, row_count);
    const idx col_first = col_at * col_block, col_end = LEAST(col_first + col_block, col_count);

    for (idx row = row_first; row < row_end; row++) {
        for (idx col = col_first; col < col_end; col += W) {
            const int lanes = LEAST(col_end - col, W);
            STORE((VALUE)(IDENTITY))
        }
    }
    for (idx entry = 0; entry < entry_count; entry++) {
        SPLIT_ENTRY
        const idx row = clamp_index(INDEX, row_count);
        if (row < row_first || row >= row_end) continue;
        for (idx col = col_first; col < col_end; col += W) {
            const int lanes = LEAST(col_end - col, W);
            const VALUE total = TOTAL, update = UPDATE, combined = COMBINE(total, update);
            STORE(combined)
        }
    }
    END
}
