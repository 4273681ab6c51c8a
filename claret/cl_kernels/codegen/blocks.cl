// W elements of a block-quantized tensor. Those that start at a multiple of W share a block, and whole words.

INLINE FLOATS WIDE(load_blocks_)(BLOCK_PARAMETERS, uint at, idx stride, int lanes) {
    union { FLOATS all; UINTS words; float lane[W]; uint word[W]; } result;
    if (stride != 1 || at % W || block_size % 16) {
        result.all = 0;
        NO_UNROLL for (int i = 0; i < LEAST(lanes, W); i++)
            result.lane[i] = load_blocks_1(quantized, scales, scale_type, extra, kind, zero, bits, block_size, at + i * stride);
        return result.all;
    }
    const uint each = 32 / bits, block = at / block_size;
    __global const uint *words = (__global const uint *)quantized + at / each;
    result.words = (UINTS)words[0];
    UNROLL for (uint i = 1; i < W / each; i++) result.words = LANE_IDS >= (int)(i * each) ? (UINTS)words[i] : result.words;
    result.words = result.words >> (AS_UINT(LANE_IDS) % each + (W < each ? at % each : 0)) * bits & (1 << bits) - 1;
    const float scale = load_scale(scales, scale_type, block);
    if (kind != CODES) return (CONVERT(WIDE(float), AS_INT(result.words)) - (kind == OWN_ZEROS ? extra[block] : zero)) * scale;
    UNROLL for (int i = 0; i < W; i++) result.lane[i] = extra[result.word[i]];
    return result.all * scale;
}

INLINE UINTS WIDE(ggml_field_)(const ggml_field field, __global const uchar *block, uint j) {
    if (!field.bits) return 0;
    if (field.run == 1) return (UINTS)(ggml_word(block + field.offset) >> j) >> AS_UINT(LANE_IDS) & 1;
#if W == 4
    const UINTS bytes = (UINTS)ggml_word(block + ggml_byte(field, j)) >> (UINTS)(0, 8, 16, 24);
#else
    const UINTS bytes = CONVERT(WIDE(uint), *(__global const WIDE(unaligned_uchar) *)(block + ggml_byte(field, j)));
#endif
    return bytes >> ggml_shift(field, j) & ggml_mask(field);
}

INLINE FLOATS WIDE(load_ggml_)(const ggml_type type, __global const uchar *blocks, uint at, idx stride, int lanes) {
    if (stride != 1 || at % W) {
        union { FLOATS all; float lane[W]; } result = {0};
        NO_UNROLL for (int i = 0; i < LEAST(lanes, W); i++) result.lane[i] = load_ggml_1(type, blocks, at + i * stride);
        return result.all;
    }
    __global const uchar *block = blocks + at / type.block_size * type.block_bytes;
    const uint j = at % type.block_size;
    const UINTS q = WIDE(ggml_field_)(type.low, block, j) | WIDE(ggml_field_)(type.high, block, j) << type.low.bits;
    const float2 scale = ggml_scale(type, block, j);
    const FLOATS values = CONVERT(WIDE(float), AS_INT(q ^ ggml_sign(type)) - type.zero) * scale.x;
    return type.offset_at < 0 ? values : values + scale.y;
}
