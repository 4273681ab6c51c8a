// Loads and stores for vectors of four lanes. A GPU moves one at once only if it is aligned.
// Each touches its first `lanes` elements. With ALIGNED_VECTOR for `lanes`, the caller vouches for the alignment.

typedef float4 floats4;
typedef int4 ints4;
typedef uint4 uints4;

#define IS_VECTOR(pointer, BYTES) (stride == 1 && (lanes > 4 || (lanes == 4 && (uint)(size_t)(pointer) % (4 * BYTES) == 0)))

#define LOADER(NAME, T, BYTES, V, ONE, FOUR) \
    INLINE V load_##NAME##_4(__global const T *from, idx stride, int lanes) { \
        if (IS_VECTOR(from, BYTES)) return FOUR; \
        V result = (V)ONE(from); \
        if (lanes > 1) result.y = ONE(from + stride); \
        if (lanes > 2) result.z = ONE(from + 2 * stride); \
        if (lanes > 3) result.w = ONE(from + 3 * stride); \
        return result; \
    }
#define STORER(NAME, T, BYTES, V, ONE, FOUR) \
    INLINE void store_##NAME##_4(__global T *to, idx stride, int lanes, V value) { \
        if (IS_VECTOR(to, BYTES)) { \
            FOUR; \
            return; \
        } \
        ONE(to, value.x); \
        if (lanes > 1) ONE(to + stride, value.y); \
        if (lanes > 2) ONE(to + 2 * stride, value.z); \
        if (lanes > 3) ONE(to + 3 * stride, value.w); \
    }
#define READ(T) (*(__global const T *)from)
#define WRITE(T) *(__global T *)to
#define GET(from) (*(from))
#define PUT(to, value) *(to) = (value)

LOADER(float, float, 4, float4, GET, READ(float4))
STORER(float, float, 4, float4, PUT, WRITE(float4) = value)
LOADER(int, int, 4, int4, GET, READ(int4))
STORER(int, int, 4, int4, PUT, WRITE(int4) = value)
#define INTEGER_VECTORS_OF(T) \
    LOADER(integer_##T, T, sizeof(T), float4, load_integer_##T##_1, CONVERT(float4, READ(T##4))) \
    STORER(integer_##T, T, sizeof(T), float4, store_integer_##T##_1, WRITE(T##4) = CONVERT(T##4, CONVERT(int4, value)))
EACH_INTEGER_TYPE(INTEGER_VECTORS_OF)

// Through integers, since a driver's vloada_half4 may read the halves one by one.
INLINE float4 widen_halves(uint2 bits) { return vload_half4(0, (const __private half *)&bits); }
INLINE uint2 narrow_to_halves(float4 values) {
    uint2 bits;
    vstore_half4(values, 0, (__private half *)&bits);
    return bits;
}
LOADER(half, half, 2, float4, load_half_1, widen_halves(READ(uint2)))
STORER(half, half, 2, float4, store_half_1, WRITE(uint2) = narrow_to_halves(value))

INLINE float4 widen_bf16(uint2 bits) { return as_float4((uint4)(bits.x << 16, bits.x, bits.y << 16, bits.y) & 0xffff0000u); }
INLINE uint2 narrow_to_bf16(float4 values) {
    const uint4 bits = ROUND_TO_BF16(as_uint4(values));
    return bits.even | bits.odd << 16;
}
LOADER(bf16, bf16, 2, float4, load_bf16_1, widen_bf16(READ(uint2)))
STORER(bf16, bf16, 2, float4, store_bf16_1, WRITE(uint2) = narrow_to_bf16(value))

// A bool is a byte in memory, and 0 or -1 in a lane.
#define GET_BOOL(from) (-(int)(*(from) != 0))
#define PUT_BOOL(to, value) *(to) = (value) & 1
LOADER(uchar, uchar, 1, int4, GET_BOOL, CONVERT(int4, READ(uchar4)) != 0)
STORER(uchar, uchar, 1, int4, PUT_BOOL, WRITE(uchar4) = CONVERT(uchar4, value & 1))
