/* A depthwise convolution in integers.
 *
 * A task is a patch of outputs, a band of lines by a stretch of each, for a block of VECTOR_BYTES channels. Each input
 * line of the patch is staged with its padding, and widened once into a ring of lines that stays in L1. Every window
 * that holds a part of it reads it from there. tiles/depthwise.h has the layout.
 */
#pragma once
#include "../epilogue.h"
#include "../tiles/depthwise.h"
#include "../windows.h"

enum {
    RING_BYTES = LANES == 16 ? 26000 : 16000,
    WIDEST_PATCH = 512 / LANES, /* outputs */
    DEPTHWISE_ROWS = 24,        /* the least that are finished together */
};

/* How the job is cut up, and the sizes of a patch's memory. */
typedef struct {
    int64_t blocks, bands, band_lines, stretches, stretch;
    int64_t pieces;     /* in a line of the window */
    int64_t piece_gap;  /* in the ring, from an output's piece to its next */
    bool shares_pieces; /* whether that next piece is also the first of a later output */
    int64_t plane;      /* the vectors that one line of the ring has for each vector of channels */
    int64_t ring_lines;
} Patches;

/* The lines of output in a band. The threads split a large image by lines and a small one by channels, as they do in
 * the multiplies around it, so each finds most of its input in its own cache. */
static int64_t depthwise_band_lines(const Depthwise *job, const Patches *patches, int64_t threads) {
    enum { LEAST_LINES = 2, TASKS_PER_THREAD = 2 };
    const Windows *windows = &job->windows;
    const int64_t height = windows->output[1], line_bytes = windows->stride[1] * windows->input[2] * job->channels;
    int64_t bands = divide_up(height, MAX(BAND_BYTES / 2 / MAX(line_bytes, 1), 2 * patches->ring_lines));
    if (job->images < threads && 2 * height * windows->output[2] >= job->channels) bands = round_up(bands, threads);
    const int64_t other_cuts = job->images * patches->blocks * patches->stretches;
    if (threads > 1) bands = MAX(bands, divide_up(TASKS_PER_THREAD * threads, other_cuts));
    return MAX(divide_up(height, bands), LEAST_LINES);
}

static Patches cut_into_patches(const Depthwise *job, int64_t threads) {
    const Windows *windows = &job->windows;
    Patches patches = {
        .blocks = divide_up(job->channels, VECTOR_BYTES),
        .pieces = divide_up(windows->kernel[2], LANE_TAPS),
        .ring_lines = extent(windows, 1, 1),
    };
    const int64_t piece_pixels = LANE_TAPS * windows->dilation[2], shift = piece_pixels / windows->stride[2];
    patches.shares_pieces = piece_pixels % windows->stride[2] == 0 && shift <= DEPTHWISE_PIXELS;

    const int64_t room = RING_BYTES / (patches.ring_lines * QUAD * VECTOR_BYTES);
    const int64_t fitting = patches.shares_pieces ? room - (patches.pieces - 1) * shift : room / patches.pieces;
    const int64_t widest = MAX(MIN(fitting, WIDEST_PATCH) / DEPTHWISE_PIXELS, 1) * DEPTHWISE_PIXELS;
    patches.stretch = round_up(divide_up(windows->output[2], divide_up(windows->output[2], widest)), DEPTHWISE_PIXELS);
    patches.stretches = divide_up(windows->output[2], patches.stretch);
    patches.piece_gap = patches.shares_pieces ? shift : patches.stretch;
    patches.plane = patches.stretch + (patches.pieces - 1) * patches.piece_gap;

    patches.band_lines = depthwise_band_lines(job, &patches, threads);
    patches.bands = divide_up(windows->output[1], patches.band_lines);
    return patches;
}

/* A thread's memory, and what it holds for the current block of channels. */
typedef struct {
    Ints *ring;            /* [ring_lines][QUAD][plane] */
    Ints *staged;          /* the pixels of one line that a stretch reads */
    Ints *weights;         /* [kernel lines][pieces][QUAD] */
    Bits *zero_sums;       /* [kernel lines + 1][QUAD]: what a window of zeros sums to before each of its lines */
    Bits *sums;            /* [rows][QUAD] */
    const Ints **codes;    /* for each piece of a window */
    int64_t *row;          /* of the output, for each of the sums */
    float *scale;          /* likewise */
    int64_t first, count;  /* the output channels */
    int64_t first_input, inputs;
    int64_t zeros_image;   /* whose zeros these are */
    Ints padding;          /* staged */
    uint8_t source[VECTOR_BYTES]; /* with a multiplier, which of the inputs each channel reads */
} ChannelBlock;

INLINE bool begin_depthwise(const Depthwise *job, const Patches *patches, Worker *worker, ChannelBlock *block) {
    const Windows *windows = &job->windows;
    const int64_t lines = windows->kernel[1], pieces = lines * patches->pieces;
    const int64_t rows = DEPTHWISE_ROWS + patches->stretch;
    const int64_t ring = patches->ring_lines * QUAD * patches->plane;
    const int64_t staged = extent(windows, 2, patches->stretch) + LANE_TAPS * windows->dilation[2];
    const int64_t vectors = ring + staged + (pieces + lines + 1 + rows) * QUAD;
    const int64_t bytes = vectors * VECTOR_BYTES + pieces * sizeof(Ints *) + rows * (sizeof(int64_t) + sizeof(float));
    block->ring = begin_job(worker, job->images * patches->bands * patches->blocks * patches->stretches, bytes);
    if (!block->ring) return false;
    block->staged = block->ring + ring;
    block->weights = block->staged + staged;
    block->zero_sums = (Bits *)(block->weights + pieces * QUAD);
    block->sums = block->zero_sums + (lines + 1) * QUAD;
    block->codes = (const Ints **)(block->sums + rows * QUAD);
    block->row = (int64_t *)(block->codes + pieces);
    block->scale = (float *)(block->row + rows);
    block->first = block->zeros_image = -1;
    return true;
}

/* For where a whole vector would pass the end of the memory, or channels repeat. `source` is optional. */
NOINLINE void collect_bytes(const uint8_t *from, int64_t count, const uint8_t *source, Ints *to) {
    uint8_t bytes[VECTOR_BYTES] = {0};
    if (source) for (int i = 0; i < VECTOR_BYTES; i++) bytes[i] = from[source[i]];
    else memcpy(bytes, from, count);
    *to = load_ints(bytes);
}

/* Past `count` bytes, the vector holds anything. */
INLINE Ints load_channels(const uint8_t *from, const uint8_t *end, int64_t count, const uint8_t *source) {
    if (LIKELY(!source && end - from >= VECTOR_BYTES)) return load_ints(from);
    Ints bytes;
    collect_bytes(from, count, source, &bytes);
    return bytes;
}

INLINE void load_depthwise_weights(const Depthwise *job, const Patches *patches, ChannelBlock *block) {
    const int64_t width = job->windows.kernel[2];
    const uint8_t *all = (const uint8_t *)job->weights, *end = all + taps_of(&job->windows) * job->channels;
    Ints *to = block->weights;
    for (int64_t line = 0; line < job->windows.kernel[1]; line++) {
        for (int64_t tap = 0; tap < width; tap += LANE_TAPS, to += QUAD) {
            Ints taps[LANE_TAPS] = {0};
            for (int64_t t = 0; t < MIN(LANE_TAPS, width - tap); t++) {
                const uint8_t *from = all + (line * width + tap + t) * job->channels + block->first;
                taps[t] = load_channels(from, end, block->count, NULL);
            }
            widen_weights(taps, to);
        }
    }
}

/* Subtracting what the zeros sum to makes the sums those of (code - zero) * weight, at no cost for each output. */
INLINE void load_zeros(const Depthwise *job, const Patches *patches, ChannelBlock *block) {
    uint8_t zeros[VECTOR_BYTES];
    memset(zeros, job->x.zero[block->zeros_image], VECTOR_BYTES);
    const int32_t *own = job->x.zero + (job->x.column_zeros ? block->first_input : 0);
    for (int64_t i = 0; job->x.column_zeros && i < block->inputs; i++) zeros[i] = own[i];
    const uint8_t *source = job->multiplier > 1 ? block->source : NULL;
    block->padding = staged_codes(load_channels(zeros, zeros + VECTOR_BYTES, block->inputs, source));

    Ints piece[QUAD];
    widen_pixels(&block->padding, 1, 0, 0, QUAD, piece, 1);
    Bits sum[QUAD] = {0};
    const Ints *weights = block->weights;
    for (int64_t line = 0;; line++) {
        UNROLLED(v, QUAD) block->zero_sums[line * QUAD + v] = sum[v];
        if (line == job->windows.kernel[1]) return;
        for (int64_t i = 0; i < patches->pieces; i++, weights += QUAD)
            UNROLLED(v, QUAD) sum[v] = add_piece(sum[v], piece[v], weights[v]);
    }
}

NOINLINE void enter_block(const Depthwise *job, const Patches *patches, int64_t first, int64_t image,
                          ChannelBlock *block) {
    const int64_t zeros_image = job->x.group ? image : 0, multiplier = job->multiplier;
    if (block->first == first && block->zeros_image == zeros_image) return;
    block->first = block->first_input = first;
    block->count = block->inputs = MIN(VECTOR_BYTES, job->channels - first);
    block->zeros_image = zeros_image;
    if (multiplier > 1) {
        block->first_input = first / multiplier;
        for (int64_t i = 0; i < VECTOR_BYTES; i++)
            block->source[i] = (first + MIN(i, block->count - 1)) / multiplier - block->first_input;
        block->inputs = block->source[VECTOR_BYTES - 1] + 1;
    }
    load_depthwise_weights(job, patches, block);
    load_zeros(job, patches, block);
}

/* The input that `count` outputs of a line read, from the output `left`. */
typedef struct {
    int64_t left, count;
    int64_t first, last; /* the pixels among the staged ones that are not padding */
    int64_t start;       /* where in a line of the input the staged pixels begin */
} Stretch;

/* The padding is the same in every line, so it is staged here. */
INLINE Stretch enter_stretch(const Windows *windows, int64_t left, int64_t count, const ChannelBlock *block) {
    const int64_t start = window_start(windows, 2, left), pixels = extent(windows, 2, count);
    const int64_t first = MIN(MAX(-start, 0), pixels), last = MAX(MIN(windows->input[2] - start, pixels), first);
    for (int64_t i = 0; i < first; i++) block->staged[i] = block->padding;
    for (int64_t i = last; i < pixels; i++) block->staged[i] = block->padding;
    return (Stretch){left, count, first, last, start};
}

/* Puts a line of the input into the ring at `to`. */
NOINLINE void widen_line(const Depthwise *job, const Patches *patches, const ChannelBlock *block,
                         const Stretch *stretch, int64_t first_pixel, Ints *to) {
    const Windows *windows = &job->windows;
    const int64_t stride = job->x.stride, count = stretch->last - stretch->first;
    if (count > 0) {
        const uint8_t *x = (const uint8_t *)job->x.data + block->first_input;
        const uint8_t *from = x + (first_pixel + stretch->start + stretch->first) * stride;
        const uint8_t *end = x + (line_start(windows, job->images, 0, 0) - 1) * stride + block->inputs;
        const uint8_t *source = job->multiplier > 1 ? block->source : NULL;
        const uintptr_t ahead = windows->stride[1] * windows->input[2] * stride; /* what the next output line reads */
        Ints *staged = block->staged + stretch->first;
        if (LIKELY(!source && end - from >= (count - 1) * stride + VECTOR_BYTES)) {
            for (int64_t i = 0; i < count; i++, from += stride) {
                prefetch_to_l1((const void *)((uintptr_t)from + ahead));
                staged[i] = staged_codes(load_ints(from));
            }
        } else {
            for (int64_t i = 0; i < count; i++)
                staged[i] = staged_codes(load_channels(from + i * stride, end, block->inputs, source));
        }
    }

    const int64_t step = windows->stride[2], dilation = windows->dilation[2], vectors = divide_up(block->count, LANES);
    const int64_t runs = patches->shares_pieces ? 1 : patches->pieces, gap = patches->piece_gap;
    const int64_t length = stretch->count + (patches->pieces - runs) * gap;
    for (int64_t run = 0; run < runs; run++) {
        const Ints *pixels = block->staged + run * LANE_TAPS * dilation;
        widen_pixels(pixels, length, step, dilation, vectors, to + run * gap, patches->plane);
    }
}

/* The line of the ring that is `down` lines after `slot`, which is less than once around. */
INLINE Ints *ring_line(const Patches *patches, const ChannelBlock *block, int64_t slot, int64_t down) {
    const int64_t line = slot + down < patches->ring_lines ? slot + down : slot + down - patches->ring_lines;
    return block->ring + line * QUAD * patches->plane;
}

/* One line of outputs, whose windows begin at the input's line `start`, which is the ring's `slot`.
 * Their lines in the padding add nothing, and are left out. */
INLINE void sum_line(const Windows *windows, const Patches *patches, const ChannelBlock *block, int64_t start,
                     int64_t slot, int64_t count, Bits *sums) {
    const Taps lines = taps_inside(windows, 1, start);
    int64_t pieces = 0;
    for (int64_t line = lines.first; line < lines.last; line++) {
        const Ints *codes = ring_line(patches, block, slot, line * windows->dilation[1]);
        for (int64_t i = 0; i < patches->pieces; i++) {
            block->codes[pieces++] = codes + i * patches->piece_gap;
            __asm__(""); /* too short a loop to vectorize */
        }
    }
    Bits first_sums[QUAD];
    const Bits *before = block->zero_sums + lines.first * QUAD, *after = block->zero_sums + lines.last * QUAD;
    UNROLLED(v, QUAD) first_sums[v] = before[v] - after[v];
    const Ints *weights = block->weights + lines.first * patches->pieces * QUAD;
    sum_pieces(block->codes, weights, pieces, first_sums, count, divide_up(block->count, LANES), patches->plane, sums);
}

/* The lines of output from `top` up to `bottom`. */
INLINE void convolve_patch(const Depthwise *job, const Patches *patches, Worker *worker, const ChannelBlock *block,
                           const Columns *columns, const Stretch *stretch, int64_t image, int64_t top, int64_t bottom) {
    const Windows *windows = &job->windows;
    const int64_t count = stretch->count, ring_step = windows->stride[1] % patches->ring_lines;
    for (int64_t r = 0; job->x.group && r < DEPTHWISE_ROWS + count; r++) block->scale[r] = job->x.scale[image];
    Sums sums = {
        .data = (float *)block->sums,
        .stride = VECTOR_BYTES,
        .are_integers = true,
        .row = block->row,
        .scale = job->x.group ? block->scale : NULL,
    };
    int64_t next_line = 0, slot = 0;
    for (int64_t y = top; y < bottom; y++) {
        const int64_t first_row = (image * windows->output[1] + y) * windows->output[2] + stretch->left;
        int64_t *restrict row = block->row + sums.rows;
        for (int64_t i = 0; i < count; i += DEPTHWISE_PIXELS)
            UNROLLED(p, DEPTHWISE_PIXELS) row[i + p] = first_row + i + p;
        prefetch_rows(&job->then.out, first_row, count, columns);

        const int64_t start = window_start(windows, 1, y), stop = MIN(start + patches->ring_lines, windows->input[1]);
        for (next_line = MAX(next_line, start); next_line < stop; next_line++) {
            Ints *to = ring_line(patches, block, slot, next_line - start);
            widen_line(job, patches, block, stretch, line_start(windows, image, 0, next_line), to);
        }
        sum_line(windows, patches, block, start, slot, count, block->sums + sums.rows * QUAD);
        slot += slot + ring_step < patches->ring_lines ? ring_step : ring_step - patches->ring_lines;

        sums.rows += count;
        if (sums.rows >= DEPTHWISE_ROWS || y + 1 == bottom) {
            run_epilogue(worker, &job->then, columns, &sums);
            sums.rows = 0;
        }
    }
}

NOINLINE void depthwise(const Depthwise *job, Worker *worker) {
    const Windows *windows = &job->windows;
    const int64_t height = windows->output[1], width = windows->output[2];
    if (job->images * job->channels * height * width == 0) return;
    const Patches patches = cut_into_patches(job, worker->team->threads);
    ChannelBlock block;
    if (!begin_depthwise(job, &patches, worker, &block)) return;

    Columns columns;
    clear_columns(&columns);
    FOR_EACH_TASK(task, worker) {
        const int64_t left = task % patches.stretches * patches.stretch, whole_lines = task / patches.stretches;
        const int64_t first = whole_lines % patches.blocks * VECTOR_BYTES, band = whole_lines / patches.blocks;
        const int64_t top = band % patches.bands * patches.band_lines, image = band / patches.bands;
        enter_block(job, &patches, first, image, &block);
        set_columns(&columns, &job->then, first, block.count, job->x.group ? 1 : *job->x.scale);
        const Stretch stretch = enter_stretch(windows, left, MIN(patches.stretch, width - left), &block);
        const int64_t bottom = MIN(top + patches.band_lines, height);
        convolve_patch(job, &patches, worker, &block, &columns, &stretch, image, top, bottom);
    }
}
