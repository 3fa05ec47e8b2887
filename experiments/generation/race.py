"""Heats, which pick each peer's fastest settings, and then the interleaved race."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from experiments.generation.entrants import Entrant, Settings
from experiments.generation.workers import take_turns

PHASES = ("prefill", "decoding")
_HEAT_TOKENS = 16
_HEAT_ROUNDS = 3
_PREFILL_TOKENS = 1024  # a long prompt gets only as many rounds as make this many tokens, and one at least


class Stage(NamedTuple):
    phase: str
    prompt: list[int]
    new_tokens: int
    rounds: int

    def __str__(self) -> str:
        return f"{self.phase}, prompt of {len(self.prompt):,}"

    def rates(self, runners: Sequence[tuple[Entrant, Settings]]) -> list[float]:
        """The median tokens a second of each."""
        if self.phase == "prefill":
            arguments, tokens = [self.prompt], len(self.prompt)
            rounds = min(self.rounds, max(1, _PREFILL_TOKENS // tokens))
        else:
            arguments, tokens, rounds = [self.prompt, self.new_tokens], self.new_tokens, self.rounds
        turns = {
            number: partial(entrant.call, f"sessions.{self.phase}_seconds", settings, *arguments)
            for number, (entrant, settings) in enumerate(runners)
        }
        return [tokens / float(np.median(seconds)) for seconds in take_turns(turns, rounds).values()]


def _heat(stage: Stage, entrant: Entrant, options: list[Settings], others: Settings) -> Settings:
    """The fastest of `options`. Prints them all."""
    if len(options) == 1:
        return options[0]
    short = stage._replace(new_tokens=min(stage.new_tokens, _HEAT_TOKENS), rounds=min(stage.rounds, _HEAT_ROUNDS))
    rates = short.rates([(entrant, others | option) for option in options])
    names = [" ".join(f"{name}={value}" for name, value in option.items()) or "default" for option in options]
    shown = "; ".join(f"{name}: {rate:,.0f}" for name, rate in zip(names, rates, strict=True))
    print(f"Heat of {entrant.title}, {stage}. {shown}", flush=True)
    return options[int(np.argmax(rates))]


def race(
    entrants: list[Entrant], prompts: list[list[int]], new_tokens: int, rounds: int
) -> dict[str, list[list[float]]]:
    """For each phase, tokens a second by [prompt][entrant]. A peer may have other settings in each."""
    shortest = min(prompts, key=len)
    for_weights = {}
    for entrant in entrants:
        for phase in PHASES:
            stage, tool = Stage(phase, shortest, new_tokens, rounds), entrant.tool
            for_weights[entrant, phase] = _heat(stage, entrant, tool.for_weights, tool.for_attention[0])

    rates: dict[str, list[list[float]]] = {phase: [] for phase in PHASES}
    for prompt in prompts:
        for phase in PHASES:
            stage, for_attention, runners = Stage(phase, prompt, new_tokens, rounds), {}, []
            for entrant in entrants:
                tool, weights = entrant.tool, for_weights[entrant, phase]
                if tool.worker not in for_attention:  # attention's cost does not depend on the weights' format
                    for_attention[tool.worker] = _heat(stage, entrant, tool.for_attention, weights)
                runners.append((entrant, weights | for_attention[tool.worker]))
            rates[phase].append(stage.rates(runners))
    return rates
