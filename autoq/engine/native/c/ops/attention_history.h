/* What an attention job with one query keeps between the steps of a decoding loop: memory in which threads share their
 * sections' results, and with `int8_cache`, the codes of the keys and values. */
#pragma once
#include "../tiles/one_query.h"
#include "heads.h"

/* What one head finds in one section of the keys. Each weight is exp(score - highest). */
typedef struct {
    float highest, total;
    _Alignas(CACHE_LINE) float sums[]; /* of the values times their weights */
} Partial;

INLINE int64_t partial_bytes(const Attention *job) {
    return sizeof(Partial) + round_up(job->value_width, VALUE_COLUMNS) * sizeof(float);
}

INLINE int64_t sections_of(const Attention *job) { return MAX(1, divide_up(job->keys, SECTION_KEYS)); }

/* One head's keys, or its values, in 8 bits. */
typedef struct {
    uint8_t *codes;
    float *scales;
    int64_t row_bytes;
} CodedTokens;

/* A head's block holds the keys' codes, the values' codes, the keys' scales and the values' scales. Each has room for
 * `capacity` tokens, which is a multiple of CHUNK. */
typedef struct {
    CodedTokens keys, values;
} CodedHead;

INLINE int64_t coded_head_bytes(const Attention *job, int64_t capacity) {
    return capacity * (coded_width(job->width) + coded_width(job->value_width) + 2 * sizeof(float));
}

/* From the token `first` of a block. */
INLINE CodedHead coded_head(const Attention *job, uint8_t *block, int64_t capacity, int64_t first) {
    const int64_t key_bytes = coded_width(job->width), value_bytes = coded_width(job->value_width);
    uint8_t *values = block + capacity * key_bytes;
    float *scales = (float *)(values + capacity * value_bytes);
    return (CodedHead){{block + first * key_bytes, scales + first, key_bytes},
                       {values + first * value_bytes, scales + capacity + first, value_bytes}};
}

INLINE void encode_head(const Attention *job, int64_t sequence, int64_t key_head, Span keys, CodedHead to) {
    encode_tokens(tokens_in(&job->k, sequence, key_head, keys, job->width), to.keys.codes, to.keys.scales);
    encode_tokens(tokens_in(&job->v, sequence, key_head, keys, job->value_width), to.values.codes, to.values.scales);
}

struct HistoryMemory {
    int64_t batch, key_heads, width, value_width; /* of the job whose codes these are */
    uint8_t *blocks;                              /* [batch][key_heads] */
    int64_t start, capacity;                      /* the blocks' first position, and how many they have room for */
    int64_t encoded;                              /* the position up to which they are filled; the job moves it */
    int64_t first_new_key;                        /* of this step's keys */

    Counter *sections_done; /* [batch][key_heads] */
    char *partials;         /* [batch][key_heads][sections][shared], in the same allocation */
    int64_t shared_bytes;
};

/* The sequence in whose memory this sequence's key and value are. */
INLINE int64_t origin_of(const History *history, int64_t sequence, int64_t key) {
    if (!history || !history->origins) return sequence;
    return history->origins[(history->first + key) * history->origins_stride + sequence];
}

/* From one of this step's keys. */
INLINE CodedHead kept_head(const Attention *job, int64_t sequence, int64_t key_head, int64_t key) {
    const HistoryMemory *memory = job->history->memory;
    const int64_t block = sequence * memory->key_heads + key_head;
    return coded_head(job, memory->blocks + block * coded_head_bytes(job, memory->capacity), memory->capacity,
                      job->history->first + key - memory->start);
}

INLINE void *aligned_memory(int64_t bytes) { return aligned_alloc(CACHE_LINE, round_up(MAX(bytes, 1), CACHE_LINE)); }

INLINE void copy_coded_tokens(CodedTokens to, CodedTokens from, int64_t count) {
    memcpy(to.codes, from.codes, count * from.row_bytes);
    memcpy(to.scales, from.scales, count * sizeof(float));
}

/* Moves the codes of the first `kept` keys to new blocks, which start at key 0. So what a sliding window has dropped is
 * left behind, and the blocks never hold much more than twice the keys. */
NOINLINE bool move_codes(const Attention *job, int64_t kept) {
    HistoryMemory *memory = job->history->memory;
    const int64_t key_heads = job->heads / job->shared, capacity = round_up(2 * job->keys + 1, CHUNK);
    const int64_t block_bytes = coded_head_bytes(job, capacity);
    uint8_t *blocks = aligned_memory(job->batch * key_heads * block_bytes);
    if (!blocks) return false;
    for (int64_t block = 0; kept && block < job->batch * key_heads; block++) {
        const CodedHead from = kept_head(job, block / key_heads, block % key_heads, 0);
        const CodedHead to = coded_head(job, blocks + block * block_bytes, capacity, 0);
        copy_coded_tokens(to.keys, from.keys, kept);
        copy_coded_tokens(to.values, from.values, kept);
    }
    free(memory->blocks);
    memory->blocks = blocks;
    memory->batch = job->batch;
    memory->key_heads = key_heads;
    memory->width = job->width;
    memory->value_width = job->value_width;
    memory->start = job->history->first;
    memory->capacity = capacity;
    return true;
}

INLINE bool make_room_for_codes(const Attention *job) {
    HistoryMemory *memory = job->history->memory;
    const int64_t first = job->history->first;
    const bool continues = memory->blocks && first >= memory->start && memory->batch == job->batch &&
                           memory->key_heads == job->heads / job->shared && memory->width == job->width &&
                           memory->value_width == job->value_width;
    const int64_t kept = continues ? MIN(MAX(memory->encoded - first, 0), job->keys) : 0;
    const bool has_room = continues && first + job->keys <= memory->start + memory->capacity;
    if (!has_room && !move_codes(job, kept)) return false;
    memory->first_new_key = kept;
    memory->encoded = first + kept;
    return true;
}

INLINE bool make_room_for_partials(const Attention *job) {
    HistoryMemory *memory = job->history->memory;
    const int64_t counters = job->batch * (job->heads / job->shared);
    const int64_t bytes = counters * sizeof(Counter) + job->batch * job->heads * sections_of(job) * partial_bytes(job);
    if (bytes > memory->shared_bytes || !memory->sections_done) {
        free(memory->sections_done);
        memory->shared_bytes = 2 * bytes;
        memory->sections_done = aligned_memory(memory->shared_bytes);
        if (!memory->sections_done) return false;
    }
    memory->partials = (char *)(memory->sections_done + counters);
    for (int64_t i = 0; i < counters; i++) memory->sections_done[i].value = 0;
    return true;
}

/* On one thread, before each step, once the job's fields are final. The step need not reach the job. If the job's sizes
 * have changed in more than the number of keys, the codes are made afresh. Returns DONE or NO_MEMORY. */
EXPORT int64_t prepare_history(const Attention *job) {
    History *history = job->history;
    if (!history->memory) history->memory = calloc(1, sizeof(HistoryMemory));
    if (!history->memory) return NO_MEMORY;
    if (job->int8_cache && !make_room_for_codes(job)) return NO_MEMORY;
    if (sections_of(job) > 1 && !make_room_for_partials(job)) return NO_MEMORY;
    return DONE;
}

EXPORT void release_history(History *history) {
    if (!history->memory) return;
    free(history->memory->blocks);
    free(history->memory->sections_done);
    free(history->memory);
    history->memory = NULL;
}
