// Part of gemm.cl: packs the work-item's block of b into panels of floats, in `blocks`.

#define PACKED(k, v) blocks[(v) / TILE_VECTORS][(k) * TILE_VECTORS + (v) % TILE_VECTORS]

FLOATS blocks[MAX_PANELS][MAX_K * TILE_VECTORS];
#if B_PACKED
EACH_PANEL for (idx at = 0; at < steps * TILE_VECTORS; at++)
    blocks[panel][at] = LOAD_B(packed_at + panel * k_count * PANEL + at * W, 1, W);
#elif B_TRANSPOSED
// b is contiguous along k, in runs of b_run: turn W x W squares in registers.
NO_UNROLL for (uint v = 0; v < BLOCKS(cols, PANEL) * TILE_VECTORS; v++) {
    NO_UNROLL for (idx k = 0, count, along = k0 - QUOTIENT(k0, b_run) * b_run; k < steps; k += count) {
        count = LEAST(LEAST(steps - k, W), b_run - along);
        along = along + count < b_run ? along + count : 0;
        idx at = b + B_K(k0 + k) + LEAST(v * W, cols - 1) * B_COL_STRIDE;
        FLOATS square[W];
        if (count == W && (v + 1) * W <= cols) {
#ifdef B_AHEAD  // two squares in turn fetch the lines of a later one
            const idx later = k + 3 * LINE_FLOATS, col = v * W + (k & W) / 2;
            if (later < steps) UNROLL for (int i = 0; i < W / 2; i++)
                PREFETCH(B_AHEAD + b + B_K(k0 + later) + (col + i) * B_COL_STRIDE);
#endif
            UNROLL for (int i = 0; i < W; i++, at += B_COL_STRIDE) square[i] = LOAD_B(at, 1, W);
        } else UNROLL for (int i = 0; i < W; i++) {
            square[i] = LOAD_B(at, 1, count);
            at += v * W + i + 1 < cols ? B_COL_STRIDE : 0;
        }
        WIDE(transpose_)(square);
        // Rows past `count` are overwritten by the next square, or lie in the block's padding.
        UNROLL for (int i = 0; i < W; i++) PACKED(k + i, v) = square[i];
    }
}
#else
NO_UNROLL for (idx k = 0; k < steps; k++) {
    const idx line = b + B_K(k0 + k);
    if (cols == MAX_PANELS * PANEL) UNROLL for (int v = 0; v < MAX_PANELS * TILE_VECTORS; v++)
        PACKED(k, v) = LOAD_B(line + v * W * B_COL_STRIDE, B_COL_STRIDE, W);
    else NO_UNROLL for (uint v = 0; v < BLOCKS(cols, PANEL) * TILE_VECTORS; v++) PACKED(k, v) = v * W < cols
        ? LOAD_B(line + v * W * B_COL_STRIDE, B_COL_STRIDE, WHOLE_VECTORS ? W : LEAST(cols - v * W, W))
        : (FLOATS)0;
}
#endif
