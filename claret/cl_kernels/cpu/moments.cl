// Sums up the columns of a block that a work-item has just stored in SUMMED, while it is still in cache. For each column,
// MOMENTS gets the sum, the squared distances from the block's own mean, and the number of rows.

#ifdef MOMENTS
#define ADD_ROW(n) { \
    const FLOATS value = WIDE(load_float_)(from + (n) * col_count, 1, lanes), distance = value - pivot; \
    sum[n] += value, distances[n] += distance, squares[n] += distance * distance; \
}
#define STORE_MOMENTS(part, row_first, row_end, col_first, col_end) EACH_VECTOR_OF(col_first, col_end, { \
    __global const float *from = SUMMED + (row_first) * col_count + col; \
    const FLOATS pivot = WIDE(load_float_)(from, 1, lanes); /* near the values, so that their squares do not cancel */ \
    const FLOATS count = (float)((row_end) - (row_first)); \
    FLOATS sum[2]; FLOATS distances[2]; FLOATS squares[2]; \
    UNROLL for (int n = 0; n < 2; n++) sum[n] = distances[n] = squares[n] = 0; \
    idx left = (row_end) - (row_first); \
    NO_UNROLL for (; left > 1; left -= 2) { ADD_ROW(0) ADD_ROW(1) from += 2 * col_count; } \
    if (left) ADD_ROW(0) \
    const FLOATS distance = distances[0] + distances[1]; \
    __global float *to = MOMENTS + 3 * (part) * col_count + col; \
    WIDE(store_float_)(to, 1, lanes, sum[0] + sum[1]); \
    WIDE(store_float_)(to + col_count, 1, lanes, squares[0] + squares[1] - distance / count * distance); \
    WIDE(store_float_)(to + 2 * col_count, 1, lanes, count); \
})
#else
#define STORE_MOMENTS(part, row_first, row_end, col_first, col_end)
#endif
