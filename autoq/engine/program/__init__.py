"""From an optimized graph to a program: plain data that says what to run, in what order and in which memory."""

from autoq.engine.program import image_jobs, index_jobs, jobs, recurrent_jobs, tensor_jobs

__all__ = ["image_jobs", "index_jobs", "jobs", "recurrent_jobs", "tensor_jobs"]  # each registers its operations' jobs
