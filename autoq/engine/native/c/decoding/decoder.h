/* Generates tokens without a return to the caller.
 *
 * A step is a program from the tokens so far and a state to logits and the next state. The state is a list of tensors:
 * caches, masks, positions, an encoder's output. A decoder holds it between steps, which may be of different programs.
 *
 * A step is described by words, which are not trusted: a Step, and then in this order
 *   Carry[states]
 *   SymbolSource[the program's symbols]
 *   AttentionLink[links]
 * They name sizes and regions by their numbers in the program's block.
 */
#pragma once
#include "../choice/chooser.h"
#include "../program.h"

enum { STATE_AXES = 8, MOST_STATES = 1 << 12 };
enum { ROW_AXIS = 0, TOKEN_AXIS = 2 }; /* of a cache, which is [rows][heads][tokens][width] */

/* `bytes` may be read from `data` on, and with `may_grow` those after its last value may be written. A counter has a
 * shape alone, and no bytes. The strides count items. */
typedef struct {
    char *data;
    int64_t bytes, item_bytes, rank, shape[STATE_AXES], strides[STATE_AXES], may_grow;
} StateTensor;

/* With NO_REGION, the program neither reads nor writes its values. */
STRUCT(StepView, int64_t region, offset, shape[8], strides[8];)

/* An EXTENDED tensor is a cache: it gets one more token, and may lose its first ones. Where its strides stay the
 * same, its output's region starts with the very bytes of its input's, and so it can grow in place. */
ENUM(Change, UNCHANGED, REPLACED, EXTENDED)
STRUCT(Carry, StepView before, after; Change change; int64_t item_bytes, rank;)

STRUCT(SymbolSource, int64_t state, axis;)

/* The Attention job at this word reads the state `keys` with its new token, or a state that is UNCHANGED. */
STRUCT(AttentionLink, int64_t word, keys;)

/* The logits are [rows][vocabulary]. With `serves_beams`, only linked jobs read the caches, and nothing else in the
 * state depends on the tokens. Beams then share the caches, and no row is ever moved. */
STRUCT(Step, int64_t states, links, serves_beams; StepView logits;)

/* A program, for one caller at a time. The words must stay as they are, at their address, while the decoder lives. */
typedef struct {
    Instance *instance;
    Binding *binding;
    const int64_t *words;
    int64_t word_count;
    const CheckLimits *limits; /* NULL for a program that is trusted. Any other is checked before each step. */
    int64_t threads;
    Parallel *parallel;
    ThreadNumber *thread_number;
} StepProgram;

/* They are valid until the next step. */
typedef struct {
    const float *data;
    int64_t rows, vocabulary, stride;
} Logits;

typedef struct Decoder Decoder;

/* It borrows the tensors' memory, and never changes their values. state[0] stands for the tokens, and is ignored.
 * With beams, each row must hold the state of the beam that it continues. */
EXPORT int64_t new_decoder(const StateTensor *state, int64_t count, Decoder **decoder, char reason[REASON_BYTES]);
EXPORT int64_t free_decoder(Decoder *decoder);

/* Runs one step on `length` tokens in each of `rows` contiguous rows. Returns OTHER_BRANCH if the program is not the
 * one for this state. After any failure the state is as it was. */
EXPORT int64_t decode_step(Decoder *decoder, const StepProgram *program, const int64_t *tokens, int64_t rows,
                         int64_t length, Logits *logits, char reason[REASON_BYTES]);

/* Takes a step and has the chooser choose, until that is finished or `most_steps` are taken. Fails as `decode_step`
 * does, or as the chooser does after a step. NOT_FINITE then comes with a `reason`, and the decoder cannot go on. */
EXPORT int64_t decode(Decoder *decoder, const StepProgram *program, Chooser *chooser, int64_t most_steps,
                      char reason[REASON_BYTES]);

/* Says how each tensor lies now. Where beams share a cache, only `read_state` gives each row's own values. */
EXPORT int64_t describe_state(const Decoder *decoder, StateTensor *state);

/* Copies one tensor into memory that has its shape and strides. */
EXPORT int64_t read_state(const Decoder *decoder, int64_t number, char *to);
