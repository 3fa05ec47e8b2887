/* The integer tile for 4-bit weights, on every instruction set. A weight is (nibble - 8) times its group's multiplier.
 *
 * A panel has, for each eight inputs and each output, four bytes: the first four inputs in their low halves. Then come
 * each output's total weight, and each group's multipliers. Sums go through blocks of 32 inputs, which a group is
 * made of. A block's sum of code * (nibble - 8) is at most 16 * 255 * 8 for each pair of bytes, so it fits 16 bits.
 */

enum { NIBBLE_BLOCK = 32, ACROSS = MAX(1, COLS / LANES) };

#if defined(X86) && !defined(VNNI)
/* In 16 bits, wrapping, until `multiplied` widens them. */
INLINE Ints nibble_dot(Ints sum, Ints codes, Ints nibbles) {
    sum = (Ints)X86(add_epi16)((Integers)sum, X86(maddubs_epi16)((Integers)codes, (Integers)nibbles));
    __asm__("" : "+x"(sum)); /* or the compiler regroups the additions, and spills */
    return sum;
}

INLINE Bits multiplied(Ints sum, Ints by) { return (Bits)X86(madd_epi16)((Integers)sum, (Integers)((Bits)by << 16 | ((Bits)by & 0xFFFF))); }
INLINE int32_t minus_eight_times(uint32_t low, uint32_t high) { return (-8 * low & 0xFFFF) | -8 * high << 16; }
#else
INLINE Ints nibble_dot(Ints sum, Ints codes, Ints nibbles) {
#ifdef NEON
    return (Ints)vdotq_u32((uint32x4_t)sum, (uint8x16_t)codes, (uint8x16_t)nibbles);
#else
    return dot(sum, codes, nibbles);
#endif
}

INLINE Bits multiplied(Ints sum, Ints by) { return (Bits)sum * (Bits)by; }
INLINE int32_t minus_eight_times(uint32_t low, uint32_t high) { return -8 * (low + high); }
#endif

INLINE int64_t nibble_study_bytes(int64_t depth) { return depth / NIBBLE_BLOCK * ROWS * sizeof(int32_t); }

/* What each block's sum starts at, for each row. Of four codes, the first two and the last two are added apart. */
INLINE void study_for_nibbles(Tile *t, int64_t depth) {
    int32_t *starts = t->studied;
    for (int64_t k = 0; k < depth; k += NIBBLE_BLOCK) {
        for (int r = 0; r < ROWS; r++, starts++) {
            if (r && t->x[r] == t->x[r - 1]) {
                *starts = starts[-1];
                continue;
            }
            uint64_t words[NIBBLE_BLOCK / 8], pairs = 0;
            memcpy(words, t->x[r] + k, NIBBLE_BLOCK);
            EACH(i, NIBBLE_BLOCK / 8) pairs += (words[i] & 0x00FF00FF00FF00FFu) + (words[i] >> 8 & 0x00FF00FF00FF00FFu);
            pairs += pairs >> 32;
            *starts = minus_eight_times(pairs & 0xFFFF, pairs >> 16 & 0xFFFF);
        }
    }
}

INLINE Ints load_multipliers(const int8_t *from) { return (Ints)((Bits)load_codes((const uint8_t *)from) << 24) >> 24; }

/* `vectors` of a panel's outputs, from the vector `first`. */
INLINE void nibble_columns(const int rows, const int vectors, int first, const Packed *p, const int8_t *panel, const Tile *t,
                           int32_t *sums, Ahead *ahead) {
    const int64_t depth = p->depth, group = p->group;
    const int8_t *w = panel + first * 4 * LANES, *totals = w + depth / 2 * COLS;
    const int8_t *multipliers = panel + (depth / 2 + 4) * COLS + first * LANES;
    const int32_t *starts = t->studied;
    const uint8_t *x[ROWS];
    Bits total[ROWS][ACROSS];
    EACH(r, rows) x[r] = t->x[r];
    EACH(r, rows) EACH(v, vectors) total[r][v] = (Bits)load(totals + v * 4 * LANES) * (uint32_t)-t->zero[r];
    for (int64_t k = 0, end = group; k < depth; k += NIBBLE_BLOCK, starts += ROWS) {
        Ints sum[ROWS][ACROSS];
        if (k == end) multipliers += COLS, end += group;
        if (!first) fetch_ahead(ahead, NIBBLE_BLOCK / 4);
        EACH(r, rows) EACH(v, vectors) sum[r][v] = all_ints(starts[r]);
        EACH(eight, NIBBLE_BLOCK / 8) {
            Bits both[ACROSS];
            EACH(v, vectors) both[v] = (Bits)load(w + v * 4 * LANES);
            EACH(half, 2) EACH(r, rows) {
                int32_t four;
                memcpy(&four, x[r] + k + 8 * eight + 4 * half, 4);
                EACH(v, vectors) sum[r][v] = nibble_dot(sum[r][v], all_ints(four), (Ints)(both[v] >> 4 * half & 0x0F0F0F0F));
            }
            w += STEP;
        }
        EACH(v, vectors) {
            const Ints by = load_multipliers(multipliers + v * LANES);
            EACH(r, rows) total[r][v] += multiplied(sum[r][v], by);
        }
    }
    EACH(r, rows) EACH(v, vectors) store(sums + r * SUMS + (first + v) * LANES, (Floats)total[r][v]);
}

/* With many rows, the registers hold only some of a panel's outputs at a time. */
INLINE void accumulate_nibbles(const int rows, const Packed *p, int64_t number, const int8_t *panel, const Tile *t, int32_t *sums, Ahead *ahead) {
    const int vectors = rows <= 2 ? ACROSS : LANES == 8 ? 1 : MIN(ACROSS, 2);
    Ahead own = *ahead;
#pragma GCC unroll 1
    for (int first = 0; first < ACROSS; first += vectors) nibble_columns(rows, vectors, first, p, panel, t, sums, &own);
    *ahead = own;
}
