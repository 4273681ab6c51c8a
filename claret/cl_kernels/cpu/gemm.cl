// result[batch, row, col] = the sum over k of a[batch, row, k] * b[batch, k, col], followed by EPILOGUE.
//
// This one loop is matmul, convolution and both of its gradients: A_BATCH, A_ROW, A_K, B_BATCH and B_K turn a
// position into an offset, by a stride or from a table. A work-item owns one panel of columns and row_block rows, and
// walks k in blocks, so that its slice of the panel stays in cache. TILE_ROWS x TILE_VECTORS accumulators live in
// registers. They are updated with `+=` and `*`, which compile to fused instructions; fma() would be a call.
//
// With B_PACKED, b already lies in panels. Otherwise the work-item packs each block itself. With DOT, an
// element is a word of narrow values.

#define PANEL (TILE_VECTORS * W)
#define EACH_VECTOR(VECTORS) UNROLL for (int v = 0; v < VECTORS; v++)
#define EACH_ROW(ROWS) UNROLL for (int r = 0; r < ROWS; r++)
#define ROW_OF(r) A_ROW(LEAST(top + r, row_end - 1))  // past the end, the last row is repeated
#define ACCUMULATE(value) column_sums[v] += value
#define SHORT_ROWS ((2 * TILE_ROWS + 2) / 3)

#if B_PACKED
#define FETCH_AHEAD PREFETCH(ahead + k * W)
#else
#define FETCH_AHEAD
#endif

#ifdef DOT
#define MULTIPLY_ADD(sum, factor, line) DOT(sum, (FLOATS)factor, line)
#else
#define MULTIPLY_ADD(sum, factor, line) sum += factor * line;
#endif

#if A_IS_NARROW  // a tile's rows are widened in vectors, rather than one factor at a time
#define DECLARE_ROWS(ROWS) const any_float *rows[ROWS]
#define ROW_START(r) ((const any_float *)widened[r])
#define STEP(k) (k)
#define LOAD_A(at, lanes) WIDE(JOIN(JOIN(load_, A_TYPE), _))(a + (at), 1, lanes)
#else
#define DECLARE_ROWS(ROWS) __global const float *rows[ROWS]
#define ROW_START(r) (a + ROW_OF(r))
#define STEP(k) A_K(k0 + (k))
#endif

#if INTEGER && !defined(DOT)  // a block's sums are exact in float32, and are carried as the bits of integers
#define SETTLE(sum) sum = AS_FLOAT(CAST(WIDE(int), sum))
#else
#define SETTLE(sum)
#endif
#define CARRY(sum, earlier) (INTEGER ? AS_FLOAT(AS_INT(sum) + AS_INT(earlier)) : sum + earlier)

#define TILE(ROWS, VECTORS) { \
    DECLARE_ROWS(ROWS); \
    FLOATS sums[ROWS][VECTORS]; \
    FREE_REGISTERS; \
    EACH_ROW(ROWS) { \
        rows[r] = ROW_START(r); \
        OPAQUE(rows[r]); \
        EACH_VECTOR(VECTORS) sums[r][v] = 0; \
    } \
    for (idx k = 0; k < steps; k++) { \
        FETCH_AHEAD; \
        const idx at = STEP(k); \
        FLOATS line[VECTORS]; \
        EACH_VECTOR(VECTORS) line[v] = block[k * TILE_VECTORS + v]; \
        EACH_ROW(ROWS) { \
            const float factor = rows[r][at]; \
            EACH_VECTOR(VECTORS) MULTIPLY_ADD(sums[r][v], factor, line[v]) \
            EACH_VECTOR(VECTORS) KEEP_IN_ORDER(sums[r][v]); \
        } \
    } \
    EACH_ROW(ROWS) EACH_VECTOR(VECTORS) SETTLE(sums[r][v]); \
    if (k0 > k_first) EACH_ROW(ROWS) EACH_VECTOR(VECTORS) sums[r][v] = CARRY(sums[r][v], kept[r][v]); \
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
#ifdef COLUMN_SUMS
    FLOATS column_sums[TILE_VECTORS];
    EACH_VECTOR(TILE_VECTORS) column_sums[v] = 0;
#endif

    idx k0 = k_first;
    do {
        const idx steps = LEAST(k_end - k0, k_block);
        const idx packed_at = ((batch * BLOCKS(col_count, PANEL) + panel) * k_count + k0) * TILE_VECTORS;
#if B_IN_PLACE
        __global const FLOATS *block = (__global const FLOATS *)B + packed_at;
#elif B_PACKED
        FLOATS block[MAX_K * TILE_VECTORS];
        for (idx at = 0; at < steps * TILE_VECTORS; at++) block[at] = LOAD_B((packed_at + at) * W, 1, W);
#else
        FLOATS block[MAX_K * TILE_VECTORS];
        const idx b = B_BATCH(batch) + col_first * B_COL_STRIDE;
#if B_TRANSPOSED
        // b is contiguous along k, in runs of b_run: turn W x W squares in registers.
        NO_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            for (idx k = 0, count; k < steps; k += count) {
                count = LEAST(LEAST(steps - k, W), b_run - (k0 + k - QUOTIENT(k0 + k, b_run) * b_run));
                const idx corner = b + B_K(k0 + k);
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
            const idx line = b + B_K(k0 + k);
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
#if A_IS_NARROW
            FLOATS widened[TILE_ROWS][MAX_K / W];
            NO_UNROLL for (idx k = 0; k < steps; k += W) {
                const idx count = LEAST(steps - k, W);
                if (A_ALONG_K) {
                    EACH_ROW(TILE_ROWS) widened[r][k / W] = LOAD_A(ROW_OF(r) + A_K(k0 + k), count);
                } else if (TILE_ROWS <= W && top - QUOTIENT(top, a_run) * a_run + W <= a_run) {
                    FLOATS square[W];
                    UNROLL for (int i = 0; i < W; i++) square[i] = LOAD_A(A_ROW(top) + A_K(k0 + k + LEAST(i, count - 1)), W);
                    WIDE(transpose_)(square);
                    EACH_ROW(TILE_ROWS) widened[r][k / W] = square[r % W];
                } else NO_UNROLL for (idx r = 0; r < TILE_ROWS; r++) NO_UNROLL for (idx i = k; i < k + count; i++) {
                    ((any_float *)widened[r])[i] = JOIN(JOIN(load_, A_TYPE), _1)(a + ROW_OF(r) + A_K(k0 + i));
                }
            }
#endif
#if B_PACKED
            // The first tiles each fetch a share of the next block, so that weights stream in while we multiply.
            __global const B_TYPE *ahead = B + (packed_at + steps * (TILE_VECTORS + LEAST(tile, TILE_VECTORS - 1))) * W;
#endif
#ifdef B_AHEAD  // each tile fetches a share of the next block, or of the next panel's first
            const idx next = last ? k_first : k0 + steps, count = LEAST(k_end - next, k_block);
            const idx corner = b + (last ? PANEL * B_COL_STRIDE : 0), tiles = BLOCKS(row_end - row_first, TILE_ROWS);
            NO_UNROLL for (idx k = tile * (B_TRANSPOSED ? LINE_FLOATS : 1); k < count; k += tiles * (B_TRANSPOSED ? LINE_FLOATS : 1))
                NO_UNROLL for (idx col = 0; col < PANEL; col += B_TRANSPOSED ? 1 : LINE_FLOATS)
                    PREFETCH(B_AHEAD + corner + B_K(next + k) + col * B_COL_STRIDE);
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
#ifdef COLUMN_SUMS
    NO_UNROLL for (idx v = 0; v * W < cols; v++)
        WIDE(store_float_)(COLUMN_SUMS + row_at * col_count + col_first + v * W, 1, LEAST(cols - v * W, W), column_sums[v]);
#endif
    END
}
