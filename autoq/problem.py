"""What is asked: a model, its data, and what the delivered model must keep."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from autoq.errors import InputError, nearest
from autoq.measure.budget import Budget, Limits
from autoq.measure.goals import BY_LABEL, Check
from autoq.measure.metrics.registry import scoring_for
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.splits import Columns, Splits
from autoq.measure.workload import SAMPLED_BATCHES, Latency, Workload, representative
from autoq.models.caller import Caller
from autoq.models.transformers.companions import processor_of
from autoq.models.transformers.decoding import can_generate
from autoq.quant.rules import Rule

OBJECTIVES = ("latency", "size", "accuracy")


@dataclass(frozen=True)
class Terms:
    """All of a problem but its model and data, so that it can be checked before those load."""

    scoring: Scoring | None = None  # None for the default
    budget: Budget = field(default_factory=Budget)
    checks: Sequence[Check] = ()
    limits: Limits = field(default_factory=Limits)
    objective: str = "latency"
    rules: Sequence[Rule] = ()
    latency: Latency = field(default_factory=Latency)
    runtimes: Sequence[str] = ("torch",)
    compile: bool = False
    validation_rows: int = 256
    group: str | None = None
    caller: Caller = field(default_factory=Caller)

    def __post_init__(self) -> None:
        if not isinstance(self.checks, list | tuple):
            raise InputError(f"checks: expected a list of autoq.Check, found {self.checks!r}")
        given = [("budget", self.budget, Budget), ("limits", self.limits, Limits), ("latency", self.latency, Latency)]
        for name, value, kind in [*given, *(("checks", check, Check) for check in self.checks)]:
            if not isinstance(value, kind):
                raise InputError(f"{name}: expected an autoq.{kind.__name__}, found {value!r}")
        if self.objective not in OBJECTIVES:
            raise InputError(f'objective: "{self.objective}" is unknown{nearest(self.objective, OBJECTIVES)}')
        if self.objective == "accuracy" and not self.limits.given:
            raise InputError(
                "objective: accuracy needs limits on latency or size, or the float model would be the answer"
            )
        if not self.validation_rows > 0:
            raise InputError(f"validation_rows: {self.validation_rows} is not a positive number")
        scorings = [self.scoring, *(scoring_for(check.metric) for check in self.checks)]
        if self.strict and any(scoring and scoring.evaluate for scoring in scorings):
            raise InputError("budget.strict: a black-box metric can never be certified; use a per-example metric")
        if self.compile and "torch" not in self.runtimes:
            raise InputError("compile: applies to the torch runtime only")

    @property
    def strict(self) -> bool:
        return self.budget.strict or any(check.budget.strict for check in self.checks)


@dataclass(frozen=True, eq=False)
class Problem:
    model: nn.Module
    data: tuple[Iterable[Any], Iterable[Any], Iterable[Any] | None]
    terms: Terms
    source: dict[str, Any] | None = None  # how to make the architecture again, beyond what the model itself tells
    files: Mapping[str, bytes] = field(default_factory=dict)  # that go with that source
    given_processor: Any = None
    serving: dict[str, Any] | None = None  # the settings by which its task reads raw inputs
    checkpoint_share: float = 1.0  # its checkpoint's size over its own: a half, if that holds bf16

    @cached_property
    def processor(self) -> Any:
        """Its tokenizer or processor, if one is known."""
        return processor_of(self.model) if self.given_processor is None else self.given_processor

    @cached_property
    def caller(self) -> Caller:
        return self.terms.caller.for_model(self.model, self.processor)

    def _prepared(self, batch: Any) -> Any:
        return self.caller.prepared(self.model, batch)

    @cached_property
    def columns(self) -> Columns:
        slices = tuple(dict.fromkeys(check.by for check in self.terms.checks if check.by and check.by != BY_LABEL))
        if not (slices or self.terms.group):
            return Columns(prepare=self._prepared)
        own = (
            [*slices, str(self.terms.group)]
            if self.terms.caller.forward
            else inspect.signature(self.model.forward).parameters
        )
        return Columns(self.terms.group, slices, tuple(own), self._prepared)

    @cached_property
    def splits(self) -> Splits:
        """Read on first use, once."""
        return Splits.read(*self.data, self.columns)

    @cached_property
    def workload(self) -> Workload:
        latency = self.terms.latency
        if latency.new_tokens and (self.caller.forward or not can_generate(self.model)):
            raise InputError("latency.new_tokens: this takes a model with transformers' generate, and no forward=")
        count = 1 if latency.new_tokens else SAMPLED_BATCHES  # the tokens to generate set the time, and it is long
        batches = latency.given or representative(self.splits.validation, count)
        return Workload.of(latency, batches, self.caller, lambda batch: self._prepared(self.columns.without(batch)))
