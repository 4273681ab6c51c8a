// The GEMM of gemm.cl on matrix units. A work-group has DOWN x ACROSS sub-groups, or warps, each with WARP_ROWS x
// WARP_COLS sums. Operands are rounded on their way into local memory, and keep the order that they have in global memory.
//
// Takes:
//   DOWN, ACROSS, WARP_ROWS, WARP_COLS: as above
//   A_AS_WORDS, B_AS_WORDS: round a piece (x) for the matrix unit
//   HAS_LDMATRIX: whether NVIDIA's instruction loads the fragments
//   CHECK_OPERANDS: reports a `largest` operand that float16 cannot hold

#define A_SIDE (DOWN * WARP_ROWS)
#define B_SIDE (ACROSS * WARP_COLS)
#include "gpu/operands.cl"
#include "gpu/matrix_units.cl"

#if PER_WORD == 1
#define TILE_TYPE uint
#define AS_WORDS(held) ROUNDED(held)
#define MEASURED_WORDS AS_WORDS
#else
#define TILE_TYPE ushort
#define AS_WORDS(held) (uint4)(ROUNDED((held).lo), ROUNDED((held).hi))
#define MEASURED_WORDS(held) (sizes = fmax(sizes, fmax(fabs((held).lo), fabs((held).hi))), AS_WORDS(held))
#endif

// The spare elements of each line spread a column over the memory banks.
#define PITCH(X) (X##_ALONG_K ? TILE_K + PIECE : X##_SIDE + 8)
#define TILE_SIZE(X) (PITCH(X) * (X##_ALONG_K ? X##_SIDE : TILE_K))
#define A_START 0
#define B_START TILE_SIZE(A)
#define BOTH_TILES (TILE_SIZE(A) + TILE_SIZE(B))
#define PLACE(X, tiles, at, k) ((tiles) + X##_START + (X##_ALONG_K ? (at) * PITCH(X) + (k) : (k) * PITCH(X) + (at)))
#define STAGE(X) EACH_PIECE(X) *(__local uint4 *)PLACE(X, filling, ROW_OF(X), STEP_OF(X)) = X##_AS_WORDS(X##_held[n]);

#define A_WARP_SIDE WARP_ROWS
#define B_WARP_SIDE WARP_COLS
#define UNITS(X) (X##_WARP_SIDE / X##_UNIT_SIDE)
#define FRAGMENT(X, unit, l, e, down, on) \
    PLACE(X, filled, X##_warp_first + (unit) * X##_UNIT_SIDE + X##_SIDE_OF(l, e) + (down), k + X##_STEP_OF(l, e) + (on))
#define HAS_PAIRS(X) (X##_ALONG_K && X##_STEP_OF(0, 1) == 1)
#define LOAD_WORDS(X) \
    EACH(unit, UNITS(X)) EACH(w, WORDS(X)) X##_words[unit * WORDS(X) + w] = PER_WORD == 1 || HAS_PAIRS(X) \
        ? *(__local const uint *)FRAGMENT(X, unit, lane, w * PER_WORD, 0, 0) \
        : *FRAGMENT(X, unit, lane, 2 * w, 0, 0) | (uint)*FRAGMENT(X, unit, lane, 2 * w + 1, 0, 0) << 16;

// ldmatrix loads four words for each lane, each from a block of eight lines. It can transpose only 16-bit elements.
#define BLOCK_LINE(X, first, l) \
    FRAGMENT(X, (first) / WORDS(X) + (l) / 8 / WORDS(X), 0, (l) / 8 % WORDS(X) * PER_WORD, \
        X##_ALONG_K ? (l) % 8 : 0, X##_ALONG_K ? 0 : (l) % 8)
#if SIMULATED
#include "gpu/simulation.cl"
#else
#define SIMULATION_SCRATCH
#define MULTIPLY_ALL EACH(i, UNITS(A)) EACH(j, UNITS(B)) MULTIPLY(sums[i][j], A_words + i * WORDS(A), B_words + j * WORDS(B))
#define LDMATRIX(FORM, into, line) \
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
        : "=r"((into)[0]), "=r"((into)[1]), "=r"((into)[2]), "=r"((into)[3]) : "l"(line) : "memory");
#define LOAD_BLOCKS(X, into, first) \
    if (X##_ALONG_K) { LDMATRIX("", into, BLOCK_LINE(X, first, lane)) } \
    else { LDMATRIX(".trans", into, BLOCK_LINE(X, first, lane)) }
#endif
#if HAS_LDMATRIX
#define LOAD_FRAGMENTS(X) \
    if (X##_ALONG_K || PER_WORD == 2) { EACH(c, UNITS(X) * WORDS(X) / 4) { LOAD_BLOCKS(X, X##_words + 4 * c, 4 * c) } } \
    else { LOAD_WORDS(X) }
#else
#define LOAD_FRAGMENTS LOAD_WORDS
#endif

#define SLAB_PITCH (WARP_COLS + 4)
#define TILE_VECTORS (2 * BOTH_TILES / PIECE)
#define SLAB_VECTORS (DOWN * ACROSS * UNIT_M * SLAB_PITCH / 4)

ON_SUBGROUPS KERNEL {
    __local uint4 memory[TILE_VECTORS > SLAB_VECTORS ? TILE_VECTORS : SLAB_VECTORS];
    SIMULATION_SCRATCH
    BEGIN
    PLACE_TILE
    const int lane = worker % SUBGROUP, warp = worker / SUBGROUP;
    const int A_warp_first = warp / ACROSS * WARP_ROWS, B_warp_first = warp % ACROSS * WARP_COLS;
    float4 sizes = 0;  // of the operands that are rounded here; the compiler drops them if nothing checks them
    float sums[UNITS(A)][UNITS(B)][SUM_ELEMENTS];
    EACH(i, UNITS(A)) EACH(j, UNITS(B)) EACH(e, SUM_ELEMENTS) sums[i][j][e] = 0;

    NO_UNROLL for (idx k0 = k_first, turn = 0; k0 < k_end + TILE_K; k0 += TILE_K, turn ^= BOTH_TILES) {
        __local TILE_TYPE *filling = (__local TILE_TYPE *)memory + turn;
        __local const TILE_TYPE *filled = (__local TILE_TYPE *)memory + (turn ^ BOTH_TILES);
        FETCH(A)
        FETCH(B)
        if (k0 > k_first) UNROLL_ON_A_GPU for (int k = 0; k < TILE_K; k += UNIT_K) {
            uint A_words[UNITS(A) * WORDS(A)], B_words[UNITS(B) * WORDS(B)];
            LOAD_FRAGMENTS(A)
            LOAD_FRAGMENTS(B)
            MULTIPLY_ALL
        }
        STAGE(A)
        STAGE(B)
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // A lane's sums are scattered. They pass through local memory, UNIT_M rows at a time, to leave as whole vectors.
    __local float *slab = (__local float *)memory + warp * UNIT_M * SLAB_PITCH;
    NO_UNROLL for (int top = 0; top < WARP_ROWS; top += UNIT_M) {
        EACH(j, UNITS(B)) EACH(e, SUM_ELEMENTS) {
            slab[SUM_ROW(lane, e) * SLAB_PITCH + j * UNIT_N + SUM_COL(lane, e)] = sums[0][j][e];
            EACH(i, UNITS(A) - 1) sums[i][j][e] = sums[i + 1][j][e];
        }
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
