// Slides a window over up to three spatial axes, each channel on its own: depthwise convolution, pooling and padding.
//
// For each result pixel (image, z, y, x) it runs START, then TAP for each tap (kz, ky, kx) whose source pixel
// (sz, sy, sx) exists, then FINISH. With TRANSPOSED, the sources are the windows that cover the pixel, which gives the
// gradients as sums without atomics. Lanes run along the channels.
//
// Takes:
//   TAPS_Z, TAPS_Y, TAPS_X, STRIDE_Z, STRIDE_Y, STRIDE_X, DILATION_Z, DILATION_Y, DILATION_X: the window
//   UNROLL_TAPS: UNROLL or NO_UNROLL
//   WHOLE_VECTORS: whether W divides the number of columns
//   TRANSPOSED, START, TAP, FINISH: as above

#if TRANSPOSED
#define REACH(at, k, AXIS) (at + pad_##AXIS - (k) * DILATION_##AXIS)
#define SOURCE(at, k, AXIS) ((idx)((uint)REACH(at, k, AXIS) / STRIDE_##AXIS))
#define EXISTS(at, k, AXIS) \
    ((uint)REACH(at, k, AXIS) < (uint)(source_##AXIS * STRIDE_##AXIS) && (uint)REACH(at, k, AXIS) % STRIDE_##AXIS == 0)
#define STEP(AXIS) (DILATION_##AXIS == 1 ? STRIDE_##AXIS : 1)  // between the taps that can reach one pixel
#else
#define STEP(AXIS) 1
#define SOURCE(at, k, AXIS) (at * STRIDE_##AXIS + (k) * DILATION_##AXIS - pad_##AXIS)
#define EXISTS(at, k, AXIS) ((uint)SOURCE(at, k, AXIS) < (uint)source_##AXIS)
#endif

#define ALL_EXIST(at, AXIS) (EXISTS(at, 0, AXIS) && EXISTS(at, TAPS_##AXIS - 1, AXIS))
#define ALWAYS(at, k, AXIS) 1

#define TURNS(AXIS) ((TAPS_##AXIS + STEP(AXIS) - 1) / STEP(AXIS))
#define TAKE_TAP(k, turn, at, AXIS, TEST) \
    const int k = (uint)(at + pad_##AXIS) % STEP(AXIS) + turn * STEP(AXIS); \
    if (k >= TAPS_##AXIS || !TEST(at, k, AXIS)) continue;

#define EACH_VECTOR(TEST) \
    NO_UNROLL for (idx col = col_at * col_block; col < col_end; col += W) { \
        const int lanes = WHOLE_VECTORS ? W : LEAST(col_end - col, W); \
        START \
        for (int nz = 0; nz < TURNS(Z); nz++) { \
            TAKE_TAP(kz, nz, z, Z, TEST) \
            UNROLL_TAPS for (int ny = 0; ny < TURNS(Y); ny++) { \
                TAKE_TAP(ky, ny, y, Y, TEST) \
                UNROLL_TAPS for (int nx = 0; nx < TURNS(X); nx++) { \
                    TAKE_TAP(kx, nx, x, X, TEST) \
                    const idx sz = SOURCE(z, kz, Z), sy = SOURCE(y, ky, Y), sx = SOURCE(x, kx, X); \
                    const float tap = (kz * TAPS_Y + ky) * TAPS_X + kx; \
                    TAP \
                } \
            } \
        } \
        FINISH \
    }

KERNEL {
    BEGIN
    idx image = ITEM;
    if (image >= items) return;
    PEEL(col_at, image, BLOCKS(col_count, col_block));
    PEEL(x_at, image, BLOCKS(x_count, x_block));
    PEEL(y, image, y_count);
    PEEL(z, image, z_count);
    const idx x_end = LEAST((x_at + 1) * x_block, x_count), col_end = LEAST((col_at + 1) * col_block, col_count);

    NO_UNROLL for (idx x = x_at * x_block; x < x_end; x++) {
#if W > 1 && !TRANSPOSED
        if (ALL_EXIST(z, Z) && ALL_EXIST(y, Y) && ALL_EXIST(x, X)) {
            EACH_VECTOR(ALWAYS)
            continue;
        }
#endif
        EACH_VECTOR(EXISTS)
    }
    END
}
