"""The trials of one search, in an Optuna storage that outlives a process and that workers share."""

import hashlib
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError, ExperimentalWarning, UpdateFinishedTrialError
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from autoq.errors import InputError, one_line
from autoq.measure.rows import packed, unpacked
from autoq.measure.waiting import waiting_for
from autoq.passwords import masked
from autoq.quant import machine
from autoq.quant.choice import Choice, digest
from autoq.search import claims
from autoq.search.journal import Journal
from autoq.search.trial import Trial, from_json, to_json
from autoq.storage import migrations

Storage = BaseStorage
# How the keys begin of the attributes that hold for one set of kernels and choices.
_MEASURED_ONCE = "times ", "first token ", "harm", "shares", "baseline", "last race", "ended"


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
        beats = {"heartbeat_interval": claims.RENEWAL_SECONDS, "grace_period": claims.GRACE_SECONDS}
        with (
            waiting_for(f"the database {masked(storage, storage)}"),
            warnings.catch_warnings(action="ignore", category=ExperimentalWarning),
        ):
            return RDBStorage(storage, engine_kwargs={"pool_pre_ping": True}, **beats)  # type: ignore[arg-type]
    except Exception as error:
        # Drivers quote the URL in their messages.
        raise InputError(masked(f"storage: cannot open {storage} ({one_line(error)})", storage)) from None


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def _studies_in(storage: BaseStorage) -> dict[str, dict[str, Any]]:
    """The attributes of autoq's studies there, by name."""
    return {study.study_name: study.user_attrs for study in storage.get_all_studies() if "facts" in study.user_attrs}


def _upgraded(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return migrations.STUDY.upgraded(attributes, attributes["format_version"], "storage: a study")


def _with_looks(storage: BaseStorage, model_hash: str) -> list[dict[str, Any]]:
    """That model's studies that have scored plans on a holdout."""
    studies = [_upgraded(own) for own in _studies_in(storage).values() if own["facts"]["model"] == model_hash]
    return [attributes for attributes in studies if attributes.get("looks")]


def rows_looked_at(storage: BaseStorage, model: Any) -> set[bytes]:
    """The holdout rows on which studies are known to have scored plans. `model` is as in a study's identity."""
    recorded = [attributes["rows looked at"] for attributes in _with_looks(storage, _hash(model))]
    return {row for rows in recorded if rows != migrations.EVERY_ROW for row in unpacked(rows)}


def plan_key(trial: Trial) -> str:
    return f"{trial.runtime} {digest(trial.plan)}"


class Study:
    """Named by its model, data and settings, so that a change to one of them never meets old trials."""

    def __init__(self, storage: BaseStorage, identity: Mapping[str, Any], worker: bool, kernels: str | None) -> None:
        """`kernels` names the kernel set, where the timings depend on one."""
        self._storage, self.notes = storage, list[str]()
        self._parsed: dict[int, Trial] = {}
        self._keys: dict[int, str] = {}
        self._facts = {key: _hash(value) for key, value in identity.items()}
        self.name = self._name(worker)
        with suppress(DuplicatedStudyError):
            storage.create_new_study([StudyDirection.MINIMIZE] * 2, self.name)
        self._id = storage.get_study_id_from_name(self.name)
        if self.get("facts") is None:
            self.set("format_version", migrations.STUDY.version)
            self.set("cpu", machine.cpu())
            self.set("kernels", kernels)
            self.set("facts", self._facts)  # last, since it marks the study as whole
        self._upgrade()
        if self.get("rows looked at") == migrations.EVERY_ROW:
            self.notes.append("This study was last judged by a more generous bound, so its verdict may now be lower.")
        if (timed_on := self.get("kernels")) != kernels:
            if worker and timed_on:
                raise InputError(f"this worker's kernels are {kernels}, but the study is timed on {timed_on}")
            self._outdate()
            self.set("kernels", kernels)
            self.notes.append("The kernels changed since the study was stored, so its trials are measured again.")
        running = [stored.number for stored in self._stored() if stored.state == TrialState.RUNNING]
        taken = {stored.number for stored in self._taken()}  # read second, or a new claim would seem abandoned
        for number in running:
            if number not in taken:
                self._release(number)

    def _name(self, worker: bool) -> str:
        """That of the stored study which this one continues, or else a new one."""
        others = _studies_in(self._storage)
        alike = [name for name, own in others.items() if migrations.is_continued_by(own, self._facts)]
        if here := [name for name in alike if others[name]["cpu"] == machine.cpu()]:
            return next((name for name in here if others[name]["facts"] == self._facts), here[-1])
        if alike and worker:
            cpu = others[alike[0]]["cpu"]
            raise InputError(f"this worker's CPU is {machine.cpu()}, but the study is timed on {cpu}")
        if others:
            stored = [attributes["facts"] for attributes in others.values()]
            changes = ([key for key, fact in self._facts.items() if facts.get(key) != fact] for facts in stored)
            fewest = min(changes, key=len)
            changed = " and ".join(fewest) or "CPU"
            self.notes.append(f"The {changed} changed since the stored study, so this is a new one; the old is kept.")
        name = f"autoq-{_hash(self._facts)}"
        while name in others:
            name += f"-{_hash(machine.cpu())}"
        return name

    def _upgrade(self) -> None:
        stored = dict(self._storage.get_study_user_attrs(self._id))
        if stored["format_version"] == migrations.STUDY.version:
            return
        for key, value in (_upgraded(stored) | {"facts": self._facts}).items():
            if key not in stored or stored[key] != value:
                self.set(key, value)
        self.set("format_version", migrations.STUDY.version)
        self.notes.append("An earlier autoq stored this study. Its trials are kept.")

    def _outdate(self) -> None:
        """Its plans, its finalists and its looks at the holdout all still hold."""
        for key in list(self._storage.get_study_user_attrs(self._id)):
            if key.startswith(_MEASURED_ONCE):
                self.set(key, None)
        self.set("outdated", [trial.number for trial in self.trials()])
        self.set("retimed", None)

    def refresh(self, spaces: Mapping[str, Mapping[str, Sequence[Choice]]], measure: Callable[[Trial], Trial]) -> None:
        """Measures again what was measured on other kernels, or for other choices than each runtime's in `spaces`."""
        choices = _hash({name: {n: [c.to_dict() for c in cs] for n, cs in own.items()} for name, own in spaces.items()})
        if (stored := self.get("choices")) != choices:
            if stored is not None:
                self._outdate()
            self.set("choices", choices)
        if (outdated := self.get("outdated")) and self.get("retimed") is None:
            self.set("retimed", {str(t.number): to_json(measure(t)) for t in self.trials() if t.number in outdated})
        for number, data in (self.get("retimed") or {}).items():
            self._parsed[int(number)] = from_json(data)
            self._keys[int(number)] = plan_key(self._parsed[int(number)])

    def rows_looked_at_before(self, holdout: set[bytes]) -> set[bytes]:
        """Those of `holdout` that other studies of this model here had scored plans on, when this one first did."""
        if (known := self.get("rows looked at before")) is not None:
            return unpacked(known)
        found: set[bytes] = set()
        for other in [] if self.get("looks") else _with_looks(self._storage, self._facts["model"]):
            if other["rows looked at"] != migrations.EVERY_ROW:
                found |= unpacked(other["rows looked at"]) & holdout
            elif other["facts"]["data"] == self._facts["data"]:
                found |= holdout
        return found

    def note_look(self, number: int, holdout: set[bytes]) -> None:
        if self.get("rows looked at") in (None, migrations.EVERY_ROW):
            self.set("rows looked at before", packed(self.rows_looked_at_before(holdout)))
            self.set("rows looked at", packed(holdout))
        self.set("looks", [*self.get("looks", []), number])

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

    def _taken(self) -> list[FrozenTrial]:
        """Those that are finished, or that a living worker is measuring."""
        stored = self._stored()
        if claims.end_silent_trials(self._storage, self.name, stored):
            stored = self._stored()
        return [own for own in stored if "trial" in own.user_attrs or claims.is_held(self._storage, own)]

    def others_running(self) -> bool:
        return any("trial" not in stored.user_attrs for stored in self._taken())

    def _is_free(self, key: str, limit: int, before: float = math.inf) -> bool:
        taken = [stored for stored in self._taken() if stored.number < before]
        keys = {own for stored in taken for own in (stored.user_attrs["key"], self._keys.get(stored.number))}
        return key not in keys and len(taken) < limit

    @contextmanager
    def claimed(self, key: str, limit: int) -> Iterator[int | None]:
        """A trial number for the plan `key`, unless it is taken or `limit` trials are. It is held within the block."""
        if not self._is_free(key, limit):
            yield None
            return
        owner = claims.new_owner()
        template = create_trial(state=TrialState.RUNNING, user_attrs={"key": key, "owner": owner})
        trial_id = self._storage.create_new_trial(self._id, template)
        number = self._storage.get_trial_number_from_id(trial_id)
        try:
            with claims.renewing(self._storage, trial_id, owner):
                # Of two workers that claimed at once, the lower number wins.
                yield number if self._is_free(key, limit, before=number) else None
        finally:
            if self._storage.get_trial(trial_id).state == TrialState.RUNNING:
                self._release(number)

    def _trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)

    def _release(self, number: int) -> None:
        with suppress(UpdateFinishedTrialError):
            self._storage.set_trial_state_values(self._trial_id(number), TrialState.FAIL)

    def finish(self, trial: Trial, cost: float) -> bool:
        """False if the claim had lapsed, so that the plan is open to other workers again."""
        trial_id = self._trial_id(trial.number)
        state = {"complete": TrialState.COMPLETE, "stopped": TrialState.PRUNED, "failed": TrialState.FAIL}[trial.status]
        values = [cost, trial.distortion] if trial.status == "complete" else None
        try:
            self._storage.set_trial_user_attr(trial_id, "trial", to_json(trial))
        except UpdateFinishedTrialError:
            return False
        with suppress(UpdateFinishedTrialError):
            self._storage.set_trial_state_values(trial_id, state, values)
        return True
