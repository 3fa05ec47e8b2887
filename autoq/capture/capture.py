"""Records what a module does on one call, as a graph for any call of the same kind.

The module's own code runs, on a twin of it, so matching goes by operations and never by class names.
"""

import contextvars
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from autoq.capture.assumptions import Assumptions
from autoq.capture.calls import HAS_HOOKS, Arguments, Layout, has_hooks_inside
from autoq.capture.compiler import fixed_widths
from autoq.capture.counters import ComputedCount
from autoq.capture.errors import NotCaptured
from autoq.capture.guards.reach import Reach, Reads
from autoq.capture.guards.watcher import BACKWARD_HOOKS, KEEPS_STATE, MODULE_NAMES, Watcher
from autoq.capture.symbolic import settled, size_of
from autoq.capture.tracer import Recording, Tracer
from autoq.capture.trees import Rebuilder, Spec, Tree, built, fixed_parts, tensors_by_position
from autoq.capture.twins import is_still_twin, twin_of
from autoq.engine.ir.sizes import Size, symbols_in
from autoq.engine.ir.views import View
from autoq.errors import one_line
from autoq.quant.kernels.memory import span_of


@dataclass(frozen=True)
class Guards:
    """What must hold for a capture, or a refusal, to apply to one module."""

    outside: Assumptions  # about what the module shares with its copies: classes, globals, context variables
    inside: Assumptions
    reached: Mapping[int, Any]  # by id, the containers and tensors that either is about

    def hold(self) -> bool:
        return self.outside.hold() and self.inside.hold()

    def covers_any(self, arguments: Arguments) -> bool:
        """Whether the code can also reach an argument in another way. In a capture those are two objects."""
        return not self.reached.keys().isdisjoint(map(id, chain(arguments.tensors, arguments.containers)))

    @property
    def tensors(self) -> list[Tensor]:
        return list((self.outside.tensors | self.inside.tensors).values())


@dataclass(frozen=True)
class Footprint:
    """What a call read. It gives guards for the module that was called, or for a copy with other layers."""

    reads: Reads
    outside: Assumptions
    shared: Mapping[int, Any]  # by id, the objects that `outside` covers

    @classmethod
    def of(cls, reach: Reach) -> "Footprint":
        shared = {key: value for key, value in reach.reached.items() if reach.is_outside(value)}
        return cls(reach.reads, reach.assumptions, shared)

    def guards(self, module: nn.Module, layers: Iterable[nn.Module], partial: bool = False) -> Guards:
        """With `partial`, they stop short at what cannot be guarded. That is enough for a refusal."""
        reach = Reach(self.reads, known=self.shared, is_final=True)
        try:
            reach.add(module)
            for layer in layers:
                reach.add_layer(layer)
            reach.finish()
        except NotCaptured:
            if not partial:
                raise
        return Guards(self.outside, reach.assumptions, {**self.shared, **reach.reached, **reach.assumptions.tensors})


@dataclass(frozen=True)
class Capture:
    recording: Recording
    footprint: Footprint
    result: Spec  # the module's output and, if it changes them, its arguments after the call
    rebuild: Rebuilder
    changes_arguments: bool
    differentiable: list[bool]  # for each output
    layouts: tuple[Layout, ...]  # of the tensors that it was given

    @property
    def reads_layouts(self) -> bool:
        return "is_contiguous" in self.footprint.reads.names

    def takes(self, arguments: Arguments) -> bool:
        """False if the code may see something of these tensors that their kind does not tell."""
        if self.reads_layouts and arguments.layouts != self.layouts:
            return False
        return self.footprint.reads.names.isdisjoint(chain.from_iterable(map(vars, arguments.tensors)))


class Refused(NotCaptured):
    """A refusal that applies to every call of this kind for as long as what it read stays the same."""

    def __init__(self, reason: str, footprint: Footprint | None = None) -> None:
        """With no footprint, it depends on the module's parts and their hooks."""
        super().__init__(reason)
        self.footprint = footprint or Footprint.of(Reach(Reads({*MODULE_NAMES, *BACKWARD_HOOKS})))


def capture(module: nn.Module, layers: Mapping[str, nn.Module], arguments: Arguments) -> tuple[Capture, list[Tensor]]:
    """Also returns what the module's own code gave, by position. Raises Refused."""
    if has_hooks_inside(module):
        raise Refused(HAS_HOOKS)
    gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(gradients):
        try:
            attempt = _Attempt(module, layers)
        except Exception as error:
            raise Refused(f"it cannot be copied ({one_line(error)})") from error
        try:
            return contextvars.copy_context().run(attempt.run, arguments)  # so that what it sets there is lost
        except NotCaptured as why:
            reason = str(why)
        except Exception as error:
            reason = f"it cannot be traced ({one_line(error)})"
    if attempt.watcher.caches_by_tensor:  # guards on that cache would fail on every call
        raise Refused(reason)
    if attempt.watcher.filled_a_cache:  # the next call finds it filled, and may well be captured
        raise NotCaptured(reason)
    raise Refused(reason, Footprint.of(attempt.watcher.reach))


def _copy_of(x: Tensor) -> Tensor:
    """With the same strides, which `clone` keeps only for a dense tensor."""
    copy = x.detach().as_strided((span_of(x),), (1,)).clone().as_strided(x.shape, x.stride()).detach()
    return nn.Parameter(copy, x.requires_grad) if type(x) is nn.Parameter else copy.requires_grad_(x.requires_grad)


def _count_of(inputs: list[View], counts: dict[Size, ComputedCount], value: Any) -> ComputedCount | None:
    """None unless the value is a size that follows from the inputs' alone. `counts` are those made so far."""
    size = size_of(value)
    if not isinstance(size, Size) or not size.symbols <= symbols_in(axis for view in inputs for axis in view.shape):
        return None
    if size not in counts:
        counts[size] = ComputedCount(size, inputs)
    return counts[size]


def _modes() -> tuple[Any, ...]:
    """The settings of torch that code may change, if it puts them back."""
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")


def _feed_each_other(outputs: list[Tensor]) -> bool:
    """A program's outputs are siblings to autograd, so the gradient by one would lack the others' share."""
    ends = {(x.grad_fn, x.output_nr) for x in outputs if x.grad_fn}
    nodes, seen = [node for node, _ in ends], set()
    while nodes and len(ends) > 1:
        for edge in nodes.pop().next_functions:
            if edge in ends:
                return True
            if edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                nodes.append(edge[0])
    return False


class _Attempt:
    def __init__(self, module: nn.Module, layers: Mapping[str, nn.Module]) -> None:
        self._module, self._layers = module, layers
        constants: dict[int, Tensor] = {}  # the watcher adds each tensor before the code can use it
        names = {id(tensor): name for name, tensor in chain(module.named_parameters(), module.named_buffers())}
        self._tracer = Tracer(constants, names)
        self._twin, self._copies = twin_of(module, layers, self._tracer.call_layer)
        self.watcher = Watcher(Reach(Reads(set(MODULE_NAMES)), self._copies, tensors=constants))

    def run(self, arguments: Arguments) -> tuple[Capture, list[Tensor]]:
        self.watcher.reach.add(self._twin, *fixed_parts(arguments.spec))
        found, expected = self._trace(arguments)
        self.watcher.refuse_changes()
        if self._tracer.has_leaked() or not is_still_twin(self._module, self._copies):
            raise NotCaptured(KEEPS_STATE)
        if not found.takes(arguments):
            raise NotCaptured("it may read an attribute of a tensor that it is given")
        return found, expected

    def _trace(self, arguments: Arguments) -> tuple[Capture, list[Tensor]]:
        """Once it returns, nothing of its own holds a tensor that the call made."""
        gradients = torch.is_grad_enabled()
        inputs = list(map(_copy_of, arguments.tensors))
        views = self._tracer.add_inputs(inputs, fixed_widths(self._layers))
        with self._tracer:  # which gives the counters as sizes
            args, kwargs = passed = built(arguments.spec, inputs, {})
        before = Tree(passed)
        modes = _modes()
        with self._tracer:
            output = self.watcher.run(self._twin, args, kwargs)
        for part in self._twin.modules():  # code may set an attribute to a size, and that may be the number it had
            vars(part).update({name: settled(value) for name, value in vars(part).items()})
        if _modes() != modes:
            raise NotCaptured("it changes the gradient mode or autocast for its caller")
        count_of = partial(_count_of, views, {})
        after = Tree(passed, settle=settled, count_of=count_of)
        changes_arguments = after.spec != arguments.spec or not all(map(operator.is_, after.tensors, inputs))
        result = Tree((output, passed) if changes_arguments else (output,), before.containers, settled, count_of)
        self._check_result(result, inputs)
        recording = self._tracer.recording(views, result.tensors, after.tensors)
        self.watcher.reach.finish()
        found = Capture(
            recording,
            Footprint.of(self.watcher.reach),
            result.spec,
            Rebuilder(result.spec, arguments.spec),
            changes_arguments,
            differentiable=[gradients and tensor.requires_grad for tensor in result.tensors],
            layouts=arguments.layouts,
        )
        return found, tensors_by_position(result.spec, [tensor.detach() for tensor in result.tensors])

    def _check_result(self, result: Tree, inputs: list[Tensor]) -> None:
        """A program builds its result anew from tensors alone."""
        if torch.is_grad_enabled() and _feed_each_other(result.tensors):
            raise NotCaptured("gradients are on, and one of its outputs is computed from another")
        reached = self.watcher.reach.reached
        for container in result.containers:
            if id(container) in reached:
                raise NotCaptured(f"it returns a {type(container).__name__} that it keeps")
        if any(vars(tensor) for tensor in (*inputs, *result.tensors) if id(tensor) not in reached):
            raise NotCaptured("it sets an attribute on a tensor")
