// A single row times weights in one of ggml's types, which stream through in the file's order. A vector holds the
// products with 4 * W values of one column, and the lanes are added up at the column's end. W is at most 8.
//
// A has the row's bytes, then its blocks' scales, and then their sums, from round_rows.cl.
//
// Takes:
//   A, QUANTIZED, TYPE: pointers to the rounded row and to the weights, and the weights' ggml_type
//   BLOCK, HAS_ZEROS, FLIP: the weights that share a scale; whether they have an offset; the bits that make them signed
//   TOGETHER: how many columns share the row's loads
//   DOT: (sum, a, b) adds the products of each word's bytes
//   SPLIT_ROW, EPILOGUE: the work on each `root`

#define AHEAD 2048  // bytes past the columns in hand
#define EACH_COLUMN UNROLL for (int c = 0; c < TOGETHER; c++)
#define EACH_PART UNROLL for (int p = 0; p < 8 / W; p++)
#define EIGHT union { float8 all; FLOATS part[8 / W]; float lane[8]; }
#define LOAD_EIGHT(from) as_float8(*(__global const ggml_words8 *)(from))
#define BYTES_AS_FLOATS(x, y) CONVERT(float8, CONVERT(int8, as_uchar8((uint2)(x, y))))

// Declares `sum`: the products with part p of the 32 values from j on, and START.
#define MULTIPLY(j, START) FLOATS sum = START; { \
    const EIGHT weights = {as_float8(ggml_bytes32(TYPE, blocks[c], j) ^ FLIP)}; \
    const FLOATS bytes = weights.part[p], factor = ((__global const FLOATS *)(A + (k + (j)) / 4))[p]; \
    DOT(sum, bytes, factor) \
    sum = CONVERT(WIDE(float), AS_INT(sum)); \
}

KERNEL {
    BEGIN
    const idx batch = 0, part = 0, row = 0, col = ITEM * W, pitch = (uint)k_count / TYPE.block_size * TYPE.block_bytes;
    const int lanes = LEAST(col_count - col, W);
    __global const float *row_scales = (__global const float *)A + k_count / 4, *row_sums = row_scales + k_count / BLOCK;
    FLOATS square[W];
    NO_UNROLL for (idx done = 0; done < W; done += TOGETHER) {
        __global const uchar *blocks[TOGETHER], *ahead = QUANTIZED + (col + done + TOGETHER) * pitch + AHEAD;
        FLOATS totals[TOGETHER];
        EACH_COLUMN blocks[c] = QUANTIZED + (col + LEAST(done + c, lanes - 1)) * pitch, totals[c] = 0;
        NO_UNROLL for (size_t k = 0; k < k_count; k += TYPE.block_size, ahead += TOGETHER * TYPE.block_bytes) {
            UNROLL for (int line = 0; line < TOGETHER * TYPE.block_bytes; line += 64) PREFETCH(ahead + line);
            if (!TYPE.sub_scales) {
                const FLOATS row_scale = row_scales[k / 32], row_sum = LANE_IDS == 0 ? row_sums[k / 32] : (FLOATS)0;
                EACH_COLUMN EACH_PART {
                    MULTIPLY(0, HAS_ZEROS || p ? 0 : row_sum)
                    totals[c] += sum * (WIDE(load_half_)((__global const half *)blocks[c], 0, W) * row_scale);
                    if (HAS_ZEROS && !p)
                        totals[c] -= CONVERT(WIDE(float), AS_INT(row_sum)) * row_scale * ggml_block_scale(TYPE, blocks[c]).y;
                }
            } else UNROLL for (uint first = 0; first < 256 / BLOCK; first += 8) EACH_COLUMN {  // eight sub-blocks at a time
                const float2 own = ggml_block_scale(TYPE, blocks[c]);
                const uint2 low = ggml_sub_scales(TYPE, blocks[c], first / 4), high = ggml_sub_scales(TYPE, blocks[c], first / 4 + 1);
                const float8 row_scale = LOAD_EIGHT(row_scales + k / BLOCK + first);
                const float8 row_sum = CONVERT(float8, as_int8(LOAD_EIGHT(row_sums + k / BLOCK + first)));
                EIGHT scales = {(BYTES_AS_FLOATS(low.x, high.x) - ggml_sub_scale_zero(TYPE)) * own.x * row_scale};
                const EIGHT rest = {row_sum * (HAS_ZEROS ? BYTES_AS_FLOATS(low.y, high.y) * -own.y * row_scale : scales.all)};
                EACH_PART totals[c] += rest.part[p];
                const any_float *scale = scales.lane;
                OPAQUE(scale);  // a load spreads a scale over the lanes for nothing, where a shuffle takes a turn
                UNROLL for (uint j = 0; j < 8 * BLOCK; j += 32) EACH_PART {
                    MULTIPLY(first * BLOCK + j, 0)
                    totals[c] += sum * (LANE_IDS < 4 ? (FLOATS)scale[(j + 16 * p) / BLOCK] : (FLOATS)scale[(j + 16) / BLOCK]);
                }
            }
            EACH_COLUMN blocks[c] += TYPE.block_bytes;
        }
        EACH_COLUMN square[done + c] = totals[c];
    }
    WIDE(transpose_)(square);
    FLOATS root = square[0];
    UNROLL for (int i = 1; i < W; i++) root += square[i];
    SPLIT_ROW
    EPILOGUE
    END
}
