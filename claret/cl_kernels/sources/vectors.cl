// Loads, stores and shuffles for vectors of W lanes. A load or store touches only its first `lanes` elements.

typedef WIDE(float) FLOATS;
typedef WIDE(int) INTS;
typedef WIDE(uint) UINTS;
typedef FLOATS WIDE(unaligned_floats) __attribute__((aligned(4)));
typedef union { FLOATS all; float lane[W]; } WIDE(float_lanes);
typedef union { INTS all; int lane[W]; } WIDE(int_lanes);

INLINE FLOATS WIDE(load_float_)(__global const float *from, idx stride, int lanes) {
    if (stride == 1) {
#if W == 16 && defined(__AVX512F__)
        return __builtin_ia32_loadups512_mask((const float *)(size_t)from, (FLOATS)0, (ushort)((1u << (uint)lanes) - 1));
#else
        if (lanes == W) return *(__global const WIDE(unaligned_floats) *)from;
#if W == 8 && defined(__AVX__)
        return __builtin_ia32_maskloadps256((const FLOATS *)(size_t)from, ACTIVE);
#endif
#endif
    }
    WIDE(float_lanes) result;
    UNROLL for (int i = 0; i < W; i++) result.lane[i] = from[(i < lanes ? i : 0) * stride];
    return result.all;
}

INLINE void WIDE(store_float_)(__global float *to, idx stride, int lanes, FLOATS value) {
    if (stride == 1) {
#if W == 16 && defined(__AVX512F__)
        __builtin_ia32_storeups512_mask((float *)(size_t)to, value, (ushort)((1u << (uint)lanes) - 1));
        return;
#else
        if (lanes == W) {
            *(__global WIDE(unaligned_floats) *)to = value;
            return;
        }
#endif
    }
    WIDE(float_lanes) source;
    source.all = value;
    NO_UNROLL for (int i = 0; i < lanes; i++) to[i * stride] = source.lane[i];
}

INLINE INTS WIDE(load_int_)(__global const int *from, idx stride, int lanes) {
    return AS_INT(WIDE(load_float_)((__global const float *)from, stride, lanes));
}

INLINE void WIDE(store_int_)(__global int *to, idx stride, int lanes, INTS value) {
    WIDE(store_float_)((__global float *)to, stride, lanes, AS_FLOAT(value));
}

// A bool is a byte in memory, and 0 or -1 in a lane.
INLINE INTS WIDE(load_uchar_)(__global const uchar *from, idx stride, int lanes) {
    WIDE(int_lanes) result;
    if (stride == 1 && lanes == W) {
        UNROLL for (int i = 0; i < W; i++) result.lane[i] = from[i];
    } else {
        result.all = 0;
        NO_UNROLL for (int i = 0; i < lanes; i++) result.lane[i] = from[i * stride];
    }
    return result.all != 0;
}

INLINE void WIDE(store_uchar_)(__global uchar *to, idx stride, int lanes, INTS value) {
    WIDE(int_lanes) source;
    source.all = value & 1;
    NO_UNROLL for (int i = 0; i < lanes; i++) to[i * stride] = source.lane[i];
}

// Separating even from odd elements log2(W) times transposes a W x W block.
INLINE void WIDE(transpose_)(FLOATS *block) {
    UNROLL for (int span = 1; span < W; span *= 2) {
        FLOATS next[W];
        UNROLL for (int i = 0; i < W / 2; i++) {
            next[i] = (FLOATS)(block[2 * i].even, block[2 * i + 1].even);
            next[i + W / 2] = (FLOATS)(block[2 * i].odd, block[2 * i + 1].odd);
        }
        UNROLL for (int i = 0; i < W; i++) block[i] = next[i];
    }
}
