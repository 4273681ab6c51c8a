// Reads quantized weights a word at a time. Every `at` and `i` is a constant, so equal loads become one.

INLINE uint word_at(const uint alignment, __global const uchar *from, const uint at) {
    if (alignment % 4) return ggml_word(from + at);
    if (alignment % 16) return *(__global const uint *)(from + at);
    const uint4 words = *(__global const uint4 *)(from + at / 16 * 16);
    return at % 16 == 0 ? words.x : at % 16 == 4 ? words.y : at % 16 == 8 ? words.z : words.w;
}

// As ggml_bytes for the values from j + i on, where j is a multiple of a power of two that exceeds i.
INLINE uint ggml_field_bytes_at(const ggml_type type, const ggml_field field, __global const uchar *block, uint j, const uint i) {
    if (!field.bits) return 0;
    const uint alignment = type.block_bytes | field.offset;
    if (field.run == 1) return (word_at(alignment, block + field.offset, 0) >> i & 15) * 0x00204081 & 0x01010101;
    const uint word = word_at(alignment, block + ggml_byte(field, j), ggml_byte(field, i) - field.offset);
    return word >> ggml_shift(field, j) >> ggml_shift(field, i) & ggml_mask(field) * 0x01010101;
}
INLINE uint ggml_bytes_at(const ggml_type type, __global const uchar *block, uint j, const uint i) {
    const uint high = ggml_field_bytes_at(type, type.high, block, j, i) << type.low.bits;
    return (ggml_field_bytes_at(type, type.low, block, j, i) | high) ^ ggml_sign(type) * 0x01010101;
}

// Of ONNX's packed values: a word whose byte i * bits / 8 % 4 is value i.
INLINE uint packed_bytes_at(const uint bits, __global const uchar *from, const uint i) {
    return word_at(16, from, i * bits / 32 * 4) >> i * bits % 8 & ((1 << bits) - 1) * 0x01010101u;
}
