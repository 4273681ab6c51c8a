// The work of blocks.cl before its epilogue. Each block's products are summed in integers.
//
// The weights are read as the file holds them, column by column, so there is no second copy. NAME_unpack turns a
// panel's words in registers, and widens them to bytes. NAME_multiply adds one tile of rows times those to `kept`.
//
// Takes:
//   [BITS]: for ONNX's blocks, the bits of a weight
//   [TYPE], [FLIP]: for ggml's, their ggml_type, and the bits that make them signed if DOT needs that
//   BLOCK, HAS_ZEROS: the weights that share a scale, and whether each block has its own zero
//   DOT, [WIDEN]: (sum, a, b) adds the products of each word's bytes; (sum) adds its halves, if DOT sums in 16 bits
//   TILE_ROWS, TILE_VECTORS, MAX_K: the sums in registers, and the most steps that are unpacked at once

#define PANEL (TILE_VECTORS * W)
#define RECORD (BLOCK / 4 + 2)
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; v++)
#define EACH_ROW UNROLL for (int r = 0; r < TILE_ROWS; r++)

// Runs KEEP on `value`, which has element `at` of each column of vector `v`. A column has `pitch` elements.
#define TURN(source, pitch, first, count, KEEP) \
    NO_UNROLL for (idx v = 0; v < TILE_VECTORS; v++) NO_UNROLL for (idx start = 0; start < (count); start += W) { \
        FLOATS square[W]; \
        const idx last = cols - 1 - LEAST(v * W, cols - 1), stride = (pitch); \
        __global const float *column = (__global const float *)source + (col_first + cols - 1 - last) * stride + (first) + start; \
        UNROLL for (int i = 0; i < W; i++) { \
            square[i] = WIDE(load_float_)(column, 1, LEAST((count) - start, W)); \
            PREFETCH(column + PANEL * stride); \
            column += i < last ? stride : 0; \
        } \
        WIDE(transpose_)(square); \
        UNROLL for (int i = 0; i < W; i++) { const idx at = start + i; const FLOATS value = square[i]; KEEP; } \
    }
#if BITS == 4
#define KEEP_BYTES panel->bytes[2 * at][v] = AS_FLOAT(AS_INT(value) & 0x0f0f0f0f), panel->bytes[2 * at + 1][v] = AS_FLOAT(AS_INT(value) >> 4 & 0x0f0f0f0f)
#else
#define KEEP_BYTES panel->bytes[at][v] = value
#endif

// The same for ggml's blocks: the 32 values of each column from `k` on, with their scales and zeros.
#define TURN_GGML \
    NO_UNROLL for (idx v = 0; v < TILE_VECTORS; v++) NO_UNROLL for (uint k = 0; k < steps; k += 32) { \
        const uint pitch = (uint)k_count / TYPE.block_size * TYPE.block_bytes, j = ((uint)k0 + k) % TYPE.block_size; \
        __global const uchar *first = quantized + ((uint)k0 + k) / TYPE.block_size * TYPE.block_bytes; \
        union { uint8 words[2]; FLOATS part[16 / W]; } columns[W]; \
        NO_UNROLL for (int i = 0; i < W; i++) { \
            __global const uchar *block = first + (col_first + LEAST(v * W + i, cols - 1)) * pitch; \
            PREFETCH(block + PANEL * pitch); \
            UNROLL for (int n = 0; n < (W + 7) / 8; n++) columns[i].words[n] = ggml_bytes32(TYPE, block, j) ^ FLIP; \
            UNROLL for (uint n = 0; n < 32 / BLOCK; n++) { \
                const float2 scale = ggml_scale(TYPE, block, j + n * BLOCK); \
                ((any_float *)&panel->scales[k / BLOCK + n][v])[i] = scale.x; \
                if (HAS_ZEROS) ((any_float *)&panel->zeros[k / BLOCK + n][v])[i] = -scale.y; \
            } \
        } \
        UNROLL for (int p = 0; p * W < 8; p++) { \
            FLOATS square[W]; \
            UNROLL for (int i = 0; i < W; i++) square[i] = columns[i].part[p]; \
            WIDE(transpose_)(square); \
            UNROLL for (int i = 0; i < LEAST(W, 8); i++) panel->bytes[k / 4 + p * W + i][v] = square[i]; \
        } \
    }

typedef struct {
    FLOATS bytes[MAX_K / 4][TILE_VECTORS], scales[MAX_K / BLOCK + W][TILE_VECTORS], zeros[MAX_K / BLOCK + W][TILE_VECTORS];
} JOIN(NAME, _panel);

NO_INLINE void JOIN(NAME, _unpack)(JOIN(NAME, _panel) *restrict panel, __global const uchar *quantized,
                                   __global const void *scales, __global const void *zeros, const idx col_first,
                                   const idx cols, const idx k_count, const idx k0, const idx steps) {
#ifdef TYPE
    TURN_GGML
#else
    const idx block_count = k_count / BLOCK, blocks = steps / BLOCK;
    TURN(quantized, k_count * BITS / 32, k0 * BITS / 32, steps * BITS / 32, KEEP_BYTES)
    TURN(scales, block_count, k0 / BLOCK, blocks, panel->scales[at][v] = value)
    if (HAS_ZEROS) TURN(zeros, block_count, k0 / BLOCK, blocks, panel->zeros[at][v] = value * panel->scales[at][v])
#endif
}

// Past `row_end`, the last row is repeated.
NO_INLINE void JOIN(NAME, _multiply)(FLOATS (*kept)[TILE_VECTORS], const JOIN(NAME, _panel) *restrict panel,
                                     __global const void *a, const idx top, const idx row_end, const size_t k_count,
                                     const size_t k0, const size_t steps) {
    __global const float *rows[TILE_ROWS];
    EACH_ROW {
        rows[r] = (__global const float *)a + (LEAST(top + r, row_end - 1) * (k_count / BLOCK) + k0 / BLOCK) * RECORD;
        OPAQUE(rows[r]);
        if (!k0) EACH_VECTOR kept[r][v] = 0;
    }
    NO_UNROLL for (idx block = 0; block < steps / BLOCK; block++) {
        OPAQUE(kept);  // the totals stay in memory, since the sums fill the registers
        FLOATS sums[TILE_ROWS][TILE_VECTORS];
        EACH_ROW EACH_VECTOR sums[r][v] = HAS_ZEROS ? 0 : rows[r][block * RECORD + BLOCK / 4 + 1];
        _Pragma("unroll 8") for (idx word = 0; word < BLOCK / 4; word++) {
            FLOATS line[TILE_VECTORS];
            EACH_VECTOR line[v] = panel->bytes[block * (BLOCK / 4) + word][v];
            EACH_ROW {
                const FLOATS factor = rows[r][block * RECORD + word];
                EACH_VECTOR DOT(sums[r][v], line[v], factor)
                EACH_VECTOR KEEP_IN_ORDER(sums[r][v]);
            }
        }
        EACH_ROW EACH_VECTOR {
#ifdef WIDEN
            WIDEN(sums[r][v])
#endif
            FLOATS sum = CONVERT(WIDE(float), AS_INT(sums[r][v])) * panel->scales[block][v];
            if (HAS_ZEROS) sum += panel->zeros[block][v] * (float)as_int(rows[r][block * RECORD + BLOCK / 4 + 1]);
            kept[r][v] += sum * rows[r][block * RECORD + BLOCK / 4];
        }
    }
}
