"""Writes a model in one of the formats of `autoq export`, and keeps the result only if its outputs are the model's."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq import runtimes
from autoq.capture.calls import unfused
from autoq.errors import InputError, nearest, one_line, writing
from autoq.models.batches import named_tensors, parts_of, relative_error
from autoq.models.files import write_files
from autoq.models.transformers.companions import CARD
from autoq.models.transformers.decoding import can_generate
from autoq.problem import Problem
from autoq.quant import machine
from autoq.quant.builder import plan_of, record_of
from autoq.quant.choice import Plan, to_gather_for
from autoq.quant.provenance import could_be_made_from
from autoq.report.engine_card import engine_card
from autoq.report.export_verdict import Verdict, are_identical, kept, scored_again, without_verdict
from autoq.runtimes.engine import folder as engine_folder
from autoq.runtimes.engine.model import EngineModel, Notes, generation_notes, write_notes
from autoq.runtimes.engine.tokens import compare_tokens
from autoq.runtimes.engine.writer import WrittenEngine, write_engine
from autoq.runtimes.onnx.model import OnnxModel
from autoq.runtimes.onnx.shape_bounds import ShapeBounds, evaluate
from autoq.runtimes.shapes import bounds_of
from autoq.runtimes.tracing import Flat, layout_of
from autoq.search.setup import Setup, measuring
from autoq.storage.identity import is_as_judged
from autoq.storage.saving import load, save

FORMATS = ("autoq", "engine", "onnx", "torch.export", "torchscript")

_ROUNDING = 1e-3  # a relative difference that needs no other excuse

Reopened = Callable[[Any], Any]  # runs the written file on a batch
Written = tuple[Reopened, Plan, ShapeBounds]


class Export(NamedTuple):
    """What is to be written."""

    model: nn.Module  # as it is handed over
    trial: int
    facts: Mapping[str, Any] | None  # the run's, if this is the trial that it judged
    kind: str
    output: Path


class _Outcome(NamedTuple):
    difference: float
    remarks: Sequence[str] = ()
    verdict: str | None = None


class _Comparison(NamedTuple):
    difference: float  # the largest on any batch
    is_identical: bool


class _Differs(InputError):
    """The written outputs are too far from the model's on this batch."""

    def __init__(self, difference: float, batch: Any) -> None:
        super().__init__(f"the exported outputs differ from the trial's by {difference:.1%}, so nothing was kept")
        self.batch = batch


def _started(setup: Setup, runtime: str, plan: Plan) -> tuple[Any, Plan]:
    """The runtime, and the plan with only the switches that it has."""
    setup.builder.calibrate(setup.splits.calibration, to_gather_for(plan))
    plan = setup.builder.expand(plan)
    started = runtimes.runtime_class(runtime)(setup.builder)
    setup.start_runtime(started)
    return started, replace(plan, options={key: on for key, on in plan.options.items() if key in started.options})


def built_on(setup: Setup, runtime: str, plan: Plan) -> nn.Module:
    started, plan = _started(setup, runtime, plan)
    return started.deliver(plan)


def _onnx_runtime() -> str:
    """For a plan that was tuned on torch."""
    return ([name for name in runtimes.installed() if name != "torch"] or runtimes.names_for("onnxruntime"))[0]


def _onnx(setup: Setup, model: Any, file: Path, batches: Sequence[Any]) -> Written:
    if not isinstance(model, OnnxModel):
        model = built_on(setup, _onnx_runtime(), plan_of(model))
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


def _difference(
    setup: Setup, model: nn.Module, reopened: Reopened, batches: Iterable[Any], call: Callable[[nn.Module, Any], Any]
) -> _Comparison:
    """Another runtime rounds differently, which can grow to about the plan's own error. More is a fault."""
    worst, is_identical = 0.0, True
    for batch in batches:
        expected, outputs = named_tensors(call(model, batch)), named_tensors(reopened(batch))
        found = relative_error(outputs, expected)
        is_identical = is_identical and are_identical(outputs, expected)
        if not found <= _ROUNDING:
            exact = named_tensors(call(setup.builder.float_model, batch))
            if not found <= 3 * relative_error(expected, exact) + _ROUNDING:
                raise _Differs(found, batch)
        worst = max(worst, found)
    return _Comparison(worst, is_identical)


def _some_batches(setup: Setup) -> list[Any]:
    batches = setup.workload.example, setup.splits.first, next(iter(setup.splits.holdout))
    return [parts_of(batch)[0] for batch in batches]


def _has_the_datas_inputs(setup: Setup, batch: Any) -> bool:
    """A batch that was only timed may have others, as a prompt has a mask that windows of text lack."""
    (args, kwargs), (usual_args, usual_kwargs) = map(setup.caller.inputs, (batch, setup.splits.first))
    return len(args) == len(usual_args) and kwargs.keys() == usual_kwargs.keys()


def _all_batches(setup: Setup) -> Iterator[Any]:
    splits = setup.splits
    timed = [batch for batch in setup.workload.batches if _has_the_datas_inputs(setup, batch)]
    for batch in chain(timed, splits.calibration, splits.validation, splits.holdout):
        yield from parts_of(batch)


def _on_torch(setup: Setup, model: nn.Module) -> nn.Module:
    return built_on(setup, "torch", plan_of(model)) if isinstance(model, OnnxModel) else model


def _as_saved(setup: Setup, export: Export) -> _Outcome:
    save(export.model, export.output)
    loaded = load(export.output, setup.builder.untouched)
    comparison = _difference(setup, export.model, partial(setup.caller, loaded), _some_batches(setup), setup.caller)
    is_judged = export.facts and is_as_judged(loaded, export.facts.get("model_checksum"))
    return _Outcome(comparison.difference, verdict=export.facts["verdict"] if export.facts and is_judged else None)


def _as_file(setup: Setup, export: Export) -> _Outcome:
    model, kind, output, batches = export.model, export.kind, export.output, _some_batches(setup)
    source = model if kind == "onnx" else _on_torch(setup, model)
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch, warnings.catch_warnings(action="ignore"):
        try:
            reopened, written, bounds = _WRITERS[kind](setup, source, Path(scratch, output.name), batches)
            difference = _difference(setup, model, reopened, batches, setup.caller).difference
        except _Differs as error:
            if kind != "onnx":
                raise
            started, plan = _started(
                setup, str(model.runtime) if isinstance(model, OnnxModel) else _onnx_runtime(), written
            )
            raise InputError(f"{error}. {started.difference_from_torch(plan, error.batch)}") from None
        except (RuntimeError, torch.jit.Error) as error:
            raise InputError(f"this model cannot be exported as {kind} ({one_line(error)})") from error
        Path(scratch, output.name).replace(output)
    remarks = []
    if floated := [name for name, choice in plan_of(model).items() if written[name] != choice]:
        remarks.append(f"In float, since {kind} has no int8 form of them: {', '.join(floated)}.")
    if bounds.in_words():
        remarks.append(f"It takes only inputs with {'; '.join(bounds.in_words())}.")
    return _Outcome(difference, remarks)


def _engine_verdict(setup: Setup, export: Export, engine: EngineModel, is_identical: bool) -> Verdict:
    if export.facts is None:
        return without_verdict("the run judged another trial")
    if isinstance(export.model, OnnxModel):
        return without_verdict("the run judged the model on another runtime")
    scores_generation = any(goal.scoring.generates for goal in setup.goals)
    if scores_generation and engine.why_no_generation:
        return without_verdict("the run judged generated text")
    if is_identical and not scores_generation and is_as_judged(export.model, export.facts.get("model_checksum")):
        return kept(export.facts["verdict"])
    return scored_again(setup, engine, export.facts["verdict"], record_of(export.model).evidence or {})


def _evidence(setup: Setup, export: Export, source: nn.Module, verdict: Verdict) -> dict[str, Any] | None:
    """What `verify` needs. It can certify only an export that has a verdict."""
    evidence = record_of(export.model).evidence
    if evidence and not verdict.word:
        evidence = evidence | {"finalists": None}
    if evidence and not evidence.get("weights") and could_be_made_from(source, setup.builder):
        evidence = evidence | {"weights": setup.origin["weights"]}  # older runs kept none
    return evidence


def _on_generation(setup: Setup, source: nn.Module, engine: EngineModel, written: WrittenEngine) -> list[str]:
    """Compares the tokens, and says what a user of `generate` must know."""
    if isinstance(written.generation, str):
        return [f"It cannot generate, since {written.generation}."] if can_generate(source) else []
    batches = (part for batch in setup.splits.validation for part in parts_of(batch))
    return [str(compare_tokens(source, engine, written.generation, batches)), *written.generation.limits]


def _as_engine(setup: Setup, export: Export) -> _Outcome:
    source = _on_torch(setup, export.model)
    batches = [batch for batch in _some_batches(setup) if _has_the_datas_inputs(setup, batch)]
    flat = Flat(source, setup.caller, batches[0])
    notes = Notes(layout_of(setup.caller(source, batches[0])), None, None, machine.describe())
    if can_generate(source):
        notes = notes._replace(generation=generation_notes(source))

    def call_unfused(model: nn.Module, inputs: Sequence[Tensor]) -> Any:
        with unfused():
            return Flat(model, setup.caller, batches[0]).call([tensor.clone() for tensor in inputs])

    with engine_folder.drafted(export.output) as draft:
        written = write_engine(draft, flat, batches, _all_batches(setup), notes)
        with EngineModel(draft) as engine:
            difference, is_identical = _difference(
                setup, export.model, lambda batch: engine(*flat.tensors(batch)), _all_batches(setup), setup.caller
            )
            _difference(setup, source, lambda inputs: engine(*inputs), written.probes, call_unfused)
            generation = _on_generation(setup, source, engine, written)
            verdict = _engine_verdict(setup, export, engine, is_identical)
        write_notes(draft, notes._replace(verdict=verdict.word, evidence=_evidence(setup, export, source, verdict)))
        with EngineModel(draft) as engine:
            files = engine_folder.companions_among(record_of(export.model).files)
            card = engine_card(engine, written, export.facts, verdict, generation, setup, files)
        write_files(draft, files | {CARD: card.encode()})
    remarks = [*(f"It has no program for {inputs}, where {why}." for why, inputs in written.gaps.items()), *generation]
    return _Outcome(
        difference, [verdict.basis, "Its README.md gives the bounds on its inputs.", *remarks], verdict.word
    )


def check_export(kind: str, output: Path) -> None:
    """Refuses what it can before any work."""
    if kind not in FORMATS:
        raise InputError(f'format: "{kind}" is unknown{nearest(str(kind), FORMATS)}')
    if kind in _WRITERS and output.is_dir():
        raise InputError(f"{output} is a folder; name the file to write")
    if kind == "engine":
        engine_folder.check_place(output)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)


def write_export(setup: Setup, export: Export) -> dict[str, Any]:
    write = {"autoq": _as_saved, "engine": _as_engine}.get(export.kind, _as_file)
    difference, remarks, verdict = write(setup, export)
    done = f"Wrote trial {export.trial} to {export.output}."
    summary = " ".join([done, f"Its outputs differ from the trial's by {difference:.2g} (relative L2).", *remarks])
    facts = {"trial": export.trial, "format": export.kind, "output": str(export.output), "difference": difference}
    return facts | {"verdict": verdict, "summary": summary}


def export_delivered(
    problem: Problem, model: nn.Module, facts: Mapping[str, Any], path: str | os.PathLike[str], kind: str
) -> dict[str, Any]:
    """For `Result.export`."""
    check_export(kind, Path(path))
    if not is_as_judged(model, facts["model_checksum"]):
        raise InputError(
            "result.model's weights have changed since it was judged, so the run's verdict is not theirs; "
            "result.deliver(result.trial) builds the judged model again"
        )
    with measuring(problem):
        setup = Setup(problem)
        if setup.checksums != facts["checksums"]:
            raise InputError("the model has changed since it was tuned; tune it again")
        return write_export(setup, Export(model, facts["trial"], facts, kind, Path(path)))
