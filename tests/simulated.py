"""A machine whose clock is simulated, so that tests of timing are seeded and take no time."""

import math
from types import SimpleNamespace

import numpy as np

TIME_SLICE = 0.004


class Machine:
    """`drift` is the swing of its speed. For a share `busy` of the time, in bursts, a neighbour takes time slices."""

    def __init__(self, monkeypatch, seed, jitter=0.02, drift=0.0, busy=0.0):
        self.random, self.now = np.random.default_rng(seed), 0.0
        self.jitter, self.drift, self.busy = jitter, drift, busy
        self.phases = self.random.random(2)
        clock = SimpleNamespace(perf_counter=lambda: self.now, monotonic=lambda: self.now, sleep=lambda _: None)
        monkeypatch.setattr("autoq.measure.latency.time", clock)
        monkeypatch.setattr("autoq.search.racing.time", clock)

    def model(self, milliseconds):
        def call(*_):
            swing = (1 + math.sin(2 * math.pi * (self.now / 0.5 + self.phases[0]))) / 2
            seconds = milliseconds / 1e3 * (1 + self.drift * swing) * self.random.lognormal(0, self.jitter)
            if (self.now / 0.1 + self.phases[1]) % 1 < self.busy:
                seconds += TIME_SLICE * self.random.poisson(seconds / TIME_SLICE)
            self.now += seconds

        return call
