// A convolution and the depthwise convolution that follows it. What passes between them never leaves the cache.
//
// A work-item owns one panel of channels and y_block x x_block pixels of the result. It computes the pixels of the first
// result that those need, as gemm.cl would, into `strip`, with zeros for padding. MIDDLE is the work on each `root`
// of the first convolution. The second one has the names of window.cl.
//
// Takes:
//   A, A_TYPE, A_K, B, TILE_ROWS, TILE_VECTORS, AT_ONCE, [DOT]: as in gemm.cl
//   MIDDLE, STRIP_PIXELS: fills a (slot) of the strip; the number of slots
//   TILE_W, MIDDLE_W: W in the tiles, and in MIDDLE
//   WHOLE_VECTORS: whether W divides the number of channels
//   TAPS_Y, TAPS_X, STRIDE_Y, STRIDE_X, DILATION_Y, DILATION_X: the window
//   RUN, FACTOR: the results that share each weight, and the weight at (ky, kx)
//   FINISH, FETCH_FOR_FINISH: the work on each `root` of the second convolution, and its prefetches

#define PANEL (TILE_VECTORS * TILE_W)
#define REACH ((RUN - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1)
#define EACH(name, count) UNROLL for (int name = 0; name < count; name++)
#define AT_LEAST_0(x) ((x) < 0 ? 0 : (x))
#define LANES (WHOLE_VECTORS ? W : LEAST(col_count - col, W))

#ifdef DOT
#define MULTIPLY_ADD(sum, factor, line) DOT(sum, (FLOATS)factor, line)
#else
#define MULTIPLY_ADD(sum, factor, line) sum += factor * line;
#endif

KERNEL {
    BEGIN
    idx image = ITEM;
    PEEL(panel, image, BLOCKS(col_count, PANEL));
    PEEL(x_at, image, BLOCKS(x_count, x_block));
    PEEL(y_at, image, BLOCKS(y_count, y_block));
    const int vectors = LEAST(BLOCKS(col_count - panel * PANEL, W), TILE_VECTORS);
    const idx y_first = y_at * y_block, y_end = LEAST(y_first + y_block, y_count);
    const idx x_first = x_at * x_block, x_end = LEAST(x_first + x_block, x_count);
    // The strip holds the lines that exist, each with its padding.
    const idx top = AT_LEAST_0(y_first * STRIDE_Y - pad_Y), left = x_first * STRIDE_X - pad_X;
    const idx lines = LEAST((y_end - 1) * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y + 1 - pad_Y, source_Y) - top;
    const idx pitch = (x_end - x_first - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1, margin = LEAST(AT_LEAST_0(-left), pitch);
    const idx width = AT_LEAST_0(LEAST(left + pitch, source_X) - left - margin), pixel_count = lines * width;
    FLOATS strip[STRIP_PIXELS + REACH][TILE_VECTORS];  // a short last run reads past the end
    FLOATS taps[TILE_VECTORS][TAPS_Y][TAPS_X];

    __global const FLOATS *block = (__global const FLOATS *)B + panel * k_count * TILE_VECTORS;
    const idx fetched = BLOCKS(k_count, BLOCKS(pixel_count > 0 ? pixel_count : 1, TILE_ROWS));
    __global const FLOATS *ahead = block + k_count * TILE_VECTORS;
    idx from = a_start + image * a_image + top * a_line + (left + margin) * a_pixel, to = margin, in_line = width;
    NO_UNROLL for (idx remaining = pixel_count; remaining > 0; remaining -= TILE_ROWS) {
        // Each tile fetches a share of the next panel, so that weights stream in while we multiply.
        NO_UNROLL for (idx k = 0; k < fetched; k++, ahead += TILE_VECTORS) PREFETCH(ahead);
        __global const A_TYPE *rows[TILE_ROWS];
        idx places[TILE_ROWS];
        if (in_line > TILE_ROWS) {
            EACH(r, TILE_ROWS) rows[r] = A + from, places[r] = to + r, from += a_pixel;
            to += TILE_ROWS, in_line -= TILE_ROWS;
        } else EACH(r, TILE_ROWS) {
            rows[r] = A + from, places[r] = to;
            if (r + 1 >= remaining) continue;  // a short tile repeats a row
            const bool wraps = --in_line == 0;
            from += a_pixel + (wraps ? a_line - width * a_pixel : 0), to += 1 + (wraps ? pitch - width : 0);
            in_line = wraps ? width : in_line;
        }
        FLOATS sums[TILE_ROWS][TILE_VECTORS];
        EACH(r, TILE_ROWS) {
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
                    EACH(v, TILE_VECTORS) MULTIPLY_ADD(sums[r][v], factor, line[v])
                    EACH(v, TILE_VECTORS) KEEP_IN_ORDER(sums[r][v]);
                }
            }
        } while ((k += AT_ONCE) < k_count);

#undef W
#define W MIDDLE_W
        EACH(r, TILE_ROWS) EACH(v, PANEL / W) {
            const idx col = panel * PANEL + (v < vectors ? v * W : 0);
            const int lanes = LANES;
#if MIDDLE_W == TILE_W
            const FLOATS root = sums[r][v];
#else
            const FLOATS root = (FLOATS)(sums[r][0], sums[r][1]);
#endif
            MIDDLE(((WIDE(unaligned_floats) *)strip[places[r]])[v])
        }
#undef W
#define W TILE_W
    }
    NO_UNROLL for (idx line = 0; line < lines; line++)
        NO_UNROLL for (idx x = 0; x < pitch - width; x++)
            EACH(v, TILE_VECTORS) strip[line * pitch + x + (x < margin ? 0 : width)][v] = 0;

    NO_UNROLL for (int v = 0; v < vectors; v++) {
        const idx col = panel * PANEL + v * W;
        const int lanes = LANES;
        EACH(ky, TAPS_Y) EACH(kx, TAPS_X) taps[v][ky][kx] = FACTOR;
    }
    NO_UNROLL for (idx y = y_first; y < y_end; y++) {
        const idx first_line = y * STRIDE_Y - pad_Y - top;
        NO_UNROLL for (idx first = x_first; first < x_end; first += RUN) {
            // The next line of results lies in short pieces, which the hardware does not foresee.
            EACH(n, RUN) EACH(line, BLOCKS(PANEL, 16)) {
                const idx col = panel * PANEL + 16 * line, x = first + n, next = y + 1;
                { const idx y = next; FETCH_FOR_FINISH }
            }
            NO_UNROLL for (int v = 0; v < vectors; v++) {
                const idx col = panel * PANEL + v * W;
                const int lanes = LANES;
                const FLOATS *pixels = &strip[0][v] + (first_line * pitch + (first - x_first) * STRIDE_X) * TILE_VECTORS;
                FLOATS sums[RUN];
                EACH(n, RUN) sums[n] = 0;
                EACH(ky, TAPS_Y) {
                    OPAQUE(pixels);
                    if (first_line + ky * DILATION_Y >= 0 && first_line + ky * DILATION_Y < lines) EACH(kx, TAPS_X) {
                        const FLOATS factor = taps[v][ky][kx];
                        EACH(n, RUN) sums[n] += pixels[(n * STRIDE_X + kx * DILATION_X) * TILE_VECTORS] * factor;
                        EACH(n, RUN) KEEP_IN_ORDER(sums[n]);
                    }
                    pixels += DILATION_Y * pitch * TILE_VECTORS;
                }
                EACH(n, RUN) {
                    const idx x = first + n;
                    const FLOATS root = sums[n];
                    if (x < x_end) FINISH
                }
            }
        }
    }
    END
}
