"""What a run hands back."""

import html
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

from autoq.measure.budget import Budget
from autoq.quant.choice import Plan
from autoq.storage.saving import save

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

BEST_FLOAT = "best float"  # the origin of its row in a table


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The delivered model and the evidence for it. `drop` and `drop_bound` are from the holdout, in budget units."""

    model: nn.Module
    plan: Plan
    verdict: str
    trial: int
    runtime: str
    speedup: float
    speedup_over_best_float: float
    drop: float
    drop_bound: float | None
    trials: pd.DataFrame
    front: pd.DataFrame
    profile: pd.DataFrame
    layers: pd.DataFrame
    checks: pd.DataFrame
    notes: list[str]
    _best_float: pd.DataFrame  # one row, with the columns of `trials`
    _budget: Budget
    _facts: dict[str, Any]
    _plans: dict[int, Plan]
    _sentences: list[str]
    _deliver: Callable[[int], "Result"] = field(compare=False)
    _export: Callable[[str | os.PathLike[str], str], dict[str, Any]] = field(compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the delivered model, for `autoq.load`."""
        save(self.model, path)

    def export(self, path: str | os.PathLike[str], format: str = "autoq") -> dict[str, Any]:
        """Writes the delivered model as `autoq export` does, and returns what that prints with `--json`."""
        return self._export(path, format)

    def deliver(self, trial: int) -> "Result":
        """Another trial's model, without searching again, with a verdict of its own."""
        return self._deliver(trial)

    def to_dict(self) -> dict[str, Any]:
        """What `result.json` holds."""
        return self._facts | {"summary": self._sentences, "notes": list(self.notes)}

    def plot(self) -> "Figure":
        """The front, as a plotly figure."""
        from autoq.report.plots import front_figure

        return front_figure(self.trials, self._best_float, self._facts, self._budget)

    def _with_best_float(self, trials: pd.DataFrame) -> pd.DataFrame:
        """For showing. If a float model is delivered it is that one, and not the eager trial."""
        own = trials.assign(delivered=trials["delivered"] & (trials["origin"] != "float"))
        return pd.concat([own, self._best_float], ignore_index=True)

    def __repr__(self) -> str:
        return "\n".join([*self._sentences, *self.notes])

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in [*self._sentences, *self.notes])
        columns = ["trial", "origin", "latency_ms", "rows_per_second", "speedup", "metric", "drop", "distortion"]
        columns += ["size_mb"]
        columns += [name for name in ("first_token_ms", "tokens_per_second") if name in self.front]
        table = self._with_best_float(self.front)[columns]
        return paragraphs + table.to_html(index=False, float_format="{:.4g}".format)
