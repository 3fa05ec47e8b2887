"""A worker's claim on the trial that it is measuring, which lapses unless the worker keeps renewing it."""

import os
import secrets
import socket
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import optuna
import psutil
from optuna.exceptions import ExperimentalWarning
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

RENEWAL_SECONDS = 20
GRACE_SECONDS = 120
_CLOCK_SLACK = 2.0  # seconds by which the system's record of a process's start may move


def new_owner() -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "born": psutil.Process().create_time(),
        "since": time.time(),
        "thread": f"autoq-claim-{secrets.token_hex(8)}",
    }


def _renew(storage: BaseStorage, trial_id: int, owner: dict[str, Any]) -> None:
    if isinstance(storage, RDBStorage):
        storage.record_heartbeat(trial_id)
    else:
        storage.set_trial_user_attr(trial_id, "owner", owner | {"since": time.time()})


@contextmanager
def renewing(storage: BaseStorage, trial_id: int, owner: dict[str, Any]) -> Iterator[None]:
    ended = threading.Event()

    def keep_renewing() -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with suppress(Exception):  # a storage that stays broken is reported when the trial is stored
                _renew(storage, trial_id, owner)

    if isinstance(storage, RDBStorage):
        storage.record_heartbeat(trial_id)  # Optuna never ends a trial that has had no heartbeat
    thread = threading.Thread(target=keep_renewing, name=owner["thread"], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def end_silent_trials(storage: BaseStorage, study_name: str, trials: Sequence[FrozenTrial]) -> bool:
    """Fails those whose heartbeats have stopped, by the database's own clock. False if none is old enough for that."""
    starts = [trial.user_attrs["owner"]["since"] for trial in trials if trial.state == TrialState.RUNNING]
    if not isinstance(storage, RDBStorage) or all(time.time() - start < GRACE_SECONDS for start in starts):
        return False
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        optuna.storages.fail_stale_trials(optuna.load_study(study_name=study_name, storage=storage))
    return True


def _is_gone(owner: dict[str, Any]) -> bool:
    """On this host that is known at once."""
    if owner["host"] != socket.gethostname():
        return False
    if owner["pid"] == os.getpid():  # which may have failed to release it, as on a full disk
        return owner.get("thread") not in {thread.name for thread in threading.enumerate()}
    try:
        process = psutil.Process(owner["pid"])
        return abs(process.create_time() - owner["born"]) > _CLOCK_SLACK or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def is_held(storage: BaseStorage, trial: FrozenTrial) -> bool:
    """Whether a living worker is measuring it, once `end_silent_trials` has run."""
    if trial.state != TrialState.RUNNING or "trial" in trial.user_attrs or _is_gone(owner := trial.user_attrs["owner"]):
        return False
    has_heartbeats = isinstance(storage, RDBStorage) and "thread" in owner
    return has_heartbeats or time.time() - owner["since"] < GRACE_SECONDS
