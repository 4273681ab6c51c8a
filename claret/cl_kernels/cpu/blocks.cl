// Rows from round_rows.cl times quantized weights, followed by EPILOGUE. Each block's products are summed in integers.
//
// The weights are read as the file holds them, column by column, so there is no second copy. A work-item turns its
// panel's words in registers, widens them to bytes, and then multiplies all its rows by those.
//
// Takes:
//   A, QUANTIZED: pointers to the rounded rows and to the weights
//   [SCALES], [ZEROS], [BITS]: for ONNX's blocks, pointers to their other parts, and the bits of a weight
//   [TYPE], [FLIP]: for ggml's, their ggml_type, and the bits that make them signed if DOT needs that
//   BLOCK, HAS_ZEROS: the weights that share a scale, and whether each block has its own zero
//   DOT, [WIDEN]: (sum, a, b) adds the products of each word's bytes; (sum) adds its halves, if DOT sums in 16 bits
//   SPLIT_ROW, EPILOGUE: the work on each `root`
//   TILE_ROWS, TILE_VECTORS: the sums in registers
//   MAX_ROWS, MAX_K: the largest block of a work-item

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
#define KEEP_BYTES bytes[2 * at][v] = AS_FLOAT(AS_INT(value) & 0x0f0f0f0f), bytes[2 * at + 1][v] = AS_FLOAT(AS_INT(value) >> 4 & 0x0f0f0f0f)
#else
#define KEEP_BYTES bytes[at][v] = value
#endif

// The same for ggml's blocks: the 32 values of each column from `k` on, with their scales and zeros.
#define TURN_GGML \
    NO_UNROLL for (idx v = 0; v < TILE_VECTORS; v++) NO_UNROLL for (uint k = 0; k < steps; k += 32) { \
        const uint pitch = (uint)k_count / TYPE.block_size * TYPE.block_bytes, j = ((uint)k0 + k) % TYPE.block_size; \
        __global const uchar *first = QUANTIZED + ((uint)k0 + k) / TYPE.block_size * TYPE.block_bytes; \
        union { uint8 words[2]; FLOATS part[16 / W]; } columns[W]; \
        NO_UNROLL for (int i = 0; i < W; i++) { \
            __global const uchar *block = first + (col_first + LEAST(v * W + i, cols - 1)) * pitch; \
            PREFETCH(block + PANEL * pitch); \
            UNROLL for (int n = 0; n < (W + 7) / 8; n++) columns[i].words[n] = ggml_bytes32(TYPE, block, j) ^ FLIP; \
            UNROLL for (uint n = 0; n < 32 / BLOCK; n++) { \
                const float2 scale = ggml_scale(TYPE, block, j + n * BLOCK); \
                ((any_float *)&scales[k / BLOCK + n][v])[i] = scale.x; \
                if (HAS_ZEROS) ((any_float *)&zeros[k / BLOCK + n][v])[i] = -scale.y; \
            } \
        } \
        UNROLL for (int p = 0; p * W < 8; p++) { \
            FLOATS square[W]; \
            UNROLL for (int i = 0; i < W; i++) square[i] = columns[i].part[p]; \
            WIDE(transpose_)(square); \
            UNROLL for (int i = 0; i < LEAST(W, 8); i++) bytes[k / 4 + p * W + i][v] = square[i]; \
        } \
    }

KERNEL {
    BEGIN
    const idx batch = 0, part = 0, block_count = k_count / BLOCK;
    idx row_at = ITEM;
    PEEL(panel, row_at, BLOCKS(col_count, PANEL));
    const idx col_first = panel * PANEL, cols = LEAST(col_count - col_first, PANEL);
    const idx row_first = row_at * row_block, row_end = LEAST(row_first + row_block, row_count);
    FLOATS totals[MAX_ROWS + TILE_ROWS][TILE_VECTORS];
    FLOATS bytes[MAX_K / 4][TILE_VECTORS], scales[MAX_K / BLOCK + W][TILE_VECTORS], zeros[MAX_K / BLOCK + W][TILE_VECTORS];

    NO_UNROLL for (idx k0 = 0; k0 < k_count; k0 += k_block) {
        const idx steps = LEAST(k_count - k0, k_block), blocks = steps / BLOCK;
#ifdef TYPE
        TURN_GGML
#else
        TURN(QUANTIZED, k_count * BITS / 32, k0 * BITS / 32, steps * BITS / 32, KEEP_BYTES)
        TURN(SCALES, block_count, k0 / BLOCK, blocks, scales[at][v] = value)
        if (HAS_ZEROS) TURN(ZEROS, block_count, k0 / BLOCK, blocks, zeros[at][v] = value * scales[at][v])
#endif

        NO_UNROLL for (idx top = row_first; top < row_end; top += TILE_ROWS) {
            FLOATS (*kept)[TILE_VECTORS] = totals + (steps == k_count ? 0 : top - row_first);
            __global const float *rows[TILE_ROWS];
            EACH_ROW {
                rows[r] = (__global const float *)A + (LEAST(top + r, row_end - 1) * block_count + k0 / BLOCK) * RECORD;
                OPAQUE(rows[r]);
                if (!k0) EACH_VECTOR kept[r][v] = 0;
            }
            FREE_REGISTERS;
            NO_UNROLL for (idx block = 0; block < blocks; block++) {
                OPAQUE(kept);  // the totals stay in memory, since the sums fill the registers
                FLOATS sums[TILE_ROWS][TILE_VECTORS];
                EACH_ROW EACH_VECTOR sums[r][v] = HAS_ZEROS ? 0 : rows[r][block * RECORD + BLOCK / 4 + 1];
                _Pragma("unroll 8") for (idx word = 0; word < BLOCK / 4; word++) {
                    FLOATS line[TILE_VECTORS];
                    EACH_VECTOR line[v] = bytes[block * (BLOCK / 4) + word][v];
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
                    FLOATS sum = CONVERT(WIDE(float), AS_INT(sums[r][v])) * scales[block][v];
                    if (HAS_ZEROS) sum += zeros[block][v] * (float)as_int(rows[r][block * RECORD + BLOCK / 4 + 1]);
                    kept[r][v] += sum * rows[r][block * RECORD + BLOCK / 4];
                }
            }
            if (k0 + steps == k_count) NO_UNROLL for (idx row = top; row < LEAST(top + TILE_ROWS, row_end); row++) {
                SPLIT_ROW
                NO_UNROLL for (idx v = 0; v * W < cols; v++) {
                    const idx col = col_first + v * W;
                    const int lanes = LEAST(cols - v * W, W);
                    const FLOATS root = kept[row - top][v];
                    EPILOGUE
                }
            }
        }
    }
    END
}
