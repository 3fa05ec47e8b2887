/* Runs the jobs of jobs/images.h. */
#pragma once
#include "affine.h"
#include "moments.h"
#include "normalize.h"
#include "planes.h"
#include "resample.h"
#include "sum.h"
