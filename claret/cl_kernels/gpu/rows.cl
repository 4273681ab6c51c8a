// Reductions along the axis that is innermost in memory. A work-group owns one row, or one part of a long row.
// Neighbouring work-items read neighbouring elements. The macros are those of cpu/rows.cl.

#define TOTAL(name) name
#define DECLARE(T, name, identity, COMBINE) T name = (T)(identity);

// A tree in local memory, which leaves the total with every work-item.
#define FOLD(T, name, identity, COMBINE) { \
        __local T *slots = (__local T *)scratch; \
        slots[worker] = name; \
        for (int span = GROUP_SIZE / 2; span > 0; span /= 2) { \
            barrier(CLK_LOCAL_MEM_FENCE); \
            if (worker < span) slots[worker] = COMBINE(slots[worker], slots[worker + span]); \
        } \
        barrier(CLK_LOCAL_MEM_FENCE); \
        name = slots[0]; \
        barrier(CLK_LOCAL_MEM_FENCE); \
    }

#define PASS(n) \
    TOTALS_##n(DECLARE) \
    for (idx at = worker; at < outers * cols; at += GROUP_SIZE) { \
        const idx outer = outer_first + QUOTIENT(at, cols), col = col_first + at - QUOTIENT(at, cols) * cols; \
        SPLIT_OUTER \
        SWEEP_##n \
    } \
    TOTALS_##n(FOLD) \
    if (worker == 0) { const idx col = 0; FINISH_##n }

KERNEL {
    __local ulong scratch[GROUP_SIZE];
    BEGIN
    const int worker = get_local_id(0), lanes = 1;
    idx row = get_group_id(0);
    PEEL(part, row, parts);
    idx outer_at = part;
    PEEL(col_at, outer_at, col_parts);
    const idx outer_first = outer_at * outer_block, outers = LEAST(outer_block, outer_count - outer_first);
    const idx col_first = col_at * col_block, cols = LEAST(col_block, col_count - col_first);
    SPLIT_ROW
    PASSES
    END
}
