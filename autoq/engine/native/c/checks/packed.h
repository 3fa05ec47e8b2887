/* Packed weights hold offsets of their own, so their contents are checked too. */
#pragma once
#include "../check.h"

/* Each array's bytes are those up to the end of its weight. */
const char *fault_in_packed(const Packed *packed, const PackedBytes *bytes) {
    const int64_t group = packed->group;
    if (!is_below(packed->outputs, MOST_NUMBER) || !is_below(packed->inputs, MOST_NUMBER) || packed->inputs == 0)
        return "have sizes out of range";
    if (!is_below(group, MOST_NUMBER) || group % LOW_BIT_SPAN || !is_below(packed->qmax, 256))
        return "have a group or a range of codes that no tile takes";
    if (group ? !is_low_bit(packed->bits) : packed->bits != 8) return "have a number of bits that no tile takes";
    const Tile *tile = tile_for(packed->bits);
    const int64_t depth = round_up(packed->inputs, tile->depth_step);
    const int64_t panels = divide_up(packed->outputs, tile->columns);
    if (packed->depth != depth || packed->bytes != tile->panel_bytes(depth, group))
        return "are not packed for this tile";
    if (times(panels, packed->bytes) > bytes->data || (panels + 1) * (int64_t)sizeof(int64_t) > bytes->first_excess)
        return "are cut short";
    const uintptr_t vectors = (uintptr_t)packed->data | (uintptr_t)packed->excess;
    if (vectors % CACHE_LINE || (uintptr_t)packed->first_excess % 8 || (uintptr_t)packed->excess_input % 4)
        return "are not aligned";

    if (packed->first_excess[0] != 0) return "have their excess out of order";
    for (int64_t number = 0; number < panels; number++) {
        if (packed->first_excess[number + 1] < packed->first_excess[number]) return "have their excess out of order";
        if (tile->is_sound && !tile->is_sound(packed, number)) return "have a panel that its tile cannot have made";
    }
    const int64_t steps = packed->first_excess[panels];
    if (times(steps, 4 * tile->columns) > bytes->excess || times(steps, sizeof(int32_t)) > bytes->excess_input)
        return "have their excess cut short";
    for (int64_t step = 0; step < steps; step++)
        if (!is_below(packed->excess_input[step], depth - 3)) return "have an excess for an input that they lack";
    return NULL;
}

/* For `inputs` inputs. Their number of outputs is the caller's to use. */
CHECKING void check_packed(Check *check, const Packed *weights, int64_t inputs) {
    REQUIRE(weights->inputs == inputs);
    const Memory data = weight_behind(check, &weights->data, "weights->data");
    const Memory first_excess = weight_behind(check, &weights->first_excess, "weights->first_excess");
    const Memory excess = weight_behind(check, &weights->excess, "weights->excess");
    const Memory excess_input = weight_behind(check, &weights->excess_input, "weights->excess_input");
    const CheckedWord *words = checked_word(check, weights);
    for (int64_t i = 0; i < WORDS_OF(Packed); i++) REQUIRE(!words[i].varies && !words[i].needs_mention);

    /* Nothing of them depends on the sizes, so once is enough. */
    const int64_t first_word = check->first_word + (words - check->words);
    if (check->instance->holds_sound_weights[first_word]) return;
    const PackedBytes bytes = {data.bytes, first_excess.bytes, excess.bytes, excess_input.bytes};
    const char *fault = fault_in_packed((const Packed *)(check->instance->words + first_word), &bytes);
    if (fault) refuse_job(check, INVALID, "its packed weights", fault);
    check->instance->holds_sound_weights[first_word] = true;
}
