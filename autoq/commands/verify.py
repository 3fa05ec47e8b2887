"""`autoq verify`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from autoq.config import Config
from autoq.errors import InputError, require
from autoq.measure.goals import MOST_FINALISTS
from autoq.measure.grading import Grade, Holdout
from autoq.quant import machine
from autoq.quant.builder import record_of, size_of
from autoq.quant.provenance import could_be_made_from
from autoq.report.terminal import listening
from autoq.runtimes.engine.folder import changed_files
from autoq.runtimes.engine.model import EngineModel, is_engine_folder
from autoq.runtimes.onnx.model import OnnxModel
from autoq.search.setup import Setup, measuring
from autoq.search.study import open_storage, quiet_optuna, rows_looked_at
from autoq.storage import folder
from autoq.storage.saving import load
from autoq.tasks.job import problem_for

_LEAST_NOISE = 0.05  # by which a latency may be over its limit


def _rows_looked_at(setup: Setup, storage: str) -> set[bytes]:
    """By this model's studies. A saved model holds nothing of single rows, so only their storage can tell."""
    if "://" not in storage and not Path(storage).is_file():
        return set()
    with quiet_optuna():
        return rows_looked_at(open_storage(storage), setup.model_identity)


def _graded(setup: Setup, model: nn.Module, evidence: Mapping[str, Any], storage: str) -> tuple[Holdout, Grade]:
    """Rows that the model's search or its verdict used certify nothing new. Its own verdict can be repeated."""
    looked_at, objection = set[bytes](), None
    finalists = evidence.get("finalists") or MOST_FINALISTS
    if not evidence.get("searched"):
        objection = "It cannot be certified, since it does not record which data it was made from."
    elif evidence["searched"] != setup.origin["searched"]:
        objection = (
            "It cannot be certified, since the calibration and validation rows are not those that it was tuned on, "
            "and the holdout may hold some of those."
        )
    elif evidence["judged"] != setup.origin["judged"]:
        looked_at = _rows_looked_at(setup, storage)
        if not (evidence["finalists"] or looked_at):
            objection = (
                "It cannot be certified, since it was picked after a look at a holdout, and the config's storage has "
                "no study that says which rows those were. Set search.storage to its study's."
            )
    elif not evidence["finalists"]:
        objection = "An earlier look used this holdout without planning to certify this model, so it cannot now."
    holdout = Holdout(setup.holdout(looked_at), looked_at)
    return holdout, holdout.grade(model, finalists, objection)


def _has_other_weights(setup: Setup, model: nn.Module, evidence: Mapping[str, Any]) -> bool:
    if evidence.get("weights"):
        return bool(evidence["weights"] != setup.origin["weights"])
    if isinstance(model, OnnxModel):
        require("onnx", model.runtime)
        from autoq.runtimes.onnx.provenance import graph_could_be_made_from

        return not graph_could_be_made_from(model, setup.builder)
    return not could_be_made_from(model, setup.builder)


class _Saved(NamedTuple):
    model: nn.Module
    evidence: Mapping[str, Any]
    bytes: int
    machine: Mapping[str, Any]
    on_torch: bool  # otherwise it has threads of its own


def _reader(saved: Path) -> Callable[[nn.Module], _Saved]:
    """Refuses a wrong folder at once. What it returns takes the float model."""
    if is_engine_folder(saved):
        with EngineModel(saved) as engine:
            notes, size = engine.notes, engine.file.stat().st_size
        if changed := changed_files(saved):
            raise InputError(f"{saved} has changed since it was exported, in {', '.join(changed)}; export it again")
        if not (notes.evidence or {}).get("weights"):
            raise InputError(f"{saved} does not say which weights it was made from; verify the run's model folder")
        return lambda eager: _Saved(EngineModel(saved), notes.evidence or {}, size, notes.machine, False)
    manifest, _ = folder.read(saved)

    def read(eager: nn.Module) -> _Saved:
        model, on_torch = load(saved, eager), manifest["runtime"] == "torch"
        size = size_of(model) if on_torch else manifest["data"]["bytes"]
        return _Saved(model, record_of(model).evidence or {}, size, manifest["machine"], on_torch)

    return read


def check(saved: Path, config: Config, min_speedup: float | None) -> dict[str, Any]:
    read = _reader(saved)
    problem = problem_for(config.model_copy(update={"runtime": "torch"}))
    terms = problem.terms
    if min_speedup is None:
        min_speedup = 1.0 if terms.objective == "latency" and not terms.limits.given else 0.0
    with measuring(problem), listening(True, terms.budget) as listener:
        setup = Setup(problem)
        model, evidence, size, tuned_on, on_torch = read(eager := setup.builder.float_model)
        if setup.generates and isinstance(model, EngineModel) and model.why_no_generation:
            raise InputError(
                f"the config scores or times the generation of text, and this export cannot generate, since "
                f"{model.why_no_generation}; verify the run's model folder"
            )
        listener.phase("Scoring both models on the holdout")
        other_weights = _has_other_weights(setup, model, evidence)
        holdout, grade = _graded(setup, model, evidence, config.storage)
        listener.phase("Timing them side by side")
        ms, (floats, timing) = setup.workload.race(eager, [eager, model], 6.0, (7, 101), settle=not on_torch)
    main, budget, speedup = grade.findings[0], terms.budget, floats.value / timing.value
    costs = {"latency_ms": ms * timing.value, "size_mb": size / 1e6}
    leeway = {"latency_ms": 1 + max(_LEAST_NOISE, 2 * timing.noise), "size_mb": 1}
    accurate = grade.verdict == "certified" or (grade.verdict == "observed" and not terms.strict)
    problems = []
    if other_weights:
        problems.append("it was made from other weights than the config's model has")
    if not accurate:
        problems.append("it does not keep the budget")
    if speedup < min_speedup:
        problems.append(f"it is below {min_speedup:g}× float")
    problems += [
        f"its {name} is {costs[name]:.3g}, over the limit of {limit:g}"
        for name, limit in terms.limits.given.items()
        if costs[name] > limit * leeway[name]
    ]
    at_most = "" if grade.drop_bound is None else f" (at most {budget.show(grade.drop_bound)})"
    outcome = "Failed: " + " and ".join(problems) if problems else "Passed"
    summary = (
        f"{outcome}. The model runs at {speedup:.2f}× the speed of eager float on {machine.cpu()}, with a "
        f"{setup.workload.statistic} latency of {costs['latency_ms']:.3g} ms; its {main.name} drop is "
        f"{budget.show(main.drop)}{at_most} against a budget of {budget.show(budget.limit)}: {grade.verdict}."
    )
    remarks = [*grade.reasons, *holdout.notes()]
    if grade.verdict == "certified":
        remarks += holdout.caveats()
    if not evidence.get("weights"):
        compared = "they" if on_torch else "only its unsmoothed int8 linear layers"
        remarks.append(f"It has no checksum of its float weights, so {compared} were compared, to within rounding.")
    return costs | {
        "passed": not problems,
        "other_weights": other_weights,
        "verdict": grade.verdict,
        "drop": main.drop,
        "drop_bound": grade.drop_bound,
        "rows_to_settle": grade.rows_to_settle,
        "metric": main.metric,
        "float_metric": main.float_metric,
        "checks": [found.to_dict(bound) for found, bound in zip(grade.findings[1:], grade.bounds[1:], strict=True)],
        "speedup": speedup,
        "rows_per_second": 1e3 * setup.workload.rows / (ms * (timing.mean or timing.median)),
        "machine": machine.describe(),
        "tuned_on": tuned_on,
        "summary": " ".join([summary, *remarks]),
    }
