/* A multiply as Python describes it, and the tiles of six rows that it is worked in. */
#include "packed.h"

enum { ROWS = 6 };
enum { NONE, RELU, GELU, GELU_TANH };

typedef struct {
    const int64_t *row_starts, *span_starts; /* NULL for a matrix, whose rows are one span each */
    const uint8_t *x;
    const float *x_scale;
    const int32_t *x_zero;
    const void *residual;
    const float *residual_scale; /* NULL: it is float */
    const int32_t *residual_zero;
    void *out;
    const float *out_scale; /* NULL: it is float */
    const int32_t *out_zero;
    const float *factor, *scale, *bias; /* per output */
    int64_t rows, spans, span, per_token, activation, out_top, threads;
} Job;

/* Rows past the end repeat the last one. */
typedef struct {
    const uint8_t *x[ROWS];
    int64_t at[ROWS]; /* each row's offset in the output and the residual, in elements */
    float scale[ROWS];
    int32_t centre, shift[ROWS]; /* the rows' mean zero point, and how far it is above each one's own */
    Runs *slack; /* per block: 32768 less the largest sum of ((code - centre) / 2)^2 in any lane, down to 0 */
} Tile;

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

/* Makes `t` the tile from row `top`. `rows` has room for six rows of whole blocks, and t->slack is set. */
INLINE void prepare(const Packed *p, const Job *j, int64_t top, int64_t bottom, uint8_t *rows, Tile *t) {
    const int64_t depth = p->blocks * BLOCK, inputs = j->spans * j->span;
    int32_t zero[ROWS], zeros = 0;
    for (int r = 0; r < ROWS; r++) {
        const int64_t row = MIN(top + r, bottom - 1), token = j->per_token ? row : 0;
        t->at[r] = row * p->outputs, t->scale[r] = j->x_scale[token], zeros += zero[r] = j->x_zero[token];
        t->x[r] = j->x + (j->row_starts ? j->row_starts[row] : row * inputs);
        if (j->spans == 1 && inputs == depth) continue;
        uint8_t *copy = rows + r * depth;
        _mm256_storeu_si256((__m256i *)(copy + depth - BLOCK), _mm256_set1_epi8(zero[r]));
        for (int64_t s = 0; s < j->spans; s++) memcpy(copy + s * j->span, t->x[r] + (s ? j->span_starts[s] : 0), j->span);
        t->x[r] = copy;
    }
    t->centre = zeros / ROWS;
    EACH(r, ROWS) t->shift[r] = t->centre - zero[r];
    const __m256i centre = _mm256_set1_epi8(t->centre);
    __m256i run[LONGEST];
    EACH(i, LONGEST) run[i] = _mm256_set1_epi16(-32768); /* no run goes past the end */
    for (int64_t block = p->blocks - 1; block >= 0; block--) {
        __m256i own = energy(t, block * BLOCK, centre);
        EACH(i, LONGEST - 1) run[LONGEST - 1 - i] = _mm256_adds_epi16(run[LONGEST - 2 - i], own);
        run[0] = own;
        EACH(i, LONGEST) {
            __m128i worst = _mm_min_epi16(_mm256_castsi256_si128(run[i]), _mm256_extracti128_si256(run[i], 1));
            t->slack[block].of[i] = _mm_cvtsi128_si32(_mm_minpos_epu16(worst ^ _mm_set1_epi16(-32768)));
        }
    }
}
