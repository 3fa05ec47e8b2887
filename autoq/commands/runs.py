"""A run's output folder: writing it, and opening it again."""

import json
from pathlib import Path
from typing import Any

from autoq import yaml_text
from autoq.config import Config
from autoq.config_file import read_config
from autoq.errors import InputError, writing
from autoq.passwords import MASK, masked
from autoq.quant.choice import Plan
from autoq.report.files import write_json, write_report
from autoq.report.result import Result
from autoq.report.store import AUTO, uri_for
from autoq.report.terminal import console, print_result
from autoq.storage import migrations
from autoq.tasks.job import check_output, job_for
from autoq.tuner import Job

_CONFIG = "resolved-config.yaml"  # not config.yaml, which may be the user's own


def prepare(config: Config) -> Job:
    check_output(Path(config.output, "model"))
    return job_for(config, progress=True)


def write(result: Result, config: Config, folder: Path) -> dict[str, Any]:
    result.save(folder / "model")
    facts: dict[str, Any] = result.to_dict() | {"output": str(folder)}
    if config.tracking.uri:  # so that `deliver` logs to the same place, wherever MLflow points by then
        config.tracking.uri = uri_for(config.tracking.uri, config.tracking._folder)
        config.tracking.experiment = facts.get("mlflow", {}).get("experiment", config.tracking.experiment)
    with writing(f"the report in {folder}"):
        write_report(result, folder)
        (folder / _CONFIG).write_text(yaml_text.dumped(config.shareable()), encoding="utf-8")
        write_json(facts, folder / "result.json")
    return facts


def show(result: Result, facts: dict[str, Any]) -> None:
    print_result(result)
    console().print(f"\nThe model and its report are in {facts['output']}")
    if logged := facts.get("mlflow"):
        command = "" if logged["ui"].startswith("http") else f" once this is running:\n  {logged['ui']}"
        console().print(f"Review the run in MLflow at {logged['link']}{command}")


def stored(path: Path, *keys: str) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged ({error}); run autoq tune again to rewrite it") from None
    if not (isinstance(found, dict) and found.keys() >= set(keys)):
        raise InputError(f"{path} is damaged: it lacks {' or '.join(keys)}; run autoq tune again to rewrite it")
    return found


def reopen(
    run: Path, overrides: list[str], trial: int | None, needs_study: bool
) -> tuple[Config, tuple[int, str, Plan]]:
    """The run's config, and a trial's number, runtime and plan. By default that is the delivered trial."""
    if not all((run / name).is_file() for name in (_CONFIG, "plans.json", "result.json")):
        raise InputError(f"{run} is not the output folder of a finished run")
    config, plans = read_config(run / _CONFIG, overrides), stored(run / "plans.json", "format_version", "plans")
    plans = migrations.PLANS.upgraded(plans, plans["format_version"], run / "plans.json")
    if (run / "study.journal").exists():
        config.output = str(run.resolve())  # the folder may have moved
    if config.tracking.uri == masked(pointed := uri_for(AUTO), pointed):
        config.tracking.uri = pointed  # with its password
    for key, uri in ("search.storage", config.search.storage), ("tracking.uri", config.tracking.uri):
        if needs_study and MASK in (uri or ""):
            raise InputError(f"{key}: passwords are not stored with a run; give it again with --set {key}=...")
    number = stored(run / "result.json", "trial")["trial"] if trial is None else trial
    if str(number) not in plans["plans"]:
        raise InputError(f"--trial: the run has no trial {number}; see {run / 'trials.csv'}")
    return config, (number, plans["runtimes"][str(number)], Plan.from_dict(plans["plans"][str(number)]))
