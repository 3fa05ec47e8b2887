/* Runs the jobs of jobs/tensors.h. */
#pragma once
#include "attention.h"
#include "lookup.h"
#include "map.h"
#include "matmul.h"
#include "move.h"
#include "select.h"
#include "summarize.h"
#include "take.h"
