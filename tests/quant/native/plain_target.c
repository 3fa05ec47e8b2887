/* A target whose tile shares nothing with the real ones: it has the shape of one for AMX, and a packing of its own. */
#define LANES 4
#define REGISTERS 16
#define DOT_PRODUCT 1
#define BAND_BYTES 100000

#include "tiles/tile.h"

enum { ROWS = 16, COLUMNS = 48 };

/* A panel is [COLUMNS][depth]. */
static int64_t bytes_of_rows(int64_t depth, int64_t group) { return COLUMNS * depth; }

static int64_t pack_rows(const Packed *packed, int64_t number, const int8_t *weights, int64_t inputs, int64_t qmax) {
    for (int64_t output = number * COLUMNS; output < MIN((number + 1) * COLUMNS, packed->outputs); output++)
        memcpy(packed->data + output * packed->depth, weights + output * inputs, inputs);
    return 0;
}

static void unpack_row(const Packed *packed, int64_t output, int8_t *weights, int64_t inputs) {
    memcpy(weights + output * inputs, packed->data + output * packed->depth, inputs);
}

INLINE void multiply_panel(const int rows, const Packed *packed, int64_t number, const Block *block, int32_t *sums,
                           Prefetch *prefetch) {
    for (int r = 0; r < rows; r++) {
        for (int column = 0; column < COLUMNS; column++) {
            const int8_t *weights = panel_at(packed, number) + column * packed->depth;
            int32_t sum = 0;
            for (int64_t k = 0; k < packed->depth; k++) sum += (block->x[r][k] - block->zero[r]) * weights[k];
            sums[r * SUMS_STRIDE + column] = sum;
        }
    }
}

MICROKERNEL(all_rows, multiply_panel, ROWS, COLUMNS)

static const Tile INT8_TILE = {
    .rows = ROWS,
    .columns = COLUMNS,
    .depth_step = 64,
    .panel_bytes = bytes_of_rows,
    .pack_panel = pack_rows,
    .unpack_output = unpack_row,
    .microkernels = {[1 ... ROWS] = all_rows},
};

#include "engine.h"
