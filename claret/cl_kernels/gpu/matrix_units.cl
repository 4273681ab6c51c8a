// Each vendor's matrix instruction, which a sub-group of SUBGROUP lanes runs together.
//
// MULTIPLY(c, a, b) adds a UNIT_M x UNIT_K matrix times a UNIT_K x UNIT_N one to the float32 sums. Each lane holds
// A_ELEMENTS and B_ELEMENTS of the operands, packed into uint words, and SUM_ELEMENTS of the sums. The other macros say
// which row (for B: column) and step of K the element e of lane l is. A template defines MANY_REGISTERS first.
//
// Takes:
//   [NVIDIA], [AMD], [INTEL], INSTRUCTION: the maker, and its instruction or built-in function
//   UNIT_M, UNIT_N, UNIT_K, SUBGROUP, COPIES: its shape, its lanes, and how many of them hold each element of an operand
//   IS_BF16, PTX_TYPE, ELEMENT_TYPE: the operands' type
//   SIMULATED: 0, or the width of the simulated device's sub-groups

#define PER_WORD (PIECE / 4)
#define SUM_ELEMENTS (UNIT_M * UNIT_N / SUBGROUP)
#define A_ELEMENTS (UNIT_M * UNIT_K * COPIES / SUBGROUP)
#define B_ELEMENTS (UNIT_N * UNIT_K * COPIES / SUBGROUP)
#define SET_FOUR(c, v) (c)[0] = (v).s0, (c)[1] = (v).s1, (c)[2] = (v).s2, (c)[3] = (v).s3
// Intel's compiler copies a unit's sums around each instruction, unless they are one vector throughout.
#if SUM_ELEMENTS == 4
#define UNIT_SUMS float4
#else
#define UNIT_SUMS float8
#endif
#define SUM(sums, unit, e) ((float *)&(sums)[unit])[e]

#if defined(NVIDIA)

#define A_SIDE_OF(l, e) ((l) / 4 + (e) / PER_WORD % 2 * 8)
#define A_STEP_OF(l, e) (((l) % 4 + (e) / PER_WORD / 2 * 4) * PER_WORD + (e) % PER_WORD)
#define B_SIDE_OF(l, e) ((l) / 4)
#define B_STEP_OF(l, e) (((l) % 4 + (e) / PER_WORD * 4) * PER_WORD + (e) % PER_WORD)
#define SUM_ROW(l, e) ((l) / 4 + (e) / 2 * 8)
#define SUM_COL(l, e) ((l) % 4 * 2 + (e) % 2)
#if A_ELEMENTS / PER_WORD == 4
#define MULTIPLY(c, a, b) \
    __asm__(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(SUM(&c, 0, 0)), "+f"(SUM(&c, 0, 1)), "+f"(SUM(&c, 0, 2)), "+f"(SUM(&c, 0, 3)) \
        : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]));
#else
#define MULTIPLY(c, a, b) \
    __asm__(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
        : "+f"(SUM(&c, 0, 0)), "+f"(SUM(&c, 0, 1)), "+f"(SUM(&c, 0, 2)), "+f"(SUM(&c, 0, 3)) \
        : "r"((a)[0]), "r"((a)[1]), "r"((b)[0]));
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
#define MULTIPLY(c, a, b) c = INSTRUCTION(OPERAND(a), OPERAND(b), c, 0, 0, 0);
#else
#if COPIES == 2  // RDNA 3
#define A_STEP_OF(l, e) (e)
#define SUM_ROW(l, e) ((e) * 2 + (l) / 16)
#define OPERAND(x) JOIN(as_, JOIN(ELEMENT_TYPE, 16))(EIGHT_OF(uint, x))
#else  // RDNA 4. AMD numbers the steps otherwise, but any order that both operands share gives the same sums.
#define A_STEP_OF(l, e) ((l) / 16 * 8 + (e))
#define SUM_ROW(l, e) ((l) / 16 * 8 + (e))
#define OPERAND(x) JOIN(as_, JOIN(ELEMENT_TYPE, 8))(FOUR_OF(uint, x))
#endif
#define MULTIPLY(c, a, b) c = INSTRUCTION(OPERAND(a), OPERAND(b), c);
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
#define MULTIPLY(c, a, b) c = INSTRUCTION(OPERAND(a), as_int8(EIGHT_OF(uint, b)), c);

#endif

#if defined(AMD) && !SIMULATED
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
// Intel's compiler is told the size. NVIDIA's warps and CDNA's waves have only one, and RDNA's _w32 built-ins do not
// build for waves of 64. With four threads on a core instead of eight, each of Intel's has 256 registers.
#if defined(INTEL) && !SIMULATED && MANY_REGISTERS
#define ON_SUBGROUPS __attribute__((intel_reqd_sub_group_size(SUBGROUP), annotate("num-thread-per-eu 4")))
#elif defined(INTEL) && !SIMULATED
#define ON_SUBGROUPS __attribute__((intel_reqd_sub_group_size(SUBGROUP)))
#else
#define ON_SUBGROUPS
#endif

// A block read takes one address for all lanes, and Intel's compiler must know that it is one.
#if defined(INTEL) && !SIMULATED
#define WARP_OF(worker) get_sub_group_id()
#else
#define WARP_OF(worker) ((worker) / SUBGROUP)
#endif

// No instruction moves across this. AMD's compiler would otherwise load more fragments ahead than it has registers for.
#if defined(AMD) && !SIMULATED
#define IN_ORDER __builtin_amdgcn_sched_barrier(0);
#else
#define IN_ORDER
#endif

// A word of the lower or the upper halves of two.
#if defined(AMD) && !SIMULATED
#define PAIR(low, high, upper) __builtin_amdgcn_perm(high, low, (upper) ? 0x07060302 : 0x05040100)
#else
#define PAIR(low, high, upper) ((upper) ? (low) >> 16 | ((high) & 0xffff0000u) : ((low) & 0xffffu) | (high) << 16)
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
// Adds half of the last place, and truncates. As a sum of floats, that needs no test for NaN.
INLINE uint2 JOIN(NAME, _round)(float4 x) {
    const uint4 bits = as_uint4(as_float4(as_uint4(x) & 0xff800000u) * 0x1p-8f + x);
    return (uint2)(PAIR(bits.x, bits.y, 1), PAIR(bits.z, bits.w, 1));
}
#define ROUNDED JOIN(NAME, _round)
#else
#define ROUNDED narrow_to_halves
#endif
