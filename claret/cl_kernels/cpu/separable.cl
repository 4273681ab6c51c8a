// A convolution and the depthwise convolution that follows it. What passes between them never leaves the cache.
//
// A work-item owns one panel of channels and y_block lines of the result. It computes the lines of the first result
// that those need, as gemm.cl would, into `strip`, with zeros for padding. MIDDLE is the work on each `root` of
// the first convolution. The second one has the names of window.cl.
//
// Takes:
//   A, A_TYPE, A_ROW, A_K, B, TILE_ROWS, TILE_VECTORS, AT_ONCE: as in gemm.cl
//   MIDDLE, PLACE, STRIP_PIXELS: fills a (slot) of the strip; the slot of a (pixel); the number of slots
//   TAPS_Y, TAPS_X, STRIDE_Y, STRIDE_X, DILATION_Y, DILATION_X: the window
//   RUN, FACTOR: the results that share each weight, and the weight at (ky, kx)
//   FINISH, FETCH_FOR_FINISH: the work on each `root` of the second convolution, and its prefetches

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
    FLOATS strip[STRIP_PIXELS + REACH][TILE_VECTORS];  // a short last run reads into the padding
    FLOATS taps[TILE_VECTORS][TAPS_Y][TAPS_X];

    __global const FLOATS *block = (__global const FLOATS *)B + panel * k_count * TILE_VECTORS;
    const idx y_inside = top < 0 ? 0 : top, row_first = (image * source_Y + y_inside) * source_X;
    const idx rows_inside = (LEAST(bottom, source_Y) - y_inside) * source_X;
    const idx fetched = BLOCKS(k_count, BLOCKS(rows_inside > 0 ? rows_inside : 1, TILE_ROWS));
    __global const FLOATS *ahead = block + k_count * TILE_VECTORS;
    FLOATS *corner = strip[(y_inside - top) * pitch + pad_X];
    NO_UNROLL for (idx row = 0; row < rows_inside; row += TILE_ROWS) {
        // Each tile fetches a share of the next panel, so that weights stream in while we multiply.
        NO_UNROLL for (idx k = 0; k < fetched; k++, ahead += TILE_VECTORS) PREFETCH(ahead);
        __global const A_TYPE *rows[TILE_ROWS];
        FLOATS sums[TILE_ROWS][TILE_VECTORS];
        EACH(r, TILE_ROWS) {
            rows[r] = A + a_start + A_ROW(row_first + LEAST(row + r, rows_inside - 1));  // a short tile repeats a row
            OPAQUE(rows[r]);
            EACH(v, TILE_VECTORS) sums[r][v] = 0;
        }
        __global const FLOATS *factors = block;
        idx k = 0;
        do {
            OPAQUE(factors);
            EACH(n, AT_ONCE) {
                const idx at = A_K(k + n);
                FLOATS line[TILE_VECTORS];
                EACH(v, TILE_VECTORS) line[v] = *factors++;
                EACH(r, TILE_ROWS) {
                    const float factor = JOIN(JOIN(load_, A_TYPE), _1)(rows[r] + at);
                    EACH(v, TILE_VECTORS) sums[r][v] += factor * line[v];
                    EACH(v, TILE_VECTORS) KEEP_IN_ORDER(sums[r][v]);
                }
            }
        } while ((k += AT_ONCE) < k_count);

        EACH(r, TILE_ROWS) {
            FLOATS *slot = corner + PLACE(LEAST(row + r, rows_inside - 1));
            EACH(v, TILE_VECTORS) {
                const idx col = panel * PANEL + v * W;
                const FLOATS root = sums[r][v];
                MIDDLE(slot[v])
            }
        }
    }
    NO_UNROLL for (idx y = top; y < bottom; y++) {
        const idx skipped = (uint)y < (uint)source_Y ? source_X : 0;
        NO_UNROLL for (idx x = 0; x < pitch - skipped; x++)
            EACH(v, TILE_VECTORS) strip[(y - top) * pitch + x + (x < pad_X ? 0 : skipped)][v] = 0;
    }

    NO_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        const idx col = panel * PANEL + v * W;
        EACH(ky, TAPS_Y) EACH(kx, TAPS_X) taps[v][ky][kx] = FACTOR;
    }
    NO_UNROLL for (idx y = y_first; y < y_end; y++) {
        NO_UNROLL for (idx first = 0; first < x_count; first += RUN) {
            // The next line of results lies in short pieces, which the hardware does not foresee.
            EACH(n, RUN) EACH(line, BLOCKS(PANEL, 16)) {
                const idx col = panel * PANEL + 16 * line, x = first + n, next = y + 1;
                { const idx y = next; FETCH_FOR_FINISH }
            }
            NO_UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                const idx col = panel * PANEL + v * W;
                const FLOATS *pixels = &strip[(y - y_first) * STRIDE_Y * pitch + first * STRIDE_X][v];
                FLOATS sums[RUN];
                EACH(n, RUN) sums[n] = 0;
                EACH(ky, TAPS_Y) {
                    OPAQUE(pixels);
                    EACH(kx, TAPS_X) {
                        const FLOATS factor = taps[v][ky][kx];
                        EACH(n, RUN) sums[n] += pixels[(n * STRIDE_X + kx * DILATION_X) * TILE_VECTORS] * factor;
                        EACH(n, RUN) KEEP_IN_ORDER(sums[n]);
                    }
                    pixels += DILATION_Y * pitch * TILE_VECTORS;
                }
                EACH(n, RUN) {
                    const idx x = first + n;
                    const FLOATS root = sums[n];
                    if (x < x_count) FINISH
                }
            }
        }
    }
    END
}
