// Partial sums for the weight gradient of a depthwise convolution.
// A work-item owns W channels, one depth tap and a run of the gradient's lines, with an accumulator for each tap.
//
// Takes:
//   TAPS_Z, TAPS_Y, TAPS_X, STRIDE_Z, STRIDE_Y, STRIDE_X, DILATION_Z, DILATION_Y, DILATION_X: the window
//   UNROLL_TAPS: UNROLL or NO_UNROLL
//   WHOLE_VECTORS: whether W divides the number of columns
//   PIXEL, GRADIENT, FETCH_PIXEL, FETCH_GRADIENT: load and prefetch the source and the gradient
//   STORE: (value) is this part's sum for the tap (kz, ky, kx)

#define SOURCE(at, k, AXIS) (at * STRIDE_##AXIS + (k) * DILATION_##AXIS - pad_##AXIS)
#define EXISTS(at, AXIS) ((uint)(at) < (uint)source_##AXIS)

KERNEL {
    BEGIN
    idx part = ITEM;
    if (part >= items) return;
    PEEL(col_at, part, BLOCKS(col_count, W));
    PEEL(kz, part, TAPS_Z);
    const idx col = col_at * W, line_end = LEAST((part + 1) * line_block, image_count * z_count * y_count);
    const int lanes = WHOLE_VECTORS ? W : LEAST(col_count - col, W);

    FLOATS sums[TAPS_Y * TAPS_X];
    UNROLL_TAPS for (int tap = 0; tap < TAPS_Y * TAPS_X; tap++) sums[tap] = 0;
    for (idx line = part * line_block; line < line_end; line++) {
        idx image = line;
        PEEL(y, image, y_count);
        PEEL(z, image, z_count);
        const idx sz = SOURCE(z, kz, Z);
        if (!EXISTS(sz, Z)) continue;
        NO_UNROLL for (idx x = 0; x < x_count; x++) {
            const FLOATS gradient = GRADIENT;
            if (col % 16 == 0) {  // its vectors lie a pixel apart, which the hardware does not foresee
                const idx next = y + 1;
                { const idx y = next; FETCH_GRADIENT }
                UNROLL for (int n = 0; n < STRIDE_Y * STRIDE_X; n++) {
                    const idx sy = SOURCE(next, TAPS_Y - 1, Y) - n / STRIDE_X, sx = x * STRIDE_X + n % STRIDE_X;
                    FETCH_PIXEL
                }
            }
            UNROLL_TAPS for (int ky = 0; ky < TAPS_Y; ky++) {
                const idx sy = SOURCE(y, ky, Y);
                if (!EXISTS(sy, Y)) continue;
                UNROLL_TAPS for (int kx = 0; kx < TAPS_X; kx++) {
                    const idx sx = SOURCE(x, kx, X);
                    if (EXISTS(sx, X)) sums[ky * TAPS_X + kx] += gradient * PIXEL;
                }
            }
        }
    }
    UNROLL_TAPS for (int ky = 0; ky < TAPS_Y; ky++) {
        UNROLL_TAPS for (int kx = 0; kx < TAPS_X; kx++) STORE(sums[ky * TAPS_X + kx])
    }
    END
}
