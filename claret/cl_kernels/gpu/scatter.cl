// Combines each update with the row that its index names. A work-item owns one element of the result, and finds its
// updates by a binary search of the sorted indices. The sort is stable, so every run gives the same bits.
//
// Takes:
//   VALUE, IDENTITY, COMBINE: the element type, the value of a row without updates, and how two values join
//   SPLIT_OUTER, SPLIT_ENTRY, UPDATE, STORE: load an update, and store a (value) in the result
//   SORTED, ROW_OF: the entry at a (place) of the order, and the row of an (entry)

KERNEL {
    BEGIN
    idx outer = get_global_id(0);
    if (outer >= items) return;
    PEEL(col, outer, col_count);
    PEEL(row, outer, row_count);
    SPLIT_OUTER
    idx low = 0, high = entry_count;
    while (low < high) {
        const idx middle = low + (high - low) / 2;
        if (ROW_OF(SORTED(middle)) < row) low = middle + 1;
        else high = middle;
    }
    VALUE total = IDENTITY;
    for (; low < entry_count && ROW_OF(SORTED(low)) == row; low++) {
        const idx entry = SORTED(low);
        SPLIT_ENTRY
        const VALUE update = UPDATE;
        total = COMBINE(total, update);
    }
    STORE(total)
}
