/* The tile for both products of attention, in float or in int8, on every instruction set.
 *
 * Shape:    6 queries, whose scores then never leave L1, by 4 vectors with 32 registers or by 2 with 16.
 * Panels:   a head's keys as [depth][HEAD_COLUMNS keys], and its values as [keys][HEAD_COLUMNS of their width].
 * In int8:  four codes take a float's place. Each key and value has its own scale, so a masked token still changes
 *           nothing. They get seven bits, which every instruction set multiplies exactly.
 * Assumes:  a number of columns that is a multiple of CHUNK.
 */
#pragma once
#include "../cache_codes.h"

enum { HEAD_ROWS = 6, HEAD_VECTORS = REGISTERS / 8, HEAD_COLUMNS = HEAD_VECTORS * LANES, SEVEN_BITS = 63 };

/* A product's depth is taken in sections, which are added in float. So no integer overflows at any length, and a long
 * sum of floats loses little to rounding. */
enum { HEAD_SECTION = 2048 };
_Static_assert(4LL * HEAD_SECTION * 255 * (SEVEN_BITS + 1) <= INT32_MAX, "a section's sum fits in 32 bits");

typedef struct {
    float *data;
    int64_t depth;  /* of each panel, padded */
    float *scales;  /* in int8, each token's */
    float *offsets; /* for int8 keys, what a query's zero of 128 adds to each one's sum */
} HeadPanels;

/* ---- Packing ---- */

INLINE int64_t depth_of(bool int8, int64_t values) { return int8 ? divide_up(values, 4) : values; }

/* Writes signed codes, and returns the key's taint. */
INLINE Floats encode_key(const float *key, int64_t width, uint8_t *to, float *scale, float *offset) {
    *scale = scale_for(key, width, SEVEN_BITS);
    const Floats taint = encode_row(to, key, NULL, width, encoding_for(*scale, 64, 127));
    int64_t total = 0;
    for (int64_t i = 0; i < width; i++) {
        total += to[i];
        to[i] -= 64;
    }
    *offset = 128 * (total - 64 * width);
    return taint;
}

/* Up to a whole chunk of keys, with zeros. `staging` has room for eight keys of the panels' depth. */
NOINLINE void pack_keys(Worker *worker, bool int8, Tokens keys, HeadPanels panels, float *staging) {
    const int64_t depth = panels.depth;
    Floats taint = {0};
    for (int64_t first = 0; first < round_up(keys.count, CHUNK); first += 8) {
        const float *from = staging;
        int64_t stride = depth;
        if (!int8 && first + 8 <= keys.count && keys.width == depth) {
            from = keys.data + first * keys.stride;
            stride = keys.stride;
        } else {
            float *scales = panels.scales + first, *offsets = panels.offsets + first;
            memset(staging, 0, 8 * depth * sizeof(float));
            for (int64_t i = 0; i < 8; i++) scales[i] = offsets[i] = 0;
            for (int64_t i = 0; i < MIN(8, keys.count - first); i++) {
                const float *key = keys.data + (first + i) * keys.stride;
                float *staged = staging + i * depth;
                if (int8) taint += encode_key(key, keys.width, (uint8_t *)staged, scales + i, offsets + i);
                else memcpy(staged, key, keys.width * sizeof(float));
            }
        }
        float *to = panels.data + first / HEAD_COLUMNS * HEAD_COLUMNS * depth + first % HEAD_COLUMNS;
        for (int64_t d = 0; d < depth; d += 8) transpose_8x8(from + d, stride, to + d * HEAD_COLUMNS, HEAD_COLUMNS);
    }
    require_finite(worker, taint);
}

/* Up to a whole chunk of their width, with zeros. */
NOINLINE void pack_values(Worker *worker, bool int8, Tokens values, HeadPanels panels) {
    const int64_t width = values.width, padded_width = round_up(width, CHUNK);
    Floats taint = {0};
    if (int8) memset(panels.scales, 0, round_up(values.count, CHUNK) * sizeof(float));
    for (int64_t token = 0; token < values.count; token++) {
        const float *value = values.data + token * values.stride;
        float *line = panels.data + (int8 ? token / 4 : token) * HEAD_COLUMNS;
        if (int8) panels.scales[token] = scale_for(value, width, SEVEN_BITS);
        const float inverse_scale = int8 ? 1 / panels.scales[token] : 0;
        for (int64_t d = 0; d < padded_width; d += LANES) {
            float *to = line + d / HEAD_COLUMNS * HEAD_COLUMNS * panels.depth + d % HEAD_COLUMNS;
            const Floats x = d < width ? load_some(value + d, width - d) : broadcast(0);
            if (int8) {
                const int byte = token % 4;
                const Bits codes = (Bits)nearest(x * inverse_scale) & 255, earlier = byte ? load_bits(to) : (Bits){0};
                store_bits(to, earlier | codes << 8 * byte);
                taint += add_taint(broadcast(0), x);
            } else {
                store(to, x);
            }
        }
    }
    require_finite(worker, taint);
}

/* ---- The microkernels ---- */

/* out[rows][columns] = left[rows][depth] times panels. In int8, `left` holds unsigned codes. `out` gets floats. */
typedef struct {
    const float *left;
    int64_t left_stride;
    const float *panels;
    int64_t panel_size, depth, columns;
    float *out;
    int64_t out_stride;
    bool adds; /* to what `out` holds */
} HeadProduct;

INLINE void multiply_head_vectors(const int rows, const int vectors, const bool int8, const HeadProduct *product,
                                  const float *panel, float *out) {
    const float *left = product->left;
    const int64_t stride = product->left_stride;
    Floats sum[HEAD_ROWS][HEAD_VECTORS];
    Ints int_sum[HEAD_ROWS][HEAD_VECTORS];
    UNROLLED(r, rows) UNROLLED(v, vectors) {
        sum[r][v] = broadcast(0);
        int_sum[r][v] = broadcast_int(0);
    }
#pragma GCC unroll 1
    for (const float *end = left + product->depth; left < end; left++, panel += HEAD_COLUMNS) {
        Floats right[HEAD_VECTORS];
        UNROLLED(v, vectors) right[v] = load(panel + v * LANES);
        UNROLLED(r, rows) UNROLLED(v, vectors) {
            if (int8) int_sum[r][v] = dot(int_sum[r][v], broadcast_bytes(left + r * stride), (Ints)right[v]);
            else sum[r][v] = multiply_add(broadcast(left[r * stride]), right[v], sum[r][v]);
        }
    }
    if (int8) {
        UNROLLED(r, rows) UNROLLED(v, vectors) sum[r][v] = to_floats(int_sum[r][v]);
    }
    if (product->adds) {
        UNROLLED(r, rows) UNROLLED(v, vectors) sum[r][v] += load(out + r * product->out_stride + v * LANES);
    }
    UNROLLED(r, rows) UNROLLED(v, vectors) store(out + r * product->out_stride + v * LANES, sum[r][v]);
}

/* Whole panels, and then what is left of the last in two chunks and in one. */
INLINE void multiply_head_panels(const int rows, const bool int8, const HeadProduct product) {
    const float *panel = product.panels;
    float *out = product.out;
    int64_t columns = product.columns;
    for (; columns >= HEAD_COLUMNS; columns -= HEAD_COLUMNS, panel += product.panel_size, out += HEAD_COLUMNS)
        multiply_head_vectors(rows, HEAD_VECTORS, int8, &product, panel, out);
    if (HEAD_COLUMNS > 2 * CHUNK && columns >= 2 * CHUNK) {
        multiply_head_vectors(rows, MIN(2 * CHUNK_VECTORS, HEAD_VECTORS), int8, &product, panel, out);
        columns -= 2 * CHUNK;
        panel += 2 * CHUNK;
        out += 2 * CHUNK;
    }
    if (HEAD_COLUMNS > 1 * CHUNK && columns) multiply_head_vectors(rows, CHUNK_VECTORS, int8, &product, panel, out);
}

NOINLINE void head_float_2(const HeadProduct *product) { multiply_head_panels(2, false, *product); }
NOINLINE void head_float_6(const HeadProduct *product) { multiply_head_panels(HEAD_ROWS, false, *product); }
NOINLINE void head_int8_2(const HeadProduct *product) { multiply_head_panels(2, true, *product); }
NOINLINE void head_int8_6(const HeadProduct *product) { multiply_head_panels(HEAD_ROWS, true, *product); }

/* How many rows `multiply_head` reads and writes, for `rows` that matter. */
INLINE int padded_head_rows(int rows) { return rows > 2 ? HEAD_ROWS : 2; }

typedef void HeadMicrokernel(const HeadProduct *product);

INLINE HeadMicrokernel *head_microkernel(bool int8, int rows) {
    if (int8) return rows > 2 ? head_int8_6 : head_int8_2;
    return rows > 2 ? head_float_6 : head_float_2;
}

INLINE void multiply_head(bool int8, int rows, HeadProduct product) {
    HeadMicrokernel *microkernel = head_microkernel(int8, rows);
    for (int64_t rest = product.depth;; rest -= HEAD_SECTION) {
        product.depth = MIN(rest, HEAD_SECTION);
        microkernel(&product);
        if (rest <= HEAD_SECTION) return;
        product.left += HEAD_SECTION;
        product.panels += HEAD_SECTION * HEAD_COLUMNS;
        product.adds = true;
    }
}
