/* Turns a tile's integer sums into outputs: scale, bias, residual, activation and the next layer's codes. */
#include "tile.h"

/* Where a tile's finishing reads and writes. */
typedef struct {
    const float *scale, *bias, *factor;
    const void *residual;
    void *out;
    const int64_t *at; /* each row's offset in those two, in elements */
} Target;

INLINE __m256 gelu(__m256 x) {
    /* The normal tail is 2 to a polynomial, fitted so that the result is within 1e-6. */
    __m256 size = _mm256_andnot_ps(ALL(-0.f), x), s = _mm256_min_ps(size, ALL(6.f));
    __m256 exponent = -1.00003763f + s * (-1.15078776f + s * (-0.459992659f + s * (-0.0518271543f + s * (0.00708445486f + s * -0.000473293017f))));
    return _mm256_max_ps(ALL(0.f), x) - s * power_of_two(exponent);
}

INLINE __m256 gelu_tanh(__m256 x) {
    __m256 exponent = x * (-2.30220819f - 0.102943239f * x * x);
    return x / (1.f + power_of_two(_mm256_max_ps(_mm256_min_ps(exponent, ALL(120.f)), ALL(-120.f))));
}

/* Each stage is decided once for the whole tile, which stays in registers. */
INLINE void finish(const int rows, const Job *j, const Tile *t, const Target to, const __m256i *total) {
    __m256 y[2 * ROWS];
    EACH(i, 2 * rows) {
        __m256 gain = _mm256_loadu_ps(to.scale + i % 2 * 8) * t->scale[i / 2];
        y[i] = _mm256_cvtepi32_ps(total[i]) * gain + _mm256_loadu_ps(to.bias + i % 2 * 8);
    }
    if (j->residual_scale) {
        const __m256i zero = _mm256_set1_epi32(*j->residual_zero);
        const float scale = *j->residual_scale;
        EACH(i, 2 * rows) {
            __m128i codes = _mm_loadl_epi64((const __m128i *)((const uint8_t *)to.residual + to.at[i / 2] + i % 2 * 8));
            y[i] += _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_cvtepu8_epi32(codes), zero)) * scale;
        }
    } else if (j->residual) {
        EACH(i, 2 * rows) y[i] += _mm256_loadu_ps((const float *)to.residual + to.at[i / 2] + i % 2 * 8);
    }
    if (j->activation == RELU) {
        EACH(i, 2 * rows) y[i] = _mm256_max_ps(ALL(0.f), y[i]);
    } else if (j->activation == GELU) {
        EACH(i, 2 * rows) y[i] = gelu(y[i]);
    } else if (j->activation == GELU_TANH) {
        EACH(i, 2 * rows) y[i] = gelu_tanh(y[i]);
    }
    if (!j->out_scale) {
        EACH(i, 2 * rows) _mm256_storeu_ps((float *)to.out + to.at[i / 2] + i % 2 * 8, y[i]);
        return;
    }
    if (j->factor) {
        EACH(i, 2 * rows) y[i] *= _mm256_loadu_ps(to.factor + i % 2 * 8);
    }
    const float inverse = 1.f / *j->out_scale;
    const int zero = *j->out_zero, top = j->out_top;
    EACH(r, rows)
        _mm_storeu_si128((__m128i *)((uint8_t *)to.out + to.at[r]), encode(y[2 * r] * inverse, y[2 * r + 1] * inverse, zero, top));
}

/* The last panel may be narrow, so it is finished in a copy of full width. */
static void finish_narrow(int rows, int cols, const Job *j, const Tile *t, const Target to, const __m256i *total) {
    static const int64_t at[ROWS] = {0, COLS, 2 * COLS, 3 * COLS, 4 * COLS, 5 * COLS};
    const int read = j->residual_scale ? 1 : 4, written = j->out_scale ? 1 : 4;
    float scale[COLS] = {0}, bias[COLS] = {0}, factor[COLS] = {0}, residual[ROWS * COLS] = {0}, out[ROWS * COLS];
    __m256i all[2 * ROWS] = {0};
    memcpy(all, total, 2 * rows * sizeof *total), memcpy(scale, to.scale, 4 * cols), memcpy(bias, to.bias, 4 * cols);
    if (j->factor) memcpy(factor, to.factor, 4 * cols);
    for (int r = 0; r < rows && j->residual; r++)
        memcpy((char *)residual + at[r] * read, (const char *)to.residual + to.at[r] * read, cols * read);
    finish(ROWS, j, t, (Target){scale, bias, factor, residual, out, at}, all);
    for (int r = 0; r < rows; r++) memcpy((char *)to.out + to.at[r] * written, (char *)out + at[r] * written, cols * written);
}
