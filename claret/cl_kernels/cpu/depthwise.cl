// Depthwise convolution. A work-item owns one line of the result.

#include "common/depthwise.cl"

#define EACH_LINE EACH
#define EACH_VECTOR NO_UNROLL for (idx col = 0; col < col_count; col += W)

KERNEL {
    BEGIN
    idx image = ITEM;
    PEEL(y, image, y_count);
    NO_UNROLL for (idx first = 0; first < x_count; first += RUN) {
        const idx left = first * STRIDE_X - pad_X;
        if (left >= 0 && left + REACH <= source_X && first + RUN <= x_count) {
            EACH_VECTOR ONE_RUN(1, 1)
        } else {
            EACH_VECTOR ONE_RUN_AT_AN_EDGE
        }
    }
    END
}
