// Reductions along the axis that is innermost in memory. A work-item owns a few rows, or one part of a long row.
//
// A row is the positions (outer, col). A later pass over it sees the totals of earlier ones while the row is still in
// cache, so softmax and layer normalization are one kernel each.
//
// Takes:
//   PASSES: calls PASS(n) for each pass
//   TOTALS_n: (X) calls X(type, name, identity, COMBINE) for each accumulator of pass n
//   SPLIT_ROW, SPLIT_OUTER, PASS_BODY_n, FINISH_n: its work at each position, and for the row
//   KEPT, LONGEST_ROW: the rows of values that one pass keeps for the next, and their greatest length

#define TOTAL(name) name
#define DECLARE(T, name, identity, COMBINE) T name = (T)(identity);

#if W == 1
#define FOLD(T, name, identity, COMBINE)
#else  // leaves the total in every lane
#define FOLD(T, name, identity, COMBINE) \
    UNROLL for (int span = 1; span < W; span *= 2) { \
        const T even = (T)(name.even, name.even), odd = (T)(name.odd, name.odd); \
        name = COMBINE(even, odd); \
    }
#endif

#define PASS(n) \
    TOTALS_##n(DECLARE) \
    for (idx outer = outer_first; outer < outer_end; outer++) { \
        SPLIT_OUTER \
        EACH_VECTOR_OF(col_first, col_end, PASS_BODY_##n) \
    } \
    TOTALS_##n(FOLD) \
    { const int lanes = 1; const idx col = 0; FINISH_##n }

KERNEL {
    BEGIN
    idx row_at = ITEM;
    PEEL(part, row_at, parts);
    idx outer_at = part;
    PEEL(col_at, outer_at, col_parts);
    const idx outer_first = outer_at * outer_block, outer_end = LEAST(outer_first + outer_block, outer_count);
    const idx col_first = col_at * col_block, col_end = LEAST(col_first + col_block, col_count);
    const idx row_end = LEAST((row_at + 1) * row_block, row_count);
#if KEPT
    FLOATS kept[KEPT][LONGEST_ROW / W];
#endif
    NO_UNROLL for (idx row = row_at * row_block; row < row_end; row++) {
        SPLIT_ROW
        PASSES
    }
    END
}
