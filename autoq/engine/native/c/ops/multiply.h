/* A linear layer or convolution in integers, on any tile. */
#pragma once
#include "../epilogue.h"
#include "../split.h"
#include "../tiles/low_bit.h"
#include "../windows.h"

enum {
    STRIP_BYTES = 40000,    /* of weights, which every block of a band reads again from L1 or L2 */
    GATHERED_BYTES = 20000, /* of the windows in a band that meets one strip only, and so can stay in L1 */
};

/* Rows of one group's inputs, ready for any strip. The arrays have room for a whole number of blocks. */
typedef struct {
    int64_t group, top;
    const uint8_t **x;
    int64_t *row; /* of the output */
    int32_t *zero;
    float *scale;        /* set only where rows have their own */
    uint8_t *workspaces; /* one for each block */
    uint8_t *copies;     /* for the rows that cannot be read where they are */
    int64_t workspace_bytes, copy_bytes;
} Band;

/* Lays the band out in the thread's scratch memory. Its arrays are NULL if there is none. */
INLINE Band begin_multiply(const Multiply *job, const Tile *tile, Worker *worker, int64_t tasks, int64_t band_rows) {
    const int64_t depth = job->weights.depth, blocks = divide_up(band_rows, tile->rows), rows = blocks * tile->rows;
    Band band = {
        .top = -1,
        .workspace_bytes = tile->workspace_bytes ? round_up(tile->workspace_bytes(depth), CACHE_LINE) : 0,
        .copy_bytes = round_up(depth, CACHE_LINE),
    };
    const int64_t arrays_bytes = sizeof *band.x + sizeof *band.row + sizeof *band.zero + sizeof *band.scale;
    band.workspaces = begin_job(worker, tasks, blocks * band.workspace_bytes + rows * (band.copy_bytes + arrays_bytes));
    if (!band.workspaces) return band;
    band.copies = band.workspaces + blocks * band.workspace_bytes;
    band.x = (const uint8_t **)(band.copies + rows * band.copy_bytes);
    band.row = (int64_t *)(band.x + rows);
    band.zero = (int32_t *)(band.row + rows);
    band.scale = (float *)(band.zero + rows);
    /* What follows a window meets weights of zero, but stray values there would slow a tile that measures its codes. */
    if (has_kernel(&job->windows) && job->weights.inputs < depth) {
        for (int64_t r = 1; r <= rows; r++)
            memset(band.copies + r * band.copy_bytes - CACHE_LINE, *job->x.zero, CACHE_LINE);
    }
    return band;
}

INLINE Block block_of(const Multiply *job, const Band *band, int64_t number, int64_t first_row) {
    return (Block){
        .x = band->x + first_row,
        .zero = band->zero + first_row,
        .shares_zero = !job->x.group,
        .workspace = band->workspaces + number * band->workspace_bytes,
    };
}

INLINE void gather_band(const Multiply *job, const uint8_t *codes, const uint8_t *end, int64_t rows, const Band *band) {
    const Gathering gathering = {codes, end, job->channels, job->x.stride, job->weights.depth, band->copy_bytes};
    Position position = position_of(&job->windows, band->top);
    for (int64_t r = 0; r < rows;) {
        const int64_t image = job->x.group ? position.image : 0;
        const int32_t zero = job->x.zero[image];
        uint8_t *copies = band->copies + r * band->copy_bytes;
        const int64_t count = gather_run(&job->windows, &gathering, &position, rows - r, zero, copies, band->x + r);
        for (int64_t i = r; job->x.group && i < r + count; i++) {
            band->zero[i] = zero;
            band->scale[i] = job->x.scale[image];
        }
        r += count;
    }
}

/* A row is read up to the weights' depth. Past its inputs 8-bit weights are zero, so only the last need a copy. */
INLINE void point_at_rows(const Multiply *job, const uint8_t *codes, const uint8_t *end, int64_t rows,
                          const Band *band) {
    const Matrix x = job->x;
    const uint8_t **restrict pointer = band->x;
    const int64_t *restrict row = band->row, inputs = job->channels, depth = job->weights.depth;
    for (int64_t r = 0; r < rows; r++) pointer[r] = codes + row[r] * x.stride;
    for (int64_t r = 0; x.group && r < rows; r++) {
        const int64_t group = group_of(&x, row[r]);
        band->zero[r] = x.zero[group];
        band->scale[r] = x.scale[group];
    }
    const int64_t least_room = job->weights.group ? INT64_MAX : depth;
    for (int64_t r = 0; inputs < depth && r < rows; r++) {
        if (LIKELY(end - pointer[r] >= least_room)) continue;
        uint8_t *copy = band->copies + r * band->copy_bytes;
        memset(copy + band->copy_bytes - CACHE_LINE, band->zero[r], CACHE_LINE);
        pointer[r] = memcpy(copy, pointer[r], inputs);
    }
}

NOINLINE void prepare_band(const Multiply *job, const Tile *tile, int64_t rows, const Band *band) {
    const int64_t top = band->top, padded_rows = round_up(rows, tile->rows);
    int64_t *restrict row = band->row;
    if (job->rows.chosen) memcpy(row, job->rows.chosen + 1 + top, rows * sizeof *row);
    else for (int64_t r = 0; r < rows; r++) row[r] = top + r;
    int32_t *restrict zero = band->zero, shared_zero = *job->x.zero;
    for (int64_t r = 0; r < rows; r++) zero[r] = shared_zero;

    const uint8_t *codes = (const uint8_t *)job->x.data + band->group * job->channels;
    const uint8_t *end = codes + (input_rows(&job->windows, job->rows.count) - 1) * job->x.stride + job->channels;
    if (has_kernel(&job->windows)) gather_band(job, codes, end, rows, band);
    else point_at_rows(job, codes, end, rows, band);

    for (int64_t r = rows; r < padded_rows; r++) {
        band->x[r] = band->x[r - 1];
        band->zero[r] = band->zero[r - 1];
    }
    for (int64_t number = 0; tile->prepare_block && number * tile->rows < rows; number++) {
        Block block = block_of(job, band, number, number * tile->rows);
        tile->prepare_block(&block, job->weights.depth);
    }
}

/* Each group has strips of its own, which begin at its first output and so may lie across one more panel. */
static Split split_multiply(const Multiply *job, const Tile *tile, int64_t rows, int64_t threads) {
    enum { LEAST_BLOCKS = 8, ROW_OVERHEAD = 512 }; /* in a band; and about the bytes that a row's epilogue touches */
    const Packed *packed = &job->weights;
    const int64_t groups = MAX(job->groups, 1), group_panels = divide_up(packed->outputs / groups, tile->columns);
    const int64_t most_strip_panels = MIN(STRIP / tile->columns - (groups > 1), group_panels);
    /* Threads that share a band each prepare it, which costs most where its windows are gathered. */
    const int64_t cost_of_a_row = has_kernel(&job->windows) ? 4 : 2;
    SplitLimits limits = {
        .tile_rows = tile->rows,
        .band_rows = MAX(LEAST_BLOCKS * tile->rows, BAND_BYTES / (packed->depth + ROW_OVERHEAD)),
        .strip_panels = MAX(1, MIN(STRIP_BYTES / packed->bytes, most_strip_panels)),
        .prefers_bands = rows * cost_of_a_row >= packed->outputs,
    };
    if (has_kernel(&job->windows) && groups == 1 && limits.strip_panels == group_panels)
        limits.band_rows = MAX(LEAST_BLOCKS * tile->rows, GATHERED_BYTES / round_up(packed->depth, CACHE_LINE));
    Split tasks = rows == 1 && tile->one_row
                      ? split_one_row(groups * group_panels, threads, tile->streams, most_strip_panels)
                      : split(rows, groups * group_panels, threads, limits);
    tasks.strips = groups * divide_up(group_panels, tasks.strip_panels);
    return tasks;
}

/* The strip from the panel `first`, spread over the work on `blocks` blocks. A lone strip is in the cache already. */
INLINE Prefetch prefetch_of_strip(const Packed *packed, const Split *split, int64_t first, int64_t panels,
                                  int64_t blocks) {
    const int64_t last = split->strips > 1 ? MIN(first + split->strip_panels, panels) : first;
    const int64_t rate = divide_up(4 * packed->bytes, packed->depth * blocks);
    return (Prefetch){panel_at(packed, first), panel_at(packed, last), rate};
}

/* The panels of a job from `first` up to `last`. */
typedef struct {
    const Multiply *job;
    int64_t first, last;
} Strip;

/* The one that this thread will begin the next multiply with. It has no job if none is so near. */
NOINLINE Strip strip_of_later_job(const Worker *worker, int most_jobs_ahead) {
    const int64_t *words = worker->later_jobs, threads = worker->team->threads;
    for (int ahead = 0; ahead < most_jobs_ahead && words < worker->end; ahead++) {
        const Header *header = (const Header *)words;
        const Multiply *job = (const Multiply *)(header + 1);
        words = (const int64_t *)job + header->words;
        if (header->kind != KIND_Multiply) continue;
        const Packed *packed = &job->weights;
        if (job->groups > 1 || job->rows.count < 1 || packed->outputs == 0) break;
        const Tile *tile = tile_for(packed->bits);
        const Split split = split_multiply(job, tile, job->rows.count, threads);
        const int64_t tasks = split.bands * split.strips, task = worker->number * tasks / MIN(threads, tasks);
        const int64_t first = task % split.strips * split.strip_panels;
        return (Strip){job, first, MIN(first + split.strip_panels, divide_up(packed->outputs, tile->columns))};
    }
    return (Strip){0};
}

/* That strip, spread over so many `steps` of four inputs by a panel. Nothing else would fetch it ahead, and in a small
 * layer it is most of the weights. */
NOINLINE Prefetch prefetch_of_later_job(const Worker *worker, int64_t steps) {
    enum { MOST_JOBS_AHEAD = 3 };
    const Strip strip = strip_of_later_job(worker, MOST_JOBS_AHEAD);
    if (!strip.job) return (Prefetch){0};
    const Packed *packed = &strip.job->weights;
    const int64_t rate = MIN(divide_up((strip.last - strip.first) * packed->bytes, steps), CACHE_LINE);
    return (Prefetch){panel_at(packed, strip.first), panel_at(packed, strip.last), rate};
}

INLINE void prefetch_bytes(const void *from, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += CACHE_LINE) prefetch_to_l2((const char *)from + i);
}

/* What a task of one row would wait for before the hardware's prefetching takes over: its columns' scales and biases,
 * and the start of each stream, where a low-bit panel has its multipliers. */
NOINLINE void prefetch_starts(const Strip *strip) {
    enum { LEAST_START_BYTES = 512, STARTS_IN_A_PANEL = 16 };
    const Packed *packed = &strip->job->weights;
    const Epilogue *epilogue = &strip->job->then;
    const int64_t columns = tile_for(packed->bits)->columns, left = strip->first * columns;
    const int64_t floats_bytes = (MIN(strip->last * columns, packed->outputs) - left) * sizeof(float);
    if (epilogue->scale) prefetch_bytes(epilogue->scale + left, floats_bytes);
    if (epilogue->bias) prefetch_bytes(epilogue->bias + left, floats_bytes);
    const int64_t bytes = MIN(LEAST_START_BYTES + packed->bytes / STARTS_IN_A_PANEL, packed->bytes);
    const int64_t apart = divide_up(strip->last - strip->first, STREAMS);
    for (int64_t panel = strip->first; panel < strip->last; panel += apart)
        prefetch_bytes(panel_at(packed, panel), bytes);
}

/* With few rows the memory sets the pace, and it would stand idle during the small jobs between two multiplies. So a
 * thread that waits there fetches the first weights of its next queue. */
NOINLINE void want_later_weights(Worker *worker) {
    enum { MOST_JOBS_BETWEEN = 16, MOST_WANTED_BYTES = BAND_BYTES / 2 };
    const Strip strip = strip_of_later_job(worker, MOST_JOBS_BETWEEN);
    if (!strip.job) return;
    if (strip.job->rows.count == 1) prefetch_starts(&strip);
    const Packed *packed = &strip.job->weights;
    const int64_t panels = divide_up(packed->outputs, tile_for(packed->bits)->columns);
    const int64_t queue_panels = MIN(divide_up(panels, worker->team->threads), panels - strip.first);
    worker->wanted = panel_at(packed, strip.first);
    worker->wanted_end = worker->wanted + MIN(queue_panels * packed->bytes, MOST_WANTED_BYTES);
}

/* How many rows are multiplied before the epilogue runs: more of a narrow strip, to be worth its set-up. */
INLINE int64_t rows_finished_together(const Tile *tile, int64_t columns) {
    enum { SUMS_BYTES = 13000 };
    int64_t rows = tile->rows;
    while (2 * rows <= MOST_TILE_ROWS && 2 * rows * columns * (int64_t)sizeof(int32_t) <= SUMS_BYTES) rows *= 2;
    return rows;
}

/* One task. `columns` are those of the panels from `first` up to `last` that are wanted. */
INLINE void multiply_band(const Multiply *job, const Tile *tile, Worker *worker, const Band *band, int64_t rows,
                          int64_t first, int64_t last, const Columns *columns, Microkernel *one_row,
                          Prefetch *prefetch) {
    _Alignas(CACHE_LINE) int32_t sums[MOST_TILE_ROWS * SUMS_STRIDE];
    const Epilogue *epilogue = &job->then;
    const int64_t tile_rows = tile->rows, together = rows_finished_together(tile, columns->count);
    Block block = block_of(job, band, 0, 0);
    block.left = columns->first;
    block.right = columns->first + columns->count;
    for (int64_t start = 0; start < rows; start += together) {
        const int64_t stop = MIN(start + together, rows);
        for (int64_t r = start; r < stop; r += tile_rows) {
            const int64_t count = MIN(tile_rows, stop - r);
            prefetch_rows(&epilogue->out, band->row[r], count, columns);
            prefetch_rows(&epilogue->other, band->row[r], count, columns);
            Microkernel *microkernel = one_row ? one_row : tile->microkernels[count];
            microkernel(&job->weights, first, last, &block, sums + (r - start) * SUMS_STRIDE, prefetch);
            block.x += tile_rows;
            block.zero += tile_rows;
            block.workspace = (uint8_t *)block.workspace + band->workspace_bytes;
        }
        const Sums result = {
            .data = (float *)sums + (block.left - first * tile->columns),
            .stride = SUMS_STRIDE,
            .rows = stop - start,
            .are_integers = true,
            .row = band->row + start,
            .scale = block.shares_zero ? NULL : band->scale + start,
        };
        run_epilogue(worker, epilogue, columns, &result);
    }
}

NOINLINE void multiply(const Multiply *job, const Tile *tile, Worker *worker) {
    const Packed *packed = &job->weights;
    const int64_t rows = count_of(&job->rows), panels = divide_up(packed->outputs, tile->columns);
    if (rows * panels == 0) return;
    const Split split = split_multiply(job, tile, rows, worker->team->threads);
    const int64_t groups = MAX(job->groups, 1), group_outputs = packed->outputs / groups;
    const int64_t group_strips = split.strips / groups, strip_outputs = split.strip_panels * tile->columns;
    Band band = begin_multiply(job, tile, worker, split.bands * split.strips, split.band_rows);

    Columns columns;
    clear_columns(&columns);
    FOR_EACH_TASK(task, worker) {
        const int64_t top = task / split.strips * split.band_rows, count = MIN(split.band_rows, rows - top);
        const int64_t strip = task % split.strips, group = strip / group_strips;
        if (band.top != top || band.group != group) {
            band.top = top;
            band.group = group;
            prepare_band(job, tile, count, &band);
        }

        const int64_t left = group * group_outputs + strip % group_strips * strip_outputs;
        const int64_t right = MIN(left + strip_outputs, (group + 1) * group_outputs);
        const int64_t first = left / tile->columns, last = divide_up(right, tile->columns);
        set_columns(&columns, &job->then, left, right - left, job->x.group ? 1 : *job->x.scale);
        Microkernel *one_row = rows == 1 ? tile->one_row : NULL;
        const int64_t blocks = divide_up(count, tile->rows), steps = blocks * (last - first) * (packed->depth / 4);
        const bool ends_the_queue = task + 1 == worker->first_task + worker->length;
        Prefetch prefetch = ends_the_queue && !one_row
                                ? prefetch_of_later_job(worker, steps)
                                : prefetch_of_strip(packed, &split, last < panels ? last : 0, panels, blocks);
        if (one_row && !ends_the_queue && last < panels)
            prefetch_starts(&(Strip){job, last, MIN(last + split.strip_panels, panels)});
        multiply_band(job, tile, worker, &band, count, first, last, &columns, one_row, &prefetch);
    }
    worker->wanted = worker->wanted_end = NULL;
    if (rows <= tile->rows) want_later_weights(worker);
}
