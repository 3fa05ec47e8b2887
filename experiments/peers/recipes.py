"""Finds a peer's best recipe that keeps the budget: all it can quantize, less the worst layers."""

import bisect
import copy
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from autoq.measure.reference import Reference
from autoq.models.copies import copy_of
from autoq.quant.layers.registry import linear_of
from autoq.search.setup import Setup

_RANKING_ROWS = 8


class Entry(NamedTuple):
    model: nn.Module
    size: int


class Peer(ABC):
    """A tool, with the settings that its documentation recommends for the model and the CPU."""

    variants: tuple[Any, ...] = (None,)  # settings that cost no speed

    def __init__(self, setup: Setup, folder: Path) -> None:
        self.setup, self.folder = setup, folder
        self.scored = False  # until then only its speed matters
        layers = setup.builder.layers.values()
        self.convolutional = sum(layer.is_convolution for layer in layers) > len(layers) / 2

    def work(self) -> dict[str, float]:
        """The multiplications of each layer that the tool can be told to leave in float."""
        return {}

    def calibration(self, excluded: Collection[str]) -> list[Any]:
        """A model that is only timed, or only ranks one layer, gets a short one."""
        batches = list(self.setup.splits.calibration)
        return batches if self.scored and len(excluded) != len(self.work()) - 1 else batches[:2]

    @abstractmethod
    def build(self, variant: Any, excluded: Collection[str]) -> Entry: ...

    def for_timing(self, variant: Any, excluded: Collection[str]) -> Entry:
        return self.build(variant, excluded)

    def with_linears(self) -> nn.Module:
        """GPT-2's Conv1D as Linear, as its users are told to do, since torch's quantizers would pass it over."""
        model = copy.deepcopy(self.setup.builder.float_model)
        transposed = [part for part in model.modules() if type(part).__name__ == "Conv1D"]
        return copy_of(model, True, {part: linear_of(part.weight.T.contiguous(), part.bias) for part in transposed})


def _worst_first(peer: Peer, variant: Any, work: dict[str, float]) -> list[str]:
    """By the distortion that each layer causes when it alone is quantized, for the work that it does."""
    setup = peer.setup
    rows, _ = setup.splits.validation.sample(_RANKING_ROWS)
    few = Reference("validation", setup.builder.float_model, rows, setup.caller, setup.goals)
    harm = {name: few.score(peer.build(variant, work.keys() - {name}).model).distortion for name in work}
    return sorted(work, key=lambda name: -harm[name] / work[name])


def best_recipe(peer: Peer, holdout: Reference) -> dict[str, Any]:
    """It is picked on the holdout itself, which is generous to the peer."""
    budget, peer.scored = peer.setup.terms.budget, True

    @cache
    def scored(variant: Any, *excluded: str) -> dict[str, Any]:
        entry = peer.build(variant, excluded)
        drop = holdout.score(entry.model).drop
        print(f"{type(peer).__name__} {variant}, {len(excluded)} layers excluded: drop {budget.show(drop)}", flush=True)
        return {"variant": variant, "excluded": excluded, "drop": drop, "mb": entry.size / 1e6}

    for variant in peer.variants:
        if budget.allows(scored(variant)["drop"]):
            return scored(variant)
    variant = min(peer.variants, key=lambda variant: scored(variant)["drop"])
    order = _worst_first(peer, variant, work) if (work := peer.work()) else []

    def keeps(count: int) -> bool:
        return budget.allows(scored(variant, *order[:count])["drop"])

    enough = next((2**power for power in range(len(order).bit_length()) if keeps(2**power)), len(order))
    return scored(variant, *order[: bisect.bisect(range(enough), False, enough // 2, key=keeps)])
