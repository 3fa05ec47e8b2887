/* Multiplies codes by packed weights, a tile of 6 rows by 16 outputs at a time. */
#include <sys/mman.h>

#include "packed.h"

enum { ROWS = 6 };
enum { NONE, RELU, GELU, GELU_TANH };

typedef struct {
    const int64_t *row_starts, *segment_starts; /* NULL for a matrix: rows are `stride` apart */
    const uint8_t *x;
    const float *x_scale;
    const int32_t *x_zero;
    const void *residual;
    const float *residual_scale;                /* NULL: it is float */
    const int32_t *residual_zero;
    void *out;
    const float *out_scale;                     /* NULL: it is float */
    const int32_t *out_zero;
    const float *scale, *bias, *factor;         /* per output */
    int64_t rows, stride, per_token, activation, out_top, threads;
} Job;

/* Where a tile's finishing reads and writes. Rows past the end repeat the last one. */
typedef struct {
    const float *scale, *bias, *factor;
    const void *residual;
    void *out;
    const int64_t *at; /* each row's offset in those two, in elements */
} Target;

typedef struct { int64_t row[ROWS], at[ROWS]; const uint8_t *x[ROWS]; } Tile;

/* Starts the totals at minus what the zero point and the runs' starting sums will add. */
INLINE void begin(const int rows, const Packed *p, const Job *j, const Tile *t, int64_t panel, __m256i *total) {
    EACH(h, 2) {
        __m256i sums = _mm256_loadu_si256((const __m256i *)p->sums + 2 * panel + h);
        __m256i offsets = _mm256_loadu_si256((const __m256i *)p->offsets + 2 * panel + h);
        EACH(r, rows) {
            __m256i zero = _mm256_set1_epi32(-j->x_zero[j->per_token ? t->row[r] : 0]);
            total[2 * r + h] = _mm256_sub_epi32(_mm256_mullo_epi32(sums, zero), offsets);
        }
    }
}

/* Meanwhile it fetches the weights from `next` on into the cache, and returns how far it got. */
INLINE const int8_t *accumulate(const int rows, const Packed *p, const Job *j, const Tile *tile, int64_t panel,
                                __m256i *total, const int8_t *next) {
    static const int16_t ones[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const __m256i *w = (const __m256i *)(p->data + p->panels[2 * panel]);
    const Run *run = p->runs + p->panels[2 * panel + 1], *end = p->runs + p->panels[2 * panel + 3];
    const int64_t *segment_starts = j->segment_starts;
    const uint8_t *x[ROWS];
    EACH(r, rows) x[r] = tile->x[r];
    for (; run < end; run++) {
        int64_t k = run->start + (segment_starts ? segment_starts[run->segment] : 0);
        int64_t stop = k + 4 * run->steps;
        __m256i sum[2 * ROWS], w0 = w[2], w1 = w[3], a, t;
        /* In assembly because all 16 registers are in use, and compilers spill. */
        EACH(r, rows)
            __asm__("vpbroadcastd (%[x],%[k]), %[a]\n\t"
                    "vpmaddubsw %[w0], %[a], %[s0]\n\tvpaddw (%[w]), %[s0], %[s0]\n\t"
                    "vpmaddubsw %[w1], %[a], %[s1]\n\tvpaddw 32(%[w]), %[s1], %[s1]"
                    : [s0] "=&x"(sum[2 * r]), [s1] "=&x"(sum[2 * r + 1]), [a] "=&x"(a)
                    : [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1), [w] "r"(w));
        __builtin_prefetch(next, 0, 2), __builtin_prefetch(next + 64, 0, 2), next += 128;
        for (w += 4, k += 4; k < stop; w += 2, k += 4) {
            w0 = w[0], w1 = w[1];
            EACH(r, rows)
                __asm__("vpbroadcastd (%[x],%[k]), %[a]\n\t"
                        "vpmaddubsw %[w0], %[a], %[t]\n\tvpaddw %[t], %[s0], %[s0]\n\t"
                        "vpmaddubsw %[w1], %[a], %[t]\n\tvpaddw %[t], %[s1], %[s1]"
                        : [s0] "+x"(sum[2 * r]), [s1] "+x"(sum[2 * r + 1]), [a] "=&x"(a), [t] "=&x"(t)
                        : [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1));
        }
        __asm__ volatile("vmovdqa %1, %0" : "=x"(a) : "m"(*(const __m256i *)ones));
        EACH(i, 2 * rows)
            __asm__("vpmaddwd %[ones], %[s], %[s]\n\tvpaddd %[total], %[s], %[s]\n\tvmovdqa %[s], %[total]"
                    : [s] "+x"(sum[i]), [total] "+m"(total[i])
                    : [ones] "x"(a));
    }
    return next;
}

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
        __m256 gain = _mm256_loadu_ps(to.scale + i % 2 * 8) * j->x_scale[j->per_token ? t->row[i / 2] : 0];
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

INLINE const int8_t *sweep(const int rows, const Packed *p, const Job *j, const Tile *t, int64_t first, int64_t last,
                           const int8_t *next) {
    const int read = j->residual_scale ? 1 : 4, written = j->out_scale ? 1 : 4;
    for (int64_t panel = first; panel < last; panel++) {
        const int64_t n = panel * COLS;
        const Target to = {j->scale + n, j->bias + n, j->factor + n, (const char *)j->residual + n * read,
                           (char *)j->out + n * written, t->at};
        __m256i total[2 * ROWS];
        EACH(r, rows) __builtin_prefetch((char *)to.out + t->at[r] * written, 1);
        if (j->residual) {
            EACH(r, rows) __builtin_prefetch((const char *)to.residual + t->at[r] * read);
        }
        begin(rows, p, j, t, panel, total);
        next = accumulate(rows, p, j, t, panel, total, next);
        if (n + COLS <= p->outputs) finish(rows, j, t, to, total);
        else finish_narrow(rows, p->outputs - n, j, t, to, total);
    }
    return next;
}

/* Rows `top` to `bottom` by panels `first` to `last`. */
static void block(const Packed *p, const Job *j, int64_t top, int64_t bottom, int64_t first, int64_t last) {
    const int8_t *next = p->data + p->panels[2 * last];
    for (int64_t m = top; m < bottom; m += ROWS) {
        Tile t;
        EACH(r, ROWS) {
            int64_t row = t.row[r] = MIN(m + r, bottom - 1);
            t.x[r] = j->x + (j->row_starts ? j->row_starts[row] : row * j->stride), t.at[r] = row * p->outputs;
        }
        if (bottom - m > 4) next = sweep(6, p, j, &t, first, last, next);
        else if (bottom - m > 2) next = sweep(4, p, j, &t, first, last, next);
        else if (bottom - m > 1) next = sweep(2, p, j, &t, first, last, next);
        else next = sweep(1, p, j, &t, first, last, next);
    }
}

/* A large output is often fresh memory, and faulting it in 4 KiB at a time can cost as much as the multiply. */
static void ask_for_huge_pages(void *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t first = ((uintptr_t)start + 4095) & ~(uintptr_t)4095;
    if (bytes >= 4 << 20) madvise((void *)first, (bytes - 4096) & ~4095, MADV_HUGEPAGE);
#endif
}

int64_t K[8] = {20000, 250000, 4, 2};
void multiply(const Packed *p, const Job *j) {
    ask_for_huge_pages(j->out, j->rows * p->outputs * (j->out_scale ? 1 : 4));
    const int64_t panels = (p->outputs + COLS - 1) / COLS, depth = p->segments * p->length;
    const int threads = j->rows * depth * p->outputs < 200000 ? 1 : j->threads;
    /* A strip of panels stays in L1 while a block's rows pass, and those stay in L2 while the strips pass. */
    const int64_t width = MAX(1, K[0] / (depth * COLS)), strips = (panels + width - 1) / width;
    int64_t height = MAX(48, K[1] / (j->stride + 1024));
    const int64_t blocks = (j->rows + height - 1) / height;
    height = ((j->rows + blocks - 1) / blocks + ROWS - 1) / ROWS * ROWS;
    const int64_t tasks = blocks * strips, chunk = blocks >= 4 * threads ? strips : strips >= 64 * threads ? 8 : strips >= 16 * threads ? 4 : strips >= 4*threads ? 2 : 1;
#pragma omp parallel for num_threads(threads) schedule(dynamic, chunk)
    for (int64_t task = 0; task < tasks; task++) {
        int64_t top = task / strips * height, first = task % strips * width;
        block(p, j, top, MIN(top + height, j->rows), first, MIN(first + width, panels));
    }
}
