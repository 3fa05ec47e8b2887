/* Lays weights out as packed.h describes. */
#include "packed.h"

/* Halves the pairs in a step that could saturate, into `rest`. Returns whether there were any. */
static int shed(int8_t *step, int8_t *rest, int top) {
    int any = 0;
    for (int i = 0; i < STEP; i += 2) any |= abs(step[i] + step[i + 1]) * top > 32767;
    for (int i = 0; any && i < STEP; i += 2) {
        int over = abs(step[i] + step[i + 1]) * top > 32767;
        EACH(k, 2) rest[i + k] = over ? step[i + k] / 2 : 0, step[i + k] -= rest[i + k];
    }
    return any;
}

/* `squares` has each lane's sum of squared weights in the latest blocks, of which `block` is the last. */
static void fit_runs_ending_at(int64_t block, int32_t squares[LONGEST][LANES], Runs *fits) {
    int32_t total[LANES] = {0};
    fits[block].all = 0;
    for (int back = 0; back < LONGEST && back <= block; back++) {
        int32_t most = 1;
        for (int l = 0; l < LANES; l++) total[l] += squares[(block - back) % LONGEST][l], most = MAX(most, total[l]);
        fits[block - back].of[back] = MIN(32767, 32767 * 32767 / 4 / most);
    }
}

/* `w` is [outputs][inputs], padded to whole panels and blocks, and `top` is the largest input code.
 * With p->excess NULL, the excess steps are only counted, in p->first_excess. */
void pack(const Packed *p, const int8_t *w, int top) {
    const int64_t depth = p->blocks * BLOCK;
    int64_t count = 0;
    for (int64_t panel = 0; panel * COLS < p->outputs; panel++) {
        int8_t *step = steps_of(p, panel), rest[STEP];
        int32_t kept[LANES] = {0}, taken[COLS] = {0}, squares[LONGEST][LANES];
        memset(lane_sums(p, panel), 0, 2 * LANES);
        for (int64_t block = 0; block < p->blocks; block++) {
            int32_t *square = memset(squares[block % LONGEST], 0, sizeof *squares);
            for (int64_t k = block * BLOCK; k < (block + 1) * BLOCK; k += 4, step += STEP) {
                for (int n = 0; n < COLS; n++) memcpy(step + 4 * n, w + (panel * COLS + n) * depth + k, 4);
                if (shed(step, rest, top)) {
                    for (int i = 0; i < STEP; i++) taken[i / 4] += rest[i];
                    if (p->excess) memcpy(p->excess + count * STEP, rest, STEP), p->excess_input[count] = k;
                    count++;
                }
                for (int l = 0; l < LANES; l++) {
                    int a = step[2 * l], b = step[2 * l + 1];
                    kept[l] += a + b, square[l] += a * a + b * b;
                }
            }
            for (int l = 0; l < LANES; l++) lane_sums(p, panel)[(block + 1) * LANES + l] = kept[l];
            fit_runs_ending_at(block, squares, room(p, panel));
        }
        int32_t *sums = p->sums + 2 * COLS * panel;
        for (int n = 0; n < COLS; n++) sums[n] = kept[2 * n] + kept[2 * n + 1] + taken[n], sums[COLS + n] = taken[n];
        p->first_excess[panel + 1] = count;
    }
}
