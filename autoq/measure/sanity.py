"""Notices where a budget would be kept for the wrong reason."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from autoq.measure.goals import Finding, Goal
from autoq.measure.outputs import answers_in, named_outputs

_ENOUGH = 16  # rows, to say anything


class Sanity:
    """It sees the float model's outputs, a batch at a time."""

    def __init__(self, goals: Sequence[Goal]) -> None:
        self._goals, self._judged, self._rows = goals, 0, 0
        self._guesses: dict[Goal, list[tuple[Any, Any]]] = defaultdict(list)
        self._chance: dict[Goal, float | None] = {}
        self._distinct: set[Any] = set()

    def see(self, goal: Goal, output: Any, target: Any) -> None:
        self._judged = max(self._judged, goal.scoring.judged(target))
        self._chance[goal] = goal.scoring.chance(output)
        if goal.by is None and (guesses := goal.scoring.guesses(output, target)):
            self._guesses[goal].append(guesses)
        if goal is self._goals[0] and len(self._distinct) < 2:
            first = next(iter(named_outputs(output).values()), None)
            rows = map(repr, answers_in(output)) if first is None else (row.float().numpy().tobytes() for row in first)
            own = list(map(hash, rows))
            self._distinct, self._rows = self._distinct | set(own), self._rows + len(own)

    def blind_spots(self) -> list[str]:
        """Why damage could pass unseen. With any, nothing is certified."""
        main = self._goals[0].scoring
        spots = [goal.scoring.blind_spot() for goal in self._goals]
        found = [spots[0]] if all(spots) and spots[0] else []
        if 0 < self._judged < len(main.head.outputs):
            unread = ", ".join(main.head.outputs[self._judged :])
            found.append(
                f"{main.name} does not read {unread}; add a check on centred_cosine, or pick one with forward="
            )
        return found

    def warnings(self, findings: Sequence[Finding]) -> list[str]:
        risk = "so a plan can do damage and still keep the budget. Check the model, its preprocessing and the labels"
        if len(self._distinct) == 1 and self._rows >= _ENOUGH:
            return [f"The float model gives every row the same output, {risk}."]
        found = []
        if self._goals[0].scoring.head.decoder and not any(goal.scoring.generates for goal in self._goals):
            found.append(
                "Every metric is teacher-forced, so generated text can change unseen. Use chrf or wer, or add a check."
            )
        for own in (finding for finding in findings if finding.slice is None):
            chance, sign = self._chance.get(own.goal), 1 if own.goal.scoring.higher_is_better else -1
            poor = chance is not None and sign * own.float_metric < sign * chance
            if guesses := self._guesses.get(own.goal):
                answers = np.concatenate([answers for answers, _ in guesses])
                if len(answers) >= _ENOUGH and len(np.unique(answers)) == 1:
                    found.append(f"The float model gives every row the same class, {risk}.")
                elif len(answers) >= _ENOUGH and guesses[0][1] is not None:
                    poor = _is_at_chance(answers, np.concatenate([labels for _, labels in guesses]))
            if poor:
                found.append(
                    f"The float model's {own.name} of {own.float_metric:.3g} is no better than chance, {risk}."
                )
        return found


def _is_at_chance(answers: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the same answers, shuffled, would be right about as often."""
    size = int(max(answers.max(), labels.max())) + 1
    chance = float(np.bincount(answers, minlength=size) @ np.bincount(labels, minlength=size)) / len(labels) ** 2
    right = float((answers == labels).mean())
    return right < min(chance + 2 * (chance * (1 - chance) / len(labels)) ** 0.5, (1 + chance) / 2)
