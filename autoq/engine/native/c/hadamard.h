/* The fast Walsh-Hadamard transform. For each distance 1, 2, 4 and so on, a pair of values that far apart becomes
 * their sum and their difference. The order is the same for every width of vector, and so are the digits. */
#pragma once
#include "vector.h"

/* Each lane's partner, for a `distance` that is a power of two. */
INLINE Floats partners(const int distance, Floats x) {
#ifdef __clang__
    Floats partner;
    UNROLLED(i, LANES) partner[i] = x[i ^ distance];
    return partner;
#else
    return __builtin_shuffle(x, lane_numbers() ^ distance);
#endif
}

INLINE Floats butterflies_within(Floats x) {
    UNROLLED(step, __builtin_ctz(LANES)) {
        const int distance = 1 << step;
        const Floats signs = blend((lane_numbers() & distance) == 0, broadcast(1), broadcast(-1));
        x = multiply_add(x, signs, partners(distance, x));
    }
    return x;
}

/* The next `steps` distances, 1 or 2 of them, from one of whole vectors. */
INLINE void butterflies_between(const int steps, float *x, int64_t count, int64_t distance) {
    const int vectors = 1 << steps;
    for (float *group = x; group < x + count; group += vectors * distance) {
        for (float *first = group; first < group + distance; first += LANES) {
            Floats values[4];
            UNROLLED(v, vectors) values[v] = load(first + v * distance);
            UNROLLED(step, steps) UNROLLED(v, vectors) {
                const int partner = v ^ 1 << step;
                if (partner < v) continue;
                const Floats sum = values[v] + values[partner];
                values[partner] = values[v] - values[partner];
                values[v] = sum;
            }
            UNROLLED(v, vectors) store(first + v * distance, values[v]);
        }
    }
}

/* Transforms each `block` of x * factor. That is a power of two and at least LANES, and it divides `count`. */
NOINLINE void hadamard(float *to, const float *x, const float *factor, int64_t count, int64_t block) {
    for (int64_t i = 0; i < count; i += LANES) store(to + i, butterflies_within(load(x + i) * load(factor + i)));
    int64_t distance = LANES;
    for (; 4 * distance <= block; distance *= 4) butterflies_between(2, to, count, distance);
    if (distance < block) butterflies_between(1, to, count, distance);
}
