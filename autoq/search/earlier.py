"""The plan that `start_from` names: reading it, and fitting it to this run's model, space and machine."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autoq.errors import InputError
from autoq.quant.choice import SKIP, Plan
from autoq.runtimes.base import Runtime
from autoq.search.setup import Setup
from autoq.search.strategy import Search
from autoq.storage import folder


@dataclass(frozen=True)
class Earlier:
    plan: Plan
    runtime: str | None = None
    evidence: dict[str, Any] | None = None  # a saved model's

    def expanded(self, setup: Setup) -> Plan:
        """Refuses a plan for another architecture."""
        try:
            return setup.builder.expand(self.plan)
        except InputError as error:
            raise InputError(f"start_from: it is for another model ({error})") from None

    def was_picked_on_this_holdout(self, setup: Setup) -> bool:
        """Whether, for these very weights, it was chosen after a look at these rows, and so was never certifiable."""
        evidence = self.evidence or {}
        same = all(evidence.get(key) and evidence[key] == setup.origin[key] for key in ("weights", "judged"))
        return same and not evidence["finalists"]


def _plan_file(path: Path) -> Plan:
    try:
        return Plan.from_dict(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} does not hold a plan, as a run's plan.json does") from None


def read_earlier(source: str | Plan) -> Earlier:
    """From a run's folder, a saved model or a plan.json. No weights are read."""
    if isinstance(source, Plan):
        return Earlier(source)
    path = Path(source).expanduser()
    try:
        if path.is_file() and path.name != folder.MANIFEST:
            return Earlier(_plan_file(path))
        for place in path.parent if path.is_file() else path, path / "model":
            if (place / folder.MANIFEST).is_file():
                manifest, _ = folder.read(place)
                return Earlier(Plan.from_dict(manifest["plan"]), manifest["runtime"], manifest["evidence"])
        if (path / "plan.json").is_file():  # a report without its model, as MLflow keeps it
            return Earlier(_plan_file(path / "plan.json"))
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
