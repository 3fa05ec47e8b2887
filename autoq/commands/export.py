"""`autoq export`."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autoq import runtimes
from autoq.commands.runs import reopen, stored
from autoq.errors import InputError, one_line
from autoq.models.batches import named_tensors, parts_of, relative_error
from autoq.models.transformers.companions import CARD
from autoq.quant.builder import amend, plan_of, record_of
from autoq.quant.choice import Plan, to_gather
from autoq.report.terminal import listening
from autoq.runtimes.onnx.shape_bounds import ShapeBounds, evaluate
from autoq.runtimes.shapes import bounds_of
from autoq.runtimes.tracing import Flat
from autoq.search.setup import Setup, measuring
from autoq.storage import folder
from autoq.storage.saving import load, save
from autoq.tasks.job import check_output, problem_for

Reopened = Callable[[Any], Any]  # runs the written file on a batch
Written = tuple[Reopened, Plan, ShapeBounds]


def _on(setup: Setup, runtime: str, plan: Plan) -> nn.Module:
    started = runtimes.runtime_class(runtime)(setup.builder)
    started.start(setup.splits.calibration, setup.workload.example)
    return started.deliver(
        replace(plan, options={key: on for key, on in plan.options.items() if key in started.options})
    )


def _onnx(setup: Setup, model: Any, file: Path, batches: Sequence[Any]) -> Written:
    if not hasattr(model, "graph"):
        usable = [name for name in runtimes.installed() if name != "torch"] or runtimes.names_for("onnxruntime")
        model = _on(setup, usable[0], plan_of(model))
    file.write_bytes(model.graph)
    reopened = type(model)(file.read_bytes(), model.runtime, model.signature, record_of(model))
    return lambda batch: setup.caller(reopened, batch), plan_of(model), model.signature.bounds


def _torch_export(setup: Setup, model: nn.Module, file: Path, batches: Sequence[Any]) -> Written:
    """The program checks its own bounds, but takes a size of 1 on trust."""
    flat = Flat(model, setup.caller, batches[0])
    program, inputs = flat.exported(batches)
    traced = bounds_of(program, inputs)
    bounds = _for_float(setup, batches, lambda own: own.exported(batches)[0].module(), traced, inputs)
    if len(bounds.conditions) > len(traced.conditions):
        raise InputError("the model branches on a size of 1, which a torch.export file would get wrong; use onnx")
    program._example_inputs = None  # the user's data has no place in the file
    with file.open("wb") as stream:
        torch.export.save(program, stream)
    with file.open("rb") as stream:
        reopened = torch.export.load(stream).module()
    return lambda batch: reopened(*flat.tensors(batch)), plan_of(model), bounds


def _for_float(setup: Setup, batches: Sequence[Any], convert: Any, bounds: ShapeBounds, inputs: Any) -> ShapeBounds:
    """Checked on the float model, where rounding hides nothing."""
    flat = Flat(setup.builder.float_model, setup.caller, batches[0])
    return flat.checked(bounds, inputs, convert(flat))


def _require(holds: Tensor, x: Tensor, message: str) -> Tensor:
    if not bool(holds):
        raise ValueError(message)
    return x


class _Guarded(nn.Module):
    """While tracing, sizes are tensors, so the conditions on them are recorded."""

    def __init__(self, flat: Flat, bounds: ShapeBounds) -> None:
        super().__init__()
        self.flat, self.bounds, self.require = flat, bounds, torch.jit.script(_require)

    def forward(self, first: Tensor, *others: Tensor) -> Any:
        shapes = {name: tensor.shape for name, tensor in zip(self.flat.names, (first, *others), strict=True)}
        sizes, message = self.bounds.sizes(shapes), f"it was exported only for {'; '.join(self.bounds.in_words())}"
        checks = [evaluate(condition, lambda leaf: sizes.get(leaf, leaf)) for condition in self.bounds.conditions]
        for name, axes in self.bounds.axes.items():
            checks += [size == sizes.get(axis, axis) for axis, size in zip(axes, shapes[name], strict=True)]
        return self.flat(self.require(torch.stack(checks).all(), first, message), *others)


def _torchscript(setup: Setup, model: nn.Module, file: Path, batches: Sequence[Any]) -> Written:
    """A trace records no bounds, so those that torch.export finds are built into it."""
    program, inputs = Flat(setup.builder.float_model, setup.caller, batches[0]).exported(batches)

    def traced(module: nn.Module) -> Any:
        return torch.jit.trace(module, tuple(inputs.values()), check_trace=False)

    flat, bounds = Flat(model, setup.caller, batches[0]), bounds_of(program, inputs)
    bounds = _for_float(setup, batches, traced, bounds, inputs)
    torch.jit.save(traced(_Guarded(flat, bounds)), file)
    reopened = torch.jit.load(file)
    return lambda batch: reopened(*flat.tensors(batch)), plan_of(model), bounds


_WRITERS = {"onnx": _onnx, "torch.export": _torch_export, "torchscript": _torchscript}


def _difference(setup: Setup, model: nn.Module, reopened: Reopened, batches: Sequence[Any]) -> float:
    """Another runtime rounds differently, which can grow to about the plan's own error, but no further."""
    worst = 0.0
    for batch in batches:
        expected, exact = (named_tensors(setup.caller(m, batch)) for m in (model, setup.builder.float_model))
        found = relative_error(named_tensors(reopened(batch)), expected)
        if not found <= 3 * relative_error(expected, exact) + 1e-3:
            raise InputError(f"the exported file's outputs differ from the trial's by {found:.1%}, so it was not kept")
        worst = max(worst, found)
    return worst


def export_trial(run: Path, overrides: list[str], trial: int | None, kind: str, output: Path) -> dict[str, Any]:
    config, (number, runtime, plan) = reopen(run, overrides, trial, needs_study=False)
    if kind != "autoq" and output.is_dir():
        raise InputError(f"--output: {output} is a folder; name the file to write")
    check_output(output.parent)
    problem, facts = problem_for(config), stored(run / "result.json", "trial", "checksums")
    with measuring(problem), listening(True, problem.terms.budget) as listeners:
        setup = Setup(problem)
        if setup.checksums != facts["checksums"]:
            raise InputError(f"the model or its calibration data has changed since {run} was tuned; tune it again")
        listeners.phase("Calibrating")
        setup.builder.calibrate(setup.splits.calibration, to_gather(plan.values()))
        plan, bounds = setup.builder.expand(plan), ShapeBounds()
        model = _on(setup, runtime, plan)
        evidence = folder.read(run / "model")[0]["evidence"] if (run / "model" / folder.MANIFEST).exists() else None
        # Another trial was not one of the finalists, as far as is known here.
        evidence = evidence and evidence | ({} if number == facts["trial"] else {"finalists": None})
        batches = [
            parts_of(b)[0] for b in (setup.workload.example, setup.splits.first, next(iter(setup.splits.holdout)))
        ]
        listeners.phase(f"Writing {output}")
        if kind == "autoq":
            handed, card = setup.handed_over(model, evidence), run / "model" / CARD
            if number == facts["trial"] and card.is_file():
                amend(handed, files={**record_of(handed).files, CARD: card.read_bytes()})
            save(handed, output)
            loaded, written = load(output, setup.builder.untouched), plan_of(model)
            difference = _difference(setup, model, lambda batch: setup.caller(loaded, batch), batches)
        else:
            source = model if kind == "onnx" or runtime == "torch" else _on(setup, "torch", plan)
            with tempfile.TemporaryDirectory(dir=output.parent) as scratch, warnings.catch_warnings(action="ignore"):
                try:
                    reopened, written, bounds = _WRITERS[kind](setup, source, Path(scratch, output.name), batches)
                    difference = _difference(setup, model, reopened, batches)
                except (RuntimeError, torch.jit.Error) as error:
                    raise InputError(f"this model cannot be exported as {kind} ({one_line(error)})") from error
                Path(scratch, output.name).replace(output)
    summary = (
        f"Wrote trial {number} to {output}. Its outputs differ from the trial's by {difference:.2g} (relative L2)."
    )
    if floated := [name for name, choice in plan.items() if written[name] != choice]:
        summary += f" In float, since {kind} has no int8 form of them: {', '.join(floated)}."
    if bounds.in_words():
        summary += f" It takes only inputs with {'; '.join(bounds.in_words())}."
    return {"trial": number, "format": kind, "output": str(output), "difference": difference, "summary": summary}
