// Depthwise convolution. A work-item owns line_block lines of the result.
//
// Takes:
//   FETCH_PIXEL, FETCH_FOR_FINISH: prefetch the source, and what FINISH reads

#include "common/depthwise.cl"
#include "cpu/moments.cl"

#define EACH_LINE EACH
// The vectors of a run lie a pixel apart, which the hardware does not foresee.
#define FETCH_NEXT_LINE if (col % 16 == 0) { \
    EACH(down, STRIDE_Y) EACH(n, RUN * STRIDE_X) { \
        const idx sy = y * STRIDE_Y + (TAPS_Y - 1) * DILATION_Y - pad_Y + 1 + down, sx = left + pad_X + n; \
        FETCH_PIXEL \
    } \
    const idx next = y + 1; \
    EACH(n, RUN) { const idx x = first + n, y = next; FETCH_FOR_FINISH } \
}
#define EACH_VECTOR NO_UNROLL for (idx col = 0; col < col_count; col += W)

KERNEL {
    BEGIN
    const idx line_first = ITEM * line_block, line_end = LEAST(line_first + line_block, line_count);
    NO_UNROLL for (idx line = line_first; line < line_end; line++) {
        idx image = line;
        PEEL(y, image, y_count);
        NO_UNROLL for (idx first = 0; first < x_count; first += RUN) {
            const idx left = first * STRIDE_X - pad_X;
            if (left >= 0 && left + REACH <= source_X && first + RUN <= x_count) {
                EACH_VECTOR ONE_RUN(1, 1)
            } else {
                EACH_VECTOR ONE_RUN_AT_AN_EDGE
            }
        }
    }
    STORE_MOMENTS(ITEM, line_first * x_count, line_end * x_count, 0, col_count)
    END
}
