"""Every plan in the space."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from autoq import Choice, InputError, Plan, Search, Strategy

_MOST_PLANS = 1000  # when the user has set no number of trials


class Grid(Strategy):
    exhaustive = True

    def count_trials(
        self, space: Mapping[str, Sequence[Choice]], options: Mapping[str, bool], trials: int | None
    ) -> int:
        size, limit = math.prod(map(len, space.values())) * 2 ** len(options), trials or _MOST_PLANS
        if size > limit:
            shown = str(size) if size < 10**9 else f"{Decimal(size):.1e}"
            raise InputError(
                f"strategy: the grid has {shown} plans, more than the {limit} trials allowed; "
                "narrow the space, raise trials, or use the strategy auto"
            )
        return size + 1  # the float model need not be in the space

    def propose(self, search: Search) -> Iterator[Plan]:
        for switches in itertools.product((False, True), repeat=len(search.options)):
            for choices in itertools.product(*search.space.values()):
                yield Plan(
                    dict(zip(search.space, choices, strict=True)), dict(zip(search.options, switches, strict=True))
                )
