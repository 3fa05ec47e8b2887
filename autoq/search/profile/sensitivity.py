"""The distortion that each choice of each layer causes at the model's output.

One backward pass of a random projection of the output gives each layer a gradient. A layer's own error, weighed by
that gradient, is its first-order effect on the output, so no choice needs a run of the whole model.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from autoq.errors import one_line
from autoq.measure.distortion import Distortion
from autoq.models.batches import cloned, map_tensors, tensors_in
from autoq.models.padding import answered_tokens
from autoq.quant.builder import Builder, size_of
from autoq.quant.calibrator import watching
from autoq.quant.choice import INT8_MODES, SKIP, Choice
from autoq.quant.layers.int8 import Int8Linear
from autoq.quant.layers.linear_handler import rounding_error
from autoq.search.quick_float import linears_on_onednn
from autoq.search.space import cost_class

_MOST_BATCHES = 8
_MOST_BYTES = 200 * 2**20

WEIGHTS_ALONE = "weights alone"  # in place of a choice: 8-bit weights, with the inputs left in float

Harm = dict[str, dict[str, tuple[float, bool, int]]]  # layer -> str(choice) -> distortion, measured?, bytes


@dataclass
class _Call:
    args: tuple
    kwargs: dict
    gradients: Sequence[Tensor | None] | None = None
    input_gradient: Tensor | None = None  # where the input is also a residual


def _trace(
    builder: Builder, batches: Iterable[Any], distortion: Distortion
) -> tuple[dict[str, list[_Call]], float, str | None]:
    """Each layer's inputs and output gradients, the distortion's denominator, and why there are no gradients."""
    calls: dict[str, list[_Call]] = defaultdict(list)
    anchors: list[tuple[_Call, list[Tensor]]] = []
    residuals: list[tuple[_Call, Tensor]] = []
    readers = builder.calibration.residual_readers
    held, size, failure = 0, 0.0, None

    def enter(name: str, args: tuple, kwargs: dict) -> None:
        calls[name].append(_Call(cloned(args), cloned(kwargs)))
        if name in readers and args and args[0].requires_grad:
            residuals.append((calls[name][-1], args[0]))

    def leave(name: str, module: nn.Module, args: tuple, output: Any) -> Any:
        nonlocal held
        zeros: list[Tensor] = []

        def anchored(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            zeros.append(tensor.new_zeros((), requires_grad=True).expand_as(tensor))
            return tensor + zeros[-1]

        anchors.append((calls[name][-1], zeros))
        held += sum(tensor.nbytes for tensor in tensors_in((args, output)))
        return map_tensors(anchored, output)

    modules = {name: layer.module for name, layer in builder.layers.items() if layer.handler}
    random = torch.Generator().manual_seed(0)
    with watching(modules, enter), ExitStack() as stack, torch.enable_grad():
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(leave, name), prepend=True))
        for batch in islice(batches, _MOST_BATCHES):
            anchors.clear()
            residuals.clear()
            tokens = answered_tokens(batch, builder.caller.decoder is not None)
            try:
                projection, more = distortion.probe(builder.caller(builder.prepared, batch), random, tokens)
                wanted = [z for _, zeros in anchors for z in zeros] + [x for _, x in residuals]
                found = iter(torch.autograd.grad(projection, wanted, allow_unused=True))
            except RuntimeError as error:
                failure = one_line(error)
                break
            size += more
            for call, zeros in anchors:
                call.gradients = list(islice(found, len(zeros)))
            for call, _ in residuals:
                call.input_gradient = next(found)
            if held > _MOST_BYTES:
                break
        if failure:
            calls.clear()
            with torch.no_grad():
                builder.caller(builder.prepared, batch)
    return calls, max(size, 1e-300), failure


def _floats(output: Any) -> list[Tensor]:
    return [tensor.float() for tensor in tensors_in(output) if tensor.is_floating_point()]


def _effect(built: nn.Module, call: _Call, expected: list[Tensor], channel: int) -> float:
    errors = [
        found - wanted
        for found, wanted in zip(_floats(built.forward(*call.args, **call.kwargs)), expected, strict=True)
    ]
    if call.gradients is None:
        return sum(float(e.square().sum()) for e in errors) / max(sum(float(t.square().sum()) for t in expected), 1e-30)
    pairs = zip(errors, call.gradients, strict=True)
    return sum(
        _weighed(error, gradient, channel) for error, gradient in pairs if gradient is not None and error.numel()
    )


def _weighed(error: Tensor, gradient: Tensor, channel: int) -> float:
    tokens = torch.atleast_1d(error.mul_(gradient).sum(channel))
    # Summing a row's tokens first catches errors that pull together; keeping them apart is less noisy.
    return float(tokens.square().sum() + tokens.reshape(len(tokens), -1).sum(1).square().sum()) / 2


def _residual_effects(
    builder: Builder, name: str, choices: Sequence[Choice], calls: Sequence[_Call]
) -> dict[Choice, float]:
    """A residual is kept in the codes of the static layer that reads it, so their rounding also bypasses it."""
    pairs = [(c.args[0].movedim(1, -1), c.input_gradient.movedim(1, -1)) for c in calls if c.input_gradient is not None]
    effects = {}
    for choice in choices if pairs else ():
        if choice.mode == "static" and isinstance(built := builder.layer(name, choice), Int8Linear):
            effects[choice] = sum(_weighed(rounding_error(built.quantizer, x), gradient, -1) for x, gradient in pairs)
    return effects


def _kind(choice: Choice) -> tuple[Any, ...]:
    """A layer's own error ranks choices well within these groups. It misjudges clipping, and smoothing."""
    scaling = choice.smooth is None, choice.smooth_by, choice.per_channel, choice.rotate
    return cost_class(choice), choice.observer == "minmax", scaling, choice.rounding


@torch.no_grad()
def measure_harm(
    builder: Builder, space: Mapping[str, Sequence[Choice]], batches: Iterable[Any], distortion: Distortion
) -> tuple[Harm, str | None]:
    """Measures the best of each kind of choice, and scales that to the others. Also says if it had no gradients."""
    calls, size, failure = _trace(builder, batches, distortion)
    harm: Harm = {}
    for name, layer in builder.layers.items():
        harm[name] = {str(SKIP): (0.0, True, size_of(layer.module))}
        choices = sorted(
            (c for c in space[name] if c != SKIP),
            key=lambda c: (c.weight_bits or 8, c.smooth_by or "", c.smooth or -1, c.reduce_range == "weights"),
        )
        if not choices or layer.handler is None:
            continue
        statistics, kept = builder.calibration.statistics.get(name), builder.caches[name]
        alike = Counter(map(_kind, choices))
        own = {c: layer.handler.estimate(layer, c, statistics, kept) if alike[_kind(c)] > 1 else 0.0 for c in choices}
        best = {_kind(choice): choice for choice in sorted(choices, key=own.__getitem__, reverse=True)}
        traced = calls.pop(name, [])
        with linears_on_onednn(layer.module):
            expected = [_floats(layer.module.forward(*call.args, **call.kwargs)) for call in traced]
        channel = -1 - (statistics.geometry.dims if statistics else 0)
        for choice in sorted(best.values(), key=choices.index):
            built = builder.layer(name, choice)
            effect = sum(_effect(built, call, y, channel) for call, y in zip(traced, expected, strict=True))
            harm[name][str(choice)] = effect / (1 if failure else size), True, size_of(built)
        gentlest = min(best.values(), key=lambda choice: (choice.mode not in INT8_MODES, harm[name][str(choice)]))
        weight_only = layer.handler.resolve(layer, Choice("weight_only", rounding=gentlest.rounding))
        if weight_only.mode == "weight_only":
            built = builder.layer(name, weight_only)
            effect = sum(_effect(built, call, y, channel) for call, y in zip(traced, expected, strict=True))
            harm[name][WEIGHTS_ALONE] = effect / (1 if failure else size), True, 0
        for choice in choices:
            leader = best[_kind(choice)]
            if choice != leader:
                effect, _, stored = harm[name][str(leader)]
                harm[name][str(choice)] = effect * max(1.001, own[choice] / max(own[leader], 1e-30)), False, stored
        for choice, effect in _residual_effects(builder, name, choices, traced).items():
            own_effect, measured, stored = harm[name][str(choice)]
            harm[name][str(choice)] = own_effect + effect / size, measured, stored
        kept.pop("weights", None)
    return harm, failure
