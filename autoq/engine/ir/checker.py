"""What an operation's `check` says its requirements with."""

from collections.abc import Iterable, Sequence

from autoq.engine.ir.dtypes import FLOAT32, DType
from autoq.engine.ir.sizes import Condition, Int, Size, evaluator
from autoq.engine.ir.views import View


class InvalidGraph(Exception):
    """A graph breaks a rule of the IR. That is a fault of the compiler's, and never of the model's."""


def samples_within(conditions: Iterable[Condition], hints: Sequence[int]) -> list[list[int]]:
    """Values for the symbols that the guards admit: the hints, and others as far from them as can be found.

    Sizes that are equal only by chance in the captured call, as all are with a batch of one, differ in the second.
    """
    conditions = list(conditions)

    def admitted(symbols: list[int]) -> bool:
        try:
            return all(condition.holds(symbols) for condition in conditions)
        except ZeroDivisionError:
            return False

    moved = list(hints)
    for number, value in enumerate(hints):
        for candidate in value * (number + 2) + 1, value * 2, value + 1, value - 1:
            if admitted(trial := [*moved[:number], candidate, *moved[number + 1 :]]):
                moved = trial
                break
    return [list(hints), moved]


class Checker:
    """Sizes of different forms may be equal because of a guard, so they are compared on samples."""

    def __init__(self, samples: Sequence[Sequence[int]]) -> None:
        self._samples = samples
        self._values: dict[Size, tuple[int, ...]] = {}

    def values(self, size: Int) -> tuple[int, ...]:
        if not isinstance(size, Size):
            return (size,) * len(self._samples)
        if size not in self._values:
            self._values[size] = tuple(map(evaluator(size), self._samples))
        return self._values[size]

    def equal(self, a: Int, b: Int) -> bool:
        return a == b or self.values(a) == self.values(b)

    def at_most(self, a: Int, b: Int) -> bool:
        return min(self.values(b - a)) >= 0

    def require(self, holds: object, requirement: str) -> None:
        if not holds:
            raise InvalidGraph(requirement)

    def shape(self, found: Sequence[Int], wanted: Sequence[Int], what: str) -> None:
        if len(found) != len(wanted) or not all(map(self.equal, found, wanted)):
            raise InvalidGraph(f"{what} has the shape {list(found)}, and needs {list(wanted)}")

    def broadcasts(self, found: Sequence[Int], wanted: Sequence[Int], what: str) -> None:
        pairs = zip(reversed(found), reversed(wanted), strict=False)
        if len(found) > len(wanted) or not all(self.equal(a, b) or self.equal(a, 1) for a, b in pairs):
            raise InvalidGraph(f"{what} has the shape {list(found)}, which does not broadcast to {list(wanted)}")

    def dtype(self, view: View, wanted: DType, what: str) -> None:
        if view.dtype != wanted:
            raise InvalidGraph(f"{what} is {view.dtype}, and must be {wanted}")

    def like(self, view: View, model: View, what: str) -> None:
        self.dtype(view, model.dtype, what)
        self.shape(view.shape, model.shape, what)

    def adjacent_columns(self, view: View, what: str) -> None:
        if not (self.equal(view.strides[-1], 1) or self.equal(view.shape[-1], 1)):
            raise InvalidGraph(f"{what} has columns {view.strides[-1]} apart, and they must be adjacent")

    def vector(self, view: View | None, length: Int, what: str, dtype: DType = FLOAT32) -> None:
        """An optional run of adjacent values."""
        if view is not None:
            self.dtype(view, dtype, what)
            self.shape(view.shape, [length], what)
            self.adjacent_columns(view, what)
