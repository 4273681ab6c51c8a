// One of the three transforms of Winograd's convolution: MATRIX * tile * MATRIX transposed, for each channel.
//
// MATRIX has SIDE_OUT rows of SIDE_IN numbers. LOAD gives the tile's element (i, j), and EMIT takes `root` as the
// result's. FETCH prefetches from plane (i, j). A work-item owns one tile and col_block channels; lanes run along the channels.
//
// Takes:
//   MATRIX, SIDE_OUT, SIDE_IN, LOAD, EMIT, FETCH: as above
//   STEP: the pixels from one tile to the next
//   UNROLL_RESULT: UNROLL or NO_UNROLL
//   WHOLE_VECTORS: whether W divides the number of columns

#define EACH(name, count) UNROLL for (int name = 0; name < count; name++)
#define WEIGH(sum, row, TERM) \
    FLOATS sum = -0.0f; \
    EACH(n, SIDE_IN) if (matrix[row][n] != 0) sum += matrix[row][n] * TERM;

KERNEL {
    BEGIN
    idx image = ITEM;
    if (image >= items) return;
    PEEL(col_at, image, BLOCKS(col_count, col_block));
    PEEL(tile_x, image, tiles_x);
    PEEL(tile_y, image, tiles_y);
    const float matrix[SIDE_OUT][SIDE_IN] = MATRIX;
    NO_UNROLL for (idx col = col_at * col_block; col < LEAST((col_at + 1) * col_block, col_count); col += W) {
        const int lanes = WHOLE_VECTORS ? W : LEAST(col_count - col, W);
        if (col % 16 == 0) {  // the planes are too many streams for the hardware to follow
            const idx next = col + 32;
            NO_UNROLL for (int i = 0; i < STEP + 2; i++) EACH(j, STEP + 2) { const idx col = next; FETCH }
        }
        FLOATS halfway[SIDE_OUT][SIDE_IN], result[SIDE_OUT][SIDE_OUT];
        EACH(j, SIDE_IN) {
            FLOATS line[SIDE_IN];
            EACH(i, SIDE_IN) {
                const idx y = tile_y * STEP + i - pad_y, x = tile_x * STEP + j - pad_x;
                line[i] = LOAD;
            }
            EACH(i, SIDE_OUT) { WEIGH(sum, i, line[n]) halfway[i][j] = sum; }
        }
        EACH(i, SIDE_OUT) EACH(j, SIDE_OUT) { WEIGH(sum, j, halfway[i][n]) result[i][j] = sum; }
        UNROLL_RESULT for (int i = 0; i < SIDE_OUT; i++) EACH(j, SIDE_OUT) {
            const idx y = tile_y * STEP + i, x = tile_x * STEP + j;
            const FLOATS root = result[i][j];
            EMIT
        }
    }
    END
}
