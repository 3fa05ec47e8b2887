/* The check of the job in jobs/recurrent.h. check.h says how it is written. */
#pragma once
#include "packed.h"

static void check_step_product(Check *check, const StepProduct *layer, int64_t inputs, int64_t outputs) {
    REQUIRE(layer->weights.outputs == outputs && layer->qmax <= 255);
    check_packed(check, &layer->weights, inputs);
    MAY_READ(layer->scale, sizeof(float), {outputs, 1});
    MAY_READ(layer->bias, sizeof(float), {outputs, 1});
}

static void check_recurrence(Check *check, const Recurrence *job) {
    const int64_t steps = job->steps, sequences = job->sequences, width = job->width;
    const int64_t gates = gates_width(job), hidden = hidden_width(job);
    REQUIRE(job->kind == LSTM || (job->kind == GRU && !job->projection.weights.data));
    check_step_product(check, &job->recurrent, hidden, gates);
    if (job->projection.weights.data) check_step_product(check, &job->projection, width, hidden);
    MAY_READ(job->first_hidden, sizeof(float), {sequences, hidden}, {hidden, 1});
    WRITES(job->hidden, sizeof(float), {sequences, hidden}, {hidden, 1});
    if (job->kind == LSTM) {
        MAY_READ(job->first_cell, sizeof(float), {sequences, width}, {width, 1});
        WRITES(job->cell, sizeof(float), {sequences, width}, {width, 1});
    }
    if (job->live) { /* its values decide the rows, so a program from a file cannot have it */
        REQUIRE(check->limits->trusts_inputs);
        READS(job->live, sizeof(int64_t), {steps, 1});
        READS(job->gates, sizeof(float), {steps, gates}, {gates, 1});
        WRITES(job->out, sizeof(float), {steps, hidden}, {hidden, 1});
        return;
    }
    READS(job->gates, sizeof(float), {steps, times(job->step_rows, gates)},
          {sequences, times(job->sequence_rows, gates)}, {gates, 1});
    WRITES(job->out, sizeof(float), {steps, times(job->step_rows, hidden)},
           {sequences, times(job->sequence_rows, hidden)}, {hidden, 1});
}
