import numpy as np
import pytest
from scipy import stats

import autoq
from autoq.measure.bounds import Paired
from autoq.measure.metrics import METRICS

POINT = autoq.Budget(absolute=0.01)


def paired(rows, harmed, helped):
    before, after = np.ones((rows, 2)), np.ones((rows, 2))
    after[:harmed, 0] = 0
    before[harmed : harmed + helped, 0] = 0
    return Paired(METRICS["accuracy"], POINT, before, after)


@pytest.mark.parametrize(("rows", "harmed"), [(50, 0), (300, 0), (300, 2), (1800, 9)])
def test_for_a_count_of_errors_the_bound_is_clopper_pearsons(rows, harmed):
    assert paired(rows, harmed, 0).upper(0.05) == pytest.approx(
        stats.beta.ppf(0.95, harmed + 1, rows - harmed), rel=0.03
    )


def chance_certified(rows, harm, help, risk):
    """Exactly, by summing over the outcomes."""
    total = 0.0
    for helped in range(int(stats.binom.ppf(0.9999, rows, help)) + 1):
        harmed = max(0, helped - 2)
        while POINT.allows(paired(rows, harmed, helped).upper(risk)):
            harmed += 1
        if harmed == max(0, helped - 2):
            while harmed and not POINT.allows(paired(rows, harmed - 1, helped).upper(risk)):
                harmed -= 1
        total += stats.binom.pmf(helped, rows, help) * stats.binom.cdf(harmed - 1, rows - helped, harm / (1 - help))
    return total


@pytest.mark.parametrize(("rows", "help"), [(270, 0), (320, 0), (500, 0.002), (900, 0.01), (1800, 0.003)])
def test_a_drop_just_past_the_budget_is_rarely_certified(rows, help):
    assert chance_certified(rows, 0.0101 + help, help, 0.05) <= 0.05


def test_a_harmless_plan_is_usually_certified_among_three_finalists():
    assert chance_certified(1800, 0.003, 0.003, 0.05 / 3) >= 0.9


def test_rows_to_settle_would_settle_it():
    needed = paired(200, 1, 0).rows_to_settle(0.05)
    assert POINT.allows(paired(needed + 200, (needed + 200) // 200, 0).upper(0.05))
    assert not POINT.allows(paired(needed // 2, needed // 400, 0).upper(0.05))
    assert paired(200, 3, 0).rows_to_settle(0.05) is None


def test_the_bootstrap_covers_a_corpus_metric():
    random, misses = np.random.default_rng(0), 0
    for _ in range(200):
        tokens, before = np.full(64, 127.0), random.normal(4.4, 0.4, 64)
        after = before + random.normal(np.log(1.031), 0.02, 64)
        rows = [np.column_stack([loss * tokens, tokens]) for loss in (before, after)]
        misses += Paired(METRICS["perplexity"], autoq.Budget(relative=0.03), *rows).upper(0.05) <= 0.031
    assert 0 < misses <= 16


def test_many_distinct_rows_give_the_normal_bound():
    errors = np.random.default_rng(0).normal(0, 1, 10_000)
    before, after = (np.column_stack([5 + e, np.ones(10_000)]) for e in (0 * errors, errors))
    assert Paired(METRICS["mse"], POINT, before, after).upper(0.05) == pytest.approx(errors.mean() + 0.01645, abs=0.002)


def test_a_short_simulation_of_the_verdict():
    from experiments.search import guarantee

    assert guarantee.wrongly_certified(200, 1800, 0.003, 3) <= 0.05 < guarantee.wrongly_chosen_on_validation(200, 0.003)
    assert guarantee.harmless_certified(200) >= 0.9
