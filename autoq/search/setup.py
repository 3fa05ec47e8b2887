"""A problem made ready to measure: a copy of its model, its goals, runtimes and spaces. Bad input stops here."""

import hashlib
import inspect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from autoq.errors import InputError
from autoq.measure.goals import BY_LABEL, Goal
from autoq.measure.labels import check_labels, refuse_misplaced
from autoq.measure.latency import threads
from autoq.measure.metrics.registry import default_scoring, scoring_for
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.outputs import Head, head_of
from autoq.measure.reference import Reference
from autoq.measure.splits import Batches
from autoq.models.batches import target_of, tensors_in
from autoq.models.borrowing import memory_of
from autoq.models.checksums import raw_bytes, weights_checksum
from autoq.models.copies import state_of
from autoq.models.sources import adopt, described
from autoq.problem import Problem
from autoq.quant.builder import Builder, amend, plan_of
from autoq.quant.kernels.engine import kernel_set
from autoq.runtimes import runtime_class
from autoq.runtimes.base import Runtime
from autoq.runtimes.onnx.model import OnnxModel
from autoq.search.quick_float import linears_on_onednn
from autoq.search.space import Space
from autoq.storage import state

_SAMPLE_ROWS = 64  # of validation, from which the form and the mean of the output are taken
_SLICE_ROWS = 32  # the validation sample grows, up to eightfold, until each slice has this many


@contextmanager
def measuring(problem: Problem) -> Iterator[None]:
    """torch as every measurement needs it. Nothing set here outlives the block."""
    with (
        threads(problem.terms.latency.threads_each),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)  # a shuffling loader gives the same rows on resuming
        yield


class Setup:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.terms, self.splits, self.workload = problem, problem.terms, problem.splits, problem.workload
        self.caller, self.builder = problem.caller, Builder(problem.model, problem.caller, self.workload.example)
        state.describe(self.builder.untouched, {})  # refuses what could not be saved
        for batch in self.workload.batches:
            self.caller.check(self.builder.float_model, batch)
        self.runtimes = {name: runtime_class(name)(self.builder) for name in self.terms.runtimes}
        self.spaces = self.spaces_for(self.runtimes)
        if not self.builder.layers:
            raise InputError(f"model: {type(problem.model).__name__} has no layers with weights to quantize")

    def start_runtime(self, runtime: Runtime) -> None:
        """Once the builder is calibrated."""
        runtime.start(self.splits.calibration, self.workload.example)
        if self.terms.latency.new_tokens:
            runtime.add_generation_options()

    def spaces_for(self, runtimes: Mapping[str, Runtime]) -> dict[str, Space]:
        """They narrow once the builder is calibrated."""
        limited = self.terms.limits.size_mb is not None
        sized = limited or self.terms.objective == "size"
        generates = bool(self.terms.latency.new_tokens)
        return {
            name: Space.of(runtime, self.terms.rules, sized, limited, generates) for name, runtime in runtimes.items()
        }

    def _default_scoring(self, head: Head) -> Scoring:
        if target_of(first := self.splits.first) is None:
            refuse_misplaced("validation", first, self._input_names, "If it holds no labels, name a metric.")
        return default_scoring(first, head)

    @property
    def _input_names(self) -> set[str]:
        """What a batch may hold that is not its labels."""
        return {*inspect.signature(self.builder.float_model.forward).parameters, *self.problem.columns.inputs}

    @cached_property
    def goals(self) -> list[Goal]:
        """The main budget, the checks, and then the same again for each part of an output that needs its own."""
        model, sample = self.builder.float_model, self.splits.validation.sample(_SAMPLE_ROWS)[0]
        self.caller.check(model, self.splits.first)
        with self.quick(model):
            head = head_of(model, sample, self.caller)

        def reading(scoring: Scoring) -> Scoring:
            with self.quick(model):
                return scoring.reading(head, ((batch, self.caller(model, batch)) for batch in sample))

        main = reading(self.terms.scoring or self._default_scoring(head))
        found = [Goal(main.name, main, self.terms.budget)]
        for check in self.terms.checks:
            own = main if check.metric == main.name else reading(scoring_for(check.metric))
            name = own.name + (f" by {check.by}" if check.by else "")
            taken = sum(goal.name.partition(" #")[0] == name for goal in found)
            found.append(Goal(f"{name} #{taken + 1}" if taken else name, own, check.budget, check.by))
        if any(goal.scoring.reads_labels for goal in found):
            check_labels({"validation": self.splits.validation, "holdout": self.splits.holdout}, self._input_names)
        parts = [
            replace(goal, name=f"{goal.name} of {name}", scoring=scoring)
            for goal in found
            for name, scoring in goal.scoring.by_part(self.splits.first).items()
        ]
        return found + parts

    @property
    def generates(self) -> bool:
        return bool(self.workload.caller.new_tokens) or any(goal.scoring.generates for goal in self.goals)

    def _rarest_share(self, batches: Batches) -> float:
        counts = Counter[tuple[str, str]]()
        for by in {check.by for check in self.terms.checks if check.by}:
            for entry, batch in zip(batches.entries, batches, strict=True):
                labels = [t for t in tensors_in(target_of(batch)) if t.numel() == entry.rows]
                own = entry.columns[by] if by != BY_LABEL else labels[0].flatten().tolist() if labels else ()
                counts.update((by, key) for key in own)
        return min(counts.values(), default=batches.rows) / batches.rows

    def quick(self, model: nn.Module) -> AbstractContextManager[None]:
        """For passes of the builder's float models. It borrows weights only if the model never writes to them."""
        borrows = not memory_of(self.builder.float_model).isdisjoint(memory_of(self.problem.model))
        return linears_on_onednn(model, weights_are_fixed=borrows)

    def _quickly(self) -> AbstractContextManager[None]:
        """A black box may do anything with the model, and so gets it as it is."""
        has_box = any(goal.scoring.evaluate for goal in self.goals)
        return nullcontext() if has_box else self.quick(self.builder.float_model)

    @cached_property
    def validation(self) -> Reference:
        rows, batches = self.terms.validation_rows, self.splits.validation
        if any(check.by for check in self.terms.checks):
            rows = max(rows, min(8 * rows, int(_SLICE_ROWS / self._rarest_share(batches))))
        with self._quickly():
            return Reference("validation", self.builder.float_model, batches.sample(rows)[0], self.caller, self.goals)

    def holdout(self, used: Collection[bytes] = ()) -> Reference:
        """Without the rows in the other splits, or in `used`. If every metric is a black box, none reads it."""
        if all(goal.scoring.evaluate for goal in self.goals):
            return self.validation
        used = {*used, *self.splits.searched()}
        with self._quickly():
            return Reference(
                "holdout", self.builder.float_model, self.splits.holdout, self.caller, self.goals, used, False
            )

    @cached_property
    def checksums(self) -> dict[str, str]:
        """Of all that building a plan depends on."""
        weights = hashlib.sha256()
        for tensor in state_of(self.builder.float_model):
            weights.update(raw_bytes(tensor))
        return {"weights": weights.hexdigest(), "calibration": self.splits.calibration.checksum()}

    @cached_property
    def origin(self) -> dict[str, str]:
        """Checksums by which `verify` knows the weights and the data that a model was made from."""
        return {"weights": weights_checksum(self.builder.untouched), **self.splits.checksums()}

    def handed_over(self, model: nn.Module, evidence: dict[str, Any] | None) -> nn.Module:
        """On torch it is built afresh, and so keeps no state from any call."""
        model = model if isinstance(model, OnnxModel) else self.builder.build(plan_of(model))
        source, files = self._described
        amend(model, source=source, evidence=evidence, files=files)
        if not isinstance(model, OnnxModel):
            adopt(model, source)
        return model

    @cached_property
    def _described(self) -> tuple[dict[str, Any] | None, dict[str, bytes]]:
        source, files = described(self.builder.untouched, self.problem.processor)
        given = self.problem.source or {}
        return (given if "factory" in given else (source or {}) | given) or None, {**files, **self.problem.files}

    @property
    def kernels(self) -> str | None:
        return kernel_set() if "torch" in self.terms.runtimes else None

    @property
    def model_identity(self) -> list[Any]:
        return [self.checksums["weights"], self.builder.architecture]

    def identity(self, strategy: str) -> dict[str, Any]:
        """All that a stored trial's figures depend on. What a run does not use is left out, as it always was."""
        terms, main, workload = self.terms, self.goals[0], self.workload
        checks = self.goals[1 : 1 + len(terms.checks)]
        shapes = [list(tensor.shape) for batch in workload.batches for tensor in tensors_in(batch)]
        further = {
            "checks": [[goal.name, goal.scoring.higher_is_better, asdict(goal.budget)] for goal in checks],
            "limits": terms.limits.given,
            "generation": workload.caller.new_tokens,
            "number of callers": workload.workers if workload.workers > 1 else None,
        }
        return {
            "model": self.model_identity,
            "data": [b.checksum() for b in (self.splits.calibration, self.splits.validation, self.splits.holdout)],
            "space": [[rule.globs, rule.types, rule.values] for rule in terms.rules],
            "metric": [
                main.name,
                main.scoring.higher_is_better,
                terms.validation_rows,
                f"{self.validation.metric:.4g}",
            ],
            "budget": asdict(terms.budget),
            "latency setting": [shapes, torch.get_num_threads(), *[workload.statistic] * (not workload.is_one_median)],
            "runtime": list(terms.runtimes),
            "objective": terms.objective,
            "strategy": strategy,
        } | {name: value for name, value in further.items() if value}
