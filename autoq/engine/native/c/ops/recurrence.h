/* An LSTM or GRU. A task takes a few sequences through all their steps, so no thread waits between steps. */
#pragma once
#include "../jobs/recurrent.h"
#include "images.h"
#include "layers.h"

enum { MOST_SEQUENCES_IN_A_TASK = 48 };

/* A task's sequences, and its scratch memory. */
typedef struct {
    int64_t first, count;
    Worker *alone; /* a team of one, which runs each step's products as jobs */
    float *products, *unprojected;
    uint8_t *codes;
} Sequences;

INLINE int64_t gates_width(const Recurrence *job) { return (job->kind == LSTM ? 4 : 3) * job->width; }

INLINE int64_t hidden_width(const Recurrence *job) {
    return job->projection.weights.data ? job->projection.weights.outputs : job->width;
}

static void step_product(const StepProduct *layer, const Sequences *task, int64_t rows, const float *x, int64_t inputs,
                         float *out) {
    float scale[MOST_SEQUENCES_IN_A_TASK];
    int32_t zero[MOST_SEQUENCES_IN_A_TASK];
    const Matrix codes = {
        .data = task->codes, .scale = scale, .zero = zero, .stride = inputs, .group = 1, .qmax = layer->qmax};
    const Normalize quantizing = {
        .rows = {.count = rows},
        .x = {.data = (float *)x, .stride = inputs},
        .width = inputs,
        .codes = {{.to = codes, .range = MEASURED, .symmetric = layer->symmetric}},
    };
    const Multiply multiplying = {
        .rows = {.count = rows},
        .x = codes,
        .channels = inputs,
        .weights = layer->weights,
        .then = {.scale = layer->scale, .bias = layer->bias, .out = {.data = out, .stride = layer->weights.outputs}},
    };
    normalize(&quantizing, task->alone);
    if (wait_for_tasks(task->alone)) multiply_on_tile(&multiplying, task->alone);
}

INLINE Floats logistic(Floats x) { return 1.f / one_plus_power(x * -LOG2_E); }

INLINE void lstm_cell(int64_t width, const float *of_input, const float *of_state, float *cell, float *hidden) {
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        Floats gate[4];
        UNROLLED(g, 4) gate[g] = load_some(of_input + g * width + i, left) + load_some(of_state + g * width + i, left);
        const Floats kept = logistic(gate[1]) * load_some(cell + i, left);
        const Floats value = kept + logistic(gate[0]) * hyperbolic_tangent(gate[2]);
        store_some(cell + i, value, left);
        store_some(hidden + i, logistic(gate[3]) * hyperbolic_tangent(value), left);
    }
}

INLINE void gru_cell(int64_t width, const float *of_input, const float *of_state, float *hidden) {
    for (int64_t i = 0; i < width; i += LANES) {
        const int64_t left = width - i;
        Floats input[3], state[3];
        UNROLLED(g, 3) {
            input[g] = load_some(of_input + g * width + i, left);
            state[g] = load_some(of_state + g * width + i, left);
        }
        const Floats fresh = hyperbolic_tangent(input[2] + logistic(input[0] + state[0]) * state[2]);
        const Floats keep = logistic(input[1] + state[1]);
        store_some(hidden + i, fresh + keep * (load_some(hidden + i, left) - fresh), left);
    }
}

/* Takes the task's first `live` sequences through one step, whose rows are `row`, `row` + `apart` and so on. */
NOINLINE void take_step(const Recurrence *job, const Sequences *task, int64_t live, int64_t row, int64_t apart) {
    const int64_t width = job->width, gates = gates_width(job), state_width = hidden_width(job);
    const bool projects = job->projection.weights.data;
    float *hidden = job->hidden + task->first * state_width;
    step_product(&job->recurrent, task, live, hidden, state_width, task->products);
    for (int64_t s = 0; s < live; s++) {
        const float *of_input = job->gates + (row + s * apart) * gates, *of_state = task->products + s * gates;
        float *to = (projects ? task->unprojected : hidden) + s * width;
        if (job->kind == LSTM) lstm_cell(width, of_input, of_state, job->cell + (task->first + s) * width, to);
        else gru_cell(width, of_input, of_state, to);
    }
    if (projects) step_product(&job->projection, task, live, task->unprojected, width, hidden);
    for (int64_t s = 0; s < live; s++)
        memcpy(job->out + (row + s * apart) * state_width, hidden + s * state_width, state_width * sizeof(float));
}

INLINE void start_state(float *state, const float *given, const Sequences *task, int64_t width) {
    const int64_t start = task->first * width, bytes = task->count * width * sizeof(float);
    if (given) memcpy(state + start, given + start, bytes);
    else memset(state + start, 0, bytes);
}

static void take_all_steps(const Recurrence *job, const Sequences *task) {
    start_state(job->hidden, job->first_hidden, task, hidden_width(job));
    if (job->kind == LSTM) start_state(job->cell, job->first_cell, task, job->width);

    int64_t packed_row = 0;
    if (job->live && job->reverse)
        for (int64_t step = 0; step < job->steps; step++) packed_row += job->live[step];
    for (int64_t taken = 0; taken < job->steps && wait_for_tasks(task->alone); taken++) {
        const int64_t step = job->reverse ? job->steps - 1 - taken : taken;
        if (!job->live) {
            const int64_t row = step * job->step_rows + task->first * job->sequence_rows;
            take_step(job, task, task->count, row, job->sequence_rows);
            continue;
        }
        if (job->reverse) packed_row -= job->live[step];
        const int64_t live = MIN(task->count, job->live[step] - task->first);
        if (live > 0) take_step(job, task, live, packed_row + task->first, 1);
        if (!job->reverse) packed_row += job->live[step];
    }
}

static void recurrence(const Recurrence *job, Worker *worker) {
    if (job->sequences == 0) return;
    const int64_t in_a_task = MIN(divide_up(job->sequences, worker->team->threads), MOST_SEQUENCES_IN_A_TASK);
    const int64_t products = in_a_task * gates_width(job), unprojected = in_a_task * job->width;
    const int64_t codes = in_a_task * MAX(job->width, hidden_width(job));
    const int64_t bytes = (products + unprojected) * sizeof(float) + codes;
    float *memory = begin_job(worker, divide_up(job->sequences, in_a_task), bytes);
    FOR_EACH_TASK(number, worker) {
        Counter queue = {0};
        Team team = {.queues = &queue, .threads = 1};
        Worker alone = {.team = &team};
        const Sequences task = {
            .first = number * in_a_task,
            .count = MIN(in_a_task, job->sequences - number * in_a_task),
            .alone = &alone,
            .products = memory,
            .unprojected = memory + products,
            .codes = (uint8_t *)(memory + products + unprojected),
        };
        take_all_steps(job, &task);
        free(alone.scratch);
        if (read_counter(&team.status)) fail(worker, read_counter(&team.status));
    }
}
