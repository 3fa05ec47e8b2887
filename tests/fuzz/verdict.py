"""Runs a case fused and unfused, and says whether the two are the same model."""

import itertools
import re
import warnings
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

import autoq
from autoq.capture.report import fusion_of
from tests.fuzz.float64 import in_float64
from tests.fuzz.rounding import Differences, noisy

# A module may be refused for what it does. These reasons say that the fault is the compiler's.
_COMPILER_FAULT = re.compile(r"changed its output|do not run|program stopped|verif|compil|\bpass\b")
_NOT_FINITE = re.compile("NaN|infinit")
_BRANCH_RUNS = 20  # with noise. A branch that rounding decides goes either way in about every other run.
# Where a tensor lies is the engine's affair, so a program need not fail where `view` does.
_NEEDS_A_LAYOUT = re.compile("view size is not compatible|single memory location|Unsupported memory format")


class Failure(Exception):
    def __init__(self, kind, message):
        super().__init__(kind, message)
        self.kind, self.message = kind, message

    def __str__(self):
        return self.message


@dataclass
class Verdict:
    failure: Failure | None = None
    compared: int = 0  # calls
    fused: int = 0  # calls that ran the whole module as a program with native code in it
    excused: int = 0  # calls that differed by more than rounding, where torch had no correct digit
    refusals: set[str] = field(default_factory=set)


def reported(model, *args, **kwargs):
    """The model's output, and the fusion report on that call. Raises Failure if that blames the compiler."""
    outputs = []
    report = fusion_of(model, lambda: outputs.append(model(*args, **kwargs)))
    for part in report:
        reason = part.get("reason", "")
        if _COMPILER_FAULT.search(reason) and not _NOT_FINITE.search(reason):
            raise Failure("refused", f"{part['module'] or 'the module'} is not fused: {reason}")
    return outputs[0], report


def _addresses(tensor):
    addresses = torch.tensor(tensor.data_ptr())
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = addresses[..., None] + torch.arange(size) * stride * tensor.element_size()
    return addresses.flatten()


def _overlap(a, b):
    first, second = a.untyped_storage(), b.untyped_storage()
    start = max(first.data_ptr(), second.data_ptr())
    end = min(first.data_ptr() + first.nbytes(), second.data_ptr() + second.nbytes())
    return start < end and bool(torch.isin(_addresses(a), _addresses(b)).any())


def _aliases(outputs, others):
    """Each way in which writing to an element of an output would change something else."""
    named = {f"output {place}": output for place, output in enumerate(outputs)}
    pairs = [*itertools.combinations(named.items(), 2), *itertools.product(named.items(), others.items())]
    found = {f"{first} shares memory with {second}" for (first, a), (second, b) in pairs if _overlap(a, b)}
    for name, output in named.items():
        if output.numel() and any(
            size > 1 and not step for size, step in zip(output.shape, output.stride(), strict=True)
        ):
            found.add(f"{name} has elements that share memory")
    return found


def check_forms(found, expected):
    if len(found) != len(expected):
        raise Failure("form", f"there are {len(found)} outputs, not {len(expected)}")
    for place, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        forms = [f"{type(y).__name__} of {y.dtype} {list(y.shape)}" for y in (ours, theirs)]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise Failure("form", f"output {place} is a {forms[0]}, not a {forms[1]}")


class _Branches(TorchFunctionMode):
    """Notes which way the code goes at each branch on a tensor."""

    def __init__(self):
        super().__init__()
        self.taken = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.Tensor.__bool__:
            self.taken.append(result)
        return result


def rounding_decides_a_branch(model, make_arguments):
    """Then a program may take the other branch on the very call that it was captured from, and be refused for it."""
    paths = set()
    for seed in range(_BRANCH_RUNS):
        arguments = make_arguments()
        with noisy(model, seed), _Branches() as branches:
            model(*arguments)
        paths.add(tuple(branches.taken))
    return len(paths) > 1


class _Run:
    """One model's calls. It keeps their outputs, which a later call must neither change nor give out again."""

    def __init__(self, case, model):
        self.case, self.model = case, model
        self.held = dict(model.named_parameters()) | dict(model.named_buffers())
        self.earlier = {}

    def aliases(self, outputs, arguments):
        found = _aliases(outputs, self.held | self.earlier | dict(zip(self.case.parameters, arguments, strict=True)))
        self.earlier = {f"output {place} of the call before": output for place, output in enumerate(outputs)}
        return found


def _compare_call(case, call, fused, unfused, verdict):
    """Returns True if the module's later calls can show nothing."""
    mode, make_arguments = getattr(torch, call.mode), partial(case.arguments, call)
    with mode():
        ours, theirs = case.arguments(call), case.arguments(call)
        try:
            expected = unfused.model(*theirs)
        except Exception as error:
            expected = error
        try:
            found, report = reported(fused.model, *ours)
        except Failure as failure:
            if "(Miss)" not in str(failure) or not rounding_decides_a_branch(unfused.model, make_arguments):
                raise
            verdict.excused += 1
            return True
        except Exception as error:
            if isinstance(expected, Exception):
                return False
            raise Failure("raised", f"it raises {error!r}") from error
    if isinstance(expected, Exception):
        if _NEEDS_A_LAYOUT.search(str(expected)):
            return False
        raise Failure("answered", f"it answers where the unfused module raises {expected!r}")

    verdict.compared += 1
    verdict.fused += any(part["module"] == "" and part.get("native_calls") for part in report)
    verdict.refusals |= {part["reason"] for part in report if not part["fused"]}

    def rerun(seed):
        arguments = case.arguments(call)
        with noisy(unfused.model, seed, coarse=any(case.options.values())):
            return [*unfused.model(*arguments), *arguments]

    check_forms(found, expected)
    # The arguments count as further outputs, since a module may write into them.
    differences = Differences([*found, *ours], [*expected, *theirs])
    is_rounding = differences.are_finite()
    if is_rounding:
        differences.allow_rounding(rerun)
    if differences:
        differences.allow(in_float64(unfused.model, case.arguments(call)))
        if not is_rounding:
            differences.allow_rounding(rerun)
        if differences:
            raise Failure("values", differences.first())
        verdict.excused += 1
    if extra := fused.aliases(found, ours) - unfused.aliases(expected, theirs):
        raise Failure("aliasing", min(extra))
    return False


@torch.no_grad()
def _can_run(module, arguments):
    try:
        module(*arguments)
    except (RuntimeError, ValueError, IndexError):
        return False
    return True


def _models(case):
    module, plan = case.module(), case.plan()
    needs_data = any(choice.mode == "static" or choice.smooth for choice in plan.values())
    calls = [call for call in case.calibration if needs_data and _can_run(module, case.arguments(call))]
    for fuse in True, False:
        calibration = [tuple(case.arguments(call)) for call in calls] or None
        yield autoq.quantize(module, plan, calibration, forward=lambda model, batch: model(*batch), fuse=fuse)


def judge(case):
    verdict = Verdict()
    with warnings.catch_warnings(action="ignore"):  # torch's, on odd sizes. What autoq warns of is in its report.
        try:
            fused, unfused = (_Run(case, model) for model in _models(case))
        except autoq.InputError as error:  # such as infinities in calibration
            verdict.refusals.add(f"it cannot be quantized ({error})")
            return verdict
        for number, call in enumerate(case.calls):
            try:
                if _compare_call(case, call, fused, unfused, verdict):
                    break
            except Failure as failure:
                verdict.failure = Failure(failure.kind, f"call {number}: {failure}")
                break
    return verdict
