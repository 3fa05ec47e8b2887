/* What an attention job with one query keeps between the steps of a decoding loop. */
#pragma once
#include "heads.h"

/* The sequence in whose memory this sequence's key and value are. */
INLINE int64_t origin_of(const History *history, int64_t sequence, int64_t key) {
    if (!history || !history->origins) return sequence;
    return history->origins[(history->first + key) * history->origins_stride + sequence];
}

/* On one thread, before each step, once the job's fields are final. Returns DONE or NO_MEMORY. */
NOINLINE int64_t prepare_history(const Attention *job) { return DONE; }

NOINLINE void release_history(History *history) {
    free(history->memory);
    history->memory = NULL;
}
