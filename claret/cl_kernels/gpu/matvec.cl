// A few rows times one or two matrices, each element of which is read once for ROWS rows.
//
// A work-group computes the rows into local memory, a chunk of K at a time, with whatever norm they have. A team of
// 2^worker_bits work-items owns four columns, and its members take turns at runs of RUN values along K.
//
// Takes:
//   ROWS, MATRICES, RUN, STAGED, SCRATCH_BYTES: the rows of a group, and the values that local memory holds of them all
//   SPLIT_LINE, PASSES, PASS_BODY_n: calls PASS(n) for each sum over a row, which the body adds to `total`##n
//   ROW_VALUE, SIDE_STORES: statements that set `value`, and what else the rows' maker stores
//   WEIGHTS, WEIGHT_KIND, ALONG_K: (m) points to a matrix, whose elements load_##kind reads; whether K is contiguous
//   BITS, [TYPE]: of a quantized value, or 0; the ggml_type, if it is one
//   [SCALE], [ZERO], [BLOCK_SIZE]: (m, block) of ONNX's blocks
//   [SUB_SIZE]: the values of a run that share a scale
//   [WHOLE_VECTORS]: whether four neighbouring columns are always one aligned vector
//   HAS_PRMT, IS_SIMULATED: whether bytes become floats by that instruction, and whether plain C stands in for it
//   SPLIT_ROW, EPILOGUE: the work on each of `roots`

#include "gpu/butterfly.cl"

#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)
#define CHUNK (STAGED / ROWS)
#define RUNS (CHUNK / RUN)
#define SPREAD (GROUP_SIZE / ROWS)
// Neighbouring runs lie side by side, so that a team reads without conflicts. Each 16 values have their sum.
#define X(r, run, i) ((__local float4 *)scratch)[((r) * (RUN / 4) + (i) / 4) * RUNS + (run)]
#define X_SUM(r, run, i) ((__local float *)scratch)[STAGED + ((r) * (RUN / 16) + (i) / 16) * RUNS + (run)]

// A quantized value q becomes the float BIAS + q * STEP, for which each block's scale and offset make up.
#if IS_SIMULATED
#define PRMT(result, word, other, bytes) { \
        const ulong both = (ulong)(other) << 32 | (word); \
        result = 0; \
        EACH(at, 4) result |= (uint)(both >> ((bytes) >> 4 * at & 7) * 8 & 255) << 8 * at; \
    }
#else
#define PRMT(result, word, other, bytes) __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(word), "r"(other), "r"(bytes));
#endif
#if HAS_PRMT && BITS < 8
#define BIAS 128
#define STEP (1 << (7 - BITS))
#define WIDEN(result, word, byte) { uint bits; PRMT(bits, (word) * STEP, 0x43000000u, 0x7044u | (byte) << 8) result = as_float(bits); }
#else
#define BIAS 0
#define STEP 1
#if HAS_PRMT
#define WIDEN(result, word, byte) { uint bits; PRMT(bits, word, 0x4b000000u, 0x7440u | (byte)) result = as_float(bits) - 0x1p23f; }
#else
#define WIDEN(result, word, byte) result = (float)((word) >> 8 * (byte) & 255);
#endif
#endif

// Of column c, from k + i on: VALUES sets q to four values, and SCALE_AND_OFFSET gives what turns them into weights.
#if defined(TYPE)
#define BLOCK(m, c) (WEIGHTS(m) + (starts[c] / TYPE.block_size + k / TYPE.block_size) * TYPE.block_bytes)
#define VALUES(m, c, i) { \
        const uint word = ggml_bytes_at(TYPE, BLOCK(m, c), k % TYPE.block_size / RUN * RUN, i); \
        EACH(e, 4) WIDEN(q[e], word, e) \
    }
#define SCALE_AND_OFFSET(m, c, i) ggml_scale(TYPE, BLOCK(m, c), k % TYPE.block_size / RUN * RUN + i)
#define ZERO_AT(m, c, i) TYPE.zero
#elif BITS
#define BLOCK(c, i) ((starts[c] + k) / BLOCK_SIZE + i / BLOCK_SIZE)
#define VALUES(m, c, i) \
    EACH(e, 4) WIDEN(q[e], packed_bytes_at(BITS, WEIGHTS(m) + (starts[c] + k) / (8 / BITS), (i) + e), ((i) + e) * BITS / 8 % 4)
#define SCALE_AND_OFFSET(m, c, i) (float2)(SCALE(m, BLOCK(c, i)), 0)
#define ZERO_AT(m, c, i) ZERO(m, BLOCK(c, i))
#endif
#define LOAD_RUN_float(from) (float8)(((__global const float4 *)(from))[0], ((__global const float4 *)(from))[1])
#define LOAD_RUN_half(from) (float8)(widen_halves((*(__global const uint4 *)(from)).lo), widen_halves((*(__global const uint4 *)(from)).hi))
#define LOAD_RUN_bf16(from) (float8)(widen_bf16((*(__global const uint4 *)(from)).lo), widen_bf16((*(__global const uint4 *)(from)).hi))
#define ADD_PRODUCTS(sum, a, b, c, d, by) sum = d * by.w + (c * by.z + (b * by.y + (a * by.x + sum)));

// Adds one run's products to totals[m].
#if BITS
#define MULTIPLY(m) \
    EACH(sub, RUN / SUB_SIZE) { \
        const int i = sub * SUB_SIZE; \
        float sums[ROWS][4], x_sums[ROWS]; \
        EACH(r, ROWS) { \
            x_sums[r] = X_SUM(r, run, i); \
            if (SUB_SIZE > 16) x_sums[r] += X_SUM(r, run, i + 16); \
            EACH(c, 4) sums[r][c] = 0; \
        } \
        EACH(n, SUB_SIZE / 4) EACH(c, 4) { \
            float q[4]; \
            VALUES(m, c, i + 4 * n) \
            EACH(r, ROWS) ADD_PRODUCTS(sums[r][c], q[0], q[1], q[2], q[3], X(r, run, i + 4 * n)) \
        } \
        EACH(c, 4) { \
            const float2 scale = SCALE_AND_OFFSET(m, c, i); \
            const float offset = scale.y - scale.x * (ZERO_AT(m, c, i) + BIAS / STEP); \
            EACH(r, ROWS) totals[m][r][c] += scale.x * (1.0f / STEP) * sums[r][c] + offset * x_sums[r]; \
        } \
    }
#elif ALONG_K
#define MULTIPLY(m) \
    EACH(c, 4) { \
        const float8 w = JOIN(LOAD_RUN_, WEIGHT_KIND)(WEIGHTS(m) + starts[c] + k); \
        EACH(r, ROWS) { \
            ADD_PRODUCTS(totals[m][r][c], w.s0, w.s1, w.s2, w.s3, X(r, run, 0)) \
            ADD_PRODUCTS(totals[m][r][c], w.s4, w.s5, w.s6, w.s7, X(r, run, 4)) \
        } \
    }
#else
#define MULTIPLY(m) \
    EACH(n, RUN / 4) { \
        const int lanes = WHOLE_VECTORS ? ALIGNED_VECTOR : LEAST(col_count - col, 4); \
        float4 w[4]; \
        EACH(e, 4) w[e] = JOIN(JOIN(load_, WEIGHT_KIND), _4)(WEIGHTS(m) + (first_weight + (k + 4 * n + e) * pitch + col), 1, lanes); \
        EACH(r, ROWS) { \
            ADD_PRODUCTS(totals[m][r][0], w[0].x, w[1].x, w[2].x, w[3].x, X(r, run, 4 * n)) \
            ADD_PRODUCTS(totals[m][r][1], w[0].y, w[1].y, w[2].y, w[3].y, X(r, run, 4 * n)) \
            ADD_PRODUCTS(totals[m][r][2], w[0].z, w[1].z, w[2].z, w[3].z, X(r, run, 4 * n)) \
            ADD_PRODUCTS(totals[m][r][3], w[0].w, w[1].w, w[2].w, w[3].w, X(r, run, 4 * n)) \
        } \
    }
#endif

#define PASS(n) \
    float4 total##n = 0; \
    NO_UNROLL for (idx col = 4 * seat; col < k_count; col += 4 * SPREAD) PASS_BODY_##n \
    float sum##n = (total##n.x + total##n.y) + (total##n.z + total##n.w); \
    BUTTERFLY(float, sum##n, PLUS, 1, SPREAD) \
    total##n = (float4)sum##n;

KERNEL {
    LOCAL_MEMORY(SCRATCH_BYTES)
    BEGIN
    const int worker = get_local_id(0), workers = 1 << worker_bits, teams = GROUP_SIZE >> worker_bits;
    const int place = ALONG_K ? worker & (workers - 1) : worker * workers / GROUP_SIZE;
    const int team = ALONG_K ? worker >> worker_bits : worker & (teams - 1);
    const idx tile = ROWS > 1 ? DIVIDED(GROUP, row_tiles) : GROUP, first_row = (GROUP - tile * row_tiles) * ROWS;
    const idx col = (tile * teams + team) * 4;
    uint starts[4];
    EACH(c, 4) starts[c] = first_weight + LEAST(col + c, col_count - 1) * pitch;
    float totals[MATRICES][ROWS][4];
    EACH(m, MATRICES) EACH(r, ROWS) EACH(c, 4) totals[m][r][c] = 0;

    // SPREAD work-items compute each row. Those past the last row repeat it.
    const int own = worker / SPREAD, seat = worker % SPREAD, lanes = 4;
    const idx line = LEAST(first_row + own, line_count - 1);
    SPLIT_LINE
    PASSES
    NO_UNROLL for (idx start = 0; start < k_count; start += CHUNK) {
        const int count = LEAST(k_count - start, CHUNK);
        NO_UNROLL for (int at = 16 * seat; at < count; at += 16 * SPREAD) {
            float4 sum = 0;
            EACH(n, 4) {
                const idx col = start + at + 4 * n;
                float4 value;
                ROW_VALUE
                X(own, (at + 4 * n) / RUN, (at + 4 * n) % RUN) = value;
                sum += value;
            }
#if BITS
            X_SUM(own, at / RUN, at % RUN) = (sum.x + sum.y) + (sum.z + sum.w);
#endif
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(m, MATRICES) NO_UNROLL for (int run = place; run < count / RUN && col < col_count; run += workers) {
            const uint k = start + run * RUN;
            MULTIPLY(m)
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (tile == 0 && first_row + own == line) NO_UNROLL for (idx col = 4 * seat; col < k_count; col += 4 * SPREAD) SIDE_STORES

    // One work-item adds up each team's totals for a row.
    __local float4 *parts = (__local float4 *)scratch;
    const int r = worker * workers / GROUP_SIZE, neighbour = worker & (teams - 1);
    float4 roots[MATRICES];
    EACH(m, MATRICES) {
        EACH(r, ROWS) parts[r * GROUP_SIZE + place * teams + team] = (float4)(totals[m][r][0], totals[m][r][1], totals[m][r][2], totals[m][r][3]);
        barrier(CLK_LOCAL_MEM_FENCE);
        roots[m] = 0;
        if (r < ROWS) NO_UNROLL for (int at = 0; at < GROUP_SIZE; at += 4 * teams) {
            __local const float4 *four = parts + r * GROUP_SIZE + at + neighbour;
            roots[m] += (four[0] + four[teams]) + (four[2 * teams] + four[3 * teams]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    {
        const idx row = first_row + r, col = (tile * teams + neighbour) * 4;
        const int lanes = LEAST(col_count - col, 4);
        if (r < ROWS && row < row_count && col < col_count) { SPLIT_ROW EPILOGUE }
    }
    END
}
