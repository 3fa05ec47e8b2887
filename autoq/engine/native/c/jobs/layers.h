/* The jobs that multiply by weights or slide a window. */
#pragma once
#include "parts.h"

/* A linear layer or a convolution. In integers there is at least one input, and 255 times the sum of an output's
 * |weights| is below 2^31. */
STRUCT(Multiply, Rows rows; Matrix x; int64_t channels; Windows windows; Packed weights; Epilogue then;)
STRUCT(FloatMultiply, Rows rows; Matrix x; int64_t channels; Windows windows; Weights weights; Epilogue then;)

/* Each channel by itself, over two axes: a depthwise convolution, or a pool. An average counts the padding. */
ENUM(Reduction, WEIGHTED, MAXIMUM, AVERAGE)
STRUCT(Window,
       int64_t images, channels;
       Reduction reduction;
       Matrix x;
       Windows windows;
       Weights weights;
       Epilogue then;)

#define LAYER_JOBS(JOB) JOB(Multiply, multiply_on_tile) JOB(FloatMultiply, float_multiply) JOB(Window, window)
