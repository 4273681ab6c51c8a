// Tiles in local memory, laid out so that a matrix unit's fragments load in few instructions. Beside the macros that
// pieces.cl reads, a tile X has X_IS_A, which tells the operand of the unit that it serves as.
//
// Takes:
//   HAS_LDMATRIX: whether NVIDIA's instruction loads the fragments

#if PER_WORD == 1
#define TILE_TYPE uint
#define AS_WORDS(held) ROUNDED(held)
#define MEASURED_WORDS AS_WORDS
#else
#define TILE_TYPE ushort
#define AS_WORDS(held) (uint4)(ROUNDED((held).lo), ROUNDED((held).hi))
// `sizes` keeps the largest that was rounded, unless nothing reads it.
#define MEASURED_WORDS(held) (sizes = fmax(fmax(sizes, fabs((held).lo)), fabs((held).hi)), AS_WORDS(held))
#endif

#define UNIT_SIDE(X) (X##_IS_A ? UNIT_M : UNIT_N)
#define ELEMENTS(X) (X##_IS_A ? A_ELEMENTS : B_ELEMENTS)
#define WORDS(X) (ELEMENTS(X) / PER_WORD)
#define SIDE_AT(X, l, e) (X##_IS_A ? A_SIDE_OF(l, e) : B_SIDE_OF(l, e))
#define STEP_AT(X, l, e) (X##_IS_A ? A_STEP_OF(l, e) : B_STEP_OF(l, e))

// A lane's words hold neighbours along K. Where lines run across K, and no instruction transposes them, RUN(X) pieces
// are transposed in registers, and in local memory each block of TOGETHER(X) lines by 8 elements lies transposed.
// Intel's block read serves where a fragment's lanes lie side by side, and such a tile is cut into bands.
#if defined(INTEL)
#define TRANSPOSED_RUN(X) (X##_IS_A && SUBGROUP == 16 ? 1 : 2)
#define TOGETHER RUN
#define IS_BLOCK_READ(X) (X##_IS_A == X##_ALONG_K)
#elif defined(AMD)
#define TRANSPOSED_RUN(X) (PIECES(X) >= 4 * GROUP_SIZE ? 4 : 2)
#define TOGETHER(X) LEAST(A_ELEMENTS, 8)
#define IS_BLOCK_READ(X) 0
#else
#define TRANSPOSED_RUN(X) (HAS_LDMATRIX || PER_WORD == 1 ? 1 : 2)
#define TOGETHER RUN
#define IS_BLOCK_READ(X) 0
#endif
#define RUN(X) (X##_ALONG_K ? 1 : TRANSPOSED_RUN(X))

// The spare elements of each line or band spread its neighbours over the memory banks.
#define PITCH(X) (X##_ALONG_K ? X##_DEPTH + PIECE : X##_SIDE + (TOGETHER(X) == 4 ? 16 : 8))
#define BAND(X) (X##_ALONG_K ? X##_SIDE * UNIT_K + 16 : X##_DEPTH * UNIT_N + 16)
#define TILE_SIZE(X) (IS_BLOCK_READ(X) \
    ? BAND(X) * (X##_ALONG_K ? X##_DEPTH / UNIT_K : X##_SIDE / UNIT_N) : PITCH(X) * (X##_ALONG_K ? X##_SIDE : X##_DEPTH))
#define IN_BLOCKS(steps, pitch, at, k) \
    (((k) / steps * steps + (at) % 8 * steps / 8) * pitch + (at) / 8 * 8 + (at) * steps % 8 + (k) % steps)
#define IN_LINES(X, at, k) \
    (X##_ALONG_K ? (at) * PITCH(X) + (k) : RUN(X) == 1 ? (k) * PITCH(X) + (at) : IN_BLOCKS(TOGETHER(X), PITCH(X), at, k))
#define IN_BANDS(X, at, k) (X##_ALONG_K ? (k) / UNIT_K * BAND(X) + (at) * UNIT_K + (k) % UNIT_K \
    : (at) / UNIT_N * BAND(X) + ((k) / 2 * UNIT_N + (at) % UNIT_N) * 2 + (k) % 2)
// Each bit of `at` and of `k` adds its own distance. So places may be summed, which leaves the compiler constants.
#define PLACE(X, at, k) (IS_BLOCK_READ(X) ? IN_BANDS(X, (uint)(at), (uint)(k)) : IN_LINES(X, (uint)(at), (uint)(k)))

#define WORD_OF(piece, i) ((i) == 0 ? (piece).x : (i) == 1 ? (piece).y : (i) == 2 ? (piece).z : (piece).w)

// WORDS_OF_PIECE is an expression in `n`. If it IS_ROUNDING, plain pairs let the compiler round straight into them.
#define HALF_OF(word, upper) ((upper) ? as_ushort2(word).y : as_ushort2(word).x)
#define PLAIN_PAIR(low, high, upper) as_uint((ushort2)(HALF_OF(low, upper), HALF_OF(high, upper)))
#define STAGE(X, tile, WORDS_OF_PIECE, IS_ROUNDING) { \
        uint4 pieces[SHARE(X)]; \
        EACH_PIECE(X) pieces[n] = WORDS_OF_PIECE; \
        EACH_PIECE(X) { \
            const int in_run = n % RUN(X); \
            __local TILE_TYPE *to = (tile) + PLACE(X, ROW_OF(X), STEP_OF(X) - in_run) + PLACE(X, in_run * 8 / RUN(X), 0); \
            uint words[4]; \
            EACH(w, 4) { \
                const int at = (8 * in_run + 2 * w) / RUN(X), line = n - in_run + 2 * w % RUN(X); \
                words[w] = RUN(X) == 1 ? WORD_OF(pieces[n], w) \
                    : IS_ROUNDING && !IS_BF16 ? PLAIN_PAIR(WORD_OF(pieces[line], at / 2), WORD_OF(pieces[line + 1], at / 2), at % 2) \
                    : PAIR(WORD_OF(pieces[line], at / 2), WORD_OF(pieces[line + 1], at / 2), at % 2); \
            } \
            if (RUN(X) == 1 || RUN(X) == TOGETHER(X)) *(__local uint4 *)to = FOUR_OF(uint, words); \
            else if (RUN(X) == 4) EACH(at, 2) *(__local uint2 *)(to + PLACE(X, at, 0)) = (uint2)(words[2 * at], words[2 * at + 1]); \
            else EACH(at, 4) *(__local uint *)(to + PLACE(X, at, 0)) = words[at]; \
        } \
    }

// From a fragment's corner to the element e of the lane l.
#define INSIDE(X, l, e) (PLACE(X, SIDE_AT(X, l, 0), STEP_AT(X, l, 0)) + PLACE(X, SIDE_AT(X, 0, e), STEP_AT(X, 0, e)))
#define LIE_TOGETHER(X, count) (WORDS(X) >= count && INSIDE(X, 0, (count - 1) * PER_WORD) == (count - 1) * PER_WORD \
    && INSIDE(X, 0, PER_WORD) == PER_WORD)
#define LOAD_WORDS(X, into, corner) EACH(w, WORDS(X)) { \
        const int count = LIE_TOGETHER(X, 4) ? 4 : LIE_TOGETHER(X, 2) ? 2 : 1; \
        __local const TILE_TYPE *from = (corner) + INSIDE(X, lane, w / count * count * PER_WORD); \
        (into)[w] = count == 4 ? WORD_OF(*(__local const uint4 *)from, w % 4) \
            : count == 2 ? (w % 2 ? (*(__local const uint2 *)from).y : (*(__local const uint2 *)from).x) \
            : *(__local const uint *)from; \
    }

// ldmatrix loads four words for each lane, each from a block of eight lines. It can transpose only 16-bit elements.
#define BLOCK_LINE(X, corner, l) ((corner) + PLACE(X, (l) / 8 / WORDS(X) * UNIT_SIDE(X), 0) \
    + INSIDE(X, 0, (l) / 8 % WORDS(X) * PER_WORD) + (l) % 8 * PITCH(X))

#if SIMULATED
#include "gpu/simulation.cl"
#else
#define SIMULATION_SCRATCH(WARPS, ROWS, COLS)
#define EACH_STEP EACH
#define MULTIPLY_ALL(sums, a, a_units, b, b_units) EACH(i, a_units) EACH(j, b_units) \
    MULTIPLY((sums)[i * (b_units) + j], (a) + i * A_ELEMENTS / PER_WORD, (b) + j * B_ELEMENTS / PER_WORD)
#define LDMATRIX(FORM, into, line) \
    __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
        : "=r"((into)[0]), "=r"((into)[1]), "=r"((into)[2]), "=r"((into)[3]) : "l"(line) : "memory");
#define LOAD_BLOCKS(X, into, corner) \
    if (X##_ALONG_K) { LDMATRIX("", into, BLOCK_LINE(X, corner, lane)) } \
    else { LDMATRIX(".trans", into, BLOCK_LINE(X, corner, lane)) }
#define BLOCK_READ_WORDS(corner) intel_sub_group_block_read8((__local const uint *)(corner))
#define BLOCK_READ_HALVES(corner) intel_sub_group_block_read_us8(corner)
#endif

// Loads the words of `count` fragments, which lie side by side from `corner` on.
#define CORNER(X, corner, unit) ((corner) + PLACE(X, (unit) * UNIT_SIDE(X), 0))
#if HAS_LDMATRIX
#define LOAD_FRAGMENTS(X, into, corner, count) \
    if (X##_ALONG_K || PER_WORD == 2) { \
        EACH(c, (count) * WORDS(X) / 4) { LOAD_BLOCKS(X, (into) + 4 * c, CORNER(X, corner, 4 * c / WORDS(X))) } \
    } else EACH(unit, count) LOAD_WORDS(X, (into) + unit * WORDS(X), CORNER(X, corner, unit))
#elif defined(INTEL)
#define LOAD_FRAGMENTS(X, into, corner, count) EACH(unit, count) { \
        if (!IS_BLOCK_READ(X)) { \
            LOAD_WORDS(X, (into) + unit * WORDS(X), CORNER(X, corner, unit)) \
        } else if (WORDS(X) == 8) { \
            const uint8 read = BLOCK_READ_WORDS(CORNER(X, corner, unit)); \
            SET_FOUR((into) + unit * WORDS(X), read.lo), SET_FOUR((into) + unit * WORDS(X) + 4, read.hi); \
        } else { \
            const uint4 read = as_uint4(BLOCK_READ_HALVES(CORNER(X, corner, unit))); \
            SET_FOUR((into) + unit * WORDS(X), read); \
        } \
    }
#else
#define LOAD_FRAGMENTS(X, into, corner, count) \
    EACH(unit, count) LOAD_WORDS(X, (into) + unit * WORDS(X), CORNER(X, corner, unit))
#endif
