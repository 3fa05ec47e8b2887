"""What to do with one layer (a Choice), and with all of them (a Plan)."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from autoq.errors import InputError
from autoq.quant.low_bit import BLOCK, WIDTHS
from autoq.quant.ranges import OBSERVERS

MODES = ("skip", "static", "dynamic", "weight_only", "bf16")
INT8_MODES = ("static", "dynamic")
CHANNEL_INPUTS = "inputs"  # as `per_channel`: a depthwise layer's input has a range for each channel, too
PRODUCTS = "products"  # what calibration gathers for GPTQ, beside its observers


@dataclass(frozen=True)
class Choice:
    """How one layer runs. A field left as None becomes what is safe on this machine when the model is built."""

    mode: str | None = None
    observer: str | None = None
    reduce_range: bool | str | None = None
    symmetric: bool | None = None
    per_channel: bool | str | None = None
    per_token: bool | None = None
    smooth: float | None = None
    weight_bits: int | None = None  # 8, 5 or 4
    group_size: int | None = None  # the inputs that share a step, below 8 bits. By default a whole channel.
    rounding: str | None = None  # nearest, or gptq
    smooth_by: str | None = None  # peak, or share
    rotate: bool | None = None  # a dynamic linear layer's input, by a Hadamard matrix

    def __post_init__(self) -> None:
        flag = (False, True)
        allowed: dict[str, tuple[Any, ...]] = {
            "mode": MODES,
            "observer": tuple(OBSERVERS),
            "reduce_range": (*flag, "weights"),
            "symmetric": flag,
            "per_channel": (*flag, CHANNEL_INPUTS),
            "per_token": flag,
            "rounding": ("nearest", "gptq"),
            "smooth_by": ("peak", "share"),
            "rotate": flag,
        }
        for name, values in allowed.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, str | bool) or value not in values):
                raise InputError(f"{name}: {value!r} is not one of {', '.join(map(str, values))}")
        if (bits := self.weight_bits) is not None and (type(bits) is not int or bits not in (*WIDTHS, 8)):
            raise InputError(f"weight_bits: {bits!r} is not one of 4, 5, 8")
        if (size := self.group_size) is not None:
            if type(size) is not int or size < 1 or size % BLOCK:
                raise InputError(f"group_size: {size!r} is not a multiple of {BLOCK}")
            if not self.is_low_bit:
                raise InputError("group_size: it goes with weight_bits: 4 or 5; 8 bits have a scale for each channel")
        if self.rotate and self.mode not in (None, "dynamic"):
            raise InputError(f"rotate: it goes with mode: dynamic, and not with {self.mode}")
        if self.smooth is not None:
            if isinstance(self.smooth, bool) or not isinstance(self.smooth, int | float) or not 0 <= self.smooth <= 1:
                raise InputError(f"smooth: {self.smooth!r} is neither none nor a strength from 0 to 1")
            object.__setattr__(self, "smooth", float(self.smooth))

    @property
    def is_low_bit(self) -> bool:
        return self.weight_bits in WIDTHS

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name in FIELDS if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        words: list[Any] = [
            self.mode or "default",
            self.observer,
            self.per_token and "per-token",
            self.symmetric and "symmetric",
            self.per_channel is False and "per-tensor-weights",
            self.per_channel == CHANNEL_INPUTS and "per-channel-inputs",
            {True: "7-bit-inputs", "weights": "7-bit-weights"}.get(self.reduce_range or ""),
            self.smooth is not None and f"smooth-{self.smooth:g}",
            self.smooth_by == "share" and "by-share",
            self.rotate and "rotated",
            self.is_low_bit and f"{self.weight_bits}-bit",
            self.group_size and f"groups-of-{self.group_size}",
            self.rounding == "gptq" and "gptq",
        ]
        return " ".join(word for word in words if word)


FIELDS = tuple(f.name for f in fields(Choice))
SKIP = Choice("skip")


@dataclass(frozen=True, eq=False)
class Plan(Mapping[str, Choice]):
    """A Choice for each layer, by its `named_modules()` path.

    `options` are the runtime's whole-model switches. `reasons` says why layers are in float and `kernels` which
    kernel runs each layer; neither counts when plans are compared.
    """

    choices: Mapping[str, Choice]
    options: Mapping[str, bool] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)
    kernels: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for f in fields(self):
            object.__setattr__(self, f.name, dict(getattr(self, f.name)))
        for name, choice in self.choices.items():
            if not isinstance(choice, Choice):
                raise InputError(f'plan["{name}"]: expected an autoq.Choice, found {type(choice).__name__}')

    def __getitem__(self, name: str) -> Choice:
        return self.choices[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.choices)

    def __len__(self) -> int:
        return len(self.choices)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Plan):
            return (self.choices, self.options) == (other.choices, other.options)
        return self.choices == other

    def __hash__(self) -> int:
        return hash(digest(self))

    def to_dict(self) -> dict[str, Any]:
        choices = {name: choice.to_dict() for name, choice in self.items()}
        return {"choices": choices, "options": self.options, "reasons": self.reasons, "kernels": self.kernels}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Plan":
        choices = {name: Choice(**values) for name, values in data["choices"].items()}
        return cls(choices, data.get("options", {}), data.get("reasons", {}), data.get("kernels", {}))


def digest(plan: Plan) -> str:
    """The same for equal plans, in any process."""
    text = json.dumps([{name: str(choice) for name, choice in plan.items()}, plan.options], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def is_float(plan: Plan) -> bool:
    return all(choice.mode == "skip" for choice in plan.values())


def eight_bit(choice: Choice) -> Choice:
    """For a layer that has nothing else."""
    return replace(choice, weight_bits=None, group_size=None, rounding=None)


def products_of(layer: str | None) -> str:
    """They are costly, so a layer can ask for its own alone."""
    return PRODUCTS if layer is None else f"{PRODUCTS} of {layer}"


def to_gather(choices: Iterable[Choice], layer: str | None = None) -> set[str]:
    """What calibration must keep for these choices: those of one layer, if it is named, or else of any."""
    wanted = ((choice.observer, choice.rounding == "gptq" and products_of(layer)) for choice in choices)
    return {name for names in wanted for name in names if name}


def to_gather_for(plan: Mapping[str, Choice]) -> set[str]:
    return {name for layer, choice in plan.items() for name in to_gather([choice], layer)}


def input_qmax(choice: Choice) -> int:
    """The largest activation code."""
    return 127 if choice.reduce_range is True else 255


def weight_qmax(choice: Choice) -> int:
    """The largest weight code, in size."""
    return 63 if choice.reduce_range == "weights" else 127
