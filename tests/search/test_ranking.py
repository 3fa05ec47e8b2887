from dataclasses import replace

import autoq
from autoq.search.ranking import Ranking

INT8, FLOAT = autoq.Plan({"a": autoq.Choice("dynamic")}), autoq.Plan({"a": autoq.Choice("skip")})
POINT = autoq.Budget(absolute=0.01), 1.0


def ranking(*rows, objective="latency", budgets=(POINT,), **limits):
    """A row is milliseconds, megabytes, drop and distortion, and then any checks' drops. Trial 0 is float."""
    names = "latency_ms", "size_mb", "drop", "distortion"
    trials = [
        autoq.Trial(
            number,
            "torch",
            "auto" if number else "float",
            INT8 if number else FLOAT,
            latency_noise=0.0,
            drop_error=0.0,
            checks=tuple(("check", drop, 0.0) for drop in row[4:]),
            **dict(zip(names, row, strict=False)),
        )
        for number, row in enumerate([(30, 100, 0, 0, *[0] * len(budgets[1:])), *rows])
    ]
    return Ranking(trials, budgets, objective, autoq.Limits(**limits), 28)


def numbers(trials):
    return [trial.number for trial in trials]


def test_the_front_is_over_latency_size_and_accuracy():
    found = ranking((10, 40, 0.005, 1), (12, 25, 0.005, 1), (12, 40, 0.001, 1), (13, 41, 0.002, 1))
    assert sorted(numbers(found.front())) == [0, 1, 2, 3]
    assert sorted(numbers(found.front(delivered=4, failed=[1]))) == [0, 2, 3, 4]


def test_finalists_go_from_the_fastest_within_budget_to_the_more_cautious():
    assert numbers(ranking((8, 25, 0.03, 9), (10, 25, 0.008, 4), (12, 25, 0.004, 2), (20, 25, 0, 0.5)).finalists()) == [
        2,
        3,
        4,
    ]


def test_reserves_are_slower_than_what_failed_and_keep_the_budget_and_beat_float():
    faster, failed, rough, gentle = (8, 25, 0.005, 1), (10, 25, 0.002, 1), (12, 25, 0.008, 4), (14, 25, 0.006, 3)
    found = ranking(faster, failed, rough, gentle, (16, 25, 0.02, 2), (29, 25, 0.001, 2))
    assert numbers(found.reserves([found.trials[2]])) == [4, 3]


def test_a_trial_that_does_not_beat_the_best_float_is_no_finalist_unless_float_breaks_a_limit():
    assert not ranking((29, 25, 0, 1)).finalists()
    assert numbers(ranking((29, 25, 0, 1), size_mb=50).finalists()) == [1]


def test_the_accuracy_objective_takes_the_least_distortion_within_both_limits():
    rows = (8, 25, 0, 4), (9, 45, 0, 2), (9, 60, 0, 1), (11, 45, 0, 0.5)
    assert ranking(*rows, objective="accuracy", latency_ms=10, size_mb=50).finalists()[0].number == 2
    assert ranking(*rows, objective="accuracy", latency_ms=40).float_is_best


def test_a_latency_must_clear_its_limit_by_its_noise():
    found = ranking((9.95, 25, 0, 1), (9.8, 25, 0, 1), latency_ms=10)
    assert [found.broken_limits(trial) for trial in found.trials[1:]] == [["latency_ms"], []]


def test_every_check_must_hold():
    rows = (8, 25, 0.001, 4, 0.2), (10, 25, 0.001, 1, 0.005)
    assert numbers(ranking(*rows, budgets=(POINT, POINT)).finalists()) == [2]


def test_a_drop_just_over_the_budget_and_within_its_error_gets_a_look_before_one_that_is_expected_to_pass():
    found = ranking((8, 25, 0.0102, 1.02), (9, 25, 0.0099, 0.99), (9.5, 25, 0.009, 0.9), (7, 25, 0.0115, 1.15))
    found = replace(found, trials=[replace(trial, drop_error=0.0002) for trial in found.trials])
    assert numbers(found.finalists()) == [1, 2, 3]


def test_ruined_trials_hardly_move_the_distortion_that_the_budget_allows():
    near, ruined = [(9, 25, 0.03, 0.0036), (8, 25, 0.04, 0.0064)], [(5, 25, 1.0, 0.5)] * 3
    found = ranking(*near, *ruined, budgets=((autoq.Budget(absolute=0.05), 0.5),))
    assert 0.008 < found.distortion_limit() < 0.01  # the near ones alone give 0.01, and all alike 0.0016
