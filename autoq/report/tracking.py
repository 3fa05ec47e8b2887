"""Logs a run to MLflow: a parent run for the study and a child for each trial."""

import secrets
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autoq import yaml_text
from autoq.errors import InputError, one_line
from autoq.models.arguments import Arguments
from autoq.passwords import MASK, masked
from autoq.quant import machine
from autoq.report import entities, names
from autoq.report.description import described, in_markdown
from autoq.report.files import write_json, write_report
from autoq.report.logged_models import log_model
from autoq.report.result import Result
from autoq.report.store import Store, is_refusal, mlflow_settings
from autoq.report.termination import exiting_on_signals
from autoq.report.text import choice_in_words
from autoq.search.listener import Listener
from autoq.search.settings import SearchSettings
from autoq.search.setup import Setup
from autoq.search.study import Study
from autoq.search.trial import Trial
from autoq.storage import migrations

_PARENT, _TRIAL, _NAME, _VERSION = "mlflow.parentRunId", "autoq.trial", "autoq.name", "autoq.format_version"
_TRIAL_METRICS = ["latency_ms", "latency_p90_ms", "latency_spread", "rows_per_second", "speedup", "size_mb"]
_TRIAL_METRICS += ["metric", "drop", "distortion", "first_token_ms", "tokens_per_second"]
_RESULT_METRICS = ["speedup", "speedup_over_best_float", "latency_ms", "best_float_latency_ms", "size_mb"]
_RESULT_METRICS += ["drop", "drop_bound"]
_STATUSES = {"complete": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


def _check_figures(checks: list[dict[str, Any]]) -> dict[str, float]:
    """Each check's on the holdout, for its worst slice."""
    found: dict[str, float] = {}
    for row in checks:
        for figure in "drop", "drop_bound":
            if (value := row[figure]) is not None:
                key = f"{figure} of {row['check']}"
                found[key] = max(value, found.get(key, value))
    return found


@dataclass(frozen=True)
class Tracking:
    uri: str
    experiment: str | None
    config: Mapping[str, Any] | None = None  # for a run from a config


class Tracker(Listener):
    """A store that fails is left alone until the end, when whatever it lacks is sent again."""

    def __init__(
        self, tracking: Tracking, setup: Setup, search: SearchSettings, study: Study, listeners: Listener
    ) -> None:
        """Checks the store. No run is made there until `open`."""
        self.store, self.config = Store(tracking.uri, tracking.experiment), tracking.config
        self.setup, self.search, self.study, self.listeners = setup, search, study, listeners
        self.run_id, self.tune = "", ""  # the latter is a few letters that tell its runs from another tune's
        self._failed, self._signals = False, ExitStack()
        self._guarded(lambda: self.store.experiment, before_the_search=True)

    def _guarded(self, action: Callable[[], Any], before_the_search: bool = False) -> None:
        if self._failed:
            return
        try:
            with mlflow_settings():
                action()
        except Exception as error:
            cause = one_line(RuntimeError(masked(str(error), self.store.uri))).partition(": ")[2]
            if is_refusal(error):
                cause = f"it refused this user, who needs to sign in with the right to edit the experiment: {cause}"
            # A server may come back. Anything else is a wrong setting.
            if before_the_search and (is_refusal(error) or isinstance(error, InputError) or not self.store.is_server):
                raise InputError(f"tracking: cannot use {self.store.shown} ({cause})") from None
            self._failed = True
            self.listeners.note(f"MLflow at {self.store.shown} failed ({cause[:150]}). The run goes on without it.")

    @property
    def _title(self) -> str:
        return names.title(self.setup, self.tune)

    def _settings(self) -> dict[str, Any]:
        """Those that a study is named by, and that so cannot change."""
        terms, budget = self.setup.terms, self.setup.terms.budget
        return {
            "metric": self.setup.goals[0].name,
            "budget": budget.limit,
            "confidence": budget.confidence,
            "budget_kind": "relative" if budget.absolute is None else "absolute",
            "strategy": self.search.strategy_name,
            "runtime": " ".join(terms.runtimes),
            "objective": terms.objective,
            **{f"limit_{name}": limit for name, limit in terms.limits.given.items()},
            **{f"budget of {goal.name}": goal.budget.limit for goal in self.setup.goals[1:]},
        }

    def _stored_run(self, key: str) -> Any:
        """The study's parent run, brought up to the current format. None if it has none with these settings."""
        run = self.store.run(self.study.get(key))
        settings = entities.params(self._settings())
        if run is None or any(run.data.params.get(own.key, own.value) != own.value for own in settings):
            return None
        tags = migrations.RUN_TAGS.upgraded(run.data.tags, int(run.data.tags.get(_VERSION, 1)), "its run")
        tags |= {_VERSION: str(migrations.RUN_TAGS.version)}
        changed = {name: value for name, value in tags.items() if run.data.tags.get(name) != value}
        self.store.log(run.info.run_id, tags=entities.tags(changed))
        return run

    def _find_or_create(self) -> None:
        store, experiment = self.store, self.store.experiment.experiment_id
        if found := self._stored_run(key := f"mlflow run in {store.shown} {experiment}"):
            self.run_id, self.tune = found.info.run_id, found.data.tags.get("autoq.tune", found.info.run_id[:4])
        else:
            self.tune = secrets.token_hex(2)
            tags = {"autoq.study": self.study.name, "autoq.tune": self.tune, "tune": self._title, _NAME: self._title}
            tags |= {f"machine.{key}": value for key, value in machine.describe().items()}
            tags[_VERSION] = str(migrations.RUN_TAGS.version)
            if store.outer_run and store.outer_run.info.experiment_id == experiment:
                tags[_PARENT] = store.outer_run.info.run_id
            self.run_id = store.client.create_run(experiment, tags=tags, run_name=self._title).info.run_id
            self.study.set(key, self.run_id)
        store.log(self.run_id, params=entities.params(self._settings()))

    def _without_secrets(self, config: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(config)
        for key in "model", "data":
            factory, args = config[key]["factory"], config[key]["args"]
            kept = Arguments.of(factory or "", args, self.setup.builder.float_model).kept
            found[key] = config[key] | {"args": dict.fromkeys(args, MASK) | kept}
        return found

    def _open(self) -> None:
        self._find_or_create()
        if self.store.run(self.run_id).info.status in ("KILLED", "FAILED"):
            self.store.client.update_run(self.run_id, status="RUNNING")
        own = {key: getattr(self.search, key) for key in ("trials", "timeout", "patience", "seed")}
        rules = [{"layers": rule.globs, "type": rule.types, **rule.values} for rule in self.setup.terms.rules]
        checks = [{"metric": goal.name, "budget": asdict(goal.budget)} for goal in self.setup.goals[1:]]
        given = self._settings() | own | {"space": rules, "checks": checks}
        config = self._without_secrets(self.config) if self.config else given
        self.store.client.log_text(self.run_id, yaml_text.dumped(config), "config.yaml")
        self.store.log(self.run_id, tags=entities.tags({f"search.{key}": own[key] for key in own}))

    def open(self) -> None:
        self._signals.enter_context(exiting_on_signals())
        self._guarded(self._open, before_the_search=True)

    def trial(self, trial: Trial, done: int, most: int, seconds_left: float) -> None:
        self._guarded(lambda: self._log_trial(trial))

    def _log_trial(self, trial: Trial, run_id: str | None = None) -> str:
        tags = {_PARENT: self.run_id, _TRIAL: str(trial.number), "status": trial.status, "tune": self._title}
        client, began = self.store.client, int((time.time() - trial.seconds) * 1000)
        if run_id is None:
            name = names.trial_run(trial, self.tune)
            run_id = client.create_run(self.store.experiment.experiment_id, began, tags, name).info.run_id
        params: dict[str, Any] = {f"layer.{name}": choice_in_words(str(c)) for name, c in trial.plan.items()}
        figures = {key: getattr(trial, key) for key in _TRIAL_METRICS}
        self.store.log(
            run_id,
            metrics=entities.metrics(figures | {f"drop of {name}": drop for name, drop, _ in trial.checks}),
            params=entities.params(params | {"runtime": trial.runtime, "origin": trial.origin, **trial.plan.options}),
            tags=entities.tags({"error": trial.error} if trial.error else {}),
        )
        client.log_dict(run_id, trial.plan.to_dict(), "plan.json")
        client.set_terminated(run_id, _STATUSES[trial.status])
        return run_id

    def _children(self) -> dict[int, Any]:
        found = self.store.every(self.store.client.search_runs, f"tags.`{_PARENT}` = '{self.run_id}'")
        return {int(run.data.tags[_TRIAL]): run for run in found if _TRIAL in run.data.tags}

    def _all_children(self) -> dict[int, Any]:
        """Logs those that are missing, or were cut short."""
        children = self._children()
        for trial in self.study.trials():
            child = children.get(trial.number)
            if child is None or (child.info.status == "RUNNING" and not child.data.metrics):
                children[trial.number] = self.store.run(self._log_trial(trial, child and child.info.run_id))
            elif child.info.status == "RUNNING":
                self.store.client.set_terminated(child.info.run_id, _STATUSES[trial.status])
        return children

    def finish(self, result: Result) -> None:
        self._failed = False
        self._guarded(lambda: self._finish(result))

    def _update_child(self, child: Any, row: Mapping[str, Any]) -> None:
        figures = {key: value for key, value in row.items() if key in _TRIAL_METRICS or key.startswith("drop of ")}
        marks = {key: bool(row[key]) for key in ("on_front", "delivered", "within_budget", "within_limits")}
        self.store.log(
            child.info.run_id, metrics=entities.metrics(figures, child.data.metrics), tags=entities.tags(marks)
        )
        name = child.info.run_name.removeprefix(names.CURRENT)
        if row["delivered"] and name.startswith(f"trial {row['trial']}: "):  # unless a user has renamed it
            name = names.CURRENT + name
        if name != child.info.run_name:
            self.store.client.update_run(child.info.run_id, name=name)

    def _finish(self, result: Result) -> None:
        if not self.run_id:
            self._open()
        client, children, facts = self.store.client, self._all_children(), result.to_dict()
        for row in result.trials.to_dict("records"):
            self._update_child(children[row["trial"]], row)
        uri = self._log_model(result, children, picked=False)
        values = {key: facts[key] for key in _RESULT_METRICS}
        values |= {"holdout_metric": facts["metric"], "holdout_float_metric": facts["float_metric"]}
        values |= {f"coverage_{key}": share for key, share in facts["coverage"].items()} | _check_figures(
            facts["checks"]
        )
        run = self.store.run(self.run_id)
        tags = described(run.data.tags, in_markdown(*facts["summary"], *result.notes))
        own = {"verdict": result.verdict, "delivered_trial": result.trial, "current_model": uri or "none"}
        self.store.log(self.run_id, metrics=entities.metrics(values, run.data.metrics), tags=entities.tags(tags | own))
        with tempfile.TemporaryDirectory() as folder:
            write_report(result, Path(folder))
            write_json(machine.describe(), Path(folder, "machine.json"))
            client.log_artifacts(self.run_id, folder)
        if run.info.run_name == run.data.tags.get(_NAME):  # unless a user has renamed it
            client.update_run(self.run_id, name=(name := names.judged_run(self._title, facts)))
            client.set_tag(self.run_id, _NAME, name)
        client.set_terminated(self.run_id)

    def delivered(self, result: Result) -> None:
        """Another trial's model, beside the run's own."""

        def log() -> None:
            self._find_or_create()
            self._log_model(result, self._all_children(), picked=True)

        self._guarded(log)

    def _log_model(self, result: Result, children: Mapping[int, Any], picked: bool) -> str | None:
        child = children[result.trial].info.run_id
        uri, why_not = log_model(self.store, self.run_id, child, self.tune, result, self.setup, picked)
        result._facts["mlflow"] = self.store.directions(self.run_id) | {"model_uri": uri}
        if why_not:
            self.listeners.note(f"MLflow has the saved folder but no servable model: {why_not}.")
        return uri

    def close(self, status: str) -> None:
        """Leaves nothing running. A run that has finished before stays so."""

        def end() -> None:
            if status != "FINISHED":
                self._all_children()
            if (run := self.store.run(self.run_id)) and run.info.status != "FINISHED":
                self.store.client.set_terminated(self.run_id, status)

        with self._signals:
            if self.run_id:
                self._guarded(end)
