/* Runs the jobs of jobs/layers.h, and packs their weights. */
#pragma once
#include "depthwise.h"
#include "float_depthwise.h"
#include "float_multiply.h"
#include "multiply.h"

int64_t panel_outputs(int64_t bits) { return tile_for(bits)->columns; }
int64_t packed_depth(int64_t inputs, int64_t bits) { return round_up(inputs, tile_for(bits)->depth_step); }
int64_t panel_bytes(int64_t depth, int64_t group, int64_t bits) { return tile_for(bits)->panel_bytes(depth, group); }

int64_t pack(const Packed *packed, const int8_t *weights, int64_t inputs, int64_t qmax) {
    const Tile *tile = tile_for(packed->bits);
    const int64_t panels = divide_up(packed->outputs, tile->columns);
    packed->first_excess[0] = 0;
    for (int64_t number = 0; number < panels; number++) {
        memset(panel_at(packed, number), 0, packed->bytes);
        const int64_t excess = tile->pack_panel(packed, number, weights, inputs, qmax);
        packed->first_excess[number + 1] = packed->first_excess[number] + excess;
    }
    return packed->first_excess[panels];
}

void unpack(const Packed *packed, int8_t *weights, int64_t inputs) {
    const Tile *tile = tile_for(packed->bits);
    for (int64_t output = 0; output < packed->outputs; output++) tile->unpack_output(packed, output, weights, inputs);
}

INLINE void multiply_on_tile(const Multiply *job, Worker *worker) {
    multiply(job, tile_for(job->weights.bits), worker);
}
