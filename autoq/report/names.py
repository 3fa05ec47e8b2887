"""The names of runs and models in MLflow. Its lists show about twenty characters, so what matters comes first."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autoq.report.result import Result
from autoq.report.text import choice_in_words, is_about_size
from autoq.search.setup import Setup
from autoq.search.trial import Trial

CURRENT = "current: "  # before the name of the trial that its run delivers
_STATES = {"complete": "", "stopped": "stopped over budget", "failed": "failed"}


def title(setup: Setup, tune: str) -> str:
    """`tune` is a few letters that tell one study's runs from another's."""
    model, goal = setup.builder.float_model, setup.goals[0]
    name = Path(getattr(model, "name_or_path", "") or type(model).__name__).name
    return f"{name}, {goal.name} within {goal.budget.show(goal.budget.limit)} [{tune}]"


def judged_run(title: str, facts: Mapping[str, Any]) -> str:
    share = facts["size_mb"] / facts["float_size_mb"]
    gain = f"{share:.0%} size" if is_about_size(facts) else f"{facts['speedup']:.2f}×"
    return f"{facts['verdict']} {gain}, trial {facts['trial']}: {title}"


def trial_run(trial: Trial, tune: str) -> str:
    modes = Counter(choice_in_words(str(choice.mode)) for choice in trial.plan.values())
    mix = ", ".join(f"{count} {mode}" for mode, count in modes.most_common())
    what = trial.origin if trial.origin.startswith(("float", "uniform")) else mix
    what = ", ".join(filter(None, [_STATES[trial.status], what]))
    return f"trial {trial.number}: {what}{'' if trial.runtime == 'torch' else f' on {trial.runtime}'} [{tune}]"


def logged_model(result: Result, tune: str) -> str:
    """MLflow allows no full stop in it."""
    figures = f"{result.speedup:.2f}x drop {result.drop:.2g}".replace(".", "_")
    return re.sub(r"""[/:.%"']""", " ", f"trial {result.trial} {result.verdict} {figures} [{tune}]")
