// What attention and its gradients share on matrix units. Each warp owns the rows of one unit. They are the operand, A
// or B, whose fragments lie as the sums do, so that a round's scores become the next matmul's operand in their registers.
// The other rows of a round pass through local memory: as ROWS for the scores, and TURNED for the matmul that follows.
//
// Takes:
//   WARPS, ROUND, CHUNK: the warps of a group, the other rows of a round, and how many of a tile's rows load at once
//   FEATURES: those of a key or a value, filled with zeros to whole chunks
//   PIECE: the elements that load at once
//   PARKED: how many of the own operands wait in local memory, for lack of registers
//   Q_BYTES, K_BYTES, V_BYTES: of an element, which is a float or has the unit's type

#define MANY_REGISTERS 1
#include "gpu/attention_groups.cl"
#include "gpu/pieces.cl"
#include "gpu/matrix_units.cl"
#include "gpu/fragments.cl"

// A lane has the sums of HELD own rows. So have the lanes whose numbers differ in the bits from NEAREST below FARTHEST.
#if defined(NVIDIA)
#define OWN_IS_A 1
#define HELD 2
#define OWN_AT(r) SUM_ROW(lane, 2 * (r))
#define OTHER_AT(e) SUM_COL(lane, e)
#define NEAREST 1
#define FARTHEST 4
#define MULTIPLY_CHUNK(sums, own, other) MULTIPLY_ALL(sums, own, 1, other, UNITS(CHUNK))
#define SCRATCH_FOR_UNITS SIMULATION_SCRATCH(WARPS, UNIT_M, CHUNK)
#else
#define OWN_IS_A 0
#define HELD 1
#define OWN_AT(r) SUM_COL(lane, 0)
#define OTHER_AT(e) SUM_ROW(lane, e)
#define NEAREST UNIT_N
#define FARTHEST SUBGROUP
#define MULTIPLY_CHUNK(sums, own, other) MULTIPLY_ALL(sums, other, UNITS(CHUNK), own, 1)
#define SCRATCH_FOR_UNITS SIMULATION_SCRATCH(WARPS, CHUNK, UNIT_N)
#endif

#define SIDE (WARPS * UNIT_SIDE(OWN))
#define ROWS_IS_A (!OWN_IS_A)
#define ROWS_ALONG_K 1
#define ROWS_SIDE ROUND
#define ROWS_DEPTH FEATURES
#define TURNED_IS_A ROWS_IS_A
#define TURNED_ALONG_K 0
#define TURNED_SIDE FEATURES
#define TURNED_DEPTH ROUND

#define UNITS(count) ((count) / UNIT_SIDE(ROWS))
#define DECLARE_SUMS(sums, count) UNIT_SUMS sums[UNITS(count)]; EACH(u, UNITS(count)) sums[u] = 0;
// The sum (u, e) is that of the lane's own row `r`, and of `other` among the round's rows or the features.
#define EACH_SUM(count, STATEMENTS) EACH(u, UNITS(count)) EACH(e, SUM_ELEMENTS) { \
        const int r = e * HELD / SUM_ELEMENTS, other = u * UNIT_SIDE(ROWS) + OTHER_AT(e); \
        STATEMENTS \
    }

#if SIMULATED
#define SCRATCH_FOR_EXCHANGE __local uint exchanged[GROUP_SIZE];
#define EXCHANGE(word, span) { exchanged[worker] = word; SYNC word = exchanged[worker ^ (span)]; SYNC }
#elif defined(NVIDIA)
#define SCRATCH_FOR_EXCHANGE
#define EXCHANGE(word, span) __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(word) : "r"(span));
#elif defined(AMD)
#define SCRATCH_FOR_EXCHANGE
#define EXCHANGE(word, span) word = __builtin_amdgcn_ds_bpermute((lane ^ (span)) * 4, word);
#else  // each of Intel's lanes has a whole row
#define SCRATCH_FOR_EXCHANGE
#define EXCHANGE(word, span)
#endif
#define ACROSS_THE_ROW(values, COMBINE) EACH_STEP(r, HELD) EACH_STEP(bit, FARTHEST / NEAREST / 2) { \
        uint word = as_uint(values[r]); \
        EXCHANGE(word, NEAREST << bit) \
        values[r] = COMBINE(values[r], as_float(word)); \
    }

#define PIECE_AT(X, from) (X##_BYTES == 2 ? *(__global const uint4 *)(from) \
    : MEASURED_WORDS((float8)(((__global const float4 *)(from))[0], ((__global const float4 *)(from))[1])))
#define WORD_AT(X, from) (X##_BYTES == 2 ? *(__global const uint *)(from) \
    : MEASURED_WORDS((*(__global const float2 *)(from)).xyxyxyxy).x)

// Rows past the span repeat its last, and no own row sees them.
#define STAGE_ROUND(TILE, tile, X, DIM) STAGE(TILE, tile, DIM == FEATURES || IN_LINE(TILE) < DIM \
    ? PIECE_AT(X, ROW(X, OTHER_HEAD, LEAST(other0 + LINE(TILE), span.y - 1)) + IN_LINE(TILE)) : (uint4)0, X##_BYTES > 2)

// The own operands are numbered 0 and 1. A lane that repeats another's fragments parks none.
#define OWN_WORDS (FEATURES / UNIT_K * WORDS(OWN))
#define PARKING_LANES (GROUP_SIZE / COPIES)
#define PARKING(number, w) \
    parked[((number) * OWN_WORDS + (w)) / 2 * PARKING_LANES + warp * (SUBGROUP / COPIES) + lane % (SUBGROUP / COPIES)]
#define LOAD_OWN(number, X, DIM) \
    uint own_##number[OWN_WORDS]; \
    EACH(w, OWN_WORDS) { \
        const int e = w % WORDS(OWN) * 2, feature = w / WORDS(OWN) * UNIT_K + STEP_AT(OWN, lane, e); \
        const idx row = LEAST(top + warp * UNIT_SIDE(OWN) + SIDE_AT(OWN, lane, e), OWN_COUNT - 1); \
        own_##number[w] = DIM == FEATURES || feature < DIM ? WORD_AT(X, ROW(X, OWN_HEAD, row) + feature) : 0; \
        if (number < PARKED && w % 2 && lane < SUBGROUP / COPIES) PARKING(number, w - 1) = (uint2)(own_##number[w - 1], own_##number[w]); \
    }

// Declares `sums`: the own rows times the round's.
#define OWN_TIMES_ROWS(sums, number, tile) \
    DECLARE_SUMS(sums, ROUND) \
    EACH_STEP(step, FEATURES / UNIT_K) { \
        uint own[WORDS(OWN)]; \
        EACH(w, WORDS(OWN)) own[w] = number >= PARKED ? own_##number[step * WORDS(OWN) + w] \
            : w % 2 ? PARKING(number, step * WORDS(OWN) + w - 1).y : PARKING(number, step * WORDS(OWN) + w).x; \
        TIMES_TILE(sums, own, ROWS, tile) \
    }
#define TIMES_TILE(sums, own, TILE, tile) \
    EACH_STEP(chunk, TILE##_SIDE / CHUNK) { \
        uint words[UNITS(CHUNK) * WORDS(TILE)]; \
        LOAD_FRAGMENTS(TILE, words, (tile) + PLACE(TILE, chunk * CHUNK, step * UNIT_K), UNITS(CHUNK)) \
        MULTIPLY_CHUNK(sums + chunk * UNITS(CHUNK), own, words) \
        if (chunk % 4 == 3) { IN_ORDER } \
    } \
    IN_ORDER

// RDNA 3 leaves the even rows of the sums in one half of the wave and the odd in the other, but wants all in both.
#if COPIES == 2
#define COMPLETE(own) for (int w = 3; w >= 0; w--) { \
        uint word = own[w]; \
        EXCHANGE(word, 16) \
        const uint even = lane < 16 ? own[w] : word, odd = lane < 16 ? word : own[w]; \
        own[2 * w] = PAIR(even, odd, 0); \
        own[2 * w + 1] = PAIR(even, odd, 1); \
    }
#else
#define COMPLETE(own)
#endif
// `sums` gain the weights, which lie as scores do, times the round's rows.
#define WEIGHTS_TIMES_ROWS(sums, weights, tile) EACH_STEP(step, ROUND / UNIT_K) { \
        uint own[WORDS(OWN)]; \
        EACH(w, WORDS(OWN) / COPIES / 2) { \
            const int u = step * UNITS(UNIT_K) + 4 * w / SUM_ELEMENTS, e = 4 * w % SUM_ELEMENTS; \
            const uint2 rounded = ROUNDED(FOUR_OF(float, &SUM(weights, u, e))); \
            own[2 * w] = rounded.x; \
            own[2 * w + 1] = rounded.y; \
        } \
        COMPLETE(own) \
        TIMES_TILE(sums, own, TURNED, tile) \
    }

// Scales a sum, and adds its bias.
#define MAKE_SCORE(scores) { \
        const idx others = LEAST(other0 + other, span.y - 1); \
        const idx place = OWNS_KEYS ? others : own_rows[r], key = OWNS_KEYS ? own_rows[r] : others; \
        const float bias = BIAS_HERE, product = SUM(scores, u, e) * SCALE; \
        SUM(scores, u, e) = !HAS_BIAS ? product : BIAS_MASKS && bias == -INFINITY ? bias : product + bias; \
    }
#define FINITE_MAX(row_max) ((row_max) == -INFINITY ? 0 : (row_max))

// For own queries: the first key that each sees, and how many.
#define FIND_VISIBLE \
    idx first_key[HELD]; \
    uint visible[HELD]; \
    EACH(r, HELD) { \
        const idx place = own_rows[r]; \
        first_key[r] = max((idx)FIRST, 0); \
        visible[r] = max(min((idx)END_KEY, key_count), first_key[r]) - first_key[r]; \
    }
#define MAKE_QUERIES_SCORES(scores) \
    EACH_SUM(ROUND, MAKE_SCORE(scores)) \
    int is_at_edge = 0; \
    EACH(r, HELD) is_at_edge |= other0 < first_key[r] || other0 + ROUND > first_key[r] + (idx)visible[r]; \
    if (is_at_edge) EACH_SUM(ROUND, if ((uint)(other0 - first_key[r]) + other >= visible[r]) SUM(scores, u, e) = -INFINITY;)

// A lane's sums are scattered. They pass through local memory, a chunk at a time, to leave as whole vectors.
#define SLAB_PITCH (CHUNK + 4)
#define STORE_SUMS(X, sums, FACTOR, DIM, shift) EACH_STEP(chunk, FEATURES / CHUNK) { \
        __local float *slab = (__local float *)memory; \
        SYNC \
        EACH_SUM(CHUNK, \
            slab[(warp * UNIT_SIDE(OWN) + OWN_AT(r)) * SLAB_PITCH + other] = SUM(sums, chunk * UNITS(CHUNK) + u, e) * (FACTOR);) \
        SYNC \
        NO_UNROLL for (uint at = 4 * worker; at < SIDE * CHUNK; at += 4 * GROUP_SIZE) { \
            const idx row = top + at / CHUNK, feature = chunk * CHUNK + at % CHUNK; \
            const float4 four = *(__local float4 *)&slab[at / CHUNK * SLAB_PITCH + at % CHUNK]; \
            if (row < OWN_COUNT && feature < DIM) \
                JOIN(store_, JOIN(X##_TYPE, _4))(ROW(X, OWN_HEAD, row) + (shift) + feature, 1, 4, four); \
        } \
    }

// The memory serves in turn for the spans, the tiles and the results.
#define START_WARP(TILES_SIZE) \
    __local uint4 memory[HIGHER((TILES_SIZE) / PIECE + PARKED * SIDE * FEATURES / PIECE, SIDE * SLAB_PITCH / 4)]; \
    SCRATCH_FOR_UNITS \
    SCRATCH_FOR_EXCHANGE \
    BEGIN \
    const uint worker = (uint)get_local_id(0) % GROUP_SIZE, lane = worker % SUBGROUP, warp = WARP_OF(worker); \
    __local ushort *tiles = (__local ushort *)memory; \
    __local uint2 *parked = (__local uint2 *)(tiles + (TILES_SIZE)); \
    __local int2 *reach = (__local int2 *)memory; \
    START_GROUP \
    SYNC \
    float4 sizes = 0; \
    idx own_rows[HELD]; \
    EACH(r, HELD) own_rows[r] = LEAST(top + warp * UNIT_SIDE(OWN) + OWN_AT(r), OWN_COUNT - 1);
