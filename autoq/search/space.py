"""The choices open to each layer, narrowed by the user's rules."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from autoq.quant import machine
from autoq.quant.builder import UNREACHED
from autoq.quant.choice import FIELDS, INT8_MODES, SKIP, Choice
from autoq.quant.kernels.registry import safe_range
from autoq.quant.layers.base import Layer
from autoq.quant.rules import Rule
from autoq.runtimes.base import Runtime

_APPLY = {
    "static": ("observer", "reduce_range", "symmetric", "per_channel", "smooth"),
    "dynamic": ("reduce_range", "symmetric", "per_channel", "per_token", "smooth"),
    "weight_only": ("per_channel",),
}


def _defaults(layer: Layer, runtime: Runtime, sized: bool, limited: bool) -> dict[str, list[Any]]:
    linear = isinstance(layer.source, nn.Linear)
    # Weight-only saves memory and costs time. So does bf16, without hardware for it; it is never the smallest.
    extra = ["weight_only"] * sized + ["bf16"] * (machine.has_bf16() or limited)
    return {
        "mode": ["skip", "static", "dynamic", *extra],
        "observer": ["minmax", "histogram", "percentile"],
        "reduce_range": runtime.ranges(),
        "symmetric": [False],
        "per_channel": [True],
        "per_token": [False] if layer.is_convolution else [True, False],
        "smooth": [None, 0.5, 0.75] if linear else [None],
    }


def _product(values: Mapping[str, list[Any]]) -> Iterator[Choice]:
    for mode in values["mode"]:
        names = _APPLY.get(mode, ())
        for picked in itertools.product(*(values[name] for name in names)):
            yield Choice(mode, **dict(zip(names, picked, strict=True)))


@dataclass(frozen=True)
class Space:
    choices: dict[str, tuple[Choice, ...]]
    reasons: dict[str, str]  # for the layers that can only stay in float

    @classmethod
    def of(cls, runtime: Runtime, rules: Sequence[Rule], sized: bool = False, limited: bool = False) -> "Space":
        """`sized` if size is the objective or has a limit, and `limited` for the latter."""
        builder = runtime.builder
        selections = [(rule, rule.select(builder)) for rule in rules]
        choices, reasons = {}, {}
        for name, layer in builder.layers.items():
            values, reason = _defaults(layer, runtime, sized, limited), None
            for rule, selected in selections:
                if name in selected:
                    values |= rule.values
                    reason = (
                        f"{rule.place} skips it" if values["mode"] == ["skip"] and "mode" in rule.values else reason
                    )
            offered: list[Choice] = []
            if layer.handler is None or not builder.is_reached(name):
                reason = layer.reason or UNREACHED
            else:
                resolved = dict.fromkeys(layer.handler.resolve(layer, choice) for choice in _product(values))
                offered = [choice for choice in resolved if choice == SKIP or runtime.offers(layer, choice)]
            choices[name] = tuple(offered) or (SKIP,)
            if choices[name] == (SKIP,):
                reasons[name] = reason or f"{runtime.name} has no integer kernel for its choices"
        return cls(choices, reasons)

    def observers(self) -> set[str]:
        return {choice.observer for choices in self.choices.values() for choice in choices if choice.observer}


def closest(choices: Sequence[Choice], wanted: Choice) -> Choice:
    """The choice most like `wanted`, whose unset fields count as the safe defaults. Earlier fields count for more."""
    aims = {"reduce_range": safe_range(), "symmetric": False, "per_channel": True, "smooth": None} | wanted.to_dict()

    def distance(choice: Choice) -> tuple[bool, ...]:
        kind = (choice == SKIP) != (wanted == SKIP), (choice.mode in INT8_MODES) != (wanted.mode in INT8_MODES)
        return *kind, *(getattr(choice, field) != aims[field] for field in FIELDS if field in aims)

    return min(choices, key=distance)


def cost_class(choice: Choice) -> str:
    """Choices of one class multiply in the same time: they differ only in the numbers."""
    if choice.mode not in INT8_MODES:
        return str(choice.mode)
    return f"{choice.mode}{' per-token' if choice.per_token else ''}{' 7-bit' if choice.reduce_range else ''}"
