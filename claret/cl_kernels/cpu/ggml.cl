// Reads ggml's quantized values into vectors of 32 bytes. See codegen/ggml.cl.

typedef uint4 ggml_words4 __attribute__((aligned(2)));
typedef uint8 ggml_words8 __attribute__((aligned(2)));

INLINE uint8 ggml_field_bytes32(const ggml_field field, __global const uchar *block, uint j) {
    if (!field.bits) return 0;
    __global const uchar *from = block + ggml_byte(field, j);
    const uint mask = ggml_mask(field) * 0x01010101;
    if (field.run == 1) return ((uint8)ggml_word(from) >> (uint8)(0, 4, 8, 12, 16, 20, 24, 28) & 15) * 0x00204081 & mask;
    if (field.run > 16) return *(__global const ggml_words8 *)from >> ggml_shift(field, j) & mask;
    const uint4 words = *(__global const ggml_words4 *)from;
    return (uint8)(words, words) >> (uint8)((uint4)0, (uint4)field.bits) & mask;
}

// The values from j on, which is a multiple of 32.
INLINE uint8 ggml_bytes32(const ggml_type type, __global const uchar *block, uint j) {
    const uint8 high = ggml_field_bytes32(type.high, block, j) << type.low.bits;
    return (ggml_field_bytes32(type.low, block, j) | high) ^ ggml_sign(type) * 0x01010101;
}

INLINE uint8 ggml_field_bytes_of_two(const ggml_field field, __global const uchar *first, __global const uchar *second, uint j) {
    if (!field.bits) return 0;
    const uint mask = ggml_mask(field) * 0x01010101, at = ggml_byte(field, j);
    if (field.run == 1) {
        const uint8 words = (uint8)(((uint8)ggml_word(first + field.offset)).lo, ((uint8)ggml_word(second + field.offset)).hi);
        return (words >> ((uint8)(0, 4, 8, 12, 0, 4, 8, 12) + j) & 15) * 0x00204081 & mask;
    }
    return (uint8)(*(__global const ggml_words4 *)(first + at), *(__global const ggml_words4 *)(second + at)) >> ggml_shift(field, j) & mask;
}

// The 16 values from j on of two blocks, side by side.
INLINE uint8 ggml_bytes_of_two(const ggml_type type, __global const uchar *first, __global const uchar *second, uint j) {
    const uint8 high = ggml_field_bytes_of_two(type.high, first, second, j) << type.low.bits;
    return (ggml_field_bytes_of_two(type.low, first, second, j) | high) ^ ggml_sign(type) * 0x01010101;
}

// The float16 at byte `at` of two blocks, each in four lanes.
INLINE float8 ggml_halves_of_two(__global const uchar *first, __global const uchar *second, int at) {
#ifdef FROM_HALF_8
    short8 low = *(__global const short *)(first + at), high = *(__global const short *)(second + at);
    KEEP_IN_ORDER(low);  // or LLVM spreads the halves in general registers
    KEEP_IN_ORDER(high);
    return FROM_HALF_8((short8)(low.lo, high.hi));
#else
    return (float8)((float4)load_half_1((__global const half *)(first + at)), (float4)load_half_1((__global const half *)(second + at)));
#endif
}
