/* Weights laid out for an exact uint8 x int8 multiply on x86 CPUs without VNNI.
 *
 * vpmaddubsw yields 16-bit sums, and the usual kernels widen every one of them, which takes a second
 * multiply. Here a lane goes on adding in 16 bits for a run of up to 32 steps, and is widened once.
 * That is exact if the lane's true sum of (code - centre) * weight fits in 16 bits, whatever wraps on the way,
 * and by Cauchy-Schwarz it does if |codes - centre| * |weights| does. The weights' side of that bound
 * is worked out when packing, and the codes' side once for each tile of rows.
 */
#include "vector.h"

enum {
    COLS = 16,   /* outputs in a panel */
    STEP = 64,   /* bytes in a step: 16 outputs x 4 inputs */
    LANES = 32,  /* 16-bit sums in a step: each output has one for inputs 0 and 1, and one for 2 and 3 */
    BLOCK = 32,  /* inputs in a block: 8 steps */
    LONGEST = 4, /* blocks in a run, at most */
};

/* A 16-bit figure for each run that starts at one block: of 1, 2, 3 and 4 blocks. */
typedef union { uint16_t of[LONGEST]; uint64_t all; } Runs;

typedef struct {
    int64_t outputs, blocks;
    int64_t panel_bytes;
    int8_t *data;          /* per panel: its steps, then `lane_sums`, then `room` */
    int32_t *sums;         /* per panel: each output's total weight, then the part of that in `excess` */
    int64_t *first_excess; /* per panel, and one more */
    int8_t *excess;        /* further steps: what was taken off pairs of weights that could saturate alone */
    int32_t *excess_input; /* the first input that each of those reads */
} Packed;

INLINE int8_t *steps_of(const Packed *p, int64_t panel) { return p->data + panel * p->panel_bytes; }

/* [blocks + 1][LANES]: each lane's total weight before each block, wrapping. */
INLINE uint16_t *lane_sums(const Packed *p, int64_t panel) { return (uint16_t *)(steps_of(p, panel) + p->blocks * BLOCK * COLS); }

/* [blocks]: how large the sum of ((code - centre) / 2)^2 may be in any lane, up to 32767. */
INLINE Runs *room(const Packed *p, int64_t panel) { return (Runs *)(lane_sums(p, panel) + (p->blocks + 1) * LANES); }
