/* Copies values of any size between any two layouts. A block is a part of the last two axes: some lines, each of some
 * values. */
#pragma once
#include "../odometer.h"
#include "../tasks.h"
#include "../vector.h"

enum { MOVE_AXES = 8, BLOCK_VALUES = 4096, BLOCK_SIDE = 64 };

/* The distances are in values. */
typedef struct {
    const char *from;
    char *to;
    int64_t lines, width;
    int64_t from_line, from_step, to_line, to_step;
} CopyBlock;

/* The longer way is the inner loop. */
INLINE void move_singly(const int bytes, CopyBlock block) {
    if (block.width < MIN(block.lines, 8)) {
        block = (CopyBlock){block.from,      block.to,        block.width,   block.lines,
                            block.from_step, block.from_line, block.to_step, block.to_line};
    }
    for (int64_t line = 0; line < block.lines; line++) {
        const char *from = block.from + line * block.from_line * bytes;
        char *to = block.to + line * block.to_line * bytes;
        for (int64_t i = 0; i < block.width; i++)
            memcpy(to + i * block.to_step * bytes, from + i * block.from_step * bytes, bytes);
    }
}

/* For at least eight by eight values of four bytes. The last square each way overlaps the one before it. Sixteen lines
 * are taken together, so that each cache line that is read is used up at once, whatever sets the strides fall into. */
INLINE void transpose_block(CopyBlock block) {
    for (int64_t top = 0; top < block.lines; top += 16) {
        for (int64_t left = 0; left < block.width; left += 8) {
            const int64_t i = MIN(left, block.width - 8);
            for (int64_t first = top; first < MIN(top + 16, block.lines); first += 8) {
                const int64_t line = MIN(first, block.lines - 8);
                transpose_8x8((const float *)block.from + i * block.from_step + line, block.from_step,
                              (float *)block.to + line * block.to_line + i, block.to_line);
            }
        }
    }
}

INLINE void fill_block(CopyBlock block) {
    for (int64_t line = 0; line < block.lines; line++) {
        const Floats repeated = (Floats)broadcast_bytes((const float *)block.from + line * block.from_line);
        float *to = (float *)block.to + line * block.to_line;
        for (int64_t i = 0; i < block.width; i += LANES) store_some(to + i, repeated, block.width - i);
    }
}

NOINLINE void move_block(int64_t bytes, CopyBlock block) {
    enum { SHORTEST_LINE_BYTES = 32 }; /* that is worth a call of memcpy */
    const bool suits_vectors = bytes == sizeof(float) && block.to_step == 1 && block.width >= 8;
    if (block.from_step == 1 && block.to_step == 1 && block.width * bytes >= SHORTEST_LINE_BYTES) {
        for (int64_t line = 0; line < block.lines; line++) {
            memcpy(block.to + line * block.to_line * bytes, block.from + line * block.from_line * bytes,
                   block.width * bytes);
        }
    } else if (suits_vectors && block.from_step == 0) {
        fill_block(block);
    } else if (suits_vectors && block.from_line == 1 && block.lines >= 8) {
        transpose_block(block);
    } else {
        switch (bytes) {
            case 1: move_singly(1, block); break;
            case 2: move_singly(2, block); break;
            case 4: move_singly(4, block); break;
            case 8: move_singly(8, block); break;
        }
    }
}

NOINLINE void move(const Move *job, Worker *worker) {
    enum { LINE = MOVE_AXES - 2, STEP = MOVE_AXES - 1 };
    if (!positions_in(MOVE_AXES, job->size) || job->from == job->to) return;
    const int64_t lines = job->size[LINE], width = job->size[STEP];
    const char *from = job->from;
    int64_t from_stride[MOVE_AXES];
    for (int axis = 0; axis < MOVE_AXES; axis++) {
        from_stride[axis] = job->flips[axis] ? -job->from_stride[axis] : job->from_stride[axis];
        if (job->flips[axis]) from += (job->size[axis] - 1) * job->from_stride[axis] * job->bytes;
    }
    const bool transposes = from_stride[LINE] == 1 && from_stride[STEP] > 1;
    const int64_t widest = transposes ? round_up(BLOCK_VALUES / MIN(lines, BLOCK_SIDE), BLOCK_SIDE) : BLOCK_VALUES;
    const int64_t block_width = MIN(width, widest);
    const int64_t block_lines = MIN(lines, round_up(BLOCK_VALUES / block_width, transposes ? BLOCK_SIDE : 1));

    int64_t blocks[MOVE_AXES];
    memcpy(blocks, job->size, sizeof blocks);
    blocks[LINE] = divide_up(lines, block_lines);
    blocks[STEP] = divide_up(width, block_width);
    const int64_t count = positions_in(MOVE_AXES, blocks);
    const int64_t task_blocks = rows_in_a_task(worker, count, block_lines * block_width);
    begin_job(worker, divide_up(count, task_blocks), 0);
    FOR_EACH_TASK(task, worker) {
        Odometer position = odometer_at(MOVE_AXES, blocks, task * task_blocks);
        for (int64_t left = MIN(task_blocks, count - task * task_blocks); left > 0; left--) {
            Odometer corner = position;
            corner.index[LINE] *= block_lines;
            corner.index[STEP] *= block_width;
            const CopyBlock block = {
                .from = from + strided_offset(MOVE_AXES, from_stride, &corner) * job->bytes,
                .to = (char *)job->to + strided_offset(MOVE_AXES, job->to_stride, &corner) * job->bytes,
                .lines = MIN(block_lines, lines - corner.index[LINE]),
                .width = MIN(block_width, width - corner.index[STEP]),
                .from_line = from_stride[LINE],
                .from_step = from_stride[STEP],
                .to_line = job->to_stride[LINE],
                .to_step = job->to_stride[STEP],
            };
            move_block(job->bytes, block);
            tick(MOVE_AXES, blocks, &position);
        }
    }
}
