// Depthwise convolution over two spatial axes. The names are those of window.cl.
// RUN neighbouring results share each weight and each pixel that is loaded. Pixels outside the source count as zeros.

#define RUN 4
#define REACH ((RUN - 1) * STRIDE_X + (TAPS_X - 1) * DILATION_X + 1)
#define EACH(name, count) UNROLL for (int name = 0; name < count; name++)

#define EACH_VECTOR(X_EXISTS, RESULT_EXISTS) \
    NO_UNROLL for (idx col = 0; col < col_count; col += W) { \
        const int lanes = WHOLE_VECTORS ? W : LEAST(col_count - col, W); \
        FLOATS sums[RUN]; \
        EACH(n, RUN) sums[n] = 0; \
        EACH(ky, TAPS_Y) { \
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

KERNEL {
    BEGIN
    idx image = ITEM;
    PEEL(y, image, y_count);
    NO_UNROLL for (idx first = 0; first < x_count; first += RUN) {
        const idx left = first * STRIDE_X - pad_X;
        if (left >= 0 && left + REACH <= source_X && first + RUN <= x_count) {
            EACH_VECTOR(1, 1)
        } else {
            EACH_VECTOR((uint)sx < (uint)source_X, x < x_count)
        }
    }
    END
}
