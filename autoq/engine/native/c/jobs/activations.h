/* The function that a job applies to its results. */
#pragma once
#include "declare.h"

ENUM(ActivationKind,
     NO_ACTIVATION, RELU, RELU6, GELU, GELU_TANH, QUICK_GELU, SILU, SIGMOID, TANH, HARDSWISH, HARDSIGMOID,
     LEAKY_RELU, PRELU, CLAMP, ELU, CELU, SELU, SOFTPLUS, MISH)

/* The `parameters` are LEAKY_RELU's slope, CLAMP's least and greatest, ELU's and CELU's alpha, and SOFTPLUS's beta and
 * threshold. PRELU has `slopes`: one for each column or, with `shares_slope`, one for all. */
STRUCT(Activation, ActivationKind kind; double parameters[2]; const float *slopes; int64_t shares_slope;)
