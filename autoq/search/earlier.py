"""The plan that `start_from` names: reading it, and fitting it to this run's model, space and machine."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoq.errors import InputError
from autoq.quant.choice import SKIP, Plan
from autoq.runtimes.base import Runtime
from autoq.search.judged_plan import JudgedPlan, evidence_for
from autoq.search.setup import Setup
from autoq.search.strategy import Search
from autoq.storage import folder


@dataclass(frozen=True)
class Earlier:
    plan: Plan
    runtime: str | None = None
    evidence: Mapping[str, Any] | None = None  # of the run that delivered it

    @classmethod
    def of(cls, plan: Plan) -> "Earlier":
        return cls(plan, evidence=evidence_for(plan))

    def expanded(self, setup: Setup) -> Plan:
        """Refuses a plan for another architecture."""
        try:
            return setup.builder.expand(self.plan)
        except InputError as error:
            raise InputError(f"start_from: it is for another model ({error})") from None

    def objection(self, setup: Setup) -> str | None:
        """Why this holdout cannot certify it: it may owe its place to some of these rows."""
        evidence = self.evidence or {}
        if not evidence.keys() >= {"weights", "searched", "judged", "finalists"}:
            return "no run's record says how it was chosen"
        if not evidence["finalists"]:
            return "it was picked after a look at a holdout"
        is_akin = any(evidence[key] == setup.origin[key] for key in ("weights", "judged"))
        if is_akin and evidence["searched"] != setup.origin["searched"]:
            return "it was tuned on other calibration and validation rows, and the holdout may hold some of those"
        return None


def _plan_file(path: Path) -> Plan:
    try:
        return JudgedPlan.from_dict(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} does not hold a plan, as a run's plan.json does") from None


def _saved_model(place: Path) -> Earlier | None:
    if not (place / folder.MANIFEST).is_file():
        return None
    manifest, _ = folder.read(place)
    return Earlier(Plan.from_dict(manifest["plan"]), manifest["runtime"], manifest["evidence"])


def read_earlier(source: str | Plan) -> Earlier:
    """From a run's folder, a saved model or a plan.json. No weights are read."""
    if isinstance(source, Plan):
        return Earlier.of(source)
    path = Path(source).expanduser()
    try:
        if path.is_file() and path.name != folder.MANIFEST:
            plan, beside = _plan_file(path), _saved_model(path.parent / "model")
            return beside if beside and beside.plan == plan else Earlier.of(plan)
        if saved := _saved_model(path.parent if path.is_file() else path) or _saved_model(path / "model"):
            return saved
        if (path / "plan.json").is_file():  # a report without its model, as MLflow keeps it
            return Earlier.of(_plan_file(path / "plan.json"))
    except (InputError, OSError) as error:
        raise InputError(f"start_from: {error}") from None
    problem = "is neither a finished run's folder nor a saved model" if path.exists() else "does not exist"
    raise InputError(f"start_from: {path} {problem}")


def fitted(plan: Plan, search: Search, runtime: Runtime) -> Plan:
    """The closest plan in the space. A layer keeps its kernel if this machine has it, and so needs no timing."""
    closest, layers = search.plan(plan), runtime.builder.layers
    kernels = {
        name: kernel
        for name, kernel in plan.kernels.items()
        if name in closest and kernel in runtime.kernels(layers[name], closest[name], False)
    }
    reasons = {name: "the earlier plan has it so" for name, choice in closest.items() if choice == SKIP}
    return Plan(closest.choices, closest.options, reasons, kernels)
