// A single row times weights in one of ggml's types. Four columns belong to 2^worker_bits work-items. Each takes 16
// values of them at a time, which have one scale, and shares the row's loads among the columns.
//
// Takes:
//   LOAD_A, A_BATCH, A_ROW, A_K: loads (at), and the offsets that lead there
//   QUANTIZED, TYPE: a pointer to the weights, and their ggml_type
//   SPLIT_ROW, EPILOGUE: the work on each `root`

#include "gpu/butterfly.cl"

#define SHIFTER 0x1p23f  // an integer in its low bits adds to it, which is several times faster than a conversion
#define EACH(name) UNROLL for (int name = 0; name < 4; name++)

KERNEL {
    SCRATCH
    BEGIN
    const int worker = get_local_id(0), workers = 1 << worker_bits, place = worker & (workers - 1);
    const idx batch = 0, part = 0, row = 0, col = (GROUP * (GROUP_SIZE >> worker_bits) + (worker >> worker_bits)) * 4;
    const uint pitch = (uint)k_count / TYPE.block_size * TYPE.block_bytes;
    float totals[4] = {0, 0, 0, 0};
    NO_UNROLL for (uint k = 16 * place; k < k_count && col < col_count; k += 16 * workers) {
        float4 x[4];
        EACH(n) x[n] = LOAD_A(A_BATCH(0) + A_ROW(0) + A_K(k + 4 * n));
        const float4 x_sums = x[0] + x[1] + x[2] + x[3];
        const uint j = k % TYPE.block_size / 16 * 16;
        EACH(c) {
            __global const uchar *block = QUANTIZED + LEAST(col + c, col_count - 1) * pitch + k / TYPE.block_size * TYPE.block_bytes;
            float sum = 0;
            EACH(n) {
                const uint4 bytes = (uint4)ggml_bytes(TYPE, block, j + 4 * n) >> (uint4)(0, 8, 16, 24) & 255;
                const float4 q = as_float4(bytes | as_uint(SHIFTER)) - (SHIFTER + TYPE.zero);
                sum = q.x * x[n].x + (q.y * x[n].y + (q.z * x[n].z + (q.w * x[n].w + sum)));
            }
            const float2 scale = ggml_scale(TYPE, block, j);
            totals[c] += sum * scale.x;
            if (TYPE.offset_at >= 0) totals[c] += (x_sums.x + x_sums.y + x_sums.z + x_sums.w) * scale.y;
        }
    }
    float4 root = (float4)(totals[0], totals[1], totals[2], totals[3]);
    BUTTERFLY(float4, root, PLUS, 1, workers)
    if (place == 0 && col < col_count) {
        const int lanes = LEAST(col_count - col, 4);
        SPLIT_ROW
        EPILOGUE
    }
    END
}
