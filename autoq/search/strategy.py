"""What a search strategy is, and all that it can see."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import entry_points

import pandas as pd

from autoq.errors import InputError, nearest
from autoq.measure import noise
from autoq.measure.budget import Limits
from autoq.quant.choice import SKIP, Choice, Plan
from autoq.quant.ties import lends_codes
from autoq.search.ranking import Ranking
from autoq.search.space import closest
from autoq.search.trial import Trial

DEFAULT_TRIALS = 30


class Search:
    """A strategy's view of a running search, on one runtime. autoq makes it."""

    negligible = noise.NEGLIGIBLE  # costs that differ by less than this share are the same

    def __init__(
        self,
        runtime: str,
        space: Mapping[str, tuple[Choice, ...]],
        options: Mapping[str, bool],
        profile: Callable[[], pd.DataFrame],
        ranking: Callable[[], Ranking],
        seed: int,
        max_trials: int,
        followers: Mapping[str, str] | None = None,
    ) -> None:
        self._followers = followers or {}
        self._offered: dict[int, bool] = {}
        self._runtime, self._profile, self._ranking = runtime, profile, ranking
        self.space = space
        self.options = options
        self.seed = seed
        self.max_trials = max_trials

    @property
    def profile(self) -> pd.DataFrame:
        """A row for each layer and choice, with estimates of its `cost` and `distortion` that add up over layers."""
        return self._profile()

    @property
    def trials(self) -> list[Trial]:
        """Those finished so far, by any worker. The first is the float model."""
        return [trial for trial in self._ranking().trials if trial.origin == "float" or self._is_offered(trial)]

    def _is_offered(self, trial: Trial) -> bool:
        """A study that another release stored may hold choices that the space no longer has."""
        if trial.number not in self._offered:
            self._offered[trial.number] = trial.runtime == self._runtime and all(
                choice in self.space[name] for name, choice in trial.plan.items()
            )
        return self._offered[trial.number]

    def plan(self, choices: Mapping[str, Choice] | Choice, options: Mapping[str, bool] | None = None) -> Plan:
        """The plan in the space that is closest to `choices`. Layers left out stay in float, where they may."""
        wanted = dict.fromkeys(self.space, choices) if isinstance(choices, Choice) else choices
        if unknown := wanted.keys() - self.space.keys():
            raise InputError(
                f'the strategy named "{min(unknown)}", which is no layer{nearest(min(unknown), self.space)}'
            )
        picked = {}
        for name, offered in self.space.items():
            choice = wanted.get(name, SKIP)
            picked[name] = choice if choice in offered else closest(offered, choice)
        given = options or (choices.options if isinstance(choices, Plan) else {})
        switches = {name: given.get(name, default) for name, default in self.options.items()}
        for table, head in self._followers.items() if switches.get("shared_tables") else ():
            if picked[table] != SKIP and lends_codes(own := picked[head]):
                picked[table] = closest(
                    self.space[table], replace(picked[table], weight_bits=own.weight_bits, group_size=own.group_size)
                )
        return Plan(picked, switches)

    def trial_of(self, plan: Plan) -> Trial | None:
        """None if it is not measured yet, which after yielding it means that another worker has it."""
        if all(choice == SKIP for choice in plan.values()):
            return next((trial for trial in self.trials if trial.origin == "float"), None)
        return next((trial for trial in self.trials if trial.plan == plan), None)

    def cost(self, trial: Trial) -> float:
        """Milliseconds or megabytes: what the objective minimises or, if that is accuracy, what is limited."""
        return self._ranking().cost(trial)

    def within_budget(self, trial: Trial) -> bool:
        return self._ranking().within_budget(trial)

    def within_limits(self, trial: Trial) -> bool:
        return self._ranking().within_limits(trial)

    @property
    def objective(self) -> str:
        return self._ranking().objective

    @property
    def limits(self) -> Limits:
        return self._ranking().limits

    def distortion_limit(self) -> float:
        """The distortion at which, going by the trials so far, the budget runs out."""
        return self._ranking().distortion_limit()


class Strategy(ABC):
    """Decides which plans to measure. Pass one to the Tuner, or register its class under `autoq.strategies`."""

    exhaustive = False  # if true, the search does not end just because the front has stopped moving

    def count_trials(
        self, space: Mapping[str, Sequence[Choice]], options: Mapping[str, bool], trials: int | None
    ) -> int:
        """The most trials to run, given the user's setting. Raises InputError to refuse a space."""
        return trials or DEFAULT_TRIALS

    @abstractmethod
    def propose(self, search: Search) -> Iterator[Mapping[str, Choice]]:
        """Yields plans. Each is measured, unless it already was, before the next is asked for."""


def strategy_for(setting: str | Strategy) -> tuple[str, Strategy]:
    if isinstance(setting, Strategy):
        return type(setting).__name__.lower(), setting
    known = entry_points(group="autoq.strategies")
    if not isinstance(setting, str) or setting not in known.names:
        raise InputError(f'strategy: "{setting}" is unknown{nearest(str(setting), known.names)}')
    return setting, known[setting].load()()
