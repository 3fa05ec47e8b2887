"""A run's settings, checked before any work starts."""

from dataclasses import dataclass

from autoq.errors import InputError, nearest
from autoq.measure.budget import Budget
from autoq.measure.latency import Latency
from autoq.measure.metrics import Scoring
from autoq.quant.batches import Caller
from autoq.search.ranking import OBJECTIVES
from autoq.search.space import Rule
from autoq.search.strategy import Strategy


@dataclass(frozen=True)
class Settings:
    scoring: Scoring | None
    budget: Budget
    rules: list[Rule]
    latency: Latency
    strategy_name: str
    strategy: Strategy
    runtimes: list[str]
    objective: str
    trials: int | None
    timeout: float | None
    patience: int | None
    validation_rows: int
    seed: int
    compile: bool
    caller: Caller

    def __post_init__(self) -> None:
        for name, kind in ("budget", Budget), ("latency", Latency):
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name}: expected an autoq.{kind.__name__}, found {getattr(self, name)!r}")
        if self.objective not in OBJECTIVES:
            raise InputError(f'objective: "{self.objective}" is unknown{nearest(self.objective, OBJECTIVES)}')
        for name in "trials", "timeout", "patience", "validation_rows":
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name}: {value} is not a positive number")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"seed: {self.seed} is not between 0 and 2**31")
        if self.budget.strict and self.scoring and self.scoring.evaluate:
            raise InputError("budget.strict: a black-box metric can never be certified; use a per-example metric")
        if self.compile and "torch" not in self.runtimes:
            raise InputError("compile: applies to the torch runtime only")
