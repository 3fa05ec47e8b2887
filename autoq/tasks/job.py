"""Makes the job that a config describes."""

import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoq import config as keys
from autoq import runtimes
from autoq.config import SPLITS, Config
from autoq.errors import InputError, nearest, one_line
from autoq.measure.budget import Budget, Limits
from autoq.measure.goals import Check
from autoq.measure.metrics.custom import Metric
from autoq.measure.metrics.registry import scoring_for
from autoq.measure.metrics.scoring import Scoring
from autoq.measure.rows import with_rows
from autoq.measure.workload import Latency, representative
from autoq.models.batches import rows_of
from autoq.models.sources import function_named, source_of
from autoq.models.values import encoded
from autoq.problem import Problem, Terms
from autoq.quant.rules import parse_rules
from autoq.report.store import uri_for
from autoq.report.tracking import Tracking
from autoq.search.settings import SearchSettings
from autoq.search.strategy import strategy_for
from autoq.tasks import signatures
from autoq.tasks.base import Task, task_class
from autoq.tasks.hub import Checkpoint
from autoq.tuner import Job


@dataclass(frozen=True)
class _Loaded:
    model: nn.Module
    splits: dict[str, Iterable[Any]]
    examples: list[Any] | None


def _call(key: str, name: str, args: Mapping[str, Any]) -> Any:
    function = function_named(name)
    try:
        inspect.signature(function).bind(**args)
    except TypeError as error:
        raise InputError(f"{key}.args do not fit {name}: {error}") from None
    return function(**args)


def _limited(batches: Iterable[Any], rows: int) -> Iterator[Any]:
    for batch in batches:
        yield batch if rows_of(batch) <= rows else with_rows(batch, range(rows))
        rows -= rows_of(batch)
        if rows <= 0:
            return


def _model_for_factory_data(config: Config, checkpoint: Checkpoint | None) -> nn.Module:
    if checkpoint is None:
        model = _call("model", str(config.model.factory), config.model.args)
        if not isinstance(model, nn.Module):
            raise InputError(f"model.factory: expected it to return a torch.nn.Module, found {type(model).__name__}")
        return model
    return checkpoint.model(checkpoint.own_class())[0]


def _from_factory(config: Config, checkpoint: Checkpoint | None) -> _Loaded:
    data, latency = config.data, config.latency
    if latency.sequence_length:
        raise InputError('latency.sequence_length: with data.factory, return the batch to time under the key "example"')
    assert data.factory
    found = _call("data", data.factory, data.args)
    if not isinstance(found, Mapping) or not set(SPLITS[:2]) <= found.keys():
        raise InputError("data.factory: expected it to return a mapping with the keys calibration and validation")
    if unknown := found.keys() - {*SPLITS, "example"}:
        raise InputError(f'data.factory: it returned the unknown split "{min(unknown)}"{nearest(min(unknown), SPLITS)}')
    splits = {name: found[name] for name in SPLITS if found.get(name) is not None}
    splits |= {name: _limited(splits[name], rows) for name, rows in data.limit.items() if name in splits}
    examples = None if found.get("example") is None else [found["example"]]
    if latency.sample:
        splits["validation"] = batches = list(splits["validation"])
        examples = list(islice(cycle(random.Random(0).sample(batches, len(batches))), latency.sample))
    elif latency.batch_size and examples is None:
        splits["validation"] = batches = list(splits["validation"])
        examples = representative(batches)
    if examples == []:
        raise InputError("validation: there are no batches")
    if examples and (size := latency.batch_size):
        examples = [with_rows(batch, [row % rows_of(batch) for row in range(size)]) for batch in examples]
    return _Loaded(_model_for_factory_data(config, checkpoint), splits, examples)


def _from_task(task: Task) -> _Loaded:
    for name in task.splits():
        task.rows(name)
    task.adapt_to(model := task.model())
    splits = {name: task.batches(name) for name in task.splits()}
    return _Loaded(model, splits, task.timed())


def _check_runs(problem: Problem) -> None:
    latency, caller = problem.terms.latency, problem.caller
    try:
        with torch.no_grad():
            caller(problem.model, caller.prepared(problem.model, next(iter(latency.examples or ()))))
    except Exception as error:
        raise InputError(f"latency: the float model cannot run the batch to be timed ({one_line(error)})") from error


def _metric(given: str | keys.Metric, task: Task | None) -> str | Metric | Scoring:
    if isinstance(given, str):
        return task.own_metrics().get(given.lower(), given) if task else given
    names = {key: name for key in ("per_example", "evaluate", "compute", "predict") if (name := getattr(given, key))}
    functions: dict[str, Any] = {key: function_named(name) for key, name in names.items()}
    name = next(iter(names.values()), "").rpartition(":")[2]
    return Metric(
        **functions, higher_is_better=given.higher_is_better, name=name, bounds=given.bounds, against=given.against
    )


def check_output(path: str | Path) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"output: cannot make the folder {path}: {error.strerror}") from None


def _terms(config: Config, task: Task | None) -> Terms:
    checks = [Check(_metric(own.metric, task), Budget(**own.budget.model_dump()), own.by) for own in config.checks]
    metric = config.metric or (task and task.metric())
    return Terms(
        scoring=scoring_for(_metric(metric, task)) if metric else None,
        budget=Budget(**config.budget.model_dump()),
        checks=checks,
        limits=Limits(**config.limits.model_dump()),
        objective=config.objective,
        rules=parse_rules([rule.model_dump(exclude_unset=True) for rule in config.space]),
        latency=Latency(**config.latency.model_dump(exclude={"sample", "batch_size", "sequence_length"})),
        runtimes=runtimes.names_for(config.runtime),
        compile=config.compile,
        validation_rows=config.search.validation_rows,
        group=task.group if task else config.data.group,
    )


def _serving(task: Task) -> dict[str, Any]:
    """The settings that decide how an input is read, and nothing of the user's files."""
    data = task.data.model_dump(include={"task", "text", "image", "audio", "prefix", "max_length", "unanswerable"})
    files = dict.fromkeys(SPLITS[:2], "none.json")
    return {
        "data": data | files | {"batch_size": task.size},
        "latency": {"new_tokens": task.config.latency.new_tokens},
        "conventions": task.conventions,
        "signature": signatures.signature(task.request_columns(), task.answer_columns),
    }


def problem_for(config: Config) -> Problem:
    own = config.model
    checkpoint = Checkpoint(own.huggingface, own.revision, own.trust_remote_code) if own.huggingface else None
    task = task_class(config.data.task)(config, checkpoint) if checkpoint and config.data.task else None
    terms = _terms(config, task)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a factory that draws numbers must repeat itself
        loaded = _from_task(task) if task else _from_factory(config, checkpoint)
    terms = replace(terms, latency=replace(terms.latency, examples=loaded.examples))
    splits = loaded.splits["calibration"], loaded.splits["validation"], loaded.splits.get("holdout")
    if checkpoint is None:
        source = {key: encoded(config.shareable()["model"][key], key, {}) for key in ("factory", "args")}
        return Problem(loaded.model, splits, terms, source)
    problem = Problem(loaded.model, splits, terms, source_of(loaded.model), checkpoint_share=checkpoint.share)
    if task is None:
        return problem
    if problem.source and hasattr(settings := loaded.model.config, "use_cache"):
        settings.use_cache = False  # only generating needs one, and that asks for it
    source = (problem.source or {}) | task.source
    problem = replace(problem, source=source, files=task.files, given_processor=task.processor, serving=_serving(task))
    _check_runs(problem)
    return problem


def job_for(config: Config, progress: bool = False) -> Job:
    """Whatever needs no model is checked before one loads."""
    own, uri = config.search, config.tracking.uri and uri_for(config.tracking.uri, config.tracking._folder)
    search = SearchSettings(
        *strategy_for(own.strategy), own.trials, own.timeout, own.patience, own.seed, config.storage, own.start_from
    )
    tracking = None if uri is None else Tracking(uri, config.tracking.experiment, config.shareable())
    return Job(problem_for(config), search, tracking, progress)
