// W sums for quantized_row.cl, by ONNX's blocks, at the speed of memory. The weights stream through in the file's order: a
// vector holds W words of one column, and the lanes are added up at the column's end.
//
// `a` has a plane for each of the row's PARTS, one for its scales and one for its sums, in step with a column's words.
//
// Takes:
//   BITS, BLOCK, HAS_ZEROS: of a weight; the weights in a block; whether each block has its own zero
//   DOT: (sum, a, b) adds the products of each word's bytes

#define PARTS (8 / BITS)
#define BLOCK_WORDS (BLOCK * BITS / 32)
#define TOGETHER 4  // columns, which share the row's loads
#define AHEAD 1024  // words
#define PLANE(n) ((__global const FLOATS *)a)[at / W * (PARTS + 2) + (n)]
#define EACH_COLUMN UNROLL for (int c = 0; c < TOGETHER; c++)
// Gives each word its block's value. In a short last step, one masked load replaces a load for each lane.
#define SPREAD(into, source, count) WIDE(float_lanes) into; { \
    __global const float *from = source + columns[c] * block_count + (uint)at / BLOCK_WORDS; \
    const WIDE(float_lanes) few = {WIDE(load_float_)(from, 1, BLOCKS(count, BLOCK_WORDS))}; \
    UNROLL for (int i = 0; i < W; i++) into.lane[i] = count == W ? from[i / BLOCK_WORDS] : few.lane[i / BLOCK_WORDS]; \
}

#define FETCH_AHEAD \
    UNROLL for (int line = 0; line < TOGETHER * W; line += 16) PREFETCH(first + AHEAD + at * TOGETHER + line); \
    PREFETCH(scales + columns[0] * block_count + (AHEAD + at * TOGETHER) / BLOCK_WORDS);

#define STEP(count) FETCH_AHEAD EACH_COLUMN { \
    const INTS quantized = WIDE(load_int_)(first + (columns[c] - columns[0]) * words + at, 1, count); \
    FLOATS sum = HAS_ZEROS ? 0 : PLANE(PARTS + 1); \
    UNROLL for (int p = 0; p < PARTS; p++) { \
        const FLOATS bytes = AS_FLOAT(BITS == 4 ? quantized >> 4 * p & 0x0f0f0f0f : quantized), factor = PLANE(p); \
        DOT(sum, bytes, factor) \
    } \
    sum = CONVERT(WIDE(float), AS_INT(sum)); \
    SPREAD(scale, scales, count) \
    SPREAD(zero, zeros, count) \
    if (HAS_ZEROS) sum += zero.all * CONVERT(WIDE(float), AS_INT(PLANE(PARTS + 1))); \
    totals[c] += sum * (scale.all * PLANE(PARTS)); \
}

NO_INLINE FLOATS NAME(__global const int *a, __global const uchar *quantized, __global const float *scales,
                      __global const float *zeros, const idx col, const int lanes, const idx k_count) {
    const idx block_count = k_count / BLOCK, words = block_count * BLOCK_WORDS;
    FLOATS square[W];
    NO_UNROLL for (idx done = 0; done < W; done += TOGETHER) {
        idx columns[TOGETHER], at = 0;
        FLOATS totals[TOGETHER];
        EACH_COLUMN columns[c] = col + LEAST(done + c, lanes - 1), totals[c] = 0;
        __global const int *first = (__global const int *)quantized + columns[0] * words;
        NO_UNROLL for (; at + W <= words; at += W) { STEP(W) }
        if (at < words) { STEP(((words - at) & (W - 1))) }
        EACH_COLUMN square[done + c] = totals[c];
    }
    WIDE(transpose_)(square);
    FLOATS root = square[0];
    UNROLL for (int i = 1; i < W; i++) root += square[i];
    return root;
}
