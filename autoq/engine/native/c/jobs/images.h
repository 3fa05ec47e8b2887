/* The jobs that normalize, quantize and sum rows of channels. */
#pragma once
#include "parts.h"

/* Normalizes each row, or not, and writes it as floats and as codes. A row's range may be given, measured and used at
 * once, or only noted in `data`, as two floats for Fit. `activation` and `out` need a `kind`. */
ENUM(Norm, NO_NORM, LAYER_NORM, RMS_NORM, BATCH_NORM)
ENUM(Range, GIVEN, MEASURED, NOTED)
STRUCT(Quantization, Matrix to; Range range; int64_t symmetric;)
STRUCT(Normalize,
       Rows rows;
       Matrix x;
       int64_t width;
       Norm kind;
       BatchNorm norm;
       Activation activation;
       float *out;
       Quantization codes[3];)

/* Finds the scale and zero of each group of rows in `to`, from the ranges that Normalize noted. */
STRUCT(Fit, const float *ranges; int64_t rows, symmetric; Matrix to;)

/* Over the middle axis of [outer][count][width]. */
STRUCT(Sum, const float *x; int64_t outer, outer_stride, count, stride, width, averages; float *out;)

#define IMAGE_JOBS(JOB) JOB(Normalize, normalize) JOB(Fit, fit_groups) JOB(Sum, sum)
