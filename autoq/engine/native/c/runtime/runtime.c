/* The functions of the public header. This is compiled for any CPU of the platform, and loads an engine that is not. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "autoq.h"
#include "calls.h"
#include "checksum.h"
#include "file.h"
#include "generation.h"

/* A file that `is_mapped` is the model's to unmap, even if it fails to open. */
static autoq_status open_bytes(Memory file, bool is_mapped, const autoq_options *given, autoq_model **opened,
                               autoq_error *error) {
    const autoq_options options = given ? *given : (autoq_options){0};
    autoq_model *model = calloc(1, sizeof *model);
    if (!model) {
        if (is_mapped) munmap(file.start, file.bytes);
        return out_of_memory(error);
    }
    join_pool();
    if (is_mapped) model->mapping = file;
    model->threads = options.threads;
    model->limits.memory = options.memory_limit ? options.memory_limit : DEFAULT_MEMORY_LIMIT;
    autoq_status status = load_engine(options.instruction_set, &model->engine, error);
    model->info.instruction_set = model->engine.name;
    if (options.threads < 0 || options.memory_limit < 0)
        status = report(error, AUTOQ_BAD_INPUT, "threads and memory_limit must not be negative");
    if (!status) status = read_file(model, file.start, file.bytes, error);
    if (!status) status = check_examples(model, &model->forward, error);
    if (!status) status = check_examples(model, &model->generation.start, error);
    if (status) autoq_close(model);
    else *opened = model;
    return status;
}

autoq_status autoq_open_memory(const void *bytes, size_t size, const autoq_options *options, autoq_model **model,
                               autoq_error *error) {
    autoq_error unused;
    if (!error) error = &unused;
    if (model) *model = NULL;
    if (!model || !bytes || (uintptr_t)bytes % CACHE_LINE || size > INT64_MAX)
        return report(error, AUTOQ_BAD_INPUT, "it needs bytes that are aligned to 64, and a place for the model");
    return open_bytes((Memory){(char *)bytes, size}, false, options, model, error);
}

/* Returns what went wrong, or NULL. Opening must not wait, as it would for a pipe. */
static const char *map_file(const char *path, Memory *mapping) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return strerror(errno);
    struct stat facts;
    const char *fault = NULL;
    if (fstat(file, &facts)) {
        fault = strerror(errno);
    } else if (!S_ISREG(facts.st_mode)) {
        fault = "it is not a file";
    } else if (facts.st_size) {
        void *start = mmap(NULL, facts.st_size, PROT_READ, MAP_PRIVATE, file, 0);
        if (start == MAP_FAILED) fault = strerror(errno);
        else *mapping = (Memory){start, facts.st_size};
    }
    close(file);
    return fault;
}

autoq_status autoq_open(const char *path, const autoq_options *options, autoq_model **model, autoq_error *error) {
    autoq_error unused, cause;
    if (!error) error = &unused;
    if (model) *model = NULL;
    if (!model || !path) return report(error, AUTOQ_BAD_INPUT, "it needs a path, and a place for the model");
    Memory mapping = {0};
    const char *fault = map_file(path, &mapping);
    if (fault) return report(error, AUTOQ_CANNOT_READ, "cannot read %.300s: %s", path, fault);
    const autoq_status status = open_bytes(mapping, mapping.bytes > 0, options, model, &cause);
    return status ? report(error, status, "cannot open %.200s: %s", path, cause.message) : AUTOQ_OK;
}

const autoq_info *autoq_describe(const autoq_model *model) { return model ? &model->info : NULL; }

autoq_status autoq_run(autoq_model *model, const autoq_tensor *inputs, int input_count, autoq_tensor **outputs,
                       autoq_error *error) {
    autoq_error unused;
    if (!error) error = &unused;
    if (outputs) *outputs = NULL;
    if (!model || !outputs) return report(error, AUTOQ_BAD_INPUT, "it needs a model, and a place for the outputs");
    const autoq_tensor *ordered[model->info.input_count + 1];
    memset(ordered, 0, sizeof ordered);
    autoq_status status = match_inputs(&model->forward, inputs, input_count, ordered, error);
    if (status) return status;

    Caller *caller = take_caller(model);
    if (!caller) return out_of_memory(error);
    autoq_tensor *results = new_outputs(model->info.output_count);
    status = results ? call_function(model, &model->forward, caller, ordered, results, error) : out_of_memory(error);
    return_caller(model, caller);
    if (status) autoq_release(results);
    else *outputs = results;
    return status;
}

autoq_status autoq_generate(autoq_model *model, const autoq_tensor *input_ids, const autoq_tensor *attention_mask,
                            const autoq_generation *options, autoq_tensor **tokens, autoq_error *error) {
    autoq_error unused;
    if (!error) error = &unused;
    if (tokens) *tokens = NULL;
    if (!model || !input_ids || !tokens)
        return report(error, AUTOQ_BAD_INPUT, "it needs a model, input_ids, and a place for the tokens");
    if (model->info.why_no_generation)
        return report(error, AUTOQ_BAD_INPUT, "this export cannot generate: %s", model->info.why_no_generation);
    Generating generating = {.model = model, .caller = take_caller(model), .error = error};
    if (!generating.caller) return out_of_memory(error);
    if (options) generating.options = *options;
    const autoq_status status = generate(&generating, input_ids, attention_mask, tokens);
    end_generating(&generating);
    return_caller(model, generating.caller);
    return status;
}

void autoq_release(autoq_tensor *outputs) {
    if (!outputs) return;
    Outputs *results = (Outputs *)((char *)outputs - offsetof(Outputs, tensors));
    for (int64_t i = 0; i < results->count; i++) free(outputs[i].data);
    free(results);
}

void autoq_close(autoq_model *model) {
    if (!model) return;
    for (Caller *caller = model->idle_callers, *next; caller; caller = next) {
        next = caller->next;
        free_caller(model, caller);
    }
    for (Allocation *allocation = model->allocations, *next; allocation; allocation = next) {
        next = allocation->next;
        free(allocation);
    }
    if (model->mapping.start) munmap(model->mapping.start, model->mapping.bytes);
    free(model);
    leave_pool();
}
