"""Whether a run's verdict holds for an export: the judged model's very digits keep it, and others are scored again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoq.measure.goals import MOST_FINALISTS
from autoq.measure.grading import Holdout
from autoq.search.setup import Setup

_WEAKEST_FIRST = ("missed", "observed", "certified")


class Verdict(NamedTuple):
    word: str | None
    basis: str  # in sentences


def are_identical(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> bool:
    """To the last digit, with NaN in the same places."""
    if [y.shape for y in found.values()] != [y.shape for y in expected.values()]:
        return False
    pairs = zip(found.values(), expected.values(), strict=True)
    return all(bool(torch.all((a == b) | (a.isnan() & b.isnan()))) for a, b in pairs)


def without_verdict(why: str) -> Verdict:
    return Verdict(None, f"It has no verdict, since {why}.")


def kept(word: str) -> Verdict:
    return Verdict(word, f"It gives the judged model's very digits on every batch of the run, and so is {word} too.")


def _objection(setup: Setup, evidence: Mapping[str, Any]) -> str | None:
    if any(evidence.get(rows) != setup.origin[rows] for rows in ("searched", "judged")):
        return "It cannot be certified, since the data is not what the run was judged on."
    if not evidence.get("finalists"):
        return "It cannot be certified, since the run did not plan to certify this model."
    return None


def scored_again(setup: Setup, exported: nn.Module, word: str, evidence: Mapping[str, Any]) -> Verdict:
    """The export takes its model's share of the confidence, and never gets more than the run's verdict, `word`."""
    if boxes := [goal.name for goal in setup.goals if goal.scoring.evaluate]:
        return without_verdict(f'its digits may not be the judged model\'s, and "{boxes[0]}" is a black box')
    holdout, budget = Holdout(setup.holdout()), setup.terms.budget
    grade = holdout.grade(exported, evidence.get("finalists") or MOST_FINALISTS, _objection(setup, evidence))
    weakest = min(word, grade.verdict, key=_WEAKEST_FIRST.index)
    at_most = "" if grade.drop_bound is None else f" (at most {budget.show(grade.drop_bound)})"
    sentences = [
        f"Its digits may not be the judged model's, so it was scored on the holdout itself: its "
        f"{grade.findings[0].name} drop is {budget.show(grade.drop)}{at_most} against a budget of "
        f"{budget.show(budget.limit)}, and it is {weakest}."
    ]
    if weakest != word:
        sentences += [f"The run's model is {word}.", *grade.reasons, *holdout.obstacles]
    return Verdict(weakest, " ".join(sentences))
