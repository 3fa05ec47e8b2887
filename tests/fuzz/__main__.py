"""Compares random modules, fused and unfused: `python -m tests.fuzz --count 20000`."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import torch

from tests.fuzz.runs import Tally, explanation, verdict_on

_PROGRESS = 1000  # modules between two lines of progress


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many modules")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="1 runs them in this process")
    parser.add_argument("--threads", type=int, default=1, help="torch's, in each process")
    parser.add_argument("--explain", type=int, default=5, help="how many failures to shrink and print")
    return parser.parse_args()


def _verdicts(seeds, processes, threads):
    if processes == 1:
        yield from map(verdict_on, seeds)
        return
    context = multiprocessing.get_context("spawn")  # OpenMP does not survive a fork
    with ExitStack() as stack:
        pool = ProcessPoolExecutor(processes, context, torch.set_num_threads, (threads,))
        stack.callback(pool.shutdown, cancel_futures=True)
        yield from pool.map(verdict_on, seeds, chunksize=10)


def main():
    arguments = _arguments()
    torch.set_num_threads(arguments.threads)
    seeds, tally = range(arguments.start, arguments.start + arguments.count), Tally()
    for seed, verdict in _verdicts(seeds, min(arguments.processes, arguments.count), arguments.threads):
        tally.add(seed, verdict)
        if verdict.failure:
            print(f"seed {seed}: {verdict.failure}", flush=True)
            if len(tally.failed_seeds) <= arguments.explain:
                print(f"\n{explanation(seed)}", flush=True)
        if tally.modules % _PROGRESS == 0:
            print(f"{tally.modules} of {len(seeds)} done", flush=True)
    print(tally)
    return int(bool(tally.failed_seeds) or (arguments.count >= 100 and not tally.fused_enough))


if __name__ == "__main__":
    sys.exit(main())
