// Sums up the columns of a block that a work-item has just stored in SUMMED, while it is still in cache. For each column,
// MOMENTS gets the sum, the squared distances from the block's own mean, the number of rows, and that mean in two terms.
//
// Takes:
//   [SUMMED], [MOMENTS]: pointers; without them, STORE_MOMENTS does nothing

#ifdef MOMENTS
// In four chains, so that the additions do not wait for each other.
#define EACH_VALUE(rows, STATEMENTS) { \
    __global const float *from = top; \
    idx left = rows; \
    NO_UNROLL for (; left >= 4; left -= 4) UNROLL for (int n = 0; n < 4; n++, from += col_count) { \
        const FLOATS value = WIDE(load_float_)(from, 1, lanes); \
        STATEMENTS \
    } \
    NO_UNROLL for (const int n = 0; left; left--, from += col_count) { \
        const FLOATS value = WIDE(load_float_)(from, 1, lanes); \
        STATEMENTS \
    } \
}
#define ADDED(chains) (chains[0] + chains[1] + (chains[2] + chains[3]))
#define STORE_MOMENTS(part, row_first, row_end, col_first, col_end) EACH_VECTOR_OF(col_first, col_end, { \
    __global const float *top = SUMMED + (row_first) * col_count + col; \
    const FLOATS count = (float)((row_end) - (row_first)); \
    FLOATS sums[4]; FLOATS distances[4]; FLOATS squares[4]; \
    UNROLL for (int n = 0; n < 4; n++) sums[n] = distances[n] = squares[n] = 0; \
    EACH_VALUE((row_end) - (row_first), sums[n] += value;) \
    const FLOATS sum = ADDED(sums); \
    const FLOATS mean = sum / count; \
    EACH_VALUE((row_end) - (row_first), distances[n] += value - mean; squares[n] += (value - mean) * (value - mean);) \
    const FLOATS distance = ADDED(distances); /* what the mean lost in rounding */ \
    __global float *to = MOMENTS + 5 * (part) * col_count + col; \
    WIDE(store_float_)(to, 1, lanes, sum); \
    WIDE(store_float_)(to + col_count, 1, lanes, ADDED(squares) - distance / count * distance); \
    WIDE(store_float_)(to + 2 * col_count, 1, lanes, count); \
    WIDE(store_float_)(to + 3 * col_count, 1, lanes, mean); \
    WIDE(store_float_)(to + 4 * col_count, 1, lanes, distance / count); \
})
#else
#define STORE_MOMENTS(part, row_first, row_end, col_first, col_end)
#endif
