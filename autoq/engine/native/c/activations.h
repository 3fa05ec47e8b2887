/* Activation functions, each within 1e-6 of torch's. NaN stays NaN. */

#define LOG2_E 1.44269504f

INLINE Floats polynomial(Floats x, float c0, float c1, float c2, float c3, float c4, float c5) {
    Floats y = multiply_add(x, all(c5), all(c4));
    y = multiply_add(x, y, all(c3)), y = multiply_add(x, y, all(c2)), y = multiply_add(x, y, all(c1));
    return multiply_add(x, y, all(c0));
}

/* For x within +-120, to a relative 2e-7. */
INLINE Floats power_of_two(Floats x) {
    const Ints n = nearest(x);
    const Floats y = polynomial(x - to_floats(n), 1, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151305f, 0.00132647273f);
    return (Floats)((Bits)y + ((Bits)n << 23));
}

INLINE Floats clamp(Floats x, float low, float high) { return minimum(all(high), maximum(all(low), x)); }
INLINE Floats one_plus_power(Floats x) { return 1.f + power_of_two(clamp(x, -120, 120)); }

/* The normal tail is 2 to a fitted polynomial. */
INLINE Floats gelu(Floats x) {
    const Floats s = minimum(magnitude(x), all(6));
    const Floats exponent = polynomial(s, -1.00003763f, -1.15078776f, -0.459992659f, -0.0518271543f, 0.00708445486f, -0.000473293017f);
    return multiply_add(-s, power_of_two(exponent), maximum(all(0), x));
}

/* In place. Each row has room for whole vectors. */
APART void activate(float *y, int64_t rows, int64_t stride, int64_t count, int64_t activation) {
#define APPLY(name, formula) \
    case name: \
        for (; rows--; y += stride) \
            for (int64_t i = 0; i < count; i += LANES) { \
                const Floats x = load(y + i); \
                store(y + i, formula); \
            } \
        break;
    switch (activation) {
        APPLY(RELU, maximum(all(0), x))
        APPLY(RELU6, clamp(x, 0, 6))
        APPLY(GELU, gelu(x))
        APPLY(GELU_TANH, x / one_plus_power(x * multiply_add(x * x, all(-0.102943239f), all(-2.30220819f))))
        APPLY(QUICK_GELU, x / one_plus_power(x * (-1.702f * LOG2_E)))
        APPLY(SILU, x / one_plus_power(x * -LOG2_E))
        APPLY(SIGMOID, 1.f / one_plus_power(x * -LOG2_E))
        APPLY(TANH, 1.f - 2.f / one_plus_power(x * (2 * LOG2_E)))
        APPLY(HARDSWISH, x * clamp(multiply_add(x, all(1.f / 6), all(.5f)), 0, 1))
        APPLY(HARDSIGMOID, clamp(multiply_add(x, all(1.f / 6), all(.5f)), 0, 1))
    }
#undef APPLY
}
