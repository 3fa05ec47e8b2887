"""The last race, on simulated machines."""

from dataclasses import replace

import pytest
import torch
from simulated import Machine

import autoq
from autoq.measure.workload import Timing, Workload
from autoq.models.caller import Caller
from autoq.search.racing import BEST_FLOAT, EAGER, Race, run_race
from autoq.search.ranking import Ranking

INT8 = autoq.Plan({"a": autoq.Choice("dynamic")})


def winner(machine, true_ms, stored_ms, stored_noise=0.02, best_float_ms=3.0, seconds=4.0, overtime=0.0):
    """The first finalist, and the entrants of each heat. Faster plans are more distorted, so a tie is a loss."""
    times, heats = {EAGER: 6.0, BEST_FLOAT: best_float_ms} | dict(enumerate(true_ms, 1)), []
    figures = {"size_mb": 1, "drop": 0, "drop_error": 0, "latency_noise": stored_noise}
    trials = [
        autoq.Trial(number, "torch", "auto", INT8, latency_ms=ms, distortion=1 / times[number], **figures)
        for number, ms in enumerate(stored_ms, 1)
    ]
    stored = Ranking(trials, [(autoq.Budget(absolute=0.01), 1.0)], "latency", autoq.Limits(), best_float_ms)

    def timer(numbers, seconds, rounds):
        heats.append(list(numbers))
        models = [machine.model(times[number]) for number in numbers]
        return Workload([torch.zeros(1)], "median", Caller()).race(models[0], models, seconds, (5, rounds))

    def ranking_by(race):
        timed = [
            replace(trial, latency_ms=race.gauge_ms * own.value, latency_noise=own.noise) if own else trial
            for trial in trials
            for own in [race.trials.get(trial.number)]
        ]
        return replace(stored, trials=timed, best_float_ms=race.gauge_ms * race.best_float.value)

    entrants = [trial.number for trial in stored.shortlist()]
    finalists = ranking_by(run_race(timer, ranking_by, entrants, seconds, overtime)).finalists()
    return finalists[0].number if finalists else None, heats


@pytest.mark.parametrize("kind", [{}, {"drift": 0.3, "busy": 0.6}], ids=["quiet", "busy"])
def test_a_plan_that_is_four_percent_faster_wins_on_any_machine(kind, monkeypatch):
    true_ms, stored_ms = [1.04, 1.0, 1.06, 1.3], [0.98, 1.07, 1.0, 1.3]
    assert {winner(Machine(monkeypatch, seed, **kind), true_ms, stored_ms)[0] for seed in range(8)} == {2}


def test_a_race_ends_once_it_is_settled_and_only_close_plans_go_on(monkeypatch):
    assert len(winner(Machine(monkeypatch, 0), [1.0, 1.5, 2.0], [1.0, 1.5, 2.0])[1]) == 1
    _, (first, *later) = winner(Machine(monkeypatch, 0, jitter=0.06), [1.0, 1.005, 2.0], [1.0, 1.005, 2.0])
    later = [heat for heat in later if EAGER not in heat]
    assert len(first) == 5 and later and all(sorted(heat) == [1, 2] for heat in later)


def test_overtime_finds_the_faster_plan_where_the_usual_race_is_too_short(monkeypatch):
    def winners(overtime):
        machines = (Machine(monkeypatch, seed, jitter=0.25) for seed in range(12))
        return {winner(machine, [1.08, 1.0], [1.0, 1.0], seconds=0.1, overtime=overtime)[0] for machine in machines}

    assert winners(0.0) == {1, 2} and winners(4.0) == {2}


def test_overtime_is_not_used_on_a_doubt_that_costs_little(monkeypatch):
    def heats(overtime):
        return winner(Machine(monkeypatch, 0), [1.0, 1.005], [1.0, 1.005], seconds=0.2, overtime=overtime)[1]

    assert heats(4.0) == heats(0.0)


def test_overtime_is_not_used_when_float_is_known_to_be_faster(monkeypatch):
    _, heats = winner(Machine(monkeypatch, 0), [2.0], [2.0], best_float_ms=1.0, overtime=4.0)
    assert len(heats) == 1


def test_no_heat_starts_in_an_overtime_that_is_too_short_for_it(monkeypatch):
    def heats(overtime):
        return winner(Machine(monkeypatch, 0, jitter=0.25), [1.0, 1.0], [1.0, 1.0], seconds=0.1, overtime=overtime)[1]

    assert heats(0.001) == heats(0.0) != heats(4.0)


def test_a_trial_joins_the_race_when_those_ahead_of_it_prove_to_have_been_lucky(monkeypatch):
    number, heats = winner(Machine(monkeypatch, 0), [1.5] * 4 + [1.3], [1.0] * 4 + [1.3], stored_noise=0.001)
    assert number == 5 and 5 not in heats[0]


def test_a_noisy_timing_drops_no_trial(monkeypatch):
    number, _ = winner(Machine(monkeypatch, 0, busy=0.6), [2.7], [2.7], stored_noise=3.0)
    assert number == 1


def test_a_speed_up_that_the_first_heat_leaves_in_doubt_gets_a_heat_of_its_own(monkeypatch):
    number, heats = winner(Machine(monkeypatch, 0, jitter=0.15), [1.0, 3.0], [1.0, 3.0], best_float_ms=5.0)
    assert number == 1 and heats[-1] == [EAGER, 1]


@pytest.mark.parametrize(("first_noise", "ms"), [(2.0, 0.3), (0.01, 20.0)])
def test_a_latency_is_the_first_that_was_timed_with_its_cores(first_noise, ms):
    first = Race.of(20.0, dict.fromkeys([EAGER, BEST_FLOAT, 1], Timing(1.0, 1.0, 0.0, first_noise)))
    race = first.joined_by(0.3, {1: Timing(1.0, 1.0, 0.0, 0.01)})
    assert race.gauge_ms * race.trials[1].value == pytest.approx(ms)
