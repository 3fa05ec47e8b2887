/* The int8 tile for x86 with VNNI, whose vpdpbusd adds four products of a code and a weight to a 32-bit lane.
 *
 * Shape:    6 rows by 4 vectors with 32 registers, or by 2 with 16. All its sums stay in registers.
 *           A panel that is wanted only in part, as in a narrow layer, is multiplied with fewer vectors.
 * Weights:  as in panels.h, four inputs side by side.
 * Codes:    read in place, four at a time. Each sum starts at -zero times its output's total weight.
 * Assumes:  a depth of at least 4, and true sums that fit in 32 bits. They may wrap on the way.
 */
#pragma once

enum { ROWS = 6, VECTORS = REGISTERS / 8, COLUMNS = VECTORS * LANES, INTERLEAVE = 4 };

#include "one_row.h"
#include "panels.h"

/* `vectors` of a panel's outputs, from the vector `first`. */
INLINE void multiply_vectors(const int rows, const int vectors, int64_t first, const Packed *packed, int64_t number,
                             const Block *block, int32_t *sums, Prefetch *prefetch) {
    const int8_t *panel = panel_at(packed, number) + first * VECTOR_BYTES;
    sums += first * LANES;
    Ints sum[ROWS][VECTORS];
    const uint8_t *x[ROWS];
    UNROLLED(r, rows) x[r] = block->x[r];
    UNROLLED(v, vectors) {
        const Bits totals = load_bits(totals_of(packed, panel) + v * LANES);
        UNROLLED(r, rows) {
            if (r > 0 && block->shares_zero) sum[r][v] = sum[0][v];
            else sum[r][v] = (Ints)(totals * (uint32_t)-block->zero[r]);
        }
    }
    /* One prefetch in each step needs no branch. */
    const int64_t depth = packed->depth, rate = prefetch->next < prefetch->end ? MIN(prefetch->rate, CACHE_LINE) : 0;
    uintptr_t next = (uintptr_t)(rate ? prefetch->next : panel); /* to fetch an address that is not mapped is slow */
    int64_t k = 0;
#pragma GCC unroll 1
    do {
        Ints weights[VECTORS];
        UNROLLED(v, vectors) weights[v] = load_ints(panel + v * VECTOR_BYTES);
        prefetch_to_l2((const void *)next);
        UNROLLED(r, rows) {
            const Ints codes = broadcast_bytes(x[r] + k);
            UNROLLED(v, vectors) sum[r][v] = dot(sum[r][v], codes, weights[v]);
        }
        panel += STEP_BYTES;
        next += rate;
        k += 4;
    } while (k < depth);
    UNROLLED(r, rows) UNROLLED(v, vectors) store_bits(sums + r * SUMS_STRIDE + v * LANES, (Bits)sum[r][v]);
    /* Last, since with a branch between the loop and the stores GCC keeps the sums on the stack. */
    if (rate) prefetch->next = (const int8_t *)next;
}

#define PART_OF_PANEL(name, vectors) \
    NOINLINE void name(int64_t first, const Packed *packed, int64_t number, const Block *block, int32_t *sums, \
                       Prefetch *prefetch) { \
        multiply_vectors(ROWS, MIN(vectors, VECTORS), first, packed, number, block, sums, prefetch); \
    }
PART_OF_PANEL(one_vector, 1)
PART_OF_PANEL(two_vectors, 2)
PART_OF_PANEL(three_vectors, 3)

/* A block of fewer rows comes once in a band, and takes its panels whole. */
INLINE void multiply_panel(const int rows, const Packed *packed, int64_t number, const Block *block, int32_t *sums,
                           Prefetch *prefetch) {
    const uint64_t left = MAX(block->left - number * COLUMNS, 0), right = MIN(block->right - number * COLUMNS, COLUMNS);
    const int64_t first = left / LANES, vectors = (right + LANES - 1) / LANES - first;
    if (rows < ROWS || vectors == VECTORS) multiply_vectors(rows, VECTORS, 0, packed, number, block, sums, prefetch);
    else if (vectors == 1 || VECTORS == 2) one_vector(first, packed, number, block, sums, prefetch);
    else if (vectors == 2) two_vectors(first, packed, number, block, sums, prefetch);
    else three_vectors(first, packed, number, block, sums, prefetch);
}

MICROKERNEL(int8_1, multiply_panel, 1, COLUMNS)
MICROKERNEL(int8_2, multiply_panel, 2, COLUMNS)
MICROKERNEL(int8_4, multiply_panel, 4, COLUMNS)
MICROKERNEL(int8_6, multiply_panel, 6, COLUMNS)

static const Tile INT8_TILE = {
    .rows = ROWS,
    .columns = COLUMNS,
    .depth_step = 4,
    .panel_bytes = plain_panel_bytes,
    .pack_panel = pack_plain_panel,
    .unpack_output = unpack_plain_output,
    .microkernels = {NULL, int8_1, int8_2, int8_4, int8_4, int8_6, int8_6},
    .one_row = int8_one_row,
    .streams = STREAMS,
};
