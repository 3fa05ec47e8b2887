"""Limits how often one module is captured, so that one whose calls keep differing settles on its fused parts."""

_FIRST_CREDIT = 24  # captures
_LATER_CREDIT = 6  # after each rest
_REFUSAL_COST = 6  # a refused capture brings nothing, and is likely to be refused again
_EARNED_BY_HIT = 1 / 200  # a capture takes as long as some tens of calls
_FIRST_REST = 2000  # calls


class Budget:
    """Calls that a program serves earn credit, and captures spend it. With none left the module rests.

    Each rest is twice as long as the last, so the share of time that goes to useless captures tends to zero.
    """

    def __init__(self) -> None:
        self._credit = float(_FIRST_CREDIT)
        self._rest = _FIRST_REST
        self._rested = 0

    @property
    def is_spent(self) -> bool:
        return self._credit < 1

    def count_hit(self) -> None:
        self._credit = min(self._credit + _EARNED_BY_HIT, _FIRST_CREDIT)

    def count_capture(self) -> None:
        self._credit -= 1

    def count_refusal(self) -> None:
        """Of a capture that was counted already."""
        self._credit -= _REFUSAL_COST - 1

    def count_rest(self) -> None:
        """For a call that wanted a capture, and got none."""
        self._rested += 1
        if self._rested >= self._rest:
            self._credit, self._rested, self._rest = _LATER_CREDIT, 0, 2 * self._rest
