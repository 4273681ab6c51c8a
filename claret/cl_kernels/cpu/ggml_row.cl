// W sums for quantized_row.cl, by one of ggml's types, whose weights stream through in the file's order. Eight lanes hold sums
// of products, which are added up at a column's end. They are one vector, or with W = 4 two parts.
//
// A K-quant has eight lanes for each column. The other types have a scale for every 32 values, so two columns share
// the lanes, and with them the work on the scales.
//
// `a` has the row's bytes, then its blocks' scales, and then their sums, from round_rows.cl.
//
// Takes:
//   TYPE: the weights' ggml_type
//   BLOCK, HAS_ZEROS, FLIP: the weights that share a scale; whether they have an offset; the bits that make them signed
//   IS_K_QUANT: whether the type has blocks of 256
//   DOT: (sum, a, b) adds the products of each word's bytes

#define TOGETHER (IS_K_QUANT ? 2 : W)  // columns, which share the row's loads
#define AHEAD 2048  // bytes past those columns
#define EACH_COLUMN UNROLL for (int c = 0; c < TOGETHER; c++)
#define EACH_PART UNROLL for (int p = 0; p < 8 / W; p++)
#define EIGHT union { float8 all; FLOATS part[8 / W]; float lane[8]; }
#define LOAD_EIGHT(from) as_float8(*(__global const ggml_words8 *)(from))
#define BYTES_AS_FLOATS(x, y) CONVERT(float8, CONVERT(int8, as_uchar8((uint2)(x, y))))
#define AS_FLOATS(sums) CONVERT(float8, as_int8(sums))
#define ADD_PRODUCTS(sums, WEIGHTS, FACTORS) { \
    const EIGHT weights = {as_float8(WEIGHTS ^ FLIP)}, factors = {FACTORS}; \
    EACH_PART { \
        FLOATS sum = sums.part[p]; \
        const FLOATS bytes = weights.part[p], factor = factors.part[p]; \
        DOT(sum, bytes, factor) \
        sums.part[p] = sum; \
    } \
}

NO_INLINE FLOATS NAME(__global const int *a, __global const uchar *quantized, __global const float *no_scales,
                      __global const float *no_zeros, const idx col, const int lanes, const idx k_count) {
    const idx pitch = (uint)k_count / TYPE.block_size * TYPE.block_bytes;
    __global const float *row_scales = (__global const float *)a + k_count / 4, *row_sums = row_scales + k_count / BLOCK;
    union { FLOATS all; float lane[W]; } results;
    NO_UNROLL for (idx done = 0; done < W; done += TOGETHER) {
        __global const uchar *blocks[TOGETHER], *ahead = quantized + (col + done + TOGETHER) * pitch + AHEAD;
        float8 totals[TOGETHER];
        EACH_COLUMN blocks[c] = quantized + (col + LEAST(done + c, lanes - 1)) * pitch, totals[c] = 0;
        NO_UNROLL for (size_t k = 0; k < k_count; k += TYPE.block_size, ahead += TOGETHER * TYPE.block_bytes) {
            UNROLL for (int line = 0; line < TOGETHER * TYPE.block_bytes; line += 64) PREFETCH(ahead + line);
#if IS_K_QUANT
            UNROLL for (uint first = 0; first < 256 / BLOCK; first += 8) EACH_COLUMN {  // eight sub-blocks at a time
                const float2 own = ggml_block_scale(TYPE, blocks[c]);
                const uint2 low = ggml_sub_scales(TYPE, blocks[c], first / 4), high = ggml_sub_scales(TYPE, blocks[c], first / 4 + 1);
                const float8 row_scale = LOAD_EIGHT(row_scales + k / BLOCK + first);
                const float8 row_sum = AS_FLOATS(LOAD_EIGHT(row_sums + k / BLOCK + first));
                EIGHT scales = {(BYTES_AS_FLOATS(low.x, high.x) - ggml_sub_scale_zero(TYPE)) * own.x * row_scale};
                totals[c] += row_sum * (HAS_ZEROS ? BYTES_AS_FLOATS(low.y, high.y) * -own.y * row_scale : scales.all);
                const any_float *scale = scales.lane;
                OPAQUE(scale);  // a load spreads a scale over the lanes for nothing, where a shuffle takes a turn
                UNROLL for (uint j = 0; j < 8 * BLOCK; j += 32) {
                    EIGHT sums = {(float8)0};
                    ADD_PRODUCTS(sums, ggml_bytes32(TYPE, blocks[c], first * BLOCK + j), LOAD_EIGHT(a + (k + first * BLOCK + j) / 4))
                    const float8 spread = (float8)(((float8)scale[j / BLOCK]).lo, ((float8)scale[(j + 16) / BLOCK]).hi);
                    totals[c] += AS_FLOATS(sums.all) * spread;
                }
            }
#else
            const float4 low = *(__global const float4 *)(a + k / 4), high = *(__global const float4 *)(a + k / 4 + 4);
            const float8 row_scale = row_scales[k / 32];
            const float8 row_sum = as_float8((int8)as_int(row_sums[k / 32]) & (int8)(-1, 0, 0, 0, -1, 0, 0, 0));
            EACH_COLUMN if (c % 2) {
                EIGHT sums = {HAS_ZEROS ? (float8)0 : row_sum};
                ADD_PRODUCTS(sums, ggml_bytes_of_two(TYPE, blocks[c - 1], blocks[c], 0), ((float8)(low, low)))
                ADD_PRODUCTS(sums, ggml_bytes_of_two(TYPE, blocks[c - 1], blocks[c], 16), ((float8)(high, high)))
                totals[c] += AS_FLOATS(sums.all) * (ggml_halves_of_two(blocks[c - 1], blocks[c], TYPE.scale_at) * row_scale);
                if (HAS_ZEROS) totals[c] -= AS_FLOATS(row_sum) * row_scale * ggml_halves_of_two(blocks[c - 1], blocks[c], TYPE.offset_at);
            }
#endif
            EACH_COLUMN blocks[c] += TYPE.block_bytes;
        }
        EACH_COLUMN if (c % 2) {
            const float8 both = IS_K_QUANT ? (float8)(totals[c - 1].lo + totals[c - 1].hi, totals[c].lo + totals[c].hi) : totals[c];
            const float4 pairs = both.even + both.odd;
            results.lane[done + c - 1] = pairs.x + pairs.y;
            results.lane[done + c] = pairs.z + pairs.w;
        }
    }
    return results.all;
}
