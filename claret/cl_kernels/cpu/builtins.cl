// The built-in functions that a CPU's kernels call, for a compiler that has been told to skip its own header.

#define DECLARE __attribute__((overloadable))
#define DECLARE_CONST __attribute__((overloadable, const))
#define OF_ONE(T, f) T DECLARE_CONST f(T);
#define OF_TWO(T, f) T DECLARE_CONST f(T, T);
#define FOR_FLOATS(OF, f) OF(float, f) OF(float4, f) OF(float8, f) OF(float16, f)
#define UNARY(f) FOR_FLOATS(OF_ONE, f)
#define FOR_HALVES(n, space) \
    float##n __attribute__((overloadable, pure)) vload_half##n(size_t, const space half *); \
    void DECLARE vstore_half##n(float##n, size_t, space half *);

size_t DECLARE_CONST get_global_id(uint), DECLARE_CONST get_global_size(uint);
int DECLARE_CONST any(int4), DECLARE_CONST any(int8);
int DECLARE atomic_min(volatile __global int *, int);
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(erf) UNARY(floor) UNARY(ceil) UNARY(rint)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
FOR_FLOATS(OF_TWO, pow) FOR_FLOATS(OF_TWO, fmod)
FOR_HALVES(, __global) FOR_HALVES(, __private) FOR_HALVES(4, __private) FOR_HALVES(8, __private) FOR_HALVES(16, __private)
