"""How to search."""

from dataclasses import dataclass

from autoq.errors import InputError
from autoq.quant.choice import Plan
from autoq.search.strategy import Strategy


@dataclass(frozen=True)
class SearchSettings:
    strategy_name: str
    strategy: Strategy
    trials: int | None
    timeout: float | None
    patience: int | None
    seed: int
    storage: str | None
    start_from: str | Plan | None = None

    def __post_init__(self) -> None:
        for name in "trials", "timeout", "patience":
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name}: {value} is not a positive number")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"seed: {self.seed} is not between 0 and 2**31")
