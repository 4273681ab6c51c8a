// Rows from round_rows.cl times quantized weights, followed by EPILOGUE. A work-item unpacks its panel of weights, and
// then multiplies all its rows by that.
//
// Takes:
//   A, WEIGHTS: pointers to the rounded rows, and to the weights, their scales and their zeros
//   TILES: the name of an instance of blocks_tiles.cl
//   SPLIT_ROW, EPILOGUE: the work on each `root`
//   TILE_ROWS, TILE_VECTORS, MAX_ROWS: the sums in registers, and the most rows of a work-item

#define PANEL (TILE_VECTORS * W)

KERNEL {
    BEGIN
    const idx batch = 0, part = 0;
    idx row_at = ITEM;
    PEEL(panel, row_at, BLOCKS(col_count, PANEL));
    const idx col_first = panel * PANEL, cols = LEAST(col_count - col_first, PANEL);
    const idx row_first = row_at * row_block, row_end = LEAST(row_first + row_block, row_count);
    FLOATS totals[MAX_ROWS + TILE_ROWS][TILE_VECTORS];
    JOIN(TILES, _panel) unpacked;

    NO_UNROLL for (idx k0 = 0; k0 < k_count; k0 += k_block) {
        const idx steps = LEAST(k_count - k0, k_block);
        JOIN(TILES, _unpack)(&unpacked, WEIGHTS, col_first, cols, k_count, k0, steps);
        NO_UNROLL for (idx top = row_first; top < row_end; top += TILE_ROWS) {
            FLOATS (*kept)[TILE_VECTORS] = totals + (steps == k_count ? 0 : top - row_first);
            JOIN(TILES, _multiply)(kept, &unpacked, A, top, row_end, k_count, k0, steps);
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
