"""Judges the cases of many seeds, and sums up."""

import re
from collections import Counter
from dataclasses import dataclass, field

from tests.fuzz.generator import draw
from tests.fuzz.shrinking import shrunk
from tests.fuzz.verdict import judge

LEAST_FUSED = 0.7  # an engine that refused every module would never differ


@dataclass
class Tally:
    modules: int = 0
    fused_modules: int = 0
    calls: int = 0
    fused_calls: int = 0
    excused_calls: int = 0
    failed_seeds: list[int] = field(default_factory=list)
    refusals: Counter = field(default_factory=Counter)

    def add(self, seed, verdict):
        self.modules += 1
        self.fused_modules += bool(verdict.fused)
        self.calls += verdict.compared
        self.fused_calls += verdict.fused
        self.excused_calls += verdict.excused
        self.refusals.update({re.sub(r" \(.*", "", reason, flags=re.DOTALL) for reason in verdict.refusals})
        if verdict.failure:
            self.failed_seeds.append(seed)

    @property
    def fused_enough(self):
        return self.fused_modules >= LEAST_FUSED * self.modules

    def __str__(self):
        lines = [
            f"{self.modules} modules: {len(self.failed_seeds)} failed, {self.fused_modules} ran whole as programs",
            f"{self.calls} calls compared: {self.fused_calls} were programs, "
            f"{self.excused_calls} were excused, since torch's answer had no correct digit",
        ]
        lines += [
            f"{count:7} ran their own code on some call: {reason}" for reason, count in self.refusals.most_common()
        ]
        if not self.fused_enough:
            lines.append(f"too few were fused: at least {LEAST_FUSED:.0%} should be")
        if self.failed_seeds:
            lines.append(f"failed seeds: {' '.join(map(str, sorted(self.failed_seeds)))}")
        return "\n".join(lines)


def verdict_on(seed):
    try:
        return seed, judge(draw(seed))
    except Exception as error:
        error.add_note(f"at seed {seed}")
        raise


def explanation(seed):
    """The smallest module found that fails as this seed's does."""
    case = draw(seed)
    if (failure := judge(case).failure) is None:
        return f"Seed {seed} failed, but passes on its own: it depends on what ran before it, or on unset memory."
    case, failure = shrunk(case, failure)
    return f"{case}\n# FAILS at {failure}\n# To repeat: python -m tests.fuzz --count 1 --start {seed}\n"
