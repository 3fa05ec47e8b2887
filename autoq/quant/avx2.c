/* Exact uint8 x int8 multiply for x86 CPUs without VNNI.
 *
 * vpmaddubsw yields 16-bit sums, and the usual kernels widen every one of them, which takes
 * a second multiply. Weights are known ahead, so `pack` cuts each panel of 16 outputs into
 * runs whose 16-bit sums cannot overflow for any input, and `multiply` widens once per run.
 */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ALL(v) _mm256_set1_ps(v)

enum { ROWS = 6, COLS = 16, STEP = 64, LANES = 32 }; /* a step: 16 outputs x 4 inputs */
enum { NONE, RELU, GELU, GELU_TANH };

typedef struct { int32_t segment, start, steps; } Run;

typedef struct {
    int64_t outputs, segments, length; /* each output reads `segments` spans of `length` bytes */
    int8_t *data;                      /* per run: its starting sums, then its steps */
    Run *runs;
    int64_t *panels;                   /* per panel and one more: first data byte, first run */
    int32_t *offsets, *sums;           /* per output: total of starting sums; total of weights */
} Packed;

/* ---- packing ---- */

typedef struct { Packed *p; int64_t bytes, runs, head, panel; int open; int lo[LANES], hi[LANES]; } Packer;

static void close_run(Packer *s) {
    if (!s->open) return;
    s->open = 0;
    if (!s->p->data) return;
    /* Start each lane where its lowest possible sum lands on INT16_MIN. */
    int16_t *start = (int16_t *)(s->p->data + s->head);
    uint32_t *offsets = (uint32_t *)s->p->offsets + s->panel * COLS;
    for (int l = 0; l < LANES; l++) {
        start[l] = (int16_t)(-32768 - s->lo[l]);
        offsets[l / 2] += (uint32_t)start[l];
    }
}

static void add_step(Packer *s, const int8_t *w, int top, int segment, int start) {
    int lo[LANES], hi[LANES], overflows = 0;
    for (int l = 0; l < LANES; l++) {
        int a = w[2 * l], b = w[2 * l + 1];
        lo[l] = top * (MIN(a, 0) + MIN(b, 0));
        hi[l] = top * (a + b) - lo[l];
        overflows |= s->hi[l] + hi[l] - s->lo[l] - lo[l] > 65535;
    }
    if (overflows) close_run(s);
    if (!s->open) {
        if (s->p->data) s->p->runs[s->runs] = (Run){segment, start, 0};
        s->open = 1, s->head = s->bytes, s->bytes += STEP, s->runs++;
        memset(s->lo, 0, sizeof s->lo), memset(s->hi, 0, sizeof s->hi);
    }
    for (int l = 0; l < LANES; l++) s->lo[l] += lo[l], s->hi[l] += hi[l];
    if (s->p->data) memcpy(s->p->data + s->bytes, w, STEP), s->p->runs[s->runs - 1].steps++;
    s->bytes += STEP;
}

/* `w` is [panel][segment][step][16][4]; `top` is the largest input code.
 * With p->data NULL, only fills p->panels, whose last entry gives the sizes to allocate. */
void pack(Packed *p, const int8_t *w, int top) {
    Packer s = {.p = p};
    for (;; s.panel++) {
        p->panels[2 * s.panel] = s.bytes, p->panels[2 * s.panel + 1] = s.runs;
        if (s.panel * COLS >= p->outputs) return;
        for (int segment = 0; segment < p->segments; segment++) {
            for (int k = 0; k < p->length; k += 4, w += STEP) {
                int saturates = 0;
                for (int l = 0; l < LANES; l++) {
                    int pair = (w[2 * l] + w[2 * l + 1]) * top;
                    saturates |= (pair > 32767) | (pair < -32768);
                }
                if (!saturates) { add_step(&s, w, top, segment, k); continue; }
                /* One pair alone could saturate: multiply by its two halves in turn. */
                int8_t half[STEP], rest[STEP];
                for (int i = 0; i < STEP; i++) half[i] = w[i] / 2, rest[i] = w[i] - half[i];
                add_step(&s, half, top, segment, k);
                close_run(&s);
                add_step(&s, rest, top, segment, k);
            }
            close_run(&s);
        }
    }
}

/* ---- float helpers ---- */

INLINE __m256 exp8(__m256 x) {
    x = _mm256_max_ps(_mm256_min_ps(x, ALL(80.f)), ALL(-80.f));
    __m256 n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = x - n * 0.69314718f;
    __m256 y = 1.f + r * (1.f + r * (.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return (__m256)_mm256_add_epi32((__m256i)y, _mm256_slli_epi32(_mm256_cvtps_epi32(n), 23));
}

INLINE __m256 activate(__m256 x, int activation) {
    if (activation == RELU) return _mm256_max_ps(ALL(0.f), x);
    if (activation == GELU_TANH) return x / (1.f + exp8(x * (-1.59576912f - 0.0713548163f * x * x)));
    if (activation != GELU) return x;
    /* The normal tail by Abramowitz and Stegun 26.2.17, within 7.5e-8. */
    __m256 size = _mm256_andnot_ps(ALL(-0.f), x), t = 1.f / (1.f + 0.2316419f * size);
    __m256 series = t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    return _mm256_max_ps(ALL(0.f), x) - size * 0.39894228f * series * exp8(-0.5f * x * x);
}

/* Sixteen scaled values to codes. The float clamp keeps huge values from wrapping. */
INLINE __m128i encode(__m256 a, __m256 b, int zero, int top) {
    __m256 most = ALL(top - zero);
    __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(_mm256_min_ps(a, most)), _mm256_cvtps_epi32(_mm256_min_ps(b, most)));
    words = _mm256_permute4x64_epi64(_mm256_adds_epi16(words, _mm256_set1_epi16(zero)), 0xD8);
    return _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

/* ---- quantizing an input ---- */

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

/* ---- multiplying ---- */

typedef struct {
    const uint8_t *x;
    const int64_t *row_starts, *segment_starts; /* NULL for a matrix: rows are `stride` apart */
    const float *x_scale;
    const int32_t *x_zero;
    const float *scale, *bias, *factor;         /* per output */
    const void *residual;
    void *out;
    int64_t rows, stride, per_token, activation, residual_zero, out_zero, out_top, threads;
    double residual_scale, out_scale;           /* 0: that tensor is float */
} Job;

INLINE void accumulate(const int rows, const Packed *p, const Job *j, const uint8_t *const *x, int64_t panel,
                       __m256i total[ROWS][2], const int8_t **ahead) {
    static const int16_t ones[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const __m256i *w = (const __m256i *)(p->data + p->panels[2 * panel]);
    const Run *run = p->runs + p->panels[2 * panel + 1], *end = p->runs + p->panels[2 * panel + 3];
    const int8_t *next = *ahead;
    memset(total, 0, rows * sizeof *total);
    for (; run < end; run++) {
        int64_t k = run->start + (j->segment_starts ? j->segment_starts[run->segment] : 0);
        int64_t stop = k + 4 * run->steps;
        __m256i sum[ROWS][2];
        __m256i w0 = w[2], w1 = w[3], a, t;
        /* In assembly because all 16 registers are in use, and compilers spill. */
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++)
            __asm__("vpbroadcastd (%[x],%[k]), %[a]\n\t"
                    "vpmaddubsw %[w0], %[a], %[s0]\n\tvpaddw (%[w]), %[s0], %[s0]\n\t"
                    "vpmaddubsw %[w1], %[a], %[s1]\n\tvpaddw 32(%[w]), %[s1], %[s1]"
                    : [s0] "=&x"(sum[r][0]), [s1] "=&x"(sum[r][1]), [a] "=&x"(a)
                    : [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1), [w] "r"(w));
        __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + 64, 0, 2), next += 128;
        for (w += 4, k += 4; k < stop; w += 2, k += 4) {
            w0 = w[0], w1 = w[1];
#pragma GCC unroll 6
            for (int r = 0; r < rows; r++)
                __asm__("vpbroadcastd (%[x],%[k]), %[a]\n\t"
                        "vpmaddubsw %[w0], %[a], %[t]\n\tvpaddw %[t], %[s0], %[s0]\n\t"
                        "vpmaddubsw %[w1], %[a], %[t]\n\tvpaddw %[t], %[s1], %[s1]"
                        : [s0] "+x"(sum[r][0]), [s1] "+x"(sum[r][1]), [a] "=&x"(a), [t] "=&x"(t)
                        : [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1));
        }
#pragma GCC unroll 12
        for (int i = 0; i < 2 * rows; i++)
            __asm__("vpmaddwd %[ones], %[s], %[s]\n\tvpaddd %[total], %[s], %[s]\n\tvmovdqa %[s], %[total]"
                    : [s] "+x"(sum[i / 2][i % 2]), [total] "+m"(total[i / 2][i % 2])
                    : [ones] "m"(*(const __m256i *)ones));
    }
    *ahead = next;
}

INLINE void finish(const int64_t cols, const Packed *p, const Job *j, int64_t first, int rows, int64_t n,
                   __m256i total[ROWS][2]) {
    float scale[COLS] = {0}, bias[COLS] = {0}, factor[COLS] = {0};
    memcpy(scale, j->scale + n, 4 * cols), memcpy(bias, j->bias + n, 4 * cols);
    if (j->factor) memcpy(factor, j->factor + n, 4 * cols);
    const float inverse = j->out_scale ? 1.f / (float)j->out_scale : 0, residual_scale = j->residual_scale;
    const int activation = j->activation, out_zero = j->out_zero, out_top = j->out_top;
    __m256i shift[2];
    __m256 gain[2];
    for (int r = 0; r < rows; r++) {
        int64_t m = first + r, at = m * p->outputs + n;
        if (r == 0 || j->per_token) {
            int64_t token = j->per_token ? m : 0;
            for (int h = 0; h < 2; h++) {
                __m256i sums = _mm256_loadu_si256((const __m256i *)(p->sums + n) + h);
                shift[h] = _mm256_add_epi32(_mm256_loadu_si256((const __m256i *)(p->offsets + n) + h),
                                            _mm256_mullo_epi32(sums, _mm256_set1_epi32(j->x_zero[token])));
                gain[h] = _mm256_loadu_ps(scale + 8 * h) * j->x_scale[token];
            }
        }
        __m256 y[2];
        for (int h = 0; h < 2; h++) {
            y[h] = _mm256_cvtepi32_ps(_mm256_sub_epi32(total[r][h], shift[h])) * gain[h] + _mm256_loadu_ps(bias + 8 * h);
            int64_t count = cols - 8 * h < 0 ? 0 : MIN(cols - 8 * h, 8);
            if (j->residual && residual_scale) {
                int64_t bytes = 0;
                memcpy(&bytes, (const uint8_t *)j->residual + at + 8 * h, count);
                __m256i codes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bytes));
                y[h] += _mm256_cvtepi32_ps(_mm256_sub_epi32(codes, _mm256_set1_epi32(j->residual_zero))) * residual_scale;
            } else if (j->residual) {
                __m256 values = ALL(0.f);
                memcpy(&values, (const float *)j->residual + at + 8 * h, 4 * count);
                y[h] += values;
            }
            y[h] = activate(y[h], activation);
            if (j->factor) y[h] *= _mm256_loadu_ps(factor + 8 * h);
        }
        if (inverse) {
            __m128i codes = encode(y[0] * inverse, y[1] * inverse, out_zero, out_top);
            memcpy((uint8_t *)j->out + at, &codes, cols);
        } else if (cols == COLS) {
            _mm256_storeu_ps((float *)j->out + at, y[0]), _mm256_storeu_ps((float *)j->out + at + 8, y[1]);
        } else {
            memcpy((float *)j->out + at, y, 4 * cols);
        }
    }
}

static void block(const Packed *p, const Job *j, int64_t first, int64_t last, int64_t panel) {
    const int8_t *ahead = p->data + p->panels[2 * panel + 2];
    const int64_t n = panel * COLS;
    for (int64_t m = first; m < last; m += ROWS) {
        int rows = MIN(ROWS, last - m);
        const uint8_t *x[ROWS];
        __m256i total[ROWS][2];
        for (int r = 0; r < ROWS; r++) {
            int64_t row = MIN(m + r, last - 1);
            x[r] = j->x + (j->row_starts ? j->row_starts[row] : row * j->stride);
            __builtin_prefetch((char *)j->out + (row * p->outputs + n) * (j->out_scale ? 1 : 4), 1);
        }
        if (rows > 4) accumulate(6, p, j, x, panel, total, &ahead);
        else if (rows > 2) accumulate(4, p, j, x, panel, total, &ahead);
        else if (rows > 1) accumulate(2, p, j, x, panel, total, &ahead);
        else accumulate(1, p, j, x, panel, total, &ahead);
        if (n + COLS <= p->outputs) finish(COLS, p, j, m, rows, n, total);
        else finish(p->outputs - n, p, j, m, rows, n, total);
    }
}

/* A large output is often fresh memory, and faulting it in 4 KiB at a time can cost as much as the multiply. */
static void ask_for_huge_pages(void *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t first = ((uintptr_t)start + 4095) & ~(uintptr_t)4095;
    if (bytes >= 4 << 20) madvise((void *)first, (bytes - 4096) & ~4095, MADV_HUGEPAGE);
#endif
}

void multiply(const Packed *p, const Job *j) {
    ask_for_huge_pages(j->out, j->rows * p->outputs * (j->out_scale ? 1 : 4));
    const int64_t panels = (p->outputs + COLS - 1) / COLS, depth = p->segments * p->length;
    const int threads = j->rows * depth * p->outputs < 200000 ? 1 : j->threads;
    /* Row blocks are sized so that their inputs stay in L2 while the panels stream past. */
    int64_t height = 250000 / (j->stride + 1024);
    height = height < 48 ? 48 : height;
    const int64_t blocks = (j->rows + height - 1) / height;
    height = ((j->rows + blocks - 1) / blocks + ROWS - 1) / ROWS * ROWS;
    const int64_t tasks = blocks * panels, chunk = blocks >= 4 * threads ? panels : panels >= 64 * threads ? 8 : panels >= 16 * threads ? 4 : 2;
#pragma omp parallel for num_threads(threads) schedule(dynamic, chunk)
    for (int64_t task = 0; task < tasks; task++) {
        int64_t first = task / panels * height;
        block(p, j, first, MIN(first + height, j->rows), task % panels);
    }
}
