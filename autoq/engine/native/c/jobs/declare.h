/* How jobs are declared. Python reads the declarations from the library as text, so every field takes eight bytes.
 *
 * Strides count elements, and an optional pointer is NULL where it is not given. A job trusts every size and pointer.
 */
#pragma once
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define STRUCT(name, ...) typedef struct { __VA_ARGS__ } name; EXPORT const char struct_##name[] = #__VA_ARGS__;
#define ENUM(name, ...) typedef int64_t name; enum { __VA_ARGS__ }; EXPORT const char enum_##name[] = #__VA_ARGS__;
