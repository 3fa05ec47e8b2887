/* Runs the jobs of jobs/images.h. */
#pragma once
#include "normalize.h"
#include "sum.h"
