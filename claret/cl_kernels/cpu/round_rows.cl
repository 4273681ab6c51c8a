// Rounds each block of a row to signed bytes, for blocks.cl. Its record ends with its scale, and SUM_FACTOR times
// the sum of its bytes.
//
// Takes:
//   LOAD_A, A_BATCH, A_ROW, A_K: loads (at), and the offsets that lead there
//   ROUNDED, [PLANES]: pointers to the records, and to a single row's planes
//   BITS, BLOCK, SUM_FACTOR, FOR_GGML: of the weights that the rows will meet
//   SHORT_SUMS: whether the sum is two of 16 bits, for the low and the high halves of the words
//   ROWS: of a work-item

#define FOLD(x, COMBINE) UNROLL for (int span = 1; span < 16; span *= 2) \
    x = COMBINE(((int16)(x.even, x.even)), ((int16)(x.odd, x.odd)))
#define HIGHER(a, b) ((a) > (b) ? (a) : (b))
#define ROUNDER 12582912.0f  // adding it leaves the nearest integer in a float's low bits

KERNEL {
    BEGIN
    NO_UNROLL for (idx row = ITEM * ROWS; row < LEAST((ITEM + 1) * ROWS, row_count); row++) {
        NO_UNROLL for (idx block = 0; block < block_count; block++) {
            __global int *record = ROUNDED + (row * block_count + block) * (BLOCK / 4 + 2);
            union { FLOATS part[BLOCK / W]; float16 all[BLOCK / 16]; } x;
            for (int i = 0; i < BLOCK / W; i++) x.part[i] = LOAD_A(A_BATCH(0) + A_ROW(row) + A_K(block * BLOCK + i * W));
            int16 max_bits = 0, sum = 0;  // as bits, among which NaN is the highest
            for (int i = 0; i < BLOCK / 16; i++) max_bits = HIGHER(max_bits, as_int16(x.all[i]) & 0x7fffffff);
            FOLD(max_bits, HIGHER);
            const float largest = as_float(max_bits.s0), inverse = largest > 1e-36f ? 127 / largest : 0;
            for (int i = 0; i < BLOCK / 16; i++) {
                int16 q = as_int16(x.all[i] * inverse + ROUNDER) - as_int(ROUNDER);
                // A word of weights gives first its even values, and then its odd ones.
                if (BITS == 4) q = (int16)(q.lo.even, q.lo.odd, q.hi.even, q.hi.odd);
                sum += q;
                typedef char16 unaligned __attribute__((aligned(4)));
                *(__global unaligned *)(record + 4 * i) = CONVERT(char16, q);
            }
            const int4 sums = (sum.lo.lo + sum.lo.hi + sum.hi.lo + sum.hi.hi) * SUM_FACTOR;
            const int low = sums.x + sums.y, high = sums.z + sums.w;
            record[BLOCK / 4] = as_int(largest * (1.0f / 127));
            record[BLOCK / 4 + 1] = SHORT_SUMS ? (low & 0xffff) | high << 16 : low + high;
        }
    }
#if defined(PLANES) && FOR_GGML  // of a single row, for ggml_row.cl
    NO_UNROLL for (idx block = 0; block < block_count; block++) {
        __global const int *record = ROUNDED + block * (BLOCK / 4 + 2);
        UNROLL for (int word = 0; word < BLOCK / 4; word++) PLANES[block * (BLOCK / 4) + word] = record[word];
        UNROLL for (int word = BLOCK / 4; word < BLOCK / 4 + 2; word++) PLANES[word * block_count + block] = record[word];
    }
#elif defined(PLANES)  // for blocks_row.cl
    const uint parts = 8 / BITS, block_words = BLOCK * BITS / 32, words = block_count * block_words;
    NO_UNROLL for (uint at = 0; at < BLOCKS(words, W) * W; at++) {
        __global const int *record = ROUNDED + LEAST(at, words - 1) / block_words * (BLOCK / 4 + 2);
        __global int *to = PLANES + at / W * (parts + 2) * W + at % W;
        UNROLL for (uint p = 0; p < parts; p++) to[p * W] = record[at % block_words * parts + p];
        to[parts * W] = at < words ? record[BLOCK / 4] : 0;
        to[(parts + 1) * W] = at % block_words ? 0 : record[BLOCK / 4 + 1];
    }
#endif
    END
}
