/* Errors as values. */
#pragma once
#include <stdarg.h>
#include <stdio.h>

#include "autoq.h"

static autoq_status report_list(autoq_error *error, autoq_status status, const char *format, va_list arguments) {
    error->status = status;
    vsnprintf(error->message, sizeof error->message, format, arguments);
    return status;
}

__attribute__((format(printf, 3, 4))) static autoq_status report(autoq_error *error, autoq_status status,
                                                                 const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    report_list(error, status, format, arguments);
    va_end(arguments);
    return status;
}

static autoq_status out_of_memory(autoq_error *error) { return report(error, AUTOQ_NO_MEMORY, "out of memory"); }
