"""The model of noise, against simulated timers."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import small
import torch
from simulated import Machine

import autoq
from autoq.measure import noise
from autoq.measure.latency import take_turns
from autoq.measure.run_queue import watching_waits
from autoq.measure.workload import Workload
from autoq.models.caller import Caller

MACHINES = {
    "quiet": {},
    "drifting": {"drift": 0.4},
    "busy neighbour": {"busy": 0.6},
    "uncounted neighbour": {"busy": 0.6, "counts_waits": False},
    "both": {"drift": 0.4, "busy": 0.6},
}


def raced(machine, milliseconds, rounds=36, statistic="median"):
    models = [machine.model(ms) for ms in milliseconds]
    return Workload([torch.zeros(1)], statistic, Caller()).race(models[0], models, 0, (rounds, rounds))


@pytest.mark.parametrize("kind", MACHINES)
def test_two_plans_are_compared_within_the_stated_noise(kind, monkeypatch):
    errors, noises = [], []
    for seed in range(20):
        _, (first, second) = raced(Machine(monkeypatch, seed, **MACHINES[kind]), [1.0, 1.05])
        errors.append(np.log(second.value / first.value / 1.05))
        noises.append(second.noise)
    assert abs(np.median(errors)) < 0.01 and np.median(noises) < 0.02
    assert np.mean(np.abs(errors) > noise.SETTLED * np.array(noises)) <= 0.1


def test_a_busy_neighbour_does_not_flatter_a_quick_model_against_a_slow_one(monkeypatch):
    races = [raced(Machine(monkeypatch, seed, busy=0.5), [8.0, 0.5]) for seed in range(9)]
    assert np.median([ms for ms, _ in races]) == pytest.approx(8, rel=0.04)
    assert np.median([slow.value / quick.value for _, (slow, quick) in races]) == pytest.approx(16, rel=0.04)


def test_a_timing_waits_until_the_threads_have_their_cores(monkeypatch):
    """For most of each second every call is slow, and by the same amount, so no quantile would show it."""
    for seed in range(6):
        machine = Machine(monkeypatch, seed, crowded=0.85)
        models = [machine.model(ms) for ms in (2.0, 0.2, 0.6)]
        ms, timings = Workload([torch.zeros(1)], "median", Caller()).race(models[0], models, 0.3, (5, 18))
        assert [ms * timing.value for timing in timings] == pytest.approx([2.0, 0.2, 0.6], rel=0.05)


def test_a_timing_that_never_has_its_cores_ends_and_owns_to_its_noise(monkeypatch):
    machine = Machine(monkeypatch, 0, crowded=1.0)
    models = [machine.model(0.2), machine.model(0.6)]
    _, (quick, slow) = Workload([torch.zeros(1)], "median", Caller()).race(models[0], models, 0.3, (5, 18))
    assert machine.now < 3 and abs(np.log(slow.value / quick.value / 3)) < noise.SETTLED * slow.noise


def test_calls_too_long_to_escape_a_neighbour_have_their_waits_subtracted(monkeypatch):
    ms, (slow, quick) = raced(Machine(monkeypatch, 0, busy=1.0), [60.0, 1.0], rounds=9)
    assert (ms * slow.value, ms * quick.value) == pytest.approx((60, 1), rel=0.05) and slow.noise > 0.1


def test_a_quiet_timing_takes_no_further_rounds(monkeypatch):
    [laps] = take_turns([[Machine(monkeypatch, 0).model(1.0)]], 0.3, (5, 7))
    assert len(laps.turns) == 7


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the system counts no waits")
def test_the_system_counts_a_wait_for_a_core_that_a_neighbour_has():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with (
            subprocess.Popen([sys.executable, "-S", "-c", "sum(range(3 * 10**6))"]) as neighbour,
            watching_waits() as waited,
        ):
            before = waited()
            while neighbour.poll() is None:
                pass
            assert waited() > before
    finally:
        os.sched_setaffinity(0, cores)


def test_a_percentile_counts_the_interrupted_calls(monkeypatch):
    ms, [timing] = raced(Machine(monkeypatch, 0, busy=0.9), [2.0], statistic="p95")
    assert ms * timing.value > 4 and ms * timing.median == pytest.approx(2, rel=0.05)


def test_a_difference_is_settled_if_it_is_clear_or_too_small_to_matter():
    def settled(value, error):
        return noise.is_settled(noise.Estimate(1, error), noise.Estimate(value, error))

    assert settled(1.2, 0.03) and settled(1.001, 0.003) and not settled(1.05, 0.03)


def test_pooling_weighs_each_estimate_by_its_precision():
    found = noise.pooled(noise.Estimate(1, 0.01), noise.Estimate(2, 0.03))
    assert found == pytest.approx((2**0.1, 0.03 / 10**0.5))


def test_workers_call_at_once_each_with_its_threads_and_no_gradients():
    meeting, seen = threading.Barrier(3, timeout=30), set()

    def call():
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()
            seen.add((threading.get_ident(), torch.get_num_threads(), torch.is_grad_enabled()))

    take_turns([[call]], 0, (1, 1), workers=3)
    assert len(seen) == 3 and {own[1:] for own in seen} == {(torch.get_num_threads(), False)}


def test_callers_that_wait_for_one_another_take_the_sum_of_their_times(monkeypatch):
    machine, lock = Machine(monkeypatch, 0, jitter=0), threading.Lock()
    slow = machine.model(30)

    def call():
        with lock:
            time.sleep(0)
            slow()

    [laps] = take_turns([[call]], 0, (3, 3), workers=4)
    assert np.ravel(laps.turns) == pytest.approx([0.12] * 3)


@pytest.mark.usefixtures("clock")
def test_a_run_with_workers_reports_their_rows_together_and_is_a_study_of_its_own():
    one, four = (small.tuner(latency=autoq.Latency(workers=workers), trials=2).tune().to_dict() for workers in (1, 4))
    assert four["rows_per_second"] == pytest.approx(4 * one["rows_per_second"]) and four["study"] != one["study"]
    assert "with 4 callers at once" in four["summary"][1]


@pytest.mark.parametrize("workers", [0, 2.0, True, 257])
def test_workers_are_a_small_whole_number(workers):
    with pytest.raises(autoq.InputError, match=r"latency\.workers"):
        autoq.Latency(workers=workers)


def test_threads_that_wait_at_the_same_time_count_once(tmp_path, monkeypatch):
    files = [tmp_path / name / "schedstat" for name in ("1", "2")]
    for file in files:
        file.parent.mkdir()
        file.write_text("5 0 1")
    monkeypatch.setattr("autoq.measure.run_queue._THREADS", tmp_path)
    with watching_waits() as waited:
        before = waited()
        files[0].write_text("5 2000000000 1")
        files[1].write_text("5 3000000000 1")
        assert waited() - before == 3
