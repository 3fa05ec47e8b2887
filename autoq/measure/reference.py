"""The float model's results on a set of batches, against which other models are scored."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from autoq.errors import InputError
from autoq.measure.bounds import Paired, drop_of
from autoq.measure.budget import Budget
from autoq.measure.distortion import Distortion, Divergence, SquaredError
from autoq.measure.metrics import Perplexity, Scoring
from autoq.measure.splits import Batches, Shelf
from autoq.quant.batches import Caller, target_of

_STOP_RISK = 0.005  # for each of the few looks at which a trial may be stopped


@dataclass(frozen=True)
class Score:
    metric: float
    drop: float
    distortion: float
    paired: Paired | None  # None for a black box
    stopped: bool = False


def distortion_for(scoring: Scoring) -> Distortion:
    return Divergence() if isinstance(scoring, Perplexity) else SquaredError()


class Reference:
    @torch.no_grad()
    def __init__(
        self,
        name: str,
        model: nn.Module,
        batches: Batches,
        caller: Caller,
        scoring: Scoring,
        budget: Budget,
        metric: float | None = None,
    ) -> None:
        """`metric` is a black box's value for `model`, if that is already known."""
        self.batches, self.caller, self.scoring, self.budget = batches, caller, scoring, budget
        self.distortion = distortion_for(scoring)
        self._kept, self._rows = Shelf(), []
        start = time.monotonic()
        for batch in batches:
            output = caller(model, batch)
            if scoring.needs_labels and target_of(batch) is None:
                raise InputError(
                    f'{name}: the metric "{scoring.name}" needs labels; without any, use agreement or cosine'
                )
            target = scoring.target(batch, output)
            self._rows.append(scoring.rows(output, target))
            self._kept.add((target, self.distortion.sketch(output)))
        rows = np.vstack(self._rows)
        if metric is None:
            metric = scoring.evaluate(model) if scoring.evaluate else float(scoring.value(rows.sum(0)))
        self.metric, self.seconds = float(metric), time.monotonic() - start
        if not math.isfinite(self.metric):
            raise InputError(f"{name}: the float model's {scoring.name} is {self.metric}; check the data for NaN")
        if self.metric == 0 and budget.absolute is None:
            raise InputError(f"budget: the float model's {scoring.name} is 0, so use an absolute budget")

    def _paired(self, rows: list[np.ndarray]) -> Paired:
        return Paired(self.scoring, self.budget, np.vstack(self._rows[: len(rows)]), np.vstack(rows))

    def unchanged(self) -> Paired:
        """What a model that changed no row would score."""
        return self._paired(self._rows)

    @torch.no_grad()
    def score(self, model: nn.Module, stop_early: bool = False) -> Score:
        """With `stop_early`, scoring ends once the drop is surely over the budget."""
        rows: list[np.ndarray] = []
        error = size = 0.0
        seen, look = 0, max(8, self.batches.rows // 8)
        for index, batch in enumerate(self.batches):
            if stop_early and seen >= look and not self.scoring.evaluate:
                look, paired = 2 * seen, self._paired(rows)
                if not self.budget.allows(paired.drop) and not self.budget.allows(paired.lower(_STOP_RISK)):
                    return Score(math.nan, paired.drop, error / max(size, 1e-300), paired, stopped=True)
            output, (target, sketch) = self.caller(model, batch), self._kept[index]
            rows.append(self.scoring.rows(output, target))
            more_error, more_size = self.distortion.compare(output, sketch)
            error, size, seen = error + more_error, size + more_size, seen + len(rows[-1])
            if not (math.isfinite(error) and np.isfinite(rows[-1]).all()):
                raise FloatingPointError("the model's outputs hold NaN or infinity")
        distortion = error / max(size, 1e-300)
        if self.scoring.evaluate is None:
            paired = self._paired(rows)
            return Score(paired.metric, paired.drop, distortion, paired)
        metric = float(self.scoring.evaluate(model))
        if not math.isfinite(metric):
            raise FloatingPointError(f"evaluate returned {metric}")
        return Score(metric, float(drop_of(self.scoring, self.budget, self.metric, metric)), distortion, None)
