// What attention and its gradients share in float32. Each work-item has four of the group's own rows, in the lanes of its
// vectors, and OTHERS of a round's. Every matmul goes through local memory, SLICE steps at a time.
//
// Takes:
//   ACROSS: the work-items that have the same own rows

#include "gpu/attention_groups.cl"

#define SIDE 64
#define ROUND SIDE
#define OTHERS (ROUND / ACROSS)
#define SLICE 16
#define PITCH (SIDE / 4 + 1)  // in vectors; it keeps a transposing write off a single memory bank
#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define FEATURE_VECTORS(DIM) (((DIM) + 4 * ACROSS - 1) / (4 * ACROSS))  // for each work-item
#define COLUMN(c) ((c) / 4 * 4 * ACROSS + 4 * across + (c) % 4)  // of a work-item's sums
#define LANE(vector, i) ((i) == 0 ? (vector).x : (i) == 1 ? (vector).y : (i) == 2 ? (vector).z : (vector).w)
#define FINITE_MAX(row_max) ((row_max) == -INFINITY ? (float4)0 : (row_max))

#define PLACE_WORKER(zero) const int worker = get_local_id(0) + (zero), across = worker & ACROSS - 1, down = (uint)worker / ACROSS;
// The compiler cannot tell that this adds zero. It would keep every matmul's addresses in registers, and spill the sums.
#define ANEW(salt) PLACE_WORKER((other0 + (salt)) >> 31)

// Declares a vector over the work-item's own rows. VALUE may use `place` and `key`, which stay in range.
#define GATHER(T, name, c, VALUE) \
    T name##_lanes[4]; \
    EACH(i, 4) { \
        const idx own = LEAST(top + 4 * down + i, OWN_COUNT - 1), other = LEAST(other0 + (idx)COLUMN(c), OTHER_COUNT - 1); \
        const idx place = OWNS_KEYS ? other : own, key = OWNS_KEYS ? own : other; \
        name##_lanes[i] = VALUE; \
    } \
    const T##4 name = (T##4)(name##_lanes[0], name##_lanes[1], name##_lanes[2], name##_lanes[3]);

// Four features of a row, or zeros past the end.
#define FETCH(X, head, row, count, d, DIM) ((row) < (count) && (d) < DIM \
    ? select((float4)0, load_float_4(ROW(X, head, row) + (d), 1, DIM % 4 ? LEAST(DIM - (d), 4) : 4), LANE_IDS + (d) < DIM) \
    : (float4)0)

#define MULTIPLY(sums, VECTORS, factors, lines, pitch) \
    SYNC \
    NO_UNROLL for (int k0 = 0; k0 < SLICE; k0 += 4) UNROLL_ON_A_GPU for (int k = k0; k < k0 + 4; k++) { \
        const float4 factor = (factors)[k * PITCH + down]; \
        EACH(v, VECTORS) { \
            const float4 line = (lines)[k * (pitch) + v * ACROSS + across]; \
            EACH(i, 4) sums[4 * v + i] += factor * LANE(line, i); \
        } \
    } \
    SYNC

#define STAGE_TURNED(into, X, head, first, count, DIM) EACH(n, SIDE * SLICE / 4 / GROUP_SIZE) { \
    const int piece = n * GROUP_SIZE + worker, row = piece / (SLICE / 4), k = piece % (SLICE / 4) * 4; \
    const float4 four = FETCH(X, head, first + row, count, d0 + k, DIM); \
    EACH(i, 4) ((__local float *)(into))[(k + i) * 4 * PITCH + row] = LANE(four, i); \
}

// sums[c] = the own rows of X times row COLUMN(c) of the round's Y.
#define ROWS_TIMES_ROWS(sums, X, Y, DIM) \
    EACH(c, OTHERS) sums[c] = 0; \
    NO_UNROLL for (int d0 = 0; d0 < DIM; d0 += SLICE) { \
        ANEW(d0) \
        STAGE_TURNED(staged, X, OWN_HEAD, top, OWN_COUNT, DIM) \
        STAGE_TURNED(staged + SLICE * PITCH, Y, OTHER_HEAD, other0, OTHER_COUNT, DIM) \
        MULTIPLY(sums, OTHERS / 4, staged, staged + SLICE * PITCH, PITCH) \
    }

// sums[c] gains `weights` times feature COLUMN(c) of the round's rows of Y.
#define WEIGHTS_TIMES_ROWS(sums, Y, DIM) \
    NO_UNROLL for (int done = 0; done < SIDE; done += SLICE) { \
        ANEW(done) \
        const int pitch = FEATURE_VECTORS(DIM) * ACROSS; \
        EACH(n, FEATURE_VECTORS(DIM)) { \
            const int piece = n * GROUP_SIZE + worker; \
            staged[piece] = FETCH(Y, OTHER_HEAD, other0 + done + piece / pitch, OTHER_COUNT, piece % pitch * 4, DIM); \
        } \
        MULTIPLY(sums, FEATURE_VECTORS(DIM), weights + done * PITCH, staged, pitch) \
    }
#define WEIGHT(c) weights[COLUMN(c) * PITCH + down]

#define DECLARE_SUMS(sums, DIM) float4 sums[4 * FEATURE_VECTORS(DIM)]; EACH(c, 4 * FEATURE_VECTORS(DIM)) sums[c] = 0;
#define STORE_SUMS(X, sums, factor, DIM, shift) EACH(i, 4) if (top + 4 * down + i < OWN_COUNT) EACH(v, FEATURE_VECTORS(DIM)) { \
    const int d = COLUMN(4 * v); \
    const float4 four = (float4)(LANE(sums[4 * v], i), LANE(sums[4 * v + 1], i), LANE(sums[4 * v + 2], i), LANE(sums[4 * v + 3], i)); \
    if (d < DIM) store_float_4(ROW(X, OWN_HEAD, top + 4 * down + i) + (shift) + d, 1, LEAST(DIM - d, 4), four * LANE(factor, i)); \
}

#define DECLARE_MEMORY __local float4 staged[2 * SLICE * PITCH], weights[SIDE * PITCH]; __local int2 reach[GROUP_SIZE];

// Runs STATEMENTS on each `score`. The products wait in local memory, so that this loop needs few registers.
#define EACH_SCORE(X, Y, STATEMENTS) \
    float4 products[OTHERS]; \
    ROWS_TIMES_ROWS(products, X, Y, HEAD_SIZE) \
    EACH(c, OTHERS) WEIGHT(c) = products[c]; \
    NO_UNROLL for (uint c = 0; c < OTHERS; c++) { \
        GATHER(float, bias, c, BIAS_HERE) \
        GATHER(int, is_visible, c, (FIRST <= key) & (key < END_KEY) & (other0 + (idx)COLUMN(c) < OTHER_COUNT)) \
        const int4 is_masked = BIAS_MASKS ? bias == -INFINITY : (int4)0; \
        const float4 score = (is_visible & ~is_masked) != 0 ? WEIGHT(c) * SCALE + bias : (float4)-INFINITY; \
        STATEMENTS \
    }
