// A few rows times one or two matrices, each element of which is read once for ROWS rows.
//
// A work-group computes the rows into local memory, a chunk of K at a time, with whatever norm they have. A team of
// 2^worker_bits work-items owns four columns, and its members take turns at runs of RUN values along K.
//
// Takes:
//   ROWS, MATRICES, RUN, STAGED, SCRATCH_BYTES: the rows of a group, and the values that local memory holds of them all
//   SPLIT_LINE, PASSES, PASS_BODY_n: calls PASS(n) for each sum over a row, whose terms the body adds to its total
//   ROW_VALUE, SIDE_STORES: statements that set `value`, and what else the rows' maker stores
//   WEIGHTS, WEIGHT_KIND, ALONG_K: (m) points to a matrix, whose elements load_##kind reads; whether K is contiguous
//   BITS, [TYPE]: of a quantized value, or 0; the ggml_type, if it is one
//   [SCALE], [ZERO], [BLOCK_SIZE]: (m, block) of ONNX's blocks
//   [SUB_SIZE], [ALIGNMENT]: the values of a run that share a scale; what each run's address is a multiple of
//   [WHOLE_VECTORS]: whether four neighbouring columns are always one aligned vector
//   HAS_PRMT, IS_SIMULATED: whether bytes become floats by that instruction, and whether plain C stands in for it
//   BY_PREFIXES: whether they do so by floats_of_prefixes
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
#define BIAS (HAS_PRMT && BITS < 8 ? 128 : 0)
#define STEP (HAS_PRMT && BITS < 8 ? 128 >> BITS : 1)
#if HAS_PRMT
#define WIDEN(q, word) { \
        uint bits[4]; \
        EACH(e, 4) PRMT(bits[e], (word) * STEP, BIAS ? 0x43000000u : 0x4b000000u, BIAS ? 0x7044u | e << 8 : 0x7440u | e) \
        q = as_float4((uint4)(bits[0], bits[1], bits[2], bits[3])); \
        if (!BIAS) q -= 0x1p23f; \
    }
#else
#define WIDEN(q, word) q = BY_PREFIXES ? floats_of_prefixes(word) : floats_of_bytes(word);
#endif

#if HAS_PRMT && ALIGNMENT == 2  // NVIDIA would read each half by itself
#define LOAD_WORDS(words, from, bytes) { \
        const uint odd = (size_t)(from) & 2; \
        uint loaded[17]; \
        EACH(w, 16) if (4 * w < (bytes)) loaded[w] = ((__global const uint *)(from - odd))[w]; \
        loaded[(bytes) / 4] = *(__global const ushort *)(from + (bytes) - 2); \
        EACH(w, 16) if (4 * w < (bytes)) PRMT(words[w], loaded[w], loaded[w + 1], odd ? 0x5432u : 0x3210u) \
    }
#else
#define LOAD_WORDS(words, from, bytes) \
    EACH(w, 4) if (16 * w < (bytes)) { \
        const uint4 four = ((__global const JOIN(uint4_at_, ALIGNMENT) *)(from))[w]; \
        words[4 * w] = four.x, words[4 * w + 1] = four.y, words[4 * w + 2] = four.z, words[4 * w + 3] = four.w; \
    }
#endif

// LOAD_RUN fills `lows`, `highs` and `scales` for a column's run. BYTES then has the values that meet X(r, run, i).
#if defined(TYPE)
#define AT_ONCE (!TYPE.high.bits || TYPE.block_size == 32 ? 4 : ROWS > 1 || BITS == 5 ? 1 : 2)  // columns, as many as fit the registers
#define IN_BYTE_ORDER(x) x
#define J (k % TYPE.block_size / RUN * RUN)
#define LOAD_FIELD(words, field) { \
        __global const uchar *from = block + ggml_byte(field, J); \
        if (field.bits && field.run == 1) words[0] = ggml_word(from); \
        else if (field.bits) LOAD_WORDS(words, from, LEAST(RUN, field.run)) \
    }
#define LOAD_RUN(m, start, lows, highs, scales) { \
        __global const uchar *block = WEIGHTS(m) + (start / TYPE.block_size + k / TYPE.block_size) * TYPE.block_bytes; \
        LOAD_FIELD(lows, TYPE.low) \
        LOAD_FIELD(highs, TYPE.high) \
        EACH(sub, RUN / SUB_SIZE) { \
            const float2 scale = ggml_scale(TYPE, block, J | sub * SUB_SIZE); \
            scales[sub] = (float2)(scale.x, (TYPE.offset_at < 0 ? -0.0f : scale.y) - scale.x * (TYPE.zero + BIAS / STEP)); \
        } \
    }
#define BYTES(lows, highs, i) \
    ((ggml_field_of(TYPE.low, lows, RUN, J, i) | ggml_field_of(TYPE.high, highs, RUN, J, i) << TYPE.low.bits) ^ ggml_sign(TYPE) * 0x01010101)
#else
#define AT_ONCE 4
#define IN_BYTE_ORDER(x) (BITS == 4 ? x.s024613578ace9bdf : BITS == 2 ? x.s048c159d26ae37bf : x)
#define LOAD_RUN(m, start, lows, highs, scales) { \
        LOAD_WORDS(lows, WEIGHTS(m) + (start + k) / (8 / BITS), RUN * BITS / 8) \
        EACH(sub, RUN / SUB_SIZE) { \
            const uint block = (start + k) / BLOCK_SIZE + sub * SUB_SIZE / BLOCK_SIZE; \
            scales[sub] = SCALE(m, block) * (float2)(1, -(ZERO(m, block) + BIAS / STEP)); \
        } \
    }
#define BYTES(lows, highs, i) (lows[(i) * BITS / 32] >> (i) / 4 * BITS % 8 & ((1 << BITS) - 1) * 0x01010101u)
#endif
#define eight_float(from) (float8)(((__global const float4 *)(from))[0], ((__global const float4 *)(from))[1])
#define eight_half(from) (float8)(widen_halves((*(__global const uint4 *)(from)).lo), widen_halves((*(__global const uint4 *)(from)).hi))
#define eight_bf16(from) (float8)(widen_bf16((*(__global const uint4 *)(from)).lo), widen_bf16((*(__global const uint4 *)(from)).hi))
#define ADD_PRODUCTS(sum, a, b, c, d, by) sum = d * by.w + (c * by.z + (b * by.y + (a * by.x + sum)));

#ifdef __AMDGCN__  // its compiler would start all turns at once, and run out of registers
#define FINISH_FIRST(value) __asm__ volatile("" : "+v"(value) : : "memory")
#else
#define FINISH_FIRST(value)
#endif

// Adds one run's products to totals[m]. Without `opaque_zero`, compilers keep the rows in registers from turn to turn.
#if BITS
#define MULTIPLY(m) \
    EACH(turn, 4 / AT_ONCE) { \
        uint lows[4][16], highs[4][8]; \
        float2 scales[4][RUN / SUB_SIZE]; \
        EACH(c, AT_ONCE) LOAD_RUN(m, starts[turn * AT_ONCE + c], lows[c], highs[c], scales[c]) \
        EACH(sub, RUN / SUB_SIZE) { \
            float sums[ROWS][4]; \
            EACH(r, ROWS) EACH(c, AT_ONCE) sums[r][c] = 0; \
            EACH(n, SUB_SIZE / 4) { \
                const int i = sub * SUB_SIZE + 4 * n; \
                float4 x[ROWS], q; \
                EACH(r, ROWS) x[r] = X(r, run + turn * opaque_zero, i); \
                EACH(c, AT_ONCE) { \
                    const uint word = BYTES(lows[c], highs[c], i); \
                    WIDEN(q, word) \
                    EACH(r, ROWS) ADD_PRODUCTS(sums[r][c], q.x, q.y, q.z, q.w, x[r]) \
                } \
            } \
            EACH(r, ROWS) { \
                float x_sum = X_SUM(r, run, sub * SUB_SIZE); \
                if (SUB_SIZE > 16) x_sum += X_SUM(r, run, sub * SUB_SIZE + 16); \
                EACH(c, AT_ONCE) { \
                    const float shifted = scales[c][sub].y * x_sum + totals[m][r][turn * AT_ONCE + c]; \
                    totals[m][r][turn * AT_ONCE + c] = scales[c][sub].x * (1.0f / STEP) * sums[r][c] + shifted; \
                } \
            } \
        } \
        if (AT_ONCE < 4) EACH(r, ROWS) EACH(c, AT_ONCE) FINISH_FIRST(totals[m][r][turn * AT_ONCE + c]); \
    }
#elif ALONG_K
#define MULTIPLY(m) \
    float8 w[4]; \
    EACH(c, 4) w[c] = JOIN(eight_, WEIGHT_KIND)(WEIGHTS(m) + starts[c] + k); \
    EACH(r, ROWS) EACH(c, 4) { \
        ADD_PRODUCTS(totals[m][r][c], w[c].s0, w[c].s1, w[c].s2, w[c].s3, X(r, run, 0)) \
        ADD_PRODUCTS(totals[m][r][c], w[c].s4, w[c].s5, w[c].s6, w[c].s7, X(r, run, 4)) \
    }
#else
#define MULTIPLY(m) \
    const int lanes = WHOLE_VECTORS ? ALIGNED_VECTOR : LEAST(col_count - col, 4); \
    float4 w[RUN]; \
    EACH(i, RUN) w[i] = JOIN(JOIN(load_, WEIGHT_KIND), _4)(WEIGHTS(m) + (first_weight + (k + i) * pitch + col), 1, lanes); \
    EACH(r, ROWS) EACH(n, RUN / 4) { \
        float4 sums = (float4)(totals[m][r][0], totals[m][r][1], totals[m][r][2], totals[m][r][3]); \
        ADD_PRODUCTS(sums, w[4 * n], w[4 * n + 1], w[4 * n + 2], w[4 * n + 3], X(r, run, 4 * n)) \
        totals[m][r][0] = sums.x, totals[m][r][1] = sums.y, totals[m][r][2] = sums.z, totals[m][r][3] = sums.w; \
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
            float4 four[4];
            EACH(n, 4) {
                const idx col = start + at + 4 * n;
                float4 value;
                ROW_VALUE
                four[n] = value;
            }
#if BITS
            const float4 sum = (four[0] + four[1]) + (four[2] + four[3]);
            X_SUM(own, at / RUN, at % RUN) = (sum.x + sum.y) + (sum.z + sum.w);
            const float16 sixteen = (float16)(four[0], four[1], four[2], four[3]), ordered = IN_BYTE_ORDER(sixteen);
            four[0] = ordered.s0123, four[1] = ordered.s4567, four[2] = ordered.s89ab, four[3] = ordered.scdef;
            if (BY_PREFIXES) EACH(n, 4) four[n] = for_prefixes(four[n]);
#endif
            EACH(n, 4) X(own, (at + 4 * n) / RUN, (at + 4 * n) % RUN) = four[n];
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
