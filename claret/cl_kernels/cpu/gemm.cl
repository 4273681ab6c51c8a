// result[batch, row, col] = the sum over k of a[batch, row, k] * b[batch, k, col], followed by EPILOGUE.
//
// This one loop is matmul, convolution and both of its gradients: A_BATCH, A_ROW, A_K, B_BATCH and B_K turn a
// position into an offset, by a stride or from a table. A work-item owns one panel of columns and row_block rows, and
// walks k in blocks, so that its slice of the panel stays in cache. TILE_ROWS x TILE_VECTORS accumulators live in
// registers. They are updated with `+=` and `*`, which compile to fused instructions; fma() would be a call.
//
// With B_PACKED, b already lies in panels. Otherwise the work-item packs each block itself.

#define PANEL (TILE_VECTORS * W)
#define LOAD_B WIDE(JOIN(JOIN(load_, B_TYPE), _))
#define EACH_VECTOR(VECTORS) UNROLL for (int v = 0; v < VECTORS; v++)
#define EACH_ROW(ROWS) UNROLL for (int r = 0; r < ROWS; r++)
#define SHORT_ROWS ((2 * TILE_ROWS + 2) / 3)

#if B_PACKED
#define FETCH_AHEAD PREFETCH(ahead + k)
#else
#define FETCH_AHEAD
#endif

#if INTEGER  // a block's sums are exact in float32, and are carried as the bits of integers
#define CARRY(sum, earlier) AS_FLOAT(CAST(WIDE(int), sum) + (k0 > k_first ? AS_INT(earlier) : (INTS)0))
#else
#define CARRY(sum, earlier) (sum + earlier)
#endif

#define TILE(ROWS, VECTORS) { \
    __global const A_TYPE *rows[ROWS]; \
    FLOATS sums[ROWS][VECTORS]; \
    FREE_REGISTERS; \
    EACH_ROW(ROWS) { \
        rows[r] = a + A_ROW(LEAST(top + r, row_end - 1));  /* past the end, the last row is repeated */ \
        OPAQUE(rows[r]); \
        EACH_VECTOR(VECTORS) sums[r][v] = 0; \
    } \
    for (idx k = 0; k < steps; k++) { \
        FETCH_AHEAD; \
        const idx at = A_K(k0 + k); \
        FLOATS line[VECTORS]; \
        EACH_VECTOR(VECTORS) line[v] = block[k * TILE_VECTORS + v]; \
        EACH_ROW(ROWS) { \
            const float factor = JOIN(JOIN(load_, A_TYPE), _1)(rows[r] + at); \
            EACH_VECTOR(VECTORS) sums[r][v] += factor * line[v]; \
            EACH_VECTOR(VECTORS) KEEP_IN_ORDER(sums[r][v]); \
        } \
    } \
    if (INTEGER || k0 > k_first) EACH_ROW(ROWS) EACH_VECTOR(VECTORS) sums[r][v] = CARRY(sums[r][v], kept[r][v]); \
    EACH_ROW(ROWS) EACH_VECTOR(VECTORS) kept[r][v] = sums[r][v]; \
}

KERNEL {
    BEGIN
    idx batch = ITEM;
    PEEL(panel, batch, BLOCKS(col_count, PANEL));
    PEEL(row_at, batch, BLOCKS(row_count, row_block));
    PEEL(part, batch, split_k);
    SPLIT_BATCH
    const idx col_first = panel * PANEL, cols = LEAST(col_count - col_first, PANEL);
    const idx row_first = row_at * row_block, row_end = LEAST(row_first + row_block, row_count);
    const idx k_first = LEAST(part * part_k, k_count), k_end = LEAST(k_first + part_k, k_count);
    const bool narrower = LAST_VECTORS < TILE_VECTORS && cols <= LAST_VECTORS * W;  // the last panel may need fewer
    __global const A_TYPE *a = A + A_BATCH(batch);
    FLOATS partial[MAX_ROWS + TILE_ROWS][TILE_VECTORS];  // the sums over earlier blocks of k

    idx k0 = k_first;
    do {
        const idx steps = LEAST(k_end - k0, k_block);
#if B_PACKED
        __global const FLOATS *block =
            (__global const FLOATS *)B + ((batch * BLOCKS(col_count, PANEL) + panel) * k_count + k0) * TILE_VECTORS;
#else
        FLOATS block[MAX_K * TILE_VECTORS];
        __global const B_TYPE *b = B + B_BATCH(batch) + col_first * B_COL_STRIDE;
#if B_TRANSPOSED
        // b is contiguous along k, in runs of b_run: turn W x W squares in registers.
        NO_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            for (idx k = 0, count; k < steps; k += count) {
                count = LEAST(LEAST(steps - k, W), b_run - (k0 + k - QUOTIENT(k0 + k, b_run) * b_run));
                __global const B_TYPE *corner = b + B_K(k0 + k);
                FLOATS square[W];
                UNROLL for (int i = 0; i < W; i++)
                    square[i] = LOAD_B(corner + LEAST(v * W + i, cols - 1) * B_COL_STRIDE, 1, count);
                WIDE(transpose_)(square);
                // Rows past `count` are overwritten by the next square, or lie in the block's padding.
                UNROLL for (int i = 0; i < W; i++) block[(k + i) * TILE_VECTORS + v] = square[i];
            }
        }
#else
        NO_UNROLL for (idx k = 0; k < steps; k++) {
            __global const B_TYPE *line = b + B_K(k0 + k);
            EACH_VECTOR(TILE_VECTORS) block[k * TILE_VECTORS + v] = v * W < cols
                ? LOAD_B(line + v * W * B_COL_STRIDE, B_COL_STRIDE, LEAST(cols - v * W, W))
                : (FLOATS)0;
        }
#endif
#endif
        const bool last = k0 + steps == k_end;
        NO_UNROLL for (idx top = row_first, bottom, tile = 0; top < row_end; top = bottom, tile++) {
            // Where the rows run out, one or two shorter tiles waste less.
            const idx left = row_end - top;
            const bool shorter = SHORT_ROWS < TILE_ROWS && !narrower
                && (left <= SHORT_ROWS || (left > TILE_ROWS && left <= 2 * SHORT_ROWS));
            bottom = LEAST(top + (shorter ? SHORT_ROWS : TILE_ROWS), row_end);
            // With nothing to carry, all tiles share one place, which stays in cache.
            FLOATS (*kept)[TILE_VECTORS] = partial + (last && k0 == k_first ? 0 : top - row_first);
#if B_PACKED
            // The first tiles each fetch a share of the next block, so that weights stream in while we multiply.
            __global const FLOATS *ahead = block + steps * (TILE_VECTORS + LEAST(tile, TILE_VECTORS - 1));
#endif
            // The epilogue's lines lie a row apart, which the hardware does not foresee.
            if (last) NO_UNROLL for (idx row = top; row < bottom; row++) {
                SPLIT_ROW
                UNROLL for (int line = 0; line < BLOCKS(PANEL, LINE_FLOATS); line++) {
                    const idx col = col_first + line * LINE_FLOATS;
                    FETCH_FOR_EPILOGUE
                }
            }
            if (narrower) TILE(TILE_ROWS, LAST_VECTORS)
            else if (shorter) TILE(SHORT_ROWS, TILE_VECTORS)
            else TILE(TILE_ROWS, TILE_VECTORS)

            // Tile by tile, so that the stores drain while the next one is multiplied. From memory rather than from
            // registers, so that the epilogue is compiled once, not for each vector.
            if (last) NO_UNROLL for (idx v = 0; v * W < cols; v++) {
                const idx col = col_first + v * W;
                const int lanes = WHOLE_VECTORS ? W : LEAST(cols - v * W, W);
                NO_UNROLL for (idx row = top; row < bottom; row++) {
                    SPLIT_ROW
#if INTEGER
                    const ROOT_TYPE root = CAST(ROOT_TYPE, AS_INT(kept[row - top][v]));
#else
                    const FLOATS root = kept[row - top][v];
#endif
                    EPILOGUE
                }
            }
        }
        k0 += steps;
    } while (k0 < k_end);
    END
}
