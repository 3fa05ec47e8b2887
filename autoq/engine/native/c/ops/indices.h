/* Runs the jobs of jobs/indices.h. */
#pragma once
