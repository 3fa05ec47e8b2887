/* The jobs on integers and booleans. */
#pragma once
#include "parts.h"

/* A strided view of BOOL, UINT8, INT32, INT64 or FLOAT32 values. An operand with no `data` repeats `number`. */
STRUCT(Typed, void *data; Type type; int64_t stride[5], number;)

/* Elementwise over five axes, in 64-bit integers that wrap around, and then converted to the type of `out`.
 * Floats can be converted, or compared with floats. A division rounds down, and by zero gives zero.
 * CHOOSE takes `b` where `a` is true and elsewhere `c`, and COUNT is `a` + `b` * the index along the last axis. */
ENUM(IntegerFunction,
     INTEGER_CONVERT, INTEGER_ADD, INTEGER_SUBTRACT, INTEGER_MULTIPLY, INTEGER_FLOOR_DIVIDE, INTEGER_REMAINDER,
     INTEGER_MINIMUM, INTEGER_MAXIMUM, INTEGER_ABS, INTEGER_AND, INTEGER_OR, INTEGER_XOR, INTEGER_EQUAL,
     INTEGER_NOT_EQUAL, INTEGER_LESS, INTEGER_LESS_EQUAL, INTEGER_CHOOSE, INTEGER_COUNT)
STRUCT(Evaluate, int64_t size[5]; IntegerFunction function; Typed a, b, c, out;)

/* Along each row of the integers [rows][count], which have the first two strides. `out` is [rows][count] for a
 * cumulative sum, and else [rows][1]. Of several greatest values, ARGMAX gives the first one's index. */
ENUM(Tally, TALLY_SUM, TALLY_CUMULATIVE_SUM, TALLY_MINIMUM, TALLY_MAXIMUM, TALLY_ARGMAX)
STRUCT(Scan, int64_t rows, count; Tally tally; Typed x, out;)

/* Ends the run with OTHER_BRANCH unless the one integer in `x` is `expected`. */
STRUCT(Require, Typed x; int64_t expected;)

#define INDEX_JOBS(JOB) JOB(Evaluate, evaluate) JOB(Scan, scan) JOB(Require, require_value)
