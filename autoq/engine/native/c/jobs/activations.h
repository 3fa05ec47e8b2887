/* The function that a job applies to its results. */
#pragma once
#include "declare.h"

ENUM(ActivationKind,
     NO_ACTIVATION, RELU, RELU6, GELU, GELU_TANH, QUICK_GELU, SILU, SIGMOID, TANH, HARDSWISH, HARDSIGMOID)

/* Some kinds have `parameters`, or `slopes`: one for each column. */
STRUCT(Activation, ActivationKind kind; double parameters[2]; const float *slopes;)
