/* The int8 tile for x86 without VNNI.
 *
 * vpmaddubsw yields 16-bit sums of two products, and the usual kernels widen every one of them, which takes a second
 * multiply. Here a lane goes on adding in 16 bits for a run of up to 4 spans of 32 inputs, and is widened once.
 * That is exact if the lane's true sum of (code - centre) * weight fits in 16 bits, whatever wraps on the way, and by
 * Cauchy-Schwarz it does if |codes - centre| * |weights| does. The weights' side of that bound is worked out when
 * packing, and the codes' side once for each block. Where it fails, a span is widened at every step.
 *
 * Shape:    6 rows by 2 vectors, of either width.
 * Weights:  as in panels.h, four inputs side by side. A pair that could saturate alone leaves half of itself in the
 *           excess. After the totals, a panel has the excess's totals, the lane totals and the energy limits.
 * Codes:    read in place. The centre is the mean of the rows' zeros.
 * Assumes:  codes up to the `qmax` that the weights were packed for, and panels and sums aligned to a vector.
 */
#pragma once
#include "../vector.h"

/* Compiled for AVX2 alone, as the tests do on such a CPU, a target of 16 lanes gets the narrower tile. */
#ifdef ZMM
#define TILE_X86(name) _mm512_##name
typedef __m512i Register;
#else
#define TILE_X86(name) _mm256_##name
typedef __m256i Register;
#endif

enum {
    ROWS = 6,
    COLUMNS = 2 * sizeof(Register) / sizeof(int32_t),
    INTERLEAVE = 4,
    PAIRS = 2 * COLUMNS, /* 16-bit lanes in a step: each output has one for inputs 0 and 1, and one for 2 and 3 */
    SPAN = 32,
    LONGEST_RUN = 4, /* in spans */
};

#include "one_row.h"
#include "panels.h"

/* A 16-bit figure for each run that starts at one span: of 1, 2, 3 and 4 spans. */
typedef union {
    uint16_t of_length[LONGEST_RUN];
    uint64_t all;
} Runs;

/* ---- Packing the weights ---- */

INLINE int32_t *excess_totals_of(const Packed *packed, const int8_t *panel) {
    return totals_of(packed, panel) + COLUMNS;
}

/* [spans + 1][PAIRS]: each lane's total weight before each span, wrapping. */
INLINE uint16_t *lane_totals_of(const Packed *packed, const int8_t *panel) {
    return (uint16_t *)(excess_totals_of(packed, panel) + COLUMNS);
}

/* [spans]: the most energy that a run's codes may have in any lane. Energy is the sum of ((code - centre) / 2)^2. */
INLINE Runs *energy_limits_of(const Packed *packed, const int8_t *panel) {
    return (Runs *)(lane_totals_of(packed, panel) + (packed->depth / SPAN + 1) * PAIRS);
}

static int64_t bounded_panel_bytes(int64_t depth, int64_t group) {
    const int64_t spans = depth / SPAN, excess_totals = COLUMNS * sizeof(int32_t);
    const int64_t lane_totals = (spans + 1) * PAIRS * sizeof(uint16_t);
    return plain_panel_bytes(depth, group) + excess_totals + lane_totals + round_up(spans * sizeof(Runs), CACHE_LINE);
}

INLINE bool may_saturate(const int8_t *pair, int qmax) { return abs(pair[0] + pair[1]) * qmax > INT16_MAX; }

/* Moves half of each pair that may saturate from `step` to `excess`. Returns whether there were any. */
static bool split_saturating_pairs(int8_t *step, int8_t *excess, int qmax) {
    int any = 0;
    for (int i = 0; i < STEP_BYTES; i += 2) any |= may_saturate(step + i, qmax);
    if (!any) return false;
    for (int i = 0; i < STEP_BYTES; i += 2) {
        const bool is_split = may_saturate(step + i, qmax);
        UNROLLED(k, 2) {
            excess[i + k] = is_split ? step[i + k] / 2 : 0;
            step[i + k] -= excess[i + k];
        }
    }
    return true;
}

/* `squares` is a ring of each lane's sum of squared weights in the latest spans, of which `span` is the last. */
static void limit_runs_ending_at(int64_t span, int32_t squares[LONGEST_RUN][PAIRS], Runs *limits) {
    int32_t run_squares[PAIRS] = {0};
    limits[span].all = 0;
    for (int back = 0; back < LONGEST_RUN && back <= span; back++) {
        int32_t largest = 1;
        for (int lane = 0; lane < PAIRS; lane++) {
            run_squares[lane] += squares[(span - back) % LONGEST_RUN][lane];
            largest = MAX(largest, run_squares[lane]);
        }
        limits[span - back].of_length[back] = MIN(INT16_MAX, INT16_MAX * INT16_MAX / 4 / largest);
    }
}

static int64_t pack_bounded_panel(const Packed *packed, int64_t number, const int8_t *weights, int64_t inputs,
                                  int64_t qmax) {
    pack_plain_panel(packed, number, weights, inputs, qmax);
    int8_t *panel = panel_at(packed, number), *step = panel, excess[STEP_BYTES];
    int32_t squares[LONGEST_RUN][PAIRS], *excess_totals = excess_totals_of(packed, panel);
    uint16_t lane_totals[PAIRS] = {0};
    int64_t next_excess = packed->first_excess[number];
    for (int64_t span = 0; span < packed->depth / SPAN; span++) {
        int32_t span_squares[PAIRS] = {0};
        for (int64_t k = span * SPAN; k < (span + 1) * SPAN; k += 4, step += STEP_BYTES) {
            if (split_saturating_pairs(step, excess, qmax)) {
                for (int i = 0; i < STEP_BYTES; i++) excess_totals[i / 4] += excess[i];
                if (packed->excess) {
                    memcpy(packed->excess + next_excess * STEP_BYTES, excess, STEP_BYTES);
                    packed->excess_input[next_excess] = k;
                }
                next_excess++;
            }
            for (int lane = 0; lane < PAIRS; lane++) {
                const int16_t a = step[2 * lane], b = step[2 * lane + 1];
                lane_totals[lane] += a + b;
                span_squares[lane] += (uint16_t)(a * a + b * b);
            }
        }
        memcpy(squares[span % LONGEST_RUN], span_squares, sizeof span_squares);
        memcpy(lane_totals_of(packed, panel) + (span + 1) * PAIRS, lane_totals, sizeof lane_totals);
        limit_runs_ending_at(span, squares, energy_limits_of(packed, panel));
    }
    return next_excess - packed->first_excess[number];
}

/* A limit above INT16_MAX would let a run pass the panel's end. */
static bool has_sound_limits(const Packed *packed, int64_t number) {
    const Runs *limits = energy_limits_of(packed, panel_at(packed, number));
    uint64_t any = 0;
    for (int64_t span = 0; span < packed->depth / SPAN; span++) any |= limits[span].all;
    return !(any & 0x8000800080008000);
}

/* ---- Measuring the codes ---- */

typedef struct {
    int32_t centre;
    Runs slack[]; /* for each span: 32768 less the largest energy in any lane, down to 0 */
} Energies;

static int64_t energies_bytes(int64_t depth) { return sizeof(Energies) + depth / SPAN * sizeof(Runs); }

/* Minus the energy of one span, saturating: a pair of 16-bit lanes for each row. */
INLINE __m256i negative_energy(const Block *block, int64_t k, __m256i centre) {
    _Static_assert(ROWS == 6, "the shuffles gather six rows");
    const __m256i zeros = _mm256_setzero_si256();
    __m256i rows[ROWS], twos[ROWS / 2];
    UNROLLED(r, ROWS) {
        const __m256i x = _mm256_loadu_si256((const __m256i *)(block->x[r] + k));
        const __m256i distance = _mm256_subs_epu8(x, centre) | _mm256_subs_epu8(centre, x);
        const __m256i half = _mm256_avg_epu8(distance, zeros); /* rounded up */
        rows[r] = _mm256_maddubs_epi16(half, _mm256_sub_epi8(zeros, half));
    }
    UNROLLED(i, ROWS / 2) {
        const __m256i a = rows[2 * i], b = rows[2 * i + 1];
        twos[i] = _mm256_adds_epi16(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    }
    const __m256i four =
        _mm256_adds_epi16(_mm256_unpacklo_epi64(twos[0], twos[1]), _mm256_unpackhi_epi64(twos[0], twos[1]));
    const __m256i two = _mm256_adds_epi16(twos[2], _mm256_shuffle_epi32(twos[2], 0x4E));
    return _mm256_adds_epi16(_mm256_blend_epi32(four, two, 0xF0), _mm256_permute2x128_si256(four, two, 0x21));
}

static void measure_energies(Block *block, int64_t depth) {
    Energies *energies = block->workspace;
    int32_t zeros = 0;
    UNROLLED(r, ROWS) zeros += block->zero[r];
    energies->centre = zeros / ROWS;
    const __m256i centre = _mm256_set1_epi8(energies->centre);
    __m256i runs[LONGEST_RUN];
    UNROLLED(i, LONGEST_RUN) runs[i] = _mm256_set1_epi16(INT16_MIN); /* no run goes past the end */
    for (int64_t span = depth / SPAN - 1; span >= 0; span--) {
        const __m256i energy = negative_energy(block, span * SPAN, centre);
        UNROLLED(i, LONGEST_RUN - 1) runs[LONGEST_RUN - 1 - i] = _mm256_adds_epi16(runs[LONGEST_RUN - 2 - i], energy);
        runs[0] = energy;
        UNROLLED(i, LONGEST_RUN) {
            const __m128i worst = _mm_min_epi16(_mm256_castsi256_si128(runs[i]), _mm256_extracti128_si256(runs[i], 1));
            const __m128i plus_32768 = worst ^ _mm_set1_epi16(INT16_MIN);
            energies->slack[span].of_length[i] = _mm_cvtsi128_si32(_mm_minpos_epu16(plus_32768));
        }
    }
}

/* How many spans the longest exact run has. Slack and limit add up to 32768 or more for each length that is exact. */
INLINE int64_t longest_exact_run(const Runs *slack, const Runs *limits) {
    return __builtin_popcountll((slack->all + limits->all) & 0x8000800080008000);
}

/* ---- The microkernel. Its loops are in assembly because all of AVX2's 16 registers are in use, and compilers spill.
 *      Each row has two accumulators, so the accumulator i belongs to the row i / 2. ---- */

static const int16_t ONES[32] __attribute__((aligned(CACHE_LINE))) = {[0 ... 31] = 1};

INLINE Register *stored_sum(int32_t *sums, int i) { return (Register *)(sums + i / 2 * SUMS_STRIDE) + i % 2; }

/* One step of the rows from `from` up to `to`, added in 16 bits. */
INLINE void narrow_step(const int from, const int to, const uint8_t *const *x, int64_t k, Register w0, Register w1,
                        Register *sum) {
    Register codes, products;
    UNROLLED(i, to - from) {
        const int r = from + i;
        __asm__("vpbroadcastd (%[x],%[k]), %[codes]\n\t"
                "vpmaddubsw %[w0], %[codes], %[products]\n\t"
                "vpaddw %[products], %[s0], %[s0]\n\t"
                "vpmaddubsw %[w1], %[codes], %[products]\n\t"
                "vpaddw %[products], %[s1], %[s1]"
                : [s0] "+x"(sum[2 * r]), [s1] "+x"(sum[2 * r + 1]), [codes] "=&x"(codes), [products] "=&x"(products)
                : [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1));
    }
}

/* The same for a run's first step, which sets the sums. The last row takes over the registers of `start`. */
INLINE void first_narrow_step(const int rows, const uint8_t *const *x, int64_t k, Register w0, Register w1,
                              const Register start[2], Register *sum) {
    Register codes;
    UNROLLED(r, rows - 1) {
        __asm__("vpbroadcastd (%[x],%[k]), %[codes]\n\t"
                "vpmaddubsw %[w0], %[codes], %[s0]\n\t"
                "vpaddw %[start0], %[s0], %[s0]\n\t"
                "vpmaddubsw %[w1], %[codes], %[s1]\n\t"
                "vpaddw %[start1], %[s1], %[s1]"
                : [s0] "=&x"(sum[2 * r]), [s1] "=&x"(sum[2 * r + 1]), [codes] "=&x"(codes)
                : [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1),
                  [start0] "x"(start[0]), [start1] "x"(start[1]));
    }
    sum[2 * rows - 2] = start[0];
    sum[2 * rows - 1] = start[1];
    narrow_step(rows - 1, rows, x, k, w0, w1, sum);
}

/* One step, added in 32 bits. */
INLINE void wide_step(const int rows, const uint8_t *const *x, int64_t k, Register w0, Register w1, Register *sum) {
    Register codes, products;
    UNROLLED(r, rows) {
        __asm__("vpbroadcastd (%[x],%[k]), %[codes]\n\t"
                "vpmaddubsw %[w0], %[codes], %[products]\n\t"
                "vpmaddwd %[ones], %[products], %[products]\n\t"
                "vpaddd %[products], %[s0], %[s0]\n\t"
                "vpmaddubsw %[w1], %[codes], %[products]\n\t"
                "vpmaddwd %[ones], %[products], %[products]\n\t"
                "vpaddd %[products], %[s1], %[s1]"
                : [s0] "+x"(sum[2 * r]), [s1] "+x"(sum[2 * r + 1]), [codes] "=&x"(codes), [products] "=&x"(products)
                : [x] "r"(x[r]), [k] "r"(k), [w0] "x"(w0), [w1] "x"(w1), [ones] "m"(*(const Register *)ONES));
    }
}

/* Adds the inputs from `k` up to `stop` to `sums`, or sets those, by way of 16-bit sums that begin at `start`. */
INLINE void narrow_run(const int rows, const bool adds, const uint8_t *const *x, int64_t k, int64_t stop,
                       const Register *weights, const Register start[2], int32_t *sums) {
    Register sum[2 * ROWS], ones;
    first_narrow_step(rows, x, k, weights[0], weights[1], start, sum);
    weights += 2;
    k += 4;
    do {
        narrow_step(0, rows, x, k, weights[0], weights[1], sum);
        weights += 2;
        k += 4;
    } while (k < stop);
    /* Loaded here and no sooner, when a register is free. */
    __asm__ volatile("vmovaps %1, %0" : "=x"(ones) : "m"(*(const Register *)ONES));
    UNROLLED(i, 2 * rows) {
        if (!adds) {
            *stored_sum(sums, i) = TILE_X86(madd_epi16)(sum[i], ones);
            continue;
        }
        __asm__("vpmaddwd %[ones], %[sum], %[sum]\n\t"
                "vpaddd %[stored], %[sum], %[sum]\n\t"
                "vmovaps %[sum], %[stored]"
                : [sum] "+x"(sum[i]), [stored] "+m"(*stored_sum(sums, i))
                : [ones] "x"(ones));
    }
}

/* The same for one span whose sums might not fit. `start` is in 32 bits. */
INLINE void wide_span(const int rows, const uint8_t *const *x, int64_t k, int64_t stop, const Register *weights,
                      const Register start[2], int32_t *sums) {
    Register sum[2 * ROWS];
    UNROLLED(i, 2 * rows) sum[i] = TILE_X86(add_epi32)(*stored_sum(sums, i), start[i % 2]);
#pragma GCC unroll 1
    for (; k < stop; weights += 2, k += 4) wide_step(rows, x, k, weights[0], weights[1], sum);
    UNROLLED(i, 2 * rows) *stored_sum(sums, i) = sum[i];
}

INLINE void add_excess(const int rows, const Packed *packed, int64_t number, const Block *block, int32_t *sums) {
    const Register *totals = (const Register *)excess_totals_of(packed, panel_at(packed, number));
    const Register centre = TILE_X86(set1_epi32)(((const Energies *)block->workspace)->centre);
    Register sum[2 * ROWS];
    UNROLLED(i, 2 * rows) {
        sum[i] = TILE_X86(sub_epi32)(*stored_sum(sums, i), TILE_X86(mullo_epi32)(totals[i % 2], centre));
    }
    for (int64_t step = packed->first_excess[number]; step < packed->first_excess[number + 1]; step++) {
        const Register *weights = (const Register *)(packed->excess + step * STEP_BYTES);
        wide_step(rows, block->x, packed->excess_input[step], weights[0], weights[1], sum);
    }
    UNROLLED(i, 2 * rows) *stored_sum(sums, i) = sum[i];
}

/* The runs add (code - centre) * weight, so a sum starts at (centre - zero) times its output's total weight. */
INLINE void start_sums(const int rows, const Register *totals, const Block *block, int32_t centre, int32_t *sums) {
    if (block->shares_zero) {
        UNROLLED(i, 2 * rows) *stored_sum(sums, i) = (Register){0};
        return;
    }
    UNROLLED(i, 2 * rows) {
        *stored_sum(sums, i) = TILE_X86(mullo_epi32)(totals[i % 2], TILE_X86(set1_epi32)(centre - block->zero[i / 2]));
    }
}

/* The last span's steps of padding are left out, except that a run has two steps at least. */
INLINE int64_t multiplied_depth(const Packed *packed) { return MAX(packed->inputs, packed->depth - SPAN + 8); }

INLINE void multiply_panel(const int rows, const Packed *packed, int64_t number, const Block *block, int32_t *sums,
                           Prefetch *prefetch) {
    const int8_t *panel = panel_at(packed, number);
    const Energies *energies = block->workspace;
    __asm__("" : "+r"(sums)); /* or the compiler keeps a pointer for each sum, and spills */
    start_sums(rows, (const Register *)totals_of(packed, panel), block, energies->centre, sums);

    const Register *weights = (const Register *)panel, *lane_totals = (const Register *)lane_totals_of(packed, panel);
    const Runs *limits = energy_limits_of(packed, panel), *slack = energies->slack;
    const int32_t minus_centre_twice = (uint16_t)-energies->centre * 0x10001u;
    const uint8_t *x[ROWS];
    UNROLLED(r, rows) x[r] = block->x[r];
    for (int64_t k = 0, depth = multiplied_depth(packed); k < depth;) {
        const int64_t exact_spans = longest_exact_run(slack, limits), spans = MAX(exact_spans, 1);
        const int64_t stop = MIN(k + spans * SPAN, depth);
        prefetch_weights(prefetch, spans * SPAN);

        /* A lane starts at -centre times its total weight in the run. */
        Register start[2], minus_centre;
        __asm__ volatile("vpbroadcastd %1, %0" : "=x"(minus_centre) : "m"(minus_centre_twice));
        UNROLLED(v, 2) start[v] = TILE_X86(sub_epi16)(lane_totals[2 * spans + v], lane_totals[v]);
        if (LIKELY(exact_spans > 0)) {
            UNROLLED(v, 2) start[v] = TILE_X86(mullo_epi16)(start[v], minus_centre);
            narrow_run(rows, true, x, k, stop, weights, start, sums);
        } else {
            UNROLLED(v, 2) start[v] = TILE_X86(madd_epi16)(start[v], minus_centre);
            wide_span(rows, x, k, stop, weights, start, sums);
        }
        k += spans * SPAN;
        weights += spans * (2 * SPAN / 4);
        lane_totals += spans * 2;
        limits += spans;
        slack += spans;
    }
    if (packed->excess) add_excess(rows, packed, number, block, sums);
}

MICROKERNEL(int8_1, multiply_panel, 1, COLUMNS)
MICROKERNEL(int8_2, multiply_panel, 2, COLUMNS)
MICROKERNEL(int8_4, multiply_panel, 4, COLUMNS)
MICROKERNEL(int8_6, multiply_panel, 6, COLUMNS)

/* At a depth of a few spans, preparing the runs takes as long as they do. This multiplies the panels from `first` for
 * as long as each is one exact run, and returns the next. The rows share a zero, and the weights have no excess. */
NOINLINE int64_t multiply_single_runs(const Packed *packed, int64_t first, int64_t last, const Block *block,
                                      int32_t *sums) {
    const Energies *energies = block->workspace;
    const int64_t spans = packed->depth / SPAN, depth = multiplied_depth(packed), bytes = packed->bytes;
    const int32_t minus_centre_twice = (uint16_t)-energies->centre * 0x10001u;
    const uint32_t slack = energies->slack[0].of_length[spans - 1];
    const int8_t *panel = panel_at(packed, first);
    const int64_t limit = (const int8_t *)&energy_limits_of(packed, panel)->of_length[spans - 1] - panel;
    const int64_t totals = (const int8_t *)(lane_totals_of(packed, panel) + spans * PAIRS) - panel;
    const uint8_t *x[ROWS];
    UNROLLED(r, ROWS) x[r] = block->x[r];
    for (; first < last; first++, panel += bytes, sums += COLUMNS) {
        if (slack + *(const uint16_t *)(panel + limit) < 32768) break;
        Register start[2], minus_centre;
        __asm__ volatile("vpbroadcastd %1, %0" : "=x"(minus_centre) : "m"(minus_centre_twice));
        UNROLLED(v, 2) start[v] = TILE_X86(mullo_epi16)(((const Register *)(panel + totals))[v], minus_centre);
        __asm__("" : "+r"(sums));
        narrow_run(ROWS, false, x, 0, depth, (const Register *)panel, start, sums);
    }
    return first;
}

NOINLINE void int8_whole_block(const Packed *packed, int64_t first, int64_t last, const Block *block, int32_t *sums,
                               Prefetch *prefetch) {
    if (packed->depth > LONGEST_RUN * SPAN || !block->shares_zero || packed->excess) {
        int8_6(packed, first, last, block, sums, prefetch);
        return;
    }
    for (int64_t number = first; number < last; number++) {
        const int64_t stop = multiply_single_runs(packed, number, last, block, sums + (number - first) * COLUMNS);
        prefetch_weights(prefetch, (stop - number) * packed->depth);
        number = stop;
        if (number < last) int8_6(packed, number, number + 1, block, sums + (number - first) * COLUMNS, prefetch);
    }
}

static const Tile INT8_TILE = {
    .rows = ROWS,
    .columns = COLUMNS,
    .depth_step = SPAN,
    .panel_bytes = bounded_panel_bytes,
    .pack_panel = pack_bounded_panel,
    .unpack_output = unpack_plain_output,
    .is_sound = has_sound_limits,
    .workspace_bytes = energies_bytes,
    .prepare_block = measure_energies,
    .microkernels = {NULL, int8_1, int8_2, int8_4, int8_4, int8_whole_block, int8_whole_block},
    .one_row = int8_one_row,
    .streams = STREAMS,
};
