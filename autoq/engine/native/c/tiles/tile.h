/* What an integer tile gives ops/multiply.h. The tile alone knows its shape and how its weights are packed.
 *
 * A panel is the packed weights of `columns` outputs. A block is up to `rows` rows of input codes.
 * A microkernel multiplies one block by a strip of neighbouring panels.
 */
#pragma once
#include "../epilogue.h"

enum {
    MOST_TILE_ROWS = 32,
    SUMS_STRIDE = STRIP + CHUNK, /* not a power of two, so that rows fall in different cache sets */
};

/* Up to the tile's `rows`, the `x` and `zero` past the last row repeat it. Past its inputs, a row of a low-bit layer
 * holds its zero, and any other row may hold anything. */
typedef struct {
    const uint8_t *const *x;
    const int32_t *zero;
    bool shares_zero;    /* whether all rows of the job have one scale and zero */
    void *workspace;     /* the tile's own, aligned to a cache line */
    int64_t left, right; /* a microkernel may leave out the outputs before `left` and from `right` */
} Block;

/* The next strip's weights. A microkernel should fetch `rate` bytes of them for every four inputs of a panel. */
typedef struct {
    const int8_t *next, *end;
    int64_t rate;
} Prefetch;

/* Writes the exact sums of (code - zero) * weight for the panels from `first` up to `last`, as [rows][SUMS_STRIDE].
 * It may write all the tile's rows. */
typedef void Microkernel(const Packed *packed, int64_t first, int64_t last, const Block *block, int32_t *sums,
                         Prefetch *prefetch);

typedef struct {
    int64_t rows;       /* at most MOST_TILE_ROWS */
    int64_t columns;    /* a multiple of CHUNK, and at most STRIP */
    int64_t depth_step; /* what the number of inputs is padded to; it divides CACHE_LINE */

    /* A multiple of CACHE_LINE. */
    int64_t (*panel_bytes)(int64_t depth, int64_t group);
    /* Fills a zeroed panel from the rows of all outputs. Returns its steps of excess, which most tiles never have. */
    int64_t (*pack_panel)(const Packed *packed, int64_t number, const int8_t *weights, int64_t inputs, int64_t qmax);
    /* Writes one output's row among the rows of all. */
    void (*unpack_output)(const Packed *packed, int64_t output, int8_t *weights, int64_t inputs);
    /* Optional: whether a panel that came from a file keeps the microkernels within it. */
    bool (*is_sound)(const Packed *packed, int64_t number);

    /* Optional: what is worked out once for a block, such as a packed copy, before it meets any panel. */
    int64_t (*workspace_bytes)(int64_t depth);
    void (*prepare_block)(Block *block, int64_t depth);

    /* By the number of rows in the block. */
    Microkernel *microkernels[MOST_TILE_ROWS + 1];

    /* Optional: for a job of one row, and how many panels it reads at once. */
    Microkernel *one_row;
    int64_t streams;
} Tile;

INLINE int8_t *panel_at(const Packed *packed, int64_t number) { return packed->data + number * packed->bytes; }

INLINE void prefetch_weights(Prefetch *prefetch, int64_t inputs) {
    if (prefetch->next >= prefetch->end) return;
    const int8_t *line = prefetch->next;
    prefetch->next += prefetch->rate * (inputs / 4);
    for (; line < prefetch->next; line += CACHE_LINE) prefetch_to_l2(line);
}

/* Defines a microkernel for a fixed number of rows, from an INLINE function that multiplies them by one panel.
 * Each is a function of its own, so that its loops have the general registers to themselves. */
#define MICROKERNEL(name, multiply_panel, rows, columns) \
    NOINLINE void name(const Packed *packed, int64_t first, int64_t last, const Block *block, int32_t *sums, \
                       Prefetch *prefetch) { \
        for (int64_t number = first; number < last; number++, sums += columns) \
            multiply_panel(rows, packed, number, block, sums, prefetch); \
    }

/* For one row, as in decoding, each weight is used once and the time is that of reading it. A core reads fastest from
 * several places at once, with the prefetching left to the hardware, so the row meets STREAMS panels together. */
enum { STREAMS = 4 };

/* Defines such a microkernel, from a function that multiplies the row by up to STREAMS panels that lie evenly apart. */
#define ONE_ROW_MICROKERNEL(name, multiply_panels, columns) \
    NOINLINE void name(const Packed *packed, int64_t first, int64_t last, const Block *block, int32_t *sums, \
                       Prefetch *prefetch) { \
        const int64_t apart = divide_up(last - first, STREAMS); \
        for (int64_t n = 0; n < apart; n++) \
            multiply_panels(divide_up(last - first - n, apart), packed, first + n, apart, block, sums + n * columns); \
    }
