/* Lets beams share their caches. A row keeps what it has written, and a table says which row holds each beam's tokens. */
#pragma once
#include "state.h"

/* `table` has a line for what no step changes, and then one for each position. All caches end at the last position. */
typedef struct {
    int32_t *table; /* NULL until a beam has changed rows */
    int64_t positions, rows, room;
} Origins;

INLINE int32_t *origins_at(const Origins *origins, int64_t position) {
    return origins->table + (1 + position) * origins->rows;
}

INLINE int32_t *origins_of_unchanged(const Origins *origins) { return origins->table; }

/* The positions from `first` on, and the next step's, are in each beam's own row. */
static bool extend_origins(Origins *origins, int64_t first) {
    const int64_t lines = origins->positions + 3; /* with the first, the next step's and a spare one */
    if (lines > origins->room) {
        int32_t *table = realloc(origins->table, 2 * lines * origins->rows * sizeof(int32_t));
        if (!table) return false;
        origins->table = table;
        origins->room = 2 * lines;
    }
    for (int64_t position = first; position <= origins->positions; position++)
        for (int64_t row = 0; row < origins->rows; row++) origins_at(origins, position)[row] = row;
    return true;
}

static bool start_origins(Origins *origins, int64_t rows) {
    origins->rows = rows;
    return extend_origins(origins, -1);
}

/* Each row goes on from the one that was its parent. The line after the last position is spare until the next step. */
static void follow_parents(Origins *origins, const int64_t *parents) {
    int32_t *before = origins_at(origins, origins->positions);
    for (int64_t position = -1; position < origins->positions; position++) {
        int32_t *line = origins_at(origins, position);
        memcpy(before, line, origins->rows * sizeof(int32_t));
        for (int64_t row = 0; row < origins->rows; row++) line[row] = before[parents[row]];
    }
}

/* For a cache with the origins' rows, and no more tokens than they have positions. */
static void gather_cache(const Origins *origins, const StateTensor *cache, char *to) {
    const int64_t tokens = cache->shape[TOKEN_AXIS];
    const int64_t row_bytes = cache->strides[ROW_AXIS] * cache->item_bytes;
    const int64_t token_bytes = cache->strides[TOKEN_AXIS] * cache->item_bytes;
    StateTensor source = *cache;
    source.shape[ROW_AXIS] = source.shape[TOKEN_AXIS] = 1;
    StateTensor target = source;
    for (int64_t token = 0; token < tokens; token++) {
        const int32_t *line = origins_at(origins, origins->positions - tokens + token);
        for (int64_t row = 0; row < origins->rows; row++) {
            source.data = cache->data + token * token_bytes + line[row] * row_bytes;
            target.data = to + token * token_bytes + row * row_bytes;
            copy_tensor(&source, &target);
        }
    }
}
