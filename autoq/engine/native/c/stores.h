/* Writes a block of results to each of the places that want some of its columns. */
#pragma once
#include "codes.h"

enum {
    STAGED_VALUES = 2048, /* about as many floats wait in L1 to be stored together */
    LISTED_ROWS = 64,
};

INLINE int64_t rows_in_a_block(int64_t width) { return MAX(1, STAGED_VALUES / width); }

/* `count` columns of neighbouring rows, from the row `top`. */
NOINLINE void write_block(Worker *worker, const Matrix *to, int64_t top, int64_t rows, const float *y, int64_t stride,
                          int64_t count) {
    /* Narrow rows would leave most of a vector empty, so rows that nothing separates are written as one. */
    if (stride == count && to->stride == count && !to->factor && !to->column_zeros) {
        write_rows(worker, to, &top, 1, 0, y, 0, rows * count);
        return;
    }
    int64_t row[LISTED_ROWS];
    for (int64_t start = 0; start < rows; start += LISTED_ROWS) {
        const int64_t listed = MIN(LISTED_ROWS, rows - start);
        for (int64_t r = 0; r < listed; r++) row[r] = top + start + r;
        write_rows(worker, to, row, listed, 0, y + start * stride, stride, count);
    }
}

INLINE void write_stores(Worker *worker, const Stores *stores, int64_t top, int64_t rows, const float *y,
                         int64_t stride) {
    for (const Store *store = stores->each; store < stores->each + LENGTH(stores->each) && store->to.data; store++)
        write_block(worker, &store->to, top, rows, y + store->first, stride, store->count);
}
