"""The trials of one search, in an Optuna storage that outlives a process and that workers share."""

import hashlib
import json
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
import psutil
from optuna.distributions import IntDistribution
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from autoq.errors import InputError, one_line
from autoq.measure.rows import packed, unpacked
from autoq.measure.waiting import waiting_for
from autoq.passwords import masked
from autoq.quant import machine
from autoq.search.journal import Journal
from autoq.search.trial import Trial, from_json, to_json

FORMAT_VERSION = 1
Storage = BaseStorage
_LEASE = 900  # seconds after which another host's unfinished trial counts as abandoned


@contextmanager
def quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def open_storage(storage: str | None, worker: bool = False) -> BaseStorage:
    if storage is None:
        if worker:
            raise InputError("storage: workers need one to share, such as a journal file or a PostgreSQL URL")
        return InMemoryStorage()
    if worker and storage.startswith("sqlite"):
        raise InputError("storage: SQLite is unsafe for several processes; give a journal file or a PostgreSQL URL")
    try:
        if "://" not in storage:
            return JournalStorage(Journal(Path(storage)))
        with waiting_for(f"the database {masked(storage, storage)}"):
            return RDBStorage(storage, engine_kwargs={"pool_pre_ping": True})
    except Exception as error:
        # Drivers quote the URL in their messages.
        raise InputError(masked(f"storage: cannot open {storage} ({one_line(error)})", storage)) from None


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _is_held(trial: FrozenTrial) -> bool:
    """Whether a living worker is measuring it."""
    if trial.state != TrialState.RUNNING:
        return False
    owner = trial.user_attrs["owner"]
    if owner["host"] != socket.gethostname():
        return time.time() - owner["since"] < _LEASE
    try:
        process = psutil.Process(owner["pid"])
        return abs(process.create_time() - owner["born"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Study:
    """Named by all that its measurements depend on, so a changed model, data or setting never meets old trials."""

    def __init__(self, storage: BaseStorage, identity: Mapping[str, Any], worker: bool, kernels: str | None) -> None:
        """`kernels` names the kernel set, where the timings depend on one."""
        self._storage, self.notes = storage, []
        self._parsed: dict[int, Trial] = {}
        facts = {key: _hash(value) for key, value in identity.items()}
        others = {
            study.study_name: study.user_attrs for study in storage.get_all_studies() if "facts" in study.user_attrs
        }
        self.name = f"autoq-{_hash(facts)}"
        cpu = others.get(self.name, {}).get("cpu", machine.cpu())
        if cpu != machine.cpu():
            if worker:
                raise InputError(f"this worker's CPU is {machine.cpu()}, but the study is timed on {cpu}")
            self.name += f"-{_hash(machine.cpu())}"
        if others and self.name not in others:
            changes = ([key for key in facts if attrs["facts"].get(key) != facts[key]] for attrs in others.values())
            fewest = min(changes, key=len)
            changed = " and ".join(fewest) or "CPU"
            self.notes.append(f"The {changed} changed since the stored study, so this is a new one; the old is kept.")
        self._facts = facts
        with suppress(optuna.exceptions.DuplicatedStudyError):
            storage.create_new_study([StudyDirection.MINIMIZE] * 2, self.name)
        self._id = storage.get_study_id_from_name(self.name)
        if (version := self.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(f"storage: the study has format version {version}, newer than this autoq's; upgrade autoq")
        if self.get("facts") is None:  # it is written last
            for key, value in (
                ("format_version", FORMAT_VERSION),
                ("cpu", machine.cpu()),
                ("kernels", kernels),
                ("facts", facts),
            ):
                self.set(key, value)
        if self.get("looks") and self.get("rows looked at") is None:
            self.notes.append("This study was last judged by a more generous bound, so its verdict may now be lower.")
        if (timed_on := self.get("kernels")) != kernels:
            if worker and timed_on:
                raise InputError(f"this worker's kernels are {kernels}, but the study is timed on {timed_on}")
            self._outdate_timings(kernels)
        for stored in self._stored():
            unfinished = stored.state == TrialState.RUNNING and "trial" not in stored.user_attrs
            if unfinished and stored.user_attrs["owner"]["host"] == socket.gethostname() and not _is_held(stored):
                self.release(stored.number)

    def _outdate_timings(self, kernels: str | None) -> None:
        """Its plans, their accuracy and its looks at the holdout all still hold."""
        for key in "times torch", "baseline", "ended", "retimed":
            self.set(key, None)
        self.set("outdated", [stored.number for stored in self._stored() if "trial" in stored.user_attrs])
        self.set("kernels", kernels)
        self.notes.append("The kernels changed since the study was stored, so its trials are timed again.")

    def rows_looked_at_before(self, holdout: set[bytes]) -> set[bytes]:
        """Those of `holdout` that other studies of this model here had scored plans on, when this one first did."""
        if (known := self.get("rows looked at before")) is not None:
            return unpacked(known)
        found: set[bytes] = set()
        for study in self._storage.get_all_studies() if not self.get("looks") else ():
            attrs, facts = study.user_attrs, study.user_attrs.get("facts", {})
            if attrs.get("looks") and facts.get("model") == self._facts["model"]:
                same = holdout if facts.get("data") == self._facts["data"] else set()  # before rows were recorded
                found |= unpacked(attrs["rows looked at"]) & holdout if "rows looked at" in attrs else same
        return found

    def note_look(self, number: int, holdout: set[bytes]) -> None:
        if self.get("rows looked at") is None:
            self.set("rows looked at before", packed(self.rows_looked_at_before(holdout)))
            self.set("rows looked at", packed(holdout))
        self.set("looks", [*self.get("looks", []), number])

    def retime(self, measure: Callable[[Trial], Trial]) -> None:
        """Brings the trials that were timed on other kernels up to date."""
        outdated = self.get("outdated", [])
        if outdated and self.get("retimed") is None:
            self.set("retimed", {str(t.number): to_json(measure(t)) for t in self.trials() if t.number in outdated})
        self._parsed |= {int(number): from_json(data) for number, data in (self.get("retimed") or {}).items()}

    def get(self, key: str, default: Any = None) -> Any:
        return self._storage.get_study_user_attrs(self._id).get(key, default)

    def set(self, key: str, value: Any) -> None:
        self._storage.set_study_user_attr(self._id, key, value)

    def _stored(self) -> list[FrozenTrial]:
        return self._storage.get_all_trials(self._id, deepcopy=False)

    def trials(self) -> list[Trial]:
        """The finished ones."""
        for stored in self._stored():
            if stored.number not in self._parsed and "trial" in stored.user_attrs:
                self._parsed[stored.number] = from_json(stored.user_attrs["trial"])
        return sorted(self._parsed.values(), key=lambda trial: trial.number)

    def others_running(self) -> bool:
        return any("trial" not in stored.user_attrs and _is_held(stored) for stored in self._stored())

    def claim(self, key: str, picks: Mapping[str, tuple[int, int]], limit: int) -> int | None:
        """A trial number for the plan `key`, unless it is taken or `limit` trials are.

        `picks` has each layer's place among its choices, and their count: Optuna's parameters.
        """

        def is_free(before: float) -> bool:
            earlier = [t for t in self._stored() if t.number < before]
            taken = [t.user_attrs["key"] for t in earlier if "trial" in t.user_attrs or _is_held(t)]
            return key not in taken and len(taken) < limit

        if not is_free(float("inf")):
            return None
        owner = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
            "since": time.time(),
        }
        template = create_trial(
            state=TrialState.RUNNING,
            params={name: place for name, (place, _) in picks.items()},
            distributions={name: IntDistribution(0, count - 1) for name, (_, count) in picks.items()},
            user_attrs={"key": key, "owner": owner},
        )
        number = self._storage.get_trial_number_from_id(self._storage.create_new_trial(self._id, template))
        if is_free(number):  # of two workers that claimed at once, the lower number wins
            return number
        self.release(number)
        return None

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)

    def release(self, number: int) -> None:
        with suppress(optuna.exceptions.UpdateFinishedTrialError):
            self._storage.set_trial_state_values(self._trial_id(number), TrialState.FAIL)

    def finish(self, trial: Trial, cost: float) -> None:
        trial_id = self._trial_id(trial.number)
        self._storage.set_trial_user_attr(trial_id, "trial", to_json(trial))
        if trial.status == "complete":
            self._storage.set_trial_state_values(trial_id, TrialState.COMPLETE, [cost, trial.distortion])
        else:
            self._storage.set_trial_state_values(
                trial_id, TrialState.PRUNED if trial.status == "stopped" else TrialState.FAIL
            )


def rows_looked_at(storage: BaseStorage, model: Any) -> set[bytes]:
    """The holdout rows on which any study of that model here has scored a plan."""
    found: set[bytes] = set()
    for study in storage.get_all_studies():
        if study.user_attrs.get("facts", {}).get("model") == _hash(model):
            found |= unpacked(study.user_attrs.get("rows looked at", ""))
    return found
