// result[batch, row, col] = the sum over k of a[batch, row, k] * b[batch, k, col], followed by EPILOGUE.
//
// This one loop is matmul, convolution and both of its gradients: A_BATCH, A_ROW, A_K, B_BATCH and B_K turn a
// position into an offset, by a stride or from a table. A work-item owns panel_block panels of columns and row_block
// rows. It walks k in blocks, so that its slice of b stays in the second cache, while one tile's rows of a meet each
// panel from the first. TILE_ROWS x TILE_VECTORS accumulators live in registers. They are updated with `+=` and `*`,
// which compile to fused instructions; fma() would be a call.
//
// With B_PACKED, b already lies in panels. Otherwise the work-item packs each block itself. With DOT, an
// element is a word of narrow values.
//
// Takes:
//   A, A_TYPE, A_BATCH, A_ROW, A_K: a's pointer, element type and offsets
//   A_IS_PLAIN, A_IS_COPIED, [A_ALONG_K]: whether a is contiguous in k; copied tile by tile; and then, along k
//   A_STREAMS: whether each step fetches its line of the next block
//   LOAD_B, B_PACKED, B_IN_PLACE: loads (at, stride, lanes); whether b lies in panels; and is read from them with no copy
//   [B], [B_TYPE]: the panels' pointer and element type
//   [B_BATCH], [B_K], [B_COL_STRIDE], [B_TRANSPOSED], [B_AHEAD]: for other b, its offsets, order, and pointer to prefetch
//   [THIN_K], [THIN_ROW], [THIN_A], [THIN_B]: a second product's K; a row's offset; loads at (at, k) and (k, col)
//   TILE_ROWS, TILE_VECTORS, LAST_VECTORS: the sums in registers, and their vectors in the last panel
//   MAX_ROWS, MAX_PANELS, MAX_K: the largest block of a work-item
//   AT_ONCE, WHOLE_STEPS: the unrolled steps of k, and whether they divide it
//   TILE_W, EPILOGUE_W, WHOLE_VECTORS: W in the tiles and after them, and whether that divides the number of columns
//   LINE_FLOATS: in a cache line
//   INTEGER, [DOT]: whether the sums are integers; (sum, a, b) adds the products of each word's values
//   ROOT_TYPE, SPLIT_BATCH, SPLIT_ROW, EPILOGUE, FETCH_FOR_EPILOGUE: the work on each `root`, and its prefetches

#include "cpu/moments.cl"

#define PANEL (TILE_VECTORS * W)
#define EACH_VECTOR(VECTORS) UNROLL for (int v = 0; v < VECTORS; v++)
#define EACH_ROW(ROWS) UNROLL for (int r = 0; r < ROWS; r++)
#define ROW_OF(r) A_ROW(LEAST(top + r, row_end - 1))  // past the end, the last row is repeated
#define EACH_PANEL NO_UNROLL for (idx panel = 0; panel * PANEL < cols; panel++)
#define SHORT_ROWS ((2 * TILE_ROWS + 2) / 3)

// The tiles share the fetching of the next block, so that weights stream in evenly while we multiply.
#if B_PACKED
#define FETCHES BLOCKS(PANEL, LINE_FLOATS)
#define FETCH_AHEAD UNROLL for (int n = 0; n < FETCHES; n++) PREFETCH(ahead + n * LINE_FLOATS); ahead += pace;
#else
#define FETCH_AHEAD
#endif

// The panels share the fetching of the next tile's rows, which the hardware would notice too late.
#if A_IS_PLAIN && !A_IS_COPIED
#define ROWS_AHEAD 2
#define FETCH_ROWS EACH_ROW(ROWS_AHEAD) PREFETCH(next_rows[r] + STEP(k));
#else
#define FETCH_ROWS
#endif

#if B_IN_PLACE
#define LINE(v) WIDE(JOIN(JOIN(load_, B_TYPE), _))(block + v * W, 1, W)
#else
#define LINE(v) ((const FLOATS *)block)[v]
#endif

#ifdef DOT
#define MULTIPLY_ADD(sum, factor, line) DOT(sum, (FLOATS)factor, line)
#else
#define MULTIPLY_ADD(sum, factor, line) sum += factor * line;
#endif

// A tile's rows are copied, in vectors, if they are narrow or if each step of k would reach another cache line.
#if A_IS_COPIED
#define DECLARE_ROWS(ROWS) const any_float *rows[ROWS]
#define COPIED(r, k) ((any_float *)copied)[A_ALONG_K ? (r) * MAX_K + (k) : (k) * COPIED_ROWS + (r)]
#define COPIED_ROWS (BLOCKS(TILE_ROWS, W) * W)
#define ROW_START(r) &COPIED(r, 0)
#define STEP(k) (A_ALONG_K ? (k) : (k) * COPIED_ROWS)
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
#define KEPT(r, v) kept[r][panel * TILE_VECTORS + v]

#ifdef THIN_K
#define ADD_THIN_PRODUCT(ROWS, VECTORS) if (adds_thin) NO_UNROLL for (int k = 0; k < THIN_K; k++) EACH_ROW(ROWS) { \
    EACH_VECTOR(VECTORS) sums[r][v] += thin_a[r][k] * thin_b[k][panel * TILE_VECTORS + v]; \
    EACH_VECTOR(VECTORS) KEEP_IN_ORDER(sums[r][v]); \
}
#else
#define ADD_THIN_PRODUCT(ROWS, VECTORS)
#endif

#define ONE_STEP(k, ROWS, VECTORS) { \
    idx at = STEP(k); \
    if (!A_IS_COPIED && !A_IS_PLAIN) { OPAQUE(at); } \
    FLOATS line[VECTORS]; \
    EACH_VECTOR(VECTORS) line[v] = LINE(v); \
    if (A_STREAMS && !A_IS_COPIED) PREFETCH(rows[0] + at + next_block); \
    block += PANEL; \
    EACH_ROW(ROWS) { \
        const float factor = rows[r][at]; \
        EACH_VECTOR(VECTORS) MULTIPLY_ADD(sums[r][v], factor, line[v]) \
        EACH_VECTOR(VECTORS) KEEP_IN_ORDER(sums[r][v]); \
    } \
}
#define TILE(ROWS, VECTORS) { \
    FLOATS sums[ROWS][VECTORS]; \
    FREE_REGISTERS; \
    EACH_ROW(ROWS) EACH_VECTOR(VECTORS) sums[r][v] = 0; \
    ADD_THIN_PRODUCT(ROWS, VECTORS) \
    idx k = 0; \
    NO_UNROLL for (; k + AT_ONCE <= steps; k += AT_ONCE) { \
        FETCH_AHEAD \
        FETCH_ROWS \
        OPAQUE(block); \
        UNROLL for (int n = 0; n < AT_ONCE; n++) ONE_STEP(k + n, ROWS, VECTORS) \
    } \
    if (!WHOLE_STEPS) NO_UNROLL for (; k < steps; k++) ONE_STEP(k, ROWS, VECTORS) \
    EACH_ROW(ROWS) EACH_VECTOR(VECTORS) SETTLE(sums[r][v]); \
    if (k0 > k_first) EACH_ROW(ROWS) EACH_VECTOR(VECTORS) sums[r][v] = CARRY(sums[r][v], KEPT(r, v)); \
    EACH_ROW(ROWS) EACH_VECTOR(VECTORS) KEPT(r, v) = sums[r][v]; \
}

KERNEL {
    BEGIN
    idx batch = ITEM;
    PEEL(col_at, batch, BLOCKS(col_count, panel_block * PANEL));
    PEEL(row_at, batch, BLOCKS(row_count, row_block));
    PEEL(part, batch, split_k);
    SPLIT_BATCH
    const idx col_first = col_at * panel_block * PANEL, cols = LEAST(col_count - col_first, panel_block * PANEL);
    const idx row_first = row_at * row_block, row_end = LEAST(row_first + row_block, row_count);
    const idx k_first = LEAST(part * part_k, k_count), k_end = LEAST(k_first + part_k, k_count);
    const idx tiles = BLOCKS(row_end - row_first, TILE_ROWS);
    const bool narrower = LAST_VECTORS < TILE_VECTORS && (uint)(cols - 1) % PANEL < LAST_VECTORS * W;  // its last panel
    __global const A_TYPE *a = A + A_BATCH(batch);
    FLOATS partial[MAX_ROWS + TILE_ROWS][MAX_PANELS * TILE_VECTORS];  // the sums over earlier blocks of k
#ifdef THIN_K
    FLOATS thin_b[THIN_K][MAX_PANELS * TILE_VECTORS];
    NO_UNROLL for (idx k = 0; k < THIN_K; k++) NO_UNROLL for (idx v = 0; v < BLOCKS(cols, PANEL) * TILE_VECTORS; v++) {
        const idx col = col_first + v * W;
        const int lanes = WHOLE_VECTORS ? W : LEAST(cols - v * W, W);
        thin_b[k][v] = v * W < cols ? THIN_B : (FLOATS)0;
    }
#endif

    idx k0 = k_first;
    do {
        const idx steps = LEAST(k_end - k0, k_block);
        const bool last = k0 + steps == k_end;
        const idx next_block = A_STREAMS && !last ? A_K(k0 + steps) - A_K(k0) : 0;
#if B_PACKED
        const idx packed_at = ((batch * BLOCKS(col_count, PANEL) + col_at * panel_block) * k_count + k0) * PANEL;
        const idx next_at = packed_at + (last ? panel_block * k_count + k_first - k0 : steps) * PANEL;
        const idx pace = LEAST(BLOCKS(AT_ONCE * PANEL, tiles), FETCHES * LINE_FLOATS * 4 / (idx)sizeof(B_TYPE));
#else
        const idx b = B_BATCH(batch) + col_first * B_COL_STRIDE;
#endif
#if !B_IN_PLACE
#include "cpu/gemm_pack_b.cl"
#endif
        NO_UNROLL for (idx top = row_first, bottom, tile = 0; top < row_end; top = bottom, tile++) {
            // Where the rows run out, one or two shorter tiles waste less.
            const idx left = row_end - top;
            const bool shorter = SHORT_ROWS < TILE_ROWS && !narrower
                && (left <= SHORT_ROWS || (left > TILE_ROWS && left <= 2 * SHORT_ROWS));
            bottom = LEAST(top + (shorter ? SHORT_ROWS : TILE_ROWS), row_end);
            // With nothing to carry, all tiles share one place, which stays in cache.
            FLOATS (*kept)[MAX_PANELS * TILE_VECTORS] = partial + (last && k0 == k_first ? 0 : top - row_first);
#if A_IS_COPIED
#include "cpu/gemm_copy_a.cl"
#endif
#ifdef THIN_K
            const bool adds_thin = part == 0 && k0 == k_first;
            float thin_a[TILE_ROWS][THIN_K];
            if (adds_thin) NO_UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                const idx at = THIN_ROW(LEAST(top + r, row_end - 1));
                for (int k = 0; k < THIN_K; k++) thin_a[r][k] = THIN_A;
            }
#endif
            DECLARE_ROWS(TILE_ROWS);
            EACH_ROW(TILE_ROWS) {
                rows[r] = ROW_START(r);
                if (!A_IS_COPIED) { OPAQUE(rows[r]); }
            }
            EACH_PANEL {
#ifdef B_AHEAD  // each tile fetches a share of the next block, or of the next work-item's first
                const idx next = last ? k_first : k0 + steps, count = LEAST(k_end - next, k_block);
                const idx corner = b + (panel + (last ? panel_block : 0)) * PANEL * B_COL_STRIDE;
                const idx down = B_TRANSPOSED ? LINE_FLOATS : 1;
                NO_UNROLL for (idx k = tile * down; k < count; k += tiles * down)
                    NO_UNROLL for (idx col = 0; col < PANEL; col += B_TRANSPOSED ? 1 : LINE_FLOATS)
                        PREFETCH(B_AHEAD + corner + B_K(next + k) + col * B_COL_STRIDE);
#endif
#ifdef ROWS_AHEAD
                __global const float *next_rows[ROWS_AHEAD];
                EACH_ROW(ROWS_AHEAD) {
                    next_rows[r] = a + A_ROW(LEAST(bottom + LEAST(panel * ROWS_AHEAD + r, TILE_ROWS - 1), row_end - 1));
                    OPAQUE(next_rows[r]);
                }
#endif
                // The epilogue's lines lie a row apart, which the hardware does not foresee.
                if (last) NO_UNROLL for (idx row = top; row < bottom; row++) {
                    SPLIT_ROW
                    UNROLL for (int line = 0; line < BLOCKS(PANEL, LINE_FLOATS); line++) {
                        const idx col = col_first + panel * PANEL + line * LINE_FLOATS;
                        FETCH_FOR_EPILOGUE
                    }
                }
#if B_PACKED
                const idx fetched = LEAST(tile * (steps / AT_ONCE) * pace, steps * PANEL);
                __global const B_TYPE *ahead = B + next_at + panel * k_count * PANEL + fetched;
#endif
#if B_IN_PLACE
                __global const B_TYPE *block = B + packed_at + panel * k_count * PANEL;
#else
                const any_float *block = (const any_float *)blocks[panel];
#endif
                if (narrower && (panel + 1) * PANEL > cols) TILE(TILE_ROWS, LAST_VECTORS)
                else if (shorter) TILE(SHORT_ROWS, TILE_VECTORS)
                else TILE(TILE_ROWS, TILE_VECTORS)
            }

            // Tile by tile, so that the stores drain while the next one is multiplied. From memory rather than from
            // registers, so that the epilogue is compiled once, not for each vector. Its vectors may be wider.
#undef W
#define W EPILOGUE_W
            if (last) NO_UNROLL for (idx row = top; row < bottom; row++) {
                SPLIT_ROW
                NO_UNROLL for (idx v = 0; v * W < cols; v++) {
                    const idx col = col_first + v * W;
                    const int lanes = WHOLE_VECTORS ? W : LEAST(cols - v * W, W);
                    const FLOATS sum = ((const WIDE(unaligned_floats) *)kept[row - top])[v];
#if INTEGER
                    const ROOT_TYPE root = CAST(ROOT_TYPE, AS_INT(sum));
#else
                    const FLOATS root = sum;
#endif
                    EPILOGUE
                }
            }
#undef W
#define W TILE_W
        }
        k0 += steps;
    } while (k0 < k_end);
    STORE_MOMENTS(row_at, row_first, row_end, col_first, col_first + cols)
    END
}
