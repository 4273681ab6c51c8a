// What the GPU kernels add to codegen/prelude.cl.

typedef int idx;

#define BUILT_IN_MATH
#define ALIGNED_VECTOR 5
#define ALIGNED(lanes) ((lanes) == 4 ? ALIGNED_VECTOR : (lanes))

// Division by a multiplication and a shift, for which the table holds two more numbers beside the divisor.
#define DIVIDED(a, divisor) ((idx)((mul_hi((uint)(a), (uint)divisor##_magic) + (uint)(a)) >> divisor##_shift))

// Long unrolled loops take a CPU's driver minutes to compile.
#if defined(__x86_64__) || defined(__aarch64__)
#define UNROLL_ON_A_GPU NO_UNROLL
#else
#define UNROLL_ON_A_GPU UNROLL
#endif
