"""A module's `forward` that captures the module when it is called, and from then on runs the program.

Every module with layers inside has one. Where it cannot be captured its own code runs, which calls those of its parts.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.capture import caches
from autoq.capture.budget import Budget
from autoq.capture.calls import (
    HAS_HOOKS,
    Arguments,
    Kind,
    is_being_collected,
    is_observed,
    is_stock_layer,
    run_own_code,
)
from autoq.capture.capture import Capture, Guards, Refused, capture
from autoq.capture.check import Reference
from autoq.capture.compiler import Compiler, Settings
from autoq.capture.counters import Counters
from autoq.capture.errors import Miss, NotCaptured
from autoq.capture.executor import Executor
from autoq.capture.gradients import Call, trainable_tensors, with_gradients
from autoq.capture.trees import counters_in
from autoq.engine.native.library import NotFinite
from autoq.errors import one_line
from autoq.quant import machine
from autoq.quant.layers.base import QuantLayer

IN_FLOAT = "its layers are all in float"
CHANGED_OUTPUT = "fusing it changed its output"

_GIVEN_ITS_OWN = "it is given something that it also holds"
_MOST_VARIANTS = 16  # for one module. Shapes need none of their own, but a branch on them does.
_MOST_MISSES = 8  # more than its hits, after which a module that is out of credit gives a variant up
_CHECKS_EVERY_CALL = ContextVar("checks_every_call", default=False)

Captures = dict[str, list[tuple[Any, Capture]]]  # by module, for each kind of arguments


@dataclass(eq=False)
class Variant:
    """A program, and the calls that it serves."""

    kind: Kind
    capture: Capture
    guards: Guards
    program: Executor
    checked: set[Any] = field(default_factory=set)  # the layouts of arguments with which it was checked
    misses: int = 0  # recent calls of its kind that it did not fit, less those that it did
    as_step: Any = None  # for the step of a generation, what C's loop needs of it, once that has been asked for


class Companion:
    """A method of a module that goes with its fused forward. Each copy of the module gets one of its own."""

    def __init__(self, forward: "Fused") -> None:
        self.forward = forward

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.forward,)


class _Refusal(NamedTuple):
    kind: Any
    guards: Guards
    reason: str


class Fused:
    def __init__(self, module: nn.Module, name: str, settings: Settings, shared: Captures | None = None) -> None:
        """`shared` is for the trials of a search: models that differ only in their layers, and that nobody changes."""
        self.module, self.name, self.settings = module, name, settings
        self.last: Executor | str | None = None  # what its last call ran, or why that was its own code
        self.distrust: str | None = None  # why it runs its own code for good
        # These lists are replaced and never changed, so that threads can read them without the lock.
        self.variants: list[Variant] = []  # the last used first
        self._refusals: list[_Refusal] = []
        self._captures, self._prefix = shared, f"{name}." if name else ""
        self._shared = None if shared is None else shared.setdefault(name, [])
        self._answers_for = self  # the one whose module is blamed if a check fails
        self._counters: Counters = {}
        self._last_refusal = "its calls keep differing"
        self._budget, self._lock = Budget(), threading.RLock()

    def install(self, companions: Mapping[str, type[Companion]]) -> None:
        vars(self.module).update(forward=self, __reduce_ex__=self._reduce_module)
        vars(self.module).update({name: companion(self) for name, companion in companions.items()})

    def around(self, outer: nn.Module, name: str) -> "Fused":
        """A forward, which is not installed, for a module that has this one as its part `model`."""
        forward = Fused(outer, name, self.settings.of_part(self._prefix).under(f"{name}.model."))
        forward._shared = None if self._captures is None else self._captures.setdefault(self._prefix + name, [])
        forward._answers_for = self
        return forward

    def _reduce_module(self, protocol: int) -> Any:
        """Gives each copy of the module a forward of its own. A shallow one would otherwise run the original."""
        reduced: Any = type(self.module).__reduce_ex__(self.module, protocol)
        make, arguments, state, *rest = reduced
        if not isinstance(state, dict):
            return make, arguments, state, *rest
        companions = {
            name: type(value) for name, value in state.items() if isinstance(value, Companion) and value.forward is self
        }
        dropped = {*companions, "__reduce_ex__"}
        state = {name: value for name, value in state.items() if value is not self and name not in dropped}
        if vars(self.module).get("forward") is not self:  # the user has removed or wrapped it
            return make, arguments, state, *rest
        return _blank_module, (make, arguments, self.name, self.settings, companions), state, *rest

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
        arguments: Any
        if not is_observed():
            try:
                return self._run(arguments := Arguments(args, kwargs, self._counters))
            except Refused as why:
                self.last = str(why)
                refusal = _Refusal(arguments.kind, why.footprint.guards(self.module, (), partial=True), str(why))
            except NotCaptured as why:
                self.last = str(why)
            arguments = None  # a cache grows in place only if nothing holds its old tensors
        output = run_own_code(self.module, args, kwargs)
        if refusal:  # only now is it known that the arguments were not simply wrong
            self._refusals = [refusal, *self._refusals[: _MOST_VARIANTS - 1]]
            self._last_refusal = refusal.reason
            self._budget.count_refusal()
        return output

    def arguments(self, /, *args: Any, **kwargs: Any) -> Arguments:
        return Arguments(args, kwargs, self._counters)

    def may_run_unchecked(self) -> bool:
        """Whether a caller may run a variant that fits by itself, on layouts with which that was checked."""
        return not (self.distrust or _CHECKS_EVERY_CALL.get())

    def note_served(self, variant: Variant) -> None:
        self.last = variant.program
        self._budget.count_hit()

    def _run(self, arguments: Arguments) -> Any:
        if self.distrust:
            raise NotCaptured(self.distrust)
        tried = self.variants
        found = self._first_fit(tried, arguments)
        if not found:
            self._refuse_as_before(arguments)
            with self._lock:  # threads that arrive meanwhile wait, and so get the same digits as later calls do
                newer = [variant for variant in self.variants if variant not in tried]
                found = self._first_fit(newer, arguments) or self._add_variant(arguments)
        variant, outputs = found
        if self._shared is not None:  # a search checks only what it delivers
            variant.checked.add(arguments.layouts)
        if arguments.layouts not in variant.checked or _CHECKS_EVERY_CALL.get():
            self._check(variant, arguments, outputs)
        if any(variant.capture.differentiable):
            call = Call(self.module, variant.capture, variant.guards, arguments.spec)
            outputs = with_gradients(call, arguments.tensors, trainable_tensors(variant.guards), outputs)
        self.note_served(variant)
        result = variant.capture.rebuild(outputs, arguments.containers, arguments.tensors)[0]
        if variant.program.grows_caches:
            arguments.tensors.clear()
            caches.separate(outputs)
        return result

    def _first_fit(self, variants: Iterable[Variant], arguments: Arguments) -> tuple[Variant, list[Tensor]] | None:
        for variant in variants:
            if variant.kind != arguments.kind:
                continue
            outputs = _outputs_of(variant, arguments)
            if outputs is not None:
                variant.misses = max(variant.misses - 1, 0)
                if self.variants[:1] != [variant]:
                    self._put_first(variant)
                return variant, outputs
            variant.misses += 1
            if variant.misses > _MOST_MISSES and self._budget.is_spent:
                self.variants = [other for other in self.variants if other is not variant]
        return None

    def _put_first(self, variant: Variant) -> None:
        others = [other for other in self.variants if other is not variant]
        self.variants = [variant, *others[: _MOST_VARIANTS - 1]]

    def _refuse_as_before(self, arguments: Arguments) -> None:
        for refusal in self._refusals:
            if refusal.kind == arguments.kind:
                if refusal.guards.hold():
                    raise NotCaptured(refusal.reason)
                if self._budget.is_spent:
                    self._refusals = [other for other in self._refusals if other is not refusal]
        if self._budget.is_spent:
            self._budget.count_rest()
            raise NotCaptured(self._last_refusal)

    def _add_variant(self, arguments: Arguments) -> tuple[Variant, list[Tensor]]:
        if self.distrust:  # by a thread that this one waited for
            raise NotCaptured(self.distrust)
        if is_being_collected(self.module):
            raise NotCaptured(HAS_HOOKS)
        self._budget.count_capture()
        compiler = Compiler(self.module, self.name, self.settings)
        if not (self.settings.floats or any(isinstance(layer, QuantLayer) for layer in compiler.layers.values())):
            raise Refused(IN_FLOAT)
        if self._shared is None and not all(map(is_stock_layer, compiler.layers.values())):
            raise Refused("one of its layers has been patched or replaced")
        if borrowed := self._first_fit(self._borrowed(arguments.kind, compiler), arguments):
            self._note_counters(arguments, borrowed[0].capture)
            return borrowed
        found, expected = capture(self.module, compiler.layers, arguments)
        self._note_counters(arguments, found)
        variant = self._variant(arguments.kind, found, compiler)
        if variant.guards.covers_any(arguments):
            raise Refused(_GIVEN_ITS_OWN, found.footprint)
        with _refusing_errors(found), torch.no_grad():
            outputs = variant.program(arguments.tensors)
        self._check(variant, arguments, outputs, expected)
        self._drop_outdated(variant)
        self._put_first(variant)
        if self._shared is not None and not found.recording.decodes_weights:
            self._shared.append((arguments.kind, found))
        return variant, outputs

    def _note_counters(self, arguments: Arguments, found: Capture) -> None:
        for kind, names in counters_in(arguments.spec, found.result).items():
            self._counters = {**self._counters, kind: names.union(self._counters.get(kind, ()))}

    def _variant(self, kind: Any, found: Capture, compiler: Compiler) -> Variant:
        if not (self.settings.floats or compiler.has_quantized_layer(found.recording)):
            raise Refused(IN_FLOAT, found.footprint)
        with _refusing_errors(found):
            guards = found.footprint.guards(self.module, compiler.layers.values())
            return Variant(kind, found, guards, compiler.program(found.recording))

    def _borrowed(self, kind: Any, compiler: Compiler) -> Iterator[Variant]:
        """Variants from the captures of earlier trials."""
        for shared_kind, found in self._shared or ():
            if shared_kind == kind and not any(variant.capture is found for variant in self.variants):
                variant = self._variant(kind, found, compiler)
                if _addresses(variant.guards.tensors) >= _addresses(found.recording.weights.values()):
                    self.variants = [*self.variants, variant]
                    yield variant

    def _drop_outdated(self, new: Variant) -> None:
        """Those that keep the memory of tensors which the module no longer has."""
        present = _addresses(new.guards.tensors)
        self.variants = [old for old in self.variants if old.guards.inside.keeps_only(present) or old.guards.hold()]
        self._refusals = [old for old in self._refusals if old.guards.inside.keeps_only(present) or old.guards.hold()]

    def _check(
        self, variant: Variant, arguments: Arguments, outputs: list[Tensor], traced: list[Tensor] | None = None
    ) -> None:
        """Raises NotCaptured unless the module's own code gives these outputs too. `traced` are the capture's."""
        compiler = Compiler(self.module, self.name, self.settings)

        def reference_for(expected: list[Tensor] | None) -> Reference:
            return Reference(self.module, compiler.layers, variant.capture, arguments, expected)

        def matches(reference: Reference) -> bool:
            if reference.accepts(outputs):
                return True
            if not (compiler.is_lossy and reference.accepts(outputs, is_lossy=True)):
                return False
            with torch.no_grad():
                exact = compiler.exact_program(variant.capture.recording)(arguments.tensors)
            return reference.accepts(exact)

        with _refusing_errors(variant.capture):
            own_code = reference_for(None)
            is_right = matches(own_code)
            if not is_right and traced is not None and matches(reference_for(traced)):  # the compiler is not to blame
                raise NotCaptured("its code acts in another way when it is traced")
            is_inconclusive = not is_right and not _CHECKS_EVERY_CALL.get() and own_code.leaves_the_range()
        del own_code  # with its outputs, before memory is released below
        if is_inconclusive:  # the next call is checked in its place
            raise NotCaptured("this call has NaN, infinity or overflow, so its program could not be checked")
        if not is_right:
            self._distrust()
            raise NotCaptured(CHANGED_OUTPUT)
        variant.checked.add(arguments.layouts)
        if self._shared is None:
            machine.release_free_memory()  # the unfused run's, which programs will not use

    def _distrust(self) -> None:
        """The same passes would make its parts' programs, and a part's error may be too small there to be seen."""
        for forward in fused_in(self.module).values():
            forward.distrust, forward.variants = "it is part of a module whose output fusing changed", []
        for forward in self, self._answers_for:
            forward.distrust, forward.variants = CHANGED_OUTPUT, []
        warnings.warn(f'"{self._answers_for.name or "the model"}" runs unfused: {CHANGED_OUTPUT}', stacklevel=2)


def _outputs_of(variant: Variant, arguments: Arguments) -> list[Tensor] | None:
    """None if the call does not fit."""
    if not (variant.guards.hold() and variant.capture.takes(arguments)):
        return None
    if variant.guards.covers_any(arguments):
        raise NotCaptured(_GIVEN_ITS_OWN)
    try:
        if not torch.is_grad_enabled():
            return variant.program(arguments.tensors)
        with torch.no_grad():
            return variant.program(arguments.tensors)
    except Miss:
        return None
    except Exception as error:  # the module's own code now copes, or raises the error in its own words
        raise NotCaptured(f"its program stopped ({one_line(error)})") from None


@contextmanager
def _refusing_errors(found: Capture) -> Iterator[None]:
    try:
        yield
    except NotFinite as error:  # only this call's values are to blame
        raise NotCaptured(str(error)) from None
    except NotCaptured as why:
        raise Refused(str(why), found.footprint) from None
    except Exception as error:
        raise Refused(f"its captured steps do not run ({one_line(error)})", found.footprint) from error


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(Tensor.data_ptr, tensors))


def _blank_module(
    make: Callable[..., nn.Module],
    arguments: tuple[Any, ...],
    name: str,
    settings: Settings,
    companions: Mapping[str, type[Companion]],
) -> Any:
    module = make(*arguments)
    Fused(module, name, settings).install(companions)
    return module


def fuse(
    model: nn.Module,
    settings: Settings,
    shared: Captures | None = None,
    companions_of: Callable[[nn.Module], Mapping[str, type[Companion]]] = lambda _: {},
) -> None:
    around_layers = {name[:end] for name in settings.layers for end, mark in enumerate(name) if mark == "."}
    for name, module in model.named_modules():
        has_code = type(module).forward is not nn.Module.forward and "forward" not in vars(module)
        if (name in around_layers or not name) and has_code and name not in settings.layers:
            Fused(module, name, settings, shared).install(companions_of(module))


def fused_in(model: nn.Module) -> dict[str, Fused]:
    forwards = {name: vars(module).get("forward") for name, module in model.named_modules()}
    return {name: forward for name, forward in forwards.items() if isinstance(forward, Fused)}


def check_programs(model: nn.Module, call: Callable[[], Any]) -> list[str]:
    """Runs `call`, and checks every program that the model runs meanwhile against its module's own code.

    Returns the names of the modules that have failed a check. They and their parts run unfused from then on.
    """
    token = _CHECKS_EVERY_CALL.set(True)
    try:
        call()
    finally:
        _CHECKS_EVERY_CALL.reset(token)
    return [name for name, forward in fused_in(model).items() if forward.distrust == CHANGED_OUTPUT]
