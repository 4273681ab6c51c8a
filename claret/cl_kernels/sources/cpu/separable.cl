// A convolution and the depthwise convolution that follows it. What passes between them never leaves the cache.
//
// A work-item owns one panel of channels and y_block lines of the result. It computes the lines of the first result
// that those need, as contract.cl would, into `strip`, with zeros for padding. MIDDLE is the work on each `anchor` of
// the first convolution, and leaves it in `middle`. The second one has the names of window.cl.

#define PANEL (TILE_VECTORS * W)
#define REACH ((RUN - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1)
#define EACH(name, count) UNROLL for (int name = 0; name < count; name++)

KERNEL {
    BEGIN
    idx image = ITEM;
    PEEL(panel, image, BLOCKS(col_count, PANEL));
    PEEL(y_at, image, BLOCKS(y_count, y_block));
    const int lanes = W;
    const idx y_first = y_at * y_block, y_end = LEAST(y_first + y_block, y_count);
    const idx top = y_first * STRIDE_Y - pad_Y, bottom = (y_end - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1 - pad_Y;
    FLOATS strip[STRIP_PIXELS + REACH][TILE_VECTORS];  // a short last run reads into the slack

    NO_UNROLL for (idx y = top; y < bottom; y++) {
        const idx skipped = (uint)y < (uint)source_Y ? source_X : 0;
        NO_UNROLL for (idx x = 0; x < pitch - skipped; x++)
            EACH(v, TILE_VECTORS) strip[(y - top) * pitch + x + (x < pad_X ? 0 : skipped)][v] = 0;
    }

    __global const FLOATS *block = (__global const FLOATS *)B + panel * depth * TILE_VECTORS;
    idx y = top < 0 ? 0 : top, x = 0, slot = (y - top) * pitch + pad_X;
    const idx row_end = (image * source_Y + LEAST(bottom, source_Y)) * source_X;
    NO_UNROLL for (idx row = (image * source_Y + y) * source_X; row < row_end; row += TILE_ROWS) {
        __global const A_TYPE *rows[TILE_ROWS];
        FLOATS sums[TILE_ROWS][TILE_VECTORS];
        EACH(r, TILE_ROWS) {
            rows[r] = A + a_start + A_ROW(LEAST(row + r, row_end - 1));
            EACH(v, TILE_VECTORS) sums[r][v] = 0;
        }
        _Pragma("unroll 4") for (idx k = 0; k < depth; k++) {
            PREFETCH(block + (depth + k) * TILE_VECTORS);  // the next panel
            const idx at = A_DEPTH(k);
            FLOATS line[TILE_VECTORS];
            EACH(v, TILE_VECTORS) line[v] = block[k * TILE_VECTORS + v];
            EACH(r, TILE_ROWS) {
                const float factor = JOIN(JOIN(load_, A_TYPE), _1)(rows[r] + at);
                EACH(v, TILE_VECTORS) sums[r][v] += factor * line[v];
                EACH(v, TILE_VECTORS) KEEP_IN_ORDER(sums[r][v]);
            }
        }
        EACH(r, TILE_ROWS) if (row + r < row_end) {
            EACH(v, TILE_VECTORS) {
                const idx col = panel * PANEL + v * W;
                const FLOATS anchor = sums[r][v];
                FLOATS middle;
                MIDDLE
                strip[slot][v] = middle;
            }
            const bool wraps = ++x == source_X;
            slot += wraps ? 1 + pitch - source_X : 1;
            y += wraps;
            x = wraps ? 0 : x;
        }
    }

    NO_UNROLL for (idx y = y_first; y < y_end; y++) {
        NO_UNROLL for (idx first = 0; first < x_count; first += RUN) {
            NO_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                const idx col = panel * PANEL + v * W;
                FLOATS sums[RUN];
                EACH(n, RUN) sums[n] = 0;
                EACH(ky, TAPS_Y) {
                    const idx left = ((y - y_first) * STRIDE_Y + ky * DILATION_Y) * pitch + first * STRIDE_X;
                    EACH(kx, TAPS_X) {
                        const FLOATS factor = FACTOR;
                        EACH(n, RUN) sums[n] += strip[left + n * STRIDE_X + kx * DILATION_X][v] * factor;
                        EACH(n, RUN) KEEP_IN_ORDER(sums[n]);
                    }
                }
                EACH(n, RUN) {
                    const idx x = first + n;
                    const FLOATS anchor = sums[n];
                    if (x < x_count) FINISH
                }
            }
        }
    }
    END
}
