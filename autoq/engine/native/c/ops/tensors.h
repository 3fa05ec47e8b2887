/* Runs the jobs of jobs/tensors.h. */
#pragma once
#include "attention.h"
#include "lookup.h"
#include "map.h"
#include "select.h"
