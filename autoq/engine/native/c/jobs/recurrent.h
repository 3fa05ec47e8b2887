/* The job that steps an LSTM or a GRU through time. */
#pragma once
#include "parts.h"

/* A linear layer in integers, whose input is quantized a row at a time. */
STRUCT(StepProduct, Packed weights; const float *scale, *bias; int64_t qmax, symmetric;)

/* One direction of one layer, with the gates in torch's order.
 *
 * `gates` has the input's share of the gates, and `out` gets the hidden state: each a row for each step of each sequence.
 * That row is step * `step_rows` + sequence * `sequence_rows`. Given `live`, the rows are packed instead: each step has
 * rows for its first live[step] sequences, after those of the step before.
 *
 * The cell has `width` values. So has the hidden state, unless there is a `projection`.
 * A state has a row for each sequence, and a first state that is not given is zero. A GRU has no cell. */
ENUM(Cell, LSTM, GRU)
STRUCT(Recurrence,
       Cell kind;
       int64_t steps, sequences, width, reverse, step_rows, sequence_rows;
       const int64_t *live;
       StepProduct recurrent, projection;
       const float *gates, *first_hidden, *first_cell;
       float *out, *hidden, *cell;)

#define RECURRENT_JOBS(JOB) JOB(Recurrence, recurrence)
