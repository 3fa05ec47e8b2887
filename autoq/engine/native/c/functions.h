/* The functions of math.h on vectors, each within two units in the last place. Most work in double and round once.
 * A lane whose argument is outside a formula's range gets the C library's value. */
#pragma once
#include <float.h>

#include "vector.h"

/* Twice as wide as a register, so no function takes or returns them. */
typedef double Doubles __attribute__((vector_size(8 * LANES)));
typedef uint64_t DoubleBits __attribute__((vector_size(8 * LANES)));

#define LN_2 0.6931471805599453
#define ROUNDER 0x1.8p52 /* adding it to a double leaves the nearest integer in the low bits */

/* `where` is the result of a comparison. */
INLINE bool any_lane(Ints where) {
#if defined(ZMM)
    return _mm512_test_epi32_mask((__m512i)where, (__m512i)where) != 0;
#elif defined(YMM)
    return _mm256_movemask_ps((__m256)where) != 0;
#else
    return maximum_across(zero_where(~where, broadcast(1))) != 0;
#endif
}

INLINE void sum_series(const int terms, const double *coefficients, const Doubles *x, Doubles *sum) {
    *sum = coefficients[terms - 1] + (Doubles){0};
    UNROLLED(i, terms - 1) *sum = *sum * *x + coefficients[terms - 2 - i];
}

/* `y`, but in the lanes that `is_usual` leaves out, `function` of `x`. */
NOINLINE Floats mended(Floats y, Ints is_usual, float (*function)(float), Floats x) {
    for (int i = 0; i < LANES; i++)
        if (!is_usual[i]) y[i] = function(x[i]);
    return y;
}

INLINE Floats exponential(Floats x) {
    const Floats limited = minimum(broadcast(89), maximum(broadcast(-104), x)); /* infinity, 0, and NaN stays */
    const Ints whole = nearest(limited * 1.44269504f);
    Floats rest = multiply_add(to_floats(whole), broadcast(-0.693145752f), limited);
    rest = multiply_add(to_floats(whole), broadcast(-1.42860677e-6f), rest);
    static const float inverse_factorials[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1, 1};
    Floats y = broadcast(1.f / 5040);
    UNROLLED(i, LENGTH(inverse_factorials)) y = multiply_add(y, rest, broadcast(inverse_factorials[i]));
    /* In two factors, each of which is a normal float. */
    const Ints half = whole >> 1;
    return y * (Floats)((Bits)(half + 127) << 23) * (Floats)((Bits)(whole - half + 127) << 23);
}

/* Of positive, finite doubles: with x = m * 2^e and m near 1, it is e * log(2) + 2 * atanh((m - 1) / (m + 1)). */
INLINE void take_logarithm(Doubles *x) {
    static const double series[] = {2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15};
    const uint64_t one = 0x3ff0000000000000, root_of_half = 0x3fe6a09e667f3bcd, two_to_the_52 = 0x4330000000000000;
    const DoubleBits biased = ((DoubleBits)*x + (one - root_of_half)) >> 52;
    const Doubles m = (Doubles)((DoubleBits)*x - (biased << 52) + one);
    const Doubles exponent = (Doubles)(biased | two_to_the_52) - (0x1p52 + 1023);
    const Doubles ratio = (m - 1) / (m + 1), square = ratio * ratio;
    sum_series(LENGTH(series), series, &square, x);
    *x = *x * ratio + exponent * LN_2;
}

INLINE Floats logarithm(Floats x) {
    Doubles wide = __builtin_convertvector(x, Doubles);
    take_logarithm(&wide);
    const Floats y = __builtin_convertvector(wide, Floats);
    const Ints is_usual = (x > 0) & (x <= FLT_MAX);
    return any_lane(~is_usual) ? mended(y, is_usual, logf, x) : y;
}

INLINE Floats logarithm_1p(Floats x) {
    Doubles wide = 1 + __builtin_convertvector(x, Doubles);
    take_logarithm(&wide);
    const Floats y = blend(magnitude(x) < 0x1p-25f, x, __builtin_convertvector(wide, Floats));
    const Ints is_usual = (x > -1) & (x <= FLT_MAX);
    return any_lane(~is_usual) ? mended(y, is_usual, log1pf, x) : y;
}

INLINE Floats raised(Floats x, Floats exponent) {
    static const double series[] = {1, 1, .5, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880};
    const Ints whole = nearest(exponent), is_whole = (to_floats(whole) == exponent) & (magnitude(exponent) < 0x1p24f);
    const Ints is_zero = (x == 0) & (exponent > 0) & (exponent < 0x1p24f);
    Doubles wide = __builtin_convertvector(magnitude(x), Doubles);
    take_logarithm(&wide);
    wide *= __builtin_convertvector(exponent, Doubles);
    const Ints is_moderate = (magnitude(x) <= FLT_MAX) & (magnitude(__builtin_convertvector(wide, Floats)) < 200);
    const Ints is_usual = is_zero | (is_moderate & ((x > 0) | ((x < 0) & is_whole)));
    const Doubles rounded = wide * (1 / LN_2) + ROUNDER, rest = wide - (rounded - ROUNDER) * LN_2;
    sum_series(LENGTH(series), series, &rest, &wide);
    Floats y = __builtin_convertvector((Doubles)((DoubleBits)wide + ((DoubleBits)rounded << 52)), Floats);
    const Ints sign = (Ints)x & is_whole & (Ints)((Bits)whole << 31); /* an odd power keeps it */
    y = (Floats)((Ints)zero_where(is_zero, y) | sign);
    if (any_lane(~is_usual)) {
        for (int i = 0; i < LANES; i++)
            if (!is_usual[i]) y[i] = powf(x[i], exponent[i]);
    }
    return y;
}

/* With n the whole half turns in the angle, it is (-1)^n * sin(what is left). A cosine starts a quarter turn on. */
INLINE Floats sine(Floats x, bool is_cosine) {
    static const double series[] = {1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800};
    const double pi_high = 0x1.921fb544p1, pi_low = 0x1.0b4611a626331p-33; /* the first has 33 bits, so products fit */
    const double start = is_cosine ? .5 : 0;
    Doubles wide = __builtin_convertvector(x, Doubles);
    const Doubles rounded = wide * 0.3183098861837907 + start + ROUNDER, half_turns = rounded - ROUNDER - start;
    const Doubles rest = wide - half_turns * pi_high - half_turns * pi_low, square = rest * rest;
    sum_series(LENGTH(series), series, &square, &wide);
    const Floats y = __builtin_convertvector((Doubles)((DoubleBits)(wide * rest) ^ (DoubleBits)rounded << 63), Floats);
    const Ints is_usual = magnitude(x) < 1e6f;
    return any_lane(~is_usual) ? mended(y, is_usual, is_cosine ? cosf : sinf, x) : y;
}

INLINE Floats square_root(Floats x) {
#if defined(X86)
    return X86(sqrt_ps)(x);
#elif defined(NEON)
    return (Floats)vsqrtq_f32((float32x4_t)x);
#else
    return mended(x, broadcast_int(0), sqrtf, x);
#endif
}

INLINE Floats error_function(Floats x) { return mended(x, broadcast_int(0), erff, x); }

INLINE Floats with_sign_of(Floats x, Floats y) { return (Floats)((Ints)magnitude(y) | ((Ints)x & INT32_MIN)); }

/* To the nearest whole number, and a tie to the even one. From 2^23, every float is whole. */
INLINE Floats rounded_to_even(Floats x) {
    return blend(magnitude(x) < 0x1p23f, with_sign_of(x, magnitude(x) + 0x1p23f - 0x1p23f), x);
}

INLINE Floats rounded_down(Floats x) {
    const Floats whole = rounded_to_even(x);
    return blend(whole > x, whole - 1, whole);
}

/* If either is NaN, these give NaN, as torch does. */
INLINE Floats lower(Floats a, Floats b) { return blend(a != a, a, minimum(a, b)); }
INLINE Floats higher(Floats a, Floats b) { return blend(a != a, a, maximum(a, b)); }
