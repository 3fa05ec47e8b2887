"""`autoq export`."""

import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autoq import runtimes
from autoq.commands.runs import reopen
from autoq.errors import InputError, one_line
from autoq.quant.batches import named_tensors, relative_error
from autoq.quant.builder import amend, plan_of, record_of
from autoq.quant.choice import Plan
from autoq.quant.storage.saving import load, save
from autoq.runtimes.tracing import Flat
from autoq.search.bench import Bench
from autoq.tasks.job import check_output, tuner_for

Reopened = Callable[[Any], Any]  # runs the written file on a batch


def _on(bench: Bench, runtime: str, plan: Plan) -> nn.Module:
    started = runtimes.runtime_class(runtime)(bench.builder)
    started.start(bench.splits.calibration, bench.example)
    return started.deliver(
        replace(plan, options={key: on for key, on in plan.options.items() if key in started.options})
    )


def _onnx(bench: Bench, model: Any, file: Path, batches: Sequence[Any]) -> tuple[Reopened, Plan]:
    if not hasattr(model, "graph"):
        usable = [name for name in runtimes.installed() if name != "torch"] or runtimes.names_for("onnxruntime")
        model = _on(bench, usable[0], plan_of(model))
    file.write_bytes(model.graph)
    reopened = type(model)(file.read_bytes(), model.runtime, model.signature, record_of(model))
    return lambda batch: bench.settings.caller(reopened, batch), plan_of(model)


def _torch_export(bench: Bench, model: nn.Module, file: Path, batches: Sequence[Any]) -> tuple[Reopened, Plan]:
    flat = Flat(model, bench.settings.caller, batches[0])
    inputs, shapes = flat.example(batches)
    program = torch.export.export(flat, inputs, dynamic_shapes=shapes)
    program._example_inputs = None  # the user's data has no place in the file
    with file.open("wb") as stream:
        torch.export.save(program, stream)
    with file.open("rb") as stream:
        reopened = torch.export.load(stream).module()
    return lambda batch: reopened(*flat.tensors(batch)), plan_of(model)


def _torchscript(bench: Bench, model: nn.Module, file: Path, batches: Sequence[Any]) -> tuple[Reopened, Plan]:
    flat = Flat(model, bench.settings.caller, batches[0])
    torch.jit.save(torch.jit.trace(flat, flat.example(batches)[0], check_trace=False), file)
    reopened = torch.jit.load(file)
    return lambda batch: reopened(*flat.tensors(batch)), plan_of(model)


_WRITERS = {"onnx": _onnx, "torch.export": _torch_export, "torchscript": _torchscript}


def _difference(bench: Bench, model: nn.Module, reopened: Reopened, batches: Sequence[Any]) -> float:
    """Another runtime rounds differently, which can grow to about the plan's own error, but no further."""
    worst = 0.0
    for batch in batches:
        expected, exact = (named_tensors(bench.settings.caller(m, batch)) for m in (model, bench.builder.float_model))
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
    tuner = tuner_for(config, progress=True)
    with tuner._session() as listeners:
        bench = tuner._bench(listeners)
        if bench.checksums != json.loads((run / "result.json").read_bytes())["checksums"]:
            raise InputError(f"the model or its calibration data has changed since {run} was tuned; tune it again")
        listeners.phase("Calibrating")
        bench.builder.calibrate(bench.splits.calibration, {c.observer for c in plan.values() if c.observer})
        model = _on(bench, runtime, plan)
        amend(model, source=tuner._source)
        batches = [bench.example, bench.splits.first, next(iter(bench.splits.holdout))]
        listeners.phase(f"Writing {output}")
        if kind == "autoq":
            save(model, output)
            loaded, written = load(output, bench.builder.float_model), plan_of(model)
            difference = _difference(bench, model, lambda batch: bench.settings.caller(loaded, batch), batches)
        else:
            source = model if kind == "onnx" or runtime == "torch" else _on(bench, "torch", plan)
            with tempfile.TemporaryDirectory(dir=output.parent) as scratch, warnings.catch_warnings(action="ignore"):
                try:
                    reopened, written = _WRITERS[kind](bench, source, Path(scratch, output.name), batches)
                    difference = _difference(bench, model, reopened, batches)
                except RuntimeError as error:
                    raise InputError(f"this model cannot be exported as {kind} ({one_line(error)})") from error
                Path(scratch, output.name).replace(output)
    summary = (
        f"Wrote trial {number} to {output}. Its outputs differ from the trial's by {difference:.2g} (relative L2)."
    )
    if floated := [name for name, choice in plan.items() if written[name] != choice]:
        summary += f" In float, since {kind} has no int8 form of them: {', '.join(floated)}."
    return {"trial": number, "format": kind, "output": str(output), "difference": difference, "summary": summary}
