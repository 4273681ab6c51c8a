// result[batch, row, col] = the sum over k of a[batch, row, k] * b[batch, k, col], followed by EPILOGUE.
//
// A work-group has DOWN x ACROSS work-items, each with ITEM_ROWS x ITEM_COLS sums in registers. Local memory holds
// two tiles of each operand, so that a round can read one while it fills the other, and needs one barrier.
//
// Takes:
//   DOWN, ACROSS, ITEM_ROWS, ITEM_COLS: as above
//   INTEGER, [DOT]: whether the sums are integers; (sum, a, b) adds the products of each word's bytes

#define A_SIDE (DOWN * ITEM_ROWS)
#define B_SIDE (ACROSS * ITEM_COLS)
#define RUN(X) 1
#include "gpu/operands.cl"

#define PITCH(X) (X##_SIDE + 4)  // keeps a transposing write off a single memory bank
#define A_START 0
#define B_START (TILE_K * PITCH(A))
#define BOTH_TILES (TILE_K * (PITCH(A) + PITCH(B)))
#define ELEMENT(X, tiles, k, at) (tiles)[X##_START + (k) * PITCH(X) + (at)]
#define FOUR_AT(X, tiles, k, at) (*(__local float4 *)&ELEMENT(X, tiles, k, at))
#define STAGE(X) \
    EACH_PIECE(X) { \
        if (X##_ALONG_K) { \
            ELEMENT(X, filling, STEP_OF(X), ROW_OF(X)) = X##_held[n].x; \
            ELEMENT(X, filling, STEP_OF(X) + 1, ROW_OF(X)) = X##_held[n].y; \
            ELEMENT(X, filling, STEP_OF(X) + 2, ROW_OF(X)) = X##_held[n].z; \
            ELEMENT(X, filling, STEP_OF(X) + 3, ROW_OF(X)) = X##_held[n].w; \
        } else { \
            FOUR_AT(X, filling, STEP_OF(X), ROW_OF(X)) = X##_held[n]; \
        } \
    }

#define COL_VECTORS (ITEM_COLS / 4)
#define SUMS (ITEM_ROWS * COL_VECTORS)
#define ROOM (2 * BOTH_TILES / 4 / GROUP_SIZE)  // for each work-item, in vectors
#define PARKED (ROOM >= SUMS ? SUMS : ROOM >= 8 ? 8 : ROOM >= 4 ? 4 : ROOM >= 2 ? 2 : 1)

#ifdef DOT  // each element is a word of bytes
#define MULTIPLY_ADD(s, factor, line) EACH(i, 4) DOT(totals[s][i], as_int(factor), as_int(LANE(line, i)))
#define LANE(vector, i) (i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w)
#else
#define MULTIPLY_ADD(s, factor, line) sums[s] += factor * line;
#endif

KERNEL {
    __local float4 memory[2 * BOTH_TILES / 4];
    BEGIN
    PLACE_TILE
    const int across = worker % ACROSS * 4, down = worker / ACROSS * 4;
    float4 sums[SUMS];
    EACH(s, SUMS) sums[s] = 0;
#ifdef DOT
    int totals[SUMS][4];
    EACH(s, SUMS) EACH(i, 4) totals[s][i] = 0;
#elif INTEGER  // a round's sums are exact in float32, and then join these
    int4 totals[SUMS];
    EACH(s, SUMS) totals[s] = 0;
#endif

    // A round fetches the steps from k0 on, multiplies those before, and then stages what it has fetched.
    NO_UNROLL for (idx k0 = k_first, turn = 0; k0 < k_end + TILE_K; k0 += TILE_K, turn ^= BOTH_TILES) {
        __local float *filling = (__local float *)memory + turn, *filled = (__local float *)memory + (turn ^ BOTH_TILES);
        FETCH(A, 0)
        FETCH(B, 0)
        if (k0 > k_first) UNROLL_ON_A_GPU for (int k = 0; k < TILE_K; k++) EACH(r, ITEM_ROWS / 4) {
            const float4 factors = FOUR_AT(A, filled, k, r * 4 * DOWN + down);
            EACH(c, COL_VECTORS) {
                const float4 line = FOUR_AT(B, filled, k, c * 4 * ACROSS + across);
                MULTIPLY_ADD(4 * r * COL_VECTORS + c, factors.x, line)
                MULTIPLY_ADD((4 * r + 1) * COL_VECTORS + c, factors.y, line)
                MULTIPLY_ADD((4 * r + 2) * COL_VECTORS + c, factors.z, line)
                MULTIPLY_ADD((4 * r + 3) * COL_VECTORS + c, factors.w, line)
            }
        }
#if INTEGER && !defined(DOT)
        EACH(s, SUMS) totals[s] += CONVERT(int4, sums[s]), sums[s] = 0;
#endif
        STAGE(A)
        STAGE(B)
        barrier(CLK_LOCAL_MEM_FENCE);
    }

#ifdef DOT
    EACH(s, SUMS) sums[s] = as_float4(FOUR_OF(int, totals[s]));
#elif INTEGER
    EACH(s, SUMS) sums[s] = as_float4(totals[s]);
#endif
#if INTEGER
#define TYPED(sum) CONVERT(ROOT_TYPE, as_int4(sum))
#else
#define TYPED(sum) (sum)
#endif
    // Registers cannot be indexed at run time. The sums wait in local memory, so that the epilogue is compiled once.
    NO_UNROLL for (int done = 0; done < SUMS; done += PARKED) {
        EACH(s, PARKED) memory[s * GROUP_SIZE + worker] = sums[s];
        EACH(s, SUMS - PARKED) sums[s] = sums[s + PARKED];
        NO_UNROLL for (uint s = done; s < done + PARKED; s++) {
            const idx r = s / COL_VECTORS, row = A_first + r / 4 * 4 * DOWN + down + r % 4;
            const idx col = B_first + s % COL_VECTORS * 4 * ACROSS + across;
            FINISH(TYPED(memory[(s - done) * GROUP_SIZE + worker]))
        }
    }
    END
}
