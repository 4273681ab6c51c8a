// Depthwise convolution over two spatial axes, for one vector of channels. The names are those of window.cl.
// RUN neighbouring results share each weight and each pixel that is loaded. Pixels outside the source count as zeros.
//
// Takes:
//   TAPS_Y, TAPS_X, STRIDE_Y, STRIDE_X, DILATION_Y, DILATION_X: the window
//   WHOLE_VECTORS: whether W divides the number of columns
//   PIXEL, FACTOR, FINISH: the source at (sy, sx), the weight at (ky, kx), and the work on each `root`

#define RUN 4
#define REACH ((RUN - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1)
#define EACH(name, count) UNROLL for (int name = 0; name < count; name++)

#define ONE_RUN(X_EXISTS, RESULT_EXISTS) { \
        const int lanes = WHOLE_VECTORS ? W : LEAST(col_count - col, W); \
        FLOATS sums[RUN]; \
        FETCH_NEXT_LINE \
        EACH(n, RUN) sums[n] = 0; \
        EACH_LINE(ky, TAPS_Y) { \
            const idx sy = y * STRIDE_Y + ky * DILATION_Y - pad_Y; \
            if ((uint)sy >= (uint)source_Y) continue; \
            FLOATS pixels[REACH]; \
            EACH(n, REACH) { \
                const idx sx = left + n; \
                pixels[n] = X_EXISTS ? PIXEL : (FLOATS)0; \
            } \
            EACH(kx, TAPS_X) { \
                const FLOATS factor = FACTOR; \
                EACH(n, RUN) sums[n] += pixels[n * STRIDE_X + kx * DILATION_X] * factor; \
            } \
        } \
        EACH(n, RUN) { \
            const idx x = first + n; \
            const FLOATS root = sums[n]; \
            if (RESULT_EXISTS) FINISH \
        } \
    }
#define ONE_RUN_AT_AN_EDGE ONE_RUN((uint)sx < (uint)source_X, x < x_count)
