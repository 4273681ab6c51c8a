// result[batch, row, col] = the sum over k of a[batch, row, k] * b[batch, k, col], followed by EPILOGUE.
//
// The offset macros are those of cpu/contract.cl, with B_ROW for b's columns, so that one piece of code stages both
// operands. A work-group of DOWN x ACROSS work-items holds TILE_DEPTH steps of them in local memory, and each work-item
// sums ITEM_ROWS x ITEM_COLS results in registers. The next steps are fetched into registers meanwhile.
//
// Memory moves in quads: four neighbours along whichever axis of an operand is contiguous. A quad is one vector load
// where the launcher has found all of them aligned.

#define A_SIDE (DOWN * ITEM_ROWS)
#define B_SIDE (ACROSS * ITEM_COLS)
#define PITCH(X) (X##_SIDE + 4)  // keeps a transposing write off a single memory bank
#define QUADS(X) (X##_SIDE * TILE_DEPTH / 4)
#define SHARE(X) ((QUADS(X) + GROUP_SIZE - 1) / GROUP_SIZE)

// Runs the statements for this work-item's quads of a tile; each starts at step k and position `at` along the side.
#define EACH_QUAD(X, STATEMENTS) \
    UNROLL for (int n = 0; n < SHARE(X); n++) { \
        const uint slot = worker + n * GROUP_SIZE; \
        const int k = X##_ALONG_DEPTH ? slot % (TILE_DEPTH / 4) * 4 : slot / (X##_SIDE / 4); \
        const int at = X##_ALONG_DEPTH ? slot / (TILE_DEPTH / 4) : slot % (X##_SIDE / 4) * 4; \
        if (QUADS(X) % GROUP_SIZE == 0 || slot < QUADS(X)) { STATEMENTS } \
    }
#define INSIDE(X, k, at) (k0 + (k) < k_end && X##_first + (at) < X##_count)
#define OFFSET(X, k, at) (X##_base + X##_ROW(X##_first + (at)) + X##_DEPTH(k0 + (k)))
#define LANE(X, k, at) (INSIDE(X, k, at) ? X##_ONE(OFFSET(X, k, at)) : 0)
#define FETCH(X) \
    EACH_QUAD(X, \
        float4 values = 0; \
        if (!X##_in_quads) { \
            NO_UNROLL for (int i = 0; i < 4; i++) \
                values = (float4)(values.yzw, X##_ALONG_DEPTH ? LANE(X, k + i, at) : LANE(X, k, at + i)); \
        } else if (INSIDE(X, k, at)) { \
            values = X##_FOUR(OFFSET(X, k, at)); \
        } \
        X##_held[n] = values;)
#define QUAD_AT(X, k, at) (*(__local float4 *)&X##_tile[(k) * PITCH(X) + (at)])
#define STAGE(X) \
    EACH_QUAD(X, \
        if (X##_ALONG_DEPTH) { \
            X##_tile[k * PITCH(X) + at] = X##_held[n].x; \
            X##_tile[(k + 1) * PITCH(X) + at] = X##_held[n].y; \
            X##_tile[(k + 2) * PITCH(X) + at] = X##_held[n].z; \
            X##_tile[(k + 3) * PITCH(X) + at] = X##_held[n].w; \
        } else { \
            QUAD_AT(X, k, at) = X##_held[n]; \
        })

#define COL_QUADS (ITEM_COLS / 4)
#define SUMS (ITEM_ROWS * COL_QUADS)

KERNEL {
    __local float A_tile[TILE_DEPTH * PITCH(A)] __attribute__((aligned(16)));
    __local float B_tile[TILE_DEPTH * PITCH(B)] __attribute__((aligned(16)));
    BEGIN
    const uint worker = get_local_id(0);
    const int across = worker % ACROSS, down = worker / ACROSS, lanes = 1;
    idx batch = get_group_id(0);
    PEEL(col_at, batch, BLOCKS(col_count, B_SIDE));
    PEEL(row_at, batch, BLOCKS(row_count, A_SIDE));
    PEEL(part, batch, parts);
    SPLIT_BATCH
    const idx A_first = row_at * A_SIDE, A_count = row_count, A_base = A_BATCH(batch);
    const idx B_first = col_at * B_SIDE, B_count = col_count, B_base = B_BATCH(batch);
    const idx k_first = part * part_depth, k_end = LEAST(k_first + part_depth, depth);

    float4 sums[SUMS], A_held[SHARE(A)], B_held[SHARE(B)];
    UNROLL for (int s = 0; s < SUMS; s++) sums[s] = 0;
#if WHOLE  // a round's sums are exact in float32, and then join these
    int4 totals[SUMS];
    UNROLL for (int s = 0; s < SUMS; s++) totals[s] = 0;
#endif
    // Each round fetches the steps from k0 on, multiplies those before, and then stages what it fetched.
    for (idx k0 = k_first; k0 < k_end + TILE_DEPTH; k0 += TILE_DEPTH) {
        FETCH(A)
        FETCH(B)
        if (k0 > k_first) {
            _Pragma("unroll 4") for (int k = 0; k < TILE_DEPTH; k++) {
                UNROLL for (int r = 0; r < ITEM_ROWS; r += 4) {
                    const float4 factors = QUAD_AT(A, k, r * DOWN + down * 4);
                    UNROLL for (int c = 0; c < COL_QUADS; c++) {
                        const float4 line = QUAD_AT(B, k, (c * ACROSS + across) * 4);
                        sums[r * COL_QUADS + c] += factors.x * line;
                        sums[(r + 1) * COL_QUADS + c] += factors.y * line;
                        sums[(r + 2) * COL_QUADS + c] += factors.z * line;
                        sums[(r + 3) * COL_QUADS + c] += factors.w * line;
                    }
                }
            }
        }
#if WHOLE
        UNROLL for (int s = 0; s < SUMS; s++) totals[s] += convert_int4(sums[s]), sums[s] = 0;
#endif
        barrier(CLK_LOCAL_MEM_FENCE);
        STAGE(A)
        STAGE(B)
        barrier(CLK_LOCAL_MEM_FENCE);
    }

#if WHOLE
    UNROLL for (int s = 0; s < SUMS; s++) sums[s] = as_float4(totals[s]);
#endif

    // The sums pass through one register, so that the epilogue is compiled once and no array is indexed at run time.
    NO_UNROLL for (int s = 0; s < SUMS; s++) {
        float4 values = sums[0];
        UNROLL for (int next = 1; next < SUMS; next++) sums[next - 1] = sums[next];
        const int r = s / COL_QUADS;
        const idx row = A_first + (r / 4 * DOWN + down) * 4 + r % 4;
        const idx col_first = B_first + (s % COL_QUADS * ACROSS + across) * 4;
        if (row >= row_count) continue;
        SPLIT_ROW
        NO_UNROLL for (idx col = col_first; col < LEAST(col_first + 4, col_count); col++) {
            const ANCHOR anchor = WHOLE ? (ANCHOR)as_int(values.x) : (ANCHOR)values.x;
            values = values.yzwx;
            EPILOGUE
        }
    }
    END
}
