/* Cuts a multiply into tasks. A task is one band of rows, which stays in L2, by one strip of panels of weights. */
#pragma once
#include "compiler.h"

typedef struct {
    int64_t strip_panels, strips;
    int64_t band_rows, bands;
} Split;

typedef struct {
    int64_t tile_rows;                /* a band has a whole number of tiles */
    int64_t band_rows, strip_panels;  /* the most that the caches hold */
    bool prefers_bands;               /* whether threads read less if they split the rows than the columns */
} SplitLimits;

/* Both ways are cut finer for many threads. */
static Split split(int64_t rows, int64_t panels, int64_t threads, SplitLimits limits) {
    enum { TASKS_PER_THREAD = 6 };
    const int64_t wanted = threads > 1 ? TASKS_PER_THREAD * threads : 1;
    const int64_t most_short_bands = rows / (2 * limits.tile_rows), most_tall_bands = rows / (4 * limits.tile_rows);
    int64_t bands = divide_up(rows, limits.band_rows);
    if (limits.prefers_bands) {
        const int64_t for_enough_tasks = divide_up(wanted, divide_up(panels, limits.strip_panels));
        bands = MAX(bands, MIN(round_up(bands, threads), most_short_bands));
        bands = MAX(bands, MIN(round_up(for_enough_tasks, threads), most_tall_bands));
    }
    const int64_t strip_panels = MAX(1, MIN(limits.strip_panels, bands * panels / wanted));
    const int64_t strips = divide_up(panels, strip_panels);
    bands = MAX(bands, MIN(divide_up(wanted / 2, strips), most_short_bands));
    const int64_t band_rows = round_up(divide_up(rows, bands), limits.tile_rows);
    return (Split){strip_panels, strips, band_rows, divide_up(rows, band_rows)};
}

/* For a microkernel that reads `streams` panels at once. Strips hold whole sets of them, unless threads would idle. */
static Split split_one_row(int64_t panels, int64_t threads, int64_t streams, int64_t most_strip_panels) {
    const int64_t sets = MAX(1, panels / (2 * threads * streams));
    const int64_t strip_panels = MIN(MIN(most_strip_panels, sets * streams), divide_up(panels, threads));
    return (Split){strip_panels, divide_up(panels, strip_panels), 1, 1};
}
