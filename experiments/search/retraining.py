"""Trains DistilBERT a little further, and compares a run that starts from the earlier plan with a full run.

Each time is that of `tune`: from the model and data in memory to a saved and reloaded model with its verdict. By
default the full run is the one that gave the plan, which also warms the process up. With --earlier it comes second.
"""

import csv
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from autoq import Result
from autoq.tasks.job import job_for
from autoq.tuner import Job, tune
from experiments import setups
from experiments.search.arguments import arguments

BATCH = 16


def train(job: Job, file: Path, steps: int) -> None:
    """On calibration rows, which are from SST-2's training split."""
    torch.manual_seed(0)
    model = job.problem.model.train().requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    table = pd.read_csv(file, sep="\t", quoting=csv.QUOTE_NONE).sample(steps * BATCH, random_state=0)
    for step in range(steps):
        rows = table[step * BATCH : (step + 1) * BATCH]
        batch = job.problem.processor(list(rows["sentence"]), padding=True, return_tensors="pt")
        model(batch["input_ids"], batch["attention_mask"], labels=torch.tensor(list(rows["label"]))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()


def timed(name: str, job: Job, start_from: str | None = None) -> tuple[Result, float]:
    start = time.perf_counter()
    result = tune(replace(job, search=replace(job.search, storage=None, start_from=start_from)))
    seconds = time.perf_counter() - start
    print(
        f"{name}: {result.verdict} in {seconds:.0f} s, after {len(result.trials)} trials, at {result.speedup:.2f}× "
        f"eager float and a holdout drop of {result.drop:.4f}",
        flush=True,
    )
    return result, seconds


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--earlier", help="a run of experiments/sst2/config.yaml; by default one is made")
    args = parser.parse_args()
    job = job_for(setups.config("sst2", args.data, *args.overrides), progress=True)
    with tempfile.TemporaryDirectory() as folder:
        if args.earlier is None:
            result, full = timed("A full run, on the first weights", job)
            result.save(folder)
        train(job, args.data / "sst2/calibration.tsv", args.steps)
        _, started = timed("From the earlier plan, on the new weights", job, args.earlier or folder)
    if args.earlier:
        _, full = timed("A full run, on the new weights", job)
    print(f"start_from took {started / full:.2f} of a full run's time")
