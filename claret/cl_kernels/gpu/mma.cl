// The GEMM of gemm.cl on matrix units. A work-group has DOWN x ACROSS sub-groups, or warps, each with WARP_ROWS x
// WARP_COLS sums. Operands are rounded on their way into local memory.
//
// Takes:
//   DOWN, ACROSS, WARP_ROWS, WARP_COLS: as above
//   A_AS_WORDS, B_AS_WORDS: round a piece (x) for the matrix unit
//   CHECK_OPERANDS: reports a `largest` operand that float16 cannot hold

#define A_SIDE (DOWN * WARP_ROWS)
#define B_SIDE (ACROSS * WARP_COLS)
#define A_IS_A 1
#define B_IS_A 0
#define MANY_REGISTERS (WARP_ROWS * WARP_COLS / SUBGROUP > 32)
#include "gpu/operands.cl"
#include "gpu/matrix_units.cl"
#include "gpu/fragments.cl"

#define A_UNITS (WARP_ROWS / UNIT_M)
#define B_UNITS (WARP_COLS / UNIT_N)
#define BOTH_TILES (TILE_SIZE(A) + TILE_SIZE(B))
#define STAGE_BOTH(tiles) \
    STAGE(A, tiles, A_AS_WORDS(A_held[n]), (sizeof(A_HELD) > 16)) \
    STAGE(B, (tiles) + TILE_SIZE(A), B_AS_WORDS(B_held[n]), (sizeof(B_HELD) > 16))
// A's fragments pass by B's, which stay in registers.
#define AT_ONCE (SIMULATED || HAS_LDMATRIX ? A_UNITS : 2)
#define MULTIPLY_TILES(tiles) EACH_STEP(step, TILE_K / UNIT_K) { \
        uint A_words[AT_ONCE * WORDS(A)], B_words[B_UNITS * WORDS(B)]; \
        IN_ORDER \
        LOAD_FRAGMENTS(B, B_words, (tiles) + TILE_SIZE(A) + PLACE(B, B_warp_first, 0) + PLACE(B, 0, step * UNIT_K), B_UNITS) \
        EACH(turn_of_a, A_UNITS / AT_ONCE) { \
            const int first = turn_of_a * AT_ONCE; \
            LOAD_FRAGMENTS(A, A_words, (tiles) + PLACE(A, A_warp_first, 0) + PLACE(A, first * UNIT_M, step * UNIT_K), AT_ONCE) \
            MULTIPLY_ALL(sums + first * B_UNITS, A_words, AT_ONCE, B_words, B_UNITS) \
            IN_ORDER \
        } \
    }

#define SLAB_PITCH (WARP_COLS + 4)
#define TILE_VECTORS (2 * BOTH_TILES / PIECE)
#define SLAB_VECTORS (DOWN * ACROSS * UNIT_M * SLAB_PITCH / 4)

ON_SUBGROUPS KERNEL {
    __local uint4 memory[TILE_VECTORS > SLAB_VECTORS ? TILE_VECTORS : SLAB_VECTORS];
    SIMULATION_SCRATCH(DOWN * ACROSS, WARP_ROWS, WARP_COLS)
    BEGIN
    PLACE_TILE
    const uint lane = worker % SUBGROUP, warp = WARP_OF(worker);
    const uint A_warp_first = warp / ACROSS * WARP_ROWS, B_warp_first = warp % ACROSS * WARP_COLS;
    __local TILE_TYPE *tiles = (__local TILE_TYPE *)memory;
    float4 sizes = 0;
    UNIT_SUMS sums[A_UNITS * B_UNITS];
    EACH(s, A_UNITS * B_UNITS) sums[s] = 0;

    // The last tile goes first, so that the main loop need not test for the end of K.
    const idx k_last = k_first + QUOTIENT(max(k_end - k_first - 1, 0), TILE_K) * TILE_K;
    idx k0 = k_last;
    FETCH(A, 0)
    FETCH(B, 0)
    STAGE_BOTH(tiles)
    uint turn = 0;
    NO_UNROLL for (k0 = k_first; k0 < k_last; k0 += TILE_K) {
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(A, 1)
        FETCH(B, 1)
        MULTIPLY_TILES(tiles + turn)
        turn ^= BOTH_TILES;
        STAGE_BOTH(tiles + turn)
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    MULTIPLY_TILES(tiles + turn)
    barrier(CLK_LOCAL_MEM_FENCE);

    // A lane's sums are scattered. They pass through local memory, UNIT_M rows at a time, to leave as whole vectors.
    __local float *slab = (__local float *)memory + warp * UNIT_M * SLAB_PITCH;
    NO_UNROLL for (int top = 0; top < WARP_ROWS; top += UNIT_M) {
        EACH(j, B_UNITS) EACH(e, SUM_ELEMENTS)
            slab[SUM_ROW(lane, e) * SLAB_PITCH + j * UNIT_N + SUM_COL(lane, e)] = SUM(sums, j, e);
        EACH(s, (A_UNITS - 1) * B_UNITS) sums[s] = sums[s + B_UNITS];
        barrier(CLK_LOCAL_MEM_FENCE);
        NO_UNROLL for (uint at = lane * 4; at < UNIT_M * WARP_COLS; at += SUBGROUP * 4) {
            const idx row = A_first + A_warp_first + top + at / WARP_COLS, col = B_first + B_warp_first + at % WARP_COLS;
            FINISH(*(__local float4 *)&slab[at / WARP_COLS * SLAB_PITCH + at % WARP_COLS])
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    const int lanes = 1;
    const float largest = fmax(fmax(sizes.x, sizes.y), fmax(sizes.z, sizes.w));
    CHECK_OPERANDS
    END
}
