// Macros for every kernel. W, the vector width, is defined for each kernel separately and may be 1.
//
// Every template may use these, and its header lists the other macros that it takes from Python:
//   KERNEL, NAME, PARAMETERS, ARGUMENTS: the kernel's signature, and its parts
//   ITEM, GROUP, GROUP_SIZE: the work-item's number, its group's, and the work-items in a group
//   LOCAL_MEMORY: (bytes) declares `scratch`, an array of uint4
//   BEGIN, END: its first and last statements; BEGIN declares the run-time sizes
// A header has brackets around a macro that may be left undefined, and _n for any number. An included file has its own.
// SPLIT_X declares the index of the loop variable x along each axis that it stands for.
// Generated loads and stores handle `lanes` elements, from the column `col` on.

#define JOIN_NOW(a, b) a##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define WIDE(name) JOIN(name, W)
#define FLOATS WIDE(floats)
#define INTS WIDE(ints)
#define UINTS WIDE(uints)
#define AS_FLOAT(x) WIDE(AS_FLOAT_)(x)
#define AS_INT(x) WIDE(AS_INT_)(x)
#define AS_UINT(x) WIDE(AS_UINT_)(x)
#define CAST(T, x) WIDE(CAST_)(T, x)
#define LANE_IDS WIDE(LANE_IDS_)
#define ACTIVE (LANE_IDS < lanes)

// A compiler that is older than the processor leaves AVX-512 unused, unless each function asks for it.
#if defined(ON_AVX512) && defined(__x86_64__) && !defined(__AVX512F__)
#define FOR_THE_PROCESSOR __attribute__((target("arch=skylake-avx512"), min_vector_width(512)))
#define HAS_AVX512 1
#else
#define FOR_THE_PROCESSOR
#ifdef __AVX512F__
#define HAS_AVX512 1
#else
#define HAS_AVX512 0
#endif
#endif

#define INLINE static inline __attribute__((always_inline)) FOR_THE_PROCESSOR
#define NO_INLINE static __attribute__((noinline)) FOR_THE_PROCESSOR
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define QUOTIENT(a, b) ((idx)((uint)(a) / (uint)(b)))  // 64-bit division is several times slower
#define BLOCKS(count, block) QUOTIENT((count) + (block) - 1, block)

// Takes the fastest-varying coordinate off a flat position.
#define PEEL(name, flat, extent) const idx name = flat - QUOTIENT(flat, extent) * (extent); flat = QUOTIENT(flat, extent)

// NaN wins from either side, as in numpy.
#define LARGER(a, b) ((((a) > (b)) | ((a) != (a))) ? (a) : (b))
#define SMALLER(a, b) ((((a) < (b)) | ((a) != (a))) ? (a) : (b))
#define PLUS(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define ABSOLUTE_FLOAT(T, a) AS_FLOAT(AS_INT(a) & 0x7fffffff)
#define SIGN_FLOAT(T, a) ((a) > 0 ? (T)1 : (a) < 0 ? (T)-1 : (a))
#define DIVIDE_FLOAT(T, a, b) WIDE(quotient_)(a, b)
#define REMAINDER_FLOAT(T, a, b) WIDE(fmod_)(a, b)
#define DIVIDE_INTEGER(T, a, b) ((a) / ONE_WHERE(T, (b) == 0, b))
#define REMAINDER_INTEGER(T, a, b) ((a) % ONE_WHERE(T, ((b) <= 0) & ((b) + 1 >= 0), b))  // 0 and -1 can trap

// On PoCL a built-in function is a real call, and may not take 16 lanes. Oclgrind miscompiles the operators.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define CONVERT(T, x) __builtin_convertvector(x, T)
#define ABSOLUTE_INTEGER(T, a) ((a) < 0 ? -(a) : (a))
#define SIGN_INTEGER SIGN_FLOAT
#define ONE_WHERE(T, condition, x) ((condition) ? (T)1 : (x))
#else
#define CONVERT(T, x) JOIN(convert_, T)(x)
#define ABSOLUTE_INTEGER(T, a) CAST(T, abs(a))
#define SIGN_INTEGER(T, a) ((a) < 0 ? (T)-1 : min((T)(a), (T)1))
#define ONE_WHERE(T, condition, x) select((T)(x), (T)1, (T)(condition))
#endif

#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(pointer) __builtin_prefetch((const void *)(size_t)(pointer), 0, 2)
#define PREFETCH_TO_L1(pointer) __builtin_prefetch((const void *)(size_t)(pointer), 0, 3)
#else
#define PREFETCH(pointer)
#define PREFETCH_TO_L1(pointer)
#endif

// Pins a value's computation to this place. Without it LLVM hoists a tile's loads together, and runs out of registers.
#if defined(__clang__) && defined(__x86_64__) && defined(__AVX__)
#define KEEP_IN_ORDER(vector) __asm__ volatile("" : "+v"(vector))
#else
#define KEEP_IN_ORDER(vector)
#endif

// Empties the vector registers ahead of a tile. LLVM would keep an epilogue's constants there, and spill a sum instead.
#if defined(__clang__) && defined(__x86_64__) && defined(__AVX__)
#define FREE_REGISTERS __asm__ volatile("" ::: "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", \
    "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
#else
#define FREE_REGISTERS
#endif

// Hides how a pointer was computed, so that LLVM adds small constants to it rather than keeping a variable for each.
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer))
#else
#define OPAQUE(pointer)
#endif

// Runs STATEMENTS on each vector of the columns. Without mask registers a short vector costs a branch for each load and
// store, so the last one has its own copy.
#define EACH_VECTOR_OF(first, end, STATEMENTS) { \
    idx col = first, slot = 0; \
    if (W > 1 && !HAS_AVX512) { \
        NO_UNROLL for (; col + W <= (end); col += W, slot++) { const int lanes = W; STATEMENTS } \
        if (col < (end)) { const int lanes = ((end) - col) & (W - 1); STATEMENTS } \
    } else NO_UNROLL for (; col < (end); col += W, slot++) { const int lanes = LEAST((end) - col, W); STATEMENTS } \
}

typedef float floats1;
typedef int ints1;
typedef uint uints1;
#define AS_FLOAT_1 as_float
#define AS_INT_1 as_int
#define AS_UINT_1 as_uint
#define CAST_1(T, x) ((T)(x))
#define LANE_IDS_1 0
#define ANY_1(x) (x)

#define AS_FLOAT_4 as_float4
#define AS_INT_4 as_int4
#define AS_UINT_4 as_uint4
#define CAST_4 CONVERT
#define LANE_IDS_4 ((int4)(0, 1, 2, 3))
#define ANY_4 any

#define AS_FLOAT_8 as_float8
#define AS_INT_8 as_int8
#define AS_UINT_8 as_uint8
#define CAST_8 CONVERT
#define LANE_IDS_8 ((int8)(LANE_IDS_4, LANE_IDS_4 + 4))
#define ANY_8 any

#define AS_FLOAT_16 as_float16
#define AS_INT_16 as_int16
#define AS_UINT_16 as_uint16
#define CAST_16 CONVERT
#define LANE_IDS_16 ((int16)(LANE_IDS_8, LANE_IDS_8 + 8))
#define ANY_16(x) any((x).lo | (x).hi)

// A separate check reports an index that is out of range; here it only must not leave the buffer.
INLINE idx clamp_index(long index, idx size) {
    if (index < 0) index += size;
    return index < 0 ? 0 : index < size ? (idx)index : size - 1;
}

#define load_float_1(from) (*(from))
#if defined(__clang__) && defined(__F16C__)  // vload_half is a call on PoCL
#define FROM_HALF_8(bits) as_float8(__builtin_ia32_vcvtph2ps256(bits))
#define TO_HALF_8(values) as_short8(__builtin_ia32_vcvtps2ph256(values, 0))
INLINE float load_half_1(__global const half *from) { return FROM_HALF_8((short8)(*(__global const short *)from)).s0; }
#else
INLINE float load_half_1(__global const half *from) { return vload_half(0, from); }
#endif

#define store_half_1(to, value) vstore_half(value, 0, to)

// The upper half of a float's bits, rounded to the nearest even. NaN must not carry into infinity.
typedef ushort bf16;
#define ROUND_TO_BF16(bits) \
    (((bits) & 0x7fffffffu) > 0x7f800000u ? (bits) >> 16 | 0x40u : ((bits) + 0x7fffu + ((bits) >> 16 & 1u)) >> 16)
INLINE float load_bf16_1(__global const bf16 *from) { return as_float((uint)*from << 16); }
INLINE void store_bf16_1(__global bf16 *to, float value) { *to = ROUND_TO_BF16(as_uint(value)); }

// Floats that are integers, held in a narrow integer type.
#define EACH_INTEGER_TYPE(DEFINE) DEFINE(char) DEFINE(uchar) DEFINE(short)
#define ONE_INTEGER(T) \
    INLINE float load_integer_##T##_1(__global const T *from) { return *from; } \
    INLINE void store_integer_##T##_1(__global T *to, float value) { *to = (T)(int)value; }
EACH_INTEGER_TYPE(ONE_INTEGER)

// An element of a block-quantized tensor. `extra` holds a zero for each block, or the float for each quantized value.
#define ONE_ZERO 0
#define OWN_ZEROS 1
#define CODES 2
#define BLOCK_PARAMETERS __global const uchar *quantized, __global const void *scales, const int scale_type, \
    __global const float *extra, const int kind, const float zero, const uint bits, const uint block_size
enum { FLOAT_SCALES, HALF_SCALES, BF16_SCALES };
INLINE float load_scale(__global const void *scales, const int type, uint block) {
    if (type == FLOAT_SCALES) return ((__global const float *)scales)[block];
    return type == HALF_SCALES ? load_half_1((__global const half *)scales + block) : load_bf16_1((__global const bf16 *)scales + block);
}
INLINE float load_blocks_1(BLOCK_PARAMETERS, uint at) {
    const uint each = 8 / bits, q = quantized[at / each] >> at % each * bits & (1 << bits) - 1, block = at / block_size;
    return (kind == CODES ? extra[q] : q - (kind == OWN_ZEROS ? extra[block] : zero)) * load_scale(scales, scale_type, block);
}

INLINE float round_to_half(float x) {
    ushort bits;
    vstore_half(x, 0, (__private half *)&bits);
    return vload_half(0, (const __private half *)&bits);
}
