// Reads ggml's quantized types. A ggml_type is a row of storage.py, and is a constant wherever it is used.
// `j` is a value's position in its block. Blocks are aligned to two bytes only.

typedef struct { uint offset, bits, run; } ggml_field;
typedef struct {
    uint block_size, block_bytes;
    ggml_field low, high;
    int zero, scale_at, offset_at, sub_size, sub_scales;
} ggml_type;
enum { GGML_NONE, GGML_NIBBLES, GGML_SIX_BITS, GGML_SIX_BIT_PAIRS, GGML_BYTES };

typedef uint uint_at_2 __attribute__((aligned(2)));
INLINE uint ggml_word(__global const uchar *from) { return *(__global const uint_at_2 *)from; }
INLINE uint ggml_byte(const ggml_field field, uint j) {
    return field.offset + j / (field.run * 8 / field.bits) * field.run + j % field.run;
}
INLINE uint ggml_shift(const ggml_field field, uint j) { return j / field.run * field.bits % 8; }
INLINE uint ggml_mask(const ggml_field field) { return (1 << field.bits) - 1; }

// What turns a signed byte into one that is 128 more.
INLINE uint ggml_sign(const ggml_type type) { return type.low.bits == 8 ? 0x80 : 0; }

// A K-quant's integer scales (x) and offsets (y) for the four sub-blocks from 4 * n on, one in each byte.
INLINE uint2 ggml_sub_scales(const ggml_type type, __global const uchar *block, uint n) {
    const uint nibbles = 0x0f0f0f0f, above = 0x30303030;
    if (type.sub_scales == GGML_BYTES) return (uint2)(ggml_word(block + 192 + 4 * n) ^ 0x80808080, 0);
    if (type.sub_scales == GGML_NIBBLES) return (uint2)ggml_word(block + 4 * n) >> (uint2)(0, 4) & nibbles;
    if (type.sub_scales == GGML_SIX_BITS) {
        const uint low = ggml_word(block + 96 + n % 2 * 4) >> n / 2 * 4, high = ggml_word(block + 104) >> 2 * n;
        return (uint2)((low & nibbles) | (high << 4 & above), 0);
    }
    const uint scales = ggml_word(block + 4), offsets = ggml_word(block + 8), rest = ggml_word(block + 12);
    return (uint2)(n ? (rest & nibbles) | (scales >> 2 & above) : scales & (nibbles | above),
                   n ? (rest >> 4 & nibbles) | (offsets >> 2 & above) : offsets & (nibbles | above));
}
INLINE int ggml_sub_scale_zero(const ggml_type type) {
    return type.sub_scales == GGML_BYTES ? 128 : type.sub_scales == GGML_SIX_BITS ? 32 : 0;
}

// The block's own scale (x) and offset (y). A K-quant stores the offset's negative.
INLINE float2 ggml_block_scale(const ggml_type type, __global const uchar *block) {
    const float offset = type.offset_at < 0 ? 0 : load_half_1((__global const half *)(block + type.offset_at));
    return (float2)(load_half_1((__global const half *)(block + type.scale_at)), type.sub_scales ? -offset : offset);
}

// The scale (x) and the offset (y) of a value.
INLINE float2 ggml_scale(const ggml_type type, __global const uchar *block, uint j) {
    const float2 own = ggml_block_scale(type, block);
    if (!type.sub_scales) return own;
    const uint sub = j / type.sub_size;
    const uint2 bytes = ggml_sub_scales(type, block, sub / 4);
    const int scale = (int)(bytes.x >> sub % 4 * 8 & 255) - ggml_sub_scale_zero(type), offset = bytes.y >> sub % 4 * 8 & 255;
    return (float2)(own.x * scale, own.y * offset);
}

// The quantized values from j on, which is a multiple of 4, one in each byte.
INLINE uint ggml_field_bytes(const ggml_field field, __global const uchar *block, uint j) {
    if (!field.bits) return 0;
    if (field.run == 1) return (block[ggml_byte(field, j)] >> j % 8 & 15) * 0x00204081 & 0x01010101;
    return ggml_word(block + ggml_byte(field, j)) >> ggml_shift(field, j) & ggml_mask(field) * 0x01010101;
}
INLINE uint ggml_bytes(const ggml_type type, __global const uchar *block, uint j) {
    const uint high = ggml_field_bytes(type.high, block, j) << type.low.bits;
    return (ggml_field_bytes(type.low, block, j) | high) ^ ggml_sign(type) * 0x01010101;
}

INLINE float load_ggml_1(const ggml_type type, __global const uchar *blocks, uint at) {
    __global const uchar *block = blocks + at / type.block_size * type.block_bytes;
    const uint j = at % type.block_size;
    const float2 scale = ggml_scale(type, block, j);
    const float value = ((int)(ggml_bytes(type, block, j - j % 4) >> j % 4 * 8 & 255) - type.zero) * scale.x;
    return type.offset_at < 0 ? value : value + scale.y;
}
