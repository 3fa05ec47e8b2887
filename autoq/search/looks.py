"""A study's record of its looks at the holdout: which were planned, and so which can certify."""

from collections.abc import Sequence

from autoq.measure.goals import MOST_FINALISTS
from autoq.search.bench import Bench
from autoq.search.ranking import Ranking
from autoq.search.trial import EARLIER, Trial

_FIRST_LOOK = "first look"  # the study's record of the earlier plan's trial, if that was judged before any search
_DISQUALIFIED = "disqualified"  # and of the earlier plans' trials that may have been chosen on the holdout's rows
_RESERVES = "reserves"  # and of the trials that got the looks which failed finalists had left over


def planned_looks(bench: Bench) -> tuple[list[int], int]:
    """The trials that can be certified, and into how many shares the confidence is divided for them.

    An earlier plan takes one of the most that there can be, and leaves the others to any search that follows.
    """
    finalists, first = bench.study.get("finalists", []), bench.study.get(_FIRST_LOOK)
    planned, shares = (finalists, max(1, len(finalists))) if first is None else ([first, *finalists], MOST_FINALISTS)
    return [number for number in planned if number not in bench.study.get(_DISQUALIFIED, [])], shares


def disqualify(bench: Bench, trial: Trial) -> None:
    """No later verdict of the study certifies it, unless the study had found or planned it by itself."""
    if trial.origin == EARLIER and trial.number not in planned_looks(bench)[0]:
        bench.study.set(_DISQUALIFIED, sorted({*bench.study.get(_DISQUALIFIED, []), trial.number}))


def is_disqualified(bench: Bench, trial: Trial) -> bool:
    return trial.number in bench.study.get(_DISQUALIFIED, [])


def fix_finalists(bench: Bench, finalists: Sequence[Trial]) -> None:
    bench.study.set("finalists", [trial.number for trial in finalists])
    bench.study.set("trials_when_judged", len(bench.study.trials()))


def too_rough_trials(bench: Bench) -> set[int]:
    """The trials with as much distortion as an earlier plan that failed on the holdout."""
    trials, first = bench.study.trials(), bench.study.get(_FIRST_LOOK)
    if first is None or bench.study.get("finalists") == [first]:
        return set()
    ceiling = next(trial.distortion for trial in trials if trial.number == first)
    return {trial.number for trial in trials if trial.distortion >= ceiling}


def fix_first_look(bench: Bench, trial: Trial) -> None:
    bench.study.set(_FIRST_LOOK, trial.number)


def most_finalists(bench: Bench) -> int:
    """Of a search. A look at an earlier plan has used one."""
    return MOST_FINALISTS if bench.study.get(_FIRST_LOOK) is None else MOST_FINALISTS - 1


def fixed_reserves(bench: Bench, ranking: Ranking, failed: Sequence[Trial]) -> list[Trial]:
    """They are fixed when they are first needed, so that an extended study keeps the one that it delivered."""
    if not failed or bench.setup.terms.strict:
        return []
    if bench.study.get(_RESERVES) is None:
        planned, spare_looks = planned_looks(bench)[0], max(0, MOST_FINALISTS - len(failed))
        found = ranking.without(planned).reserves(failed)
        bench.study.set(_RESERVES, [trial.number for trial in found[:spare_looks]])
    failed_numbers = {trial.number for trial in failed}
    untried = {trial.number: trial for trial in ranking.complete if trial.number not in failed_numbers}
    return [untried[number] for number in bench.study.get(_RESERVES) if number in untried]


def is_open_to(bench: Bench, trial: Trial, certifiable: bool) -> bool:
    """Whether an earlier plan's trial would be the study's first look at the holdout, or would repeat that."""
    first, finalists = bench.study.get(_FIRST_LOOK), bench.study.get("finalists")
    if finalists:
        has_no_new_trials = bench.study.get("trials_when_judged") == len(bench.study.trials())
        return finalists == [first] == [trial.number] and has_no_new_trials
    return first == trial.number or (first is None and not (certifiable and bench.study.get("looks")))
