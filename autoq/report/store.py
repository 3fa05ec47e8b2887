"""Which MLflow store and experiment a run goes to, and the settings under which autoq calls MLflow.

autoq uses a client of its own, so the caller's tracking URI, experiment and active run stay as they are.
"""

import logging
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.store.db.db_types import DATABASE_ENGINES

from autoq.errors import InputError
from autoq.measure.waiting import waiting_for
from autoq.passwords import masked
from autoq.report import databricks

AUTO = "auto"
_KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for GenAI
_SETTINGS = {
    # By default MLflow retries a dead server for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_OVERRIDES = {
    # Or MLflow packs the working directory's uv.lock and pyproject.toml, with any index's password in them.
    "MLFLOW_UV_AUTO_DETECT": "false",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",  # autoq reads back what it logs
    # MLflow adds every metric to the model that these name.
    "MLFLOW_ACTIVE_MODEL_ID": None,
    "_MLFLOW_ACTIVE_MODEL_ID": None,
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


def _set_environment(values: Mapping[str, str | None]) -> None:
    for key, value in values.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


@contextmanager
def mlflow_settings() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("mlflow", "alembic", "urllib3")]
    wanted = {key: value for key, value in _SETTINGS.items() if key not in os.environ} | _OVERRIDES
    levels, before = [logger.level for logger in loggers], {key: os.environ.get(key) for key in wanted}
    try:
        for logger in loggers:
            logger.setLevel(logging.CRITICAL)  # they print URIs whole; errors reach the user as notes
        _set_environment(wanted)
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        _set_environment(before)


def _check_database(uri: str) -> None:
    """MLflow itself would try one that does not open for a hundred seconds."""
    from mlflow.store.db.utils import create_sqlalchemy_engine

    engine = create_sqlalchemy_engine(uri)
    try:
        engine.connect().close()
    finally:
        engine.dispose()


def is_refusal(error: Exception) -> bool:
    """Whether a server that was reached turned the user away."""
    return isinstance(error, MlflowException) and error.error_code in ("UNAUTHENTICATED", "PERMISSION_DENIED")


class Store:
    def __init__(self, uri: str, experiment: str | None) -> None:
        self.uri, self._experiment = uri_for(uri), experiment
        self.shown = masked(self.uri, self.uri)
        self.is_server = self.uri.startswith(("http:", "https:")) or databricks.is_workspace(self.uri)
        self._is_mlflows = _absolute(mlflow.get_tracking_uri()) == self.uri  # ids mean nothing in another store

    @cached_property
    def client(self) -> Any:
        if file := _sqlite_file(self.uri):
            file.parent.mkdir(parents=True, exist_ok=True)
        if urlsplit(self.uri).scheme.partition("+")[0] in DATABASE_ENGINES:
            _check_database(self.uri)
        elif databricks.is_workspace(self.uri):
            databricks.credentials(self.uri)
        return mlflow.MlflowClient(self.uri)

    def log(self, run_id: str, **entities: Any) -> None:
        """`log_batch`, in a new thread: MLflow adds metrics to the model that the calling thread has made active."""
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.client.log_batch, run_id, **entities).result()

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
        if databricks.is_workspace(self.uri):
            name = databricks.experiment_path(self.uri, name)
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
        path = f"experiments/{self.experiment.experiment_id}/runs/{run_id}"
        if databricks.is_workspace(self.uri):
            command = databricks.credentials(self.uri).host.rstrip("/")
            link = f"{command}/ml/{path}"
        elif self.is_server:
            command, parts = self.shown, urlsplit(self.uri)
            link = masked(
                f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}/#/{path}", self.uri
            )
        else:
            command = shlex.join([sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", self.shown])
            link = f"http://127.0.0.1:5000/#/{path}"
        return {"run_id": run_id, "experiment": self.experiment.name, "link": link, "ui": command}
