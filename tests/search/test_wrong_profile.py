"""Disturbed timings, of the layers or of the trials, do not decide the plan."""

import pytest
import small

from autoq.measure.workload import Timing
from autoq.search.bench import Bench
from autoq.search.profile.fused_times import Run, layer_seconds
from autoq.search.space import cost_class

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def layers_quantized():
    model = small.mlp()
    model[0].bias.data[0], model[2].weight.data[:, 0] = 3000, 0  # so layer 2 must stay in float
    space = [{"mode": ["skip", "static"], "observer": "minmax", "smooth": None}]
    result = small.tuner(model, objective="latency", metric="cosine", space=space, trials=8, timeout=None).tune()
    return small.quantized_layers(result.model)


def test_layers_that_other_threads_ran_while_the_clocks_thread_waited_do_not_seem_free():
    usual, interrupted = Run(3.0, {"a": 1.0, "b": 2.0}), Run(40.0, {"a": 39.0, "b": 0.0})
    assert layer_seconds([interrupted] * 20 + [usual] * 3) == usual.by_layer


@pytest.mark.parametrize("seem_free", ["4", "024"])
@pytest.mark.usefixtures("clock")
def test_the_trials_overrule_a_profile_in_which_float_layers_take_no_time(seem_free, monkeypatch):
    def layers(runtime, space, workload):
        def ms(name, choice):
            return 4.0 if choice.mode != "skip" else 0.1 if name in seem_free else 10.0

        return {name: {cost_class(c): (ms(name, c), "portable") for c in own} for name, own in space.choices.items()}

    monkeypatch.setattr("autoq.search.profile.profiler.time_layers", layers)
    assert layers_quantized() == {"0", "4"}


def test_trials_that_never_had_their_cores_do_not_make_every_saving_look_negligible(clock, monkeypatch):
    race = Bench._race

    def spoilt_but_for_the_last(self, models, seconds, rounds):
        ms, timings = race(self, models, seconds, rounds)
        return (ms, timings) if racing else (1e4, [Timing(1.0, 1.0, 0.0, 2.0)] * len(models))

    racing, timer = [], Bench.timer
    monkeypatch.setattr(Bench, "_race", spoilt_but_for_the_last)
    monkeypatch.setattr(Bench, "timer", lambda self: racing.append(True) or timer(self))
    assert layers_quantized() == {"0", "4"}
