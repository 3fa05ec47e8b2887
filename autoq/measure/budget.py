"""How much of the metric a user will give up, and what the model may cost."""

import math
from dataclasses import asdict, dataclass

from autoq.errors import InputError


@dataclass(frozen=True)
class Budget:
    """The largest drop allowed: in the metric's own units, or as a share of the float model's metric.

    autoq reports every drop in the budget's units. With neither given, the budget is 1% relative.
    """

    absolute: float | None = None
    relative: float | None = None
    confidence: float = 0.95
    strict: bool = False

    def __post_init__(self) -> None:
        if self.absolute is not None and self.relative is not None:
            raise InputError("budget: give absolute or relative, not both")
        if self.absolute is None and self.relative is None:
            object.__setattr__(self, "relative", 0.01)
        if not 0 <= self.limit < math.inf:
            raise InputError(f"budget: {self.limit} is not a number from 0 up")
        if not 0.5 <= self.confidence <= 0.999:
            raise InputError(f"budget.confidence: {self.confidence} is not between 0.5 and 0.999")

    @property
    def limit(self) -> float:
        return self.absolute if self.absolute is not None else self.relative or 0.0

    def allows(self, drop: float) -> bool:
        return bool(drop <= self.limit + 1e-12)  # 0.91 - 0.90 is a little more than 0.01

    def show(self, drop: float) -> str:
        return f"{drop:z.2%}" if self.absolute is None else f"{drop:z.3g}"


@dataclass(frozen=True)
class Limits:
    """What the delivered model may cost: the workload's latency statistic, and its size as saved."""

    latency_ms: float | None = None
    size_mb: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
                raise InputError(f"limits.{name}: {value!r} is not a positive number")

    @property
    def given(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}
