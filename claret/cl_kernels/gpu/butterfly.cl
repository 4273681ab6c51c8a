// Combines the values of work-items whose numbers differ in some bits, and leaves the total with each of them.
// Within SHUFFLE_LANES, values move by a shuffle. Further apart, they go through local memory. No sub-group size is
// demanded, so SHUFFLE_LANES must not exceed the narrowest. In a simulation, SIMULATED is that width.
//
// Takes:
//   LARGEST_TOTAL: in bytes
//   SHUFFLE_LANES, [SIMULATED], [NVIDIA], [AMD]: 1 for no shuffle; without a maker, the shuffle is Intel's

#define SCRATCH LOCAL_MEMORY(GROUP_SIZE * LARGEST_TOTAL)
#define THROUGH_MEMORY(T, value, span) { \
        ((__local T *)scratch)[worker] = value; \
        barrier(CLK_LOCAL_MEM_FENCE); \
        value = ((__local T *)scratch)[worker ^ span]; \
        barrier(CLK_LOCAL_MEM_FENCE); \
    }

#if SHUFFLE_LANES == 1
#define SHUFFLE(word, span)
#elif SIMULATED  // a lane outside the sub-group gives an undefined value
#define SHUFFLE(word, span) { THROUGH_MEMORY(uint, word, span) if (span >= SIMULATED) word = 0x7fc00000u; }
#elif defined(NVIDIA)
#define SHUFFLE(word, span) __asm__ volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(word) : "r"(span));
#elif defined(AMD)
#define SHUFFLE(word, span) word = __builtin_amdgcn_ds_bpermute((worker ^ span) * 4, word);
#else
#define SHUFFLE(word, span) word = intel_sub_group_shuffle_xor(word, (uint)span);
#endif

// The bits run from that of `first` to the one below `end`. All work-items of the group must get here.
#define BUTTERFLY(T, total, COMBINE, first, end) { \
        int span = first; \
        NO_UNROLL for (; SHUFFLE_LANES > 1 && span < LEAST(end, SHUFFLE_LANES); span *= 2) { \
            union { T all; uint words[(sizeof(T) + 3) / 4]; } other; \
            other.words[0] = 0; \
            other.all = total; \
            UNROLL for (int at = 0; at < (sizeof(T) + 3) / 4; at++) { SHUFFLE(other.words[at], span) } \
            total = COMBINE(total, other.all); \
        } \
        NO_UNROLL for (; span < end; span *= 2) { \
            T other = total; \
            THROUGH_MEMORY(T, other, span) \
            total = COMBINE(total, other); \
        } \
    }

#define TOTAL(name) name
#define DECLARE(T, name, identity, COMBINE) T name = (T)(identity);
