"""Logs a run to MLflow: a parent run for the study and a child for each trial."""

import re
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autoq import yaml_text
from autoq.errors import InputError, one_line
from autoq.passwords import masked
from autoq.quant import machine
from autoq.report import entities
from autoq.report.files import write_json, write_report
from autoq.report.logged_models import log_model
from autoq.report.result import Result
from autoq.report.store import Store, manners
from autoq.report.text import choice_in_words, headline
from autoq.search.listener import Listener
from autoq.search.settings import SearchSettings
from autoq.search.setup import Setup
from autoq.search.study import Study
from autoq.search.trial import Trial

_PARENT, _TRIAL, _NAME = "mlflow.parentRunId", "autoq.trial", "autoq.name"
_TRIAL_METRICS = ["latency_ms", "latency_p90_ms", "latency_spread", "rows_per_second", "speedup", "size_mb"]
_TRIAL_METRICS += ["metric", "drop", "distortion", "first_token_ms", "tokens_per_second"]
_RESULT_METRICS = "speedup", "speedup_over_best_float", "latency_ms", "size_mb", "drop", "drop_bound"
_ENDINGS = {"complete": ("FINISHED", ""), "stopped": ("KILLED", "stopped over budget"), "failed": ("FAILED", "failed")}


def _trial_name(trial: Trial, tune: str) -> str:
    modes = Counter(choice_in_words(str(choice.mode)) for choice in trial.plan.values())
    mix = ", ".join(f"{count} {mode}" for mode, count in modes.most_common())
    what = trial.origin if trial.origin.startswith(("float", "uniform")) else mix
    what = ", ".join(filter(None, [_ENDINGS[trial.status][1], what]))
    return f"trial {trial.number}: {what}{'' if trial.runtime == 'torch' else f' on {trial.runtime}'} [{tune}]"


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
        self._failed = False
        # A server may come back; any other store that cannot be opened now is a wrong setting.
        self._guarded(lambda: self.store.experiment, fatal=not self.store.is_server)

    def _guarded(self, action: Callable[[], Any], fatal: bool = False) -> None:
        if self._failed:
            return
        try:
            with manners():
                action()
        except Exception as error:
            cause = one_line(RuntimeError(masked(str(error), self.store.uri))).partition(": ")[2]
            if fatal or (isinstance(error, InputError) and not self.run_id):
                raise InputError(f"tracking: cannot use {self.store.shown} ({cause})") from None
            self._failed = True
            self.listeners.note(f"MLflow at {self.store.shown} failed ({cause[:150]}). The run goes on without it.")

    @property
    def _title(self) -> str:
        model, goal = self.setup.builder.float_model, self.setup.goals[0]
        name = Path(getattr(model, "name_or_path", "") or type(model).__name__).name
        return f"{name}, {goal.name} within {goal.budget.show(goal.budget.limit)} [{self.tune}]"

    def _settings(self) -> dict[str, Any]:
        """Those that a study is named by, and that so cannot change."""
        terms, budget = self.setup.terms, self.setup.terms.budget
        return terms.limits.given | {
            "metric": self.setup.goals[0].name,
            "budget": budget.limit,
            "confidence": budget.confidence,
            "budget_kind": "relative" if budget.absolute is None else "absolute",
            "strategy": self.search.strategy_name,
            "runtime": " ".join(terms.runtimes),
            "objective": terms.objective,
        }

    def _find_or_create(self) -> None:
        store, experiment = self.store, self.store.experiment.experiment_id
        if found := store.run(self.study.get(key := f"mlflow run in {store.shown} {experiment}")):
            self.run_id, self.tune = found.info.run_id, found.data.tags.get("autoq.tune", found.info.run_id[:4])
            return
        self.tune = secrets.token_hex(2)
        tags = {"autoq.study": self.study.name, "autoq.tune": self.tune, "tune": self._title, _NAME: self._title}
        tags |= {f"machine.{key}": value for key, value in machine.describe().items()}
        if store.outer_run and store.outer_run.info.experiment_id == experiment:
            tags[_PARENT] = store.outer_run.info.run_id
        self.run_id = store.client.create_run(experiment, tags=tags, run_name=self._title).info.run_id
        self.study.set(key, self.run_id)
        store.client.log_batch(self.run_id, params=entities.params(self._settings()))

    def _open(self) -> None:
        self._find_or_create()
        own = {key: getattr(self.search, key) for key in ("trials", "timeout", "patience", "seed")}
        rules = [{"layers": rule.globs, "type": rule.types, **rule.values} for rule in self.setup.terms.rules]
        checks = [{"metric": goal.name, "budget": asdict(goal.budget)} for goal in self.setup.goals[1:]]
        config = dict(self.config or self._settings() | own | {"space": rules, "checks": checks})
        self.store.client.log_text(self.run_id, yaml_text.dumped(config), "config.yaml")
        self.store.client.log_batch(self.run_id, tags=entities.tags({f"search.{key}": own[key] for key in own}))

    def open(self) -> None:
        self._guarded(self._open)

    def trial(self, trial: Trial, done: int, most: int, seconds_left: float) -> None:
        self._guarded(lambda: self._log_trial(trial))

    def _log_trial(self, trial: Trial, run_id: str | None = None) -> str:
        tags = {_PARENT: self.run_id, _TRIAL: str(trial.number), "status": trial.status, "tune": self._title}
        client, began = self.store.client, int((time.time() - trial.seconds) * 1000)
        if run_id is None:
            name = _trial_name(trial, self.tune)
            run_id = client.create_run(self.store.experiment.experiment_id, began, tags, name).info.run_id
        params: dict[str, Any] = {f"layer.{name[-240:]}": choice_in_words(str(c)) for name, c in trial.plan.items()}
        client.log_batch(
            run_id,
            entities.metrics({key: getattr(trial, key) for key in _TRIAL_METRICS}),
            entities.params(params | {"runtime": trial.runtime, "origin": trial.origin, **trial.plan.options}),
            entities.tags({"error": trial.error} if trial.error else {}),
        )
        client.log_dict(run_id, trial.plan.to_dict(), "plan.json")
        client.set_terminated(run_id, _ENDINGS[trial.status][0])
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
                self.store.client.set_terminated(child.info.run_id, _ENDINGS[trial.status][0])
        return children

    def finish(self, result: Result) -> None:
        self._failed = False
        self._guarded(lambda: self._finish(result))

    def _finish(self, result: Result) -> None:
        if not self.run_id:
            self._open()
        client, children, facts = self.store.client, self._all_children(), result.to_dict()
        for row in result.trials.to_dict("records"):
            child = children[row["trial"]]
            changed = {key: row.get(key) for key in _TRIAL_METRICS if row.get(key) != child.data.metrics.get(key)}
            marks = {key: bool(row[key]) for key in ("on_front", "delivered", "within_budget", "within_limits")}
            client.log_batch(child.info.run_id, entities.metrics(changed), tags=entities.tags(marks))
        uri = self._log_model(result, children, picked=False)
        values = {key: facts[key] for key in _RESULT_METRICS}
        values |= {"holdout_metric": facts["metric"], "holdout_float_metric": facts["float_metric"]}
        values |= {f"coverage_{key}": share for key, share in facts["coverage"].items()}
        run = self.store.run(self.run_id)
        tags = entities.described(run.data.tags, entities.in_markdown(*facts["summary"], *result.notes))
        own = {"verdict": result.verdict, "delivered_trial": result.trial, "current_model": uri or "none"}
        client.log_batch(self.run_id, entities.metrics(values), tags=entities.tags(tags | own))
        with tempfile.TemporaryDirectory() as folder:
            write_report(result, Path(folder))
            write_json(machine.describe(), Path(folder, "machine.json"))
            client.log_artifacts(self.run_id, folder)
        self._rename(run, f"{self._title}: {headline(facts)}")  # the UI shows the description last
        client.set_terminated(self.run_id)

    def _rename(self, run: Any, name: str) -> None:
        """Unless a user has."""
        cls, last = type(self.setup.builder.float_model).__name__, run.data.tags.get(_NAME)
        if re.fullmatch(re.escape(last) if last else rf"{cls}(: (certified|observed|missed), .*)?", run.info.run_name):
            self.store.client.update_run(self.run_id, name=name)
            self.store.client.set_tag(self.run_id, _NAME, name)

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

        if self.run_id:
            self._guarded(end)
