// Unpacks quantized weights from registers. Every `i` and `count` is a constant.

typedef uint4 uint4_at_2 __attribute__((aligned(2)));
typedef uint4 uint4_at_4 __attribute__((aligned(4)));
typedef uint4 uint4_at_16;

// As ggml_field_bytes for the values from j + i on, given the words that hold the `count` from j on.
// `count` is a power of two, and j a multiple of it.
INLINE uint ggml_field_of(const ggml_field field, const uint *words, const uint count, uint j, const uint i) {
    if (!field.bits) return 0;
    if (field.run == 1) return (words[0] >> i & 15) * 0x00204081 & 0x01010101;
    const uint word = words[i % field.run / 4] >> (count * field.bits < 8 * field.run ? ggml_shift(field, j) : 0);
    return word >> ggml_shift(field, i) & ggml_mask(field) * 0x01010101;
}

// AMD converts any byte of a register at once, unless its compiler has folded the word's mask into each byte's.
INLINE float4 floats_of_bytes(uint word) {
#ifdef __AMDGCN__
    __asm__("" : "+v"(word));
#endif
    const uchar4 bytes = as_uchar4(word);
    return (float4)(bytes.x, bytes.y, bytes.z, bytes.w);
}

// Intel converts at once only what starts at a register's lowest byte. So each factor is a byte with all below it,
// and the row is changed to make up for that: dot(floats_of_prefixes(word), for_prefixes(x)) is that of the bytes and x.
INLINE float4 floats_of_prefixes(uint word) { return (float4)((uchar)word, (ushort)word, word & 0xffffff, word); }
INLINE float4 for_prefixes(float4 x) {
    const float4 scaled = x * (float4)(1, 0x1p-8f, 0x1p-16f, 0x1p-24f);
    return scaled - (float4)(scaled.yzw, 0);
}
