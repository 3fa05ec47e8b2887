/* A linear layer or convolution in integers, on any tile. */
#pragma once
#include "../epilogue.h"
#include "../split.h"
#include "../tiles/tile.h"
#include "../windows.h"

enum { STRIP_BYTES = 40000 }; /* of weights, which every block of a band reads again from L1 or L2 */

INLINE int64_t block_workspace_bytes(const Tile *tile, int64_t depth) {
    return tile->workspace_bytes ? round_up(tile->workspace_bytes(depth), CACHE_LINE) : 0;
}

/* Makes the blocks of the rows from `top` up to `bottom`. `memory` has room for their workspaces, and for a copy of
 * each row. Only a row that must be gathered or padded is copied. */
NOINLINE void prepare_band(const Multiply *job, const Tile *tile, int64_t top, int64_t bottom, Block *block,
                           uint8_t *memory) {
    const Matrix x = job->x;
    const Windows windows = job->windows;
    const int64_t depth = job->weights.depth, inputs = job->channels * taps_of(&windows);
    const int64_t row_bytes = round_up(depth, CACHE_LINE), workspace_bytes = block_workspace_bytes(tile, depth);
    const bool is_padded = inputs < depth;
    Position position = position_of(&windows, top);
    for (; top < bottom; top += tile->rows, block++) {
        const int64_t rows = MIN(tile->rows, bottom - top);
        block->shares_zero = !x.group;
        block->workspace = memory;
        memory += workspace_bytes;
        for (int64_t r = 0; r < rows; r++) {
            const int64_t row = row_at(&job->rows, top + r);
            const int64_t group = has_kernel(&windows) && x.group ? position.image : group_of(&x, row);
            const int32_t zero = x.zero[group];
            block->row[r] = row;
            block->scale[r] = x.scale[group];
            block->zero[r] = zero;

            if (is_padded) memset(memory + row_bytes - CACHE_LINE, zero, CACHE_LINE);
            const uint8_t *codes;
            if (has_kernel(&windows)) {
                codes = gather(&windows, x.data, job->channels, &position, zero, memory);
                advance(&windows, &position);
            } else {
                codes = (const uint8_t *)x.data + row * x.stride;
            }
            if (is_padded && codes != memory) {
                copy_bytes(memory, codes, inputs);
                codes = memory;
            }
            if (codes == memory) memory += row_bytes;
            block->x[r] = codes;
        }
        for (int64_t r = rows; r < tile->rows; r++) {
            block->x[r] = block->x[r - 1];
            block->zero[r] = block->zero[r - 1];
        }
        if (tile->prepare_block) tile->prepare_block(block, depth);
    }
}

static Split split_multiply(const Multiply *job, const Tile *tile, int64_t rows, int64_t panels, int64_t threads) {
    enum { LEAST_BLOCKS = 8, ROW_OVERHEAD = 512 }; /* in a band; and about the bytes that a row's epilogue touches */
    const Packed *packed = &job->weights;
    const int64_t most_strip_panels = STRIP / tile->columns;
    if (rows == 1 && tile->one_row) return split_one_row(panels, threads, tile->streams, most_strip_panels);
    /* Threads that share a band each prepare it, which costs most where its windows are gathered. */
    const int64_t cost_of_a_row = has_kernel(&job->windows) ? 4 : 2;
    const SplitLimits limits = {
        .tile_rows = tile->rows,
        .band_rows = MAX(LEAST_BLOCKS * tile->rows, BAND_BYTES / (packed->depth + ROW_OVERHEAD)),
        .strip_panels = MAX(1, MIN(STRIP_BYTES / packed->bytes, most_strip_panels)),
        .prefers_bands = rows * cost_of_a_row >= packed->outputs,
    };
    return split(rows, panels, threads, limits);
}

/* The strip from the panel `first`, spread over the work on `blocks` blocks. A lone strip is in the cache already. */
INLINE Prefetch prefetch_of_strip(const Packed *packed, const Split *split, int64_t first, int64_t panels,
                                  int64_t blocks) {
    const int64_t last = split->strips > 1 ? MIN(first + split->strip_panels, panels) : first;
    const int64_t rate = divide_up(4 * packed->bytes, packed->depth * blocks);
    return (Prefetch){panel_at(packed, first), panel_at(packed, last), rate};
}

static void multiply(const Multiply *job, const Tile *tile, Worker *worker) {
    const Packed *packed = &job->weights;
    const Epilogue *epilogue = &job->then;
    const int64_t rows = count_of(&job->rows), panels = divide_up(packed->outputs, tile->columns);
    if (rows * panels == 0) return;
    const Split split = split_multiply(job, tile, rows, panels, worker->team->threads);

    const int64_t most_blocks = divide_up(split.band_rows, tile->rows);
    const int64_t blocks_bytes = round_up(most_blocks * sizeof(Block), CACHE_LINE);
    const int64_t copies_bytes = tile->rows * round_up(packed->depth, CACHE_LINE);
    const int64_t memory_bytes = most_blocks * (block_workspace_bytes(tile, packed->depth) + copies_bytes);
    Block *blocks = begin_job(worker, split.bands * split.strips, blocks_bytes + memory_bytes);

    _Alignas(CACHE_LINE) int32_t sums[MOST_TILE_ROWS * SUMS_STRIDE];
    Microkernel *one_row = rows == 1 ? tile->one_row : NULL;
    Columns columns;
    clear_columns(&columns);
    int64_t prepared_top = -1;
    FOR_EACH_TASK(task, worker) {
        const int64_t top = task / split.strips * split.band_rows, bottom = MIN(top + split.band_rows, rows);
        const int64_t first = task % split.strips * split.strip_panels, last = MIN(first + split.strip_panels, panels);
        if (prepared_top != top) prepare_band(job, tile, top, bottom, blocks, (uint8_t *)blocks + blocks_bytes);
        prepared_top = top;

        const int64_t left = first * tile->columns, right = MIN(last * tile->columns, packed->outputs);
        set_columns(&columns, epilogue, left, right - left, job->x.group ? 1 : *job->x.scale);
        const int64_t next_strip = last < panels ? last : 0;
        Prefetch prefetch = prefetch_of_strip(packed, &split, next_strip, panels, divide_up(bottom - top, tile->rows));

        const Block *block = blocks;
        for (int64_t start = top; start < bottom; start += tile->rows, block++) {
            const int count = MIN(tile->rows, bottom - start);
            prefetch_rows(&epilogue->out, block->row, count, &columns);
            prefetch_rows(&epilogue->other, block->row, count, &columns);
            Microkernel *microkernel = one_row ? one_row : tile->microkernels[count];
            microkernel(packed, first, last, block, sums, &prefetch);
            const Sums result = {
                .data = (float *)sums,
                .stride = SUMS_STRIDE,
                .rows = count,
                .are_integers = true,
                .row = block->row,
                .scale = block->shares_zero ? NULL : block->scale,
            };
            run_epilogue(worker, epilogue, &columns, &result);
        }
    }
}
