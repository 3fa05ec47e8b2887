"""A module's `forward` that captures the module when it is called, and from then on runs the program.

Every module with layers inside has one. Where it cannot be captured its own code runs, which calls those of its parts.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.capture.assumptions import Assumptions
from autoq.capture.calls import Arguments, hooks_inside, is_observed
from autoq.capture.capture import Capture, capture
from autoq.capture.check import agrees
from autoq.capture.compiled import Compiler, Miss, NotCaptured, Program, Settings, constants_of, serves_any_plan
from autoq.capture.gradients import with_gradients
from autoq.engine.native.library import NotFinite
from autoq.errors import one_line
from autoq.quant import machine

IN_FLOAT = "its layers are all in float"
_MOST_PROGRAMS = 16  # for one module. Shapes need none of their own, but a branch on them does.
_CREDIT, _REFUSAL, _EARNED = 24, 6, 1 / 200  # a capture costs 1, a refused one more, and each call earns a little

Captures = dict[str, list[tuple[Any, Capture]]]  # by module, for each kind of arguments


class _Variant(NamedTuple):
    kind: Any
    capture: Capture
    program: Program


@dataclass
class _State:
    assumptions: Assumptions
    collecting: Callable[[], Any]
    variants: list[_Variant] = field(default_factory=list)  # the last used first
    refusals: list[tuple[Any, str]] = field(default_factory=list)


class _Refused(NotCaptured):
    """So it will be for all arguments of this kind."""


class Fused:
    def __init__(self, module: nn.Module, name: str, settings: Settings, shared: Captures | None = None) -> None:
        """`shared` is for models that differ only in their layers, and that nobody changes."""
        self.module, self.name, self.settings = module, name, settings
        self.last: Program | str | None = None  # what its last call ran, or why that was its own code
        self._shared = None if shared is None else shared.setdefault(name, [])
        self._state: _State | None = None
        self._last_refusal = ""
        self._credit, self._lock = float(_CREDIT), threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.module, self.name, self.settings)

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # the module's own, which inspect.signature looks for here
        return type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:  # and torch.export here
        return self.__wrapped__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        refusal = None
        if not is_observed():
            try:
                return self._run(arguments := Arguments(args, kwargs))
            except NotCaptured as why:
                self.last = str(why)
                refusal = (self._state, arguments.kind, str(why)) if isinstance(why, _Refused) else None
        output = type(self.module).forward(self.module, *args, **kwargs)
        if refusal and refusal[0]:  # only now is it known that the arguments were not simply wrong
            refusal[0].refusals.append(refusal[1:])
            self._credit, self._last_refusal = self._credit - (_REFUSAL - 1), refusal[2]
        return output

    def _current(self) -> _State:
        state = self._state
        if not (state and state.assumptions.hold(torch.is_grad_enabled())):
            collecting = hooks_inside(self.module)
            self._afford()
            self._shared = None if state else self._shared
            state = self._state = _State(Assumptions(self.module), collecting)
        if state.collecting():
            raise NotCaptured("it has hooks inside")
        return state

    def _afford(self) -> None:
        if self._credit < 1:
            raise NotCaptured(self._last_refusal or "its calls keep differing")

    def _run(self, arguments: Arguments) -> Any:
        self._credit = min(self._credit + _EARNED, _CREDIT)
        state = self._current()
        known = state.variants
        if not (found := self._first_fit(state, known, arguments)):
            with self._lock:  # threads that arrive meanwhile wait, and so get the same digits as later calls do
                newer = [variant for variant in state.variants if not any(variant is old for old in known)]
                found = self._first_fit(state, newer, arguments) or self._add(state, arguments)
        (_, own, self.last), outputs = found
        if any(own.differentiable):
            constants = list(state.assumptions.tensors.values())
            outputs = with_gradients(self.module, arguments, constants, outputs, own.differentiable)
        return own.rebuild(outputs, arguments.containers)[0]

    def _first_fit(self, state: _State, variants: Any, arguments: Arguments) -> tuple[_Variant, list[Tensor]] | None:
        for variant in variants:
            if variant.kind != arguments.kind:
                continue
            try:
                with torch.no_grad():
                    outputs = variant.program(arguments.tensors)
            except Miss:
                continue
            except Exception as error:  # its own code now copes, or raises the error in its own words
                raise NotCaptured(f"its program stopped ({one_line(error)})") from None
            if not (state.variants and variant is state.variants[0]):
                others = [other for other in state.variants if other is not variant]
                state.variants = [variant, *others[: _MOST_PROGRAMS - 1]]
            return variant, outputs
        return None

    def _program(self, found: Capture, target: Compiler) -> Program:
        if not (self.settings.floats or target.has_quantized_layer(found.graph)):
            raise _Refused(IN_FLOAT)
        return target.program(found.graph)

    def _borrowed(self, state: _State, kind: Any, target: Compiler) -> Iterator[_Variant]:
        addresses = set(map(Tensor.data_ptr, state.assumptions.tensors.values()))
        for own_kind, found in self._shared or ():
            new = own_kind == kind and not any(variant.capture is found for variant in state.variants)
            if new and addresses.issuperset(map(Tensor.data_ptr, constants_of(found.graph))):
                state.variants = [*state.variants, _Variant(kind, found, self._program(found, target))]
                yield state.variants[-1]

    def _add(self, state: _State, arguments: Arguments) -> tuple[_Variant, list[Tensor]]:
        if reason := next((reason for kind, reason in state.refusals if kind == arguments.kind), None):
            raise NotCaptured(reason)
        self._afford()
        self._credit -= 1
        target = Compiler(self.module, self.name, self.settings)
        try:
            if borrowed := self._first_fit(state, self._borrowed(state, arguments.kind, target), arguments):
                return borrowed
            try:
                found, expected = capture(self.module, target.layers, state.assumptions, arguments)
            except NotCaptured as why:
                raise _Refused(str(why)) from None
            with torch.no_grad():
                program, outputs = self._checked(found, expected, arguments.tensors, target)
        except NotFinite as error:
            raise NotCaptured(str(error)) from None
        except Exception as error:
            raise _Refused(f"its captured steps do not run ({one_line(error)})") from error
        state.variants = [_Variant(arguments.kind, found, program), *state.variants[: _MOST_PROGRAMS - 1]]
        if self._shared is None:
            machine.release_free_memory()  # the unfused run's, which programs will not use
        elif serves_any_plan(found.graph):
            self._shared.append((arguments.kind, found))
        return state.variants[0], outputs

    def _checked(
        self, found: Capture, expected: list[Tensor], inputs: list[Tensor], target: Compiler
    ) -> tuple[Program, list[Tensor]]:
        program = self._program(found, target)
        outputs = program(inputs)
        # The switches are meant to cost accuracy, so a program that they move far is checked without them.
        if agrees(outputs, expected, inputs, found.graph, target) or (
            target.is_lossy and agrees(target.exact_program(found.graph)(inputs), expected, inputs, found.graph, target)
        ):
            return program, outputs
        warnings.warn(f'"{self.name or "the model"}" runs unfused: fusing it changed its output', stacklevel=2)
        raise _Refused("fusing it changed its output")


def fuse(model: nn.Module, settings: Settings, shared: Captures | None = None) -> None:
    around = {name[:end] for name in settings.layers for end, mark in enumerate(name) if mark == "."}
    for name, module in model.named_modules():
        has_code = type(module).forward is not nn.Module.forward and "forward" not in vars(module)
        if (name in around or not name) and has_code and name not in settings.layers:
            vars(module)["forward"] = Fused(module, name, settings, shared)


def fused_in(model: nn.Module) -> dict[str, Fused]:
    found = {name: vars(module).get("forward") for name, module in model.named_modules()}
    return {name: forward for name, forward in found.items() if isinstance(forward, Fused)}
