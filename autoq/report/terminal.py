"""Progress and the closing summary. On a terminal there is a live bar; in a log, plain lines."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table

from autoq.measure.budget import Budget
from autoq.report.result import BEST_FLOAT, Result
from autoq.search.listener import Listener
from autoq.search.trial import Trial


def console(stderr: bool = False) -> Console:
    """One that prints users' text as it is, and that does not fold lines in a log."""
    plain = Console(stderr=stderr)
    width = None if plain.is_terminal else 250
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, width=width)


class Warnings(Listener):
    """For callers who asked for no progress: notes still reach them."""

    def note(self, text: str) -> None:
        warnings.warn(text, stacklevel=2)


class Terminal(Listener):
    def __init__(self, budget: Budget) -> None:
        self.budget, self.console, self.start = budget, console(stderr=True), time.monotonic()
        columns = (
            SpinnerColumn("dots" if self.console.encoding.startswith("utf") else "line"),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[left]}"),
        )
        # Redrawn only between measurements: a refresh thread would disturb them.
        self.bar = Progress(
            *columns,
            console=self.console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not self.console.is_terminal,
        )
        self.task = self.bar.add_task("", total=None, left="")

    def phase(self, text: str) -> None:
        self.bar.update(self.task, description=text, refresh=True)
        if self.bar.disable:
            self.console.print(f"[{time.monotonic() - self.start:4.0f} s] {text}")

    def note(self, text: str) -> None:
        self.console.print(f"Note: {text}", style="yellow")

    def trial(self, trial: Trial, done: int, most: int, seconds_left: float) -> None:
        left = f"up to {int(seconds_left // 60)}:{int(seconds_left % 60):02d} left"
        self.bar.update(self.task, description="Searching", completed=done, total=most, left=left, refresh=True)
        found = f"{trial.speedup:5.2f}×  drop {self.budget.show(trial.drop):>8}  distortion {trial.distortion:<8.2g}"
        found = f"failed: {trial.error}" if trial.status == "failed" else found
        tail = f" ({done}/{most}, {left})" if self.bar.disable else ""
        stopped = ", stopped early" if trial.status == "stopped" else ""
        self.console.print(f"Trial {trial.number:<3} {found}  {trial.origin}, {trial.runtime}{stopped}{tail}")


@contextmanager
def listening(progress: bool, budget: Budget) -> Iterator[Listener]:
    if not progress:
        yield Warnings()
        return
    terminal = Terminal(budget)
    terminal.bar.start()
    try:
        yield terminal
    finally:
        if not terminal.bar.disable:
            terminal.bar.stop()


def print_result(result: Result) -> None:
    facts, budget = result._facts, result._budget
    rates: dict[str, Callable[[Any], str]] = {"rows/s": lambda row: f"{row.rows_per_second:,.0f}"}
    if "tokens_per_second" in facts:
        rates = {
            "first token": lambda row: f"{row.first_token_ms:.3g}",
            "tokens/s": lambda row: f"{row.tokens_per_second:,.0f}",
        }
    cells: dict[str, Callable[[Any], str]] = {
        "trial": lambda row: {"float": "0, eager", BEST_FLOAT: "0, best float"}.get(row.origin, str(row.trial)),
        "runtime": lambda row: row.runtime,
        "ms" if facts["workload"]["statistic"] == "median" else f"{facts['workload']['statistic']} ms": lambda row: (
            f"{row.latency_ms:.3g}"
        ),
        **rates,
        "speed-up": lambda row: f"{row.speedup:.2f}×",
        f"{facts['metric_name']} ": lambda row: f"{row.metric:.4g}",
        "drop": lambda row: budget.show(row.drop),
        "distortion": lambda row: f"{row.distortion:.2g}",
        "MB": lambda row: f"{row.size_mb:.3g}",
        "": lambda row: (
            "delivered"
            if row.delivered
            else "over a limit"
            if not row.within_limits
            else ""
            if row.within_budget
            else "over budget"
        ),
    }
    table = Table(*cells, title="The front, on the validation rows", title_justify="left", box=box.SIMPLE_HEAD)
    for row in result._with_best_float(result.front).itertuples():
        table.add_row(*(cell(row) for cell in cells.values()))
    out = console()
    out.print(table)
    verdict, *details = result._sentences
    for sentence in details:
        out.print(sentence)
    out.print(verdict, style="bold")
