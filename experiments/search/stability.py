"""Runs the demo ten times, every other time beside a busy process, and then times the delivered plans side by side."""

import argparse
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from autoq.config_file import read_config
from autoq.search.setup import measuring
from autoq.tasks.job import job_for
from autoq.tuner import tune
from experiments import setups

SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"  # it ends with its parent


@contextmanager
def busy_neighbour() -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-c", SPIN])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def main(runs: int) -> None:
    warnings.simplefilter("ignore")  # each run's notes are printed with it
    job = job_for(read_config(setups.HERE / "demo/config.yaml", ["tracking.uri=null"]))
    job = replace(job, search=replace(job.search, storage=None))
    results = []
    for run in range(runs):
        start, is_busy = time.perf_counter(), run % 2 == 1
        with busy_neighbour() if is_busy else nullcontext():
            results.append(result := tune(job))
        print(
            f"Run {run}, {'busy' if is_busy else 'quiet'}: {result.verdict} at {result.speedup:.2f}× after "
            f"{len(result.trials)} trials and {time.perf_counter() - start:.0f} s:",
            "; ".join(map(str, result.plan.values())),
            *result.notes,
            flush=True,
        )
    models = [result.model for result in results]
    with measuring(job.problem):
        _, timings = job.problem.workload.race(models[0], models, 10, (20, 200))
    fastest = min(timing.value for timing in timings)
    print("Times over the fastest's:", ", ".join(f"{timing.value / fastest:.3f}" for timing in timings))
    print(
        f"Verdicts: {', '.join(sorted({result.verdict for result in results}))}. "
        f"{len({result.plan for result in results})} different plans; the slowest takes "
        f"{max(t.value for t in timings) / fastest:.3f} of the fastest's time, "
        f"with a noise of at most {max(t.noise for t in timings):.1%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    main(parser.parse_args().runs)
