// Elementwise functions for vectors of W lanes. A CPU's vectors use inline polynomials, since a built-in is a real
// call on PoCL. The coefficients are minimax fits, each good to float32.

// Kernels call no built-in on 16 lanes, unless the compiler knows that the processor has them. PoCL would abort.
#if W == 16 && !defined(__AVX512F__)
#define CALL(f, x) (FLOATS)(f(x.lo), f(x.hi))
#define CALL_WITH(f, x, y) (FLOATS)(f(x.lo, y.lo), f(x.hi, y.hi))
#else
#define CALL(f, x) f(x)
#define CALL_WITH(f, x, y) f(x, y)
#endif
#define BUILT_IN(f) INLINE FLOATS WIDE(f##_)(FLOATS x) { return CALL(f, x); }

BUILT_IN(log) BUILT_IN(log1p) BUILT_IN(sin) BUILT_IN(cos) BUILT_IN(tan) BUILT_IN(asin) BUILT_IN(acos) BUILT_IN(atan)
BUILT_IN(sinh) BUILT_IN(cosh) BUILT_IN(asinh) BUILT_IN(acosh) BUILT_IN(atanh)
// Exporters square by a stored exponent, whose value the compiler does not see.
INLINE FLOATS WIDE(pow_)(FLOATS x, FLOATS y) {
    if (!WIDE(ANY_)(y != 2)) return x * x;
    return y == 2 ? x * x : CALL_WITH(pow, x, y);
}
INLINE FLOATS WIDE(fmod_)(FLOATS x, FLOATS y) { return CALL_WITH(fmod, x, y); }

#if defined(__clang__) && __clang_major__ >= 14 && (defined(__SSE4_1__) || defined(__aarch64__))
#define INSTRUCTION(f, name) INLINE FLOATS WIDE(f##_)(FLOATS x) { return __builtin_elementwise_##name(x); }
INSTRUCTION(floor, floor) INSTRUCTION(ceil, ceil) INSTRUCTION(rint, roundeven)
#else
BUILT_IN(floor) BUILT_IN(ceil) BUILT_IN(rint)
#endif

INLINE UINTS WIDE(scramble_)(UINTS bits) {
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16);
}

// The same bits as `mix` in cpu_kernels.
INLINE INTS WIDE(mix_bits_)(INTS counter, INTS key) {
    const UINTS first = WIDE(scramble_)(AS_UINT(counter) * 0x9e3779b9u + AS_UINT(key));
    return AS_INT(WIDE(scramble_)(first ^ AS_UINT(key)) >> 1);
}

#ifdef INEXACT_DIVISION  // one Newton step keeps 21 / 7 from being floored to 2

INLINE FLOATS WIDE(quotient_)(FLOATS a, FLOATS b) {
    const FLOATS inverse = 1 / b, guess = a * inverse, refined = fma(fma(-guess, b, a), inverse, guess);
    return isnormal(refined) ? refined : a / b;
}

INLINE FLOATS WIDE(sqrt_)(FLOATS x) {
    const FLOATS inverse = rsqrt(x), guess = x * inverse, refined = fma(fma(-guess, guess, x), 0.5f * inverse, guess);
    return isnormal(refined) ? refined : sqrt(x);
}

#else

INLINE FLOATS WIDE(quotient_)(FLOATS a, FLOATS b) { return a / b; }

INLINE FLOATS WIDE(sqrt_)(FLOATS x) {
#if W == 16 && HAS_AVX512
    return __builtin_ia32_sqrtps512(x, 4);
#elif W == 16 && defined(__AVX__)
    return CALL(__builtin_ia32_sqrtps256, x);
#elif W == 8 && defined(__AVX__)
    return __builtin_ia32_sqrtps256(x);
#else
    return CALL(sqrt, x);
#endif
}

#endif

#if W == 1 || defined(BUILT_IN_MATH)

INLINE FLOATS WIDE(exp_)(FLOATS x) { return exp(x); }
INLINE FLOATS WIDE(expm1_)(FLOATS x) { return expm1(x); }
INLINE FLOATS WIDE(sigmoid_)(FLOATS x) { return 1 / (1 + exp(-x)); }
// Some drivers never quite reach 1, and GELU's gradient multiplies what is missing by x^3.
INLINE FLOATS WIDE(tanh_)(FLOATS x) { return x > 9.01f ? (FLOATS)1 : x < -9.01f ? (FLOATS)-1 : tanh(x); }
INLINE FLOATS WIDE(erf_)(FLOATS x) { return erf(x); }

#else

#define ROUNDER 12582912.0f  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
#define MAGNITUDE(x) AS_FLOAT(AS_INT(x) & 0x7fffffff)
#define WITH_SIGN_OF(x, magnitude) AS_FLOAT(AS_UINT(magnitude) | (AS_UINT(x) & 0x80000000u))

// e^r - 1, for |r| <= ln(2) / 2.
INLINE FLOATS WIDE(small_expm1_)(FLOATS r) {
    const FLOATS tail = (((1.395032270e-3f * r + 8.368815007e-3f) * r + 4.166620909e-2f) * r + 1.666651962e-1f) * r;
    return (tail + 0.5f) * r * r + r;
}

// e^x is the result times 2^n. In this form each bound is one instruction.
INLINE FLOATS WIDE(split_exp_)(FLOATS x, float least, float most, INTS *n) {
    x = x < least ? (FLOATS)least : x;
    x = x > most ? (FLOATS)most : x;
    const FLOATS shifted = x * 1.442695041f + ROUNDER;
    const FLOATS integer = shifted - ROUNDER;
    const FLOATS r = (x - integer * 0.693359375f) + integer * 2.12194440e-4f;  // ln 2 in two parts
    *n = AS_INT(shifted) - as_int(ROUNDER);
    return WIDE(small_expm1_)(r) + 1;
}

INLINE FLOATS WIDE(exp_)(FLOATS x) {
    INTS n;
    const FLOATS fraction = WIDE(split_exp_)(x, -104.0f, 89.0f, &n);
    // Two factors, since 2^n alone leaves float's range at both ends.
    return fraction * AS_FLOAT(((n >> 1) + 127) << 23) * AS_FLOAT((n - (n >> 1) + 127) << 23);
}

// 1 + e^x, where one factor serves: a tiny e^x does not show, and 2^128 comes out as infinity.
INLINE FLOATS WIDE(exp_plus_one_)(FLOATS x) {
    INTS n;
    const FLOATS fraction = WIDE(split_exp_)(x, -20.0f, 89.0f, &n);
    return fraction * AS_FLOAT((n + 127) << 23) + 1;
}

INLINE FLOATS WIDE(sigmoid_)(FLOATS x) { return 1 / WIDE(exp_plus_one_)(-x); }

INLINE FLOATS WIDE(expm1_)(FLOATS x) {
    return MAGNITUDE(x) < 0.3465f ? WIDE(small_expm1_)(x) : WIDE(exp_)(x) - 1;
}

INLINE FLOATS WIDE(tanh_)(FLOATS x) {
    const FLOATS size = MAGNITUDE(x), s = x * x;
    const FLOATS tail = ((-5.721629882e-3f * s + 2.065521840e-2f) * s - 5.374514459e-2f) * s + 1.333151517e-1f;
    const FLOATS small = (tail * s - 3.333328508e-1f) * s * size + size;
    return WITH_SIGN_OF(x, size < 0.625f ? small : 1 - 2 / WIDE(exp_plus_one_)(size + size));
}

// A quotient of polynomials, which are made side by side. Past its range it grows with x, and so is cut to exactly 1.
INLINE FLOATS WIDE(erf_)(FLOATS x) {
    const FLOATS square = x * x, s = square < 14.8f ? square : (FLOATS)14.8f;
    FLOATS above = ((2.108260787e-6f * s + 2.856759238e-4f) * s + 3.674003528e-3f) * s + 5.247993395e-2f;
    FLOATS below = ((3.873177775e-5f * s + 1.145517570e-3f) * s + 1.478504017e-2f) * s + 1.131296828e-1f;
    above = (above * s + 1.878994703e-1f) * s + 1.128379107f, below = (below * s + 4.998544455e-1f) * s + 1;
    const FLOATS ratio = x * above / below, at_most_one = ratio > 1 ? (FLOATS)1 : ratio;
    return at_most_one < -1 ? (FLOATS)-1 : at_most_one;
}

#endif
