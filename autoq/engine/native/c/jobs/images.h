/* The jobs that normalize, quantize, sum and resample rows of channels. */
#pragma once
#include "parts.h"

/* Normalizes each row, or not, and writes it as floats and as codes. A row's range may be given, measured and used at
 * once, or only noted in `data`, as two floats for Fit. `activation` and `out` need a `kind`.
 * With a `rotation`, each block of that many columns is multiplied by a Hadamard matrix, after its factors, which may
 * then be negative. It is a power of two from 16 that divides the width. */
ENUM(Norm, NO_NORM, LAYER_NORM, RMS_NORM)
ENUM(Range, GIVEN, MEASURED, NOTED)
STRUCT(Quantization, Matrix to; Range range; int64_t symmetric, rotation;)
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

/* Over the middle axis of [outer][count][width]. Given `sections`, it takes two jobs: one without `out` leaves there
 * the sums of each 128 rows, as [outer][sections][width], and the next adds those up. The result is the same. */
STRUCT(Sum, const float *x; int64_t outer, outer_stride, count, stride, width, averages; float *sections, *out;)

/* All the places of one result. */
STRUCT(Stores, Store each[5];)

/* activation((x - centre) * gain + shift + other), for floats with a row for each pixel. Any term may be missing.
 * Given a batch norm's `variance`, the gain is first divided by sqrt(variance + eps). */
STRUCT(ByChannel, const float *data; int64_t image_stride;)
STRUCT(Affine,
       int64_t images, pixels, width;
       Matrix x;
       ByChannel centre, gain, shift, variance;
       double eps;
       Matrix other;
       Activation activation;
       Stores stores;)

/* A group norm's statistics, in two jobs. The first measures each channel in each `section` pixels of an image, and
 * fills `moments`, of [images][sections][3][width]. The second makes of them an Affine's centre and gain. */
STRUCT(Moments, int64_t images, pixels, width, section; Matrix x; float *moments;)
STRUCT(FitGroups,
       int64_t images, pixels, width, section, groups;
       const float *moments, *weight;
       double eps;
       float *centre, *gain;)

/* A pool, an interpolation or a padding, over the last `dims` of three axes. The others have the size 1.
 * A window has a `kernel`, `stride` and `dilation`, and like a padding starts `before` the input. Bins are an adaptive
 * pool's. An interpolation's `scale` is the factor that was asked for, or 0. An output with no input gets `fill`.
 * If `x` holds codes, the greatest of an output's inputs goes as it is to the first store. */
ENUM(Sampling,
     BY_WINDOW, BY_BINS, BY_NEAREST, BY_NEAREST_EXACT, BY_LINEAR, BY_CUBIC,
     PAD_CONSTANT, PAD_REFLECT, PAD_REPLICATE, PAD_CIRCULAR)
STRUCT(SampledAxis, int64_t input, output, kernel, stride, dilation, before; double scale;)
STRUCT(Resample,
       int64_t images, channels, dims;
       SampledAxis axes[3];
       Sampling sampling;
       int64_t takes_maximum, aligns_corners, counts_padding, divisor;
       double fill;
       Matrix x;
       Stores stores;)

/* From floats of [images][channels][pixels] to codes of [images][pixels][channels], with one scale and one zero. */
STRUCT(QuantizePlanes, const float *x; int64_t images, channels, pixels, image_stride, plane_stride; Matrix to;)

#define IMAGE_JOBS(JOB)                                                                                  \
    JOB(Normalize, normalize) JOB(Fit, fit_groups) JOB(Sum, sum) JOB(Affine, affine)                     \
    JOB(Moments, measure_moments) JOB(FitGroups, fit_group_norm) JOB(Resample, resample)                 \
    JOB(QuantizePlanes, quantize_planes)
