// Part of gemm.cl: copies the tile's rows of a, as floats, for this block of k. They are contiguous along k, or else
// across the rows, in runs of a_run.

FLOATS copied[MAX_K * ((TILE_ROWS + W - 1) / W)];
const idx along = top - QUOTIENT(top, a_run) * a_run;
if (A_ALONG_K) NO_UNROLL for (idx k = 0; k < steps; k += W) {
    EACH_ROW(TILE_ROWS) *(FLOATS *)&COPIED(r, k) = LOAD_A(ROW_OF(r) + A_K(k0 + k), LEAST(steps - k, W));
} else if (along + COPIED_ROWS <= a_run) NO_UNROLL for (idx k = 0, corner = A_ROW(top); k < steps; k++) {
    const idx at = corner + A_K(k0 + k);
    EACH_VECTOR(COPIED_ROWS / W) *(FLOATS *)&COPIED(v * W, k) = LOAD_A(at + v * W, W);
    PREFETCH(a + at + LINE_FLOATS);
} else NO_UNROLL for (idx k = 0; k < steps; k++) {
    EACH_ROW(TILE_ROWS) COPIED(r, k) = JOIN(JOIN(load_, A_TYPE), _1)(a + ROW_OF(r) + A_K(k0 + k));
}
