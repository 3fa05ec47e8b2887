"""The choices open to each layer, narrowed by the user's rules."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoq.quant import machine
from autoq.quant.builder import NO_SMALLER, UNREACHED
from autoq.quant.calibration.channels import has_huge_channels, peak_ratio
from autoq.quant.calibration.statistics import Statistics
from autoq.quant.choice import CHANNEL_INPUTS, FIELDS, INT8_MODES, SKIP, Choice, to_gather
from autoq.quant.kernels.registry import safe_range
from autoq.quant.layers.base import Layer
from autoq.quant.rotation import block_for
from autoq.quant.rules import Rule
from autoq.runtimes.base import Runtime

Values = Mapping[str, list[Any]]  # for some of a Choice's fields

_WEIGHTS = ("weight_bits", "group_size", "rounding")
# Where no rule says otherwise. GPTQ takes a while for each form of a weight, so there are few.
_LOW_BIT: dict[str, list[Any]] = {
    "smooth": [None, 0.5],
    "group_size": [32],
    "rounding": ["gptq"],
}
# Neighbouring pixels are much alike, so GPTQ takes away most of a window's error, and on so few weights it is quick.
_SMALL_WINDOW = 160
# Of a model's largest peak ratio. Beside massive values, the median channel would get only a step or two.
_MASSIVE = 128
# With extreme ones, small errors early in the model change which tokens come to hold them.
_EXTREME = 1000
_QUICK_GPTQ = 2048  # inputs. Its time grows with their cube, and its memory with their square.
_APPLY = {
    "static": ("observer", "reduce_range", "symmetric", "per_channel", "smooth", "smooth_by", *_WEIGHTS),
    "dynamic": ("reduce_range", "symmetric", "per_channel", "per_token", "smooth", "smooth_by", "rotate", *_WEIGHTS),
    "weight_only": ("per_channel", *_WEIGHTS),
}


def _has_small_window(layer: Layer) -> bool:
    """As stems and depthwise layers have."""
    return layer.is_convolution and math.prod(layer.shape[2:]) > 1 and math.prod(layer.shape[1:]) <= _SMALL_WINDOW


def _defaults(layer: Layer, runtime: Runtime, sized: bool, limited: bool, generates: bool) -> dict[str, list[Any]]:
    # Weight-only saves memory and costs time. So does bf16, without hardware for it; it is never the smallest.
    extra = ["weight_only"] * sized + ["bf16"] * (machine.has_bf16() or limited)
    return {
        "mode": ["skip", "static", "dynamic", *extra],
        "observer": ["minmax", "histogram", "percentile"],
        "reduce_range": runtime.ranges(),
        "symmetric": [False],
        # Unset, it gives a depthwise input a range for each channel. Where that costs time, one range is tried too.
        "per_channel": [None, True] if runtime.smoothing_costs else [None],
        "per_token": [True],  # one range for a whole batch would make a row's answer depend on the others
        "smooth": [None, 0.5, 0.75],
        "smooth_by": ["peak"],
        "rotate": [False],
        "weight_bits": [8, 5, 4] if sized or generates else [8],
        "rounding": ["gptq" if _has_small_window(layer) else "nearest"],
    }


def _dynamic_smoothing(statistics: Statistics | None, model_ratio: float, rotations: Sequence[bool]) -> list[Values]:
    """What takes the place of smoothing by peaks, which with huge channels fails on rows too rare for the profile.

    A model that has massive values magnifies every layer's error, so all of its linear layers may rotate. Smoothing
    alone moves error to the weights, and in such a model that is worth GPTQ's time. A rotation leaves so little error
    that only extreme values make it so.
    """
    if not (statistics and statistics.count) or statistics.geometry.dims:
        return []
    by_share: Values = {"smooth": [0.5], "smooth_by": ["share"]}
    is_huge, can_rotate = has_huge_channels(statistics), block_for(statistics.geometry.inputs) > 0
    is_massive = model_ratio > _MASSIVE
    forms: list[Values] = []
    if is_huge and (False in rotations or not can_rotate):
        forms.append({**by_share, "rotate": [False], "rounding": ["gptq" if is_massive else "nearest"]})
    if (is_huge or is_massive) and True in rotations and can_rotate:
        gptq_pays = model_ratio > _EXTREME and statistics.geometry.inputs <= _QUICK_GPTQ
        forms.append({**by_share, "rotate": [True], "rounding": ["gptq" if gptq_pays else "nearest"]})
    return forms


def _choices(layer: Layer, defaults: Values, dynamic_smoothing: Sequence[Values], ruled: Values) -> Iterator[Choice]:
    # Rules that list the modes or the 8-bit formats get no others, unless they ask for them.
    listed: dict[str, list[Any]] = (
        {"weight_bits": [8]} if ruled.keys() & {"mode", "reduce_range", "per_channel"} else {}
    )
    values = {**defaults, **listed, **ruled}
    modes = [mode for mode in values["mode"] if 8 in values["weight_bits"] or mode not in _APPLY]
    eight_bits = values | {"mode": modes, "weight_bits": [8], "group_size": [None]}
    if dynamic_smoothing and "dynamic" in modes and not ruled.keys() & {"smooth", "smooth_by"}:
        yield from (choice for choice in _product(eight_bits) if choice.mode != "dynamic" or choice.smooth is None)
        for form in dynamic_smoothing:
            rounding = ruled.get("rounding", form["rounding"])
            yield from _product({**eight_bits, **form, "mode": ["dynamic"], "rounding": rounding})
    else:
        yield from _product(eight_bits)
    if widths := [bits for bits in values["weight_bits"] if bits != 8]:
        modes = ruled.get("mode", ["dynamic"])
        # A convolution stays in 8 bits, and so keeps its own rounding.
        low_bit = _LOW_BIT | ({"rounding": defaults["rounding"]} if layer.is_convolution else {})
        low_bit = {**defaults, **low_bit, **ruled, "mode": modes, "weight_bits": widths}
        rotations = [form for form in dynamic_smoothing if form["rotate"] == [True]]
        if rotations and modes == ["dynamic"] and not ruled.keys() & {"smooth", "smooth_by"}:
            # A rotation spreads the weights' outliers too, and so takes the place of smoothing by peaks.
            yield from _product(low_bit | {"smooth": [None]})
            yield from _product({**low_bit, **rotations[0], "rounding": low_bit["rounding"]})
        else:
            yield from _product(low_bit)


def _product(values: Values) -> Iterator[Choice]:
    for mode in values["mode"]:
        names = _APPLY.get(mode, ())
        for picked in itertools.product(*(values[name] for name in names)):
            yield Choice(mode, **dict(zip(names, picked, strict=True)))


@dataclass(frozen=True)
class Space:
    choices: dict[str, tuple[Choice, ...]]
    reasons: dict[str, str]  # for the layers that can only stay in float

    @classmethod
    def of(
        cls,
        runtime: Runtime,
        rules: Sequence[Rule],
        sized: bool = False,
        limited: bool = False,
        generates: bool = False,
    ) -> "Space":
        """`sized` if size is the objective or has a limit, and `limited` for the latter."""
        builder = runtime.builder
        selections = [(rule, rule.select(builder)) for rule in rules]
        statistics = builder.calibration.statistics
        model_ratio = max(map(peak_ratio, statistics.values()), default=0.0)
        # The engine rotates in the pass that quantizes. Where that is an operation of its own, it may not pay.
        rotations = [False, True] if runtime.smoothing_costs else [True]
        choices, reasons = {}, {}
        for name, layer in builder.layers.items():
            values, reason = dict[str, list[Any]](), None
            for rule, selected in selections:
                if name in selected:
                    values |= rule.values
                    reason = f"{rule.place} skips it" if rule.values.get("mode") == ["skip"] else reason
            offered: list[Choice] = []
            if layer.handler is None or not builder.is_reached(name):
                reason = layer.reason or UNREACHED
            else:
                defaults = _defaults(layer, runtime, sized, limited, generates)
                smoothing = _dynamic_smoothing(statistics.get(name), model_ratio, values.get("rotate", rotations))
                wanted = _choices(layer, defaults, smoothing, values)
                resolved = dict.fromkeys(layer.handler.resolve(layer, choice) for choice in wanted)
                if list(resolved) == [SKIP]:
                    reason = reason or NO_SMALLER
                offered = [choice for choice in resolved if choice == SKIP or runtime.offers(layer, choice)]
            choices[name] = tuple(offered) or (SKIP,)
            if choices[name] == (SKIP,):
                reasons[name] = reason or f"{runtime.name} has no integer kernel for its choices"
        return cls(choices, reasons)

    def mixes_rows_unasked(self, plan: Mapping[str, Choice]) -> bool:
        """Whether a layer takes one range for a whole batch, though no rule offers it that."""
        return any(
            choice.per_token is False and not any(offered.per_token is False for offered in self.choices[name])
            for name, choice in plan.items()
        )

    def to_gather(self) -> set[str]:
        return {name for layer, choices in self.choices.items() for name in to_gather(choices, layer)}


def closest(choices: Sequence[Choice], wanted: Choice) -> Choice:
    """The choice most like `wanted`, whose unset fields count as the safe defaults. Earlier fields count for more."""
    safe = {"reduce_range": safe_range(), "symmetric": False, "per_channel": True, "smooth": None}
    if wanted.mode == "dynamic":
        safe["per_token"] = True
    aims = safe | wanted.to_dict()
    aims |= {
        "weight_bits": wanted.weight_bits if wanted.is_low_bit else None,
        "rounding": "gptq" if wanted.rounding == "gptq" else None,
        "smooth_by": "share" if wanted.smooth_by == "share" else None,
        "rotate": wanted.rotate or None,
    }
    wants_own_ranges = wanted.mode in ("static", None) and wanted.per_channel in (None, CHANNEL_INPUTS)

    def distance(choice: Choice) -> tuple[bool, ...]:
        kind = (
            (choice == SKIP) != (wanted == SKIP),
            choice.is_low_bit != wanted.is_low_bit,
            choice.weight_bits != aims["weight_bits"],
            (choice.mode in INT8_MODES) != (wanted.mode in INT8_MODES),
            (choice.per_channel == CHANNEL_INPUTS) != wants_own_ranges,
        )
        return *kind, *(getattr(choice, field) != aims[field] for field in FIELDS if field in aims)

    return min(choices, key=distance)


def cost_class(choice: Choice) -> str:
    """Choices of one class multiply in the same time: they differ only in the numbers."""
    words = " per-token" * bool(choice.per_token) + " 7-bit" * bool(choice.reduce_range)
    words += " rotated" * bool(choice.rotate)
    return f"{choice.mode}{words}{f' {choice.weight_bits}-bit by {choice.group_size}' * choice.is_low_bit}"
