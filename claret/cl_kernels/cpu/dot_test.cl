// The self-test of a dot product instruction: each of its forms must give the sums that plain arithmetic does.
//
// Takes:
//   TRIALS: a TRY for each form

#define ELEMENTS(T, name, salt, least, most) union { FLOATS all; T at[4 * W / sizeof(T)]; } name; \
    NO_UNROLL for (int i = 0; i < 4 * W / sizeof(T); i++) \
        name.at[i] = i < 4 ? (salt & 1 ? least : most) : least + (int)(scramble_1(salt * 64 + i) % (most - least + 1));

// Each operand has a type and a range, at whose ends the first lane lies. DOT runs twice before WIDEN.
#define TRY(A, a_least, a_most, B, b_least, b_most, WIDEN, ...) NO_UNROLL for (uint round = 0; round < 4; round++) { \
    WIDE(int_lanes) wanted = {(INTS)0}; \
    FLOATS sum = 0; \
    NO_UNROLL for (uint step = 0; step < 2; step++) { \
        ELEMENTS(A, left, (step * 8 + round), a_least, a_most) \
        ELEMENTS(B, right, (step * 8 + 4 + round / 2), b_least, b_most) \
        NO_UNROLL for (int i = 0; i < 4 * W / sizeof(A); i++) wanted.lane[i * sizeof(A) / 4] += left.at[i] * right.at[i]; \
        const FLOATS a = left.all, b = right.all; \
        __VA_ARGS__ \
    } \
    WIDEN \
    const WIDE(int_lanes) got = {AS_INT(sum)}; \
    NO_UNROLL for (int i = 0; i < W; i++) if (got.lane[i] != wanted.lane[i]) return 0; \
}

NO_INLINE int is_right(void) {
    TRIALS
    return 1;
}

__kernel void self_test(__global int *result) { *result = is_right(); }
