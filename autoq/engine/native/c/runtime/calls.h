/* One call of a function: its programs are tried in turn, until one has guards that hold. */
#pragma once
#include "tensors.h"

enum {
    CHECKED_SIZES = 256,          /* how many sets of symbols a program remembers as checked */
    MOST_KEPT_ARENA = 256 << 20,  /* between calls, since fresh pages are slow */
    HUGE_ARENA = 4 << 20,         /* from which it asks for huge pages */
};

typedef struct {
    Instance *instance;
    Binding *binding;
    int64_t *checked; /* [CHECKED_SIZES][1 + symbols], by their hash: 1 and the symbols, or zeros */
} BoundBranch;

/* What one call at a time needs, kept for the next. */
struct Caller {
    Caller *next;
    char *arena;
    int64_t arena_bytes;
    BoundBranch branches[];
};

typedef struct {
    int64_t count;
    autoq_tensor tensors[];
} Outputs;

/* What stopped an attempt. A later one says more about what the caller must change. */
typedef enum { STOPPED_BY_SHAPES, STOPPED_BY_BRANCH, STOPPED_BY_VALUES } Obstacle;

/* One attempt with one program. */
typedef struct {
    autoq_model *model;
    const Function *function;
    Caller *caller;
    const Branch *branch;
    BoundBranch *bound;
    const autoq_tensor **inputs;
    autoq_error *error;
    char **addresses; /* the arena's, the inputs' and the outputs' */
    char **owned;     /* those among them that the attempt has allocated, and not given to an output */
    Obstacle obstacle;
} Attempt;

/* Tensors with no data yet, for `autoq_release`; or NULL. */
static autoq_tensor *new_outputs(int64_t count) {
    Outputs *outputs = calloc(1, sizeof(Outputs) + count * sizeof(autoq_tensor));
    if (!outputs) return NULL;
    outputs->count = count;
    return outputs->tensors;
}

static void free_caller(const autoq_model *model, Caller *caller) {
    for (BoundBranch *bound = caller->branches; bound < caller->branches + model->branch_count; bound++) {
        model->engine.free_instance(bound->instance);
        free(bound->binding);
        free(bound->checked);
    }
    free(caller->arena);
    free(caller);
}

static Caller *take_caller(autoq_model *model) {
    lock_pool();
    Caller *caller = model->idle_callers;
    if (caller) model->idle_callers = caller->next;
    unlock_pool();
    return caller ? caller : calloc(1, sizeof(Caller) + model->branch_count * sizeof(BoundBranch));
}

static void return_caller(autoq_model *model, Caller *caller) {
    if (caller->arena_bytes > MOST_KEPT_ARENA) {
        free(caller->arena);
        caller->arena = NULL;
        caller->arena_bytes = 0;
    }
    lock_pool();
    caller->next = model->idle_callers;
    model->idle_callers = caller;
    unlock_pool();
}

/* Only memory can be lacking, since the block was accepted when the file was read. */
static bool instantiate(const Engine *engine, const Branch *branch, BoundBranch *bound) {
    char reason[REASON_BYTES];
    if (!bound->instance)
        engine->new_instance(branch->block, branch->words, branch->weights, branch->counts.weights, &bound->instance,
                             reason);
    if (!bound->binding) bound->binding = calloc(1, sizeof(Binding) + size_count(branch) * sizeof(int64_t));
    if (!bound->checked) bound->checked = calloc(CHECKED_SIZES * (1 + branch->counts.symbols), sizeof(int64_t));
    return bound->instance && bound->binding && bound->checked;
}

/* An input that is not flat is copied to its buffer, and any output may be copied from its own. */
static autoq_status check_views(const Attempt *attempt, int64_t memory_limit) {
    const Function *function = attempt->function;
    const Branch *branch = attempt->branch;
    int64_t copied = 0;
    for (int i = 0; i < function->input_count + function->output_count; i++) {
        const int output = i - function->input_count;
        const StoredView *view = output < 0 ? branch->inputs + i : branch->outputs + output;
        const autoq_tensor *tensor = output < 0 ? function->inputs + i : function->outputs + output;
        if (view->region == NO_REGION) continue;
        const Layout layout = layout_of(view, tensor, attempt->bound->binding->sizes);
        const int64_t bytes = attempt->model->engine.region_bytes(attempt->bound->instance, view->region);
        if (layout.values >= 0 && !stays_within(&layout, bytes))
            return report(attempt->error, AUTOQ_BAD_FILE, "the file is damaged: \"%s\" reaches outside its buffer",
                          tensor->name);
        if (output >= 0) copied += layout.values * layout.item_bytes;
        else if (layout.values >= 0 && !is_flat(&layout, bytes)) copied += bytes;
        if (layout.values < 0 || copied > memory_limit)
            return report(attempt->error, AUTOQ_TOO_LARGE, "the sizes are past a limit: \"%s\" has the shape %s",
                          tensor->name, shape_text(layout.shape, layout.rank).text);
    }
    return AUTOQ_OK;
}

/* For the Status of a check that has failed. */
static autoq_status report_check(autoq_error *error, int64_t status, const char *reason) {
    switch (status) {
        case NO_MEMORY: return out_of_memory(error);
        case TOO_LARGE: return report(error, AUTOQ_TOO_LARGE, "the sizes are past a limit: %s", reason);
        default: return report(error, AUTOQ_BAD_FILE, "the file is damaged: %s", reason);
    }
}

/* For the sizes that are bound. */
static autoq_status check_program(const Attempt *attempt, const CheckLimits *limits) {
    const BoundBranch *bound = attempt->bound;
    char reason[REASON_BYTES];
    const int64_t status = attempt->model->engine.check_instance(bound->instance, bound->binding, limits, reason);
    return status ? report_check(attempt->error, status, reason) : check_views(attempt, limits->memory);
}

static autoq_status check_unless_checked(const Attempt *attempt) {
    const int64_t *symbols = attempt->bound->binding->sizes + 1, count = attempt->branch->counts.symbols;
    const size_t bytes = count * sizeof(int64_t);
    int64_t *entry = attempt->bound->checked + autoq_checksum(0, symbols, bytes) % CHECKED_SIZES * (1 + count);
    if (entry[0] && !memcmp(entry + 1, symbols, bytes)) return AUTOQ_OK;
    const autoq_status status = check_program(attempt, &attempt->model->limits);
    if (status) return status;
    entry[0] = 1;
    memcpy(entry + 1, symbols, bytes);
    return AUTOQ_OK;
}

/* Each program at the sizes that it was made for, so that a fault shows when the file is opened. */
static autoq_status check_examples(autoq_model *model, const Function *function, autoq_error *error) {
    const CheckLimits limits = {.memory = MAX(model->limits.memory, DEFAULT_MEMORY_LIMIT)};
    Caller *caller = take_caller(model);
    if (!caller) return out_of_memory(error);
    autoq_status status = AUTOQ_OK;
    for (int64_t number = 0; number < function->branch_count && !status; number++) {
        const Branch *branch = model->branches + function->first_branch + number;
        BoundBranch *bound = caller->branches + function->first_branch + number;
        if (!instantiate(&model->engine, branch, bound)) {
            status = out_of_memory(error);
            break;
        }
        for (int64_t i = 0; i < branch->counts.symbols; i++) bound->binding->sizes[1 + i] = branch->symbols[i].example;
        const Attempt attempt = {
            .model = model, .function = function, .branch = branch, .bound = bound, .error = error};
        if (model->engine.bind_sizes(bound->instance, bound->binding))
            status = report(error, AUTOQ_BAD_FILE, "the file is damaged: a program does not take its own example");
        else status = check_program(&attempt, &limits);
    }
    return_caller(model, caller);
    return status;
}

static autoq_status refuse_shapes(const Attempt *attempt, const char *need) {
    const Function *function = attempt->function;
    autoq_error *error = attempt->error;
    report(error, AUTOQ_BAD_INPUT, "the model needs %s, and was given", need);
    for (int i = 0; i < function->input_count; i++) {
        const size_t length = strlen(error->message);
        snprintf(error->message + length, sizeof error->message - length, "%s %s %s", i ? "," : "",
                 function->inputs[i].name, shape_text(attempt->inputs[i]->shape, attempt->inputs[i]->rank).text);
    }
    return AUTOQ_BAD_INPUT;
}

static autoq_status bind_inputs(const Attempt *attempt) {
    const Function *function = attempt->function;
    const Branch *branch = attempt->branch;
    Binding *binding = attempt->bound->binding;
    for (int64_t i = 0; i < branch->counts.symbols; i++)
        binding->sizes[1 + i] = attempt->inputs[branch->symbols[i].input]->shape[branch->symbols[i].axis];
    const int64_t status = attempt->model->engine.bind_sizes(attempt->bound->instance, binding);
    if (status == TOO_LARGE) return report(attempt->error, AUTOQ_TOO_LARGE, "the inputs are too large for any memory");
    if (status && binding->failed_guard < 0) return refuse_shapes(attempt, "larger inputs");
    if (status) return refuse_shapes(attempt, branch->guard_texts[binding->failed_guard]);

    for (int i = 0; i < function->input_count; i++) {
        const autoq_tensor *input = attempt->inputs[i];
        const Layout layout = layout_of(branch->inputs + i, input, binding->sizes);
        if (memcmp(layout.shape, input->shape, input->rank * sizeof(int64_t)))
            return report(attempt->error, AUTOQ_BAD_INPUT, "the input \"%s\" has the shape %s, and the model needs %s",
                          function->inputs[i].name, shape_text(input->shape, input->rank).text,
                          shape_text(layout.shape, layout.rank).text);
    }
    return AUTOQ_OK;
}

/* Memory starts as zeros, so that no file can show what the process had in it. */
static autoq_status provide_memory(const Attempt *attempt) {
    const autoq_model *model = attempt->model;
    const Branch *branch = attempt->branch;
    const Binding *binding = attempt->bound->binding;
    Caller *caller = attempt->caller;
    if (!caller->arena || caller->arena_bytes < binding->arena_bytes) {
        free(caller->arena);
        caller->arena_bytes = binding->arena_bytes;
        caller->arena = calloc(caller->arena_bytes + CACHE_LINE, 1);
        if (!caller->arena) return out_of_memory(attempt->error);
        if (caller->arena_bytes >= HUGE_ARENA) model->engine.prefer_huge_pages(caller->arena, caller->arena_bytes);
    }
    attempt->addresses[0] = aligned_up(caller->arena);

    for (int64_t i = 0; i < branch->counts.inputs + branch->counts.outputs; i++) {
        const int64_t bytes = model->engine.region_bytes(attempt->bound->instance, first_input_region(branch) + i);
        const autoq_tensor *input = i < branch->counts.inputs ? attempt->inputs[i] : NULL;
        const Layout layout = input ? layout_of(branch->inputs + i, input, binding->sizes) : (Layout){0};
        if (layout.values && is_flat(&layout, bytes)) {
            attempt->addresses[1 + i] = input->data;
            continue;
        }
        attempt->addresses[1 + i] = attempt->owned[1 + i] = calloc(MAX(bytes, 1), 1);
        if (!attempt->owned[1 + i]) return out_of_memory(attempt->error);
        const Layout dense = row_major(layout);
        if (input) copy_values(model, input->data, &dense, attempt->owned[1 + i], &layout);
    }
    return AUTOQ_OK;
}

static autoq_status run_program(Attempt *attempt) {
    const autoq_model *model = attempt->model;
    const BoundBranch *bound = attempt->bound;
    const int threads = threads_for_work(model, bound->binding->work);
    attempt->obstacle = STOPPED_BY_VALUES;
    const char *why;
    switch (model->engine.run_instance(bound->instance, bound->binding, attempt->addresses, threads, run_with_crew,
                                       own_seat, NULL)) {
        case DONE: return AUTOQ_OK;
        case NO_MEMORY: return out_of_memory(attempt->error);
        case NOT_FINITE:
            why = "the inputs hold NaN or infinity, or lead to one, where the model quantizes or takes a variance";
            break;
        case BAD_INDEX: why = "an index, such as a token's id or its position, is out of range"; break;
        default:
            why = "the inputs' values lead the model to a branch that the export's data did not take";
            attempt->obstacle = STOPPED_BY_BRANCH;
    }
    return report(attempt->error, AUTOQ_BAD_INPUT, "%s", why);
}

/* An output that is a whole buffer takes that over. */
static autoq_status collect_outputs(const Attempt *attempt, autoq_tensor *outputs) {
    const autoq_model *model = attempt->model;
    const Branch *branch = attempt->branch;
    for (int i = 0; i < attempt->function->output_count; i++) {
        const StoredView *view = branch->outputs + i;
        autoq_tensor *output = outputs + i;
        free(output->data);
        *output = attempt->function->outputs[i];
        const Layout layout = layout_of(view, output, attempt->bound->binding->sizes);
        memcpy(output->shape, layout.shape, sizeof layout.shape);
        if (view->region == NO_REGION) continue;
        const int64_t place = 1 + view->region - first_input_region(branch);
        const int64_t bytes = model->engine.region_bytes(attempt->bound->instance, view->region);
        if (place > 0 && attempt->owned[place] && is_flat(&layout, bytes)) {
            output->data = attempt->owned[place];
            attempt->owned[place] = NULL;
            continue;
        }
        output->data = malloc(MAX(layout.values * layout.item_bytes, 1));
        if (!output->data) return out_of_memory(attempt->error);
        const Layout dense = row_major(layout);
        const int64_t weight = view->region - FIRST_WEIGHT_REGION;
        const char *from = place > 0 ? attempt->addresses[place] : branch->weights[weight].start;
        copy_values(model, from, &layout, output->data, &dense);
    }
    return AUTOQ_OK;
}

static autoq_status try_branch(Attempt *attempt, autoq_tensor *outputs) {
    if (!instantiate(&attempt->model->engine, attempt->branch, attempt->bound)) return out_of_memory(attempt->error);
    autoq_status status = bind_inputs(attempt);
    if (!status) status = check_unless_checked(attempt);
    if (status) return status;

    const int64_t count = 1 + attempt->branch->counts.inputs + attempt->branch->counts.outputs;
    attempt->addresses = calloc(2 * count, sizeof(char *));
    if (!attempt->addresses) return out_of_memory(attempt->error);
    attempt->owned = attempt->addresses + count;
    status = provide_memory(attempt);
    if (!status) status = run_program(attempt);
    if (!status) status = collect_outputs(attempt, outputs);
    for (int64_t i = 0; i < count; i++) free(attempt->owned[i]);
    free(attempt->addresses);
    return status;
}

/* If no program takes the inputs, the error is that of the first among those which got furthest. */
static autoq_status call_function(autoq_model *model, const Function *function, Caller *caller,
                                  const autoq_tensor **inputs, autoq_tensor *outputs, autoq_error *error) {
    autoq_status status = AUTOQ_BAD_INPUT;
    Obstacle furthest = STOPPED_BY_SHAPES;
    for (int64_t number = 0; number < function->branch_count && status == AUTOQ_BAD_INPUT; number++) {
        autoq_error own;
        Attempt attempt = {
            .model = model,
            .function = function,
            .caller = caller,
            .branch = model->branches + function->first_branch + number,
            .bound = caller->branches + function->first_branch + number,
            .inputs = inputs,
            .error = &own,
        };
        status = try_branch(&attempt, outputs);
        const bool says_most = status != AUTOQ_BAD_INPUT || number == 0 || attempt.obstacle > furthest;
        if (status && says_most) *error = own;
        furthest = MAX(furthest, attempt.obstacle);
    }
    if (status == AUTOQ_BAD_INPUT && furthest == STOPPED_BY_SHAPES && function->branch_count > 1) {
        const size_t length = strlen(error->message);
        snprintf(error->message + length, sizeof error->message - length,
                 ". That is for the first of its %d programs, and no other takes these shapes; README.md lists them",
                 (int)function->branch_count);
    }
    return status;
}
