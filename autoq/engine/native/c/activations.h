/* Activation functions, each within 1e-6 of torch's, or of its size if that is larger.
 * They agree with torch in the tails too: what is 0, infinite or NaN there is so here. */
#pragma once
#include "autoq.h"
#include "vector.h"

#define LOG2_E 1.44269504f

INLINE Floats polynomial(Floats x, float c0, float c1, float c2, float c3, float c4, float c5) {
    Floats y = multiply_add(x, broadcast(c5), broadcast(c4));
    y = multiply_add(x, y, broadcast(c3));
    y = multiply_add(x, y, broadcast(c2));
    y = multiply_add(x, y, broadcast(c1));
    return multiply_add(x, y, broadcast(c0));
}

/* For x from -120 to 128, to a relative 2e-7. The whole part of x is added to the exponent's bits, so 128 gives
 * infinity. */
INLINE Floats power_of_two(Floats x) {
    const Ints whole = nearest(x);
    const Floats rest = x - to_floats(whole);
    const Floats y = polynomial(rest, 1, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151305f, 0.00132647273f);
    return (Floats)((Bits)y + ((Bits)whole << 23));
}

INLINE Floats clamp(Floats x, float low, float high) { return minimum(broadcast(high), maximum(broadcast(low), x)); }
INLINE Floats relu(Floats x) { return maximum(broadcast(0), x); }
INLINE Floats hardsigmoid(Floats x) { return clamp(x + 3.f, 0, 6) * (1.f / 6); }

/* It overflows to infinity, so that whatever is divided by it then becomes exactly 0. */
INLINE Floats one_plus_power(Floats x) { return 1.f + power_of_two(clamp(x, -120, 128)); }

/* relu(x) - |x| * P(normal > |x|). That tail is 2 to a fitted polynomial up to `far`, and 0 from there. */
INLINE Floats gelu(Floats x) {
    const float far = 6;
    const Floats distance = magnitude(minimum(broadcast(far), x)); /* finite where x is +infinity */
    const Floats exponent = polynomial(distance, -1.00003763f, -1.15078776f, -0.459992659f, -0.0518271543f,
                                       0.00708445486f, -0.000473293017f);
    const Floats tail = zero_where(distance >= far, power_of_two(exponent));
    return multiply_add(-distance, tail, relu(x));
}

/* x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3)), with the constants multiplied by -log2(e). */
INLINE Floats gelu_tanh(Floats x) {
    return x / one_plus_power(x * multiply_add(x * x, broadcast(-0.102943239f), broadcast(-2.30220819f)));
}

/* Near zero the difference would cancel, so there it is the Taylor series. The rest is mirrored from the positive side,
 * since a difference from 2 would reach -1 too early. */
INLINE Floats hyperbolic_tangent(Floats x) {
    const Floats series = x * polynomial(x * x, 1, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925);
    const Floats distance = magnitude(x), size = 1.f - 2.f / one_plus_power(distance * (2 * LOG2_E));
    return blend(distance < .25f, series, (Floats)((Bits)size | ((Bits)x & 0x80000000u)));
}

INLINE Floats leaky_relu(Floats x, Floats slope) { return blend(x > 0, x, x * slope); }

/* As a square, so that it underflows gradually. */
INLINE Floats natural_power(Floats x) {
    const Floats root = power_of_two(clamp(x * (LOG2_E / 2), -120, 120));
    return root * root;
}

INLINE Floats natural_power_less_one(Floats x) {
    const Floats series = x * polynomial(x, 1, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720);
    return blend(magnitude(x) < .25f, series, natural_power(x) - 1.f);
}

INLINE Floats exponential_unit(Floats x, float above, float below, float inner) {
    return blend(x > 0, x * above, natural_power_less_one(x * inner) * below);
}

/* log(1 + e^z) is relu(z) + log(1 + t) with t = e^-|z|, and that logarithm is the series of 2 atanh(t / (2 + t)). */
INLINE Floats softplus(Floats x, float beta, float threshold) {
    const Floats z = x * beta, t = natural_power(-magnitude(z)), s = t / (2.f + t);
    const Floats logarithm = s * polynomial(s * s, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11);
    return blend(z > threshold, x, (relu(z) + logarithm) * (1 / beta));
}

/* tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2). It is 1 in float long before n overflows. */
INLINE Floats mish(Floats x) {
    const Floats e = natural_power(minimum(broadcast(20), x)), n = e * (e + 2.f);
    return x * (n / (n + 2.f));
}

/* The kinds that `activated` has. */
#define FOR_EACH_PLAIN_ACTIVATION(X) \
    X(RELU) X(RELU6) X(GELU) X(GELU_TANH) X(QUICK_GELU) X(SILU) X(SIGMOID) X(TANH) X(HARDSWISH) X(HARDSIGMOID)

INLINE Floats activated(const int activation, Floats x) {
    switch (activation) {
        case RELU: return relu(x);
        case RELU6: return clamp(x, 0, 6);
        case GELU: return gelu(x);
        case GELU_TANH: return gelu_tanh(x);
        case QUICK_GELU: return x / one_plus_power(x * (-1.702f * LOG2_E));
        case SILU: return x / one_plus_power(x * -LOG2_E);
        case SIGMOID: return 1.f / one_plus_power(x * -LOG2_E);
        case TANH: return hyperbolic_tangent(x);
        case HARDSWISH: return x * hardsigmoid(x);
        case HARDSIGMOID: return hardsigmoid(x);
        default: return x;
    }
}

INLINE Floats activated_with(const int kind, Floats x, float first, float second) {
    switch (kind) {
        case LEAKY_RELU: return leaky_relu(x, broadcast(first));
        case CLAMP: return clamp(x, first, second);
        case ELU: return exponential_unit(x, 1, first, 1);
        case CELU: return exponential_unit(x, 1, first, 1 / first);
        case SELU: return exponential_unit(x, 1.05070099f, 1.75809934f, 1);
        case SOFTPLUS: return softplus(x, first, second);
        case MISH: return mish(x);
        default: return activated(kind, x);
    }
}

INLINE void activate_rows(const int kind, float first, float second, float *y, int64_t rows, int64_t stride,
                          int64_t count) {
    for (int64_t r = 0; r < rows; r++, y += stride)
        for (int64_t i = 0; i < count; i += LANES) store(y + i, activated_with(kind, load(y + i), first, second));
}

INLINE void prelu_rows(const float *slopes, float *y, int64_t rows, int64_t stride, int64_t count) {
    for (int64_t r = 0; r < rows; r++, y += stride)
        for (int64_t i = 0; i < count; i += LANES)
            store(y + i, leaky_relu(load(y + i), load_some(slopes + i, count - i)));
}

/* In place. Each row has room for whole vectors, and holds `count` columns from the column `first`. */
NOINLINE void activate(const Activation *activation, float *y, int64_t rows, int64_t stride, int64_t first,
                       int64_t count) {
    const bool has_one_slope = activation->kind == PRELU && activation->shares_slope;
    const float a = has_one_slope ? *activation->slopes : activation->parameters[0], b = activation->parameters[1];
#define ACTIVATE(kind) case kind: activate_rows(kind, a, b, y, rows, stride, count); break;
    switch (has_one_slope ? LEAKY_RELU : activation->kind) {
        FOR_EACH_PLAIN_ACTIVATION(ACTIVATE)
        ACTIVATE(LEAKY_RELU) ACTIVATE(CLAMP) ACTIVATE(ELU) ACTIVATE(CELU) ACTIVATE(SELU) ACTIVATE(SOFTPLUS)
        ACTIVATE(MISH)
        case PRELU: prelu_rows(activation->slopes + first, y, rows, stride, count); break;
    }
#undef ACTIVATE
}
