/* The integer tile for x86 without VNNI: two vectors across, of either width.
 *
 * vpmaddubsw yields 16-bit sums, and the usual kernels widen every one of them, which takes a second
 * multiply. Here a lane goes on adding in 16 bits for a run of up to 32 steps, and is widened once.
 * That is exact if the lane's true sum of (code - centre) * weight fits in 16 bits, whatever wraps on the way,
 * and by Cauchy-Schwarz it does if |codes - centre| * |weights| does. The weights' side of that bound
 * is worked out when packing, and the codes' side once for each tile of rows.
 */
#include "panels.h"

enum {
    HALVES = 2 * COLS, /* 16-bit sums in a step: each output has one for inputs 0 and 1, and one for 2 and 3 */
    BLOCK = 32,        /* inputs in a block: 8 steps */
    LONGEST = 4,       /* blocks in a run, at most */
    DEPTH_STEP = BLOCK,
};

/* A 16-bit figure for each run that starts at one block: of 1, 2, 3 and 4 blocks. */
typedef union { uint16_t of[LONGEST]; uint64_t all; } Runs;

/* After a panel's totals come the part of them that is in `excess`, and then these two.
 * [blocks + 1][HALVES]: each lane's total weight before each block, wrapping. */
INLINE uint16_t *lane_sums(const Packed *p, const int8_t *panel) { return (uint16_t *)(totals_of(p, panel) + 2 * COLS); }

/* [blocks]: how large the sum of ((code - centre) / 2)^2 may be in any lane, up to 32767. */
INLINE Runs *room(const Packed *p, const int8_t *panel) { return (Runs *)(lane_sums(p, panel) + (p->depth / BLOCK + 1) * HALVES); }

EXPORT int64_t panel_bytes(int64_t depth) { return depth * COLS + STEP * (3 + depth / BLOCK) + 64 * divide_up(depth / BLOCK, 8); }

/* Halves the pairs in a step that could saturate alone, into `rest`. Returns whether there were any. */
static int shed(int8_t *step, int8_t *rest, int qmax) {
    int any = 0;
    for (int i = 0; i < STEP; i += 2) any |= abs(step[i] + step[i + 1]) * qmax > 32767;
    for (int i = 0; any && i < STEP; i += 2) {
        int over = abs(step[i] + step[i + 1]) * qmax > 32767;
        EACH(k, 2) rest[i + k] = over ? step[i + k] / 2 : 0, step[i + k] -= rest[i + k];
    }
    return any;
}

/* `squares` has each lane's sum of squared weights in the latest blocks, of which `block` is the last. */
static void fit_runs_ending_at(int64_t block, int32_t squares[LONGEST][HALVES], Runs *fits) {
    int32_t total[HALVES] = {0};
    fits[block].all = 0;
    for (int back = 0; back < LONGEST && back <= block; back++) {
        int32_t most = 1;
        for (int l = 0; l < HALVES; l++) total[l] += squares[(block - back) % LONGEST][l], most = MAX(most, total[l]);
        fits[block - back].of[back] = MIN(32767, 32767 * 32767 / 4 / most);
    }
}

/* `excess` counts the further steps that hold what was shed. Without p->excess they are only counted. */
static int64_t seal_panel(const Packed *p, int8_t *panel, int64_t qmax, int64_t excess) {
    int8_t *step = panel, rest[STEP];
    int32_t squares[LONGEST][HALVES], *taken = memset(totals_of(p, panel) + COLS, 0, 4 * COLS);
    uint16_t kept[HALVES] = {0};
    memset(lane_sums(p, panel), 0, sizeof kept);
    for (int64_t block = 0; block < p->depth / BLOCK; block++) {
        int32_t square[HALVES] = {0};
        for (int64_t k = block * BLOCK; k < (block + 1) * BLOCK; k += 4, step += STEP) {
            if (shed(step, rest, qmax)) {
                for (int i = 0; i < STEP; i++) taken[i / 4] += rest[i];
                if (p->excess) memcpy(p->excess + excess * STEP, rest, STEP), p->excess_input[excess] = k;
                excess++;
            }
            for (int l = 0; l < HALVES; l++) {
                const int16_t a = step[2 * l], b = step[2 * l + 1];
                kept[l] += a + b, square[l] += (uint16_t)(a * a + b * b);
            }
        }
        memcpy(squares[block % LONGEST], square, sizeof square);
        memcpy(lane_sums(p, panel) + (block + 1) * HALVES, kept, sizeof kept);
        fit_runs_ending_at(block, squares, room(p, panel));
    }
    return excess;
}

/* Minus the sums of squares of one block's halved distances from the centre: a 16-bit pair of lanes for each row. */
INLINE __m256i energy(const Tile *t, int64_t k, __m256i centre) {
    const __m256i nought = _mm256_setzero_si256();
    __m256i e[ROWS];
    EACH(r, ROWS) {
        __m256i x = _mm256_loadu_si256((const __m256i *)(t->x[r] + k));
        __m256i half = _mm256_avg_epu8(_mm256_subs_epu8(x, centre) | _mm256_subs_epu8(centre, x), nought); /* rounded up */
        e[r] = _mm256_maddubs_epi16(half, _mm256_sub_epi8(nought, half));
    }
    EACH(r, 3) e[r] = _mm256_adds_epi16(_mm256_unpacklo_epi32(e[2 * r], e[2 * r + 1]), _mm256_unpackhi_epi32(e[2 * r], e[2 * r + 1]));
    __m256i four = _mm256_adds_epi16(_mm256_unpacklo_epi64(e[0], e[1]), _mm256_unpackhi_epi64(e[0], e[1]));
    __m256i two = _mm256_adds_epi16(e[2], _mm256_shuffle_epi32(e[2], 0x4E));
    return _mm256_adds_epi16(_mm256_blend_epi32(four, two, 0xF0), _mm256_permute2x128_si256(four, two, 0x21));
}

INLINE int64_t study_bytes(int64_t depth) { return depth / BLOCK * sizeof(Runs); }

/* Notes each block's slack: 32768 less the largest sum of ((code - centre) / 2)^2 in any lane, down to 0. */
INLINE void study(Tile *t, int64_t depth) {
    int32_t zeros = 0;
    EACH(r, ROWS) zeros += t->zero[r];
    t->centre = zeros / ROWS;
    const __m256i centre = _mm256_set1_epi8(t->centre);
    Runs *slack = t->studied;
    __m256i run[LONGEST];
    EACH(i, LONGEST) run[i] = _mm256_set1_epi16(-32768); /* no run goes past the end */
    for (int64_t block = depth / BLOCK - 1; block >= 0; block--) {
        __m256i own = energy(t, block * BLOCK, centre);
        EACH(i, LONGEST - 1) run[LONGEST - 1 - i] = _mm256_adds_epi16(run[LONGEST - 2 - i], own);
        run[0] = own;
        EACH(i, LONGEST) {
            __m128i worst = _mm_min_epi16(_mm256_castsi256_si128(run[i]), _mm256_extracti128_si256(run[i], 1));
            slack[block].of[i] = _mm_cvtsi128_si32(_mm_minpos_epu16(worst ^ _mm_set1_epi16(-32768)));
        }
    }
}

#if COLS == 32
#define ON_LANES(name) _mm512_##name
typedef __m512i Lanes;
#else
#define ON_LANES(name) _mm256_##name
typedef __m256i Lanes;
#endif

static const int16_t ONES[32] __attribute__((aligned(64))) = {[0 ... 31] = 1};

/* The loops are in assembly because all of AVX2's 16 registers are in use, and compilers spill. */
#define SPREAD "vpbroadcastd (%[x],%[k]), %[a]\n\t"
#define READS(r) [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1)
#define UPDATES(r) [s0] "+x"(sum[2 * (r)]), [s1] "+x"(sum[2 * (r) + 1]), [a] "=&x"(a), [t] "=&x"(t)
#define TOTAL(i) (*(Lanes *)(sums + (i) / 2 * SUMS + (i) % 2 * (COLS / 2)))

/* One step, added in 16 bits. */
INLINE void narrow_step(const int from, const int to, const uint8_t *const *x, int64_t k, Lanes w0, Lanes w1, Lanes *sum) {
    Lanes a, t;
    EACH(i, to - from)
        __asm__(SPREAD "vpmaddubsw %[w0], %[a], %[t]\n\tvpaddw %[t], %[s0], %[s0]\n\t"
                       "vpmaddubsw %[w1], %[a], %[t]\n\tvpaddw %[t], %[s1], %[s1]"
                : UPDATES(from + i) : READS(from + i));
}

/* One step, added in 32 bits. */
INLINE void wide_step(const int rows, const uint8_t *const *x, int64_t k, Lanes w0, Lanes w1, Lanes *sum) {
    Lanes a, t;
    EACH(r, rows)
        __asm__(SPREAD "vpmaddubsw %[w0], %[a], %[t]\n\tvpmaddwd %[ones], %[t], %[t]\n\tvpaddd %[t], %[s0], %[s0]\n\t"
                       "vpmaddubsw %[w1], %[a], %[t]\n\tvpmaddwd %[ones], %[t], %[t]\n\tvpaddd %[t], %[s1], %[s1]"
                : UPDATES(r) : READS(r), [ones] "m"(*(const Lanes *)ONES));
}

/* Inputs `k` to `stop`, in 16-bit sums that begin at `start`. */
INLINE void narrow_run(const int rows, const uint8_t *const *x, int64_t k, int64_t stop, const Lanes *w,
                       const Lanes *start, int32_t *sums) {
    Lanes sum[2 * ROWS], w0 = w[0], w1 = w[1], a, ones;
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
    __asm__ volatile("vmovaps %1, %0" : "=x"(ones) : "m"(*(const Lanes *)ONES));
    EACH(i, 2 * rows)
        __asm__("vpmaddwd %[ones], %[s], %[s]\n\tvpaddd %[total], %[s], %[s]\n\tvmovaps %[s], %[total]"
                : [s] "+x"(sum[i]), [total] "+m"(TOTAL(i)) : [ones] "x"(ones));
}

/* The same for a block whose sums might not fit. `start` is in 32 bits. */
INLINE void wide_run(const int rows, const uint8_t *const *x, int64_t k, const Lanes *w, const Lanes *start, int32_t *sums) {
    Lanes sum[2 * ROWS];
    EACH(i, 2 * rows) sum[i] = ON_LANES(add_epi32)(TOTAL(i), start[i % 2]);
#pragma GCC unroll 1
    for (const int64_t stop = k + BLOCK; k < stop; w += 2, k += 4) wide_step(rows, x, k, w[0], w[1], sum);
    EACH(i, 2 * rows) TOTAL(i) = sum[i];
}

/* Adds the steps that were shed from saturating pairs. */
INLINE void add_excess(const int rows, const Packed *p, int64_t number, const Lanes *taken, const Tile *t, int32_t *sums) {
    Lanes sum[2 * ROWS];
    EACH(i, 2 * rows) sum[i] = ON_LANES(sub_epi32)(TOTAL(i), ON_LANES(mullo_epi32)(taken[i % 2], ON_LANES(set1_epi32)(t->centre)));
    for (int64_t e = p->first_excess[number]; e < p->first_excess[number + 1]; e++) {
        const Lanes *w = (const Lanes *)(p->excess + e * STEP);
        wide_step(rows, t->x, p->excess_input[e], w[0], w[1], sum);
    }
    EACH(i, 2 * rows) TOTAL(i) = sum[i];
}

INLINE void accumulate(const int rows, const Packed *p, int64_t number, const int8_t *panel, const Tile *t, int32_t *sums, Ahead *ahead) {
    const Lanes *totals = (const Lanes *)totals_of(p, panel);
    if (t->uniform) {
        EACH(i, 2 * rows) TOTAL(i) = (Lanes){0};
    } else {
        EACH(i, 2 * rows) TOTAL(i) = ON_LANES(mullo_epi32)(totals[i % 2], ON_LANES(set1_epi32)(t->centre - t->zero[i / 2]));
    }
    const Lanes *w = (const Lanes *)panel, *before = (const Lanes *)lane_sums(p, panel);
    const Runs *fits = room(p, panel), *slack = t->studied;
    const int32_t minus_centre = (uint16_t)-t->centre * 0x10001u;
    const uint8_t *x[ROWS];
    EACH(r, rows) x[r] = t->x[r];
    for (int64_t k = 0, depth = p->depth, length; k < depth; fits += length, slack += length) {
        /* Slack and room add up to 32768 or more for each run that fits. */
        const int64_t longest = __builtin_popcountll((slack->all + fits->all) & 0x8000800080008000);
        Lanes start[2], centre;
        length = MAX(longest, 1);
        fetch_ahead(ahead, length * (BLOCK / 4));
        __asm__ volatile("vpbroadcastd %1, %0" : "=x"(centre) : "m"(minus_centre));
        EACH(h, 2) start[h] = ON_LANES(sub_epi16)(before[2 * length + h], before[h]);
        if (__builtin_expect(longest > 0, 1)) {
            EACH(h, 2) start[h] = ON_LANES(mullo_epi16)(start[h], centre);
            narrow_run(rows, x, k, k + length * BLOCK, w, start, sums);
        } else {
            EACH(h, 2) start[h] = ON_LANES(madd_epi16)(start[h], centre);
            wide_run(rows, x, k, w, start, sums);
        }
        before += 2 * length, k += length * BLOCK, w += length * BLOCK / 2;
    }
    if (p->excess) add_excess(rows, p, number, totals + 2, t, sums);
}
