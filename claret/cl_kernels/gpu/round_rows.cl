// Rounds each block of a row to signed bytes, for gemm_bytes.cl. A work-item has one block.
//
// Takes:
//   LOAD_A, A_BATCH, A_ROW, A_K: loads four values (at), and the offsets that lead there
//   BLOCK, BYTES, SCALES: the values of a block, and pointers to their bytes and to two floats for each block

#define EACH(name, count) UNROLL for (int name = 0; name < (count); name++)

KERNEL {
    BEGIN
    if (ITEM >= items) return;
    idx row = ITEM;
    PEEL(block, row, block_count);
    float4 x[BLOCK / 4];
    int4 highest = 0, sum = 0;  // as bits, among which NaN is the highest
    EACH(w, BLOCK / 4) {
        x[w] = LOAD_A(A_BATCH(0) + A_ROW(row) + A_K(block * BLOCK + 4 * w));
        highest = max(highest, as_int4(x[w]) & 0x7fffffff);
    }
    const float largest = as_float(max(max(highest.x, highest.y), max(highest.z, highest.w)));
    const float inverse = largest > 1e-36f ? 127 / largest : 0, scale = largest * (1.0f / 127);
    uint words[BLOCK / 4];
    EACH(w, BLOCK / 4) {
        const int4 q = convert_int4_rte(x[w] * inverse);
        words[w] = as_uint(convert_char4(q));
        sum += q;
    }
    EACH(v, BLOCK / 16)
        ((__global uint4 *)BYTES)[ITEM * (BLOCK / 16) + v] = (uint4)(words[4 * v], words[4 * v + 1], words[4 * v + 2], words[4 * v + 3]);
    ((__global float2 *)SCALES)[ITEM] = (float2)(scale, scale * (sum.x + sum.y + sum.z + sum.w));
    END
}
