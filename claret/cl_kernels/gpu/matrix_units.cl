// Each vendor's matrix instruction, which a sub-group of SUBGROUP lanes runs together.
//
// MULTIPLY(c, a, b) adds a UNIT_M x UNIT_K matrix times a UNIT_K x UNIT_N one to the float32 sums. Each lane holds
// A_ELEMENTS and B_ELEMENTS of the operands, packed into uint words, and SUM_ELEMENTS of the sums. The other macros say
// which row (for B: column) and step of K the element e of lane l is.
//
// Takes:
//   [NVIDIA], [AMD], [INTEL], INSTRUCTION: the maker, and its instruction or built-in function
//   UNIT_M, UNIT_N, UNIT_K, SUBGROUP, COPIES: its shape, its lanes, and how many of them hold each element of an operand
//   IS_BF16, PTX_TYPE, ELEMENT_TYPE: the operands' type
//   SIMULATED: 0, or the width of the simulated device's sub-groups

#define PER_WORD (PIECE / 4)
#define A_UNIT_SIDE UNIT_M
#define B_UNIT_SIDE UNIT_N
#define SUM_ELEMENTS (UNIT_M * UNIT_N / SUBGROUP)
#define A_ELEMENTS (UNIT_M * UNIT_K * COPIES / SUBGROUP)
#define B_ELEMENTS (UNIT_N * UNIT_K * COPIES / SUBGROUP)
#define WORDS(X) (X##_ELEMENTS / PER_WORD)
#define SET_FOUR(c, v) (c)[0] = (v).s0, (c)[1] = (v).s1, (c)[2] = (v).s2, (c)[3] = (v).s3
#define UPDATE_FOUR(c, RESULT) { const float4 updated = RESULT; SET_FOUR(c, updated); }
#define UPDATE_EIGHT(c, RESULT) { const float8 updated = RESULT; SET_FOUR(c, updated.lo), SET_FOUR((c) + 4, updated.hi); }

#if defined(NVIDIA)

#define A_SIDE_OF(l, e) ((l) / 4 + (e) / PER_WORD % 2 * 8)
#define A_STEP_OF(l, e) (((l) % 4 + (e) / PER_WORD / 2 * 4) * PER_WORD + (e) % PER_WORD)
#define B_SIDE_OF(l, e) ((l) / 4)
#define B_STEP_OF(l, e) (((l) % 4 + (e) / PER_WORD * 4) * PER_WORD + (e) % PER_WORD)
#define SUM_ROW(l, e) ((l) / 4 + (e) / 2 * 8)
#define SUM_COL(l, e) ((l) % 4 * 2 + (e) % 2)
#if WORDS(A) == 4
#define MULTIPLY(c, a, b) \
    __asm__(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"((c)[0]), "+f"((c)[1]), "+f"((c)[2]), "+f"((c)[3]) \
        : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]));
#else
#define MULTIPLY(c, a, b) \
    __asm__(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
        : "+f"((c)[0]), "+f"((c)[1]), "+f"((c)[2]), "+f"((c)[3]) : "r"((a)[0]), "r"((a)[1]), "r"((b)[0]));
#endif

#elif defined(AMD)

#define A_SIDE_OF(l, e) ((l) % 16)
#define B_SIDE_OF A_SIDE_OF
#define B_STEP_OF A_STEP_OF
#define SUM_COL(l, e) ((l) % 16)
#if SUBGROUP == 64  // CDNA
#define A_STEP_OF(l, e) ((l) / 16 * 4 + (e))
#define SUM_ROW(l, e) ((l) / 16 * 4 + (e))
#define OPERAND(x) JOIN(as_, JOIN(ELEMENT_TYPE, 4))((uint2)((x)[0], (x)[1]))
#define MULTIPLY(c, a, b) UPDATE_FOUR(c, INSTRUCTION(OPERAND(a), OPERAND(b), FOUR_OF(float, c), 0, 0, 0))
#else
#if COPIES == 2  // RDNA 3
#define A_STEP_OF(l, e) (e)
#define SUM_ROW(l, e) ((e) * 2 + (l) / 16)
#define OPERAND(x) JOIN(as_, JOIN(ELEMENT_TYPE, 16))(EIGHT_OF(uint, x))
#else  // RDNA 4
#define A_STEP_OF(l, e) ((e) / 4 * 8 + (l) / 16 * 4 + (e) % 4)
#define SUM_ROW(l, e) ((l) / 16 * 8 + (e))
#define OPERAND(x) JOIN(as_, JOIN(ELEMENT_TYPE, 8))(FOUR_OF(uint, x))
#endif
#define MULTIPLY(c, a, b) UPDATE_EIGHT(c, INSTRUCTION(OPERAND(a), OPERAND(b), EIGHT_OF(float, c)))
#endif

#else  // Intel

#define B_SIDE_OF(l, e) (l)
#define B_STEP_OF(l, e) (e)
#define SUM_ROW(l, e) (e)
#define SUM_COL(l, e) (l)
#if SUBGROUP == 8
#define A_SIDE_OF(l, e) ((e) / 2)
#define A_STEP_OF(l, e) ((l) * 2 + (e) % 2)
#define OPERAND(x) as_int8(EIGHT_OF(uint, x))
#else
#define A_SIDE_OF(l, e) (e)
#define A_STEP_OF(l, e) (l)
#define OPERAND(x) as_short8(FOUR_OF(uint, x))
#endif
#define MULTIPLY(c, a, b) UPDATE_EIGHT(c, INSTRUCTION(OPERAND(a), as_int8(EIGHT_OF(uint, b)), EIGHT_OF(float, c)))

#endif

#if defined(AMD) && !SIMULATED
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
// Intel's compiler is told the size. NVIDIA's warps and CDNA's waves have only one, and RDNA's _w32 built-ins do not
// build for waves of 64.
#if defined(INTEL) && !SIMULATED
#define ON_SUBGROUPS __attribute__((intel_reqd_sub_group_size(SUBGROUP)))
#else
#define ON_SUBGROUPS
#endif

// Rounds four floats to the operands' type. The hardware would truncate to TF32, at twice the error.
#if defined(NVIDIA) && !SIMULATED && PER_WORD == 1
INLINE uint JOIN(NAME, _round)(float x) {
    uint word;
    __asm__("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
    return word;
}
#define ROUNDED(v) (uint4)(JOIN(NAME, _round)((v).x), JOIN(NAME, _round)((v).y), JOIN(NAME, _round)((v).z), JOIN(NAME, _round)((v).w))
#elif PER_WORD == 1
#define ROUNDED(v) (as_uint4(v) + (as_uint4(isfinite(v)) & 0x1000u))
#elif defined(NVIDIA) && !SIMULATED && UNIT_K == 16
INLINE uint JOIN(NAME, _round)(float2 x) {
    uint word;
    __asm__("cvt.rn." PTX_TYPE "x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x.y), "f"(x.x));
    return word;
}
#define ROUNDED(v) (uint2)(JOIN(NAME, _round)((v).lo), JOIN(NAME, _round)((v).hi))
#elif IS_BF16
#define ROUNDED narrow_to_bf16
#else
#define ROUNDED narrow_to_halves
#endif
