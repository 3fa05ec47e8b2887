"""Which MLflow store and experiment a run goes to, and manners towards MLflow.

autoq uses a client of its own, so the caller's tracking URI, experiment and active run stay as they are.
"""

import logging
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
from mlflow.exceptions import MlflowException

from autoq.errors import InputError
from autoq.measure.waiting import waiting_for
from autoq.passwords import masked

AUTO = "auto"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for GenAI
_SETTINGS = {
    # By default MLflow retries a dead server for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MAX_RETRY_COUNT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def _sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix("sqlite:///")).resolve() if uri.startswith("sqlite:///") else None


def _absolute(uri: str) -> str:
    return f"sqlite:///{file}" if (file := _sqlite_file(uri)) else uri


def uri_for(given: str, folder: str | Path = ".") -> str:
    """`auto` is wherever MLflow has been pointed, or else a file in `folder`."""
    if given != AUTO:
        return _absolute(given)
    pointed = mlflow.is_tracking_uri_set() or mlflow.active_run()
    return _absolute(mlflow.get_tracking_uri() if pointed else f"sqlite:///{folder}/mlflow.db")


@contextmanager
def manners() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("mlflow", "alembic", "urllib3")]
    levels, added = [logger.level for logger in loggers], _SETTINGS.keys() - os.environ.keys()
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)  # they print URIs whole; errors reach the user as notes
        os.environ.update({key: _SETTINGS[key] for key in added})
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        for key in added:
            os.environ.pop(key, None)


class Store:
    def __init__(self, uri: str, experiment: str | None) -> None:
        self.uri, self._experiment = uri_for(uri), experiment
        self.shown, self.is_server = masked(self.uri, self.uri), self.uri.startswith(("http:", "https:"))
        self._is_mlflows = _absolute(mlflow.get_tracking_uri()) == self.uri  # ids mean nothing in another store

    @cached_property
    def client(self) -> Any:
        if file := _sqlite_file(self.uri):
            file.parent.mkdir(parents=True, exist_ok=True)
        return mlflow.MlflowClient(self.uri)

    def run(self, run_id: str | None) -> Any:
        """None if it is absent or deleted."""
        try:
            found = self.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return found if found and found.info.lifecycle_stage == "active" else None

    @cached_property
    def outer_run(self) -> Any:
        active = mlflow.active_run()
        return self.run(active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID"))

    def _named(self, name: str) -> Any:
        if found := self.client.get_experiment_by_name(name):
            return found
        file = _sqlite_file(self.uri)
        # Left to itself, MLflow would put artifacts in the working directory.
        location = (file.parent / "mlflow-artifacts").as_uri() if file else None
        return self.client.get_experiment(self.client.create_experiment(name, location, _KIND))

    @cached_property
    def experiment(self) -> Any:
        """`set_experiment` leaves its id in the environment."""
        usual = os.environ if self._is_mlflows or not mlflow.is_tracking_uri_set() else {}
        with waiting_for(f"MLflow at {self.shown}"):
            known = self.outer_run.info.experiment_id if self.outer_run else usual.get("MLFLOW_EXPERIMENT_ID")
            if known and not self._experiment and self._is_mlflows:
                found = self.client.get_experiment(known)
            else:
                found = self._named(self._experiment or usual.get("MLFLOW_EXPERIMENT_NAME") or "autoq")
        if found.lifecycle_stage != "active":
            raise InputError(f'the experiment "{found.name}" is deleted; restore it, or name another')
        return found

    def every(self, search: Any, query: str) -> Iterator[Any]:
        page = None
        while page is None or page.token:
            page = search([self.experiment.experiment_id], query, page_token=page.token if page else None)
            yield from page

    def directions(self, run_id: str) -> dict[str, str]:
        """The run's address, and for a store that is no server, the command that makes it one."""
        parts, command = urlsplit(self.uri if self.is_server else "http://127.0.0.1:5000"), self.shown
        if not self.is_server:
            command = shlex.join([sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", self.shown])
        home = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        link = masked(f"{home}/#/experiments/{self.experiment.experiment_id}/runs/{run_id}", self.uri)
        return {"run_id": run_id, "experiment": self.experiment.name, "link": link, "ui": command}
