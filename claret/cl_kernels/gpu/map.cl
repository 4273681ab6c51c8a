// Runs BODY at every position of (row, col). A work-group owns `block` vectors, and deals them out in turn.
//
// Takes:
//   HAS_ROWS: whether there is more than one
//   SPLIT_ROW, BODY: the work at each position

#define EACH_VECTOR(LANES) \
    NO_UNROLL for (uint at = first; at < end; at += GROUP_SIZE) { \
        const idx row = HAS_ROWS ? DIVIDED(at, row_vectors) : 0, col = (at - row * row_vectors) * W; \
        const int lanes = LANES; \
        SPLIT_ROW \
        BODY \
    }

KERNEL {
    BEGIN
    const uint start = (uint)GROUP * block, first = start + get_local_id(0), end = LEAST(start + block, (uint)vectors);
    if (W > 1 && is_aligned) {
        EACH_VECTOR(ALIGNED_VECTOR)
    } else {
        EACH_VECTOR(LEAST(col_count - col, W))
    }
    END
}
