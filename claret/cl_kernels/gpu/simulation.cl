// Matrix instructions in plain OpenCL C, for any driver. The lanes lay their fragments out in local memory as
// matrix_units.cl says that the hardware reads them, and each lane then makes its own sums.
// SIMULATED is the width of the device's sub-groups. A kernel that was laid out for another gets NaN.

#if PER_WORD == 1
#define VALUE_OF(words, e) as_float((words)[e] & 0xffffe000u)
#elif IS_BF16
#define VALUE_OF(words, e) as_float((words)[(e) / 2] >> (e) % 2 * 16 << 16)
#else
#define VALUE_OF(words, e) vload_half(e, (const __private half *)(words))
#endif

#define EACH_STEP(name, count) NO_UNROLL for (int name = 0; name < (count); name++)  // barriers are slow to compile

#define SIMULATION_SCRATCH(WARPS, ROWS, COLS) __local float A_matrix[WARPS][ROWS][UNIT_K], B_matrix[WARPS][COLS][UNIT_K];
#define LAY_OUT(X, words, count, SIDE) \
    if (lane < SUBGROUP / COPIES) for (int unit = 0; unit < (count); unit++) for (int e = 0; e < X##_ELEMENTS; e++) \
        X##_matrix[warp][unit * SIDE + X##_SIDE_OF(lane, e)][X##_STEP_OF(lane, e)] = VALUE_OF(words, unit * X##_ELEMENTS + e);
// The lanes that repeat an operand must agree with the first ones.
#define CHECK_COPIES(X, words, count, SIDE) \
    if (lane >= SUBGROUP / COPIES) for (int unit = 0; unit < (count); unit++) for (int e = 0; e < X##_ELEMENTS; e++) \
        is_undefined |= as_uint(X##_matrix[warp][unit * SIDE + X##_SIDE_OF(lane, e)][X##_STEP_OF(lane, e)]) \
            != as_uint(VALUE_OF(words, unit * X##_ELEMENTS + e));
#define MULTIPLY_ALL(sums, a, a_units, b, b_units) { \
        LAY_OUT(A, a, a_units, UNIT_M) \
        LAY_OUT(B, b, b_units, UNIT_N) \
        barrier(CLK_LOCAL_MEM_FENCE); \
        int is_undefined = SUBGROUP != SIMULATED; \
        CHECK_COPIES(A, a, a_units, UNIT_M) \
        CHECK_COPIES(B, b, b_units, UNIT_N) \
        for (int i = 0; i < (a_units); i++) for (int j = 0; j < (b_units); j++) for (int e = 0; e < SUM_ELEMENTS; e++) { \
            __local const float *row = A_matrix[warp][i * UNIT_M + SUM_ROW(lane, e)]; \
            __local const float *col = B_matrix[warp][j * UNIT_N + SUM_COL(lane, e)]; \
            float *sum = &SUM(sums, i * (b_units) + j, e); \
            for (int k = 0; k < UNIT_K; k++) *sum += row[k] * col[k]; \
            if (is_undefined) *sum = NAN; \
        } \
        barrier(CLK_LOCAL_MEM_FENCE); \
    }

// ldmatrix: the lanes 8i to 8i + 7 name the lines of block i.
#define LOAD_BLOCKS(X, into, corner) \
    for (int i = 0; i < 4; i++) { \
        const int g = lane / 4, t = lane % 4; \
        (into)[i] = X##_ALONG_K ? ((__local const uint *)BLOCK_LINE(X, corner, 8 * i + g))[t] \
            : BLOCK_LINE(X, corner, 8 * i + 2 * t)[g] | (uint)BLOCK_LINE(X, corner, 8 * i + 2 * t + 1)[g] << 16; \
    }

// Intel's block read: the element e of the lane l is number e * SUBGROUP + l. The address must be a multiple of 16.
#define STRIDED(p) (p)[0], (p)[SUBGROUP], (p)[2 * SUBGROUP], (p)[3 * SUBGROUP]
#define BLOCK_READ(T, corner) (((corner) - (__local const TILE_TYPE *)memory) % 8 ? (T##8)~0 \
    : (T##8)(STRIDED((__local const T *)(corner) + lane), STRIDED((__local const T *)(corner) + lane + 4 * SUBGROUP)))
#define BLOCK_READ_WORDS(corner) BLOCK_READ(uint, corner)
#define BLOCK_READ_HALVES(corner) BLOCK_READ(ushort, corner)
