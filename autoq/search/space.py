"""The choices open to each layer, narrowed by the user's rules."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from autoq.errors import InputError, nearest
from autoq.quant import machine
from autoq.quant.builder import UNREACHED, Builder
from autoq.quant.choice import FIELDS, INT8_MODES, SKIP, Choice
from autoq.quant.kernels.registry import safe_range
from autoq.quant.layers.base import Layer
from autoq.runtimes.base import Runtime

_APPLY = {
    "static": ("observer", "reduce_range", "symmetric", "per_channel", "smooth"),
    "dynamic": ("reduce_range", "symmetric", "per_channel", "per_token", "smooth"),
    "weight_only": ("per_channel",),
}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class Rule:
    place: str
    globs: list[str]
    types: list[str]
    values: dict[str, list[Any]]

    @classmethod
    def parse(cls, index: int, given: Mapping[str, Any]) -> "Rule":
        place, keys = f"space[{index}]", ("layers", "type", *FIELDS)
        if not isinstance(given, Mapping):
            raise InputError(f"{place}: expected a mapping such as {{layers: classifier, mode: skip}}, found {given!r}")
        values = {}
        for key, value in given.items():
            if key not in keys:
                raise InputError(f"{place}.{key}: unknown key{nearest(str(key), keys)}")
            if not _listed(value):
                raise InputError(f"{place}.{key}: the list is empty")
            if key in FIELDS:
                values[key] = [None if key == "smooth" and str(v).lower() == "none" else v for v in _listed(value)]
                try:
                    for item in values[key]:
                        Choice(**{key: item})
                except InputError as error:
                    raise InputError(f"{place}.{error}") from None
                if key != "smooth" and None in values[key]:
                    raise InputError(f"{place}.{key}: give a value, or leave the key out")
        types = [getattr(item, "__name__", str(item)) for item in _listed(given.get("type", []))]
        return cls(place, [str(glob) for glob in _listed(given.get("layers", "*"))], types, values)

    def select(self, builder: Builder) -> set[str]:
        """A rule for a module, such as a block or an attention module, is a rule for every layer inside it."""
        names = {layer.module: name for name, layer in builder.layers.items()}
        modules = dict(builder.prepared.named_modules(remove_duplicate=False))
        classes = {
            path: {cls.__name__ for cls in type(module).__mro__} - {"Module", "object"}
            for path, module in modules.items()
        }

        def layers_in(paths: list[str]) -> set[str]:
            return {names[part] for path in paths for part in modules[path].modules() if part in names}

        chosen: set[str] = set()
        for glob in self.globs:
            found = layers_in([path for path in modules if path == glob or fnmatchcase(path, glob)])
            if not found:
                raise InputError(f'{self.place}.layers: "{glob}" matches no layer{nearest(glob, builder.layers)}')
            chosen |= found
        if self.types:
            chosen &= layers_in([path for path in modules if classes[path] & set(self.types)])
            if not chosen:
                present = {layer.type for layer in builder.layers.values()}
                raise InputError(
                    f'{self.place}.type: "{self.types[0]}" matches no layer{nearest(self.types[0], present)}'
                )
        return chosen


def parse_rules(rules: Sequence[Mapping[str, Any]] | None) -> list[Rule]:
    if isinstance(rules, Mapping | str):
        raise InputError("space: expected a list of rules")
    return [Rule.parse(index, rule) for index, rule in enumerate(rules or ())]


def _defaults(layer: Layer, runtime: Runtime, objective: str) -> dict[str, list[Any]]:
    linear = isinstance(layer.source, nn.Linear)
    # Weight-only saves memory and costs time, and bf16 is slow without hardware for it.
    extra = ["weight_only"] * (objective == "size") + ["bf16"] * machine.has_bf16()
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
    def of(cls, runtime: Runtime, rules: Sequence[Rule], objective: str) -> "Space":
        builder = runtime.builder
        selections = [(rule, rule.select(builder)) for rule in rules]
        calibrated = builder.calibration.example is not None
        choices, reasons = {}, {}
        for name, layer in builder.layers.items():
            values, reason = _defaults(layer, runtime, objective), None
            for rule, selected in selections:
                if name in selected:
                    values |= rule.values
                    reason = (
                        f"{rule.place} skips it" if values["mode"] == ["skip"] and "mode" in rule.values else reason
                    )
            offered: list[Choice] = []
            if layer.handler is None or (calibrated and name not in builder.calibration.called):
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
