/* The packing of int8 weights that several tiles choose. Such a tile first defines the constants
 *   COLUMNS      the outputs in a panel
 *   INTERLEAVE   how many inputs of one output lie side by side
 *
 * A panel is [depth / INTERLEAVE][COLUMNS][INTERLEAVE] weights, and then each output's total weight as an int32.
 * A step is four inputs of every output.
 *
 * A tile with an INTERLEAVE of 4 may move a part of some weights out of the panel, into further steps: the excess.
 * Those of the panel n are first_excess[n] up to first_excess[n + 1], and excess_input has each one's first input.
 */
#pragma once
#include "tile.h"

enum { STEP_BYTES = 4 * COLUMNS };

INLINE int32_t *totals_of(const Packed *packed, const int8_t *panel) {
    return (int32_t *)(panel + packed->depth * COLUMNS);
}

static inline int64_t plain_panel_bytes(int64_t depth, int64_t group) { return (depth + sizeof(int32_t)) * COLUMNS; }

static int64_t pack_plain_panel(const Packed *packed, int64_t number, const int8_t *weights, int64_t inputs,
                                int64_t qmax) {
    int8_t *panel = panel_at(packed, number);
    const int64_t outputs = MIN(COLUMNS, packed->outputs - number * COLUMNS);
    for (int64_t column = 0; column < outputs; column++) {
        const int8_t *from = weights + (number * COLUMNS + column) * inputs;
        int8_t *to = panel + column * INTERLEAVE;
        int64_t k = 0;
        for (; k + INTERLEAVE <= inputs; k += INTERLEAVE) memcpy(to + k * COLUMNS, from + k, INTERLEAVE);
        if (k < inputs) memcpy(to + k * COLUMNS, from + k, inputs - k);
        int32_t total = 0;
        for (k = 0; k < inputs; k++) total += from[k];
        totals_of(packed, panel)[column] = total;
    }
    return 0;
}

static void unpack_plain_output(const Packed *packed, int64_t output, int8_t *weights, int64_t inputs) {
    const int64_t number = output / COLUMNS, offset = output % COLUMNS * INTERLEAVE;
    const int8_t *from = panel_at(packed, number) + offset;
    int8_t *to = weights + output * inputs;
    int64_t k = 0;
    for (; k + INTERLEAVE <= inputs; k += INTERLEAVE) memcpy(to + k, from + k * COLUMNS, INTERLEAVE);
    if (k < inputs) memcpy(to + k, from + k * COLUMNS, inputs - k);
    for (int64_t step = packed->first_excess[number]; step < packed->first_excess[number + 1]; step++) {
        const int8_t *excess = packed->excess + step * STEP_BYTES + offset;
        const int64_t first = packed->excess_input[step];
        for (int64_t i = 0; i < MIN(4, inputs - first); i++) to[first + i] += excess[i];
    }
}
