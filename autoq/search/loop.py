"""The trial loop."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from autoq.measure.waiting import waiting_for
from autoq.quant.choice import INT8_MODES, Choice, Plan, is_float
from autoq.search.bench import Bench
from autoq.search.earlier import fitted
from autoq.search.ranking import Ranking
from autoq.search.settings import SearchSettings
from autoq.search.strategy import Search
from autoq.search.study import plan_key
from autoq.search.trial import EARLIER, Trial

RECIPES = {
    "uniform dynamic": Choice("dynamic", per_token=True),
    "uniform static minmax": Choice("static", "minmax"),
    "uniform static histogram": Choice("static", "histogram"),
    "uniform rotated": Choice("dynamic", per_token=True, smooth=0.5, smooth_by="share", rotate=True),
    "uniform 5-bit": Choice("dynamic", per_token=True, weight_bits=5, group_size=32, rounding="gptq"),
    "uniform 4-bit": Choice("dynamic", per_token=True, weight_bits=4, group_size=32, rounding="gptq"),
}
TIME_UP = "its time was up"
_REACH = 1.15  # a runtime whose best trial costs more than this times another's is not expected to catch up
_MOST_REPEATS = 200  # a strategy that proposes only measured plans for this long has run out


def _follows(choice: Choice, recipe: Choice) -> bool:
    if recipe.rotate and not choice.rotate:
        return False
    return (choice.mode, choice.observer, choice.weight_bits) == (recipe.mode, recipe.observer, recipe.weight_bits)


def _recipes(search: Search) -> list[tuple[str, Plan]]:
    """The recipes that the space leaves mostly whole or, if it leaves none so, its nearest uniform plan."""
    found = []
    for origin, recipe in RECIPES.items():
        plan = search.plan(recipe)
        followed = [_follows(choice, recipe) for choice in plan.values() if choice.mode in INT8_MODES]
        if 2 * sum(followed) > len(followed):
            found.append((origin, plan))
    return found or [("uniform", search.plan(Choice("static")))]


class Loop:
    def __init__(
        self,
        bench: Bench,
        settings: SearchSettings,
        deadline: float,
        verdict_seconds: Callable[[Sequence[Trial]], float] | None = None,
    ) -> None:
        """A worker gives no verdict, and so keeps no time for one."""
        self.bench, self.study, self.settings = bench, bench.study, settings
        self.deadline, self.verdict_seconds = deadline, verdict_seconds
        self.most = max(
            self.settings.strategy.count_trials(bench.spaces[name].choices, runtime.options, self.settings.trials)
            for name, runtime in bench.runtimes.items()
        )
        self.ending = "the strategy had no more plans"
        self._ranking = bench.ranking(self.study.trials())

    def ranking(self) -> Ranking:
        return self._ranking

    def _search(self, runtime: str) -> Search:
        space, options = self.bench.spaces[runtime].choices, self.bench.runtimes[runtime].options
        profile = partial(self.bench.profile, runtime)
        return Search(
            runtime,
            space,
            options,
            profile,
            self.ranking,
            self.settings.seed,
            self.most,
            self.bench.runtimes[runtime].followers(),
        )

    def measure_earlier(self, runtime: str, plan: Plan) -> Trial | None:
        """None if nothing of the plan is quantized in this space, or if another worker is measuring it."""
        own = fitted(plan, self._search(runtime), self.bench.runtimes[runtime])
        if changed := [name for name in own if own[name] != plan[name]]:
            self.bench.listener.note(
                f"The space here lacks the earlier plan's choice for {len(changed)} of its layers, which take the "
                f'nearest: "{changed[0]}" was {plan[changed[0]]}, and is {own[changed[0]]}.'
            )
        if is_float(own):
            return None
        most = len(self._ranking.trials) + 2
        self._measure(Trial(0, "torch", "float", self.bench.float_plan()), most)
        own = replace(own, reasons={**own.reasons, **self.bench.spaces[runtime].reasons})
        self._measure(Trial(0, runtime, EARLIER, own), most)
        return next((trial for trial in self._ranking.trials if (trial.runtime, trial.plan) == (runtime, own)), None)

    def run(self) -> None:
        """The float model and the uniform recipes, then the strategy on each runtime that might still win."""
        limits = [self.most, self.settings.timeout, self.settings.patience, self.settings.seed]
        if (ended := self.study.get("ended")) and ended["limits"] == limits:
            self.ending = ended["because"]
            return
        self._explore()
        if self.verdict_seconds and self.ending != TIME_UP:  # after a timeout, the same command goes on
            self.study.set("ended", {"limits": limits, "because": self.ending})

    def _explore(self) -> None:
        searches = {name: self._search(name) for name in self.bench.runtimes}
        self._measure(Trial(0, "torch", "float", self.bench.float_plan()), self.most)
        recipes = [(name, *recipe) for name, search in searches.items() for recipe in _recipes(search)]
        for name, origin, plan in sorted(recipes, key=lambda recipe: [*RECIPES, recipe[1]].index(recipe[1])):
            if self._seconds_left() > 0 or len(self._ranking.trials) < 2:
                self._try(name, searches[name], origin, plan, self.most)
        waiting = sorted(searches, key=self._cheapest)
        while waiting:
            name = waiting.pop(0)
            best = min(map(self._ranking.cost, self._ranking.finalists()), default=math.inf)
            if len(searches) > 1 and self._cheapest(name) > _REACH * best:
                continue
            rivals = sum(self._cheapest(other) < _REACH * self._cheapest(name) for other in waiting)
            done = len(self._ranking.trials)
            share = done + math.ceil((self.most - done) / (1 + rivals))
            until = time.monotonic() + self._seconds_left() / (1 + rivals)
            self._follow(name, searches[name], self.settings.strategy.propose(searches[name]), share, until)

    def _cheapest(self, runtime: str) -> float:
        timed = [t for t in self._ranking.trials if t.runtime == runtime and t.status != "failed"]
        return min(map(self._ranking.cost, timed), default=math.inf)

    def _trial_seconds(self) -> float:
        recent = [trial.seconds for trial in self._ranking.trials if trial.seconds][-5:]
        return max(recent, default=self.bench.setup.validation.seconds)

    def _seconds_left(self) -> float:
        """For starting further trials."""
        return self.deadline - time.monotonic() - self._kept_seconds() - self._trial_seconds()

    def _kept_seconds(self) -> float:
        return self.verdict_seconds(self._ranking.trials) if self.verdict_seconds else 0

    def _why_stop(self, runtime: str, most: int, until: float) -> str | None:
        if len(self._ranking.trials) >= most:
            return "it reached its number of trials"
        if self._seconds_left() <= 0 or time.monotonic() > until:
            return TIME_UP
        own = [t for t in self._ranking.trials if t.runtime == runtime and t.origin == self.settings.strategy_name]
        patience = self.settings.patience
        watched = own[-patience:] if patience and len(own) >= patience and not self.settings.strategy.exhaustive else []
        if watched and not any(map(self._ranking.moved_front, watched)):
            return "the front stopped moving"
        return None

    def _follow(
        self, runtime: str, search: Search, plans: Iterable[Mapping[str, Choice]], most: int, until: float
    ) -> None:
        repeats, proposals = 0, iter(plans)
        while not (ending := self._why_stop(runtime, most, until)):
            proposal = next(proposals, None)
            if proposal is None or repeats > _MOST_REPEATS + len(self._ranking.trials):
                ending = "the strategy had no more plans"
                break
            repeats = 0 if self._try(runtime, search, self.settings.strategy_name, proposal, most) else repeats + 1
        if self.ending != TIME_UP:  # on any one runtime, that leaves plans untried
            self.ending = ending

    def _try(self, runtime: str, search: Search, origin: str, proposal: Mapping[str, Choice], most: int) -> bool:
        plan = search.plan(proposal)
        return not is_float(plan) and self._measure(
            Trial(0, runtime, origin, self.bench.profiler.complete(runtime, plan)), most
        )

    def _measure(self, draft: Trial, most: int) -> bool:
        """False if the plan is, or was, another trial's."""
        trial = None
        with self.study.claimed(plan_key(draft), most) as number:
            if number is not None:
                measured = self.bench.measure(Trial(number, draft.runtime, draft.origin, draft.plan))
                trial = measured if self.study.finish(measured, self._ranking.cost(measured)) else None
        self._ranking = self.bench.ranking(self.study.trials())
        if trial:
            done = len(self._ranking.trials)
            left = min(self._seconds_left(), (self.most - done) * self._trial_seconds())
            self.bench.listener.trial(trial, done, self.most, max(0, left) + self._kept_seconds())
        return trial is not None

    def wait_for_workers(self) -> None:
        with self.bench.timing_lock.resting(), waiting_for("the other workers' last trials"):
            while self.study.others_running() and self._seconds_left() + self._trial_seconds() > 0:
                time.sleep(0.2)
