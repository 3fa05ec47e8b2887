"""Every stored format's version, and the steps that bring what an earlier release stored up to it.

A step takes plain data of one version and returns that of the next. To change a format, add a step to its list, which
raises its version.
"""

import base64
import hashlib
import io
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoq.errors import InputError
from autoq.quant import machine

Data = dict[str, Any]
EVERY_ROW = "every row"  # of a study's holdout, where it did not record which it had looked at


@dataclass(frozen=True)
class Format:
    steps: Sequence[Callable[[Data], Data]]  # the first leads from version 1 to 2

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def upgraded(self, data: Mapping[str, Any], version: Any, place: object) -> Data:
        if type(version) is not int or version < 1:
            raise InputError(f"{place} is damaged: its format version is {version!r}")
        if version > self.version:
            raise InputError(
                f"{place} has format version {version}, newer than this autoq's {self.version}; upgrade autoq"
            )
        found = dict(data)
        for step in self.steps[version - 1 :]:
            found = step(found)
        return found


def _evidence_1_to_2(old: Data) -> Data:
    """Format 1 held eight bytes for each row, by which the model's holder could test whether a row was in the data."""

    def checksum(*packed: str) -> str:
        data = b"".join(map(base64.b64decode, packed))
        rows = {data[start : start + 8] for start in range(0, len(data), 8)}
        return hashlib.sha256(b"".join(sorted(rows))).hexdigest()

    searched, judged = checksum(old["used"]), checksum(old["used"], old["looked_at"])
    return {"weights": None, "searched": searched, "judged": judged, "finalists": old["finalists"]}


def _manifest_1_to_2(old: Data) -> Data:
    """Format 1 left out the keys that its writer did not know, or had no use for."""
    new: Data = {"companions": [], "tables": {}, "forms": {}} | old
    new["evidence"] = _evidence_1_to_2(old["evidence"]) if old.get("evidence") else None
    new.pop("attention", None)
    timed_the_engine = new.pop("engine", False)
    if old["runtime"] != "torch":
        new["signature"] = {"bounds": {}, "masks": []} | old["signature"]
        return new | {key: {} for key in ("rewrites", "architecture", "dtypes", "aliases", "state")}
    new["signature"] = {}
    new["state"] = old.get("state", {"extra": {}, "loose": [], "holders": {}, "tensors": []})
    new["rewrites"] = {key: old["rewrites"][key] for key in ("captured", "channels_last")}
    new["rewrites"]["grafts"] = old["rewrites"].get("grafts", False)
    if not timed_the_engine and not machine.has("amx_int8"):
        # These were picked before there was an engine, which only AMX beats.
        kernels = {
            name: kernel for name, kernel in old["plan"]["kernels"].items() if kernel not in ("onednn", "int_mm")
        }
        new["plan"] = old["plan"] | {"kernels": kernels}
    return new


def _study_1_to_2(old: Data) -> Data:
    """Of a study's own attributes. Its trials hold their plans by value, and need no change.

    It did not record the choices that it was profiled for, so it will be measured again.
    """
    new = {"kernels": None} | old | {"choices": "unknown"}
    if old.get("looks") and "rows looked at" not in old:
        new["rows looked at"] = EVERY_ROW
    return new


def is_continued_by(stored: Data, facts: Data) -> bool:
    """Whether a study's attributes are those of a run with these facts.

    The same config gave format 1 another default workload and metric, and a hash does not tell those from a user's.
    """
    redefined = {"latency setting", "metric"} if stored["format_version"] == 1 else set()
    return all(stored["facts"].get(key) == facts.get(key) for key in {*stored["facts"], *facts} - redefined)


def _run_tags_1_to_2(old: Data) -> Data:
    """Of a parent run in MLflow. The first release did not record which name and description were its own."""
    new = dict(old)
    if "autoq.name" not in old and re.fullmatch(r"\w+(: (certified|observed|missed), .*)?", old["mlflow.runName"]):
        new["autoq.name"] = old["mlflow.runName"]
    verdict = re.search(
        r"^\*\*(Certified|Observed|Missed): .*\*\*\n(\n- .*)*", old.get("mlflow.note.content", ""), re.M
    )
    if "autoq.description" not in old and verdict:
        new["autoq.description"] = verdict[0]
    return new


def _call_1_to_2(old: Data) -> Data:
    """Of a logged model's call.json. A task had learnt no conventions from its data."""
    new: Data = {"dtypes": {}, "task": None} | old
    if new["task"]:
        new["task"] = {"conventions": {}} | new["task"]
    return new


def _only_additions(old: Data) -> Data:
    """A plan of format 3 may hold choices and options that format 2 lacked, such as `rotate`."""
    return old


CALL = Format([_call_1_to_2])
MANIFEST = Format([_manifest_1_to_2, _only_additions])
STUDY = Format([_study_1_to_2, _only_additions])
RUN_TAGS = Format([_run_tags_1_to_2])
PLANS = Format([_only_additions])

_MOVED_MODULES = dict.fromkeys(["autoq.quant.observers", "autoq.quant.calibration.observers"], "autoq.quant.ranges")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED_MODULES.get(module, module), name)


def unpickled(data: bytes) -> Any:
    """A logged model's architecture, which names classes by where they were when it was logged."""
    return _Unpickler(io.BytesIO(data)).load()
