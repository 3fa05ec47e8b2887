/* Floats to codes and back, each in one pass. */
#include "vector.h"

INLINE __m256 load(const float *x, const float *factor, int64_t k) {
    __m256 values = _mm256_loadu_ps(x + k);
    if (factor) values *= _mm256_loadu_ps(factor + k);
    return values;
}

INLINE void widen_range(const float *x, const float *factor, int64_t n, float *lo, float *hi) {
    __m256 low = ALL(*lo), high = ALL(*hi);
    int64_t k = 0;
    for (; k + 16 <= n; k += 16) {
        __m256 a = load(x, factor, k), b = load(x, factor, k + 8);
        low = _mm256_min_ps(low, _mm256_min_ps(a, b)), high = _mm256_max_ps(high, _mm256_max_ps(a, b));
    }
    for (int i = 0; i < 8; i++) *lo = MIN(*lo, low[i]), *hi = -MIN(-*hi, -high[i]);
    for (; k < n; k++) {
        float v = factor ? x[k] * factor[k] : x[k];
        *lo = MIN(*lo, v), *hi = -MIN(-*hi, -v);
    }
}

INLINE void fit(float lo, float hi, int top, int symmetric, float *scale, int32_t *zero) {
    *scale = fmaxf(symmetric ? fmaxf(-lo, hi) / (top * .5f) : (hi - lo) / top, 1e-30f);
    *zero = symmetric ? (top + 1) / 2 : (int32_t)fminf(rintf(-lo / *scale), top);
}

enum { STATIC, PER_TENSOR, PER_TOKEN };

/* Reads scale[0] and zero[0] when static; else writes them, once or for each row. */
void quantize(const float *x, uint8_t *out, int64_t rows, int64_t n, const float *factor, float *scale,
              int32_t *zero, int mode, int top, int symmetric, int threads) {
    if (rows * n < 16384) threads = 1;
    if (mode == PER_TENSOR) {
        float lo = 0, hi = 0;
#pragma omp parallel for num_threads(threads) reduction(min : lo) reduction(max : hi)
        for (int64_t m = 0; m < rows; m++) widen_range(x + m * n, factor, n, &lo, &hi);
        fit(lo, hi, top, symmetric, scale, zero);
    }
#pragma omp parallel for num_threads(threads)
    for (int64_t m = 0; m < rows; m++) {
        const float *row = x + m * n;
        int64_t at = 0, k = 0;
        if (mode == PER_TOKEN) {
            float lo = 0, hi = 0;
            widen_range(row, factor, n, &lo, &hi);
            fit(lo, hi, top, symmetric, scale + m, zero + m);
            at = m;
        }
        float inverse = 1.f / scale[at];
        int z = zero[at];
        for (; k + 16 <= n; k += 16)
            _mm_storeu_si128((__m128i *)(out + m * n + k),
                             encode(load(row, factor, k) * inverse, load(row, factor, k + 8) * inverse, z, top));
        for (; k < n; k++) {
            float v = rintf((factor ? row[k] * factor[k] : row[k]) * inverse) + z;
            out[m * n + k] = v > 0 ? (uint8_t)MIN(v, top) : 0;
        }
    }
}

/* Turns another kernel's product of raw codes into per-token outputs, in one pass. */
void rescale(float *y, int64_t rows, int64_t n, const float *scale, const int32_t *zero,
             const float *sums, const float *bias, int threads) {
#pragma omp parallel for num_threads(rows * n < 16384 ? 1 : threads)
    for (int64_t m = 0; m < rows; m++) {
        float s = scale[m], z = zero[m], *row = y + m * n;
        for (int64_t k = 0; k < n; k++) row[k] = (row[k] - z * sums[k]) * s + bias[k];
    }
}

/* Surrounds each [depth][height][width] volume of channels-last codes with the code for zero.
 * `size` and `margin` have an entry for each of the three axes; the width's are in bytes. */
void pad(const uint8_t *x, uint8_t *out, int64_t batch, const int64_t *size, const int64_t *margin,
         const int32_t *zero, int threads) {
    const int64_t depth = size[0] + 2 * margin[0], height = size[1] + 2 * margin[1], width = size[2] + 2 * margin[2];
#pragma omp parallel for collapse(3) num_threads(batch * depth * height * width < 65536 ? 1 : threads)
    for (int64_t b = 0; b < batch; b++)
        for (int64_t d = -margin[0]; d < size[0] + margin[0]; d++)
            for (int64_t h = -margin[1]; h < size[1] + margin[1]; h++) {
                uint8_t *line = out + ((b * depth + d + margin[0]) * height + h + margin[1]) * width;
                memset(line, *zero, width);
                if (d >= 0 && d < size[0] && h >= 0 && h < size[1])
                    memcpy(line + margin[2], x + ((b * size[0] + d) * size[1] + h) * size[2], size[2]);
            }
}
