import numpy as np
import pytest
from scipy import stats

import autoq
from autoq.measure.bounds import Paired
from autoq.measure.metrics.registry import METRICS
from experiments.search import guarantee

POINT = autoq.Budget(absolute=0.01)


def paired(rows, harmed, helped):
    before, after = np.ones((rows, 2)), np.ones((rows, 2))
    after[:harmed, 0] = 0
    before[harmed : harmed + helped, 0] = 0
    return Paired.of(METRICS["accuracy"], POINT, before, after)


@pytest.mark.parametrize(("rows", "harmed"), [(50, 0), (300, 0), (300, 2), (1800, 9)])
def test_for_a_count_of_errors_the_bound_is_clopper_pearsons(rows, harmed):
    assert 0.99 < paired(rows, harmed, 0).upper(0.05) / stats.beta.ppf(0.95, harmed + 1, rows - harmed) < 1.05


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


def test_the_rows_said_to_be_needed_would_settle_it():
    times = paired(200, 1, 0).times_needed(0.05)
    assert paired(200 * (more := int(times) + 1), more, 0).certifies(0.05)
    assert not paired(200 * (fewer := int(times / 2)), fewer, 0).certifies(0.05)
    assert paired(200, 3, 0).times_needed(0.05) is None


@pytest.mark.parametrize(("metric", "least"), [("mse", 500), ("perplexity", 500), ("cosine", 599), ("accuracy", 299)])
def test_no_metric_certifies_from_few_rows_even_if_none_changed(metric, least):
    def unchanged(count):
        rows = np.column_stack([np.linspace(0.9, 1, count), np.ones(count)])
        return Paired.of(METRICS[metric], POINT, rows, rows)

    assert not unchanged(1).certifies(0.05) and not unchanged(int(0.95 * least)).certifies(0.05)
    assert unchanged(int(1.05 * least)).certifies(0.05)


def test_the_rows_of_a_group_count_as_one():
    rows = np.ones((600, 2))
    assert Paired.of(METRICS["accuracy"], POINT, rows, rows).certifies(0.05)
    assert not Paired.of(METRICS["accuracy"], POINT, rows, rows, np.arange(600) // 6).certifies(0.05)


def test_a_high_confidence_gets_enough_draws():
    assert paired(5000, 3, 0).upper(1e-4) == pytest.approx(stats.beta.ppf(1 - 1e-4, 4, 4997), rel=0.02)


def test_many_distinct_rows_give_the_normal_bound():
    errors = np.random.default_rng(0).normal(0, 1, 10_000)
    before, after = (np.column_stack([5 + e, np.ones(10_000)]) for e in (0 * errors, errors))
    assert Paired.of(METRICS["mse"], POINT, before, after).upper(0.05) == pytest.approx(
        errors.mean() + 0.017, abs=0.003
    )


@pytest.mark.parametrize("name", guarantee.KINDS)
def test_a_short_simulation_of_the_verdict(name):
    runs = 20 if name == "compute" else 60
    wrong = [guarantee.certified(name, errors, guarantee.JUST_PAST, 500, runs, 1, 1) for errors in guarantee.ERRORS]
    assert np.mean(wrong) <= 0.1
    assert guarantee.certified(name, "log-normal", guarantee.HARMLESS, 2000, 4, 3, 1) >= 0.75
