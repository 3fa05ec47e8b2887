"""Logs a run to MLflow: a parent run for the study and a child for each trial.

It goes through a client of its own, so the caller's active run and tracking URI stay as they are.
"""

import logging
import math
import os
import re
import shlex
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlflow
from mlflow.entities import Metric, Param, RunTag

from autoq.errors import InputError, one_line
from autoq.passwords import masked
from autoq.quant import machine
from autoq.report.files import write_json, write_report
from autoq.report.packaging import log_model
from autoq.report.result import Result
from autoq.report.text import headline, markdown
from autoq.search.listener import Listener
from autoq.search.settings import SearchSettings
from autoq.search.setup import Setup
from autoq.search.study import Study
from autoq.search.trial import Trial

_PARENT, _TRIAL = "mlflow.parentRunId", "autoq.trial"
_TRIAL_METRICS = (
    "latency_ms",
    "latency_p90_ms",
    "latency_spread",
    "speedup",
    "metric",
    "drop",
    "distortion",
    "size_mb",
)
_RESULT_METRICS = ("speedup", "speedup_over_best_float", "latency_ms", "size_mb")
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for GenAI
# By default MLflow retries a dead server for minutes.
_IMPATIENCE = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def _sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///")).resolve() if uri.startswith("sqlite:///") else None


def ui_hint(uri: str) -> str:
    if uri.startswith(("http:", "https:")):
        return masked(uri)
    return f"mlflow ui --backend-store-uri {shlex.quote(masked(uri))}"


def _key(name: str) -> str:
    """MLflow takes few characters in a key, and treats it as a path."""
    return re.sub(r"[^\w\-. ]", "_", name)[-240:]


def _name(trial: Trial) -> str:
    modes = Counter(choice.mode for choice in trial.plan.values())
    mix = ", ".join(f"{count} {'float' if mode == 'skip' else mode}" for mode, count in modes.most_common())
    what = trial.origin if trial.origin.startswith(("float", "uniform")) else mix
    return f"trial {trial.number}: {what}{'' if trial.runtime == 'torch' else f' on {trial.runtime}'}"


def _metrics(values: Mapping[str, Any]) -> list[Metric]:
    now = int(time.time() * 1000)
    return [Metric(key, float(v), now, 0) for key, v in values.items() if v is not None and math.isfinite(v)]


def _tags(values: Mapping[str, Any]) -> list[RunTag]:
    return [RunTag(key, str(value).lower() if isinstance(value, bool) else str(value)) for key, value in values.items()]


@dataclass(frozen=True)
class Tracking:
    uri: str
    experiment: str
    config: Mapping[str, Any] | None = None  # for a run from a config


class Tracker(Listener):
    """A store that fails is left alone until the end, when whatever it lacks is sent again."""

    def __init__(
        self, tracking: Tracking, setup: Setup, search: SearchSettings, study: Study, listeners: Listener
    ) -> None:
        file = _sqlite_file(uri := tracking.uri)
        self.uri, self.experiment = f"sqlite:///{file}" if file else uri, tracking.experiment
        self.listeners, self.config = listeners, tracking.config
        self.setup, self.search, self.study = setup, search, study
        self.run_id: str | None = None
        self._failed = False
        # A server may come back; any other store that cannot be opened now is a wrong setting.
        self._guarded(lambda: self._experiment_id, fatal=not uri.startswith(("http:", "https:")))
        self._guarded(self._open_parent)

    @contextmanager
    def _manners(self) -> Iterator[None]:
        loggers = [logging.getLogger(name) for name in ("mlflow", "alembic", "urllib3")]
        levels = [logger.level for logger in loggers]
        settings = _IMPATIENCE | {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true", "MAX_RETRY_COUNT": "1"}
        try:
            for logger in loggers:
                logger.setLevel(logging.CRITICAL)  # they print URIs whole; errors reach the user as notes
            with patch.dict(os.environ, {key: value for key, value in settings.items() if key not in os.environ}):
                yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)

    def _guarded(self, action: Callable[[], Any], fatal: bool = False) -> None:
        if self._failed:
            return
        try:
            with self._manners():
                action()
        except Exception as error:
            cause = one_line(RuntimeError(masked(str(error), self.uri))).partition(": ")[2]
            if fatal or isinstance(error, InputError):
                raise InputError(f"tracking: cannot use {masked(self.uri)} ({cause})") from None
            self._failed = True
            self.listeners.note(f"MLflow at {masked(self.uri)} failed ({cause[:150]}). The run goes on without it.")

    @cached_property
    def _client(self) -> Any:
        if file := _sqlite_file(self.uri):
            file.parent.mkdir(parents=True, exist_ok=True)
        return mlflow.MlflowClient(self.uri)

    @cached_property
    def _experiment_id(self) -> str:
        found = self._client.get_experiment_by_name(self.experiment)
        if found and found.lifecycle_stage != "active":
            raise InputError(f'the experiment "{self.experiment}" is deleted; restore it, or name another')
        file = _sqlite_file(self.uri)
        # Left to itself, MLflow would put artifacts in the working directory.
        location = (file.parent / "mlflow-artifacts").as_uri() if file else None
        return found.experiment_id if found else self._client.create_experiment(self.experiment, location, _KIND)

    def _open_parent(self) -> None:
        study, settings = self.study, self.setup.terms
        key = f"mlflow run in {masked(self.uri)} {self._experiment_id}"
        if known := study.get(key):
            alive = self._client.search_runs([self._experiment_id], f"attributes.run_id = '{known}'")
            self.run_id = known if alive else None
        if self.run_id:
            return
        tags = {"autoq.study": study.name} | {f"machine.{key}": value for key, value in machine.describe().items()}
        if (outer := mlflow.active_run()) and self._client.search_runs(
            [self._experiment_id], f"attributes.run_id = '{outer.info.run_id}'"
        ):
            tags[_PARENT] = outer.info.run_id
        name = type(self.setup.builder.float_model).__name__
        self.run_id = self._client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id
        study.set(key, self.run_id)
        budget = settings.budget
        params = {
            "metric": self.setup.goals[0].name,
            "budget": budget.limit,
            "confidence": budget.confidence,
            "budget_kind": "relative" if budget.absolute is None else "absolute",
            "strategy": self.search.strategy_name,
            "runtime": " ".join(settings.runtimes),
            "objective": settings.objective,
            "seed": self.search.seed,
        }
        self._client.log_batch(self.run_id, params=[Param(key, str(value)) for key, value in params.items()])
        rules = [{"layers": rule.globs, "type": rule.types, **rule.values} for rule in settings.rules]
        self._client.log_dict(self.run_id, dict(self.config or params | {"space": rules}), "config.yaml")

    def trial(self, trial: Trial, done: int, most: int, seconds_left: float) -> None:
        self._guarded(lambda: self._log_trial(trial))

    def _log_trial(self, trial: Trial, run_id: str | None = None) -> str:
        tags = {_PARENT: self.run_id, _TRIAL: str(trial.number), "status": trial.status}
        began = int((time.time() - trial.seconds) * 1000)
        run_id = run_id or self._client.create_run(self._experiment_id, began, tags, _name(trial)).info.run_id
        params = {f"layer.{_key(name)}": choice for name, choice in trial.plan.items()}
        params |= {"runtime": trial.runtime, "origin": trial.origin, **trial.plan.options}  # type: ignore[dict-item]
        self._client.log_batch(
            run_id,
            _metrics({key: getattr(trial, key) for key in _TRIAL_METRICS}),
            [Param(key, str(value)) for key, value in params.items()],
            _tags({"error": trial.error} if trial.error else {}),
        )
        self._client.log_dict(run_id, trial.plan.to_dict(), "plan.json")
        self._client.set_terminated(run_id, "FAILED" if trial.status == "failed" else "FINISHED")
        return run_id

    def _children(self) -> dict[int, Any]:
        found: dict[int, Any] = {}
        page = None
        while page is None or page.token:
            query = f"tags.`{_PARENT}` = '{self.run_id}'"
            page = self._client.search_runs([self._experiment_id], query, page_token=page.token if page else None)
            found |= {int(run.data.tags[_TRIAL]): run for run in page if _TRIAL in run.data.tags}
        return found

    def finish(self, result: Result) -> None:
        self._failed = False
        self._guarded(lambda: self._finish(result))

    def _finish(self, result: Result) -> None:
        if self.run_id is None:
            self._open_parent()
        children, rows = self._children(), result.trials.set_index("trial")
        for trial in self.study.trials():
            child = children.get(trial.number)
            run_id = child.info.run_id if child else None
            if child is None or child.info.status == "RUNNING":
                run_id = self._log_trial(trial, run_id)
            if trial.number in rows.index:
                row = rows.loc[trial.number]
                retimed = {key: row[key] for key in _TRIAL_METRICS[:4] if row[key] != getattr(trial, key)}
                marks = {"on_front": bool(row["on_front"]), "delivered": bool(row["delivered"])}
                self._client.log_batch(run_id, _metrics(retimed), tags=_tags(marks))
        facts = result.to_dict()
        values = {key: facts[key] for key in (*_RESULT_METRICS, "drop", "drop_bound")}
        values |= {"holdout_metric": facts["metric"], "holdout_float_metric": facts["float_metric"]}
        values |= {f"coverage_{key}": share for key, share in facts["coverage"].items()}
        first, *rest = map(markdown, [*facts["summary"], *facts["notes"]])
        description = "\n".join([f"**{first}**", "", *(f"- {line}" for line in rest)])[:4900]
        tags = {"verdict": result.verdict, "delivered_trial": result.trial, "mlflow.note.content": description}
        self._client.log_batch(self.run_id, _metrics(values), tags=_tags(tags))
        with tempfile.TemporaryDirectory() as folder:
            write_report(result, Path(folder))
            write_json(machine.describe(), Path(folder, "machine.json"))
            self._client.log_artifacts(self.run_id, folder)
        self._log_model(result, "model")
        # The UI shows the description last, so the name carries the verdict too.
        self._client.update_run(self.run_id, name=f"{type(self.setup.builder.float_model).__name__}: {headline(facts)}")
        self._client.set_terminated(self.run_id)

    def delivered(self, result: Result) -> None:
        """Another trial's model, beside the run's own."""
        self._failed = self.run_id is None
        self._guarded(lambda: self._log_model(result, f"trial-{result.trial}"))

    def _log_model(self, result: Result, name: str) -> None:
        assert self.run_id
        uri, why_not = log_model(self._client, self._experiment_id, self.run_id, name, result, self.setup)
        result._facts["mlflow"] = {"run_id": self.run_id, "model_uri": uri, "ui": ui_hint(self.uri)}
        if why_not:
            self.listeners.note(f"MLflow has the saved folder but no servable model: {why_not}.")

    def abandon(self) -> None:
        if self.run_id:
            self._guarded(lambda: self._client.set_terminated(self.run_id, "FAILED"))
