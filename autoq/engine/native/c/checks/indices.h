/* Checks of the jobs in jobs/indices.h. check.h says how they are written. */
#pragma once
#include "parts.h"
