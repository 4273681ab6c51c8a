// The 32 quantized values from j on, which is a multiple of 32, one in each byte. See codegen/ggml.cl.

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

INLINE uint8 ggml_bytes32(const ggml_type type, __global const uchar *block, uint j) {
    const uint8 high = ggml_field_bytes32(type.high, block, j) << type.low.bits;
    return (ggml_field_bytes32(type.low, block, j) | high) ^ ggml_sign(type) * 0x01010101;
}
