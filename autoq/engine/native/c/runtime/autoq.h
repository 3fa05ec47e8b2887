/* Runs a model that autoq has exported.
 *
 *     autoq_model *model;
 *     autoq_error error;
 *     if (autoq_open("model.autoq", NULL, &model, &error)) fail(error.message);
 *     autoq_tensor x = {.type = AUTOQ_FLOAT32, .rank = 2, .shape = {1, 4}, .data = values}, *outputs;
 *     if (autoq_run(model, &x, 1, &outputs, &error)) fail(error.message);
 *     ...
 *     autoq_release(outputs);
 *     autoq_close(model);
 *
 * Link with -lautoq, and keep the other libraries of its folder beside it. Any number of threads may run one model at
 * once, and a model stays usable in a forked process.
 */
#ifndef AUTOQ_H
#define AUTOQ_H
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum {
    AUTOQ_OK,
    AUTOQ_CANNOT_READ, /* the file cannot be opened or mapped */
    AUTOQ_BAD_FILE,    /* it is damaged, no model, or one for another runtime */
    AUTOQ_UNSUPPORTED, /* no library runs on this CPU */
    AUTOQ_BAD_INPUT,   /* an argument, or an input's name, type, shape or values */
    AUTOQ_TOO_LARGE,   /* past a limit on sizes */
    AUTOQ_NO_MEMORY
} autoq_status;

/* Each function that takes one fills it in when it fails. It may be NULL. */
typedef struct {
    autoq_status status;
    char message[508];
} autoq_error;

typedef enum { AUTOQ_FLOAT32, AUTOQ_INT64, AUTOQ_INT32, AUTOQ_BOOL, AUTOQ_UINT8, AUTOQ_INT8 } autoq_type;

#define AUTOQ_MOST_AXES 8

/* The values are in row-major order, with no gaps. A boolean is a byte that is 0 or 1. */
typedef struct {
    const char *name;
    autoq_type type;
    int rank;
    int64_t shape[AUTOQ_MOST_AXES];
    void *data;
} autoq_tensor;

/* Zero stands for each one's default. */
typedef struct {
    int threads;                 /* for each call, at most and by default the CPUs that affinity and quota allow */
    int64_t memory_limit;        /* the bytes that one call's results, final and intermediate, may take; 16 GiB */
    const char *instruction_set; /* such as "avx2"; the fastest that this CPU has */
} autoq_options;

/* The inputs and outputs have no data, and a size of -1 where it varies. */
typedef struct {
    int input_count, output_count;
    const autoq_tensor *inputs, *outputs;
    const char *instruction_set;
    int shares_weights; /* 0 if they had to be packed anew for that set, in this process's own memory */
    const char *notes;  /* what the export says of itself */
    const char *why_no_generation; /* NULL if it generates */
} autoq_info;

/* Zero stands for each one's default. Tokens are drawn at random if `temperature`, `top_k` or `top_p` is set. */
typedef struct {
    int64_t max_new_tokens; /* as the model's generation config says */
    int64_t min_new_tokens; /* before which no row ends, besides any least length of that config's */
    int num_beams;          /* as the model's generation config says; 1 when tokens are drawn */
    double temperature;     /* 1 when tokens are drawn */
    int64_t top_k;          /* only this many of the likeliest tokens are drawn; all */
    double top_p;           /* and of those, only the fewest whose probabilities reach this; 1 */
    uint64_t seed;          /* the same seed draws the same tokens */
} autoq_generation;

typedef struct autoq_model autoq_model;

/* Maps and checks the file, which must not be changed in place while it is open. `options` may be NULL. */
autoq_status autoq_open(const char *path, const autoq_options *options, autoq_model **model, autoq_error *error);

/* The same for a file's bytes, which must be aligned to 64 and outlive the model. */
autoq_status autoq_open_memory(const void *bytes, size_t size, const autoq_options *options, autoq_model **model,
                               autoq_error *error);

/* It lasts until the model is closed. */
const autoq_info *autoq_describe(const autoq_model *model);

/* An input without a name is the model's input of its place. The inputs are only read.
 * On success `*outputs` is an array of all the model's outputs, whose names last until the model is closed. */
autoq_status autoq_run(autoq_model *model, const autoq_tensor *inputs, int input_count, autoq_tensor **outputs,
                       autoq_error *error);

/* Continues each row of `input_ids`, or answers it if the model has an encoder. The ids and the mask are int64 of one
 * shape, [rows, tokens], and prompts that are continued have their padding on the left. The mask and `options` may be
 * NULL. On success `*tokens` is one int64 tensor as transformers gives it: each row has its prompt or the decoder's
 * first token, then the new tokens, and then padding if it has ended before another. */
autoq_status autoq_generate(autoq_model *model, const autoq_tensor *input_ids, const autoq_tensor *attention_mask,
                            const autoq_generation *options, autoq_tensor **tokens, autoq_error *error);

/* Frees the outputs of one run or generation, before or after their model is closed. */
void autoq_release(autoq_tensor *outputs);

/* No run or generation of it may be in progress. The threads end with the last model. */
void autoq_close(autoq_model *model);

/* The CRC-32C that the file uses, of `bytes` after others whose checksum was `so_far`; at first that is 0. */
uint32_t autoq_checksum(uint32_t so_far, const void *bytes, size_t size);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
