// Reductions that keep the axis that is innermost in memory. The macros are those of cpu/columns.cl.
// A work-group owns COL_BLOCK neighbouring columns, and deals one part of the rows among its work-items.

#define DEPTH (GROUP_SIZE / COL_BLOCK)
#define TOTAL(name) name
#define DECLARE(T, name, identity, COMBINE) T name = (T)(identity);
#define FOLD(T, name, identity, COMBINE) { \
        __local T *slots = (__local T *)scratch; \
        slots[worker] = name; \
        barrier(CLK_LOCAL_MEM_FENCE); \
        if (worker < COL_BLOCK) { \
            for (int level = 1; level < DEPTH; level++) name = COMBINE(name, slots[worker + level * COL_BLOCK]); \
        } \
        barrier(CLK_LOCAL_MEM_FENCE); \
    }

KERNEL {
    __local ulong scratch[GROUP_SIZE];
    BEGIN
    const int worker = get_local_id(0), lanes = 1;
    idx outer = get_group_id(0);
    PEEL(col_at, outer, BLOCKS(col_count, COL_BLOCK));
    PEEL(part, outer, parts);
    SPLIT_OUTER
    const idx col = col_at * COL_BLOCK + worker % COL_BLOCK;
    const idx row_end = col < col_count ? LEAST((part + 1) * row_block, row_count) : 0;

    TOTALS(DECLARE)
    for (idx row = part * row_block + worker / COL_BLOCK; row < row_end; row += DEPTH) {
        SPLIT_ROW
        SWEEP
    }
    TOTALS(FOLD)
    if (worker < COL_BLOCK && col < col_count) FINISH
    END
}
