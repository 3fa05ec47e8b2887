/* The jobs that multiply by weights. */
#pragma once
#include "parts.h"

/* A linear layer or a convolution. Each of its `groups`, where 0 means one, has `channels` of the inputs and an equal
 * share of the outputs. In integers there is at least one input, and 255 times the sum of an output's |weights| is
 * below 2^31. */
STRUCT(Multiply, Rows rows; Matrix x; int64_t channels, groups; Windows windows; Packed weights; Epilogue then;)
STRUCT(FloatMultiply, Rows rows; Matrix x; int64_t channels, groups; Windows windows; Weights weights; Epilogue then;)

/* A depthwise convolution in integers, over two axes. Each input channel feeds `multiplier` neighbouring `channels` of
 * the output. The weights are [taps][channels]. `x` may have column zeros. */
STRUCT(Depthwise,
       int64_t images, channels, multiplier;
       Matrix x;
       Windows windows;
       const int8_t *weights;
       Epilogue then;)

/* The same on floats, with an output for each input. */
STRUCT(FloatDepthwise, int64_t images, channels; Matrix x; Windows windows; Weights weights; Epilogue then;)

#define LAYER_JOBS(JOB) \
    JOB(Multiply, multiply_on_tile) JOB(FloatMultiply, float_multiply) JOB(Depthwise, depthwise) \
    JOB(FloatDepthwise, float_depthwise)
