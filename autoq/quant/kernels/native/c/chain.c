/* Makes a list of calls, so that several layers cost one trip from Python. */
#include "tile.h"

enum { QUANTIZE, PAD, MULTIPLY };
enum { MOST_WORDS = 32, BASE_SHIFT = 56 };

void quantize(const float *x, uint8_t *out, int64_t rows, int64_t n, const float *factor, float *scale, int32_t *zero,
              int mode, int top, int symmetric, int threads);
void pad(const uint8_t *x, uint8_t *out, int64_t batch, const int64_t *size, const int64_t *margin, const int32_t *zero,
         int threads);
int multiply(const Packed *p, const Job *j);

/* Each call is its kind, its number of words, and those words. A word's top byte says which of `bases` to add to it.
 * Returns whether there was memory for it all. */
int run_chain(const int64_t *words, int64_t calls, const int64_t *bases) {
    for (; calls--; words += 2 + words[1]) {
        int64_t a[MOST_WORDS];
        for (int i = 0; i < words[1]; i++) a[i] = bases[words[2 + i] >> BASE_SHIFT] + (words[2 + i] & ((1LL << BASE_SHIFT) - 1));
        if (words[0] == QUANTIZE)
            quantize((float *)a[0], (uint8_t *)a[1], a[2], a[3], (float *)a[4], (float *)a[5], (int32_t *)a[6], a[7], a[8], a[9], a[10]);
        else if (words[0] == PAD)
            pad((uint8_t *)a[0], (uint8_t *)a[1], a[2], a + 5, a + 8, (int32_t *)a[3], a[4]);
        else if (!multiply((const Packed *)a, (const Job *)((const Packed *)a + 1)))
            return 0;
    }
    return 1;
}
