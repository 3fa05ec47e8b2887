/* The jobs on integers and booleans. */
#pragma once
#include "parts.h"

#define INDEX_JOBS(JOB)
