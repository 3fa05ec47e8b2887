import gc
import itertools
import os
from types import SimpleNamespace

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel processes

import pytest
import torch
from hypothesis import settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=int(os.environ.get("EXAMPLES", 20)), database=None
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Otherwise each full collection would go through every object of the imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _refused_programs():
    """Every program that a test runs goes through the checks that one from a file must pass."""
    from autoq.engine.native.library import InvalidProgram
    from autoq.engine.program.runner import Runner

    refusals = []

    def bind_and_check(runner, symbols, bind=Runner.bind):
        binding = bind(runner, symbols)
        try:
            runner.check(memory_limit=1 << 34, trusts_inputs=True)
        except (InvalidProgram, MemoryError) as refusal:  # raised here, it would only leave the model unfused
            refusals.append(str(refusal))
        return binding

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "bind", bind_and_check)
        yield refusals


@pytest.fixture(autouse=True)
def _no_program_is_refused(_refused_programs):
    yield
    refusals = set(_refused_programs)
    _refused_programs.clear()
    assert not refusals, "the checks in autoq/engine/native/c/checks refuse a program that the compiler made"


@pytest.fixture
def clock(monkeypatch):
    """Replaces timings by a table: a float layer takes 10 ms, and a quantized one what the table says."""
    from small import quantized_layers

    from autoq.measure.workload import Timing
    from autoq.search.space import cost_class

    table = {"0": 4.0, "2": 2.0, "4": 4.0}

    def milliseconds(model):
        return sum(table[name] if name in quantized_layers(model) else 10.0 for name in table)

    def race(self, models, seconds, rounds):
        return 30.0, [Timing(milliseconds(model) / 30, 1.0, 0.0, 0.0) for model in models]

    def layers(runtime, space, example):
        return {
            n: {cost_class(c): (10.0 if c.mode == "skip" else table[n], "portable") for c in cs}
            for n, cs in space.choices.items()
        }

    monkeypatch.setattr("autoq.search.bench.Bench._race", race)
    monkeypatch.setattr("autoq.search.profile.profiler.time_layers", layers)
    return table


@pytest.fixture
def unchecked(monkeypatch):
    """Saves the seconds that a logged model takes to be tried in a new process."""
    monkeypatch.setattr("autoq.report.packaging._check_elsewhere", lambda *_: [])


@pytest.fixture
def untimed(monkeypatch):
    """Every call seems to take 10 ms, and is made the fewest times."""

    def timed(call, repeats=1):
        call()
        return 0.01

    monkeypatch.setattr("autoq.measure.latency._timed", timed)
    monkeypatch.setattr("autoq.measure.latency.has_cores_for", lambda threads: False)  # so no wait is counted
    racing_clock = SimpleNamespace(perf_counter=itertools.count(step=1000).__next__, sleep=lambda seconds: None)
    monkeypatch.setattr("autoq.measure.latency.time", racing_clock)
