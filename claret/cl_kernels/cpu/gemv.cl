// One row times packed panels. Its speed is that of memory, and a core fetches
// several streams faster than one, so a work-item walks STREAMS panels side by side.
//
// Takes:
//   A, A_TYPE, A_BATCH, A_K, LOAD_B, SPLIT_BATCH, EPILOGUE: as in gemm.cl
//   TILE_VECTORS, STREAMS: the vectors across a panel, and the panels of a work-item

#define PANEL (TILE_VECTORS * W)
#define EACH_SUM UNROLL for (int s = 0; s < STREAMS; s++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

KERNEL {
    BEGIN
    const idx panels = BLOCKS(col_count, PANEL), row = 0, part = 0;
    idx batch = ITEM;
    PEEL(group, batch, BLOCKS(panels, STREAMS));
    SPLIT_BATCH
    __global const A_TYPE *a = A + A_BATCH(batch);
    idx streams[STREAMS];
    FLOATS totals[STREAMS * TILE_VECTORS];
    EACH_SUM {
        streams[s] = (batch * panels + LEAST(group * STREAMS + s, panels - 1)) * k_count * TILE_VECTORS;
        totals[s * TILE_VECTORS + v] = 0;
    }
    for (idx k0 = 0; k0 < k_count; k0 += 256) {  // short sums round less
        FLOATS sums[STREAMS][TILE_VECTORS];
        EACH_SUM sums[s][v] = 0;
        NO_UNROLL for (idx k = k0; k < LEAST(k0 + 256, k_count); k++) {
            const float factor = JOIN(JOIN(load_, A_TYPE), _1)(a + A_K(k));
            EACH_SUM sums[s][v] += factor * LOAD_B((streams[s] + k * TILE_VECTORS + v) * W, 1, W);
        }
        EACH_SUM totals[s * TILE_VECTORS + v] += sums[s][v];
    }
    NO_UNROLL for (idx at = 0, col = group * STREAMS * PANEL; at < STREAMS * TILE_VECTORS && col < col_count; at++, col += W) {
        const int lanes = LEAST(col_count - col, W);
        const FLOATS root = totals[at];
        EPILOGUE
    }
    END
}
