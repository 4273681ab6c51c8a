// Rows that round_rows.cl has rounded, times columns that are quantized in blocks, by dot products of bytes.
// A weight is its byte times a scale, plus a shift. A block of a row comes with its scale and the sum of its values.
// A work-group has DOWN x ACROSS work-items, each with 4 x ITEM_COLS sums.
//
// Takes:
//   DOWN, ACROSS, ITEM_COLS, TILE_K, BLOCK: as above, the steps of K in a round, and those that share a scale
//   BYTES, SCALES: pointers to what round_rows.cl has stored
//   QUANTIZED, BITS: a pointer to the weights, and the bits of each
//   [TYPE], [SCALE], [ZERO]: their ggml_type; or else the scale and the zero of the weight (at)
//   DOT, IS_SIGNED: (sum, a, b) adds the products of each word's bytes; whether it takes those of `a` as signed
//   ROOT_TYPE, SPLIT_BATCH, SPLIT_ROW, EPILOGUE: the work on each `root`

#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define LANE(vector, i) ((i) == 0 ? (vector).x : (i) == 1 ? (vector).y : (i) == 2 ? (vector).z : (vector).w)
#define A_SIDE (4 * DOWN)
#define B_SIDE (ACROSS * ITEM_COLS)
#define COL_VECTORS (ITEM_COLS / 4)
#define SUMS (4 * COL_VECTORS)
#define WORDS (BLOCK / 4)
#define TILE_BLOCKS (TILE_K / BLOCK)

// A block's words, and then its two floats, each lie in a line of their own along the tile's side.
#define RECORD (WORDS + 2)
#define PITCH(X) (X##_SIDE / 4 + 1)
#define TILE_VECTORS(X) (TILE_BLOCKS * RECORD * PITCH(X))
#define LINE(X, block, w) (X##_tile + ((block) * RECORD + (w)) * PITCH(X))
#define SHARE(X) ((X##_SIDE * TILE_BLOCKS + GROUP_SIZE - 1) / GROUP_SIZE)
#define EACH_RECORD(X, STATEMENTS) EACH(n, SHARE(X)) { \
        const uint at = (worker + n * GROUP_SIZE) / TILE_BLOCKS, block = worker % TILE_BLOCKS; \
        if (X##_SIDE * TILE_BLOCKS % GROUP_SIZE == 0 || at < X##_SIDE) { STATEMENTS } \
    }

// Rows and blocks past the end repeat the last, and are never used.
#define FETCH(X, k0) EACH_RECORD(X, \
        const uint k = LEAST((k0) + block * BLOCK, k_count - BLOCK); \
        const uint first = LEAST(X##_first + at, X##_count - 1) * k_count + k; \
        uint *record = X##_held[n]; \
        X##_RECORD)
#define STAGE(X) EACH_RECORD(X, EACH(w, RECORD) ((__local uint *)LINE(X, block, w))[at] = X##_held[n][w];)

#define A_RECORD \
    EACH(w, WORDS) record[w] = LANE(((__global const uint4 *)BYTES)[first / 16 + w / 4], w % 4); \
    EACH(w, 2) record[WORDS + w] = as_uint(SCALES[first / BLOCK * 2 + w]);

#define FLIP (IS_SIGNED && BITS == 8 ? 0x80u : 0)  // fewer bits are never negative
#define SET_SCALE(scale, offset, zero) \
    record[WORDS] = as_uint(scale); \
    record[WORDS + 1] = as_uint((offset) - ((zero) - (float)FLIP) * (scale));
#ifdef TYPE
#define B_RECORD \
    __global const uchar *from = QUANTIZED + first / TYPE.block_size * TYPE.block_bytes; \
    const uint j = first % TYPE.block_size / BLOCK * BLOCK; \
    const float2 scale = ggml_scale(TYPE, from, j); \
    EACH(w, WORDS) record[w] = ggml_bytes(TYPE, from, j + 4 * w) ^ FLIP * 0x01010101; \
    SET_SCALE(scale.x, scale.y, TYPE.zero)
#else
#define B_RECORD \
    __global const uint *from = (__global const uint *)QUANTIZED + first / (32 / BITS); \
    const float scale = SCALE(first); \
    EACH(w, WORDS) { \
        const uint word = from[w * BITS / 8], nibbles = word >> w % 2 * 16; \
        const uint pairs = (nibbles & 0xff) | (nibbles & 0xff00) << 8; \
        record[w] = BITS == 8 ? word ^ FLIP * 0x01010101 : (pairs | pairs << 4) & 0x0f0f0f0f; \
    } \
    SET_SCALE(scale, 0, ZERO(first))
#endif

KERNEL {
    __local uint4 A_tile[TILE_VECTORS(A)], B_tile[TILE_VECTORS(B)];
    BEGIN
    const uint worker = (uint)get_local_id(0) % GROUP_SIZE, across = worker % ACROSS, down = worker / ACROSS;
    idx part = GROUP;
    PEEL(col_at, part, BLOCKS(col_count, B_SIDE));
    PEEL(row_at, part, BLOCKS(row_count, A_SIDE));
    const idx batch = 0, A_first = row_at * A_SIDE, A_count = row_count, B_first = col_at * B_SIDE, B_count = col_count;
    const idx k_first = part * part_k, k_end = LEAST(k_first + part_k, k_count);
    uint A_held[SHARE(A)][RECORD], B_held[SHARE(B)][RECORD];
    float4 sums[SUMS];
    EACH(s, SUMS) sums[s] = 0;

    // A round fetches the steps from k0 on, multiplies those before, and then stages what it has fetched.
    NO_UNROLL for (idx k0 = k_first; k0 < k_end + TILE_K; k0 += TILE_K) {
        FETCH(A, k0)
        FETCH(B, k0)
        const int blocks = k0 > k_first ? LEAST(k_end - k0 + TILE_K, TILE_K) / BLOCK : 0;
        NO_UNROLL for (int block = 0; block < blocks; block++) {
            int totals[SUMS][4];
            EACH(s, SUMS) EACH(i, 4) totals[s][i] = 0;
            UNROLL_ON_A_GPU for (int w = 0; w < WORDS; w++) {
                const int4 rows = as_int4(LINE(A, block, w)[down]);
                EACH(c, COL_VECTORS) {
                    const int4 cols = as_int4(LINE(B, block, w)[c * ACROSS + across]);
                    EACH(r, 4) EACH(i, 4) DOT(totals[r * COL_VECTORS + c][i], LANE(cols, i), LANE(rows, r))
                }
            }
            const float4 row_scales = as_float4(LINE(A, block, WORDS)[down]), row_sums = as_float4(LINE(A, block, WORDS + 1)[down]);
            EACH(c, COL_VECTORS) {
                const float4 scales = as_float4(LINE(B, block, WORDS)[c * ACROSS + across]);
                const float4 shifts = as_float4(LINE(B, block, WORDS + 1)[c * ACROSS + across]);
                EACH(r, 4) {
                    const int s = r * COL_VECTORS + c;
                    const float4 products = (float4)(totals[s][0], totals[s][1], totals[s][2], totals[s][3]) * LANE(row_scales, r);
                    sums[s] = products * scales + (shifts * LANE(row_sums, r) + sums[s]);
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        STAGE(A)
        STAGE(B)
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // Registers cannot be indexed at run time, so each sum is selected, and the epilogue is compiled once.
    NO_UNROLL for (uint s = 0; s < SUMS; s++) {
        const idx row = A_first + 4 * down + s / COL_VECTORS, col = B_first + 4 * (s % COL_VECTORS * ACROSS + across);
        if (row < row_count && col < col_count) {
            const int lanes = LEAST(col_count - col, 4);
            ROOT_TYPE root = sums[0];
            EACH(each, SUMS) root = each == s ? sums[each] : root;
            SPLIT_BATCH
            SPLIT_ROW
            EPILOGUE
        }
    }
    END
}
