// Loads, stores and shuffles for vectors of W lanes. A load or store touches only its first `lanes` elements.

typedef WIDE(float) FLOATS;
typedef WIDE(int) INTS;
typedef WIDE(uint) UINTS;
typedef FLOATS WIDE(unaligned_floats) __attribute__((aligned(4)));
typedef float4 unaligned_four __attribute__((aligned(4)));
typedef float2 unaligned_two __attribute__((aligned(4)));
typedef float __attribute__((may_alias)) any_float;
typedef int __attribute__((may_alias)) any_int;
typedef union { FLOATS all; float lane[W]; } WIDE(float_lanes);
typedef union { INTS all; int lane[W]; } WIDE(int_lanes);

INLINE FLOATS WIDE(load_float_)(__global const float *from, idx stride, int lanes) {
    if (stride == 1) {
#if W == 16 && HAS_AVX512
        return __builtin_ia32_loadups512_mask((const float *)(size_t)from, (FLOATS)0, (ushort)((1u << (uint)lanes) - 1));
#else
        if (lanes == W) return *(__global const WIDE(unaligned_floats) *)from;
#if W == 8 && defined(__AVX__)
        return __builtin_ia32_maskloadps256((const FLOATS *)(size_t)from, ACTIVE);
#endif
#endif
    }
    WIDE(float_lanes) result;
    UNROLL for (int i = 0; i < W; i++) result.lane[i] = from[(i < lanes ? i : 0) * stride];
    return result.all;
}

INLINE void WIDE(store_float_)(__global float *to, idx stride, int lanes, FLOATS value) {
    if (stride == 1) {
#if W == 16 && HAS_AVX512
        __builtin_ia32_storeups512_mask((float *)(size_t)to, value, (ushort)((1u << (uint)lanes) - 1));
        return;
#else
        if (lanes == W) {
            *(__global WIDE(unaligned_floats) *)to = value;
            return;
        }
#if W == 8  // AMD's masked store is slower than these
        if (lanes & 4) *(__global unaligned_four *)to = value.lo, value.lo = value.hi, to += 4;
        if (lanes & 2) *(__global unaligned_two *)to = value.s01, value.s01 = value.s23, to += 2;
        if (lanes & 1) *to = value.s0;
        return;
#endif
#endif
    }
    WIDE(float_lanes) source;
    source.all = value;
    NO_UNROLL for (int i = 0; i < lanes; i++) to[i * stride] = source.lane[i];
}

INLINE INTS WIDE(load_int_)(__global const int *from, idx stride, int lanes) {
    return AS_INT(WIDE(load_float_)((__global const float *)from, stride, lanes));
}

INLINE void WIDE(store_int_)(__global int *to, idx stride, int lanes, INTS value) {
    WIDE(store_float_)((__global float *)to, stride, lanes, AS_FLOAT(value));
}

typedef WIDE(short) WIDE(unaligned_shorts) __attribute__((aligned(2)));
typedef union { WIDE(short) all; short lane[W]; } WIDE(short_lanes);

INLINE FLOATS WIDE(load_half_)(__global const half *from, idx stride, int lanes) {
    WIDE(short_lanes) bits;
    if (stride == 1 && lanes == W) {
        bits.all = *(__global const WIDE(unaligned_shorts) *)from;
    } else {
        UNROLL for (int i = 0; i < W; i++) bits.lane[i] = ((__global const short *)from)[(i < lanes ? i : 0) * stride];
    }
#if defined(FROM_HALF_8) && W == 8
    return FROM_HALF_8(bits.all);
#elif defined(FROM_HALF_8) && W == 16
    return (float16)(FROM_HALF_8(bits.all.lo), FROM_HALF_8(bits.all.hi));
#else
    return WIDE(vload_half)(0, (const __private half *)&bits);
#endif
}

INLINE void WIDE(store_half_)(__global half *to, idx stride, int lanes, FLOATS value) {
    WIDE(short_lanes) bits;
#if defined(TO_HALF_8) && W == 8
    bits.all = TO_HALF_8(value);
#elif defined(TO_HALF_8) && W == 16
    bits.all = (short16)(TO_HALF_8(value.lo), TO_HALF_8(value.hi));
#else
    WIDE(vstore_half)(value, 0, (__private half *)&bits);
#endif
    if (stride == 1 && lanes == W) {
        *(__global WIDE(unaligned_shorts) *)to = bits.all;
    } else {
        NO_UNROLL for (int i = 0; i < lanes; i++) ((__global short *)to)[i * stride] = bits.lane[i];
    }
}

typedef WIDE(ushort) WIDE(unaligned_bf16) __attribute__((aligned(2)));

INLINE FLOATS WIDE(load_bf16_)(__global const bf16 *from, idx stride, int lanes) {
    if (stride == 1 && lanes == W) return AS_FLOAT(CONVERT(WIDE(uint), *(__global const WIDE(unaligned_bf16) *)from) << 16);
    WIDE(float_lanes) result;
    UNROLL for (int i = 0; i < W; i++) result.lane[i] = load_bf16_1(from + (i < lanes ? i : 0) * stride);
    return result.all;
}

INLINE void WIDE(store_bf16_)(__global bf16 *to, idx stride, int lanes, FLOATS value) {
    WIDE(int_lanes) bits;
    bits.all = AS_INT(ROUND_TO_BF16(AS_UINT(value)));
    if (stride == 1 && lanes == W) {
        *(__global WIDE(unaligned_bf16) *)to = CONVERT(WIDE(ushort), bits.all);
    } else {
        NO_UNROLL for (int i = 0; i < lanes; i++) to[i * stride] = bits.lane[i];
    }
}

#define INTEGER_VECTORS_OF(T) \
    typedef WIDE(T) WIDE(unaligned_##T) __attribute__((aligned(1))); \
    INLINE FLOATS WIDE(load_integer_##T##_)(__global const T *from, idx stride, int lanes) { \
        if (stride == 1 && lanes == W) return CONVERT(WIDE(float), *(__global const WIDE(unaligned_##T) *)from); \
        WIDE(float_lanes) result; \
        UNROLL for (int i = 0; i < W; i++) result.lane[i] = from[(i < lanes ? i : 0) * stride]; \
        return result.all; \
    } \
    INLINE void WIDE(store_integer_##T##_)(__global T *to, idx stride, int lanes, FLOATS value) { \
        WIDE(int_lanes) source; \
        source.all = CONVERT(WIDE(int), value); \
        if (stride == 1 && lanes == W) *(__global WIDE(unaligned_##T) *)to = CONVERT(WIDE(T), source.all); \
        else NO_UNROLL for (int i = 0; i < lanes; i++) to[i * stride] = source.lane[i]; \
    }
EACH_INTEGER_TYPE(INTEGER_VECTORS_OF)

// A bool is a byte in memory, and 0 or -1 in a lane.
INLINE INTS WIDE(load_uchar_)(__global const uchar *from, idx stride, int lanes) {
    WIDE(int_lanes) result;
    if (stride == 1 && lanes == W) {
        UNROLL for (int i = 0; i < W; i++) result.lane[i] = from[i];
    } else {
        result.all = 0;
        NO_UNROLL for (int i = 0; i < lanes; i++) result.lane[i] = from[i * stride];
    }
    return result.all != 0;
}

INLINE void WIDE(store_uchar_)(__global uchar *to, idx stride, int lanes, INTS value) {
    WIDE(int_lanes) source;
    source.all = value & 1;
    NO_UNROLL for (int i = 0; i < lanes; i++) to[i * stride] = source.lane[i];
}

// The even or odd lanes within each group of four, and the even or odd groups. Each is one instruction.
#if W == 4
#define EVEN_LANES(a, b) (FLOATS)(a.s02, b.s02)
#define ODD_LANES(a, b) (FLOATS)(a.s13, b.s13)
#define EVEN_GROUPS(a, b) a
#define ODD_GROUPS(a, b) b
#elif W == 8
#define EVEN_LANES(a, b) (FLOATS)(a.s02, b.s02, a.s46, b.s46)
#define ODD_LANES(a, b) (FLOATS)(a.s13, b.s13, a.s57, b.s57)
#define EVEN_GROUPS(a, b) (FLOATS)(a.lo, b.lo)
#define ODD_GROUPS(a, b) (FLOATS)(a.hi, b.hi)
#else
#define EVEN_LANES(a, b) (FLOATS)(a.s02, b.s02, a.s46, b.s46, a.s8a, b.s8a, a.sce, b.sce)
#define ODD_LANES(a, b) (FLOATS)(a.s13, b.s13, a.s57, b.s57, a.s9b, b.s9b, a.sdf, b.sdf)
#define EVEN_GROUPS(a, b) (FLOATS)(a.s0123, a.s89ab, b.s0123, b.s89ab)
#define ODD_GROUPS(a, b) (FLOATS)(a.s4567, a.scdef, b.s4567, b.scdef)
#endif
#if W == 16 && !HAS_AVX512
#define PIN(vector)
#else
#define PIN KEEP_IN_ORDER  // LLVM would merge the steps into longer sequences
#endif
#define SEPARATE(block, count, stride, EVEN, ODD) UNROLL for (int span = 1; span < count; span *= 2) { \
    FLOATS next[count]; \
    UNROLL for (int i = 0; i < count / 2; i++) { \
        FLOATS a = (block)[2 * i * stride], b = (block)[(2 * i + 1) * stride]; \
        next[i] = EVEN(a, b), next[i + count / 2] = ODD(a, b); \
    } \
    UNROLL for (int i = 0; i < count; i++) { PIN(next[i]); (block)[i * stride] = next[i]; } \
}

// Separating even from odd elements log2(n) times transposes n x n of them: first the groups, and then each group.
INLINE void WIDE(transpose_)(FLOATS *block) {
    UNROLL for (int at = 0; at < 4; at++) SEPARATE(block + at, W / 4, 4, EVEN_GROUPS, ODD_GROUPS)
    UNROLL for (int at = 0; at < W; at += 4) SEPARATE(block + at, 4, 1, EVEN_LANES, ODD_LANES)
}
