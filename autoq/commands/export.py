"""`autoq export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from autoq.commands.runs import reopen, stored
from autoq.errors import InputError
from autoq.quant.builder import UNREACHED, plan_of, record_of
from autoq.quant.choice import Plan
from autoq.report.exports import Export, built_on, check_export, write_export
from autoq.report.terminal import listening
from autoq.runtimes.onnx.model import OnnxModel
from autoq.search.setup import Setup, measuring
from autoq.storage import folder
from autoq.storage.identity import is_as_judged, without_identity
from autoq.storage.saving import load
from autoq.tasks.job import problem_for


def _rebuilt(setup: Setup, saved: Path, runtime: str, plan: Plan, is_delivered: bool) -> nn.Module:
    evidence = folder.read(saved)[0]["evidence"] if (saved / folder.MANIFEST).exists() else None
    if evidence:
        evidence = without_identity(evidence)
        if not is_delivered:
            evidence["finalists"] = None  # it was not one of them, as far as is known here
    return setup.handed_over(built_on(setup, runtime, plan), evidence)


def _is_delivered_model(model: nn.Module, setup: Setup, plan: Plan, facts: Mapping[str, Any]) -> bool:
    """Another model may have been saved over the run's. Without the run's checksum, only its origin can be told."""
    if "model_checksum" in facts:
        return is_as_judged(model, facts["model_checksum"])
    if isinstance(model, OnnxModel):
        return True
    if (record_of(model).evidence or {}).get("weights") not in (None, setup.origin["weights"]):
        return False
    built, wanted = plan_of(model), setup.builder.expand(plan)
    return all(built.get(name) == choice or built.reasons.get(name) == UNREACHED for name, choice in wanted.items())


def export_trial(run: Path, overrides: list[str], trial: int | None, kind: str, output: Path) -> dict[str, Any]:
    config, (number, runtime, plan) = reopen(run, overrides, trial, needs_study=False)
    check_export(kind, output)
    problem, facts = problem_for(config), stored(run / "result.json", "trial", "checksums")
    saved, is_delivered = run / "model", number == facts["trial"]
    with measuring(problem), listening(True, problem.terms.budget) as listeners:
        setup = Setup(problem)
        if setup.checksums != facts["checksums"]:
            raise InputError(f"the model or its calibration data has changed since {run} was tuned; tune it again")
        if is_delivered and (saved / folder.MANIFEST).exists():
            listeners.phase("Loading the delivered model")
            model = load(saved, setup.builder.untouched)
            if not _is_delivered_model(model, setup, plan, facts):
                raise InputError(f"{saved} is not trial {number}, which the run delivered; move it, and export again")
        else:
            listeners.phase("Calibrating")
            model = _rebuilt(setup, saved, runtime, plan, is_delivered)
        listeners.phase(f"Writing {output}")
        return write_export(setup, Export(model, number, facts if is_delivered else None, kind, output))
