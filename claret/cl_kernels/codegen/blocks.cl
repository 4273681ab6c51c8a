// W elements of a block-quantized tensor. Those that start at a multiple of W share a block, and whole words.

INLINE FLOATS WIDE(load_blocks_)(BLOCK_PARAMETERS, uint at, idx stride, int lanes) {
    union { FLOATS all; UINTS words; float lane[W]; uint word[W]; } result;
    if (stride != 1 || at % W || block_size % 16) {
        result.all = 0;
        NO_UNROLL for (int i = 0; i < LEAST(lanes, W); i++)
            result.lane[i] = load_blocks_1(quantized, scales, extra, kind, zero, bits, block_size, at + i * stride);
        return result.all;
    }
    const uint each = 32 / bits, block = at / block_size;
    __global const uint *words = (__global const uint *)quantized + at / each;
    result.words = (UINTS)words[0];
    UNROLL for (uint i = 1; i < W / each; i++) result.words = LANE_IDS >= (int)(i * each) ? (UINTS)words[i] : result.words;
    result.words = result.words >> (AS_UINT(LANE_IDS) % each + (W < each ? at % each : 0)) * bits & (1 << bits) - 1;
    if (kind != CODES) return (CONVERT(WIDE(float), AS_INT(result.words)) - (kind == OWN_ZEROS ? extra[block] : zero)) * scales[block];
    UNROLL for (int i = 0; i < W; i++) result.lane[i] = extra[result.word[i]];
    return result.all * scales[block];
}
