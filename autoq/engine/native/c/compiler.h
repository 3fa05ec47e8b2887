/* What the engine asks of GCC and Clang, and the arithmetic of sizes. */
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* An INLINE function's leading `const` parameters are constants at every call, so each call is a specialized copy. */
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline, unused))
#define LIKELY(condition) __builtin_expect(condition, 1)

/* A loop that is unrolled fully, so that an array indexed by `i` can live in registers. */
#ifdef __clang__
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 24") for (int i = 0; i < (count); i++)
#endif

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LENGTH(array) ((int64_t)(sizeof(array) / sizeof((array)[0])))

enum { CACHE_LINE = 64 };

INLINE int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }
INLINE int64_t round_up(int64_t n, int64_t to) { return divide_up(n, to) * to; }

/* Any address will do: a prefetch never faults. */
INLINE void prefetch_to_l1(const void *address) { __builtin_prefetch(address, 0, 3); }
INLINE void prefetch_to_l2(const void *address) { __builtin_prefetch(address, 0, 2); }
