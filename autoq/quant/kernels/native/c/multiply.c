/* Multiplies codes by packed weights, six rows by one panel at a time. */
#include <omp.h>
#include <sys/mman.h>

#include "finish.h"

static const int16_t ONES[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

/* Weights that will be needed soon, and are fetched into the cache a little at a time. */
typedef struct { const int8_t *next, *end; } Ahead;

/* The loops are in assembly because all 16 registers are in use, and compilers spill. */
#define SPREAD "vpbroadcastd (%[x],%[k]), %[a]\n\t"
#define READS(r) [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1)
#define ADDS(r) [s0] "+x"(sum[2 * (r)]), [s1] "+x"(sum[2 * (r) + 1]), [a] "=&x"(a), [t] "=&x"(t)

/* One step, added in 16 bits. */
INLINE void narrow_step(const int from, const int to, const uint8_t *const *x, int64_t k, __m256i w0, __m256i w1, __m256i *sum) {
    __m256i a, t;
    EACH(i, to - from)
        __asm__(SPREAD "vpmaddubsw %[w0], %[a], %[t]\n\tvpaddw %[t], %[s0], %[s0]\n\t"
                       "vpmaddubsw %[w1], %[a], %[t]\n\tvpaddw %[t], %[s1], %[s1]"
                : ADDS(from + i) : READS(from + i));
}

/* One step, added in 32 bits. */
INLINE void wide_step(const int rows, const uint8_t *const *x, int64_t k, __m256i w0, __m256i w1, __m256i *sum) {
    __m256i a, t;
    EACH(r, rows)
        __asm__(SPREAD "vpmaddubsw %[w0], %[a], %[t]\n\tvpmaddwd %[ones], %[t], %[t]\n\tvpaddd %[t], %[s0], %[s0]\n\t"
                       "vpmaddubsw %[w1], %[a], %[t]\n\tvpmaddwd %[ones], %[t], %[t]\n\tvpaddd %[t], %[s1], %[s1]"
                : ADDS(r) : READS(r), [ones] "m"(*(const __m256i *)ONES));
}

/* Inputs `k` to `stop`, in 16-bit sums that begin at `start`. */
INLINE void narrow_run(const int rows, const uint8_t *const *x, int64_t k, int64_t stop, const __m256i *w,
                       const __m256i *start, __m256i *total) {
    __m256i sum[2 * ROWS], w0 = w[0], w1 = w[1], a, ones;
    EACH(r, rows - 1)
        __asm__(SPREAD "vpmaddubsw %[w0], %[a], %[s0]\n\tvpaddw %[start0], %[s0], %[s0]\n\t"
                       "vpmaddubsw %[w1], %[a], %[s1]\n\tvpaddw %[start1], %[s1], %[s1]"
                : [s0] "=&x"(sum[2 * r]), [s1] "=&x"(sum[2 * r + 1]), [a] "=&x"(a)
                : READS(r), [start0] "x"(start[0]), [start1] "x"(start[1]));
    sum[2 * rows - 2] = start[0], sum[2 * rows - 1] = start[1];
    narrow_step(rows - 1, rows, x, k, w0, w1, sum);
    w += 2, k += 4;
    do narrow_step(0, rows, x, k, w[0], w[1], sum), w += 2, k += 4;
    while (k < stop);
    __asm__ volatile("vmovdqa %1, %0" : "=x"(ones) : "m"(*(const __m256i *)ONES));
    EACH(i, 2 * rows)
        __asm__("vpmaddwd %[ones], %[s], %[s]\n\tvpaddd %[total], %[s], %[s]\n\tvmovdqa %[s], %[total]"
                : [s] "+x"(sum[i]), [total] "+m"(total[i]) : [ones] "x"(ones));
}

/* The same for a block whose sums might not fit. `start` is in 32 bits. */
INLINE void wide_run(const int rows, const uint8_t *const *x, int64_t k, const __m256i *w, const __m256i *start, __m256i *total) {
    __m256i sum[2 * ROWS];
    EACH(i, 2 * rows) sum[i] = _mm256_add_epi32(total[i], start[i % 2]);
#pragma GCC unroll 1
    for (const int64_t stop = k + BLOCK; k < stop; w += 2, k += 4) wide_step(rows, x, k, w[0], w[1], sum);
    EACH(i, 2 * rows) total[i] = sum[i];
}

/* Adds the steps that pack took off saturating pairs. */
INLINE void add_excess(const int rows, const Packed *p, const Tile *t, int64_t panel, __m256i *total) {
    const __m256i *taken = (const __m256i *)p->sums + 4 * panel + 2;
    __m256i sum[2 * ROWS];
    EACH(i, 2 * rows) sum[i] = _mm256_sub_epi32(total[i], _mm256_mullo_epi32(taken[i % 2], _mm256_set1_epi32(t->centre)));
    for (int64_t e = p->first_excess[panel]; e < p->first_excess[panel + 1]; e++) {
        const __m256i *w = (const __m256i *)(p->excess + e * STEP);
        wide_step(rows, t->x, p->excess_input[e], w[0], w[1], sum);
    }
    EACH(i, 2 * rows) total[i] = sum[i];
}

/* The sums of (code - zero) * weight, for a tile and a panel. */
INLINE void accumulate(const int rows, const Packed *p, const Job *j, const Tile *t, int64_t panel, __m256i *total, Ahead *ahead) {
    const __m256i *sums = (const __m256i *)p->sums + 4 * panel;
    if (j->per_token) {
        EACH(i, 2 * rows) total[i] = _mm256_mullo_epi32(sums[i % 2], _mm256_set1_epi32(t->shift[i / 2]));
    } else {
        EACH(i, 2 * rows) total[i] = _mm256_setzero_si256();
    }
    const __m256i *w = (const __m256i *)steps_of(p, panel), *before = (const __m256i *)lane_sums(p, panel);
    const Runs *fits = room(p, panel), *slack = t->slack;
    const int32_t minus_centre = (uint16_t)-t->centre * 0x10001u;
    const int8_t *next = ahead->next, *end = ahead->end;
    const uint8_t *x[ROWS];
    EACH(r, rows) x[r] = t->x[r];
    for (int64_t k = 0, depth = p->blocks * BLOCK, length; k < depth; fits += length, slack += length) {
        /* Slack and room add up to 32768 or more for each run that fits. */
        const int64_t longest = __builtin_popcountll((slack->all + fits->all) & 0x8000800080008000);
        __m256i start[2], centre;
        length = MAX(longest, 1);
        if (next < end) {
            EACH(line, 4) __builtin_prefetch(next + 64 * line, 0, 2);
            next += 256;
        }
        __asm__ volatile("vpbroadcastd %1, %0" : "=x"(centre) : "m"(minus_centre));
        EACH(h, 2) start[h] = _mm256_sub_epi16(before[2 * length + h], before[h]);
        if (__builtin_expect(longest > 0, 1)) {
            EACH(h, 2) start[h] = _mm256_mullo_epi16(start[h], centre);
            narrow_run(rows, x, k, k + length * BLOCK, w, start, total);
        } else {
            EACH(h, 2) start[h] = _mm256_madd_epi16(start[h], centre);
            wide_run(rows, x, k, w, start, total);
        }
        before += 2 * length, k += length * BLOCK, w += length * BLOCK / 2;
    }
    ahead->next = next;
    if (p->first_excess[panel] < p->first_excess[panel + 1]) add_excess(rows, p, t, panel, total);
}

/* One tile by the panels from `first` to `last`. */
INLINE void sweep(const int rows, const Packed *p, const Job *j, const Tile *t, int64_t first, int64_t last, Ahead *ahead) {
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
        accumulate(rows, p, j, t, panel, total, ahead);
        if (n + COLS <= p->outputs) finish(rows, j, t, to, total);
        else finish_narrow(rows, p->outputs - n, j, t, to, total);
    }
}

/* Not inlined, so that the loops have the general registers to themselves. */
#define SWEEP(rows) \
    static __attribute__((noinline)) void sweep_##rows(const Packed *p, const Job *j, const Tile *t, int64_t first, \
                                                       int64_t last, Ahead *ahead) { \
        sweep(rows, p, j, t, first, last, ahead); \
    }
SWEEP(1) SWEEP(2) SWEEP(4) SWEEP(6)

/* A band of rows stays in L2 while strips of panels pass. Each band has a counter of the strips that are taken. */
enum { STRIP_BYTES = 40000, BAND_BYTES = 300000, LOW_BAND = 48 };
typedef struct { int64_t count, unshared[7]; } Counter; /* a cache line each */
typedef struct { int64_t panels, width, strips, height, bands; Counter *taken; } Schedule;

static int64_t take(Counter *counter) { return __atomic_fetch_add(&counter->count, 1, __ATOMIC_RELAXED); }

static int64_t tile_bytes(const Packed *p) { return sizeof(Tile) + p->blocks * (ROWS * BLOCK + sizeof(Runs)); }

/* Takes strips of one band until none are left. Several threads may share a band. */
static void work(const Packed *p, const Job *j, const Schedule *s, int64_t band, char *scratch) {
    const int64_t top = band * s->height, bottom = MIN(top + s->height, j->rows);
    int prepared = 0;
    for (int64_t strip = take(s->taken + band), next; strip < s->strips; strip = next, prepared = 1) {
        /* In a shared band the next strip is taken early, so that it can be fetched meanwhile. */
        next = s->bands < j->threads && s->strips > 4 * j->threads ? take(s->taken + band) : -1;
        const int64_t first = strip * s->width, last = MIN(first + s->width, s->panels);
        const int64_t coming = (next < 0 ? strip + 1 : next) * s->width;
        Ahead ahead = {steps_of(p, MIN(coming, s->panels)), steps_of(p, MIN(coming + s->width, s->panels))};
        for (int64_t m = top; m < bottom; m += ROWS) {
            Tile *t = (Tile *)(scratch + (m - top) / ROWS * tile_bytes(p));
            if (!prepared) t->slack = (Runs *)(t + 1), prepare(p, j, m, bottom, (uint8_t *)(t->slack + p->blocks), t);
            (bottom - m > 4 ? sweep_6 : bottom - m > 2 ? sweep_4 : bottom - m > 1 ? sweep_2 : sweep_1)(p, j, t, first, last, &ahead);
        }
        if (next < 0) next = take(s->taken + band);
    }
}

/* A large output is often fresh memory, and faulting it in 4 KiB at a time can cost as much as the multiply. */
static void ask_for_huge_pages(void *start, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t first = ((uintptr_t)start + 4095) & ~(uintptr_t)4095;
    if (bytes >= 4 << 20) madvise((void *)first, (bytes - 4096) & ~4095, MADV_HUGEPAGE);
#endif
}

/* Returns whether there was memory for it. */
int multiply(const Packed *p, const Job *j) {
    if (!j->rows) return 1;
    ask_for_huge_pages(j->out, j->rows * p->outputs * (j->out_scale ? 1 : 4));
    const int64_t depth = p->blocks * BLOCK;
    const int threads = j->rows * depth * p->outputs < 200000 ? 1 : j->threads;
    Schedule s = {.panels = (p->outputs + COLS - 1) / COLS, .width = MAX(1, STRIP_BYTES / p->panel_bytes)};
    s.strips = (s.panels + s.width - 1) / s.width;
    s.bands = (j->rows - 1) / MAX(LOW_BAND, BAND_BYTES / (depth + 1024)) + 1;
    if (s.bands > 1 || j->rows >= LOW_BAND * threads || s.strips < 2 * threads)
        s.bands = (s.bands + threads - 1) / threads * threads;
    s.height = ((j->rows - 1) / s.bands / ROWS + 1) * ROWS;
    s.bands = (j->rows - 1) / s.height + 1;
    const int64_t scratch_bytes = s.height / ROWS * tile_bytes(p) + 64;
    char *memory = malloc(s.bands * sizeof *s.taken + threads * scratch_bytes);
    if (!memory) return 0;
    s.taken = memset(memory, 0, s.bands * sizeof *s.taken);
#pragma omp parallel num_threads(threads)
    {
        char *scratch = (char *)(s.taken + s.bands) + omp_get_thread_num() * scratch_bytes + 64;
        /* Its own rows first, which it probably wrote itself. Then it helps the others, from their last bands back. */
        const int64_t own = omp_get_thread_num() * s.bands / threads, after = (omp_get_thread_num() + 1) * s.bands / threads;
        for (int64_t band = own; band < after; band++) work(p, j, &s, band, scratch);
        for (int64_t i = 1; i <= s.bands - (after - own); i++) work(p, j, &s, (own - i + s.bands) % s.bands, scratch);
    }
    free(memory);
    return 1;
}
