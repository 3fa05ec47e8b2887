/* Attention for one query, as in decoding. Packing the keys would take longer than reading them, so they are read in
 * place. With `int8_cache` their codes are read instead: those that a History keeps, or else ones made on the fly.
 *
 * The work comes in pieces. A piece is one section of one sequence's keys, for all the query heads that share them.
 * Each has a softmax of its own, and a head's sections are merged in order. So no digit depends on who takes which
 * pieces. With a History any thread may take any piece, and whoever finishes a head's last one merges them. Without,
 * threads have no memory in common, and a task takes all of a head's sections.
 */
#pragma once
#include "../softmax.h"
#include "attention_history.h"

/* ---- The order of the pieces ---- */

typedef struct {
    int64_t count, step; /* `step` pieces lie between neighbours */
} PieceAxis;

typedef struct {
    PieceAxis sequences, groups, sections;
    int64_t heads; /* of queries, in a group: those that share keys, or an equal part of them */
    int64_t count, in_a_task;
} Pieces;

typedef struct {
    int64_t sequence, group, section, key_head;
    Span keys; /* those of the section that the query sees */
} Piece;

/* Neighbouring pieces are neighbours in memory, and beams read what they share while it is still in the CPU's cache. */
INLINE Pieces pieces_of(const Attention *job, int64_t threads) {
    const History *history = job->history;
    int64_t heads = job->shared;
    while (!history && heads > 1 && (job->shared % heads || job->batch * (job->heads / heads) < threads)) heads--;
    Pieces pieces = {
        .sequences.count = job->batch,
        .groups.count = job->heads / heads,
        .sections.count = sections_of(job),
        .heads = heads,
        .count = 1,
    };

    const bool has_beams = history && history->origins;
    const bool heads_adjoin = history && !job->int8_cache && job->k.head < job->k.row;
    PieceAxis *inner = heads_adjoin ? &pieces.groups : &pieces.sections;
    PieceAxis *outer = heads_adjoin ? &pieces.sections : &pieces.groups;
    PieceAxis *with_beams[] = {&pieces.sequences, inner, outer}, *without_beams[] = {inner, outer, &pieces.sequences};
    UNROLLED(i, LENGTH(with_beams)) {
        PieceAxis *axis = has_beams ? with_beams[i] : without_beams[i];
        axis->step = pieces.count;
        pieces.count *= axis->count;
    }
    /* A beam may read codes that are new in another, so one task makes and reads them for all. */
    if (has_beams) pieces.in_a_task = job->batch;
    else pieces.in_a_task = history ? 1 : pieces.sections.count;
    return pieces;
}

INLINE int64_t place_on(PieceAxis axis, int64_t number) { return axis.count > 1 ? number / axis.step % axis.count : 0; }

INLINE Span within_section(Span keys, int64_t section) {
    const int64_t start = MAX(keys.start, section * SECTION_KEYS), stop = MIN(keys.stop, (section + 1) * SECTION_KEYS);
    return start < stop ? (Span){start, stop} : (Span){0, 0};
}

INLINE Piece piece_at(const Attention *job, const Pieces *pieces, int64_t number) {
    Piece piece = {
        .sequence = place_on(pieces->sequences, number),
        .group = place_on(pieces->groups, number),
        .section = place_on(pieces->sections, number),
    };
    piece.key_head = pieces->heads == job->shared ? piece.group : piece.group * pieces->heads / job->shared;
    Span keys = span_of(job->key_spans, piece.sequence, job->keys);
    keys.stop = keys.start + visible_keys(job, keys, 0);
    piece.keys = within_section(keys, piece.section);
    return piece;
}

/* ---- Where a piece's tokens are ---- */

/* A piece's keys or values, from its first, in the memory of sequence 0. The strides count bytes. */
typedef struct {
    const char *data, *scales;
    int64_t sequence, row, row_bytes;
} Cached;

typedef struct {
    Cached keys, values;
} CachedHead;

/* The same, token by token, and filled up as the microkernels assume. */
typedef struct {
    const char *tokens[SECTION_KEYS];
    float scales[SECTION_KEYS];
} ListedTokens;

/* A thread's scratch memory. */
typedef struct {
    ListedTokens keys, values;
    float scores[HEADS_TOGETHER * SECTION_KEYS];
    float *queries, *output;
    uint8_t *codes; /* a block for one section */
    char *partials; /* [sections][heads] */
} QueryScratch;

INLINE Cached cached_floats(const Heads *heads, const Piece *piece, int64_t width) {
    const int64_t bytes = sizeof(float);
    const float *first = token_at(heads, 0, piece->key_head, piece->keys.start);
    return (Cached){(const char *)first, NULL, heads->batch * bytes, heads->row * bytes, width * bytes};
}

INLINE Cached cached_codes(CodedTokens coded, int64_t sequence_bytes) {
    return (Cached){(const char *)coded.codes, (const char *)coded.scales, sequence_bytes, coded.row_bytes,
                    coded.row_bytes};
}

/* What a piece reads from the cache or the History. */
INLINE CachedHead cached_head(const Attention *job, const Piece *piece) {
    if (!(job->int8_cache && job->history))
        return (CachedHead){cached_floats(&job->k, piece, job->width), cached_floats(&job->v, piece, job->value_width)};
    const HistoryMemory *memory = job->history->memory;
    const int64_t sequence_bytes = memory->key_heads * coded_head_bytes(job, memory->capacity);
    const CodedHead coded = kept_head(job, 0, piece->key_head, piece->keys.start);
    return (CachedHead){cached_codes(coded.keys, sequence_bytes), cached_codes(coded.values, sequence_bytes)};
}

INLINE CachedHead encoded_on_the_fly(const Attention *job, const Piece *piece, uint8_t *block) {
    const CodedHead coded = coded_head(job, block, SECTION_KEYS, 0);
    encode_head(job, piece->sequence, piece->key_head, piece->keys, coded);
    return (CachedHead){cached_codes(coded.keys, 0), cached_codes(coded.values, 0)};
}

/* Encodes what is new to the History in a task's section, whether or not a query sees it yet. */
INLINE void encode_new_keys(const Attention *job, const Piece *first, int64_t sequences) {
    const Span keys = within_section((Span){job->history->memory->first_new_key, job->keys}, first->section);
    if (keys.start == keys.stop) return;
    for (int64_t sequence = first->sequence; sequence < first->sequence + sequences; sequence++)
        encode_head(job, sequence, first->key_head, keys, kept_head(job, sequence, first->key_head, keys.start));
}

/* For a piece that has keys. Returns the taint of their scales. */
NOINLINE Floats list_tokens(const History *history, const Piece *piece, const Cached cached, ListedTokens *list) {
    const int64_t first = piece->keys.start, count = piece->keys.stop - first;
    const char *scales = (const char *)list->scales;
    if (history && history->origins && history->origins_stride) {
        for (int64_t s = 0; s < count; s++) {
            const int64_t offset = origin_of(history, piece->sequence, first + s) * cached.sequence;
            list->tokens[s] = cached.data + offset + s * cached.row;
            if (cached.scales) list->scales[s] = ((const float *)(cached.scales + offset))[s];
        }
    } else {
        const int64_t offset = origin_of(history, piece->sequence, first) * cached.sequence;
        for (int64_t s = 0; s < count; s++) list->tokens[s] = cached.data + offset + s * cached.row;
        if (cached.scales) scales = cached.scales + offset;
    }
    for (int64_t s = count; s % KEYS_TOGETHER; s++) list->tokens[s] = list->tokens[count - 1];
    Floats taint = {0};
    for (int64_t s = 0; cached.scales && s < round_up(count, CHUNK); s += LANES) {
        const int64_t at = MIN(s, count);
        const Floats some = load_some((const float *)scales + at, count - at);
        store(list->scales + s, some);
        taint = add_taint(taint, some);
    }
    return taint;
}

/* ---- The arithmetic ---- */

INLINE Partial *partial_at(const Attention *job, char *partials, int64_t place) {
    return (Partial *)(partials + place * partial_bytes(job));
}

INLINE void multiply_scores(int heads, float *scores, const float *factors, int64_t count) {
    for (int h = 0; h < heads; h++, scores += SECTION_KEYS) {
        for (int64_t s = 0; s < count; s += LANES) store(scores + s, load(scores + s) * load(factors + s));
    }
}

/* Up to HEADS_TOGETHER heads from `first_head`, on the tokens that are listed. */
INLINE void attend_heads(const Attention *job, const Piece *piece, int64_t first_head, int heads, CacheProduct by_keys,
                         CacheProduct by_values, QueryScratch *scratch, char *partials) {
    const int64_t count = by_keys.count, padded_count = round_up(count, CHUNK), width = job->width;
    const CacheMicrokernels microkernels = cache_microkernels(job->int8_cache, heads);
    const float scale = job->scale;
    float *scores = scratch->scores;
    for (int h = 0; h < heads; h++) {
        const float *query = token_at(&job->q, piece->sequence, first_head + h, 0);
        for (int64_t d = 0; d < width; d += LANES) {
            const Floats part = load_some(query + d, width - d) * scale;
            store(scratch->queries + h * by_keys.stride + d, part);
        }
    }
    microkernels.by_keys(&by_keys);
    if (job->int8_cache) multiply_scores(heads, scores, scratch->keys.scales, padded_count);

    for (int h = 0; h < heads; h++) {
        apply_masks(job, piece->sequence, first_head + h, 0, piece->keys.start, scores + h * SECTION_KEYS, count);
        hide_scores(scores + h * SECTION_KEYS, count, padded_count);
    }
    float highest[HEADS_TOGETHER], totals[HEADS_TOGETHER];
    if (heads == 1) exponentiate(1, scores, SECTION_KEYS, padded_count, highest, totals);
    else if (heads == 2) exponentiate(2, scores, SECTION_KEYS, padded_count, highest, totals);
    else exponentiate(HEADS_TOGETHER, scores, SECTION_KEYS, padded_count, highest, totals);
    for (int h = 0; h < heads; h++) {
        partial_at(job, partials, h)->highest = highest[h];
        partial_at(job, partials, h)->total = totals[h];
    }

    if (job->int8_cache) multiply_scores(heads, scores, scratch->values.scales, padded_count);
    by_values.vectors = partial_at(job, partials, 0)->sums;
    microkernels.by_values(&by_values);
}

INLINE void prefetch_scales(const char *scales) {
    UNROLLED(line, (int)(SECTION_KEYS * sizeof(float) / CACHE_LINE)) prefetch_to_l2(scales + line * CACHE_LINE);
}

/* Writes a Partial for each of the piece's `heads`. Its values are fetched while its keys are multiplied, and the keys
 * of `next` while its values are. */
NOINLINE void attend_piece(Worker *worker, const Attention *job, const Piece *piece, const Piece *next, int64_t heads,
                           QueryScratch *scratch, char *partials) {
    const History *history = job->history;
    const int64_t count = piece->keys.stop - piece->keys.start;
    const bool encodes = job->int8_cache && !history;
    const CachedHead cached = encodes ? encoded_on_the_fly(job, piece, scratch->codes) : cached_head(job, piece);
    const CachedHead ahead = cached_head(job, next);
    int64_t ahead_offset = 0;
    if (next->keys.stop) ahead_offset = origin_of(history, next->sequence, next->keys.start) * ahead.keys.sequence;
    if (ahead.keys.scales) {
        prefetch_scales(ahead.keys.scales + ahead_offset);
        prefetch_scales(ahead.values.scales + ahead_offset);
    }
    if (count) {
        const Floats taint = list_tokens(history, piece, cached.keys, &scratch->keys) +
                             list_tokens(history, piece, cached.values, &scratch->values);
        if (job->int8_cache) require_finite(worker, taint);
    }

    const CacheProduct by_keys = {
        .tokens = scratch->keys.tokens,
        .count = count,
        .width = job->width,
        .scores = scratch->scores,
        .vectors = scratch->queries,
        .stride = round_up(job->width, CHUNK),
        .ahead = count ? scratch->values.tokens[0] : NULL,
        .ahead_stride = cached.values.row,
        .ahead_bytes = cached.values.row_bytes,
    };
    const CacheProduct by_values = {
        .tokens = scratch->values.tokens,
        .count = count,
        .width = job->value_width,
        .scores = scratch->scores,
        .stride = partial_bytes(job) / sizeof(float),
        .ahead = ahead.keys.data + ahead_offset,
        .ahead_stride = ahead.keys.row,
        .ahead_bytes = ahead.keys.row_bytes,
    };
    for (int64_t done = 0; done < heads;) {
        const int64_t left = heads - done;
        const int together = left == 4 ? 2 : MIN(left, HEADS_TOGETHER); /* a head by itself is the slowest */
        attend_heads(job, piece, piece->group * heads + done, together, by_keys, by_values, scratch,
                     (char *)partial_at(job, partials, done));
        done += together;
    }
}

/* Writes the output of one group's heads, from their [sections][heads] partials. */
NOINLINE void merge_sections(Worker *worker, const Attention *job, const Pieces *pieces, const Piece *piece,
                             char *partials, float *y) {
    const int64_t heads = pieces->heads, sections = pieces->sections.count, width = job->value_width;
    for (int64_t h = 0; h < heads; h++) {
        Partial *first = partial_at(job, partials, h);
        const float *sums = first->sums;
        float total = first->total;
        if (sections > 1) {
            float highest = first->highest;
            for (int64_t section = 1; section < sections; section++)
                highest = MAX(highest, partial_at(job, partials, section * heads + h)->highest);
            total = 0;
            for (int64_t d = 0; d < width; d += LANES) store(y + d, broadcast(0));
            for (int64_t section = 0; section < sections; section++) {
                const Partial *partial = partial_at(job, partials, section * heads + h);
                const Floats factor = weights_of(broadcast(partial->highest), broadcast(highest));
                total += partial->total * factor[0];
                for (int64_t d = 0; d < width; d += LANES)
                    store(y + d, multiply_add(load(partial->sums + d), factor, load(y + d)));
            }
            sums = y;
        }
        const float normalizer = normalizer_of(total, job->blind);
        for (int64_t d = 0; d < width; d += LANES) store(y + d, load(sums + d) * normalizer);
        write_rows(worker, &job->out, &piece->sequence, 1, (piece->group * heads + h) * width, y, 0, width);
    }
}

/* ---- The job ---- */

/* Returns NULL if there is no memory. */
INLINE QueryScratch *begin_one_query(Worker *worker, const Attention *job, const Pieces *pieces) {
    const int64_t fixed = round_up(sizeof(QueryScratch), CACHE_LINE);
    const int64_t queries = HEADS_TOGETHER * round_up(job->width, CHUNK) * sizeof(float);
    const int64_t output = round_up(job->value_width, CHUNK) * sizeof(float);
    const int64_t codes = job->int8_cache && !job->history ? coded_head_bytes(job, SECTION_KEYS) : 0;
    const int64_t partials = (job->history ? 1 : pieces->sections.count) * pieces->heads * partial_bytes(job);
    char *memory = begin_job(worker, pieces->count / pieces->in_a_task, fixed + queries + output + codes + partials);
    if (!memory) return NULL;
    QueryScratch *scratch = (QueryScratch *)memory;
    scratch->queries = (float *)(memory + fixed);
    scratch->output = (float *)(memory + fixed + queries);
    scratch->codes = (uint8_t *)(memory + fixed + queries + output);
    scratch->partials = memory + fixed + queries + output + codes;
    return scratch;
}

INLINE void run_piece(Worker *worker, const Attention *job, const Pieces *pieces, const Piece *piece, const Piece *next,
                      QueryScratch *scratch) {
    const Span queries = span_of(job->query_spans, piece->sequence, 1);
    if (queries.start >= queries.stop) return;
    const int64_t sections = pieces->sections.count, heads = pieces->heads;
    const int64_t group = piece->sequence * pieces->groups.count + piece->group;
    HistoryMemory *shared = job->history && sections > 1 ? job->history->memory : NULL;
    char *partials = shared ? (char *)partial_at(job, shared->partials, group * sections * heads) : scratch->partials;

    attend_piece(worker, job, piece, next, heads, scratch, (char *)partial_at(job, partials, piece->section * heads));
    const int64_t done =
        shared ? __atomic_add_fetch(&shared->sections_done[group].value, 1, __ATOMIC_ACQ_REL) : piece->section + 1;
    if (done == sections) merge_sections(worker, job, pieces, piece, partials, scratch->output);
}

static void attend_one_query(const Attention *job, Worker *worker) {
    const Pieces pieces = pieces_of(job, worker->team->threads);
    QueryScratch *scratch = begin_one_query(worker, job, &pieces);
    FOR_EACH_TASK(task, worker) {
        const int64_t first = task * pieces.in_a_task;
        Piece piece = piece_at(job, &pieces, first);
        if (job->int8_cache && job->history) {
            encode_new_keys(job, &piece, pieces.in_a_task);
            /* A thread that takes a task stays until all are taken. */
            if (task == 0) job->history->memory->encoded = job->history->first + job->keys;
        }
        for (int64_t number = first; number < first + pieces.in_a_task; number++) {
            const Piece next = piece_at(job, &pieces, MIN(number + 1, pieces.count - 1));
            run_piece(worker, job, &pieces, &piece, &next, scratch);
            piece = next;
        }
    }
}
