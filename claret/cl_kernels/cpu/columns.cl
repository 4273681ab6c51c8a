// Reductions that keep the axis that is innermost in memory, such as BatchNorm's statistics and bias gradients.
// A work-item streams one part of the rows, with an accumulator for each of its COL_BLOCK columns.
//
// Takes:
//   TOTALS: (X) calls X(type, name, identity, COMBINE) for each accumulator
//   SPLIT_OUTER, SPLIT_ROW, PASS_BODY, FINISH: the work at each position, and for each column
//   COL_BLOCK: the columns of a work-item

#define TOTAL(name) name[slot]
#define DECLARE(T, name, identity, COMBINE) T name[COL_BLOCK / W];
#define RESET(T, name, identity, COMBINE) name[slot] = (T)(identity);
#define EACH_VECTOR(STATEMENTS) \
    NO_UNROLL for (idx col = col_first, slot = 0; col < col_end; col += W, slot++) { \
        const int lanes = LEAST(col_end - col, W); \
        STATEMENTS \
    }

KERNEL {
    BEGIN
    idx outer = ITEM;
    PEEL(col_at, outer, BLOCKS(col_count, COL_BLOCK));
    PEEL(part, outer, parts);
    SPLIT_OUTER
    const idx col_first = col_at * COL_BLOCK, col_end = LEAST(col_first + COL_BLOCK, col_count);
    const idx row_end = LEAST((part + 1) * row_block, row_count);

    TOTALS(DECLARE)
    EACH_VECTOR(TOTALS(RESET))
    NO_UNROLL for (idx row = part * row_block; row < row_end; row++) {
        SPLIT_ROW
        EACH_VECTOR_OF(col_first, col_end, PASS_BODY)
    }
    EACH_VECTOR(FINISH)
    END
}
