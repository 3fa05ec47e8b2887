"""A machine whose clock is simulated, so that tests of timing are seeded and take no time."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

TIME_SLICE = 0.004


class Machine:
    """`drift` is the swing of its speed. For a share `busy` of the time, in bursts, a neighbour takes time slices.

    For a share `crowded`, the threads are on one core, where each call waits for a slice. Only with `counts_waits` does
    the system say so.
    """

    def __init__(self, monkeypatch, seed, jitter=0.02, drift=0.0, busy=0.0, crowded=0.0, counts_waits=True):
        self.random, self.now = np.random.default_rng(seed), 0.0
        self.jitter, self.drift, self.busy = jitter, drift, busy
        self.crowded, self.waited = crowded, 0.0
        self.phases = self.random.random(2)
        clock = SimpleNamespace(perf_counter=lambda: self.now, monotonic=lambda: self.now, sleep=lambda _: None)
        monkeypatch.setattr("autoq.measure.latency.time", clock)
        monkeypatch.setattr("autoq.search.racing.time", clock)
        monkeypatch.setattr("autoq.measure.latency.has_cores_for", lambda threads: counts_waits)
        monkeypatch.setattr("autoq.measure.latency.watching_waits", lambda: nullcontext(lambda: self.waited))

    def model(self, milliseconds):
        def call(*_):
            swing = (1 + math.sin(2 * math.pi * (self.now / 0.5 + self.phases[0]))) / 2
            seconds = milliseconds / 1e3 * (1 + self.drift * swing) * self.random.lognormal(0, self.jitter)
            wait = 0.0
            if (self.now / 0.1 + self.phases[1]) % 1 < self.busy:
                wait += TIME_SLICE * self.random.poisson(seconds / TIME_SLICE)
            if (self.now + self.phases[1]) % 1 < self.crowded:
                wait += TIME_SLICE * math.ceil(milliseconds)
            self.now += seconds + wait
            self.waited += wait

        return call
