"""Makes the Tuner that a config describes."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoq import config as keys
from autoq import runtimes
from autoq.config import SPLITS, Config
from autoq.errors import InputError, nearest
from autoq.measure.budget import Budget
from autoq.measure.latency import Latency
from autoq.measure.metrics import Metric, scoring_for
from autoq.quant.batches import map_tensors, rows_of
from autoq.quant.storage.sources import function_named
from autoq.search.space import parse_rules
from autoq.search.strategy import strategy_for
from autoq.tasks.base import Task
from autoq.tasks.hub import pretrained
from autoq.tasks.images import ImageClassification
from autoq.tasks.language import CausalLanguageModelling
from autoq.tasks.text import FeatureExtraction, TextClassification
from autoq.tuner import Tuner

TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "image-classification": ImageClassification,
    "causal-lm": CausalLanguageModelling,
    "feature-extraction": FeatureExtraction,
}


@dataclass(frozen=True)
class _Loaded:
    model: nn.Module
    splits: dict[str, Iterable[Any]]
    example: Any
    metric: Any


def _call(key: str, name: str, args: Mapping[str, Any]) -> Any:
    function = function_named(name)
    try:
        inspect.signature(function).bind(**args)
    except TypeError as error:
        raise InputError(f"{key}.args do not fit {name}: {error}") from None
    return function(**args)


def _with_rows(batch: Any, index: Tensor) -> Any:
    rows = rows_of(batch)
    return map_tensors(lambda tensor: tensor[index] if tensor.dim() and len(tensor) == rows else tensor, batch)


def _limited(batches: Iterable[Any], rows: int) -> Iterator[Any]:
    for batch in batches:
        yield batch if rows_of(batch) <= rows else _with_rows(batch, torch.arange(rows))
        rows -= rows_of(batch)
        if rows <= 0:
            return


def _model_for_factory_data(config: Config) -> nn.Module:
    if config.model.factory:
        model = _call("model", config.model.factory, config.model.args)
        if not isinstance(model, nn.Module):
            raise InputError(f"model.factory: expected it to return a torch.nn.Module, found {type(model).__name__}")
        return model
    settings = pretrained(config.model.huggingface, "AutoConfig")
    return pretrained(config.model.huggingface, (settings.architectures or ["AutoModel"])[0], dtype="float32")


def _from_factory(config: Config, metric: Any) -> _Loaded:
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
    example = found.get("example")
    if latency.batch_size:
        if example is None:
            batches = iter(splits["validation"])
            if (example := next(batches, None)) is None:
                raise InputError("validation: there are no batches")
            splits["validation"] = chain([example], batches)
        example = _with_rows(example, torch.arange(latency.batch_size) % rows_of(example))
    return _Loaded(_model_for_factory_data(config), splits, example, metric)


def _from_task(config: Config, metric: Any) -> _Loaded:
    task = TASKS[str(config.data.task)](config)
    splits = {name: task.batches(name) for name in SPLITS if getattr(config.data, name) is not None}
    metric = task.metric() if metric is None else task.metric_named(metric) if isinstance(metric, str) else metric
    example = task.example()
    return _Loaded(task.model(), splits, example, metric)


def _metric(given: str | keys.Metric | None) -> str | Metric | None:
    if not isinstance(given, keys.Metric):
        return given
    functions = {key: function_named(name) for key in ("per_example", "evaluate") if (name := getattr(given, key))}
    name = str(given.per_example or given.evaluate).rpartition(":")[2]
    return Metric(functions.get("per_example"), functions.get("evaluate"), given.higher_is_better, name)


def check_output(path: str | Path) -> None:
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"output: cannot make the folder {path}: {error.strerror}") from None


def tuner_for(config: Config, progress: bool = False) -> Tuner:
    # Whatever needs no model is checked before one loads.
    budget, metric = Budget(**config.budget.model_dump()), _metric(config.metric)
    rules = [rule.model_dump(exclude_unset=True) for rule in config.space]
    parse_rules(rules)
    strategy_for(config.search.strategy)
    runtimes.names_for(config.runtime)
    Latency(threads=config.latency.threads)
    if metric is not None:
        scoring_for(metric)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a factory that draws numbers must repeat itself
        loaded = (_from_task if config.data.task else _from_factory)(config, metric)
    search: dict[str, Any] = config.search.model_dump() | {"storage": config.storage}
    tuner = Tuner(
        loaded.model,
        loaded.splits["calibration"],
        loaded.splits["validation"],
        loaded.splits.get("holdout"),
        metric=loaded.metric,
        budget=budget,
        space=rules,
        latency=Latency(loaded.example, config.latency.threads),
        runtime=config.runtime,
        objective=config.objective,
        compile=config.compile,
        **search,
        tracking_uri=config.tracking.uri,
        experiment=config.tracking.experiment,
        progress=progress,
    )
    tuner._config = config.shareable()
    if config.model.factory:
        tuner._source = {key: tuner._config["model"][key] for key in ("factory", "args")}
    else:
        settings: Any = loaded.model.config
        tuner._source = {
            "transformers": type(loaded.model).__name__,
            "config": json.loads(settings.to_json_string(use_diff=False)),
        }
    return tuner
