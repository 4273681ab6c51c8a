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

#define SIMULATION_SCRATCH __local float A_matrix[DOWN * ACROSS][WARP_ROWS][UNIT_K], B_matrix[DOWN * ACROSS][WARP_COLS][UNIT_K];
#define LAY_OUT(X) \
    if (lane < SUBGROUP / COPIES) for (int unit = 0; unit < UNITS(X); unit++) for (int e = 0; e < X##_ELEMENTS; e++) \
        X##_matrix[warp][unit * X##_UNIT_SIDE + X##_SIDE_OF(lane, e)][X##_STEP_OF(lane, e)] = \
            VALUE_OF(X##_words + unit * WORDS(X), e);
#define MULTIPLY_ALL \
    LAY_OUT(A) \
    LAY_OUT(B) \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int i = 0; i < UNITS(A); i++) for (int j = 0; j < UNITS(B); j++) for (int e = 0; e < SUM_ELEMENTS; e++) { \
        __local const float *row = A_matrix[warp][i * UNIT_M + SUM_ROW(lane, e)]; \
        __local const float *col = B_matrix[warp][j * UNIT_N + SUM_COL(lane, e)]; \
        for (int step = 0; step < UNIT_K; step++) sums[i][j][e] += row[step] * col[step]; \
        if (SUBGROUP != SIMULATED) sums[i][j][e] = NAN; \
    } \
    barrier(CLK_LOCAL_MEM_FENCE);

// ldmatrix: the lanes 8i to 8i + 7 name the lines of block i.
#define LOAD_BLOCKS(X, into, first) \
    for (int i = 0; i < 4; i++) { \
        const int g = lane / 4, t = lane % 4; \
        (into)[i] = X##_ALONG_K ? ((__local const uint *)BLOCK_LINE(X, first, 8 * i + g))[t] \
            : BLOCK_LINE(X, first, 8 * i + 2 * t)[g] | (uint)BLOCK_LINE(X, first, 8 * i + 2 * t + 1)[g] << 16; \
    }
