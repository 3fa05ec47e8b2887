"""Drives an Optuna sampler over per-layer choices."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseGASampler, BaseSampler

from autoq import Choice, Plan, Search, Strategy, Trial

Space = Mapping[str, Sequence[Choice]]

_FIELDS = [field.name for field in dataclasses.fields(Choice)]


def _open_field(layer: str, choices: Sequence[Choice]) -> tuple[str, str, list[Any]]:
    """The first field on which `choices` differ, a parameter name for it, and its values.

    Each field is a parameter of its own, so that what is learnt of one carries over to the other fields' values.
    """
    for field in _FIELDS:
        values = list(dict.fromkeys(str(getattr(choice, field)) for choice in choices))
        if len(values) > 1:
            # Optuna refuses one name with two sets of values.
            return field, f"{layer}/{field}/{','.join(values)}", values
    raise AssertionError("the choices are all the same")


def _suggest(trial: optuna.Trial, layer: str, choices: Sequence[Choice]) -> Choice:
    while len(choices) > 1:
        field, name, values = _open_field(layer, choices)
        value = trial.suggest_categorical(name, values)
        choices = [choice for choice in choices if str(getattr(choice, field)) == value]
    return choices[0]


def _parameters(
    plan: Plan, space: Space, options: Mapping[str, bool]
) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
    """What a sampler would have drawn to arrive at `plan`, as far as it lies in `space`."""
    params: dict[str, Any] = {name: plan.options.get(name, default) for name, default in options.items()}
    distributions: dict[str, BaseDistribution] = {name: CategoricalDistribution([False, True]) for name in options}
    for layer, choices in space.items():
        while len(choices) > 1 and plan[layer] in choices:
            field, name, values = _open_field(layer, choices)
            params[name], distributions[name] = str(getattr(plan[layer], field)), CategoricalDistribution(values)
            choices = [choice for choice in choices if str(getattr(choice, field)) == params[name]]
    return params, distributions


def sample(search: Search, sampler: BaseSampler) -> Iterator[Plan]:
    """Minimises cost and distortion within the budgets and limits. The sampler learns from others' trials too."""
    study = optuna.create_study(directions=["minimize", "minimize"], sampler=sampler)
    space, options = search.space, search.options
    told: set[int] = set()

    def violation(trial: Trial) -> float:
        over = [getattr(trial, name) / limit for name, limit in search.limits.given.items()]
        return (0.0 if search.within_budget(trial) else 1 + trial.distortion) + (
            0.0 if search.within_limits(trial) else max(over)
        )

    def tell(asked: optuna.Trial, trial: Trial) -> None:
        if isinstance(sampler, BaseGASampler):  # it breeds only from trials that it has put in a generation
            sampler.get_trial_generation(study, study.get_trials(deepcopy=False)[asked.number])
        asked.set_constraint("budget", violation(trial))
        study.tell(asked, [search.cost(trial), trial.distortion])

    while True:
        for trial in search.trials:
            if trial.number not in told and trial.status != "failed":
                told.add(trial.number)
                params, distributions = _parameters(trial.plan, space, options)
                study.enqueue_trial(params)
                tell(study.ask(distributions), trial)
        asked = study.ask()
        switches = {name: bool(asked.suggest_categorical(name, [False, True])) for name in options}
        choices = {layer: _suggest(asked, layer, offered) for layer, offered in space.items()}
        plan = search.plan(choices, switches)
        yield plan
        measured = search.trial_of(plan)
        if measured is None or measured.status == "failed":
            study.tell(asked, state=optuna.trial.TrialState.FAIL)
        else:
            told.add(measured.number)
            tell(asked, measured)


class Sampled(Strategy):
    @abstractmethod
    def sampler(self, search: Search) -> BaseSampler: ...

    def propose(self, search: Search) -> Iterator[Plan]:
        return sample(search, self.sampler(search))
