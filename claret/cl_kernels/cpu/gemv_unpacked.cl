// One row times a matrix that is read where it lies, as a KV cache is: packing would cost more than the matmul.
// A work-item owns TILE_VECTORS vectors of the result.
//
// Takes:
//   A, A_TYPE, A_BATCH, A_K, TILE_VECTORS, SPLIT_BATCH, EPILOGUE: as in gemm.cl
//   LOAD_B, B_BATCH, B_K, B_COL_STRIDE, B_TRANSPOSED: likewise

#define PANEL (TILE_VECTORS * W)
#define LOAD_A WIDE(JOIN(JOIN(load_, A_TYPE), _))
#define EACH_VECTOR UNROLL for (int v = 0; v < TILE_VECTORS; v++)
#define EACH_LANE UNROLL for (int i = 0; i < W; i++)

KERNEL {
    BEGIN
    const idx row = 0, part = 0;
    idx batch = ITEM;
    PEEL(panel, batch, BLOCKS(col_count, PANEL));
    SPLIT_BATCH
    const idx col_first = panel * PANEL, cols = LEAST(col_count - col_first, PANEL);
    __global const A_TYPE *a = A + A_BATCH(batch);
    const idx b = B_BATCH(batch) + col_first * B_COL_STRIDE;
#if !B_TRANSPOSED
    FLOATS totals[TILE_VECTORS];
    EACH_VECTOR totals[v] = 0;
    for (idx k0 = 0; k0 < k_count; k0 += 256) {  // short sums round less
        FLOATS sums[TILE_VECTORS];
        EACH_VECTOR sums[v] = 0;
        NO_UNROLL for (idx k = k0; k < LEAST(k0 + 256, k_count); k++) {
            const float factor = JOIN(JOIN(load_, A_TYPE), _1)(a + A_K(k));
            EACH_VECTOR if (v * W < cols) sums[v] += factor * LOAD_B(b + B_K(k) + v * W, 1, LEAST(cols - v * W, W));
        }
        EACH_VECTOR totals[v] += sums[v];
    }
#endif
    NO_UNROLL for (idx v = 0; v * W < cols; v++) {
        const idx col = col_first + v * W;
        const int lanes = LEAST(cols - v * W, W);
#if B_TRANSPOSED
        // Both operands are contiguous along k: each column gets a vector of sums, which is folded into its lane.
        FLOATS sums[W];
        EACH_LANE sums[i] = 0;
        NO_UNROLL for (idx k = 0; k < k_count; k += W) {
            const int count = LEAST(k_count - k, W);
            const FLOATS factors = LOAD_A(a + k, 1, count);
            EACH_LANE {
                const FLOATS line = LOAD_B(b + (v * W + LEAST(i, lanes - 1)) * B_COL_STRIDE + k, 1, count);
                sums[i] = LANE_IDS < count ? sums[i] + factors * line : sums[i];
            }
        }
        UNROLL for (int left = W / 2; left; left /= 2) EACH_LANE if (i < left) {
            sums[i] = (FLOATS)(sums[2 * i].even, sums[2 * i + 1].even) + (FLOATS)(sums[2 * i].odd, sums[2 * i + 1].odd);
        }
        const FLOATS root = sums[0];
#else
        const FLOATS root = totals[v];
#endif
        EPILOGUE
    }
    END
}
